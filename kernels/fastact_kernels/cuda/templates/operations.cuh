// The operations of ir/graph.py that are not single instructions, under the same names.

namespace fastact {

template <class To, class From> FASTACT_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    union { From from; To to; } both = {from};
    return both.to;
}

FASTACT_INLINE unsigned to_bits(float x) { return bit_cast<unsigned>(x); }
FASTACT_INLINE unsigned long long to_bits(double x) { return bit_cast<unsigned long long>(x); }

template <class Real> FASTACT_INLINE Real infinity() {
    if constexpr (sizeof(Real) == 4) return bit_cast<float>(0x7f800000u);
    else return bit_cast<double>(0x7ff0000000000000ull);
}

template <class Real> FASTACT_INLINE Real not_a_number() {
    return bit_cast<Real>(to_bits(infinity<Real>()) | to_bits(Real(1.5)));
}

template <class Real> FASTACT_INLINE Real where(bool mask, Real if_true, Real if_false) {
    return mask ? if_true : if_false;
}

// From sm_80, hardware.cuh has these two as one instruction for float.
template <class Real> FASTACT_INLINE Real min(Real x, Real y) { return lt(y, x) ? y : x; }
template <class Real> FASTACT_INLINE Real max(Real x, Real y) { return lt(x, y) ? y : x; }

template <class Real> FASTACT_INLINE bool isnan(Real x) { return x != x; }

template <class Real> FASTACT_INLINE Real copysign(Real magnitude, Real sign) {
    auto sign_bit = to_bits(Real(-0.0));
    return bit_cast<Real>((to_bits(magnitude) & ~sign_bit) | (to_bits(sign) & sign_bit));
}

template <class Real> FASTACT_INLINE Real shift_left(Real x, int bits) {
    return bit_cast<Real>(to_bits(x) << bits);
}

template <class Real> FASTACT_INLINE Real shift_right(Real x, int bits) {
    return bit_cast<Real>(to_bits(x) >> bits);
}

#define FASTACT_ON_BITS(NAME, OPERATOR) \
    template <class Real> FASTACT_INLINE Real NAME(Real a, Real b) { \
        return bit_cast<Real>(to_bits(a) OPERATOR to_bits(b)); \
    }
FASTACT_ON_BITS(bit_or, |)
FASTACT_ON_BITS(bit_and, &)
FASTACT_ON_BITS(bit_xor, ^)
FASTACT_ON_BITS(bits_add, +)
FASTACT_ON_BITS(bits_sub, -)

template <class Real> FASTACT_INLINE Real leading_integer(Real x) {
    return Real(int(to_bits(x) >> (8 * sizeof(Real) - 32)));
}

// Returns 0 if |b| exceeds 2^126.
FASTACT_INLINE float approximate_div(float a, float b) { return mul(a, approximate_reciprocal(b)); }

// For b of any magnitude. A thread's elements share the reciprocal, which is clamped to be finite.
FASTACT_INLINE float approximate_div_by_parameter(float a, float b) {
    constexpr float LARGEST = 0x1.fffffep127f;
    return mul(a, min(max(full_range_approximate_reciprocal(b), -LARGEST), LARGEST));
}

// a / b from a reciprocal of b and one Newton step, which almost always rounds it correctly.
FASTACT_INLINE float refine_quotient(float a, float b, float reciprocal) {
    const float quotient = mul(a, reciprocal);
    const float refined = fma(fma(neg(b), quotient, a), reciprocal, quotient);
    return lt(0.0f, abs(refined)) ? refined : quotient;  // an infinite operand makes it NaN
}

FASTACT_INLINE float refined_div(float a, float b) {
    return refine_quotient(a, b, approximate_reciprocal(b));
}

}  // namespace fastact
