// The loop of a row program. row_source.py generates `Program`, and row_launch.py its parameters.
//
// A program is a list of passes. For each element, a pass computes outputs in this order: the terms
// of its reductions, the program's results and column terms (if it is the last), and a value that
// stays cached for later passes (unless that is a term). From its totals, it then computes row
// invariants. An element's inputs end with its index in the row and the cached value.
//
// A resident row fits in its threads' tiles, and is read once. A streamed row is read again in each
// pass, a tile at a time, and may be split among blocks, with a launch for each pass.
//
// A pass whose MAX_ITERATIONS exceeds 1 is a fixed-point iteration. Its rows are never split.

namespace fastact {

template <class Program, class Inputs = typename Program::Inputs,
          class Results = typename Program::Results>
struct RowKernel;

template <class Program, class... Inputs, class... Results>
struct RowKernel<Program, Types<Inputs...>, Types<Results...>> {
    using Real = typename Program::Real;
    using Tile = fastact::Tile<Program>;
    using Group = typename Tile::Group;
    using ColumnSum = fastact::ColumnSum<Real, Program::COMPENSATES_COLUMNS>;
    static constexpr int SIZE = Tile::SIZE, VECTORS = Tile::VECTORS, ROWS = Tile::ROWS;
    static constexpr int POSITION = sizeof...(Inputs), CACHED = POSITION + 1, MASK = POSITION - 1;
    static constexpr int COLUMNS = Program::COLUMN_RESULTS;
    static constexpr int BATCH = Program::IS_ACROSS ? ROWS : 1;  // rows that are stored together
    static constexpr bool IS_STREAMED = Program::IS_STREAMED;
    static constexpr bool LOADS_WEIGHTS_LATE = COLUMNS > 0 && !IS_STREAMED;  // to save registers
    static constexpr unsigned long long STAGED_INPUTS =  // a bit for each slot
        (0ull | ... | ((Inputs::ACCESS == STAGED ? 1ull : 0ull) << Inputs::SLOT));
    static_assert(sizeof(typename Program::Params) <= MAX_PARAMS_BYTES);
    static constexpr bool STAGES_RESULTS = (false || ... || (Results::ACCESS == STAGED));

    const typename Program::Params& params;
    Group group;
    Tuple<Fragment<Program, Inputs>...> fragments;
    Real invariants[ROWS][Program::INVARIANTS];
    Real cached[ROWS][VECTORS][SIZE];
    ColumnSum column_sums[COLUMNS + 1][VECTORS][SIZE];
    bool is_first_row_block = true;

    FASTACT_INLINE explicit RowKernel(const typename Program::Params& params) : params(params) {}

    FASTACT_INLINE void run() {
        const unsigned first = blockIdx.x / Group::CLUSTER_SIZE;
        if constexpr (COLUMNS == 0) {
            process_rows(first, typename Program::Passes());
        } else {  // a persistent block, which sums the columns of all its rows
            const unsigned step = gridDim.x / Group::CLUSTER_SIZE;
            if constexpr (!IS_STREAMED) clear_column_sums();
#pragma unroll 1
            for (Index block = first; block < params.row_block_count; block += step) {
                process_rows(block, typename Program::Passes());
                is_first_row_block = false;
            }
            if constexpr (!IS_STREAMED) {
                Tile tile(params, first);
                tile.move_to(get_resident_tile_index());
                transfer_column_sums<true>(tile);
            }
        }
    }

    static FASTACT_INLINE unsigned get_resident_tile_index() {
        return Group::get_block_rank() * Group::get_size() + Group::get_thread_rank();
    }

