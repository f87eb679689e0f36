// Loading narrow numbers into 32-bit lanes, and storing floats as halves.
#pragma once

#include "simd/isa.h"

namespace fitserve {

#if defined(FITSERVE_NEON) || defined(FITSERVE_EMULATED)

template <class Narrow>
FITSERVE_INLINE Ints widen(const void* from) {
    Ints wide;
    for (int lane = 0; lane < kLanes; ++lane) wide[lane] = load<Narrow>(static_cast<const Narrow*>(from) + lane);
    return wide;
}

FITSERVE_INLINE Ints load_int8(const void* from) { return widen<int8_t>(from); }
FITSERVE_INLINE Words load_uint8(const void* from) { return Words(widen<uint8_t>(from)); }
FITSERVE_INLINE Words load_uint16(const void* from) { return Words(widen<uint16_t>(from)); }

#elif FITSERVE_LANES == 16

FITSERVE_INLINE Ints load_int8(const void* from) { return Ints(_mm512_cvtepi8_epi32(load<__m128i>(from))); }
FITSERVE_INLINE Words load_uint8(const void* from) { return Words(_mm512_cvtepu8_epi32(load<__m128i>(from))); }
FITSERVE_INLINE Words load_uint16(const void* from) { return Words(_mm512_cvtepu16_epi32(load<__m256i>(from))); }

#else

FITSERVE_INLINE Ints load_int8(const void* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
FITSERVE_INLINE Words load_uint8(const void* from) { return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(from))); }
FITSERVE_INLINE Words load_uint16(const void* from) { return Words(_mm256_cvtepu16_epi32(load<__m128i>(from))); }

#endif

#if defined(FITSERVE_NEON) && defined(FITSERVE_EMULATED)

FITSERVE_INLINE Floats load_f16(const void* from) { return _mm_cvtph_ps(_mm_loadu_si64(from)); }
FITSERVE_INLINE void store_f16(void* to, Floats values) {
    _mm_storeu_si64(to, _mm_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(FITSERVE_NEON)

FITSERVE_INLINE Floats load_f16(const void* from) { return Floats(vcvt_f32_f16(load<float16x4_t>(from))); }
FITSERVE_INLINE void store_f16(void* to, Floats values) { store(to, vcvt_f16_f32(float32x4_t(values))); }

#elif FITSERVE_LANES == 16 && !defined(FITSERVE_EMULATED)

FITSERVE_INLINE Floats load_f16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
FITSERVE_INLINE void store_f16(void* to, Floats values) {
    store(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

#else

FITSERVE_INLINE Floats load_f16(const void* from) {
    __m256 parts[kLanes / 8];
    for (int at = 0; at < kLanes / 8; ++at) {
        parts[at] = _mm256_cvtph_ps(load<__m128i>(static_cast<const uint16_t*>(from) + 8 * at));
    }
    return load<Floats>(parts);
}

FITSERVE_INLINE void store_f16(void* to, Floats values) {
    for (int at = 0; at < kLanes / 8; ++at) {
        const auto part = load<__m256>(reinterpret_cast<const float*>(&values) + 8 * at);
        store(static_cast<uint16_t*>(to) + 8 * at, _mm256_cvtps_ph(part, _MM_FROUND_TO_NEAREST_INT));
    }
}

#endif

FITSERVE_INLINE Floats load_bf16(const void* from) { return Floats(load_uint16(from) << 16); }

template <class Integers>
FITSERVE_INLINE Floats to_floats(Integers values) {
    return __builtin_convertvector(Ints(values), Floats);
}

FITSERVE_INLINE float from_f16(uint16_t half) {
#ifdef __F16C__
    return _cvtsh_ss(half);
#else
    const uint16_t halves[kLanes] = {half};
    return load_f16(halves)[0];
#endif
}

}  // namespace fitserve
