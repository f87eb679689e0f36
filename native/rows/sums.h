// Sums along a row, and softplus.
#pragma once

#include <cmath>

#include "rows/row_op.h"
#include "simd/math.h"

namespace fitserve {

template <class Term>
FITSERVE_INLINE float sum_of(int64_t count, const float* row, Term term) {
    // Two sums, to halve the chain of additions that wait for each other.
    Floats even{};
    Floats odd{};
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) {
        even += term(load<Floats>(row + at));
        std::swap(even, odd);
    }
    if (at < count) {
        float last[kLanes];
        store(last, term(load_part(row + at, count - at)));
        even += load_part(last, count - at);
    }
    return sum_across(even + odd);
}

FITSERVE_INLINE float sum_of(int64_t count, const float* row) {
    return sum_of(count, row, [](Floats x) { return x; });
}

inline float softplus(float x) {
    constexpr float kLinearFrom = 20;
    return x > kLinearFrom ? x : std::log1p(std::exp(x));
}

}  // namespace fitserve
