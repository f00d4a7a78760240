"""`check --suite` on small projects. Their benchmarks use a fake clock, so nothing is timed."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from benchmarks.suites.gate_trials import commit_all, write_files
from fastact.cli import main
from fastact.gate import decision

from ..support import ROOT

MODEL = """
now = 0.0

def work(cost={}):
    global now
    now += cost / 1024
"""
HEADER = """
import itertools, pytest, shop

ticks = itertools.count()
pytestmark = pytest.mark.benchmark(timer=lambda: shop.now + next(ticks) / 2**30, max_time=0.01)
"""
SUITE = f"{HEADER}\ndef test_work(benchmark):\n    benchmark(shop.work)\n"


@pytest.fixture
def make_project(tmp_path, monkeypatch):
    """Return a function that commits the `base` files, and then writes the `head` files."""
    (tree := tmp_path / "my project").mkdir()
    monkeypatch.chdir(tree)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_benchmark.plugin")

    def make_project(base, head=None):
        write_files(tree, {"bench/test_shop.py": SUITE} | base)
        commit_all(tree)
        write_files(tree, head or {})
        return tree

    return make_project


@pytest.fixture
def check(capsys):
    def check(status, *arguments):
        actual_status = main(["check", "--base-ref", "HEAD", "--suite", *(arguments or ["bench"])])
        output = re.sub(r"(?m)^\[ *\d+ s\] .*\n", "", "".join(capsys.readouterr()))  # progress
        assert actual_status == status and "Traceback" not in output, output
        return [" ".join(line.split()) for line in output.strip().splitlines()]

    return check


@pytest.fixture
def single_trial(monkeypatch):
    monkeypatch.setattr(decision, "SCREENING_TRIALS", 1)
    monkeypatch.setattr(decision, "CONFIDENCE", 0.5)


@pytest.fixture
def add_to_path(monkeypatch):
    def add_to_path(directory):
        monkeypatch.syspath_prepend(directory)
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)

    return add_to_path


def test_slowdown_in_an_installed_src_layout(make_project, check, add_to_path):
    tree = make_project({"src/shop.py": MODEL.format(1)}, {"src/shop.py": MODEL.format(5)})
    add_to_path(tree / "src")
    lines = check(1)
    assert lines[0] == "SLOWER: 1 of 1 cases regressed by more than 7%" and len(lines) == 5
    expected = "bench/test_shop.py::test_work slower +400.0% +400.0% to +400.0% 7 of 7 99.2%"
    assert lines[3] == expected
    changed = subprocess.check_output(["git", "status", "--porcelain"], text=True).splitlines()
    assert [line for line in changed if "__pycache__" not in line] == [" M src/shop.py"]


@pytest.mark.usefixtures("single_trial")
@pytest.mark.parametrize("directory", ["", "src/", "lib/"])
def test_sides_do_not_import_an_installed_copy(
    make_project, check, add_to_path, tmp_path, directory
):
    file = f"{directory}shop/__init__.py"
    tree = make_project({file: MODEL.format(1)}, {file: MODEL.format(1.15)})
    shutil.copytree(tree / directory / "shop", tmp_path / "site-packages" / "shop")
    add_to_path(tmp_path / "site-packages")
    if directory == "lib/":  # a layout that no build configuration names
        assert "HEAD did not run its own code: it imported shop from" in check(2)[0]
        add_to_path(tree / "lib")
    assert "slower +15.0%" in check(1)[3]


@pytest.mark.usefixtures("single_trial")
def test_each_side_uses_its_own_build_configuration(make_project, check, add_to_path, tmp_path):
    hatch = 'tool.hatch.build.targets.wheel.packages = ["old/shop"]'
    setuptools = 'tool.setuptools.package-dir = {shop = "new"}'
    make_project(
        {"python/pyproject.toml": hatch, "python/old/shop/__init__.py": MODEL.format(1)},
        {"python/pyproject.toml": setuptools, "python/new/__init__.py": MODEL.format(1.15)},
    )
    origin = {"url": Path("python").resolve().as_uri(), "dir_info": {}}
    installed = {
        "shop/__init__.py": MODEL.format(3),
        "shop-1.dist-info/METADATA": "Name: shop",
        "shop-1.dist-info/direct_url.json": json.dumps(origin),
    }
    write_files(tmp_path / "site-packages", installed)
    add_to_path(tmp_path / "site-packages")
    assert "slower +15.0%" in check(1)[3]


@pytest.mark.usefixtures("single_trial")
def test_a_benchmark_whose_work_never_runs_does_not_pass(make_project, check):
    suite = f"""{SUITE}
