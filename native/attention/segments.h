// Which queries attend to which cells, read from the mask once for all layers and heads.
//
// The order of keys does not matter to attention, and its results over disjoint sets of keys can be merged.
// So the work falls into *segments*, each some queries times some cells, that hold next to nothing masked.
// Other sequences' cells, holes in the cache and what a sliding window has left behind are in none.
#pragma once

#include <cstdint>
#include <vector>

#include "attention/operands.h"

namespace fitserve {

// A *row* is one head of one query. A segment has at most this many for a KV head, or else one query.
constexpr int kSegmentRows = 96;

using Bits = std::vector<uint64_t>;

int64_t count_bits(const Bits& bits);

struct Segment {
    std::vector<int32_t> queries;
    // By cell: those that all the queries see, with nothing added by the mask.
    Bits open;
    // The columns, in `slice`, for which the mask must be read. Usually just the causal diagonal.
    std::vector<int32_t> masked;
    int slice = 0;
};

// Each pair of a query and a cell that it sees is in exactly one segment, and each query is in one or two:
// its sequence's, and one for a prefix that it shares with others.
std::vector<Segment> find_segments(const Operands& operands);

}  // namespace fitserve
