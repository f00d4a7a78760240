"""The kernel cache is never stale, never fatal, private and bounded."""

import ctypes
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite
import numpy as np
import platformdirs
import pytest

import fastact as fa
from fastact_kernels.cpu.codegen.cache_keys import compute_graph_key
from fastact_kernels.ir import program
from fastact_kernels.ir.graph import SINGLE, Graph
from fastact_kernels.llvm import cache, jit, source_digest, symbols
from fastact_kernels.llvm.builder import compile_function

from ..support import ROOT, assert_equal, run_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs mode bits and signals")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTACT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def list_entries(directory):
    return sorted(directory.glob("*/*"))


def read_entries(directory):
    return {path.name: path.read_bytes() for path in list_entries(directory)}


def compile_and_run(operand=42, expected=42):
    """Compile a function that returns `operand`, check its result, and return "hit" or "miss"."""
    compiled = compile_function("constant", 0, lambda _: operand, False, cache_key="")
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(compiled.address)() == expected
    return "hit" if compiled.llvm_ir is None else "miss"


WORKLOAD = """
    import hashlib, sys, numpy as np, fastact as fa
    from fastact_kernels.cuda import backend
    from fastact_kernels.llvm import jit, symbols

    if "warm" in sys.argv:
        jit._build_module = None  # fails on any miss
    x = np.linspace(-4, 4, 512, dtype=np.float32).reshape(8, 64)
    results = [
        fa.gelu(x), fa.softmax(x, 0), *fa.gelu.value_and_grad(x.astype(np.float16)),
        *fa.prelu.backward(x, x, x[0]), fa.fuse(lambda x: np.sin(x) * 3)(x),
    ]
    fa.set_num_threads(2)
    results.append(fa.gelu(np.tile(x, 128).T))
    for name in list(symbols._resolvers):
        if name.startswith("fastact_kernels."):  # every `native_function`
            symbols.Symbol(f"fastact:{name}:").bind()
    print(hashlib.sha256(b"".join(y.tobytes() for y in results)).hexdigest())
"""


def test_entries_are_reproducible_and_a_warm_process_generates_no_ir(tmp_path):
    """Processes differ in addresses and hash seeds. An embedded address fails either assertion."""
    first, second = tmp_path / "first", tmp_path / "second"
    expected = run_python(WORKLOAD, FASTACT_CACHE_DIR=str(first), PYTHONHASHSEED="1")
    run_python(WORKLOAD, FASTACT_CACHE_DIR=str(second), PYTHONHASHSEED="2")
    assert read_entries(first) == read_entries(second)
    assert run_python(WORKLOAD, "warm", FASTACT_CACHE_DIR=str(first)) == expected


@pytest.mark.platforms
def test_symbol_is_resolved_at_load(cache_directory):
    symbol = symbols.define_symbol("test", lambda: 2**40 + 16)
    assert compile_and_run(symbol, 2**40 + 16) == "miss"
    symbols.define_symbol("test", lambda: 2**41 + 32)
    assert compile_and_run(symbol, 2**41 + 32) == "hit"
    del symbols._resolvers["test"]
    assert compile_and_run() == "miss"


def test_code_with_an_embedded_address_is_not_stored(cache_directory):
    address = id(cache_directory)
    assert compile_and_run(address, address) == "miss"
    assert not list_entries(cache_directory)


def test_edited_body_or_captured_constant_misses(cache_directory):
    def call_fused(operation, constant):
        program._programs.clear()
        return fa.fuse(lambda x: operation(x, constant))(np.float32([4]))

    assert_equal(call_fused(np.multiply, 2.0), [8])
    entries = list_entries(cache_directory)
    assert_equal(call_fused(np.multiply, 2.0), [8])
    assert list_entries(cache_directory) == entries
    assert_equal(call_fused(np.multiply, 3.0), [12])
    assert_equal(call_fused(np.add, 2.0), [6])
    assert len(list_entries(cache_directory)) == len(entries) + 2


