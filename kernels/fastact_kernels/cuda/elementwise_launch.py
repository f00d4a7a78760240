"""Launch an elementwise program: classify its operands' strides, and select a loop for them.

The layout key is a flag for more than FEW_AXES axes, then one `_StridePattern` per operand. The
kernel is in templates/elementwise.cuh.
"""

from enum import IntEnum

from ..backend import Gpu
from ..ir.program import Program
from ..llvm.builder import Builder, Int, Variable, ceil_divide, native_function
from ..llvm.structs import Arena, Field, Int64Pointer, Struct
from ..runtime.abi import LaunchLayout
from . import device, driver, params
from .access import Access, emit_alignment
from .constants import ELEMENTWISE_THREADS, MAX_PARAMS_BYTES, VECTOR_BYTES
from .elementwise_source import build_module, create_default_loops, create_vectorized_loop
from .module_builder import FEW_AXES

# Below this element count, a second launch for a tail costs more than vector accesses save.
MIN_ELEMENTS_FOR_TAIL_LAUNCH = 2**18


class _StridePattern(IntEnum):
    """An operand's layout along the innermost axis."""

    STRIDED = 0
    CONTIGUOUS = 1
    CACHED = 2  # contiguous, and broadcast along the next axis, as a bias is
    BROADCAST = 3
    EVEN = 4  # interleaved with the adjacent operand, which is ODD
    ODD = 5


_ACCESSES = {
    _StridePattern.CONTIGUOUS: Access.VECTOR,
    _StridePattern.CACHED: Access.VECTOR,
    _StridePattern.BROADCAST: Access.BROADCAST,
    _StridePattern.EVEN: Access.INTERLEAVED,
    _StridePattern.ODD: Access.INTERLEAVED,
}


class _ElementwiseHeader(Struct):
    vector_count = Field()
    axis_count = Field()


class _ElementwiseLauncher(driver.LauncherState):
    input_count = Field()
    max_vector_size = Field()
    type_ids = Field(Int64Pointer)  # equal for operands that could be interleaved


class _ElementwiseKernel(driver.LoadedKernel):
    vector_size = Field()
    vectors_per_block = Field()


def create_launcher(program: Program, gpu: Gpu, arena: Arena) -> tuple[int, int]:
    """Return the addresses of the native launch function and of its state."""
    default_loops, loader = create_default_loops(program), device.ModuleLoader(gpu)
    input_count = len(program.inputs)

    def build_kernel(key: bytes) -> _ElementwiseKernel:
        has_many_axes, *patterns = memoryview(key).cast("q")
        loop = default_loops[1]  # strided
        if _StridePattern.STRIDED not in patterns:
            accesses = [_ACCESSES[_StridePattern(pattern)] for pattern in patterns]
            cached = (_StridePattern.CACHED, _StridePattern.BROADCAST)
            streamed_inputs = sum(pattern not in cached for pattern in patterns[:input_count])
            is_odd = [pattern == _StridePattern.ODD for pattern in patterns]
            loop = create_vectorized_loop(program, accesses, is_odd, streamed_inputs)
        loops = default_loops if loop in default_loops and not has_many_axes else (loop,)
        module = build_module(program, loops, bool(has_many_axes))
        compiled = loader.load_kernel(module, loops.index(loop), ELEMENTWISE_THREADS)
        kernel: _ElementwiseKernel = arena.new_struct(
            _ElementwiseKernel, **compiled.fields, vector_size=loop.vector_size,
            vectors_per_block=ELEMENTWISE_THREADS * loop.vector_count,
        )  # fmt: skip
        return kernel

    types = [(arg.dtype, arg.is_aligned, k < input_count) for k, arg in enumerate(program.operands)]
    launcher = arena.new_struct(
        _ElementwiseLauncher, **driver.get_launcher_fields(program, gpu, arena, build_kernel),
        input_count=input_count, max_vector_size=default_loops[0].vector_size,
        type_ids=arena.new_array(map(types.index, types)),
    )  # fmt: skip
    return _launch_elementwise.address, launcher.address


def _emit_is_interleaved(
    layout: LaunchLayout, launcher: _ElementwiseLauncher, even: Int, odd: Int
) -> Int:
    builder, axes, size = even.builder, layout.outer, launcher.element_sizes[even]
    is_pair = Variable(builder, launcher.type_ids[even].equals(launcher.type_ids[odd]))
    is_pair.set(is_pair & (layout.starts[odd] - layout.starts[even]).equals(size))
    with builder.for_range(0, axes.axis_count) as k:
        is_pair.set(is_pair & axes.get_axis(k).strides[even].equals(axes.get_axis(k).strides[odd]))
    return is_pair & _emit_is_aligned(layout, launcher, even)


