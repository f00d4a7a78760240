"""Launch a row program: compute its layout key, size its grid, and allocate its temporaries.

row_config.py chooses a kernel for each key, and defines the terms. The kernel is in
templates/rows.cuh. A *split* row is a streamed row that several blocks share: each block reduces
one *part*, and the next launch merges the parts' totals.
"""

from ..backend import Gpu
from ..ir.graph import Graph, row_sum
from ..ir.program import KernelOperand, Program, get_compute_dtype, intern_program
from ..llvm import cpython_abi as cpython
from ..llvm.builder import I64, Builder, Int, Variable, ceil_divide, native_function
from ..llvm.offset_calculator import OffsetCalculator
from ..llvm.structs import Arena, Field, Int64Pointer, Struct
from ..runtime.abi import LaunchLayout
from . import device, driver, params, row_config
from .access import emit_alignment
from .constants import MAX_PARAMS_BYTES
from .module_builder import FEW_AXES
from .params import emit_ceil_log2
from .row_config import KEY_HEADER_WORDS, MAX_VECTOR_SIZE, OperandLayout, RowLayout
from .row_source import analyze_program, build_module, find_scale, fold_unit_scale

# Bounds the error of an uncompensated float32 column sum to 2⁻¹⁵ of its terms' magnitudes.
MAX_ROWS_PER_COLUMN_SUM = 512
_LENGTH_BITS = 5  # the significant bits of a row length that select a configuration
_MAX_ADJACENT_ROWS = 256


class _RowHeader(Struct):
    """The leading fields of `RowParams` in templates/row_tile.cuh."""

    row_count = Field()
    row_length = Field()
    row_block_count = Field()
    tiles_per_part = Field()
    part_count = Field()  # blocks per split row
    last_pass = Field()  # at which this launch stops; a split row needs one launch per pass
    row_partials = Field()
    column_partials = Field()
    column_partials_stride = Field()
    outer_axis_count = Field()


class _RowLauncher(driver.LauncherState):
    real_bytes = Field()  # the size of the compute type
    scale_index = Field()  # the scalar that `fold_unit_scale` folds, or −1
    unit_bits = Field()  # 1.0 in the compute type
    row_partials_bytes = Field()  # per row and part
    column_count = Field()  # len(program.column_results)
    column_planes = Field()  # 2 if a column sum has a compensation term, else 1
    # What `create_launcher` returns for the program that adds the partial column sums.
    launch_column_sum = Field()
    column_sum_launcher = Field()


class _RowKernel(driver.LoadedKernel):
    rows_per_block = Field()
    cluster_size = Field()
    resident_clusters = Field()  # the number that the GPU runs concurrently
    is_streamed = Field()  # the remaining fields apply to streamed rows
    target_block_count = Field()  # 0 if rows must not be split
    threads_per_row = Field()
    vector_stride = Field()
    tile_elements = Field()
    first_pass = Field()  # at which a split row's first launch stops
    last_pass = Field()
    is_last_pass_split = Field()  # false if the last launch only stores row results


def _create_column_sum_program(program: Program) -> Program:
    graph, dtype = Graph(), get_compute_dtype(program.dtype)
    inputs = [KernelOperand(graph.input(k), dtype) for k in range(len(program.column_results))]
    pairs = zip(inputs, program.column_results, strict=True)
    sums = tuple(result._replace(node=row_sum(partials.node)) for partials, result in pairs)
    column_sum = Program(
        "column_sum", dtype, tuple(inputs), (), row_results=sums, is_rowwise=True,
        sums_gradients=True,
    )  # fmt: skip
    return intern_program(column_sum)


