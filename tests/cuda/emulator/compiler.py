"""Compile generated CUDA source for the host, with hardware.h in place of hardware.cuh."""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__

from fastact_kernels.cuda.module_builder import read_template

from ..catalogue import PROGRAM_START, join_sources, split_into_batches

_DIRECTORY = Path(__file__).parent
KERNEL_SIGNATURE = re.compile(
    r"void __launch_bounds__\((?P<max_threads>\w+)(?:, 1)?\)"
    r"(?: __cluster_dims__\((?P<cluster>\d+)\))?\s+"
    r"(?P<name>\w+)\(const __grid_constant__ (?P<params>\S+) params\)"
)
_HOST_SIGNATURE = r"void \g<name>(const \g<params>& params)"
_COMPILER = ["g++", "-std=c++17", "-fPIC", "-pipe", "-ffp-contract=off", "-fno-strict-aliasing"]
_COMPILER.append("-fno-exceptions")
if platform.machine() == "x86_64" and __cpu_features__["FMA3"]:
    _COMPILER.append("-mfma")
# Compilation takes most of these tests' time, and g++ has a high fixed cost per function. So each
# kernel is flattened into one function, in one step, with few optimizations. A conflict table of
# size 0 selects the fast register allocator.
_KERNEL_FLAGS = [
    "-Og", "-fwhole-program", "-w", "-fno-early-inlining", "--param=ira-max-conflict-table-size=0",
    "-fno-asynchronous-unwind-tables", "-fno-tree-pta", "-fno-tree-fre", "-fno-dse",
    "-fno-forward-propagate", "-fno-guess-branch-probability", "-fno-cprop-registers",
]  # fmt: skip
_KERNEL_LINK_FLAGS = ["-shared", "-Wl,-Bsymbolic", "-nostdlib", "-fno-use-linker-plugin", "-s"]


class HostCompiler:
    """Caches libraries in `directory`. `edit` transforms each source, to inject a fault."""

    def __init__(self, directory, architecture=90, edit=lambda source: source):
        self._directory, self._architecture, self._edit = directory, architecture, edit
        self._batches, self._host_sources, self._libraries = {}, {}, {}
        directory.mkdir(exist_ok=True)
        self._header = (_DIRECTORY / "hardware.h").read_text("utf-8")
        scheduler = (_DIRECTORY / "scheduler.cpp").read_text("utf-8")
        command = [*_COMPILER, "-O2", "-shared", "-Wl,-Bsymbolic", "-x", "c++", "-"]
        self._scheduler = self._build(".so", command, scheduler)
        self.run_grid = ctypes.CDLL(self._scheduler).run_grid
        self.run_grid.restype = ctypes.c_char_p

    def register_batches(self, sources):
        """Compile each of `sources` together with its batch, to amortize the fixed costs."""
        for batch in split_into_batches(sources):
            self._batches.update(dict.fromkeys(batch, tuple(batch)))

    def translate(self, source):
        """Return the host's C++ source for a CUDA module and the rest of its batch."""
        batch = self._batches.get(source, (source,))
        if batch not in self._host_sources:
            source = join_sources(batch).replace(read_template("hardware"), self._header)
            self._host_sources[batch] = KERNEL_SIGNATURE.sub(_HOST_SIGNATURE, self._edit(source))
        return self._host_sources[batch]

    def load_library(self, source):
        """`source` is a result of `translate`."""
        if source not in self._libraries:
            try:
                path = self._compile(source)
            except subprocess.CalledProcessError:
                # It may call a CUDA math function that C has too. <math.h> is slow to parse.
                path = self._compile("#include <math.h>\n" + source, "-lm")
            self._libraries[source] = ctypes.CDLL(path)
        return self._libraries[source]

    def _compile(self, source, *libraries):
        """Return the path of a shared library. The templates become a precompiled header."""
        templates, separator, programs = source.partition(PROGRAM_START)
        command = [*_COMPILER, *_KERNEL_FLAGS, f"-D__CUDA_ARCH__={self._architecture}0"]
        header = self._build(".h.gch", [*command, "-x", "c++-header", "/dev/stdin"], templates)
        command += [*_KERNEL_LINK_FLAGS, "-include", header.removesuffix(".gch"), "-x", "c++", "-"]
        command += ["-x", "none", self._scheduler, *libraries]
        return self._build(".so", command, separator + programs)

    def _build(self, suffix, command, source=""):
        """Return the path of `command`'s output for the input `source`. Run it if that is new."""
        digest = hashlib.sha256(repr((command, source)).encode()).hexdigest()
        path = self._directory / f"{digest}{suffix}"
        if not path.exists():
            temporary = self._directory / f"{digest}.{os.getpid()}"
            result = subprocess.run(
                [*command, "-o", temporary], input=source, capture_output=True, encoding="utf-8"
            )
            if result.returncode:
                error = subprocess.CalledProcessError(result.returncode, command[0])
                error.add_note(result.stderr)
                error.add_note(f"Define any undeclared function in {_DIRECTORY / 'hardware.h'}.")
                raise error
            temporary.replace(path)
        return str(path)