def test_graph_keys_distinguish_payloads():
    table = np.zeros(4, np.float32)
    payloads = [0.0, -0.0, np.nan, -np.nan, 0, False, "0", (0,), table, table + 1, table.view("i4")]
    keys = {compute_graph_key([Graph(SINGLE).input(payload)]) for payload in payloads}
    assert len(keys - {None}) == len(payloads)
    assert compute_graph_key([Graph(SINGLE).input(lambda x: x)]) is None


@pytest.mark.parametrize(
    ("module", "name"), [(sys, "version"), (np, "__version__"), (llvmlite, "__version__")]
)
def test_another_version_misses(cache_directory, monkeypatch, module, name):
    assert [compile_and_run(), compile_and_run()] == ["miss", "hit"]
    monkeypatch.setattr(module, name, "0.0")
    assert compile_and_run() == "miss"


@pytest.mark.parametrize("variable", ["NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", None])
def test_another_target_misses(cache_directory, monkeypatch, variable):
    compile_and_run()
    monkeypatch.setattr(jit, "get_target", jit.get_target.__wrapped__)
    assert compile_and_run() == "hit"
    if variable:
        monkeypatch.setenv(variable, "generic" if variable == "NUMBA_CPU_NAME" else "+sse2")
    else:  # another processor, with the same home directory
        monkeypatch.setattr(jit.binding, "get_host_cpu_name", lambda: "generic")
    assert compile_and_run() == "miss"


def test_edited_checkout_misses(cache_directory, tmp_path, monkeypatch):
    """The regression gate's two sides are such checkouts."""
    compile_and_run()
    for source in (ROOT / "src" / "fastact", ROOT / "kernels" / "fastact_kernels"):
        shutil.copytree(source, tmp_path / source.name, ignore=shutil.ignore_patterns("*.pyc"))
        spec = sys.modules[source.name].__spec__
        monkeypatch.setattr(spec, "submodule_search_locations", [str(tmp_path / source.name)])
    monkeypatch.setattr(source_digest, "_hash_sources", source_digest._hash_sources.__wrapped__)
    assert compile_and_run() == "hit"
    for name in ("fastact/__init__.py", "fastact_kernels/cpu/codegen/vectors.py"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(b"0", b"1", 1))
        assert [compile_and_run(), compile_and_run()] == ["miss", "hit"]


@pytest.mark.parametrize("change", ["edited after import", "no source"])
def test_unidentified_source_disables_the_cache(cache_directory, monkeypatch, change):
    compile_and_run()
    monkeypatch.setattr(source_digest, "_verified_specs", {})
    if change == "no source":
        monkeypatch.setattr(jit.__spec__, "origin", jit.__file__ + "c")
    else:
        monkeypatch.setattr(source_digest, "IMPORT_TIME_NS", 0)
    assert compile_and_run(7, 7) == "miss"
    assert cache.describe_cache().startswith("off: fastact's source files")


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content + b"\0",
        lambda content: content[:100] + bytes([content[100] ^ 1]) + content[101:],
    ],
    ids=["empty", "truncated", "extended", "altered"],
)
def test_corrupt_entry_is_compiled_again(cache_directory, corrupt):
    compile_and_run()
    (path,) = list_entries(cache_directory)
    path.write_bytes(corrupt(path.read_bytes()))
    assert [compile_and_run(), compile_and_run()] == ["miss", "hit"]


def test_entry_is_invalid_under_another_key(cache_directory):
    for key in "ab":
        cache.write_entry(key, key.encode())
    cache._get_entry_path("a").replace(cache._get_entry_path("b"))
    assert cache.read_entry("b") is None


def test_deleted_directory_is_created_again(cache_directory):
    compile_and_run()
    shutil.rmtree(cache_directory)
    assert [compile_and_run(), compile_and_run()] == ["miss", "hit"]


def test_directory_that_is_a_file_is_not_fatal(cache_directory):
    cache_directory.touch(0o600)
    assert [compile_and_run(), compile_and_run()] == ["miss", "miss"]


@posix_only
def test_read_only_directory_is_not_fatal(cache_directory):
    cache_directory.mkdir(0o500)
    assert compile_and_run() == "miss"


