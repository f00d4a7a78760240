"""Launch heuristics for row programs: map a `RowLayout` to a kernel configuration.

A *vector* is up to 16 bytes of consecutive elements of a row, and a *tile* is the set of vectors
that one thread has in registers. A *resident* row fits in the tiles of a warp, block or cluster,
and is read once; a *streamed* row is read again in each pass. Lanes run *along* a row (an inner
reduction) or *across* adjacent rows (an outer reduction).

The tiling depends on the row length. Alignment and strides select only each operand's `Access`, so
a row's result does not depend on its address. One kernel serves a bucket of lengths.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import batched
from typing import Any, NamedTuple

from ..ir.program import Program, get_compute_dtype
from ..llvm.builder import ceil_divide
from .access import Access, is_aligned_for
from .constants import VECTOR_BYTES, WARP
from .device import DeviceLimits
from .row_source import RowKernelConfig, analyze_program

MAX_VECTOR_SIZE = 8
MAX_THREADS = 512  # per block, which leaves each thread 128 registers
WARP_LEVEL_THREADS = 128  # per block, when a row needs at most one warp
CLUSTER_THREADS = 256  # per block of a cluster, unless the row needs more
STREAMED_THREADS = 256
STREAMED_WAVES = 4  # streamed rows are split until their blocks fill the GPU this many times
MIN_STEPS_PER_PART = 2  # tiles per thread in one part of a split row
TILE_ELEMENTS = 32  # per thread and row: enough to amortize the reduction across threads
TILE_BYTES = 128  # the preferred size of a tile, over all inputs
MAX_TILE_BYTES = 192
MAX_CACHED_BYTES = 160  # per thread, for a value cached between passes
SHORT_ROWS_PER_THREAD = 4
MIN_SPACING = 4  # see `RowKernelConfig.spacing`
_SECTOR_BYTES = 32
_STAGING_PADDING = 32


class OperandLayout(NamedTuple):
    """One operand's words in a layout key. An alignment is 0 if that axis is not contiguous."""

    alignment_along: Any  # in bytes, of each contiguous run of elements within a row
    alignment_across: Any  # the same for runs across rows
    is_dense: Any  # whether each row starts where the one before it ends
    is_row_invariant: Any
    is_shared_by_rows: Any  # broadcast across rows, like a weight


class RowLayout(NamedTuple):
    """A layout key. The fields are `Int`s while row_launch.py emits it, and ints once parsed."""

    max_length: Any  # the row length, rounded up to its bucket
    length_alignment: Any  # the power of two up to 8 that divides the length of the innermost axis
    inner_axis_count: Any
    is_across: Any  # whether neighbouring rows are closer in memory than a row's own elements
    max_adjacent_rows: Any
    adjacent_rows_alignment: Any
    has_one_outer_axis: Any
    has_many_axes: Any
    has_masked_suffix: Any  # whether each row is masked from its visible count onwards
    has_unit_scale: Any
    operands: tuple[OperandLayout, ...] = ()


KEY_HEADER_WORDS = len(RowLayout._fields) - 1


def parse_key(key: bytes) -> RowLayout:
    words = memoryview(key).cast("q")
    operands = batched(words[KEY_HEADER_WORDS:], len(OperandLayout._fields))
    return RowLayout._make([*words[:KEY_HEADER_WORDS], tuple(map(OperandLayout._make, operands))])


def create_contiguous_layout(program: Program, length: int) -> RowLayout:
    """Return the layout of C-ordered arrays. The row `length` must be a multiple of 8."""
    operand = OperandLayout(VECTOR_BYTES, 0, True, False, False)
    operands = (operand,) * len(program.operands)
    return RowLayout(length, MAX_VECTOR_SIZE, 1, False, 1, 1, True, False, False, False, operands)


class RowLaunchConfig(NamedTuple):
    kernel: RowKernelConfig
    thread_count: int  # per block
    shared_bytes: int = 0

    @property
    def threads_per_row(self) -> int:
        """The number of threads of one block that share a row."""
        kernel = self.kernel
        return self.thread_count // kernel.spacing if kernel.spans_block else kernel.lanes

    @property
    def rows_per_block(self) -> int:
        return self.thread_count // self.threads_per_row * self.kernel.rows


def _ceil_power_of_two(number: int) -> int:
    return 1 << max(number - 1, 0).bit_length()


