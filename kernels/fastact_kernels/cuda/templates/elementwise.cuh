// The loop of an elementwise program. elementwise_launch.py writes its parameters.

namespace fastact {

template <class Real, int OPERANDS, int SCALARS, int AXES> struct ElementwiseParams {
    Index vector_count;
    Index axis_count;
    Index starts[OPERANDS];  // inputs, then results
    Word<Real> scalars[SCALARS + 1];  // here and below, one more because no array may be empty
    Axis<OPERANDS> axes[AXES];  // the innermost axis counts vectors, not elements
};

// SIZE elements of an operand, not yet decoded, so that no load waits for the one before it.
template <class Operand, int SIZE> struct ElementwiseVector {
    static constexpr int STEP = Operand::ACCESS == INTERLEAVED ? 2 : Operand::ACCESS == VECTOR;
    AlignedVector<typename Operand::Type, STEP ? STEP * SIZE : 1> stored;

    FASTACT_INLINE void load(const Index* addresses) { stored.load(addresses[Operand::INDEX]); }

    template <class Inputs> FASTACT_INLINE void unpack(Inputs& inputs) {
        stored.make_opaque();
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) {
            stored.get(STEP * j, inputs[j][Operand::SLOT]);
            if constexpr (STEP == 2) stored.get(STEP * j + 1, inputs[j][Operand::ODD_SLOT]);
        }
    }

    template <class Outputs>
    FASTACT_INLINE void store(const Index* addresses, const Outputs& outputs) {
        stored.set([&](int j) {
            return outputs[j / STEP][j % STEP ? Operand::ODD_SLOT : Operand::SLOT];
        });
        stored.store(addresses[Operand::INDEX]);
    }
};

// Each thread processes VECTORS vectors of SIZE elements.
template <class Program, int SIZE, int VECTORS, class... Inputs, class... Results>
FASTACT_INLINE void run_elementwise(const typename Program::Params& params, Types<Inputs...>,
                                    Types<Results...>) {
    static_assert(sizeof(params) <= MAX_PARAMS_BYTES);
    using Real = typename Program::Real;
    const Index first = Index(blockIdx.x) * (VECTORS * ELEMENTWISE_THREADS) + threadIdx.x;
    Index addresses[VECTORS][Program::INPUTS + Program::RESULTS];
    Tuple<ElementwiseVector<Inputs, SIZE>...> loaded[VECTORS];
    FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v) {
        const Index index = first + v * ELEMENTWISE_THREADS;
        compute_addresses(params.axes, params.axis_count, index, params.starts, addresses[v]);
        if (index < params.vector_count)
            loaded[v].for_each([&](auto& input) { input.load(addresses[v]); });
    }
    Real scalars[Program::SCALARS + 1], uniforms[Program::UNIFORMS + 1];
    FASTACT_UNROLL for (int k = 0; k < Program::SCALARS + 1; ++k)
        scalars[k] = params.scalars[k].value;
    Program::compute_uniforms(scalars, uniforms);
    FASTACT_UNROLL for (int v = 0; v < VECTORS; ++v) {
        if (first + v * ELEMENTWISE_THREADS >= params.vector_count) return;
        Real outputs[SIZE][Program::RESULTS];
        const auto unpack = [&](auto& inputs) {
            loaded[v].for_each([&](auto& input) { input.unpack(inputs); });
        };
        evaluate_vector<Program, Program::INPUTS + 1>(unpack, uniforms, false, outputs);
        (ElementwiseVector<Results, SIZE>().store(addresses[v], outputs), ...);
    }
}

}  // namespace fastact
