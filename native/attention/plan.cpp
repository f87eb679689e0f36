#include "attention/plan.h"

#include <algorithm>
#include <bit>

#include "graph/team.h"

namespace fitserve {
namespace {

// Several each, so that a thread on a slow core can leave some to the others.
constexpr int64_t kJobsPerThread = 4;
// A smaller share does not repay merging its results.
constexpr int64_t kLeastJobCells = 128;
// Reading a cell costs about as much as this many rows' arithmetic on it.
constexpr int64_t kReadingRows = 3;

}  // namespace

bool AttentionPlan::serves_both(const Operands& a, const Operands& b) {
    return a.mask == b.mask && a.kv_rows == b.kv_rows && a.heads == b.heads && a.kv_heads == b.kv_heads &&
           a.slices == b.slices && a.slice_queries == b.slice_queries && a.k.ne[1] == b.k.ne[1] &&
           a.k.ne[3] == b.k.ne[3] && a.v.ne[3] == b.v.ne[3];
}

void AttentionPlan::make(const Operands& operands, int threads) {
    segments = find_segments(operands);
    jobs.clear();
    merges.clear();
    slots = 0;

    const auto rows_of = [&](const Segment& segment) { return std::ssize(segment.queries) * operands.group; };
    const auto cells_of = [](const Segment& segment) { return count_bits(segment.open) + std::ssize(segment.masked); };
    const auto cost_of = [&](const Segment& segment) { return (rows_of(segment) + kReadingRows) * cells_of(segment); };
    std::vector<int> segments_of(static_cast<size_t>(operands.slices) * operands.slice_queries);
    int64_t total = 1;
    for (const Segment& segment : segments) {
        total += cost_of(segment);
        for (const int32_t query : segment.queries) ++segments_of[query];
    }

    std::vector<std::vector<int32_t>> slots_of(segments_of.size());
    for (const Segment& segment : segments) {
        const int64_t wanted = threads == 1 ? 1 : 1 + cost_of(segment) * kJobsPerThread * threads / total;
        // Few rows split their cells first, to read whole cells. Many split their heads first, to merge less.
        int64_t head_shares = operands.kv_heads;
        if (rows_of(segment) <= kFewRows) head_shares = divide_up(head_shares, kMostJobHeads);
        const int64_t cell_shares =
            std::max<int64_t>(std::min(divide_up(wanted, head_shares), cells_of(segment) / kLeastJobCells), 1);
        head_shares = std::clamp<int64_t>(wanted / cell_shares, head_shares, operands.kv_heads);

        const bool is_final = cell_shares == 1 && segments_of[segment.queries[0]] == 1;
        const int64_t open = count_bits(segment.open);
        size_t word = 0;
        int64_t dealt = 0;
        for (int64_t share = 0; share < cell_shares; ++share) {
            AttentionJob job{};
            job.segment = &segment;
            job.first_word = word;
            while (dealt < open * (share + 1) / cell_shares) dealt += std::popcount(segment.open[word++]);
            job.end_word = word;
            job.first_masked = segment.masked.size() * share / cell_shares;
            job.end_masked = segment.masked.size() * (share + 1) / cell_shares;
            job.first_slot = is_final ? AttentionJob::kFinal : slots;
            if (!is_final) {
                for (const int32_t query : segment.queries) slots_of[query].push_back(slots++);
            }
            for (int64_t part = 0; part < head_shares; ++part) {
                job.first_head = static_cast<int>(operands.kv_heads * part / head_shares);
                job.heads = static_cast<int>(operands.kv_heads * (part + 1) / head_shares) - job.first_head;
                jobs.push_back(job);
            }
        }
    }
    for (size_t query = 0; query < slots_of.size(); ++query) {
        if (!slots_of[query].empty()) merges.push_back({static_cast<int32_t>(query), std::move(slots_of[query])});
    }
}

}  // namespace fitserve