async def run_async(): shop.work()
def generate(): yield shop.work()
async def generate_async(): yield shop.work()

def test_coroutine(benchmark): benchmark(run_async)
def test_generator(benchmark): benchmark(generate)
def test_async_generator(benchmark): benchmark(generate_async)
def test_lambda(benchmark): benchmark(lambda: run_async())
def test_map(benchmark): benchmark(map, shop.work, [1])
def test_pedantic(benchmark): benchmark.pedantic(generate, rounds=2, iterations=2)
@pytest.mark.xfail
def test_xfail(benchmark): benchmark(generate)
def test_consumed(benchmark): benchmark(lambda: list(generate()))
"""
    make_project({"shop.py": MODEL.format(1), "bench/test_shop.py": suite})
    lines = check(2)
    assert lines[0] == "COULD NOT JUDGE: 2 cases are fine; 7 failed"
    expected = {
        "coroutine": "a coroutine",
        "generator": "a generator",
        "async_generator": "an async generator",
        "lambda": "a coroutine",
        "map": "a lazy iterator",
        "pedantic": "a generator",
        "xfail": "a generator",
    }
    for line, (name, description) in zip(lines[-7:], expected.items(), strict=True):
        assert line.startswith(f"bench/test_shop.py::test_{name} failed")
        assert f"returned {description}, whose work was not timed" in line


@pytest.mark.usefixtures("single_trial")
@pytest.mark.parametrize(("options", "expected"), [([], "1"), (["--threads", "3"], "3")])
def test_thread_count_json_and_progress(make_project, capsys, monkeypatch, options, expected):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "8")
    conftest = f"""import os
print("noise")
for name in "OPENBLAS", "OMP", "MKL":
    assert os.environ[name + "_NUM_THREADS"] == {expected!r}
