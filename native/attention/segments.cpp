#include "attention/segments.h"

#include <algorithm>
#include <bit>

#include "graph/team.h"

namespace fitserve {
namespace {

constexpr uint16_t kMinusInfinity = 0xFC00;
// The next query of a sequence sees one cell more and, with a sliding window, one fewer.
constexpr int64_t kMostChangedCells = 4;
// A shorter prefix does not repay merging its results.
constexpr int64_t kLeastSharedCells = 16;

struct Sight {
    // By column: what a query sees, and what it sees with nothing added.
    Bits visible, plain;
};

void read_mask(const uint16_t* mask, int64_t columns, Sight& sight) {
    for (size_t word = 0; word < sight.visible.size(); ++word, mask += 64) {
        const auto count = static_cast<int>(std::min<int64_t>(64, columns - 64 * static_cast<int64_t>(word)));
        uint16_t any_added = 0;
        uint16_t any_visible = 0;
        for (int at = 0; at < count; ++at) {
            any_added |= mask[at];
            any_visible |= mask[at] ^ kMinusInfinity;
        }
        uint64_t visible = any_added == 0 ? ~uint64_t{0} >> (64 - count) : 0;
        uint64_t plain = visible;
        for (int at = 0; any_added != 0 && any_visible != 0 && at < count; ++at) {
            visible |= static_cast<uint64_t>(mask[at] != kMinusInfinity) << at;
            plain |= static_cast<uint64_t>(mask[at] == 0) << at;
        }
        sight.visible[word] = visible;
        sight.plain[word] = plain;
    }
}

template <class Combine>
int64_t count_combined(const Bits& a, const Bits& b, Combine combine) {
    int64_t count = 0;
    for (size_t word = 0; word < a.size(); ++word) count += std::popcount(combine(a[word], b[word]));
    return count;
}

template <class Combine>
void combine_into(Bits& a, const Bits& b, Combine combine) {
    std::ranges::transform(a, b, a.begin(), combine);
}

// `together` has the columns that any of the segment's queries sees, and those plain to all.
void fill_cells(const Operands& operands, const Sight& together, Segment& segment) {
    segment.open.resize(divide_up(operands.k.ne[1], 64));
    for (size_t word = 0; word < together.visible.size(); ++word) {
        for (uint64_t left = together.visible[word]; left != 0; left &= left - 1) {
            const int bit = std::countr_zero(left);
            const auto column = static_cast<int32_t>(64 * word + bit);
            const int32_t cell = operands.cell(segment.slice, column);
            if (cell < 0) continue;
            uint64_t& open = segment.open[cell / 64];
            const uint64_t cell_bit = uint64_t{1} << cell % 64;
            // A cell that is listed twice counts twice.
            if ((together.plain[word] >> bit & 1) != 0 && (open & cell_bit) == 0) {
                open |= cell_bit;
            } else {
                segment.masked.push_back(column);
            }
        }
    }
}

// Neighbouring queries that see nearly the same cells go together.
std::vector<Segment> find_runs(const Operands& operands, size_t most_queries) {
    const int64_t columns = operands.columns();
    Bits all(divide_up(columns, 64), ~uint64_t{0});
    all.back() >>= 64 * all.size() - columns;
    Sight sight{all, all};
    Sight together;
    Bits previous;
    std::vector<Segment> runs;
    for (int query = 0; query < operands.slices * operands.slice_queries; ++query) {
        if (operands.mask != nullptr) read_mask(operands.mask_row(query), columns, sight);
        if (query % operands.slice_queries != 0 && runs.back().queries.size() < most_queries &&
            count_combined(previous, sight.visible, std::bit_xor{}) <= kMostChangedCells) {
            combine_into(together.visible, sight.visible, std::bit_or{});
            combine_into(together.plain, sight.plain, std::bit_and{});
        } else {
            if (!runs.empty()) fill_cells(operands, together, runs.back());
            runs.emplace_back().slice = query / operands.slice_queries;
            together = sight;
        }
        runs.back().queries.push_back(query);
        previous = sight.visible;
    }
    fill_cells(operands, together, runs.back());
    return runs;
}

// Moves the cells that several short runs have in common into a segment of their own, to be read once.
void split_off_shared(std::vector<Segment>& segments, size_t most_queries) {
    const size_t runs = segments.size();
    std::vector<bool> is_free(runs);
    for (size_t at = 0; at < runs; ++at) is_free[at] = 2 * segments[at].queries.size() <= most_queries;
    for (size_t first = 0; first < runs; ++first) {
        if (!is_free[first] || count_bits(segments[first].open) < kLeastSharedCells) continue;
        Segment shared{segments[first].queries, segments[first].open, {}, segments[first].slice};
        std::vector<size_t> members{first};
        // Reads of a cell that sharing saves. A run that shares only a short start would lower it.
        int64_t saved = 0;
        for (size_t next = first + 1; next < runs; ++next) {
            const Segment& run = segments[next];
            if (!is_free[next] || shared.queries.size() + run.queries.size() > most_queries) continue;
            const int64_t common = count_combined(shared.open, run.open, std::bit_and{});
            const int64_t would_save = common * static_cast<int64_t>(members.size());
            if (common < kLeastSharedCells || would_save <= saved) continue;
            saved = would_save;
            members.push_back(next);
            combine_into(shared.open, run.open, std::bit_and{});
            shared.queries.insert(shared.queries.end(), run.queries.begin(), run.queries.end());
        }
        if (members.size() == 1) continue;
        for (const size_t member : members) {
            is_free[member] = false;
            combine_into(segments[member].open, shared.open, std::bit_xor{});
        }
        segments.push_back(std::move(shared));
    }
}

}  // namespace

int64_t count_bits(const Bits& bits) { return count_combined(bits, bits, std::bit_or{}); }

std::vector<Segment> find_segments(const Operands& operands) {
    const size_t most_queries = std::max(kSegmentRows / operands.group, 1);
    std::vector<Segment> segments = find_runs(operands, most_queries);
    // With a cache for each slice, equal cell numbers are different cells.
    if (operands.k.ne[3] == 1 && operands.v.ne[3] == 1) split_off_shared(segments, most_queries);
    return segments;
}

}  // namespace fitserve
