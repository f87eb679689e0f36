#include "attention/plan.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "attention/results.h"
#include "graph/team.h"

namespace fitserve {
namespace {

// Several each, so that a thread on a slow core can leave some to the others. Splitting many rows costs more.
constexpr int64_t kFewRowJobsPerThread = 4;
constexpr int64_t kManyRowJobsPerThread = 2;
// Reading a cell costs about as much as this many rows' arithmetic on it.
constexpr int64_t kReadingRows = 3;

// Slots may take 4 MiB, or a quarter of one layer's keys where that is more.
int64_t affordable_slots(const Operands& operands) {
    const size_t keys = operands.k.ne[1] * operands.k.nb[1];
    return static_cast<int64_t>(std::max(size_t{4} << 20, keys / 4) / Results::slot_bytes(operands));
}

// Long runs are cut, and each piece takes only the stretches that its queries see.
void add_segments(const Run& run, std::span<const Sight> sights, int most_queries, std::vector<Segment>& segments) {
    for (int first = 0; first < run.queries; first += most_queries) {
        std::vector<int32_t> queries(std::min(most_queries, run.queries - first));
        std::iota(queries.begin(), queries.end(), run.first_query + first);
        const Span seen = sights[queries.front()].span.joined(sights[queries.back()].span);
        int first_stretch = 0;
        while (first_stretch + 1 < run.stretches() && run.borders[first_stretch + 1] <= seen.first) ++first_stretch;
        int end_stretch = run.stretches();
        while (end_stretch - 1 > first_stretch && run.borders[end_stretch - 1] >= seen.end) --end_stretch;
        segments.push_back({std::move(queries), &run, first_stretch, end_stretch});
    }
}

// Each keeps its last stretch, which holds its queries' own cells.
int common_stretches(const Run& a, const Run& b, int most) {
    most = std::min({most, a.stretches() - 1, b.stretches() - 1});
    for (int at = 0; at < most; ++at) {
        const Span span = a.stretch(at);
        if (span.end != b.borders[at + 1] ||
            !std::equal(&a.cells[span.first], &a.cells[span.end], &b.cells[span.first])) {
            return at;
        }
    }
    return most;
}

// Moves the stretches that several short runs start with into a segment of their own, to be read once.
// Those segments come first. Returns the slots that this takes.
int64_t split_off_prefixes(std::vector<Segment>& segments, std::span<const Sight> sights, size_t most_queries,
                           int64_t most_slots) {
    std::vector<Segment*> free;
    for (Segment& each : segments) {
        if (std::ssize(each.queries) == each.run->queries && 2 * each.queries.size() <= most_queries &&
            each.run->stretches() > 1 &&
            std::ranges::all_of(each.queries, [&](int32_t query) { return sights[query].is_plain; })) {
            free.push_back(&each);
        }
    }
    std::vector<Segment> prefixes;
    int64_t slots = 0;
    for (auto first = free.begin(); first != free.end(); ++first) {
        if ((*first)->follows_prefix) continue;
        Segment prefix = **first;
        std::vector<Segment*> members{*first};
        // Reads of a stretch that sharing saves. A run that shares only a short start would lower it.
        int64_t saved = 0;
        for (Segment* next : std::span(first + 1, free.end())) {
            if (next->follows_prefix || prefix.queries.size() + next->queries.size() > most_queries) continue;
            const int common = common_stretches(*prefix.run, *next->run, prefix.end_stretch);
            if (common * std::ssize(members) <= saved) continue;
            saved = common * std::ssize(members);
            members.push_back(next);
            prefix.end_stretch = common;
            prefix.queries.insert(prefix.queries.end(), next->queries.begin(), next->queries.end());
        }
        int64_t needed = 0;
        for (const Segment* member : members) {
            needed += std::ssize(member->queries) * (1 + member->end_stretch - prefix.end_stretch);
        }
        if (members.size() == 1 || slots + needed > most_slots) continue;
        slots += needed;
        for (Segment* member : members) {
            member->first_stretch = prefix.end_stretch;
            member->follows_prefix = true;
        }
        prefix.is_prefix = true;
        prefixes.push_back(std::move(prefix));
    }
    segments.insert(segments.begin(), prefixes.begin(), prefixes.end());
    return slots;
}

// Into how many jobs a segment is cut, along each of its three sides.
struct Shares {
    int heads = 1, rows = 1, stretches = 1;
};

// Few rows split their stretches first, to read whole cells. Many split their heads first, to merge less.
Shares shares_of(const Operands& operands, const Segment& segment, int wanted, int64_t& spare_slots) {
    const int rows = static_cast<int>(segment.queries.size()) * operands.group;
    const int stretches = segment.end_stretch - segment.first_stretch;
    Shares shares;
    // A job of few rows waits for memory, so it takes several KV heads, which lie side by side in a cell.
    shares.heads = rows <= kFewRows ? divide_up(operands.kv_heads, kSegmentRows / rows) : operands.kv_heads;
    const int64_t slots = segment.follows_prefix ? 0 : std::ssize(segment.queries) * stretches;
    if (wanted > shares.heads && stretches > 1 && slots <= spare_slots) {
        shares.stretches = std::min(divide_up(wanted, shares.heads), stretches);
        spare_slots -= slots;
    }
    shares.heads = std::clamp(wanted / shares.stretches, shares.heads, operands.kv_heads);
    shares.rows = std::clamp(wanted / (shares.stretches * shares.heads), 1, divide_up(rows, kLanes));
    return shares;
}

// Adds `job` for each share of the heads and rows.
void add_jobs(const Operands& operands, AttentionJob job, Shares shares, std::vector<AttentionJob>& jobs) {
    const int rows = static_cast<int>(job.segment->queries.size()) * operands.group;
    const int vectors = divide_up(rows, kLanes);
    for (int heads = 0; heads < shares.heads; ++heads) {
        job.first_head = operands.kv_heads * heads / shares.heads;
        job.heads = operands.kv_heads * (heads + 1) / shares.heads - job.first_head;
        for (int part = 0; part < shares.rows; ++part) {
            job.first_row = vectors * part / shares.rows * kLanes;
            job.rows = std::min(rows, vectors * (part + 1) / shares.rows * kLanes) - job.first_row;
            jobs.push_back(job);
        }
    }
}

}  // namespace

bool AttentionPlan::serves_both(const Operands& a, const Operands& b) {
    return a.mask == b.mask && a.kv_rows == b.kv_rows && a.positions.positions == b.positions.positions &&
           a.heads == b.heads && a.kv_heads == b.kv_heads && a.slices == b.slices &&
           a.slice_queries == b.slice_queries && a.k.ne[1] == b.k.ne[1] && a.k.ne[3] == b.k.ne[3] &&
           a.v.ne[3] == b.v.ne[3];
}

void AttentionPlan::make(const Operands& operands, int threads) {
    found.read(operands);
    segments.clear();
    jobs.clear();
    merges.clear();
    slots = 0;

    const int most_queries = std::max(kSegmentRows / operands.group, 1);
    for (const Run& run : found.runs) add_segments(run, found.sights, most_queries, segments);
    int64_t spare_slots = affordable_slots(operands);
    // With a cache for each slice, equal cell numbers are different cells.
    if (operands.k.ne[3] == 1 && operands.v.ne[3] == 1) {
        spare_slots -= split_off_prefixes(segments, found.sights, most_queries, spare_slots);
    }

    const auto rows_of = [&](const Segment& segment) { return std::ssize(segment.queries) * operands.group; };
    const auto cost_of = [&](const Segment& segment) {
        const std::vector<int32_t>& borders = segment.run->borders;
        return (rows_of(segment) + kReadingRows) * (borders[segment.end_stretch] - borders[segment.first_stretch]);
    };
    int64_t total = 1;
    for (const Segment& segment : segments) total += cost_of(segment);

    std::vector<std::vector<int32_t>> slots_of(found.sights.size());
    for (const Segment& segment : segments) {
        const int64_t each = rows_of(segment) <= kFewRows ? kFewRowJobsPerThread : kManyRowJobsPerThread;
        const auto wanted = static_cast<int>(threads == 1 ? 1 : 1 + cost_of(segment) * each * threads / total);
        const Shares shares = shares_of(operands, segment, wanted, spare_slots);
        const bool is_final = shares.stretches == 1 && !segment.follows_prefix && !segment.is_prefix;
        const int stretches = segment.end_stretch - segment.first_stretch;
        for (int share = 0; share < shares.stretches; ++share) {
            AttentionJob job{};
            job.segment = &segment;
            job.first_stretch = segment.first_stretch + stretches * share / shares.stretches;
            job.end_stretch = segment.first_stretch + stretches * (share + 1) / shares.stretches;
            job.merges = share == 0 && !segment.follows_prefix;
            job.first_slot = is_final ? AttentionJob::kFinal : slots;
            for (int left = job.merges ? 1 : job.end_stretch - job.first_stretch; left > 0 && !is_final; --left) {
                for (const int32_t query : segment.queries) slots_of[query].push_back(slots++);
            }
            add_jobs(operands, job, shares, jobs);
        }
    }
    for (size_t query = 0; query < slots_of.size(); ++query) {
        if (!slots_of[query].empty()) merges.push_back({static_cast<int32_t>(query), std::move(slots_of[query])});
    }
}

}  // namespace fitserve
