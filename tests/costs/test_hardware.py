"""Cache size detection on other platforms, with mocked system calls."""

import ctypes
import struct
from types import SimpleNamespace

from fastact import cli
from fastact.costs import hardware


def get_info_caches(platform, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform=platform, modules={}))
    assert cli.main(["info"]) == 0
    return dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines())["caches"]


def test_windows_cache_sizes(monkeypatch, capsys):
    records = [(3, 0, 1, 0), (3, 2, 1, 2**15), (3, 2, 2, 2**21), (4, 2, 2, 2**22), (7, 2, 3, 2**24)]
    content = b"".join(struct.pack("<QI4xB3xI8x", *record) for record in records)

    def get_information(buffer, length):
        length[0] = len(content)
        if buffer:
            buffer.raw = content

    kernel32 = SimpleNamespace(GetLogicalProcessorInformation=get_information)
    monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    assert get_info_caches("win32", monkeypatch, capsys) == "L2 2048 KiB, last 16384 KiB"


def test_macos_without_l3_reports_l2_as_last_level(monkeypatch, capsys):
    stdout = "hw.l2cachesize: 4194304\nhw.perflevel0.l2cachesize: 12582912\n"
    sysctl = SimpleNamespace(run=lambda *_, **__: SimpleNamespace(stdout=stdout))
    monkeypatch.setattr(hardware, "subprocess", sysctl)
    assert get_info_caches("darwin", monkeypatch, capsys) == "L2 12288 KiB, last 12288 KiB"


def test_assumed_cache_sizes_are_reported_as_unknown(monkeypatch, capsys):
    assert get_info_caches("freebsd14", monkeypatch, capsys).startswith("unknown; bench assumes")
    assert hardware.detect_machine().hardware.endswith("L2 unknown)")