@posix_only
@pytest.mark.parametrize("action", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_interrupted_write_changes_no_entry(cache_directory, action):
    """A write past RLIMIT_FSIZE fails, or kills the process if SIGXFSZ is not ignored."""
    cache.write_entry("key", b"old")
    output = run_python(f"""
        import os, resource, signal
        from fastact_kernels.llvm import cache
        if not (child := os.fork()):
            signal.signal(signal.SIGXFSZ, signal.{action})
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
            cache.write_entry("key", bytes(1000))
            os._exit(0)
        print(os.WIFSIGNALED(os.waitpid(child, 0)[1]))
    """)
    is_killed = action == "SIG_DFL"
    assert output.strip() == str(is_killed)
    assert len(list_entries(cache_directory)) == 1 + is_killed
    assert cache.read_entry("key") == b"old"


def test_sixteen_concurrent_writers(cache_directory, monkeypatch):
    """Threads stand for processes, since the module takes no lock. Eviction runs throughout."""
    monkeypatch.setattr(cache, "SHARD_COUNT", 1)
    monkeypatch.setattr(cache, "MAX_BYTES", 200_000)

    def write_and_read(_):
        hit_count = 0
        for index in range(20):
            key, content = str(index % 8), bytes([index % 8]) * 30_000
            cache.write_entry(key, content)
            actual = cache.read_entry(key)
            assert actual in (None, content)
            hit_count += actual is not None
        return hit_count

    with ThreadPoolExecutor(16) as executor:
        assert sum(executor.map(write_and_read, range(16))) > 0
    assert not list(cache_directory.glob("*/*.tmp"))


@posix_only
def test_files_are_private_with_any_umask(cache_directory):
    original = os.umask(0)
    try:
        compile_and_run()
    finally:
        os.umask(original)
    (path,) = list_entries(cache_directory)
    modes = [each.stat().st_mode & 0o777 for each in (cache_directory, path.parent, path)]
    assert modes == [0o700, 0o700, 0o600]


@posix_only
@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777, None], ids=str)
def test_directory_that_others_can_write_to_is_not_used(cache_directory, monkeypatch, mode):
    compile_and_run()
    entries = read_entries(cache_directory)
    if mode:
        cache_directory.chmod(mode)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: cache_directory.stat().st_uid + 1)
    assert compile_and_run(7, 7) == "miss"
    assert read_entries(cache_directory) == entries
    assert cache.describe_cache() == f"off: another user owns or can write to {cache_directory}"


@posix_only
def test_entry_that_others_can_write_to_is_replaced(cache_directory):
    compile_and_run()
    list_entries(cache_directory)[0].chmod(0o666)
    assert [compile_and_run(), compile_and_run()] == ["miss", "hit"]


def test_windows_directory_must_be_in_the_user_profile(cache_directory, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setattr(Path, "home", lambda: tmp_path)
        assert cache._get_directory() == cache_directory
        patch.setattr(Path, "home", lambda: tmp_path / "profile")
        assert "outside the user profile" in cache.describe_cache()


def test_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "SHARD_COUNT", 1)
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for timestamp, key in enumerate("abc", 10):
        cache.write_entry(key, bytes(1000))
        os.utime(cache._get_entry_path(key), (timestamp, timestamp))
    abandoned = cache._get_entry_path("a").with_suffix(f".{'0' * 16}.tmp")
    unrelated = abandoned.with_name("notes.bin")
    for path in (abandoned, unrelated):
        path.write_bytes(bytes(1000))
        os.utime(path, (1, 1))
    cache.read_entry("a")
    cache.write_entry("d", bytes(1000))
    cache.write_entry("e", bytes(4000))  # larger than the limit
    assert [key for key in "abcde" if cache.read_entry(key)] == ["a", "c", "d"]
    assert unrelated.exists() and not abandoned.exists()


def test_default_directory_and_its_description(tmp_path, monkeypatch):
    monkeypatch.delenv("FASTACT_CACHE_DIR")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: str(tmp_path / name))
    cache.write_entry("key", bytes(2**19))
    assert cache.describe_cache() == f"{tmp_path / 'fastact'}, 0.5 of 256 MiB"


def test_empty_setting_disables_the_cache(without_kernel_cache, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [compile_and_run(), compile_and_run()] == ["miss", "miss"]
    assert not list(tmp_path.iterdir())
    assert cache.describe_cache() == "off: FASTACT_CACHE_DIR is empty"