def create_launcher(program: Program, gpu: Gpu, arena: Arena) -> tuple[int, int]:
    """Return the addresses of the native launch function and of its state."""
    traits, limits = analyze_program(program), device.get_limits(gpu.index)
    loader = device.ModuleLoader(gpu)

    def build_kernel(key: bytes) -> _RowKernel:
        layout = row_config.parse_key(key)
        specialized = fold_unit_scale(program) if layout.has_unit_scale else program
        config = row_config.choose_config(specialized, layout, limits)
        tiling = config.kernel
        compiled = loader.load_kernel(
            build_module(specialized, tiling), 0, config.thread_count, config.shared_bytes,
            tiling.cluster_size,
        )  # fmt: skip
        resident_blocks = compiled.blocks_per_multiprocessor * limits.multiprocessor_count
        # A split row needs a launch per iteration, and only the device knows how many that is.
        wave_count = 0 if traits.has_iteration else row_config.STREAMED_WAVES
        is_fused = traits.fuses_last_pass and not tiling.is_online
        kernel: _RowKernel = arena.new_struct(
            _RowKernel, **compiled.fields, rows_per_block=config.rows_per_block,
            cluster_size=tiling.cluster_size, is_streamed=tiling.is_streamed,
            resident_clusters=row_config.count_clusters(resident_blocks, tiling.cluster_size),
            target_block_count=resident_blocks * wave_count,
            threads_per_row=config.threads_per_row, vector_stride=tiling.vector_stride,
            tile_elements=tiling.vectors * tiling.vector_size, first_pass=tiling.is_online,
            last_pass=traits.pass_count, is_last_pass_split=traits.has_results and not is_fused,
        )  # fmt: skip
        return kernel

    real, scale = get_compute_dtype(program.dtype), find_scale(program)
    real_bytes = real.itemsize
    launcher = arena.new_struct(
        _RowLauncher, **driver.get_launcher_fields(program, gpu, arena, build_kernel),
        scale_index=-1 if scale is None else program.scalars.index(scale),
        unit_bits=int(real.type(1).view(f"i{real_bytes}")),
        real_bytes=real_bytes, row_partials_bytes=2 * real_bytes * traits.reduction_count,
        column_count=len(program.column_results), column_planes=1 + traits.compensates_columns,
    )  # fmt: skip
    if program.column_results:
        launch, sum_launcher = create_launcher(_create_column_sum_program(program), gpu, arena)
        launcher.set(launch_column_sum=launch, column_sum_launcher=sum_launcher)
    return _launch_rows.address, launcher.address


def _emit_length_alignment(length: Int) -> Int:
    bits = length | MAX_VECTOR_SIZE
    return bits & -bits


def _emit_layout_key(
    builder: Builder, launcher: _RowLauncher, layout: LaunchLayout, key: Int64Pointer
) -> None:
    """Write a `RowLayout`, and then an `OperandLayout` for each operand."""
    inner, outer, length = layout.inner, layout.outer, layout.inner_size
    stride_difference = Variable(builder, 0)  # negative if strides across rows are the smaller
    with builder.for_range(0, layout.operand_count - 1) as k:
        size, stride = launcher.element_sizes[k], inner.get_axis(0).strides[k]
        row_stride = outer.get_axis(0).strides[k]
        difference = builder.select(stride.equals(0), 0, abs(row_stride) - abs(stride))
        stride_difference.set(stride_difference + difference)
        inner_strides = Variable(builder, 0)
        with builder.for_range(0, inner.axis_count) as j:
            inner_strides.set(inner_strides | inner.get_axis(j).strides[k])
        is_dense, extent = Variable(builder, stride.equals(size)), Variable(builder, length * size)
        with builder.for_range(0, builder.select(layout.outer_size > 1, outer.axis_count, 0)) as j:
            is_dense.set(is_dense & outer.get_axis(j).strides[k].equals(extent))
            extent.set(extent * outer.get_axis(j).length)
        along = emit_alignment(layout, k, inner.drop_innermost_axis(), outer)
        across = emit_alignment(layout, k, inner, outer.drop_innermost_axis())
        fields = OperandLayout(
            alignment_along=builder.select(stride.equals(size), along, 0),
            alignment_across=builder.select(row_stride.equals(size), across, 0),
            is_dense=is_dense.zero_extend(),
            is_row_invariant=(inner_strides.equals(0) & (length > 1)).zero_extend(),
            is_shared_by_rows=(row_stride.equals(0) & (layout.outer_size > 1)).zero_extend(),
        )
        _emit_stores(key.advance(KEY_HEADER_WORDS + k * len(fields)), fields)
    dropped_bits = builder.max(emit_ceil_log2(length) - _LENGTH_BITS, 0)
    adjacent_rows = builder.min(outer.get_axis(0).length, _MAX_ADJACENT_ROWS)
    has_unit_scale = Variable(builder, 0)
    with builder.if_then(launcher.scale_index >= 0):
        scale = layout.scalars[launcher.scale_index]
        has_unit_scale.set(scale.equals(launcher.unit_bits).zero_extend())
    header = RowLayout(
        max_length=ceil_divide(length, 1 << dropped_bits) << dropped_bits,
        length_alignment=_emit_length_alignment(inner.get_axis(0).length),
        inner_axis_count=inner.axis_count,
        is_across=((stride_difference < 0) & (layout.outer_size > 1)).zero_extend(),
        max_adjacent_rows=1 << emit_ceil_log2(adjacent_rows),
        adjacent_rows_alignment=_emit_length_alignment(outer.get_axis(0).length),
        has_one_outer_axis=outer.axis_count.equals(1).zero_extend(),
        has_many_axes=(inner.axis_count + outer.axis_count > FEW_AXES).zero_extend(),
        has_masked_suffix=layout.is_causal,
        has_unit_scale=has_unit_scale,
    )
    _emit_stores(key, header[:KEY_HEADER_WORDS])