    template <class... Passes> FASTACT_INLINE void process_rows(Index row_block, Types<Passes...>) {
        Tile tile(params, row_block);
        if constexpr (!IS_STREAMED) {
            tile.move_to(get_resident_tile_index());
            load_inputs<Program::RESIDENT_INPUTS>(tile);
            if constexpr (COLUMNS > 0) prefetch_rows(row_block + gridDim.x / Group::CLUSTER_SIZE);
        }
        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r)
            load_invariants(tile, r, typename Program::RowInputs());
        if (!(run_pass<Passes>(tile) && ...)) return;
        if (get_resident_tile_index() > 0 || (IS_STREAMED && blockIdx.y > 0)) return;
        if constexpr (IS_STREAMED) make_opaque(row_block);  // to compute the addresses only now
        const Tile last_tile(params, row_block);
        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r)
            if (tile.has_row(r)) store_row_results(last_tile, r, typename Program::RowResults());
    }

    FASTACT_INLINE void prefetch_rows(Index row_block) const {
        Tile tile(params, row_block);
        tile.move_to(get_resident_tile_index());
        ((Program::RESIDENT_INPUTS >> Inputs::SLOT & 1 ? Fragment<Program, Inputs>::prefetch(tile)
                                                       : void()), ...);
    }

    // A row's invariants start with the scalars, the row inputs and the count of visible elements.
    template <class... RowInputs>
    FASTACT_INLINE void load_invariants(const Tile& tile, int r, Types<RowInputs...>) {
        Real* values = invariants[r];
        FASTACT_UNROLL for (int k = 0; k < Program::SCALARS; ++k)
            values[k] = params.scalars[k].value;
        values += Program::SCALARS;
        (decode(tile.has_row(r)
                    ? global<typename RowInputs::Type>(tile.get_row_start(RowInputs::INDEX, r))
                    : typename RowInputs::Type(),
                values[RowInputs::SLOT]), ...);
        values[sizeof...(RowInputs)] = Real(tile.get_row_start(Tile::VISIBLE_COUNT, r));
        Program::initialize_invariants(invariants[r]);
    }

    template <class... RowResults>
    FASTACT_INLINE void store_row_results(const Tile& tile, int r, Types<RowResults...>) const {
        Real values[sizeof...(RowResults) + 1];
        Program::compute_row_results(invariants[r], values);
        (encode(values[RowResults::SLOT],
                global<typename RowResults::Type>(tile.get_row_start(RowResults::INDEX, r))), ...);
    }

    template <class Operand> FASTACT_INLINE int get_staging_buffer() const {
        const int index = threadIdx.x / WARP * Program::STAGING_BUFFERS + Operand::STAGING_INDEX;
        return group.get_free_shared_address() + index * Program::STAGING_BYTES;
    }

    // Calls visit(fragment, operand) for each input whose bit is set in `SLOTS`.
    template <unsigned long long SLOTS, class Visit>
    FASTACT_INLINE void for_each_input([[maybe_unused]] Visit visit) {
        if constexpr (SLOTS != 0) (visit_input<SLOTS, Inputs>(visit), ...);
    }

    template <unsigned long long SLOTS, class Input, class Visit>
    FASTACT_INLINE void visit_input([[maybe_unused]] Visit visit) {
        if constexpr (SLOTS >> Input::SLOT & 1)
            visit(static_cast<Fragment<Program, Input>&>(fragments), Input());
    }

    template <unsigned long long SLOTS> FASTACT_INLINE void load_inputs(const Tile& tile) {
        const auto load = [&](auto& fragment, auto operand) {
            const int buffer = get_staging_buffer<decltype(operand)>();
            FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v) fragment.load(tile, buffer, v);
        };
        for_each_input<SLOTS & ~STAGED_INPUTS>(load);
        // Besides ending the last use of the staging buffers, this keeps the compiler from delaying
        // the loads, which should all be in flight at once.
        if constexpr (SLOTS != 0) synchronize_warp();
        if constexpr ((SLOTS & STAGED_INPUTS) != 0) {
            for_each_input<SLOTS & STAGED_INPUTS>([&](auto&, auto operand) {
                using Input = decltype(operand);
                tile.template get_span<Input>(get_staging_buffer<Input>()).start_loading();
            });
#if __CUDA_ARCH__ >= 800
            wait_for_async_copies();
#endif
            synchronize_warp();
            for_each_input<SLOTS & STAGED_INPUTS>(load);
        }
    }

    // Calls visit() for each of this thread's tiles, once the inputs in `SLOTS` are loaded.
    template <unsigned long long SLOTS, class Visit>
    FASTACT_INLINE void for_each_tile(Tile& tile, Visit visit) {
        if constexpr (IS_STREAMED) {
            const unsigned long long first = blockIdx.y * params.tiles_per_part;
            const unsigned long long stop = first + params.tiles_per_part;
#pragma unroll 1
            for (auto index = first; index < stop; index += Group::get_size()) {
                if (Tile::get_tile_column(index) >= params.row_length) break;
                tile.move_to(index + Group::get_thread_rank());
                load_inputs<SLOTS>(tile);
                visit();
            }
        } else {  // non-resident inputs, such as weights, are reloaded from the cache
            if constexpr (!LOADS_WEIGHTS_LATE) load_inputs<SLOTS & ~Program::RESIDENT_INPUTS>(tile);
            visit();
        }
    }

    // The outputs of vector v of row r. Those of absent and masked elements are neutral.
    template <class Pass>
    FASTACT_INLINE void evaluate(const Tile& tile, int r, int v, typename Pass::Totals& totals,
                                 Real (&outputs)[SIZE][Pass::OUTPUTS]) {
        const int visible = tile.count_visible(r, v);
        const auto mask_element = [&](int j, bool is_masked) {
            totals.for_each([&](auto& reduction) {
                Real& term = outputs[j][reduction.INDEX];
                term = where(is_masked, reduction.get_identity(), term);
            });
            if constexpr (Pass::IS_LAST && (Program::IS_MASKED || Program::HAS_MASKED_SUFFIX)) {
                Real* results = outputs[j] + Pass::TERMS;
                FASTACT_UNROLL for (int k = 0; k < int(sizeof...(Results)); ++k)
                    results[k] = where(is_masked, Program::get_masked_value(), results[k]);
            }
        };
        if (Program::HAS_MASKED_SUFFIX && visible <= 0) {
            FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) mask_element(j, true);
            return;
        }
        const Real position = IS_STREAMED ? Real(tile.column) : Real(int(tile.column));
        const Real first_position = add(position, Real(Tile::get_offset(v)));
        if constexpr (LOADS_WEIGHTS_LATE) {
            for_each_input<Pass::READS & ~Program::RESIDENT_INPUTS>(
                [&](auto& fragment, auto) { fragment.load(tile, 0, v); });
        }
        Real masks[SIZE];
        const auto unpack = [&](auto& inputs) {
            for_each_input<Pass::READS>(
                [&](auto& fragment, auto) { fragment.unpack(r, v, inputs); });
            FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) {
                inputs[j][POSITION] = add(first_position, Real(j));
                if constexpr (Pass::READS_CACHE) inputs[j][CACHED] = cached[r][v][j];
                if constexpr (Program::IS_MASKED) masks[j] = inputs[j][MASK];
            }
        };
        const bool has_label = Pass::has_label(invariants[r], first_position, Real(SIZE));
        evaluate_vector<Pass, CACHED + 1>(unpack, invariants[r], has_label, outputs);
        if constexpr (Program::IS_MASKED) {
            FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) mask_element(j, masks[j] == 0);
        }
        if constexpr (Program::HAS_PARTIAL_VECTORS
                      && (Pass::TERMS > 0 || Program::HAS_MASKED_SUFFIX)) {
            if (visible < SIZE) {
                keep_branch();
                FASTACT_UNROLL for (int j = 1; j < SIZE; ++j) mask_element(j, j >= visible);
            }
        }
        totals.for_each([&](auto& reduction) { reduction.accumulate(outputs); });
        if constexpr (Pass::CACHED_OUTPUT >= 0) {
            FASTACT_UNROLL for (int j = 0; j < SIZE; ++j)
                cached[r][v][j] = outputs[j][Pass::CACHED_OUTPUT];
        }
    }

    template <class Pass>
    FASTACT_INLINE void process_tile(const Tile& tile, typename Pass::Totals (&totals)[ROWS]) {
        if constexpr (Pass::IS_LAST && STAGES_RESULTS) synchronize_warp();  // they reuse buffers
        if constexpr (Pass::IS_LAST && IS_STREAMED && COLUMNS > 0) {
            clear_column_sums();
            if (!is_first_row_block) transfer_column_sums<false>(tile);
        }
        FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v) {
            FASTACT_UNROLL for (int first = 0; first < ROWS; first += BATCH) {
                if (tile.count_present(first, v) <= 0) continue;
                Real outputs[BATCH][SIZE][Pass::OUTPUTS];
                FASTACT_UNROLL for (int r = first; r < first + BATCH; ++r)
                    evaluate<Pass>(tile, r, v, totals[r], outputs[r - first]);
                if constexpr (Pass::IS_LAST) {
                    (Fragment<Program, Results>::template store<Pass::TERMS>(
                         tile, get_staging_buffer<Results>(), first, v, outputs), ...);
                    constexpr int FIRST_TERM = Pass::TERMS + sizeof...(Results);
                    FASTACT_UNROLL for (int c = 0; c < COLUMNS; ++c)
                        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j)
                            column_sums[c][v][j].accumulate(outputs[0][j][FIRST_TERM + c]);
                }
            }
        }
        if constexpr (Pass::IS_LAST && IS_STREAMED && COLUMNS > 0) transfer_column_sums<true>(tile);
        if constexpr (Pass::IS_LAST && STAGES_RESULTS) {
            synchronize_warp();
            (store_staged<Results>(tile), ...);
        }
        if constexpr (IS_STREAMED || Group::SPANS_BLOCK || Group::LANES > 1) flush(totals);
    }

    template <class Result> FASTACT_INLINE void store_staged(const Tile& tile) const {
        if constexpr (Result::ACCESS == STAGED)
            tile.template get_span<Result>(get_staging_buffer<Result>()).store();
    }

    template <class Totals> static FASTACT_INLINE void flush(Totals (&totals)[ROWS]) {
        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r)
            totals[r].for_each([](auto& reduction) { reduction.flush(); });
    }

    FASTACT_INLINE void clear_column_sums() {
        FASTACT_UNROLL for (int c = 0; c < COLUMNS; ++c)
            FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v)
                FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) column_sums[c][v][j] = {};
    }

    // Stores or loads this group's rows of the array [group][plane][column result][column].
    template <bool IS_STORE> FASTACT_INLINE void transfer_column_sums(const Tile& tile) {
        const Index block_index = blockIdx.x / Group::CLUSTER_SIZE;
        const Index group_index = block_index * Group::get_groups_per_block()
                                  + Group::get_first_in_warp() + Group::get_index_in_warp();
        FASTACT_UNROLL for (int k = 0; k < ColumnSum::PLANES * COLUMNS; ++k) {
            const Index row = group_index * (ColumnSum::PLANES * COLUMNS) + k;
            const Index start = params.column_partials + row * params.column_partials_stride;
            FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v) {
                if (tile.count <= Tile::get_offset(v)) continue;
                const Index address = start + (tile.column + Tile::get_offset(v)) * sizeof(Real);
                ColumnSum* sums = column_sums[k % COLUMNS][v];
                AlignedVector<Real, SIZE> vector;
                if constexpr (IS_STORE) {
                    vector.set([&](int j) { return sums[j].get_plane(k / COLUMNS); });
                    vector.store(address);
                } else {
                    vector.load(address);
                    FASTACT_UNROLL for (int j = 0; j < SIZE; ++j)
                        sums[j].set_plane(k / COLUMNS, vector.elements[j]);
                }
            }
        }
    }

    // Returns false if this launch ends here.
    template <class Pass> FASTACT_INLINE bool run_pass(Tile& tile) {
        if constexpr (Program::IS_ONLINE && Pass::INDEX == 0) {
            return true;
        } else if constexpr (Program::IS_ONLINE && Pass::INDEX == 1) {
            return run_online_passes<typename Program::Pass0, Pass, typename Program::Online>(tile);
        } else if constexpr (Pass::MAX_ITERATIONS > 1) {
            return run_repeated_pass<Pass>(tile), true;
        } else {
            typename Pass::Totals totals[ROWS];
            if constexpr (IS_STREAMED) flush(totals);  // in case this thread has no tile
            if (has_partials<Pass>()) {
                if constexpr (IS_STREAMED && Pass::TERMS > 0) {  // saves compilation time
                    for_each_part(tile, [&](int part) {
                        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r)
                            merge_partial<Pass>(tile, r, part, totals[r]);
                    });
                }
            } else {
                for_each_tile<Pass::READS>(tile, [&] { process_tile<Pass>(tile, totals); });
            }
            if constexpr (Pass::TERMS == 0) return true;
            else return group.merge(totals), finish_pass<Pass>(tile, totals, has_partials<Pass>());
        }
    }

    // Threads that share a shuffle or a barrier must run equally many iterations, so all repeat
    // while any of their rows does. An iteration does not change a row that has converged.
    template <class Pass> FASTACT_INLINE void run_repeated_pass(Tile& tile) {
        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r) Pass::initialize_states(invariants[r]);
        Real results[ROWS][Pass::TERMS];
