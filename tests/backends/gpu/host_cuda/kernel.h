// What a generated CUDA kernel needs in order to compile for the host. driver.cpp runs its threads.
#define __global__
#define __device__
#define __launch_bounds__(...)
#define __shared__ static  // blocks run one after another

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct Coordinate { unsigned x; };

extern "C" {
extern Coordinate threadIdx, blockIdx;
extern long fake_is_stopped;
void __syncthreads(), __syncwarp();
}

#define assert(condition) (fake_is_stopped |= !(condition))

// Every lane reads one vote's result before the last can take part in the next.
inline unsigned __ballot_sync(unsigned, bool own) {
    static unsigned votes[1024 / 32], voters[1024 / 32], results[1024 / 32];
    const unsigned warp = threadIdx.x / 32;
    votes[warp] |= unsigned(own) << threadIdx.x % 32;
    if (++voters[warp] % 32 == 0) results[warp] = votes[warp], votes[warp] = 0;
    __syncwarp();
    return results[warp];
}
template <class T> T __shfl_up_sync(unsigned, T own, unsigned lanes) {
    static T values[1024];
    values[threadIdx.x] = own;
    __syncwarp();
    const T found = threadIdx.x % 32 < lanes ? own : values[threadIdx.x - lanes];
    __syncwarp();
    return found;
}

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }

// Threads take turns only at barriers, so these need no more.
inline void atomicAdd(unsigned* p, unsigned x) { *p += x; }
inline void atomicOr(unsigned* p, unsigned x) { *p |= x; }
inline void atomicMax(unsigned* p, unsigned x) { if (x > *p) *p = x; }

extern "C" {
float fabsf(float), sqrtf(float), floorf(float), rintf(float), fmaf(float, float, float);
double fabs(double), sqrt(double), floor(double), rint(double), fma(double, double, double);
}

// As wrong as the real one may be, which is exact for a power of two.
inline float __fdividef(float a, float b) {
    return __uint_as_float(__float_as_uint(a / b) + (__float_as_uint(b) << 9 ? 2 : 0));
}

// Stand-ins for PTX instructions.
inline void ptx_cvt_f32_f16(float& f, unsigned short h) { f = __builtin_bit_cast(_Float16, h); }
inline void ptx_cvt_rn_f16_f32(unsigned short& h, float f) { h = __builtin_bit_cast(unsigned short, (_Float16)f); }
#define PACKED(name, read, result)                                                  \
    inline void ptx_##name(unsigned& d, unsigned a, unsigned b) {                   \
        auto half = [](unsigned short i, unsigned short j) { auto x = read(i), y = read(j); return 0xFFFFu & (result); }; \
        d = half(a, b) | half(a >> 16, b >> 16) << 16;                              \
    }
inline float from_f16(unsigned short h) { return __builtin_bit_cast(_Float16, h); }
inline float from_bf16(unsigned short h) { return __uint_as_float(unsigned(h) << 16); }
PACKED(max_s16x2, (short), x > y ? x : y) PACKED(max_u16x2, (unsigned), x > y ? x : y)
PACKED(min_s16x2, (short), x < y ? x : y) PACKED(min_u16x2, (unsigned), x < y ? x : y)
PACKED(set_gt_u32_f16x2, from_f16, -(x > y)) PACKED(set_nan_u32_f16x2, from_f16, -(x != x || y != y))
PACKED(set_gt_u32_bf16x2, from_bf16, -(x > y)) PACKED(set_nan_u32_bf16x2, from_bf16, -(x != x || y != y))

// Like the driver, learn the arguments' number and sizes from the kernel itself.
template <class... Arguments> constexpr int argument_count(void (*)(Arguments...)) { return sizeof...(Arguments); }
template <class... Arguments> void copy_arguments(void (*)(Arguments...), void** from, long long* to) {
    (__builtin_memcpy(to++, *from++, sizeof(Arguments)), ...);
}
template <class... Arguments> void run_thread(void (*kernel)(Arguments...), long long* words) {
    struct InOrder { InOrder(void (*kernel)(Arguments...), Arguments... values) { kernel(values...); } };
    InOrder{kernel, *(Arguments*)words++...};
}

#define EXPORT(kernel, threads, barriers)                                                     \
    extern "C" {                                                                              \
    int kernel##_facts[] = {argument_count(kernel), threads, barriers};                       \
    void kernel##_copy(void** from, long long* to) { copy_arguments(kernel, from, to); }      \
    void kernel##_run(long long* words) { run_thread(kernel, words); }                        \
    }
