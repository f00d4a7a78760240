// Converts a linear index to each strided operand's address. params.py fills these structs.

namespace fastact {

template <int OPERANDS> struct Axis {
    Index length;
    unsigned long long magic;  // with `shift`, divides by `length`: a GPU has no such instruction
    Index shift;
    Index strides[OPERANDS];

    FASTACT_INLINE Index divide(Index index) const {
        return (multiply_high(index, magic) + index) >> shift;
    }
};

// `axis_count` is at least 1, and the innermost axis comes first.
template <int OPERANDS>
FASTACT_INLINE void compute_addresses(const Axis<OPERANDS>* axes, int axis_count, Index index,
                                      const Index (&starts)[OPERANDS],
                                      Index (&addresses)[OPERANDS]) {
    // The index on an inner axis is index - length * quotient. params.py has folded the second
    // term into the next axis's strides.
    FASTACT_UNROLL for (int k = 0; k < OPERANDS; ++k)
        addresses[k] = starts[k] + index * axes[0].strides[k];
#pragma unroll 1
    for (int a = 1; a < axis_count; ++a) {
        index = axes[a - 1].divide(index);
        FASTACT_UNROLL for (int k = 0; k < OPERANDS; ++k)
            addresses[k] += index * axes[a].strides[k];
    }
}

}  // namespace fastact
