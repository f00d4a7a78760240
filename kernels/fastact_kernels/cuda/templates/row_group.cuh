// The threads that reduce one row: part of a warp, a block, or a cluster of blocks.
//
// Within a warp, a row has LANES threads that are SPACING lanes apart. With a SPACING above 1,
// neighbouring threads have neighbouring rows. RowKernelConfig in row_source.py describes the
// other constants.

namespace fastact {

template <class Config, class Real> struct RowGroup {
    static constexpr int LANES = Config::LANES, SPACING = Config::SPACING;
    static constexpr int CLUSTER_SIZE = Config::CLUSTER_SIZE;
    static constexpr int MAX_WARPS = Config::MAX_THREADS / WARP;
    static constexpr int GROUPS_PER_WARP = WARP / LANES;
    static constexpr bool SPANS_BLOCK = Config::SPANS_BLOCK;
    static constexpr int TOTAL_BYTES = 2 * sizeof(Real), MBARRIER_BYTES = 8;

    // Shared memory starts with two mbarriers and two buffers, in which each warp has an entry for
    // each of its rows. Successive merges alternate between them, so that each needs one barrier.
    static constexpr int MAX_ENTRIES = SPANS_BLOCK * CLUSTER_SIZE * MAX_WARPS * SPACING;
    static constexpr int BUFFER_BYTES =
        MAX_ENTRIES * Config::ROWS * Config::MAX_TERMS * TOTAL_BYTES;
    int shared_base = get_shared_base(), merge_count = 0;

    FASTACT_INLINE RowGroup() {
        make_opaque(shared_base);  // or each use would need three instructions
        if constexpr (CLUSTER_SIZE > 1) {
            if (threadIdx.x == 0) {
                initialize_mbarrier(shared_base);
                initialize_mbarrier(shared_base + MBARRIER_BYTES);
            }
            synchronize_warp();
            arrive_at_cluster_barrier();
        }
    }

    // The threads of one block that share a row.
    static FASTACT_INLINE int get_size() { return SPANS_BLOCK ? blockDim.x / SPACING : LANES; }
    static FASTACT_INLINE int get_block_rank() { return blockIdx.x % CLUSTER_SIZE; }

    static FASTACT_INLINE int get_thread_rank() {
        return SPANS_BLOCK ? threadIdx.x / SPACING : threadIdx.x % LANES;
    }

    static FASTACT_INLINE int get_groups_per_block() {
        return SPANS_BLOCK ? SPACING : blockDim.x / LANES;
    }

    // A group's index in its block is the sum of these two.
    static FASTACT_INLINE int get_first_in_warp() {
        return SPANS_BLOCK ? 0 : threadIdx.x / WARP * GROUPS_PER_WARP;
    }

    static FASTACT_INLINE int get_index_in_warp() {
        return SPANS_BLOCK ? threadIdx.x % SPACING : threadIdx.x % WARP / LANES;
    }

    FASTACT_INLINE int get_free_shared_address() const {
        return shared_base + 2 * MBARRIER_BYTES + 2 * BUFFER_BYTES;
    }

    // All-reduce: every thread receives the group's totals, for each of the thread's rows.
    template <class Totals, int ROWS> FASTACT_INLINE void merge(Totals (&totals)[ROWS]) {
        merge_lanes(totals);
        if constexpr (SPANS_BLOCK) {
            const int warp_count = blockDim.x / WARP, lane = threadIdx.x % WARP;
            const int entry_count = CLUSTER_SIZE * warp_count * SPACING;
            const int own_entry = (get_block_rank() * warp_count + threadIdx.x / WARP) * SPACING;
            const int parity = merge_count % 2;
            const int buffer = get_free_shared_address() - (1 + parity) * BUFFER_BYTES;
            // Calls visit(reduction, the address of its entry 0).
            const auto for_each_reduction = [&](auto visit) {
                FASTACT_UNROLL for (int r = 0; r < ROWS; ++r) {
                    totals[r].for_each([&](auto& reduction) {
                        const int index = reduction.INDEX * ROWS + r;
                        visit(reduction, buffer + index * MAX_ENTRIES * TOTAL_BYTES);
                    });
                }
            };
            if constexpr (CLUSTER_SIZE > 1) {
                // A block's shared memory may be written only once that block has started. No block
                // exits before it has received every entry, so none is written after its exit.
                if (merge_count == 0) wait_at_cluster_barrier();
                const int mbarrier = shared_base + parity * MBARRIER_BYTES;
                int byte_count = 0;
                for_each_reduction([&](auto& reduction, int address) {
                    byte_count += entry_count * TOTAL_BYTES;
                    if (lane < CLUSTER_SIZE)
                        send(reduction.total, lane, address + own_entry * TOTAL_BYTES, mbarrier);
                });
                if (threadIdx.x == 0) expect_bytes(mbarrier, byte_count);
                wait_for_mbarrier(mbarrier, merge_count / 2 % 2);
            } else {
                for_each_reduction([&](auto& reduction, int address) {
                    using Total = decltype(reduction.total);
                    if (lane < SPACING)
                        shared<Total>(address + (own_entry + lane) * TOTAL_BYTES) = reduction.total;
                });
                synchronize_block();
            }
            ++merge_count;
            const auto merge_entry = [&](int entry, bool is_first) {
                for_each_reduction([&](auto& reduction, int address) {
                    using Total = decltype(reduction.total);
                    const Total total = shared<Total>(address + entry * TOTAL_BYTES);
                    if (is_first) reduction.total = total;
                    else reduction.merge(total);
                });
            };
            if constexpr (CLUSTER_SIZE == 1 && MAX_WARPS <= 8) {  // quicker than more shuffles
                FASTACT_UNROLL for (int warp = 0; warp < MAX_WARPS; ++warp)
                    if (warp == 0 || warp < warp_count)
                        merge_entry(warp * SPACING + lane % SPACING, warp == 0);
            } else {
                for_each_reduction([&](auto& reduction, int) { reset(reduction); });
                FASTACT_UNROLL for (int first = 0; first < MAX_ENTRIES; first += WARP)
                    if (first + lane < entry_count) merge_entry(first + lane, first == 0);
                merge_lanes(totals);
            }
        }
    }

    // Whether `condition` holds for any row of the warp. It must be a function of merged totals,
    // which have the same bits in all of a row's threads. If rows span the block, each warp of the
    // block or cluster has the same rows, so all get the same result without a barrier.
    static FASTACT_INLINE bool vote_any(bool condition) {
        constexpr int FIRST = SPANS_BLOCK ? 1 : LANES, STOP = SPANS_BLOCK ? SPACING : WARP;
        int votes = condition;
        FASTACT_UNROLL for (int distance = FIRST; distance < STOP; distance *= 2)
            votes |= shuffle_xor(votes, distance);
        return votes;
    }

    template <class Reduction> static FASTACT_INLINE void reset(Reduction& reduction) {
        reduction.total = Reduction().total;
    }

    template <class Total>
    static FASTACT_INLINE void send(Total total, int rank, int address, int mbarrier) {
        union { unsigned long long words[TOTAL_BYTES / 8]; Total total; } padded = {};
        padded.total = total;
        FASTACT_UNROLL for (int k = 0; k < TOTAL_BYTES / 8; ++k)
            send_to_block(rank, address + 8 * k, padded.words[k], mbarrier);
    }

    template <class Totals, int ROWS>
    static FASTACT_INLINE void merge_lanes(Totals (&totals)[ROWS]) {
        FASTACT_UNROLL for (int distance = SPACING; distance < SPACING * LANES; distance *= 2) {
            FASTACT_UNROLL for (int r = 0; r < ROWS; ++r) {
                totals[r].for_each([&](auto& reduction) {
                    reduction.merge(shuffle_xor(reduction.total, distance));
                });
            }
        }
    }
};

}  // namespace fastact
