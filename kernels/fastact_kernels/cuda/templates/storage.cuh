// Storage types, their conversion to and from the compute type `Real`, and vector accesses.

namespace fastact {

using Index = long long;  // counts, byte offsets and addresses

template <class... T> struct Types {};

template <class A, class B> constexpr bool IS_SAME = false;
template <class A> constexpr bool IS_SAME<A, A> = true;

template <class T> struct alignas(8) Word { T value; };  // kernel parameters have 8-byte fields

struct Float16 { unsigned short bits; };
struct BFloat16 { unsigned short bits; };
template <class T> struct Unaligned { unsigned char bytes[sizeof(T)]; };

template <class Real, class T>
FASTACT_INLINE void decode(T stored, Real& value) { value = Real(stored); }
FASTACT_INLINE void decode(float stored, double& value) { value = float_to_double(stored); }
// Finite values are clamped, not overflowed: an additive mask of -1e308 must not become -inf.
FASTACT_INLINE void decode(double stored, float& value) {
    constexpr double LARGEST = 0x1.fffffep127;
    const bool is_finite = lt(abs(stored), infinity<double>());
    value = double_to_float(is_finite ? min(max(stored, -LARGEST), LARGEST) : stored);
}
template <class Real> FASTACT_INLINE void decode(Float16 stored, Real& value) {
    decode(float16_to_float(stored.bits), value);
}
template <class Real> FASTACT_INLINE void decode(BFloat16 stored, Real& value) {
    decode(bit_cast<float>(unsigned(stored.bits) << 16), value);
}
template <class Real, class T> FASTACT_INLINE void decode(Unaligned<T> stored, Real& value) {
    decode(bit_cast<T>(stored), value);
}

template <class Real, class T>
FASTACT_INLINE void encode(Real value, T& stored) { stored = T(value); }
FASTACT_INLINE void encode(float value, Float16& stored) { stored.bits = float_to_float16(value); }
FASTACT_INLINE void encode(float value, BFloat16& stored) {
#if __CUDA_ARCH__ >= 800
    stored.bits = floats_to_bfloat16s(0.0f, value);
#else
    unsigned bits = to_bits(value);  // rounding a NaN could carry into its sign
    stored.bits = isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
template <class Real, class T> FASTACT_INLINE void encode(Real value, Unaligned<T>& stored) {
    T aligned;
    encode(value, aligned);
    stored = bit_cast<Unaligned<T>>(aligned);
}

// What one instruction loads or stores.
template <int BYTES> struct alignas(BYTES) Chunk { unsigned words[BYTES / 4]; };
template <> struct Chunk<2> { unsigned short words[1]; };
template <> struct Chunk<1> { unsigned char words[1]; };

// SIZE elements as they are stored. `load` and `store` need a power of two, and an address that is
// a multiple of CHUNK_BYTES.
template <class T, int SIZE> struct AlignedVector {
    static constexpr int BYTES = SIZE * sizeof(T), ALIGNMENT = BYTES & -BYTES;
    static constexpr int CHUNK_BYTES =
        alignof(T) < sizeof(T) ? 1 : ALIGNMENT < VECTOR_BYTES ? ALIGNMENT : VECTOR_BYTES;
    static constexpr int CHUNKS = BYTES / CHUNK_BYTES;
    static constexpr bool HAS_WORDS = CHUNK_BYTES >= 4;

    union {
        T elements[SIZE];
        Chunk<CHUNK_BYTES> chunks[CHUNKS];
        unsigned words[(BYTES + 3) / 4];
    };

    FASTACT_INLINE void load(Index address) {
        FASTACT_UNROLL for (int c = 0; c < CHUNKS; ++c)
            chunks[c] = global<Chunk<CHUNK_BYTES>>(address + c * CHUNK_BYTES);
    }

    FASTACT_INLINE void store(Index address) const {
        FASTACT_UNROLL for (int c = 0; c < CHUNKS; ++c, address += CHUNK_BYTES) {
            if constexpr (CHUNK_BYTES == 16) store_global_16(address, chunks[c].words);
            else global<Chunk<CHUNK_BYTES>>(address) = chunks[c];
        }
    }

    FASTACT_INLINE void make_opaque() {
        if constexpr (HAS_WORDS) {
            FASTACT_UNROLL for (int k = 0; k < BYTES / 4; ++k) fastact::make_opaque(words[k]);
        }
    }

    template <class Real> FASTACT_INLINE void get(int j, Real& value) const {
        if constexpr (IS_SAME<T, BFloat16> && HAS_WORDS) {
            // One instruction, where the compiler would use two for an upper half.
            const unsigned pair = words[j / 2];
            decode(bit_cast<float>(j % 2 ? pair & 0xffff0000u : pair << 16), value);
        } else {
            decode(elements[j], value);
        }
    }

    // Rounds get_value(j) into each element j.
    template <class GetValue> FASTACT_INLINE void set(GetValue get_value) {
#if __CUDA_ARCH__ >= 800
        if constexpr (HAS_WORDS && (IS_SAME<T, Float16> || IS_SAME<T, BFloat16>)
                      && sizeof(get_value(0)) == 4) {
            FASTACT_UNROLL for (int j = 0; j < SIZE; j += 2) {  // one instruction rounds two
                const float low = get_value(j), high = get_value(j + 1);
                if constexpr (IS_SAME<T, Float16>) words[j / 2] = floats_to_float16s(high, low);
                else words[j / 2] = floats_to_bfloat16s(high, low);
            }
        } else
#endif
        {
            FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) encode(get_value(j), elements[j]);
        }
    }
};

// How a kernel loads or stores an operand. See access.py.
enum Access { VECTOR, BROADCAST, INTERLEAVED, STAGED, ACROSS, GATHER };

// INDEX is the operand's index in the kernel's parameters, and SLOT that of its value among an
// element's inputs or outputs. DETAIL is the slot of an INTERLEAVED pair's odd elements, or the
// index of a STAGED operand's buffer.
template <class T, int INDEX_, Access ACCESS_, int SLOT_, int DETAIL = 0> struct Operand {
    using Type = T;
    static constexpr int INDEX = INDEX_, SLOT = SLOT_, ODD_SLOT = DETAIL, STAGING_INDEX = DETAIL;
    static constexpr Access ACCESS = ACCESS_;
};

template <class... Members> struct Tuple : Members... {
    template <class Visit> FASTACT_INLINE void for_each([[maybe_unused]] Visit visit) {
        (visit(static_cast<Members&>(*this)), ...);
    }
};

// Evaluates `Body` on SIZE elements. unpack(inputs) decodes their inputs. `compute_fast` returns
// true for a case that it does not handle, and `compute` then recomputes the vector.
template <class Body, int INPUTS, class Real, int SIZE, int OUTPUTS, class Unpack>
FASTACT_INLINE void evaluate_vector(Unpack unpack, const Real* invariants,
                                    bool needs_slow_path, Real (&outputs)[SIZE][OUTPUTS]) {
    Real inputs[SIZE][INPUTS];
    if constexpr (Body::HAS_FAST_PATH) {
        unpack(inputs);
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j)
            needs_slow_path |= Body::compute_fast(inputs[j], invariants, outputs[j]);
        if (__builtin_expect(!needs_slow_path, 1)) return;
        enter_slow_path();
    }
    unpack(inputs);
    FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) Body::compute(inputs[j], invariants, outputs[j]);
}

}  // namespace fastact