def _emit_stores(destination: Int64Pointer, values: tuple[object, ...]) -> None:
    for index, value in enumerate(values):
        destination[index] = value


def _emit_row_split(kernel: _RowKernel, header: _RowHeader, block_count: Int) -> None:
    """Split streamed rows among blocks, if they are too few to fill the GPU."""
    builder = block_count.builder
    stripe_count = ceil_divide(header.row_length, kernel.tile_elements * kernel.vector_stride)
    tile_count = stripe_count * kernel.vector_stride
    step_count = builder.max(ceil_divide(tile_count, kernel.threads_per_row), 1)
    max_parts = builder.max(kernel.target_block_count.udiv(builder.max(block_count, 1)), 1)
    steps_per_part = builder.max(ceil_divide(step_count, max_parts), row_config.MIN_STEPS_PER_PART)
    header.tiles_per_part = steps_per_part * kernel.threads_per_row
    header.part_count = ceil_divide(step_count, steps_per_part)


def _emit_column_sum_launch(
    launcher: _RowLauncher, layout: LaunchLayout, header: _RowHeader, partial_count: Int
) -> Int:
    """Add the partial sums in a fixed order, with a row program that reduces across them."""
    count, stride = launcher.column_count, header.column_partials_stride
    builder, operand_count = partial_count.builder, 2 * count + 1
    # The operands are the partial sums, the results, and the (unused) visible count.
    starts = Int64Pointer.alloca(builder, 3 * operand_count + 2)  # the two axes follow
    inner, outer = (
        OffsetCalculator(starts.advance(offset).address, builder.to_int(1), operand_count)
        for offset in (operand_count, 2 * operand_count + 1)
    )
    inner.reset_axis(0)
    outer.reset_axis(0)
    inner_axis, outer_axis = inner.get_axis(0), outer.get_axis(0)
    inner_axis.length, outer_axis.length = partial_count, header.row_length
    starts[2 * count] = 0
    with builder.for_range(0, count) as k:
        result = layout.operand_count - 1 - count + k
        starts[k], starts[count + k] = header.column_partials + k * stride, layout.starts[result]
        inner_axis.strides[k], outer_axis.strides[k] = count * stride, launcher.real_bytes
        outer_axis.strides[count + k] = layout.inner.get_axis(0).strides[result]
    sum_layout = LaunchLayout.alloca(builder).set(
        operand_count=operand_count, starts=starts, scalars=0, is_causal=0,
        outer_dims=outer.address, outer_ndim=1, outer_size=header.row_length,
        inner_dims=inner.address, inner_ndim=1, inner_size=partial_count,
    )  # fmt: skip
    arguments = launcher.column_sum_launcher, sum_layout.address
    return builder.to_int(builder.call(launcher.launch_column_sum, *arguments, returns=I64))


