// For tests: instructions of AVX-512 and VNNI, computed on any CPU with AVX2.
#pragma once

#include "simd/isa.h"

namespace fitserve::emulated {

using Wide = long long __attribute__((vector_size(64)));

// For an instruction whose 256-bit halves do not meet.
template <class Instruction>
inline Wide by_halves(Wide a, Wide b, Instruction instruction) {
    __m256i halves[2][2];
    store(halves[0], a);
    store(halves[1], b);
    for (int half = 0; half < 2; ++half) halves[0][half] = instruction(halves[0][half], halves[1][half]);
    return load<Wide>(halves[0]);
}

inline Wide maddubs_epi16(Wide a, Wide b) {
    return by_halves(a, b, [](__m256i x, __m256i y) { return _mm256_maddubs_epi16(x, y); });
}

inline Wide madd_epi16(Wide a, Wide b) {
    return by_halves(a, b, [](__m256i x, __m256i y) { return _mm256_madd_epi16(x, y); });
}

inline Wide shuffle_epi8(Wide table, Wide indices) {
    return by_halves(table, indices, [](__m256i x, __m256i y) { return _mm256_shuffle_epi8(x, y); });
}

// The low six bits of each index choose among the 64 shorts of both tables.
inline Wide permutex2var_epi16(Wide low, Wide indices, Wide high) {
    uint16_t table[64];
    uint16_t found[32];
    store(table, low);
    store(table + 32, high);
    store(found, indices);
    for (uint16_t& each : found) each = table[each % 64];
    return load<Wide>(found);
}

// Unlike `maddubs` it never saturates, so the bytes are widened first.
inline __m256i dpbusd_epi32(__m256i sum, __m256i unsigned_bytes, __m256i signed_bytes) {
    const __m256i even = _mm256_madd_epi16(_mm256_and_si256(unsigned_bytes, _mm256_set1_epi16(0xFF)),
                                           _mm256_srai_epi16(_mm256_slli_epi16(signed_bytes, 8), 8));
    const __m256i odd = _mm256_madd_epi16(_mm256_srli_epi16(unsigned_bytes, 8), _mm256_srai_epi16(signed_bytes, 8));
    return _mm256_add_epi32(sum, _mm256_add_epi32(even, odd));
}

inline Wide dpbusd_epi32(Wide sum, Wide unsigned_bytes, Wide signed_bytes) {
    const Wide dots =
        by_halves(unsigned_bytes, signed_bytes, [](__m256i x, __m256i y) { return dpbusd_epi32(__m256i{}, x, y); });
    return by_halves(sum, dots, [](__m256i x, __m256i y) { return _mm256_add_epi32(x, y); });
}

}  // namespace fitserve::emulated
