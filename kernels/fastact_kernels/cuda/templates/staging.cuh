// Moves a warp's contiguous span of an operand through shared memory, so that rows of any length
// and alignment use 16-byte global accesses. A span keeps its address modulo 16 there.

namespace fastact {

// A lane processes up to LANE_ELEMENTS elements of the span.
template <class T, int LANE_ELEMENTS> struct StagedSpan {
    static constexpr int SIZE = sizeof(T), WARP_BYTES = WARP * VECTOR_BYTES;
    Index base;      // the global address that corresponds to `buffer`; both are multiples of 16
    int buffer;
    int head, stop;  // the span's first and past-the-end bytes, as offsets from `buffer`

    FASTACT_INLINE StagedSpan(Index start, int element_count, int buffer)
        : base(start & -VECTOR_BYTES), buffer(buffer), head(start & (VECTOR_BYTES - 1)),
          stop(head + element_count * SIZE) {}

    // Calls copy_vector for each whole aligned vector, and copy_element at both ends. Each receives
    // a shared and a global address.
    template <class CopyVector, class CopyElement>
    FASTACT_INLINE void copy(CopyVector copy_vector, CopyElement copy_element) const {
        const int first = head ? VECTOR_BYTES : 0, last = stop & -VECTOR_BYTES;
        const int lane = threadIdx.x % WARP, lane_offset = first + lane * VECTOR_BYTES;
        FASTACT_UNROLL for (int k = 0; k < WARP * LANE_ELEMENTS * SIZE; k += WARP_BYTES)
            if (k < last - lane_offset)
                copy_vector(buffer + lane_offset + k, base + unsigned(lane_offset) + k);
        const bool is_head = lane < WARP / 2;
        const int offset = (is_head ? head : last > first ? last : first) + lane % 16 * SIZE;
        if (offset < stop && (!is_head || offset < first))
            copy_element(buffer + offset, base + unsigned(offset));
    }

    FASTACT_INLINE void start_loading() const {
        copy(
            [](int destination, Index source) {
#if __CUDA_ARCH__ >= 800
                start_async_copy(destination, source);
#else
                shared<Chunk<16>>(destination) = global<Chunk<16>>(source);
#endif
            },
            [](int destination, Index source) { shared<T>(destination) = global<T>(source); });
    }

    FASTACT_INLINE void store() const {
        copy(
            [](int source, Index destination) {
                const Chunk<16> chunk = shared<Chunk<16>>(source);
                store_global_16(destination, chunk.words);
            },
            [](int source, Index destination) { global<T>(destination) = shared<T>(source); });
    }

    FASTACT_INLINE int get_shared_address(int index) const { return buffer + head + index * SIZE; }
};

// Both functions receive a shared address, and an offset that is a multiple of the vector's size.
// A read may overrun the span; the buffer is padded for that.
template <class T, int COUNT>
FASTACT_INLINE void read_staged(int address, int offset, AlignedVector<T, COUNT>& vector) {
    if constexpr (sizeof(T) == 2 && COUNT == 8) {
        unsigned words[5];
        FASTACT_UNROLL for (int k = 0; k < 5; ++k)
            words[k] = shared<unsigned>((address & -4) + offset + 4 * k);
        FASTACT_UNROLL for (int k = 0; k < 4; ++k)
            vector.words[k] = funnel_shift(words[k], words[k + 1], (address & 2) * 8);
    } else {
        FASTACT_UNROLL for (int j = 0; j < COUNT; ++j)
            vector.elements[j] = shared<T>(address + offset + j * int(sizeof(T)));
    }
}

// Writes the first min(valid_count, COUNT) elements of the vector.
template <class T, int COUNT>
FASTACT_INLINE void write_staged(int address, int offset, const AlignedVector<T, COUNT>& vector,
                                 int valid_count) {
    if constexpr (sizeof(T) == 2 && COUNT == 8) {
        if (valid_count >= COUNT) {  // three aligned words, and the two elements that they omit
            const int skipped = address & 2;
            FASTACT_UNROLL for (int k = 0; k < 3; ++k)
                shared<unsigned>(address + skipped + offset + 4 * k) =
                    funnel_shift(vector.words[k], vector.words[k + 1], skipped * 8);
            shared<unsigned short>(address + offset + 14) = vector.words[3] >> 16;
            shared<unsigned short>(address + (skipped ? 0 : 12) + offset) =
                skipped ? vector.words[0] : vector.words[3];
            return;
        }
    }
    FASTACT_UNROLL for (int j = 0; j < COUNT; ++j)
        if (j < valid_count) shared<T>(address + offset + j * int(sizeof(T))) = vector.elements[j];
}

}  // namespace fastact