@native_function
def _launch_rows(builder: Builder, launcher_address: Int, layout_address: Int) -> Int:
    launcher, layout = _RowLauncher(launcher_address), LaunchLayout(layout_address)
    params.emit_axis_count_check(layout.inner_ndim + layout.outer_ndim, launcher.max_axis_count)
    key_length = (layout.operand_count - 1) * len(OperandLayout._fields) + KEY_HEADER_WORDS
    key, buffer = Int64Pointer.alloca(builder, key_length), builder.alloca(MAX_PARAMS_BYTES)
    _emit_layout_key(builder, launcher, layout, key)
    kernel = _RowKernel(driver.emit_kernel_lookup(launcher, key, key_length))
    row_blocks = ceil_divide(layout.outer_size, kernel.rows_per_block)
    padded_length = layout.inner_size + MAX_VECTOR_SIZE - 1 & -MAX_VECTOR_SIZE
    header = _RowHeader(buffer).set(
        row_count=layout.outer_size, row_length=layout.inner_size, row_block_count=row_blocks,
        part_count=1, row_partials=0, column_partials=0, outer_axis_count=layout.outer_ndim,
        column_partials_stride=padded_length * launcher.real_bytes,
    )  # fmt: skip
    params.emit_operand_params(
        buffer, _RowHeader.SIZE, layout, launcher.scalar_count, layout.inner, layout.outer
    )

    block_count, has_columns = Variable(builder, row_blocks), launcher.column_count > 0
    with builder.if_then(has_columns & (row_blocks > 0)):  # persistent blocks, equally loaded
        wave_count = ceil_divide(row_blocks, kernel.resident_clusters)
        row_blocks_per_cluster = builder.min(wave_count, MAX_ROWS_PER_COLUMN_SUM)
        block_count.set(ceil_divide(row_blocks, row_blocks_per_cluster))
    with builder.if_then(kernel.is_streamed.not_equals(0)):
        _emit_row_split(kernel, header, block_count.get())
    is_split = header.part_count > 1
    partial_count = block_count * kernel.rows_per_block * launcher.column_planes
    column_bytes = partial_count * launcher.column_count * header.column_partials_stride
    row_bytes = launcher.row_partials_bytes * header.row_count * header.part_count
    temporary_bytes = column_bytes + is_split.zero_extend() * row_bytes
    temporary = Variable(builder, 0)
    # It can be freed right after the launch: the pool reuses it only on the same stream.
    with builder.if_then(temporary_bytes > 0):
        temporary.set(cpython.call_object(launcher.allocate, [cpython.box_int(temporary_bytes)]))
        builder.return_if(temporary.equals(0), 1)
        header.column_partials = cpython.unbox_int(cpython.PyTuple(temporary.get()).items[1])
        header.row_partials = header.column_partials + column_bytes

    status = Variable(builder, 0)
    first_pass = builder.select(is_split, kernel.first_pass, kernel.last_pass)
    with builder.for_range(first_pass, kernel.last_pass + 1) as last_pass:
        with builder.if_then(status.equals(0) & (block_count > 0)):
            header.last_pass = last_pass
            covers_parts = (last_pass < kernel.last_pass) | kernel.is_last_pass_split.not_equals(0)
            part_count = builder.select(covers_parts, header.part_count, 1)
            grid = block_count * kernel.cluster_size, part_count
            status.set(driver.launch_kernel(launcher_address, kernel.address, buffer, *grid))
    with builder.if_then(status.equals(0) & has_columns & (header.row_length > 0)):
        status.set(_emit_column_sum_launch(launcher, layout, header, partial_count))
    cpython.decref(temporary.get())
    return status