def _emit_is_aligned(layout: LaunchLayout, launcher: _ElementwiseLauncher, operand: Int) -> Int:
    vector_bytes = launcher.element_sizes[operand] * launcher.max_vector_size
    alignment = emit_alignment(layout, operand, layout.outer.drop_innermost_axis())
    return alignment >= operand.builder.min(vector_bytes, VECTOR_BYTES)


def _emit_patterns(
    builder: Builder, launcher: _ElementwiseLauncher, layout: LaunchLayout, patterns: Int64Pointer
) -> Int:
    """Write each operand's `_StridePattern`. Return whether they all allow a vectorized loop."""
    axes, count = layout.outer, layout.operand_count
    k, is_vectorizable = Variable(builder, 0), Variable(builder, count > 0)
    with builder.while_loop(lambda: k < count):
        index = k.get()
        stride, size = axes.get_axis(0).strides[index], launcher.element_sizes[index]
        patterns[index] = _StridePattern.STRIDED
        with builder.if_then(stride.equals(size) & _emit_is_aligned(layout, launcher, index)):
            patterns[index] = _StridePattern.CONTIGUOUS
            with builder.if_then(axes.axis_count > 1):
                with builder.if_then(axes.get_axis(1).strides[index].equals(0)):
                    patterns[index] = _StridePattern.CACHED
        may_broadcast = (index < launcher.input_count) & (launcher.input_count > 1)
        with builder.if_then(stride.equals(0) & may_broadcast):
            patterns[index] = _StridePattern.BROADCAST
        with builder.if_then(stride.equals(2 * size) & (index + 1 < count)):
            even = index + (layout.starts[index + 1] < layout.starts[index]).zero_extend()
            odd = 2 * index + 1 - even
            with builder.if_then(_emit_is_interleaved(layout, launcher, even, odd)):
                patterns[even], patterns[odd] = _StridePattern.EVEN, _StridePattern.ODD
                k.set(k + 1)
        is_vectorizable.set(is_vectorizable & patterns[index].not_equals(_StridePattern.STRIDED))
        k.set(k + 1)
    return is_vectorizable.get()


@native_function
def _launch_elementwise(builder: Builder, launcher_address: Int, layout_address: Int) -> None:
    launcher, layout = _ElementwiseLauncher(launcher_address), LaunchLayout(layout_address)
    params.emit_axis_count_check(layout.outer_ndim, launcher.max_axis_count)
    innermost, operand_count = layout.outer.get_axis(0), layout.operand_count
    key = Int64Pointer.alloca(builder, operand_count + 1)
    buffer = builder.alloca(MAX_PARAMS_BYTES)
    key[0], patterns = (layout.outer_ndim > FEW_AXES).zero_extend(), key.advance(1)
    length, strides = innermost.length, Int64Pointer.alloca(builder, operand_count)
    row_count, rounded_length = layout.outer_size.udiv(length), length & -launcher.max_vector_size
    is_large = layout.outer_size >= MIN_ELEMENTS_FOR_TAIL_LAUNCH
    is_worthwhile = rounded_length.equals(length) | is_large
    is_vectorizable = _emit_patterns(builder, launcher, layout, patterns)
    vectorized_length = builder.select(is_worthwhile & is_vectorizable, rounded_length, 0)
    # Step 0 launches the vectorized part of the innermost axis, and step 1 its tail.
    with builder.for_range(0, 2) as step:
        part_length = builder.select(step.equals(0), vectorized_length, length - vectorized_length)
        with builder.if_then(part_length > 0):
            kernel = _ElementwiseKernel(driver.emit_kernel_lookup(launcher, key, operand_count + 1))
            innermost.length = part_length.udiv(kernel.vector_size)
            strides.copy_from(innermost.strides, operand_count)
            with builder.for_range(0, operand_count) as k:
                innermost.strides[k] *= kernel.vector_size
            vector_count = row_count * innermost.length
            _ElementwiseHeader(buffer).set(vector_count=vector_count, axis_count=layout.outer_ndim)
            params.emit_operand_params(
                buffer, _ElementwiseHeader.SIZE, layout, launcher.scalar_count, layout.outer
            )
            block_count = ceil_divide(vector_count, kernel.vectors_per_block)
            status = driver.launch_kernel(launcher_address, kernel.address, buffer, block_count, 1)
            builder.return_if_error(status)
            with builder.for_range(0, operand_count) as k:
                layout.starts[k] += innermost.strides[k] * innermost.length
                innermost.strides[k] = strides[k]
        with builder.for_range(0, operand_count) as k:
            patterns[k] = _StridePattern.STRIDED
