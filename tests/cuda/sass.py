"""Compile generated source with NVRTC, and disassemble it to SASS. Needs no GPU.

`python -m tests.cuda.sass` prints the instructions per element of the 16-bit unary kernels.
"""

import re
import subprocess
import tempfile
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

from fastact_kernels.cuda import backend, device
from fastact_kernels.cuda.elementwise_source import build_default_module, create_default_loops

from .catalogue import join_sources, list_16_bit_unary_programs, split_into_batches

_CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
_LOCAL_MEMORY = re.compile(
    r"Function properties for (fastact_\w+)\n.*?(\d+) bytes stack frame, (\d+) bytes spill"
)
_JOB_CHARACTERS = 300_000  # large, to start nvdisasm few times
_SECTION = re.compile(r"^\.text\.(\w+):$", re.MULTILINE)
_LOOP = re.compile(r"^(\.L_x_\d+):\n(?: .*\n)*? .*BRA `\(\1\).*", re.MULTILINE)
_OPCODE = re.compile(r"\*/\s+(?:@\S+ )?([A-Z][\w.]+)")


class SassKernel(NamedTuple):
    local_bytes: int  # the stack frame and spills
    name: str
    cubin: bytes

    @property
    def code(self):
        """Lazy, because nvdisasm takes longer to start than NVRTC takes to compile a kernel."""
        return _disassemble(self.cubin)[self.name]


@cache
def find_missing_tool():
    try:
        from cuda.pathfinder import find_nvidia_binary_utility, load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("nvrtc")
    except (ImportError, RuntimeError):
        return "NVRTC"
    return None if find_nvidia_binary_utility("nvdisasm") else "nvdisasm"


def _compile_cubin(source, options):
    from cuda.bindings import nvrtc

    def fetch_bytes(get_size, get):
        buffer = bytearray(get_size(program)[1])
        get(program, buffer)
        return buffer

    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"fastact.cu", 0, [], [])
    try:
        (error,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = fetch_bytes(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode()
        assert not error and "warning" not in log, log
        return bytes(fetch_bytes(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@lru_cache(maxsize=16)
def _disassemble(cubin):
    from cuda.pathfinder import find_nvidia_binary_utility

    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "kernels.cubin")
        path.write_bytes(cubin)
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", "--no-dataflow", path]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *sections = _SECTION.split(listing)
    return dict(zip(sections[::2], sections[1::2], strict=True))


class NvrtcJob(NamedTuple):
    """Sources that share their templates, compiled as CuPy would."""

    sources: tuple[str, ...]
    architecture: int = 90
    options: tuple[str, ...] = (*device.COMPILER_OPTIONS, *_CUPY_OPTIONS)

    def compile(self):
        """Return a `SassKernel` for each kernel name."""
        options = [f"-arch=sm_{self.architecture}", "--no-cache", "--ptxas-options=-v"]
        cubin, log = _compile_cubin(join_sources(self.sources), [*self.options, *options])
        return {
            name: SassKernel(int(stack) + int(spills), name, cubin)
            for name, stack, spills in _LOCAL_MEMORY.findall(log)
        }


def create_jobs(sources, architecture=90):
    batches = split_into_batches(sources, _JOB_CHARACTERS)
    return [NvrtcJob(tuple(batch), architecture) for batch in batches]


def assert_no_spills(sources, kernels):
    assert len(kernels) == sum(source.count("__global__") for source in sources) > 0
    assert [name for name, kernel in kernels.items() if kernel.local_bytes] == []


def count_instructions_per_element(kernels):
    """Map (program name, dtype) to the count, for each 16-bit unary kernel in `kernels`."""
    counts = {}
    for program in list_16_bit_unary_programs():
        if kernel := kernels.get(build_default_module(program).kernel_names[0]):
            # Omit padding, the subroutine for extreme divisors, and loops over outer axes.
            executed = _LOOP.sub("", kernel.code.partition("\n$__internal")[0])
            opcodes = [opcode for opcode in _OPCODE.findall(executed) if opcode != "NOP"]
            loop, _ = create_default_loops(program)
            counts[program.name, program.dtype.name] = len(opcodes) / (
                loop.vector_size * loop.vector_count
            )
    return counts


if __name__ == "__main__":
    for job in create_jobs(map(backend.source, list_16_bit_unary_programs())):
        for (name, dtype), count in count_instructions_per_element(job.compile()).items():
            print(f"{name:<20} {dtype:<9} {count:5.1f}")
