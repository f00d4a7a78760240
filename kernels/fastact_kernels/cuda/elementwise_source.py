"""Render the CUDA source of an elementwise program. See templates/elementwise.cuh."""

from collections.abc import Sequence
from typing import NamedTuple

from ..ir.program import Program, cache_per_program
from . import module_builder as cpp
from .access import Access
from .constants import VECTOR_BYTES
from .fast_math import decompose_program
from .module_builder import CudaModule, get_nodes, map_elements_to_nodes, map_nodes_to_elements
from .renderer import find_uniform_values, render_body, render_statements

_MIN_BYTES_IN_FLIGHT = 32  # loads per thread


class ElementwiseLoop(NamedTuple):
    """A kernel whose threads each process `vector_count` vectors of `vector_size` elements."""

    name: str
    vector_size: int
    vector_count: int
    accesses: tuple[Access, ...]
    # Per operand: whether it is INTERLEAVED and has the odd elements of its pair.
    is_odd: tuple[bool, ...]


def create_vectorized_loop(
    program: Program, accesses: Sequence[Access], is_odd: Sequence[bool], streamed_inputs: int
) -> ElementwiseLoop:
    """`streamed_inputs` counts the inputs read from DRAM; broadcast inputs stay in the cache."""
    step = 2 if Access.INTERLEAVED in accesses else 1
    vector_size = VECTOR_BYTES // step // program.dtype.itemsize
    vector_count = max(1, _MIN_BYTES_IN_FLIGHT * step // (VECTOR_BYTES * max(streamed_inputs, 1)))
    return ElementwiseLoop("vectorized", vector_size, vector_count, tuple(accesses), tuple(is_odd))


def create_default_loops(program: Program) -> tuple[ElementwiseLoop, ElementwiseLoop]:
    """Return the loops for contiguous operands and for arbitrary strides."""
    count = len(program.operands)
    accesses, is_odd = [Access.VECTOR] * count, [False] * count
    loop = create_vectorized_loop(program, accesses, is_odd, len(program.inputs))
    return loop, loop._replace(name="strided", vector_size=1, vector_count=2 * loop.vector_count)


def build_default_module(program: Program) -> CudaModule:
    return build_module(program, create_default_loops(program))


@cache_per_program
def _render_members(program: Program) -> list[str]:
    program = decompose_program(program)
    inputs = map_nodes_to_elements("inputs", get_nodes(program.inputs))
    scalars = map_nodes_to_elements("scalars", program.scalars)
    uniforms = [*scalars, *find_uniform_values(program.roots, scalars)]
    input_count, result_count = len(program.inputs), len(program.results)
    return [
        *cpp.render_constants(INPUTS=input_count, RESULTS=result_count, UNIFORMS=len(uniforms)),
        cpp.render_function(
            "void compute_uniforms(const Real* scalars, Real* invariants)",
            render_statements(map_elements_to_nodes("invariants", uniforms), scalars),
        ),
        *render_body(program.roots, inputs | map_nodes_to_elements("invariants", uniforms)),
    ]


def _render_operands(program: Program, loop: ElementwiseLoop, first: int, count: int) -> str:
    """Render the `Operand` types of `count` operands. An interleaved pair has one type."""
    types, slots = [], iter(range(count))
    for slot in slots:
        access, odd_slot = loop.accesses[first + slot], 0
        if access is Access.INTERLEAVED:
            pair = slot, next(slots)
            slot, odd_slot = pair[::-1] if loop.is_odd[first + slot] else pair
        index = first + slot
        types.append(cpp.render_operand(program.operands[index], index, access, slot, odd_slot))
    return cpp.render_types(types) + "()"


def build_module(
    program: Program, loops: Sequence[ElementwiseLoop], has_many_axes: bool = False
) -> CudaModule:
    input_count, max_axes = len(program.inputs), cpp.get_max_axis_count(program, has_many_axes)
    params = f"using Params = ElementwiseParams<Real, INPUTS + RESULTS, SCALARS, {max_axes}>;"
    kernels = [
        cpp.KernelDefinition(
            loop.name,
            "ELEMENTWISE_THREADS",
            f"run_elementwise<Program, {loop.vector_size}, {loop.vector_count}>(params,\n"
            f"    {_render_operands(program, loop, 0, input_count)},\n"
            f"    {_render_operands(program, loop, input_count, len(program.results))});",
        )
        for loop in loops
    ]
    members = [*_render_members(program), params]
    return cpp.assemble_module(program, ["elementwise"], members, kernels)
