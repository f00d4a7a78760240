"""The commands' output: overwritten files, streams and broken pipes."""

import errno
import os
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fastact import cli
from fastact._files import UserError, check_writable, write_atomically

from ..support import ROOT

V1_FILE = str(ROOT / "tests" / "data" / "bench-v1.json")
requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and Unix modes")


@requires_linux
@pytest.mark.parametrize("mode", ["ab", "r+b"])
@pytest.mark.parametrize("is_linked", [False, True])
@pytest.mark.parametrize("directory", ["/dev/fd", "/proc/self/fd", "/proc/thread-self/fd"])
def test_write_appends_to_a_descriptor(tmp_path, directory, is_linked, mode):
    (log := tmp_path / "log").touch()
    with log.open(mode, buffering=0) as file:
        path = Path(directory, str(file.fileno()))
        if is_linked:
            (tmp_path / "first").symlink_to(path)
            (path := tmp_path / "second").symlink_to("first")
        file.write(b"before ")
        check_writable(path)
        write_atomically(path, b"content")
        file.write(b" after")
    assert log.read_bytes() == b"before content after"


@requires_linux
@pytest.mark.parametrize("name", ["/dev/stdout", "log.svg"])
def test_results_and_charts_are_appended_to_a_log(tmp_path, name):
    (log := tmp_path / "log.svg").write_text("earlier\n")
    (tmp_path / "link.svg").symlink_to(name)
    options = ["--functions", "identity", "--dtype", "float32", "--sizes", "64", "--quick"]
    options += ["--device", "cpu"]
    with log.open("a") as file:
        command = [sys.executable, "-m", "fastact", "bench", "--json", name, "--plot", "link.svg"]
        subprocess.run([*command, *options], stdout=file, cwd=tmp_path, check=True)
    text = log.read_text("utf-8")
    assert text.startswith('earlier\n{\n  "format"') and "identity" in text.split("</svg>")[1]


@requires_linux
def test_check_writable_rejects_a_read_only_descriptor():
    with open(V1_FILE) as file, pytest.raises(UserError, match="Bad file descriptor"):
        check_writable(Path(f"/dev/fd/{file.fileno()}"))


@requires_linux
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, 0o755], ids=oct)
def test_overwriting_keeps_mode_and_owner(tmp_path, mode, monkeypatch):
    (path := tmp_path / "results.json").write_text("old")
    (link := tmp_path / "link").symlink_to(path)
    if os.getuid() == 0:
        os.chown(path, 1234, 5678)
    path.chmod(mode)
    os.utime(path, (0, 0))
    before, chown, stats = path.stat(), os.chown, []
    monkeypatch.setattr(os, "chown", lambda f, *ids: (stats.append(f.stat()), chown(f, *ids)))
    write_atomically(link, b"new")
    after = path.stat()
    assert after[0:1] + after[4:6] == before[0:1] + before[4:6]  # mode, user and group
    assert path.read_text() == "new" and after.st_mtime > 0
    assert stat.S_IMODE(stats[0].st_mode) == 0o600
    assert sorted(tmp_path.iterdir()) == [link, path]


@pytest.mark.skipif(sys.platform != "linux" or os.getuid() != 0, reason="chown needs root")
def test_changed_group_gains_no_permissions(tmp_path, monkeypatch):
    (path := tmp_path / "results.json").touch()
    os.chown(path, -1, 5678)
    path.chmod(0o664)
    monkeypatch.setattr(os, "chown", lambda *_: None)
    write_atomically(path, b"new")
    assert stat.S_IMODE(path.stat().st_mode) == 0o644


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["compare", V1_FILE], 141),
        (["compare", V1_FILE, "--format", "markdown"], 141),
        (["compare", "missing.json"], 2),
    ],
)
def test_broken_pipe_never_exits_with_status_1(arguments, status, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        process = subprocess.run(
            [sys.executable, "-m", "fastact", *arguments],
            stdout=pipe,
            stderr=pipe,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        )
    assert process.returncode == status


@pytest.mark.parametrize(("file_name", "status"), [((), 141), (("a?b.json",), 2)])
def test_einval_without_a_file_name_is_a_broken_pipe_on_windows(monkeypatch, file_name, status):
    def fail(arguments):
        raise OSError(errno.EINVAL, "Invalid argument", *file_name)

    monkeypatch.setattr(cli.info, "run_command", fail)
    monkeypatch.setattr(cli, "sys", SimpleNamespace(**vars(sys) | {"platform": "win32"}))
    assert cli.main(["info"]) == status