def count_clusters(resident_blocks: int, cluster_size: int) -> int:
    """A cluster must fit in one group of multiprocessors, so some of them stay idle."""
    usable_blocks = resident_blocks if cluster_size == 1 else resident_blocks * 7 // 8
    return max(1, usable_blocks // cluster_size)


class _RowConfigBuilder:
    def __init__(self, program: Program, layout: RowLayout, limits: DeviceLimits) -> None:
        self.program, self.layout, self.limits = program, layout, limits
        self.traits = analyze_program(program)
        self.is_across = bool(layout.is_across) and not program.column_results
        # A fused function applies the mask in its graph, because its other outputs are not masked.
        self.has_masked_suffix = bool(layout.has_masked_suffix) and program.masked_value is not None
        inputs = range(len(program.inputs))
        self.invariant_inputs = tuple(
            k for k in inputs if layout.operands[k].is_row_invariant and program.sums_gradients
        )
        self.resident_inputs = tuple(
            k for k in inputs
            if k not in self.invariant_inputs
            and (self.is_across or not layout.operands[k].is_shared_by_rows)
        )  # fmt: skip
        size = VECTOR_BYTES // program.dtype.itemsize
        self.vector_bytes = self._count_vector_bytes(self.resident_inputs, size)

        # Online softmax changes a row's last bit, so it must not depend on the strides.
        all_bytes = self._count_vector_bytes(inputs, size)
        max_vectors = max(1, MAX_TILE_BYTES // all_bytes) * MAX_THREADS * limits.max_cluster_size
        self.is_online = self.traits.can_be_online and layout.max_length > max_vectors * size
        self.online_vectors = max(1, TILE_BYTES // all_bytes)

        if layout.inner_axis_count > 1 and program.sums_gradients and not self.is_across:
            size = min(size, layout.length_alignment)  # so that no vector spans two axes
        self.vector_size = min(size, max(layout.max_length, 1))
        self.vector_count = max(1, ceil_divide(layout.max_length, self.vector_size))

    def _count_vector_bytes(self, inputs: Iterable[int], vector_size: int) -> int:
        """Return the total size of one vector of each of `inputs`."""
        element_bytes = sum(self.program.inputs[k].dtype.itemsize for k in inputs)
        return max(VECTOR_BYTES, element_bytes * vector_size)

    def _count_tile_vectors(self, tile_bytes: int) -> int:
        """Return a tile's vectors per input. A column sum needs 32 bytes per vector."""
        column_count = len(self.program.column_results)
        if column_count:
            return max(1, min(4, 3 * TILE_BYTES // (self.vector_bytes + 32 * column_count)))
        return max(1, tile_bytes // self.vector_bytes)

    def _create_kernel(self, vectors: int, lanes: int, **fields: Any) -> RowKernelConfig:
        layout, size = self.layout, self.vector_size
        is_one_vector = layout.max_length == size and layout.inner_axis_count == 1
        has_whole_vectors = is_one_vector or layout.length_alignment % size == 0
        kernel = RowKernelConfig(
            vector_size=size, vectors=vectors, lanes=lanes, vector_stride=lanes,
            is_across=self.is_across, inner_axis_count=layout.inner_axis_count,
            has_many_axes=bool(layout.has_many_axes), has_masked_suffix=self.has_masked_suffix,
            has_partial_vectors=self.has_masked_suffix or not has_whole_vectors,
            invariant_inputs=self.invariant_inputs, resident_inputs=self.resident_inputs,
        )._replace(**fields)  # fmt: skip
        cached_bytes = kernel.rows * vectors * size * get_compute_dtype(self.program.dtype).itemsize
        has_registers = cached_bytes <= MAX_CACHED_BYTES and not self.program.column_results
        return kernel._replace(
            caches_value=self.traits.has_cached_value and has_registers and not kernel.is_streamed
        )

    def configure_along(self) -> RowLaunchConfig:
        """Assign consecutive vectors of a row to consecutive lanes."""
        count, max_vectors = self.vector_count, self._count_tile_vectors(TILE_BYTES)
        tile_vectors = TILE_ELEMENTS * self.program.dtype.itemsize // VECTOR_BYTES
        block_vectors = min(max_vectors, tile_vectors)
        warp_vectors = min(max_vectors, 4)
        # A fifth vector avoids doubling the threads for a length just above a power of two.
        max_warp_vectors = warp_vectors + (warp_vectors == 4 and not self.program.column_results)
        if self.is_online:
            return self._configure_streamed(self.online_vectors)
        if count <= WARP * max_warp_vectors:
            return self._configure_warp(warp_vectors, max_warp_vectors)
        # Column sums need more registers per thread, and hence a smaller block.
        max_threads = CLUSTER_THREADS if self.program.column_results else MAX_THREADS
        options = [(block_vectors, max_threads, 1)]  # vectors, threads and blocks, best first
        if not self.traits.reads_inputs_once:
            max_cluster_size = self.limits.max_cluster_size
            options += [
                (max_vectors, CLUSTER_THREADS, max_cluster_size),
                (max_vectors, max_threads, max_cluster_size),
                (self._count_tile_vectors(MAX_TILE_BYTES), max_threads, max_cluster_size),
            ]
        for vectors, threads, max_blocks in options:
            if (block_count := ceil_divide(count, vectors * threads)) <= max_blocks:
                return self._configure_blocks(vectors, _ceil_power_of_two(block_count))
        return self._configure_streamed(warp_vectors)

    def _configure_warp(self, default_vectors: int, max_vectors: int) -> RowLaunchConfig:
        layout, count = self.layout, self.vector_count
        lanes = _ceil_power_of_two(ceil_divide(count, max_vectors))
        if count > 1 and layout.length_alignment >= self.vector_size:
            lanes = max(lanes, 2)  # or each access would cover half of a sector
        vectors, rows = ceil_divide(count, lanes), 1
        if 2 < vectors < default_vectors and not self.program.column_results:
            vectors = default_vectors  # one kernel fewer to compile
        needs_single_row = self.has_masked_suffix or self.program.column_results
        if layout.has_one_outer_axis and not needs_single_row:
            rows = max(1, min(default_vectors, SHORT_ROWS_PER_THREAD) // vectors)
        return RowLaunchConfig(self._create_kernel(vectors, lanes, rows=rows), WARP_LEVEL_THREADS)

    def _configure_blocks(self, vectors: int, cluster_size: int) -> RowLaunchConfig:
        kernel = self._create_kernel(vectors, WARP, spans_block=True, cluster_size=cluster_size)
        warp_count = ceil_divide(self.vector_count, WARP * vectors * cluster_size)
        return RowLaunchConfig(kernel, WARP * warp_count)

    def _configure_streamed(self, vectors: int) -> RowLaunchConfig:
        kernel = self._create_kernel(
            vectors, WARP, spans_block=True, is_streamed=True, is_online=self.is_online
        )
        return RowLaunchConfig(kernel, STREAMED_THREADS)

    def _count_adjacent_rows(self, vectors: int, tile_bytes: int) -> int:
        """Return the number of adjacent rows per thread, which one vector access covers."""
        layout, program = self.layout, self.program
        if self.has_masked_suffix or self.is_online:
            return 1
        # Each row has its own totals, which increases register pressure.
        max_rows = 4 if self.traits.max_pass_reductions == 1 else 2
        rows = min(layout.adjacent_rows_alignment, VECTOR_BYTES // program.dtype.itemsize, max_rows)
        accessed = [*self.resident_inputs, *self._get_result_indices()]
        while rows > 1 and (
            rows * vectors * self.vector_bytes > tile_bytes
            or not any(
                is_aligned_for(program.operands[k], rows, layout.operands[k].alignment_across)
                for k in accessed
            )
        ):
            rows //= 2
        return int(rows)

    def configure_across(self) -> RowLaunchConfig:
        """Assign adjacent rows to consecutive lanes."""
        count, vectors = self.vector_count, self._count_tile_vectors(TILE_BYTES // 2)
        if count <= min(4, self._count_tile_vectors(MAX_TILE_BYTES // 2)):  # one thread per row
            rows = self._count_adjacent_rows(count, MAX_TILE_BYTES)
            return RowLaunchConfig(self._create_kernel(count, 1, rows=rows), WARP_LEVEL_THREADS)
        rows = self._count_adjacent_rows(vectors, TILE_BYTES)
        threads_per_row = ceil_divide(count, vectors)
        max_spacing = self._get_max_spacing(rows)
        spacing = min(max_spacing, MAX_THREADS // _ceil_power_of_two(threads_per_row))
        # A block must use whole sectors, unless the array has too few rows for that.
        min_spacing = max(MIN_SPACING, _SECTOR_BYTES // (rows * self.program.dtype.itemsize))
        if not self.is_online and spacing >= min(min_spacing, max_spacing):
            kernel = self._create_kernel(
                vectors, WARP // spacing, rows=rows, spacing=spacing, spans_block=True,
                vector_stride=1,
            )  # fmt: skip
            return RowLaunchConfig(kernel, WARP * ceil_divide(threads_per_row * spacing, WARP))
        vectors = self.online_vectors if self.is_online else max(1, vectors // 2)
        rows = self._count_adjacent_rows(vectors, TILE_BYTES)
        spacing = self._get_max_spacing(rows)
        kernel = self._create_kernel(
            vectors, WARP // spacing, rows=rows, spacing=spacing, spans_block=True,
            is_streamed=True, is_online=self.is_online,
            vector_stride=WARP if self.is_online else 1,  # online tiles match `configure_along`
        )  # fmt: skip
        return RowLaunchConfig(kernel, STREAMED_THREADS)

    def _get_max_spacing(self, rows_per_thread: int) -> int:
        return int(min(WARP, max(MIN_SPACING, self.layout.max_adjacent_rows // rows_per_thread)))

    def _get_result_indices(self) -> range:
        first = len(self.program.inputs) + len(self.program.row_inputs)
        return range(first, first + len(self.program.results))

    def _choose_access(self, index: int, kernel: RowKernelConfig, may_stage: bool) -> Access:
        operand, layout = self.program.operands[index], self.layout.operands[index]
        if self.is_across:
            is_aligned = is_aligned_for(operand, kernel.rows, layout.alignment_across)
            return Access.ACROSS if kernel.rows > 1 and is_aligned else Access.GATHER
        size = self.vector_size
        is_aligned = is_aligned_for(operand, size, layout.alignment_along)
        if is_aligned and self.layout.length_alignment % size == 0:
            return Access.VECTOR
        is_contiguous = layout.alignment_along if kernel.spans_block else layout.is_dense
        is_streaming = index in self.resident_inputs or index in self._get_result_indices()
        may_stage &= operand.is_aligned and self.layout.inner_axis_count == 1 and is_streaming
        return Access.STAGED if may_stage and is_contiguous else Access.GATHER

    def add_accesses(self, config: RowLaunchConfig, may_stage: bool = True) -> RowLaunchConfig:
        """Choose each operand's access, and lay out shared memory."""
        program, kernel = self.program, config.kernel
        inputs = [k for k in range(len(program.inputs)) if k not in self.invariant_inputs]
        accesses = {
            k: self._choose_access(k, kernel, may_stage)
            for k in (*inputs, *self._get_result_indices())
        }
        staged = [k for k, access in accesses.items() if access is Access.STAGED]
        tile_elements = kernel.rows * kernel.vectors * kernel.vector_size
        element_bytes = max((program.operands[k].dtype.itemsize for k in staged), default=0)
        staging_bytes = WARP * tile_elements * element_bytes + _STAGING_PADDING
        buffer_count = max(Counter(k in inputs for k in staged).values(), default=0)
        max_threads = max(WARP_LEVEL_THREADS, _ceil_power_of_two(config.thread_count))
        entry_count = kernel.spans_block * kernel.cluster_size * max_threads // kernel.lanes
        total_bytes = 2 * get_compute_dtype(program.dtype).itemsize
        merge_bytes = entry_count * kernel.rows * self.traits.max_pass_reductions * total_bytes
        all_staging_bytes = buffer_count * staging_bytes * config.thread_count // WARP
        shared_bytes = VECTOR_BYTES + 2 * merge_bytes + all_staging_bytes
        if staged and shared_bytes > self.limits.shared_bytes:
            return self.add_accesses(config, may_stage=False)
        all_accesses = tuple(accesses.get(k, Access.GATHER) for k in range(len(program.operands)))
        kernel = kernel._replace(
            accesses=all_accesses, staging_buffers=buffer_count, staging_bytes=staging_bytes,
            max_threads=max_threads,
        )  # fmt: skip
        return RowLaunchConfig(kernel, config.thread_count, shared_bytes)


def choose_config(program: Program, layout: RowLayout, limits: DeviceLimits) -> RowLaunchConfig:
    builder = _RowConfigBuilder(program, layout, limits)
    tiling = builder.configure_across() if builder.is_across else builder.configure_along()
    config = builder.add_accesses(tiling)
    # Each of a block's rows needs a merge buffer for every reduction, so fewer rows need less.
    if config.shared_bytes > limits.shared_bytes and layout.max_adjacent_rows > MIN_SPACING:
        narrower = layout._replace(max_adjacent_rows=layout.max_adjacent_rows // 2)
        return choose_config(program, narrower, limits)
    return config
