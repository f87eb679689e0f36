// Reading weights from memory before a kernel needs them.
#pragma once

#include <algorithm>

#include "graph/team.h"
#include "simd/isa.h"

namespace fitserve {

// Far enough to cover the memory's latency. The hardware's own prefetcher stops at each page's end.
constexpr size_t kReadAheadBytes = 2048;

// Fetches a stretch of weights in even portions, so that memory is read while the arithmetic goes on.
class ReadAhead {
  public:
    ReadAhead(const uint8_t* start, size_t bytes, size_t portions)
        : next_(start), end_(start + bytes), portion_(round_up(divide_up(bytes, portions), kCacheLine)) {}

    FITSERVE_INLINE void fetch_portion() {
        for (const uint8_t* stop = std::min(next_ + portion_, end_); next_ < stop; next_ += kCacheLine) prefetch(next_);
    }

  private:
    const uint8_t* next_;
    const uint8_t* end_;
    size_t portion_;
};

}  // namespace fitserve
