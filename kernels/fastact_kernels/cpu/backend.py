"""The CPU implementation of the `fastact_kernels.backend.Backend` protocol."""

from ..ir.program import Program
from ..llvm.structs import Arena
from ..runtime.abi import KernelCompiler
from .decompose import decompose_for_cpu
from .elementwise import driver
from .elementwise.kernel import build_kernel
from .reduction import launch
from .reduction.kernel import build_kernels
from .summation import driver as summation


def _compile_program(program: Program, arena: Arena) -> tuple[int, int]:
    if summation.get_sums(program):
        return summation.compile_program(program, arena, _compile_program)
    return (launch if program.is_rowwise else driver).compile_program(program, arena)


def get_compiler(gpu: None) -> KernelCompiler:
    return _compile_program


def render_source(program: Program) -> str:
    if summation.get_sums(program):
        program = summation.rewrite_to_accumulate(program)
    if program.is_rowwise:
        return build_kernels(program, use_disk_cache=False).contiguous.get_assembly()
    return build_kernel(decompose_for_cpu(program), use_disk_cache=False).function.get_assembly()
