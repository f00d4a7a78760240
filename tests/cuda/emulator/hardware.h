// The host's version of templates/hardware.cuh, and the few CUDA keywords that kernels use.
// Approximate instructions have the largest error that NVIDIA's PTX manual allows.
// A CUDA math function that <math.h> also has needs no definition here.

#define FASTACT_INLINE inline
#define FASTACT_UNROLL
#define __global__ __attribute__((flatten, externally_visible))

struct Coordinates { unsigned x, y; };
extern Coordinates threadIdx, blockIdx, blockDim, gridDim;

// In scheduler.cpp.
void* check_global_access(long long address, int bytes, int alignment);
void* check_shared_access(int offset, int bytes, int alignment);
void defer_copy(int offset, long long address, int bytes);
void run_deferred_copies();
void wait_for_block();
void initialize_mbarrier(int mbarrier);
void expect_bytes(int mbarrier, int byte_count);
void wait_for_mbarrier(int mbarrier, int phase);
void send_to_block(int rank, int address, unsigned long long bits, int mbarrier);
void arrive_at_cluster_barrier();
void wait_at_cluster_barrier();
void swap_with_lane(void* value, int bytes, int distance);
float perturb(double exact, int ulps);
float from_float16(unsigned short bits);
unsigned short round_to_16_bits(float value, int mantissa_bits);

namespace fastact {

#define FASTACT_ARITHMETIC(REAL, F) \
    inline REAL neg(REAL a) { return -a; } \
    inline REAL abs(REAL a) { return __builtin_fabs##F(a); } \
    inline REAL sqrt(REAL a) { return __builtin_sqrt##F(a); } \
    inline REAL floor(REAL a) { return __builtin_floor##F(a); } \
    inline REAL rint(REAL a) { return __builtin_rint##F(a); } \
    inline REAL add(REAL a, REAL b) { return a + b; } \
    inline REAL sub(REAL a, REAL b) { return a - b; } \
    inline REAL mul(REAL a, REAL b) { return a * b; } \
    inline REAL div(REAL a, REAL b) { return a / b; } \
    inline REAL max_skipping_nan(REAL a, REAL b) { return a != a || b > a ? b : a; } \
    inline bool lt(REAL a, REAL b) { return a < b; } \
    inline bool le(REAL a, REAL b) { return a <= b; } \
    inline bool eq(REAL a, REAL b) { return a == b; } \
    inline REAL fma(REAL a, REAL b, REAL c) { return __builtin_fma##F(a, b, c); }

FASTACT_ARITHMETIC(float, f)
FASTACT_ARITHMETIC(double, )

inline double flush_subnormal(float x) { return abs(x) < __FLT_MIN__ ? x * 0.0 : x; }
inline float exp2(float x) { return flush_subnormal(perturb(__builtin_exp2(flush_subnormal(x)), 2)); }
inline float approximate_reciprocal(float x) { return flush_subnormal(perturb(1 / flush_subnormal(x), 1)); }
inline float full_range_approximate_reciprocal(float x) { return perturb(1.0 / x, 1); }

inline float saturating_fma(float a, float b, float c) {
    const float value = fma(a, b, c);
    return value > 1 ? 1 : value > 0 ? value : 0;
}

inline double float_to_double(float x) { return x; }
inline float double_to_float(double x) { return x; }
inline float float16_to_float(unsigned short bits) { return from_float16(bits); }
inline unsigned short float_to_float16(float x) { return round_to_16_bits(x, 10); }

#if __CUDA_ARCH__ >= 800
// Either NaN wins, and −0 is below +0.
inline float max(float a, float b) {
    return a != a || b != b || (!a && !b) ? a + b : a > b ? a : b;
}
inline float min(float a, float b) { return -max(-a, -b); }
inline unsigned floats_to_float16s(float upper, float lower) {
    return unsigned(round_to_16_bits(upper, 10)) << 16 | round_to_16_bits(lower, 10);
}
inline unsigned floats_to_bfloat16s(float upper, float lower) {
    return unsigned(round_to_16_bits(upper, 7)) << 16 | round_to_16_bits(lower, 7);
}

inline void start_async_copy(int to, long long source) { defer_copy(to, source, 16); }
inline void wait_for_async_copies() { run_deferred_copies(); }
#endif

inline unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

inline unsigned funnel_shift(unsigned low, unsigned high, int shift) {
    return ((unsigned long long)high << 32 | low) >> shift;
}

template <class T> T shuffle_xor(T value, int distance) {
    swap_with_lane(&value, sizeof value, distance);
    return value;
}

template <class T> void make_opaque(T&) {}
inline void keep_branch() {}
inline void synchronize_warp() { shuffle_xor(0, 0); }
inline void enter_slow_path() {}
inline void synchronize_block() { wait_for_block(); }

template <class T> T& global(long long address) {
    return *static_cast<T*>(check_global_access(address, sizeof(T), alignof(T)));
}

inline void store_global_16(long long address, const unsigned (&words)[4]) {
    __builtin_memcpy(check_global_access(address, 16, 16), words, 16);
}

inline void prefetch_to_l2(long long address) { check_global_access(address, 1, 1); }
inline int get_shared_base() { return 0; }

template <class T> T& shared(int offset) {
    return *static_cast<T*>(check_shared_access(offset, sizeof(T), alignof(T)));
}

}  // namespace fastact
