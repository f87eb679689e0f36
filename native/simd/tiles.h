// A kernel keeps a tile of its results in registers, so it needs the tile's size at compile time.
#pragma once

#include <type_traits>

#include "graph/team.h"
#include "simd/isa.h"

namespace fitserve {

// Calls `work` with `size`, from 1 to `Most`, as a compile-time constant.
template <int Most, class Work>
FITSERVE_INLINE void with_constant(int size, Work work) {
    if constexpr (Most > 1) {
        if (size < Most) return with_constant<Most - 1>(size, work);
    }
    work(std::integral_constant<int, Most>{});
}

// Calls `tile(size, first)` for tiles of nearly equal size. A last tile of one or two would run at a
// fraction of the speed.
template <int Most, class Tile>
FITSERVE_INLINE void for_each_tile(int count, Tile tile) {
    for (int first = 0; first < count;) {
        const int left = count - first;
        const int size = left <= Most                ? left
                         : left >= Most * (Most - 1) ? Most
                                                     : divide_up(left, divide_up(left, Most));
        with_constant<Most>(size, [&](auto constant) { tile(constant, first); });
        first += size;
    }
}

}  // namespace fitserve
