// Cuts segments into jobs of similar cost, enough for every thread even when there is one query.
#pragma once

#include <vector>

#include "attention/segments.h"
#include "simd/isa.h"

namespace fitserve {

// Up to this many rows, a head's dimensions lie in the lanes. With more, the rows do.
constexpr int kFewRows = kLanes * 3 / 4;
// A job of few rows waits for memory, so it takes several KV heads, which lie side by side in a cell.
constexpr int kMostJobHeads = kSegmentRows / kFewRows;

// Some KV heads of a segment's queries, times a share of its cells.
struct AttentionJob {
    static constexpr int32_t kFinal = -1;

    const Segment* segment;
    int first_head, heads;
    // Of `segment->open` and `segment->masked`.
    size_t first_word, end_word, first_masked, end_masked;
    // The queries' partial results go to the *slots* from this one on. `kFinal` if no other job adds to them.
    int32_t first_slot;
};

struct AttentionPlan {
    // Whether the layers of these two nodes can use one plan.
    static bool serves_both(const Operands& a, const Operands& b);

    void make(const Operands& operands, int threads);

    struct Merge {
        int32_t query;
        std::vector<int32_t> slots;
    };

    std::vector<Segment> segments;
    std::vector<AttentionJob> jobs;
    std::vector<Merge> merges;
    int32_t slots = 0;
};

}  // namespace fitserve
