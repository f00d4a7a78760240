"""Detect the CPU, its cache sizes and the library versions, for result files and `fastact info`.

Each `_query_*` function returns the CPU's name, and its cache sizes in bytes by level.
"""

import ctypes
import platform
import struct
import subprocess
import sys
from pathlib import Path

import llvmlite
import numba
import numpy
from loky import cpu_count
from msgspec import UNSET

import fastact
from fastact_kernels.llvm.jit import get_target

from .results import Machine

# Used if the system does not report the sizes. `Machine.caches_assumed` is then true.
_DEFAULT_CACHE_BYTES = {2: 2**20, 3: 2**25}


def _query_linux() -> tuple[str, dict[int, int]]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    size_files = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    caches = {
        int(file.with_name("level").read_text()): int(file.read_text().strip("K\n")) * 1024
        for file in size_files
    }
    return next(iter(names), ""), caches


def _query_macos() -> tuple[str, dict[int, int]]:
    # Only Apple's processors have performance levels, and they report no L3.
    levels = {"hw.l2cachesize": 2, "hw.perflevel0.l2cachesize": 2, "hw.l3cachesize": 3}
    command = ["/usr/sbin/sysctl", "machdep.cpu.brand_string", *levels]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    values = {key: value for key, _, value in (line.partition(": ") for line in lines)}
    caches = {level: int(values[key]) for key, level in levels.items() if int(values.get(key) or 0)}
    return values.get("machdep.cpu.brand_string", ""), caches


# Windows' SYSTEM_LOGICAL_PROCESSOR_INFORMATION for a cache: processors, relationship, level, size.
_PROCESSOR_RECORD = struct.Struct("<Q I4x B3x I8x")
_RELATION_CACHE = 2


def _query_windows() -> tuple[str, dict[int, int]]:
    get_information = ctypes.windll.kernel32.GetLogicalProcessorInformation  # type: ignore[attr-defined,unused-ignore]
    length = ctypes.pointer(ctypes.c_uint32())
    get_information(None, length)  # only sets the length
    get_information(buffer := ctypes.create_string_buffer(length[0]), length)
    return platform.processor(), {
        level: size
        for processors, relationship, level, size in _PROCESSOR_RECORD.iter_unpack(buffer.raw)
        if relationship == _RELATION_CACHE and processors & 1  # CPU 0's caches, as on Linux
    }


def detect_machine(gpu: str | None = None) -> Machine:
    queries = {"linux": _query_linux, "darwin": _query_macos, "win32": _query_windows}
    name, reported = queries.get(sys.platform, lambda: (platform.processor(), {}))()
    caches = reported if reported.get(2) else _DEFAULT_CACHE_BYTES
    return Machine(
        cpu=name or platform.machine(),
        architecture=get_target().cpu,
        instruction_set=get_target().instruction_set,
        cpus=cpu_count(),
        l2_bytes=caches[2],
        last_cache_bytes=caches[max(caches)],
        system=f"{platform.system()} {platform.machine()}",
        gpu=gpu,
        caches_assumed=caches is _DEFAULT_CACHE_BYTES or UNSET,
    )


def get_versions() -> dict[str, str]:
    modules = [fastact, numpy, numba, llvmlite, sys.modules.get("cupy")]
    versions = {module.__name__: module.__version__ for module in modules if module}
    return {"python": platform.python_version(), **versions}
