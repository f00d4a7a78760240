// Row reductions and column sums.
//
// A reduction accumulates output K of a vector's elements. `flush` moves what is pending into
// `total`; it must follow every hundred terms or so, and precede `merge`. Threads merge their
// totals in twice the compute precision, so the result does not depend on the tiling.

namespace fastact {

template <class Real> struct Pair {
    Real high, low;  // `low` collects what rounding drops from `high`

    // Knuth's two-sum. It is symmetric, so two lanes that exchange their sums get the same bits.
    FASTACT_INLINE Pair add_term(Real term) const {
        const Real total = add(high, term), added = sub(total, high);
        return {total, add(low, add(sub(high, sub(total, added)), sub(term, added)))};
    }

    // The same in four additions, for a term in no higher binade than `high`.
    FASTACT_INLINE Pair add_smaller_term(Real term) const {
        const Real total = add(high, term);
        return {total, add(low, sub(term, sub(total, high)))};
    }

    // An infinite sum makes `low` NaN, and has no rounding error.
    FASTACT_INLINE Real get_error() const { return isnan(low) ? Real(0) : low; }
};

template <class Real> FASTACT_INLINE Pair<Real> shuffle_xor(Pair<Real> pair, int distance) {
    return {shuffle_xor(pair.high, distance), shuffle_xor(pair.low, distance)};
}

// Adds COUNT terms from index FIRST in a binary tree. Absent terms act as zeros would.
template <int K, int FIRST, int COUNT, int SIZE, int OUTPUTS>
FASTACT_INLINE float sum_pairwise(const float (&terms)[SIZE][OUTPUTS]) {
    constexpr int HALF = COUNT / 2;
    if constexpr (COUNT == 1) return terms[FIRST][K];
    else if constexpr (FIRST + HALF >= SIZE) return sum_pairwise<K, FIRST, HALF>(terms);
    else
        return add(sum_pairwise<K, FIRST, HALF>(terms), sum_pairwise<K, FIRST + HALF, HALF>(terms));
}

template <int K, class Real> struct Max {
    static constexpr int INDEX = K;
    using Total = Real;
    Total total = get_identity();

    static FASTACT_INLINE Real get_identity() { return -infinity<Real>(); }

    template <int SIZE, int OUTPUTS>
    FASTACT_INLINE void accumulate(const Real (&terms)[SIZE][OUTPUTS]) {
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) merge(terms[j][K]);
    }

    FASTACT_INLINE void flush() {}
    FASTACT_INLINE void merge(Total other) { total = max_skipping_nan(total, other); }
    FASTACT_INLINE Real get_result() const { return total; }
};

template <int K> struct Float64Sum {
    static constexpr int INDEX = K;
    using Total = Pair<double>;
    Total total = {};

    static FASTACT_INLINE double get_identity() { return 0.0; }

    template <int SIZE, int OUTPUTS>
    FASTACT_INLINE void accumulate(const double (&terms)[SIZE][OUTPUTS]) {
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) total = total.add_term(terms[j][K]);
    }

    FASTACT_INLINE void flush() {}

    FASTACT_INLINE void merge(Total other) {
        total.low = add(total.low, other.low);
        total = total.add_term(other.high);
    }

    FASTACT_INLINE double get_result() const { return add(total.high, total.get_error()); }
};

// For 16-bit data: each aligned group of eight terms is added in float32, in a fixed order.
template <int K> struct GroupedSum {
    static constexpr int INDEX = K;
    using Total = double;
    Total total = 0.0;

    static FASTACT_INLINE float get_identity() { return 0.0f; }

    template <int SIZE, int OUTPUTS>
    FASTACT_INLINE void accumulate(const float (&terms)[SIZE][OUTPUTS]) {
        merge(float_to_double(sum_pairwise<K, 0, 8>(terms)));
    }

    FASTACT_INLINE void flush() {}
    FASTACT_INLINE void merge(Total other) { total = add(total, other); }
    FASTACT_INLINE float get_result() const { return double_to_float(total); }
};

// Most GPUs are 32 or 64 times slower in float64, so terms are pending in a pair of floats, which
// starts at OFFSET.
template <int K, int OFFSET> struct PendingSum : GroupedSum<K> {
    Pair<float> pending = {OFFSET, 0.0f};
    bool is_flushed = false;  // stays false if one thread reduces the row, avoiding float64

    FASTACT_INLINE float get_high() const {
        return OFFSET ? sub(pending.high, float(OFFSET)) : pending.high;
    }

    FASTACT_INLINE double get_pending() const {
        return add(float_to_double(get_high()), float_to_double(pending.low));
    }

    FASTACT_INLINE void flush() {
        if (OFFSET && !is_flushed) this->total = get_pending();  // only `flush` adds to that total
        else this->merge(get_pending());
        pending = {OFFSET, 0.0f};
        is_flushed = true;
    }

    FASTACT_INLINE float get_result() const {
        if (is_flushed) return double_to_float(this->total);
        if (!to_bits(this->total)) return add(get_high(), pending.low);
        enter_slow_path();
        return double_to_float(add(this->total, get_pending()));
    }
};

// `GroupedSum` for terms from 0 to 1, of which the row's largest is 1.
template <int K> struct FractionSum : PendingSum<K, 8> {
    template <int SIZE, int OUTPUTS>
    FASTACT_INLINE void accumulate(const float (&terms)[SIZE][OUTPUTS]) {
        this->pending = this->pending.add_smaller_term(sum_pairwise<K, 0, 8>(terms));
    }
};

// For float32 data: every term is compensated.
template <int K> struct Float32Sum : PendingSum<K, 0> {
    template <int SIZE, int OUTPUTS>
    FASTACT_INLINE void accumulate(const float (&terms)[SIZE][OUTPUTS]) {
        Pair<float> next = this->pending;
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) next = next.add_term(terms[j][K]);
        if (__builtin_expect(!isnan(next.low) & !isnan(sub(next.high, next.high)), 1)) {
            this->pending = next;
            return;
        }
        // A term is not finite, or the pair overflowed where the whole sum may not.
        enter_slow_path();
        FASTACT_UNROLL for (int j = 0; j < SIZE; ++j) this->merge(float_to_double(terms[j][K]));
    }
};

// One thread's sum down a column, over the rows that its block processes. For 16-bit data the plain
// float32 sum is far more accurate than the bound: see MAX_ROWS_PER_COLUMN_SUM in row_launch.py.
template <class Real, bool IS_COMPENSATED> struct ColumnSum {
    static constexpr int PLANES = 1 + IS_COMPENSATED;
    Pair<Real> sum;

    FASTACT_INLINE void accumulate(Real term) {
        if constexpr (IS_COMPENSATED) sum = sum.add_term(term);
        else sum.high = add(sum.high, term);
    }

    FASTACT_INLINE Real get_plane(int plane) const { return plane ? sum.get_error() : sum.high; }
    FASTACT_INLINE void set_plane(int plane, Real value) { (plane ? sum.low : sum.high) = value; }
};

}  // namespace fastact
