"""Assemble a CUDA module's source: the templates, a `Program` struct, and its kernels.

The struct has the program's constants and its expressions as static functions; the templates' loops
are instantiated with it. The source includes no header, and needs no compiler option but C++17.
"""

import hashlib
import textwrap
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from ..ir.graph import Node
from ..ir.program import KernelOperand, Program
from . import constants
from .access import Access

# Large kernel parameters slow a launch, so layouts with more axes use separate kernels.
FEW_AXES, _MAX_AXES = 5, 32
_MAX_PARAMS_WORDS, _MAX_HEADER_WORDS = constants.MAX_PARAMS_BYTES // 8, 20
_COMMON_TEMPLATES = ("hardware", "operations", "storage", "axes")
_C_TYPES = {
    "float16": "Float16", "bfloat16": "BFloat16", "float32": "float", "float64": "double",
    "int8": "signed char", "int16": "short", "int32": "int", "int64": "long long",
    "uint8": "unsigned char", "uint16": "unsigned short", "uint32": "unsigned",
    "uint64": "unsigned long long", "bool": "bool",
}  # fmt: skip


class KernelDefinition(NamedTuple):
    loop_name: str  # the suffix of the kernel's name
    launch_bounds: str
    statement: str
    cluster_size: int = 1


class CudaModule(NamedTuple):
    source: str
    kernel_names: tuple[str, ...]


@cache
def read_template(name: str) -> str:
    return (files(__package__) / "templates" / f"{name}.cuh").read_text(encoding="utf-8")


def get_max_axis_count(program: Program, has_many_axes: bool) -> int:
    """Return the number of axes that fit in the kernel's parameter struct."""
    operand_count = len(program.operands) + 1
    free_words = _MAX_PARAMS_WORDS - _MAX_HEADER_WORDS - len(program.scalars) - operand_count
    return min(_MAX_AXES if has_many_axes else FEW_AXES, free_words // (3 + operand_count))


def map_nodes_to_elements(array: str, nodes: Iterable[Node]) -> dict[Node, str]:
    return {node: f"{array}[{k}]" for k, node in enumerate(nodes)}


def map_elements_to_nodes(array: str, nodes: Iterable[Node]) -> dict[str, Node]:
    return {f"{array}[{k}]": node for k, node in enumerate(nodes)}


def get_nodes(operands: Iterable[KernelOperand]) -> list[Node]:
    return [operand.node for operand in operands]


def render_operand(
    operand: KernelOperand, index: int, access: Access, slot: int, detail: int = 0
) -> str:
    """See `Operand` in templates/storage.cuh."""
    element = _C_TYPES[operand.dtype.name]
    element = element if operand.is_aligned else f"Unaligned<{element}>"
    return f"Operand<{element}, {index}, {access.name}, {slot}, {detail}>"


def render_types(types: Iterable[str]) -> str:
    return f"Types<{', '.join(types)}>"


def render_constants(**values: int) -> list[str]:
    return [
        f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"
        for name, value in values.items()
    ]


def _render_block(header: str, lines: Iterable[str]) -> str:
    return "\n".join([f"{header} {{", *(textwrap.indent(line, "    ") for line in lines), "}"])


def render_function(signature: str, lines: Iterable[str]) -> str:
    return _render_block(f"static FASTACT_INLINE {signature}", lines)


def render_struct(name: str, members: Iterable[str]) -> str:
    return _render_block(f"struct {name}", members) + ";"


def assemble_module(
    program: Program, templates: Sequence[str], members: Sequence[str],
    kernels: Sequence[KernelDefinition],
) -> CudaModule:  # fmt: skip
    """`members` are added to the `Program` struct, after `Real` and `SCALARS`."""
    real = f"using Real = {_C_TYPES[program.precision.dtype]};"
    scalar_count = render_constants(SCALARS=len(program.scalars))
    struct = render_struct("Program", [real, *scalar_count, *members])
    # The digest distinguishes a program's specializations, in profiles and in a translation unit.
    digest = hashlib.sha256(repr((struct, kernels)).encode()).hexdigest()[:8]
    name = f"fastact_{program.identifier}_{program.dtype.name}_{digest}"
    shared_constants = (
        f"[[maybe_unused]] constexpr int {key} = {value};"
        for key, value in vars(constants).items()
        if key.isupper()
    )
    parts = [
        _render_block("namespace fastact", shared_constants) + "\n",
        *map(read_template, (*_COMMON_TEMPLATES, *templates)),
        f"namespace fastact::{name} {{\n",
        struct + "\n",
    ]
    for kernel in kernels:
        cluster = f" __cluster_dims__({kernel.cluster_size})" * (kernel.cluster_size > 1)
        header = (
            f'extern "C" __global__ void __launch_bounds__({kernel.launch_bounds}){cluster}\n'
            f"{name}_{kernel.loop_name}(const __grid_constant__ Program::Params params)"
        )
        parts.append(_render_block(header, [kernel.statement]) + "\n")
    source = "\n".join([*parts, "}  // namespace\n"])
    return CudaModule(source, tuple(f"{name}_{kernel.loop_name}" for kernel in kernels))
