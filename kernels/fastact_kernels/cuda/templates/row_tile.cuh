// A tile is the set of elements that one thread has in registers. This file loads and stores it.
//
// A tile has VECTORS vectors of VECTOR_SIZE consecutive elements from each of ROWS rows. Its
// vectors are VECTOR_STRIDE vectors apart. That assignment depends on the column index alone: an
// operand's `Access` changes how the data moves, and never which thread gets an element.

namespace fastact {

// See _RowHeader in row_launch.py.
template <class Real, int OPERANDS, int SCALARS, int AXES> struct RowParams {
    Index row_count, row_length;
    Index row_block_count, tiles_per_part, part_count;
    Index last_pass, row_partials;
    Index column_partials, column_partials_stride;
    alignas(8) int outer_axis_count;
    Index starts[OPERANDS];  // the program's operands, then each row's count of unmasked elements
    Word<Real> scalars[SCALARS + 1];
    Axis<OPERANDS> axes[AXES];  // within a row, and then from row to row
};

template <class Program> struct Tile {
    using Group = RowGroup<Program, typename Program::Real>;
    static constexpr int SIZE = Program::VECTOR_SIZE, VECTORS = Program::VECTORS;
    static constexpr int STRIDE = Program::VECTOR_STRIDE, ROWS = Program::ROWS;
    static constexpr int OPERANDS = Program::OPERANDS, VISIBLE_COUNT = OPERANDS - 1;
    static constexpr bool IS_ACROSS = Program::IS_ACROSS;

    const typename Program::Params& params;
    Index warp_row, row;     // the first of the warp's rows, and of this thread's
    Index starts[OPERANDS];  // of `row`
    Index column;            // of the tile's first element
    int count;               // the row's elements from `column` on; a large count is clamped
    int present[ROWS], visible[ROWS];  // `count` (0 past the last row), and its unmasked part

    FASTACT_INLINE Tile(const typename Program::Params& params, Index row_block)
        : params(params),
          warp_row((row_block * Group::get_groups_per_block() + Group::get_first_in_warp()) * ROWS),
          row(warp_row + Group::get_index_in_warp() * (IS_ACROSS ? ROWS : 1)) {
        compute_addresses(get_outer_axes(), ROWS > 1 && !IS_ACROSS ? 1 : params.outer_axis_count,
                          row, params.starts, starts);
    }

    FASTACT_INLINE const Axis<OPERANDS>* get_outer_axes() const {
        return params.axes + Program::INNER_AXIS_COUNT;
    }

    // A thread's rows are adjacent if IS_ACROSS, and otherwise interleaved with the other groups'.
    static FASTACT_INLINE int get_row_offset(int r) {
        return IS_ACROSS ? r : r * Group::GROUPS_PER_WARP;
    }

    FASTACT_INLINE bool has_row(int r) const {
        return row + (IS_ACROSS ? 0 : get_row_offset(r)) < params.row_count;
    }

    FASTACT_INLINE Index get_row_start(int operand, int r) const {
        return starts[operand] + get_row_offset(r) * get_outer_axes()->strides[operand];
    }

    template <class Integer> static FASTACT_INLINE Integer get_tile_column(Integer tile_index) {
        return (tile_index / STRIDE * (STRIDE * VECTORS) + tile_index % STRIDE) * SIZE;
    }

    FASTACT_INLINE int count_from_column(Index stop) const {
        constexpr int LIMIT = 1 << 20;
        const Index difference = stop - column;
        return difference < -LIMIT ? -LIMIT : difference < LIMIT ? int(difference) : LIMIT;
    }

    template <class Integer> FASTACT_INLINE void move_to(Integer tile_index) {
        column = get_tile_column(tile_index);
        count = Program::IS_STREAMED ? count_from_column(params.row_length)
                                     : int(params.row_length) - int(column);
        FASTACT_UNROLL for (int r = 0; r < (IS_ACROSS ? 1 : ROWS); ++r) {
            visible[r] = present[r] = has_row(r) ? count : 0;
            if constexpr (Program::HAS_MASKED_SUFFIX) {
                const int visible_count = count_from_column(starts[VISIBLE_COUNT]);
                if (visible_count < visible[r]) visible[r] = visible_count;
            }
            make_opaque(visible[r]);
        }
    }

    static constexpr FASTACT_INLINE int get_offset(int v) { return v * STRIDE * SIZE; }

    // The elements from the start of vector v to the end of row r, which may exceed SIZE.
    FASTACT_INLINE int count_present(int r, int v) const {
        return Program::HAS_MASKED_SUFFIX ? present[0] - get_offset(v) : count_visible(r, v);
    }

    FASTACT_INLINE int count_visible(int r, int v) const {
        return visible[IS_ACROSS ? 0 : r] - get_offset(v);
    }

    template <class Operand> FASTACT_INLINE Index get_address(int r, int offset) const {
        constexpr int K = Operand::INDEX;
        if constexpr (Program::INNER_AXIS_COUNT > 1) {
            Index addresses[OPERANDS];
            compute_addresses(params.axes, Program::INNER_AXIS_COUNT, column + offset, starts,
                              addresses);
            return addresses[K] + (get_row_start(K, r) - starts[K]);
        } else {
            const Index step = Operand::ACCESS == VECTOR ? Index(sizeof(typename Operand::Type))
                                                         : params.axes[0].strides[K];
            return get_row_start(K, r) + column * step + offset * step;
        }
    }

    // Calls visit(j, address) for each element of vector v of row r.
    template <class Operand, class Visit>
    FASTACT_INLINE void for_each_address(int r, int v, Visit visit) const {
        Index address = get_address<Operand>(r, get_offset(v));
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) {
            visit(j, address);
            if constexpr (Program::INNER_AXIS_COUNT > 1) {
                address = get_address<Operand>(r, get_offset(v) + j + 1);
            } else {
                address += params.axes[0].strides[Operand::INDEX];
                make_opaque(address);  // or every multiple of the stride would occupy two registers
            }
        }
    }

