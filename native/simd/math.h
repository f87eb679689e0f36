// Functions of float vectors.
#pragma once

#include <limits>
#include <utility>

#include "simd/convert.h"

namespace fitserve {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

FITSERVE_INLINE Floats larger(Floats a, Floats b) {
#if FITSERVE_LANES == 8
    return _mm256_max_ps(a, b);
#else
    return a > b ? a : b;
#endif
}

FITSERVE_INLINE Floats smaller(Floats a, Floats b) { return -larger(-a, -b); }

template <class Source, size_t... Lane>
FITSERVE_INLINE Floats gather_lanes(Floats a, Floats b, Source /*source*/, std::index_sequence<Lane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, Source{}(int{Lane})...);
}

// Lane i of the result is lane `source(i)` of `a` followed by `b`.
template <class Source>
FITSERVE_INLINE Floats shuffle(Floats a, Floats b, Source source) {
    return gather_lanes(a, b, source, std::make_index_sequence<kLanes>{});
}

// Each lane changes places with the one `Distance` away.
template <int Distance>
FITSERVE_INLINE Floats swap_lanes(Floats values) {
    return shuffle(values, values, [](int lane) { return lane ^ Distance; });
}

template <int Distance = kLanes / 2>
FITSERVE_INLINE float sum_across(Floats values) {
    if constexpr (Distance == 0) {
        return values[0];
    } else {
        return sum_across<Distance / 2>(values + swap_lanes<Distance>(values));
    }
}

template <int Distance = kLanes / 2>
FITSERVE_INLINE float max_across(Floats values) {
    if constexpr (Distance == 0) {
        return values[0];
    } else {
        return max_across<Distance / 2>(larger(values, swap_lanes<Distance>(values)));
    }
}

// Lane i of the result is the sum across `rows[i]`. Each level halves the number of vectors.
template <int Count = kLanes>
FITSERVE_INLINE Floats sums_across(const Floats* rows) {
    if constexpr (Count == 1) {
        return rows[0];
    } else {
        constexpr int kBit = Count / 2;
        const Floats low = sums_across<kBit>(rows);
        const Floats high = sums_across<kBit>(rows + kBit);
        const Floats kept = shuffle(low, high, [](int lane) { return (lane & kBit) != 0 ? kLanes + lane : lane; });
        const Floats crossed = shuffle(low, high, [](int lane) { return (lane & kBit) != 0 ? lane : kLanes + lane; });
        return kept + swap_lanes<kBit>(crossed);
    }
}

// Within 2e-7 of the true value. Results under 2^-100 are 0, so that their products are not denormal,
// which would be slow. Arguments above 88 count as 88.
FITSERVE_INLINE Floats exponential(Floats x) {
    constexpr float kLowest = -69.0F;
    constexpr float kHighest = 88.0F;
    constexpr float kLog2E = 1.44269504F;
    // ln 2 in two parts, of which the first has few enough bits to be multiplied exactly.
    constexpr float kLn2High = 0.693359375F;
    constexpr float kLn2Low = -2.12194440e-4F;
    // Adding this leaves the nearest integer in a float's lowest bits.
    constexpr float kRounder = 0x1.8p23F;

    const Floats clamped = smaller(splat(kHighest), larger(splat(kLowest), x));
    const Floats rounded = fused(clamped, kLog2E, splat(kRounder));
    const Floats power = rounded - kRounder;
    const Floats r = fused(power, -kLn2Low, fused(power, -kLn2High, clamped));
    // Taylor's series, as |r| is at most 0.35.
    Floats series = splat(1.0F / 720);
    series = fused(series, r, 1.0F / 120);
    series = fused(series, r, 1.0F / 24);
    series = fused(series, r, 1.0F / 6);
    series = fused(series, r, 0.5F);
    series = fused(series, r, 1.0F);
    series = fused(series, r, 1.0F);
    const Floats result = series * Floats((Words(rounded) + 127) << 23);
    return Floats(Ints(result) & ~(x < kLowest));
}

// x / (1 + e^-gate), the form of both SiLU and GELU.
FITSERVE_INLINE Floats gated(Floats x, Floats gate) { return x / (1.0F + exponential(-gate)); }

FITSERVE_INLINE Floats hyperbolic_tangent(Floats x) { return gated(splat(2.0F), 2.0F * x) - 1.0F; }

}  // namespace fitserve