"""
    make_project(
        {"shop.py": MODEL.format(2), "conftest.py": conftest}, {"shop.py": MODEL.format(1)}
    )
    assert main(["check", "--base-ref", "HEAD", "--suite", "bench", "--format=json", *options]) == 0
    stdout, stderr = capsys.readouterr()
    (case,) = json.loads(stdout)["cases"]
    assert (case["name"], case["verdict"]) == ("bench/test_shop.py::test_work", "fine")
    assert case["ratio"] == pytest.approx(0.5, rel=1e-4) and "screening trial 1 of" in stderr


def test_build_only_module_is_rejected(make_project, check, add_to_path, tmp_path):
    make_project({"pyproject.toml": '[project]\nname = "My.Shop"', "shop.c": ""})
    built = {"shop.py": MODEL.format(1), "my_shop-1.dist-info/RECORD": "shop.py,,"}
    built["my_shop-1.dist-info/METADATA"] = "Name: my-shop"
    write_files(tmp_path / "site-packages", built)
    add_to_path(tmp_path / "site-packages")
    assert "did not run its own code" in check(2)[0]


def test_base_importing_from_the_working_tree_is_rejected(make_project, check):
    conftest = f"import sys; sys.path.insert(0, {str(Path.cwd())!r})"
    make_project({"shop.py": MODEL.format(1), "bench/conftest.py": conftest})
    assert "HEAD did not run its own code" in check(2)[0]


@pytest.mark.usefixtures("single_trial")
def test_added_removed_and_skipped_benchmarks_are_listed(make_project, check):
    more = "\ndef test_{}(benchmark):\n    benchmark(shop.work)\ndef test_plain(): 1 / 0\n"
    more += "@pytest.mark.skip\ndef test_later(benchmark): pass"
    base = {"shop.py": MODEL.format(1), "bench/test_shop.py": SUITE + more.format("old")}
    make_project(base, {"bench/test_shop.py": SUITE + more.format("new")})
    lines = check(0)
    assert lines[0] == "OK: 0 of 1 cases regressed by more than 7%; 1 added; 1 removed; 1 skipped"
    expected = ["test_new added", "test_old removed", "test_later skipped"]
    assert [line.partition("::")[2] for line in lines[-3:]] == expected


def test_a_renamed_benchmark_alone_does_not_pass(make_project, check):
    make_project(
        {"shop.py": MODEL.format(1)}, {"bench/test_shop.py": SUITE.replace("t_work", "t_job")}
    )
    assert check(2)[0] == "COULD NOT JUDGE: nothing was compared; 1 added; 1 removed"


@pytest.mark.usefixtures("single_trial")
def test_failing_test_is_reported(make_project, check):
    suite = f"{SUITE}\ndef test_sum(benchmark):\n    assert benchmark(shop.work) is None\n"
    base = {"shop.py": MODEL.format(1), "bench/test_shop.py": suite}
    make_project(base, {"shop.py": f"{MODEL.format(1)}    return 3"})
    lines = check(2)
    assert lines[0] == "COULD NOT JUDGE: 1 cases are fine; 1 failed"
    assert "test_sum failed in the working tree: assert 3 is None" in lines[-1]


@pytest.mark.parametrize(
    ("head", "arguments", "message"),
    [
        ({"shop.py": "1 / 0"}, [], "fails to load in the working tree: bench/test_shop.py: ZeroD"),
        ({"bench/conftest.py": "import nowhere"}, [], "No module named 'nowhere'"),
        ({"shop.py": "import os\nnow = 0\nwork = lambda: os._exit(0)"}, [], "in bench/test_shop"),
        ({}, ["bench/test_shop.py::test_typo"], "test_typo"),
        ({}, ["shop.py"], "no test in shop.py uses the benchmark fixture"),
        ({}, ["bench", "nowhere"], "nowhere: there is no such file"),
        ({}, [".."], "outside the checkout"),
        ({"new/test_new.py": SUITE}, ["new"], "HEAD has no new"),
        ({}, ["bench", "--dtype", "half"], "--dtype selects activations"),
        ({}, ["bench", "--threads", "1,2"], "--suite takes one --threads count, got 1,2"),
    ],
)
def test_suite_error_prints_one_line(make_project, check, head, arguments, message):
    make_project({"shop.py": MODEL.format(1)}, head)
    (line,) = check(2, *arguments)
    assert message in line


@pytest.mark.usefixtures("single_trial")
def test_project_with_custom_pytest_and_git_settings(make_project, check, monkeypatch):
    pytest.importorskip("xdist")
    suite = f"""{HEADER}
def test_drain(benchmark):
    print("noise")
    queue = [1, 2, 3]
    benchmark.pedantic(lambda: shop.work() or queue.pop(), rounds=3)
    assert queue == [] and benchmark.stats["rounds"] == 3
"""
    options = "-p xdist -n 2 -s --benchmark-disable --benchmark-autosave --benchmark-compare"
    tree = make_project(
        {
            "bench/test_shop.py": suite,
            "src/shop/__init__.py": f"from . import _version\n{MODEL.format(2)}",
            "src/shop/_version.py": "",
            ".gitignore": "_version.py",
            ".gitattributes": "bench export-ignore",
            "pytest.ini": f"[pytest]\naddopts = {options}",
        },
        {"src/shop/__init__.py": MODEL.format(1)},
    )
    monkeypatch.chdir(tree / "bench")
    assert "changed by -50.0%" in check(0, str(tree / "bench"))[1]
    assert not list(tree.rglob(".benchmarks"))


@pytest.mark.usefixtures("single_trial")
def test_documented_example(make_project, check, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(ROOT / f) for f in ("src", "kernels")))
    make_project({"test_my_model.py": (ROOT / "docs/examples/test_my_model.py").read_text()})
    assert check(0, "test_my_model.py", "--threshold", "1000")[0].startswith("OK: 0 of 1")
