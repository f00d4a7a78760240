// Inline PTX and CUDA intrinsics. The host emulator of tests/cuda replaces only this file.
//
// Arithmetic is inline PTX, so that no compiler option changes it: nothing is contracted, and the
// -ftz=true that CuPy always adds cannot make a subnormal x compare equal to 0.

#define FASTACT_INLINE __device__ __forceinline__
#define FASTACT_UNROLL _Pragma("unroll")

namespace fastact {

#define FASTACT_UNARY(NAME, RESULT, R, ARGUMENT, A, PTX) \
    FASTACT_INLINE RESULT NAME(ARGUMENT a) { \
        RESULT r; \
        asm(PTX " %0, %1;" : "=" R(r) : A(a)); \
        return r; \
    }
#define FASTACT_BINARY(NAME, RESULT, R, ARGUMENT, A, PTX) \
    FASTACT_INLINE RESULT NAME(ARGUMENT a, ARGUMENT b) { \
        RESULT r; \
        asm(PTX " %0, %1, %2;" : "=" R(r) : A(a), A(b)); \
        return r; \
    }
#define FASTACT_COMPARISON(NAME, REAL, R, TYPE) \
    FASTACT_INLINE bool NAME(REAL a, REAL b) { \
        unsigned r; \
        asm("{ .reg .pred p; setp." #NAME TYPE " p, %1, %2; selp.u32 %0, 1, 0, p; }" \
            : "=r"(r) : R(a), R(b)); \
        return r; \
    }
#define FASTACT_ARITHMETIC(REAL, R, TYPE) \
    FASTACT_UNARY(neg, REAL, R, REAL, R, "neg" TYPE) \
    FASTACT_UNARY(abs, REAL, R, REAL, R, "abs" TYPE) \
    FASTACT_UNARY(sqrt, REAL, R, REAL, R, "sqrt.rn" TYPE) \
    FASTACT_UNARY(floor, REAL, R, REAL, R, "cvt.rmi" TYPE TYPE) \
    FASTACT_UNARY(rint, REAL, R, REAL, R, "cvt.rni" TYPE TYPE) \
    FASTACT_BINARY(add, REAL, R, REAL, R, "add.rn" TYPE) \
    FASTACT_BINARY(sub, REAL, R, REAL, R, "sub.rn" TYPE) \
    FASTACT_BINARY(mul, REAL, R, REAL, R, "mul.rn" TYPE) \
    FASTACT_BINARY(div, REAL, R, REAL, R, "div.rn" TYPE) \
    FASTACT_BINARY(max_skipping_nan, REAL, R, REAL, R, "max" TYPE) \
    FASTACT_COMPARISON(lt, REAL, R, TYPE) \
    FASTACT_COMPARISON(le, REAL, R, TYPE) \
    FASTACT_COMPARISON(eq, REAL, R, TYPE) \
    FASTACT_INLINE REAL fma(REAL a, REAL b, REAL c) { \
        REAL r; \
        asm("fma.rn" TYPE " %0, %1, %2, %3;" : "=" R(r) : R(a), R(b), R(c)); \
        return r; \
    }

FASTACT_ARITHMETIC(float, "f", ".f32")
FASTACT_ARITHMETIC(double, "d", ".f64")

// Within 2, 1 and 1 ULP. With .ftz, subnormal arguments and results count as 0.
FASTACT_UNARY(exp2, float, "f", float, "f", "ex2.approx.ftz.f32")
FASTACT_UNARY(approximate_reciprocal, float, "f", float, "f", "rcp.approx.ftz.f32")
FASTACT_UNARY(full_range_approximate_reciprocal, float, "f", float, "f", "rcp.approx.f32")

// Clamps the result to [0, 1], and returns 0 for NaN.
FASTACT_INLINE float saturating_fma(float a, float b, float c) {
    float r;
    asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(r) : "f"(a), "f"(b), "f"(c));
    return r;
}

FASTACT_UNARY(float_to_double, double, "d", float, "f", "cvt.f64.f32")
FASTACT_UNARY(double_to_float, float, "f", double, "d", "cvt.rn.f32.f64")
FASTACT_UNARY(float16_to_float, float, "f", unsigned short, "h", "cvt.f32.f16")
FASTACT_UNARY(float_to_float16, unsigned short, "h", float, "f", "cvt.rn.f16.f32")

