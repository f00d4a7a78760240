"""The CUDA implementation of the `fastact_kernels.backend.Backend` protocol."""

from ..backend import Gpu
from ..ir.program import Program
from ..llvm.structs import Arena
from ..runtime.abi import KernelCompiler
from . import elementwise_launch, elementwise_source, row_config, row_launch, row_source
from .device import H100, check_device_supported


def get_compiler(gpu: Gpu) -> KernelCompiler:
    check_device_supported(gpu.index)

    def create_launcher(program: Program, arena: Arena) -> tuple[int, int]:
        launch = row_launch if program.is_rowwise else elementwise_launch
        return launch.create_launcher(program, gpu, arena)

    return create_launcher


def render_source(program: Program) -> str:
    """Return the source for contiguous arrays. Rows have 4,096 elements, on an H100."""
    if not program.is_rowwise:
        return elementwise_source.build_default_module(program).source
    layout = row_config.create_contiguous_layout(program, 4096)
    config = row_config.choose_config(program, layout, H100)
    return row_source.build_module(program, config.kernel).source
