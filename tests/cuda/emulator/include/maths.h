// Device maths and intrinsics that <math.h> lacks.
#pragma once

namespace emu {
template <typename To, typename From> To bit_cast(From from) {
    return __builtin_bit_cast(To, from);
}
}  // namespace emu

// On a device these skip a NaN, as fmin and fmax do.
template <typename A, typename B> std::common_type_t<A, B> min(A a, B b) {
    return a < b || b != b ? a : b;
}
template <typename A, typename B> std::common_type_t<A, B> max(A a, B b) {
    return a > b || b != b ? a : b;
}

inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline double __drcp_rn(double x) { return 1 / x; }
inline void sincospi(double x, double* sine, double* cosine) { sincos(M_PI * x, sine, cosine); }
inline void sincospif(float x, float* sine, float* cosine) {
    *sine = sin(M_PI * x);
    *cosine = cos(M_PI * x);
}
// The C library declares these names for itself.
#define __expf expf
#define __logf logf
#define __powf powf

#define EMU_ROUNDED(prefix, T)                                 \
    inline T __##prefix##add_rn(T a, T b) { return a + b; }    \
    inline T __##prefix##sub_rn(T a, T b) { return a - b; }    \
    inline T __##prefix##mul_rn(T a, T b) { return a * b; }    \
    inline T __##prefix##div_rn(T a, T b) { return a / b; }    \
    inline T __##prefix##sqrt_rn(T x) { return sqrt(x); }
EMU_ROUNDED(f, float)
EMU_ROUNDED(d, double)
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __double2float_rn(double x) { return static_cast<float>(x); }

inline float __int_as_float(int x) { return emu::bit_cast<float>(x); }
inline float __uint_as_float(unsigned x) { return emu::bit_cast<float>(x); }
inline int __float_as_int(float x) { return emu::bit_cast<int>(x); }
inline unsigned __float_as_uint(float x) { return emu::bit_cast<unsigned>(x); }
inline double __longlong_as_double(long long x) { return emu::bit_cast<double>(x); }
inline long long __double_as_longlong(double x) { return emu::bit_cast<long long>(x); }

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return static_cast<unsigned __int128>(a) * b >> 64;
}

// Cache hints change nothing here.
template <typename T> T __ldg(const T* address) { return *address; }
template <typename T> T __ldcg(const T* address) { return *address; }
template <typename T> T __ldcs(const T* address) { return *address; }
template <typename T> void __stcg(T* address, T value) { *address = value; }
template <typename T> void __stcs(T* address, T value) { *address = value; }

[[noreturn]] inline void __trap() { emu_trap(); }