#if __CUDA_ARCH__ >= 800
FASTACT_BINARY(min, float, "f", float, "f", "min.NaN.f32")
FASTACT_BINARY(max, float, "f", float, "f", "max.NaN.f32")
// The first argument goes to the upper half.
FASTACT_BINARY(floats_to_float16s, unsigned, "r", float, "f", "cvt.rn.f16x2.f32")
FASTACT_BINARY(floats_to_bfloat16s, unsigned, "r", float, "f", "cvt.rn.bf16x2.f32")
#endif

FASTACT_INLINE unsigned long long multiply_high(unsigned long long a, unsigned long long b) {
    return __umul64hi(a, b);
}

// The low word of (high:low) >> shift, for a shift from 0 to 31.
FASTACT_INLINE unsigned funnel_shift(unsigned low, unsigned high, int shift) {
    return __funnelshift_r(low, high, shift);
}

// Returns the value of lane (lane ^ distance). Every lane of the warp must call it.
template <class T> FASTACT_INLINE T shuffle_xor(T value, int distance) {
    return __shfl_xor_sync(0xffffffffu, value, distance);
}

// Stops the compiler from reusing what it has derived from `value`, which would occupy registers.
template <class T> FASTACT_INLINE void make_opaque(T& value) { asm volatile("" : "+r"(value)); }
FASTACT_INLINE void make_opaque(long long& value) { asm volatile("" : "+l"(value)); }

// Stops the compiler from replacing the enclosing branch by selects, which every thread would run.
FASTACT_INLINE void keep_branch() { asm volatile(""); }

// Marks the code for non-finite values and other rare cases. Profilers count it as event 0.
FASTACT_INLINE void enter_slow_path() { asm volatile("pmevent 0;"); }

FASTACT_INLINE void synchronize_warp() { __syncwarp(); }
FASTACT_INLINE void synchronize_block() { __syncthreads(); }

template <class T> FASTACT_INLINE T& global(long long address) {
    return *static_cast<T*>(__cvta_global_to_generic(address));
}

// Without inline PTX, the compiler stores four floats separately.
FASTACT_INLINE void store_global_16(long long address, const unsigned (&words)[4]) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "l"(address), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
}

FASTACT_INLINE void prefetch_to_l2(long long address) {
    asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

extern __shared__ __align__(16) char shared_bytes[];

FASTACT_INLINE int get_shared_base() { return __cvta_generic_to_shared(shared_bytes); }

template <class T> FASTACT_INLINE T& shared(int address) {
    return *static_cast<T*>(__cvta_shared_to_generic(unsigned(address)));
}

#if __CUDA_ARCH__ >= 800
// Copies 16 bytes from global to shared memory without a register.
FASTACT_INLINE void start_async_copy(int destination, long long source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"(destination), "l"(source) : "memory");
}

FASTACT_INLINE void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

#if __CUDA_ARCH__ >= 900
// An mbarrier is 8 bytes of shared memory. Its phase completes when one thread has announced a byte
// count, and `send_to_block` has delivered that many bytes.
FASTACT_INLINE void initialize_mbarrier(int mbarrier) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\n"
                 "fence.mbarrier_init.release.cluster;" :: "r"(mbarrier) : "memory");
}

FASTACT_INLINE void expect_bytes(int mbarrier, int byte_count) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(mbarrier), "r"(byte_count) : "memory");
}

FASTACT_INLINE void wait_for_mbarrier(int mbarrier, int phase) {
    asm volatile("{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 " @!p bra RETRY; }" :: "r"(mbarrier), "r"(phase) : "memory");
}

// Writes to the shared memory of the cluster's block `rank`, and signals that block's mbarrier.
FASTACT_INLINE void send_to_block(int rank, int address, unsigned long long bits, int mbarrier) {
    asm volatile("{ .reg .b32 a, m; mapa.shared::cluster.u32 a, %1, %0;"
                 " mapa.shared::cluster.u32 m, %3, %0;"
                 " st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [a], %2, [m]; }"
                 :: "r"(rank), "r"(address), "l"(bits), "r"(mbarrier) : "memory");
}

// The two halves of a barrier across the cluster. It orders no ordinary memory access.
FASTACT_INLINE void arrive_at_cluster_barrier() {
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}

FASTACT_INLINE void wait_at_cluster_barrier() {
    asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}
#else
// Declared so that templates parse. No kernel for these architectures has a cluster.
__device__ void initialize_mbarrier(int), expect_bytes(int, int), wait_for_mbarrier(int, int);
__device__ void send_to_block(int, int, unsigned long long, int);
__device__ void arrive_at_cluster_barrier(), wait_at_cluster_barrier();
#endif

}  // namespace fastact
