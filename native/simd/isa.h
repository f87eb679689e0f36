// The instruction set of this build, which CMakeLists.txt chooses, and its vector types.
//
// Kernels are written once, on the compiler's own vector types. Only this folder names an instruction.
// With FITSERVE_EMULATED, AVX2 stands in for the instructions, so that one x86-64 CPU can test the code of every other.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(FITSERVE_NEON) && !defined(FITSERVE_EMULATED)
#include <arm_neon.h>
#else
#include <immintrin.h>
#endif

#ifdef FITSERVE_COMPACT
// For tests, whose builds must be quick and need not be fast.
#define FITSERVE_INLINE inline
#define FITSERVE_UNROLL
#else
#define FITSERVE_INLINE [[gnu::always_inline]] inline
// A loop over vectors must vanish, or its array would lie in memory instead of registers.
#define FITSERVE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace fitserve {

constexpr int kLanes = FITSERVE_LANES;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kRegisters = kLanes == 8 ? 16 : 32;

#ifdef FITSERVE_VNNI
constexpr bool kHasVnni = true;
#else
constexpr bool kHasVnni = false;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));

// From any address, aligned or not.
template <class T>
FITSERVE_INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
FITSERVE_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// Subtracting zero changes no value, so the compiler makes it a plain broadcast.
FITSERVE_INLINE Floats splat(float value) { return value - Floats{}; }
FITSERVE_INLINE Words splat_word(uint32_t value) { return value - Words{}; }

// a * b + c, rounded once. The compiler may not fuse by itself, since it would round two copies of one
// formula differently, and a result would depend on which kernel computed it.
FITSERVE_INLINE Floats fused(Floats a, Floats b, Floats c) {
#if defined(FITSERVE_NEON) && !defined(FITSERVE_EMULATED)
    return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
#elif FITSERVE_LANES == 4
    return _mm_fmadd_ps(a, b, c);
#elif FITSERVE_LANES == 8
    return _mm256_fmadd_ps(a, b, c);
#elif defined(FITSERVE_EMULATED)
    __m256 halves[3][2];
    store(halves[0], a);
    store(halves[1], b);
    store(halves[2], c);
    for (int at = 0; at < 2; ++at) halves[2][at] = _mm256_fmadd_ps(halves[0][at], halves[1][at], halves[2][at]);
    return load<Floats>(halves[2]);
#else
    return _mm512_fmadd_ps(a, b, c);
#endif
}

FITSERVE_INLINE Floats fused(Floats a, float b, Floats c) { return fused(a, splat(b), c); }
FITSERVE_INLINE Floats fused(Floats a, Floats b, float c) { return fused(a, b, splat(c)); }

// Keeps a running sum in its register and in its place. Compilers regroup chains of integer additions,
// and then run out of registers.
template <class Vector>
FITSERVE_INLINE void pin([[maybe_unused]] Vector& sum) {
#if defined(__x86_64__) && !defined(FITSERVE_EMULATED)
    asm volatile("" : "+v"(sum));
#endif
}

// The address need not be valid.
// Into the second-level cache, which can wait for far more lines at once than the first.
FITSERVE_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

}  // namespace fitserve