    // A warp covers whole rows that are contiguous, or a slice of one row.
    template <class Operand> FASTACT_INLINE auto get_span(int buffer) const {
        using T = typename Operand::Type;
        using Span = StagedSpan<T, ROWS * VECTORS * SIZE>;
        if constexpr (Group::SPANS_BLOCK) {
            constexpr int CAPACITY = WARP * VECTORS * SIZE;
            const int index = get_index_in_span(0), remaining = count + index;
            const int length = remaining < 0 ? 0 : remaining < CAPACITY ? remaining : CAPACITY;
            return Span(starts[Operand::INDEX] + (column - index) * sizeof(T), length, buffer);
        } else {
            constexpr int CAPACITY = Group::GROUPS_PER_WARP * ROWS;
            const Index remaining = params.row_count - warp_row;
            const int row_count = remaining < 0 ? 0 : remaining < CAPACITY ? remaining : CAPACITY;
            const int length = params.row_length;
            const Index start = params.starts[Operand::INDEX] + warp_row * (length * sizeof(T));
            return Span(start, row_count * length, buffer);
        }
    }

    // Returns the index in the span of this thread's first element of row r.
    FASTACT_INLINE int get_index_in_span(int r) const {
        const int in_row = threadIdx.x % Group::LANES * SIZE;
        if constexpr (Group::SPANS_BLOCK) return in_row;
        return (Group::get_index_in_warp() + get_row_offset(r)) * int(params.row_length) + in_row;
    }

    template <class Operand> FASTACT_INLINE int get_staged_address(int buffer, int r) const {
        return get_span<Operand>(buffer).get_shared_address(get_index_in_span(r));
    }
};

