// Cuts attention into jobs of similar cost, enough for every thread even when there is one query.
#pragma once

#include <vector>

#include "attention/runs.h"
#include "simd/isa.h"

namespace fitserve {

// A *row* is one head of one query. A segment has at most this many for a KV head, or else one query.
constexpr int kSegmentRows = 96;
// Up to this many rows, a head's dimensions lie in the lanes. With more, the rows do.
constexpr int kFewRows = std::min(kLanes * 3 / 2, 12);

// Some queries, times some stretches of a run. For a shared prefix, the queries are of several runs that start alike.
struct Segment {
    std::vector<int32_t> queries;
    const Run* run;
    int first_stretch, end_stretch;
    // Whether its queries have seen earlier stretches, or will see later ones, in another segment.
    bool follows_prefix = false;
    bool is_prefix = false;
};

// Some KV heads of some of a segment's rows, times a share of its stretches. Rows go by query, then head of the group.
struct AttentionJob {
    static constexpr int32_t kFinal = -1;

    const Segment* segment;
    int first_head, heads;
    int first_row, rows;
    int first_stretch, end_stretch;
    // A job with its queries' first stretch merges as it goes, and leaves one result. Others leave one for each
    // stretch.
    bool merges;
    // Results go to the *slots* from this one on, by stretch and then query. `kFinal` if no other job adds to them.
    int32_t first_slot;
};

struct AttentionPlan {
    // Whether the layers of these two nodes can use one plan.
    static bool serves_both(const Operands& a, const Operands& b);

    void make(const Operands& operands, int threads);

    struct Merge {
        int32_t query;
        // In the order of their stretches.
        std::vector<int32_t> slots;
    };

    Runs found;
    std::vector<Segment> segments;
    std::vector<AttentionJob> jobs;
    std::vector<Merge> merges;
    int32_t slots = 0;
};

}  // namespace fitserve