#pragma unroll 1
        for (int iteration = 0; iteration < Pass::MAX_ITERATIONS; ++iteration) {
            typename Pass::Totals totals[ROWS];
            if constexpr (IS_STREAMED) flush(totals);
            for_each_tile<Pass::READS>(tile, [&] { process_tile<Pass>(tile, totals); });
            group.merge(totals);
            bool has_increased = false;
            FASTACT_UNROLL for (int r = 0; r < ROWS; ++r) {
                totals[r].for_each([&](auto& reduction) {
                    results[r][reduction.INDEX] = reduction.get_result();
                });
                has_increased |= Pass::update_states(results[r], invariants[r]);
            }
            if (!Group::vote_any(has_increased)) break;
        }
        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r)
            Pass::compute_invariants(results[r], invariants[r]);
    }

    FASTACT_INLINE bool is_split() const { return IS_STREAMED && params.part_count > 1; }

    // Whether an earlier launch ran this pass, and left each part's totals.
    template <class Pass> FASTACT_INLINE bool has_partials() const {
        return Pass::TERMS > 0 && is_split() && Pass::INDEX < params.last_pass;
    }

    // An element of the array [part][row][reduction].
    template <class Pass, class Reduction>
    FASTACT_INLINE auto& get_partial(const Tile& tile, int r, int part, const Reduction&) const {
        const Index row = part * params.row_count + tile.row;
        const int offset = Tile::get_row_offset(r) * Program::REDUCTIONS + Pass::FIRST_REDUCTION;
        const Index index = row * Program::REDUCTIONS + offset + Reduction::INDEX;
        return global<typename Reduction::Total>(params.row_partials + index * Group::TOTAL_BYTES);
    }

    template <class Pass>
    FASTACT_INLINE void merge_partial(const Tile& tile, int r, int part,
                                      typename Pass::Totals& totals) const {
        totals.for_each([&](auto& reduction) {
            reduction.merge(get_partial<Pass>(tile, r, part, reduction));
        });
    }

    template <class Visit> FASTACT_INLINE void for_each_part(const Tile& tile, Visit visit) const {
        const int stop = tile.has_row(0) ? params.part_count : 0;
#pragma unroll(ROWS * Program::MAX_TERMS > 4 ? 1 : 4)
        for (int part = Group::get_thread_rank(); part < stop; part += Group::get_size())
            visit(part);
    }

    // Computes invariants from the group's totals. Returns false if those cover only one part.
    template <class Pass>
    FASTACT_INLINE bool finish_pass(const Tile& tile, typename Pass::Totals (&totals)[ROWS],
                                    bool covers_all_parts) {
        const bool is_partial = is_split() && !covers_all_parts;
        FASTACT_UNROLL for (int r = 0; r < ROWS; ++r) {
            Real results[Pass::TERMS];
            totals[r].for_each([&](auto& reduction) {
                if (is_partial && tile.has_row(r) && Group::get_thread_rank() == 0)
                    get_partial<Pass>(tile, r, blockIdx.y, reduction) = reduction.total;
                results[reduction.INDEX] = reduction.get_result();
            });
            Pass::compute_invariants(results, invariants[r]);
        }
        return !is_partial;
    }

    // A maximum and the sums that depend on it, from one read. See online_softmax.py.
    template <class First, class Second, class Online>
    FASTACT_INLINE bool run_online_passes(Tile& tile) {
        using Maxima = typename First::Totals;
        using Sums = typename Second::Totals;
        // Never -inf, against which the exponential of -inf would be NaN and not 0.
        const auto get_maximum = [](Maxima& maxima) {
            Real results[First::TERMS];
            maxima.for_each([&](auto& total) { results[total.INDEX] = total.get_result(); });
            return max_skipping_nan(results[Online::TOTAL_INDEX], -0x1.fffffep127f);
        };
        const auto rescale = [](double* sums, Real from, Real to) {
            if (lt(from, to)) Online::rescale(float_to_double(from), float_to_double(to), sums);
        };
        Maxima maxima[1];
        double sums[Second::TERMS] = {};
        const auto merge = [&](Maxima& other_maxima, Sums& other_sums) {
            const Real left = get_maximum(maxima[0]), right = get_maximum(other_maxima);
            const bool is_rising = lt(left, right);
            double lower[Second::TERMS];
            other_sums.for_each([&](auto& other) {
                lower[other.INDEX] = where(is_rising, sums[other.INDEX], other.total);
                sums[other.INDEX] = where(is_rising, other.total, sums[other.INDEX]);
            });
            rescale(lower, where(is_rising, left, right), where(is_rising, right, left));
            FASTACT_UNROLL for (int k = 0; k < Second::TERMS; ++k) sums[k] = add(sums[k], lower[k]);
            maxima[0].for_each([&](auto& reduction) {
                reduction.merge(static_cast<decltype(reduction)>(other_maxima).total);
            });
        };
        if (has_partials<Second>()) {
            for_each_part(tile, [&](int part) {
                Maxima part_maxima;
                Sums part_sums;
                merge_partial<First>(tile, 0, part, part_maxima);
                merge_partial<Second>(tile, 0, part, part_sums);
                merge(part_maxima, part_sums);
            });
        } else {
            // Each tile has its own maximum, so that no exponential depends on which thread has it.
            for_each_tile<First::READS | Second::READS>(tile, [&] {
                Maxima tile_maxima[1];
                Sums tile_sums[1];
                process_tile<First>(tile, tile_maxima);
                invariants[0][Online::INVARIANT_INDEX] = get_maximum(tile_maxima[0]);
                process_tile<Second>(tile, tile_sums);
                merge(tile_maxima[0], tile_sums[0]);
            });
        }
        const Real own_maximum = get_maximum(maxima[0]);
        group.merge(maxima);
        rescale(sums, own_maximum, get_maximum(maxima[0]));
        Sums totals[1];
        flush(totals);
        totals[0].for_each([&](auto& reduction) { reduction.total = sums[reduction.INDEX]; });
        group.merge(totals);
        finish_pass<First>(tile, maxima, has_partials<Second>());
        return finish_pass<Second>(tile, totals, has_partials<Second>());
    }
};

}  // namespace fastact