// One operand's part of a tile, in registers and not yet decoded.
template <class Program, class Operand> struct Fragment {
    using T = typename Operand::Type;
    using Tile = fastact::Tile<Program>;
    static constexpr Access ACCESS = Operand::ACCESS;
    static constexpr int SIZE = Tile::SIZE, VECTORS = Tile::VECTORS, ROWS = Tile::ROWS;
    static constexpr bool IS_TRANSPOSED = ACCESS == ACROSS;

    // [v][r] has consecutive elements of row r; if transposed, [v][j] has element j of each row.
    AlignedVector<T, IS_TRANSPOSED ? ROWS : SIZE> vectors[VECTORS][IS_TRANSPOSED ? SIZE : ROWS];

    static FASTACT_INLINE bool has_element(int remaining, int j) {
        return remaining > (Program::HAS_PARTIAL_VECTORS ? j : 0);
    }

    FASTACT_INLINE void load(const Tile& tile, int buffer, int v) {
        FASTACT_UNROLL for (int r = 0; r < (IS_TRANSPOSED ? 1 : ROWS); ++r) {
            const int remaining = tile.count_visible(r, v);
            if constexpr (ACCESS == VECTOR) {
                if (remaining > 0) vectors[v][r].load(get_address(tile, r, v));
            } else if constexpr (ACCESS == STAGED) {
                read_staged(tile.template get_staged_address<Operand>(buffer, r),
                            Tile::get_offset(v) * sizeof(T), vectors[v][r]);
            } else {
                tile.template for_each_address<Operand>(r, v, [&](int j, Index address) {
                    const bool is_present = has_element(remaining, j);
                    if constexpr (!IS_TRANSPOSED)
                        vectors[v][r].elements[j] = is_present ? global<T>(address) : T();
                    else if (is_present)
                        vectors[v][j].load(address);
                });
            }
        }
    }

    template <class Inputs> FASTACT_INLINE void unpack(int r, int v, Inputs& inputs) {
        if constexpr (!IS_TRANSPOSED) vectors[v][r].make_opaque();
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) {
            if constexpr (IS_TRANSPOSED) {
                vectors[v][j].make_opaque();
                vectors[v][j].get(r, inputs[j][Operand::SLOT]);
            } else {
                vectors[v][r].get(j, inputs[j][Operand::SLOT]);
            }
        }
    }

    // Stores vector v of the BATCH rows from `first_row`, from slot FIRST_SLOT + SLOT of `outputs`.
    template <int FIRST_SLOT, int BATCH, class Real, int OUTPUTS>
    static FASTACT_INLINE void store(const Tile& tile, int buffer, int first_row, int v,
                                     const Real (&outputs)[BATCH][SIZE][OUTPUTS]) {
        constexpr int SLOT = FIRST_SLOT + Operand::SLOT;
        const int remaining = tile.count_present(first_row, v);
        if constexpr (IS_TRANSPOSED) {
            tile.template for_each_address<Operand>(0, v, [&](int j, Index address) {
                AlignedVector<T, ROWS> vector;
                vector.set([&](int r) { return outputs[r][j][SLOT]; });
                if (has_element(remaining, j)) vector.store(address);
            });
        } else {
            FASTACT_UNROLL for (int r = first_row; r < first_row + BATCH; ++r) {
                AlignedVector<T, SIZE> vector;
                vector.set([&](int j) { return outputs[r - first_row][j][SLOT]; });
                if constexpr (ACCESS == VECTOR) {
                    vector.store(get_address(tile, r, v));
                } else if constexpr (ACCESS == STAGED) {
                    write_staged(tile.template get_staged_address<Operand>(buffer, r),
                                 Tile::get_offset(v) * sizeof(T), vector,
                                 Program::HAS_PARTIAL_VECTORS ? remaining : SIZE);
                } else {
                    tile.template for_each_address<Operand>(r, v, [&](int j, Index address) {
                        if (has_element(remaining, j)) global<T>(address) = vector.elements[j];
                    });
                }
            }
        }
    }

    static FASTACT_INLINE void prefetch(const Tile& tile) {
        constexpr int K = Operand::INDEX;
        if constexpr (ACCESS == VECTOR || ACCESS == STAGED) {
            const Index start = tile.starts[K] + tile.column * sizeof(T);
            FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v)
                if (tile.count_visible(0, v) > 0)
                    prefetch_to_l2(start + Tile::get_offset(v) * sizeof(T));
        }
    }

    static FASTACT_INLINE Index get_address(const Tile& tile, int r, int v) {
        return tile.template get_address<Operand>(r, Tile::get_offset(v));
    }
};

}  // namespace fastact
