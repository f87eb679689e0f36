// The integer arithmetic of quantized products, and the rounding of activations that goes with it.
//
// Every type is read as *groups* of 32 weights, each `scale * (code - offset) + bias`. Activations get one
// scale for each group, as in llama.cpp's finest rounding (Q8_0).
#pragma once

#include <algorithm>

#include "matmul/format.h"
#include "simd/integers.h"

namespace fitserve {

constexpr int kSlabGroups = kSlabColumns / kGroupColumns;

// Below this a group counts as zero, as the inverse of its scale would overflow.
constexpr float kNegligible = 1e-34F;

// A group of activations as integers of at most `limit`, in four vectors of eight. Returns their scale.
FITSERVE_INLINE float round_group(const float* values, float limit, __m256i (&rounded)[4]) {
    __m256 parts[4];
    __m256 top = _mm256_setzero_ps();
    __m256 poison = top;
    FITSERVE_UNROLL
    for (int at = 0; at < 4; ++at) {
        parts[at] = _mm256_loadu_ps(values + 8 * at);
        top = _mm256_max_ps(top, _mm256_andnot_ps(_mm256_set1_ps(-0.0F), parts[at]));
        poison = _mm256_fmadd_ps(parts[at], _mm256_setzero_ps(), poison);
    }
    top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0b01001110));
    top = _mm256_max_ps(top, _mm256_permute_ps(top, 0b10110001));
    const float largest = top[0];
    const float inverse = largest > kNegligible ? limit / largest : 0.0F;
    FITSERVE_UNROLL
    for (int at = 0; at < 4; ++at) rounded[at] = _mm256_cvtps_epi32(parts[at] * inverse);
    // Integers would hide a NaN, and with it a broken model.
    const bool is_finite = _mm256_movemask_ps(_mm256_cmp_ps(poison, poison, _CMP_UNORD_Q)) == 0;
    return is_finite ? largest * (1 / limit) : __builtin_nanf("");
}

template <class Coding>
void encode_row(const float* values, int64_t columns, uint8_t* to, size_t slab_stride) {
    for (int64_t group = 0; group < columns / kGroupColumns; ++group) {
        auto* slab = reinterpret_cast<typename Coding::Group*>(to + group / kSlabGroups * slab_stride);
        Coding::encode(values + group * kGroupColumns, slab[group % kSlabGroups]);
    }
}

template <class Coding>
constexpr ActivationCoding kActivationCoding{kSlabGroups * sizeof(typename Coding::Group), encode_row<Coding>};

// The order in which the steps take a group's columns.
struct InOrder {
    FITSERVE_INLINE static __m256i arrange(__m256i bytes) { return bytes; }
};

// Unsigned byte codes times signed byte activations, four to a lane in each step. A group may have two
// *parts*, each with a scale of its own.
template <int Parts, bool StartsFromZero>
struct ByteArithmetic {
    static constexpr int kParts = Parts;
    static constexpr int kSteps = 8;
    static constexpr bool kStartsFromZero = StartsFromZero;

    struct Group {
        uint32_t steps[kSteps];
        float scale;
        // Of the rounded activations, for a bias.
        float sums[Parts];
        // What a lane starts from, to take the offset out.
        uint32_t starts[Parts];
    };

    FITSERVE_INLINE static Words add(Words sum, Words codes, Words activations) {
        if constexpr (kHasVnni) return add_dot_bytes(sum, codes, activations);
        return Words(Shorts(sum) + dot_byte_pairs(codes, activations));
    }

    FITSERVE_INLINE static Words total(Words sum) { return kHasVnni ? sum : dot_shorts(sum, splat_word(0x00010001)); }
};

// Without VNNI, a part's products add up in the lane's two shorts. Those wrap round on the way, but start
// from the offset's share and so end within Limit * 32 / 2 / Parts * |code - Offset|, which must fit.
template <int Offset, int Parts, class Order = InOrder, int Limit = 127>
struct ByteCoding : ByteArithmetic<Parts, Offset == 0> {
    // Codings with the same arithmetic share their kernels for many tokens.
    using Arithmetic = ByteArithmetic<Parts, Offset == 0>;

    FITSERVE_INLINE static void encode(const float* values, typename Arithmetic::Group& group) {
        __m256i rounded[4];
        group.scale = round_group(values, Limit, rounded);
        const __m256i mixed =
            _mm256_packs_epi16(_mm256_packs_epi32(rounded[0], rounded[1]), _mm256_packs_epi32(rounded[2], rounded[3]));
        const __m256i bytes =
            Order::arrange(_mm256_permutevar8x32_epi32(mixed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
        store(group.steps, bytes);

        // For each half of the group: the sums of the bytes that meet a lane's first and second short.
        __m256i pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes);
        pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0b01001110));
        pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32(pairs, 0b10110001));
        const __v16hi shorts = __v16hi(pairs);
        const int first[2] = {shorts[0], shorts[8]};
        const int second[2] = {shorts[1], shorts[9]};
        for (int part = 0; part < Parts; ++part) {
            const int firsts = Parts == 1 ? first[0] + first[1] : first[part];
            const int seconds = Parts == 1 ? second[0] + second[1] : second[part];
            group.sums[part] = group.scale * static_cast<float>(firsts + seconds);
            const auto low = static_cast<uint32_t>(-Offset * firsts);
            const auto high = static_cast<uint32_t>(-Offset * seconds);
            group.starts[part] = kHasVnni ? low + high : (low & 0xFFFF) | high << 16;
        }
    }
};

// Codes and activations as shorts, two to a lane in each step.
struct ShortArithmetic {
    static constexpr int kParts = 1;
    static constexpr int kSteps = 16;
    static constexpr bool kStartsFromZero = true;

    struct Group {
        uint32_t steps[kSteps];
        float scale;
    };

    FITSERVE_INLINE static Words add(Words sum, Words codes, Words activations) {
        return add_dot_shorts(sum, codes, activations);
    }

    FITSERVE_INLINE static Words total(Words sum) { return sum; }
};

// An activation is at most `Limit`, so that a group's products fit their sum, and the codes are `Excess` times
// too large.
template <int Limit, int Excess>
struct ShortCoding : ShortArithmetic {
    using Arithmetic = ShortArithmetic;

    // The even step takes a lane's bytes 0 and 2, and the odd one bytes 1 and 3.
    FITSERVE_INLINE static Words widen(Words bytes, int step) {
        return step % 2 == 0 ? Words(Shorts(bytes) << 8) : bytes & 0xFF00FF00;
    }

    FITSERVE_INLINE static void encode(const float* values, Group& group) {
        __m256i rounded[4];
        group.scale = round_group(values, Limit, rounded) * (1.0F / Excess);
        for (int half = 0; half < 2; ++half) {
            const __m256i shorts =
                _mm256_permute4x64_epi64(_mm256_packs_epi32(rounded[2 * half], rounded[2 * half + 1]), 0b11011000);
            store(group.steps + 8 * half,
                  _mm256_shufflehi_epi16(_mm256_shufflelo_epi16(shorts, 0b11011000), 0b11011000));
        }
    }
};

// For codes of a full signed byte without VNNI, whose byte products would saturate. A mask or a shift makes
// shorts of them.
using WidenedCoding = ShortCoding<2047, 256>;

}  // namespace fitserve
