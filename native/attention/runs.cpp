#include "attention/runs.h"

#include <bit>

#include "graph/team.h"

namespace fitserve {
namespace {

constexpr uint16_t kMinusInfinity = 0xFC00;
// With a sliding window, a sequence's next query loses sight of a cell. One that loses many starts a run of its own.
constexpr int64_t kMostLostCells = 4;

using Bits = std::vector<uint64_t>;

// One query's row of the mask, as a bit for each column.
struct MaskRow {
    explicit MaskRow(int64_t columns) : columns(columns), visible(divide_up(columns, 64)), plain(visible.size()) {}

    // `previous` is the row that was read last, or null. Most of it usually stays the same.
    void read(const uint16_t* mask, const uint16_t* previous) {
        static constexpr uint16_t kOpen[64] = {};
        for (size_t word = 0; word < visible.size(); ++word) {
            const auto count = static_cast<int>(std::min<int64_t>(64, columns - 64 * static_cast<int64_t>(word)));
            const auto equals = [&](const uint16_t* other) {
                return count == 64 && std::memcmp(mask + 64 * word, other, sizeof kOpen) == 0;
            };
            if (mask == nullptr || equals(kOpen)) {
                visible[word] = plain[word] = ~uint64_t{0} >> (64 - count);
            } else if (previous == nullptr || !equals(previous + 64 * word)) {
                read_word(word, mask + 64 * word, count);
            }
        }
    }

    void read_word(size_t word, const uint16_t* mask, int count) {
        uint64_t seen = 0;
        uint64_t unchanged = 0;
        for (int at = 0; at < count; ++at) {
            seen |= static_cast<uint64_t>(mask[at] != kMinusInfinity) << at;
            unchanged |= static_cast<uint64_t>(mask[at] == 0) << at;
        }
        visible[word] = seen;
        plain[word] = unchanged;
    }

    bool sees(int32_t column) const { return (visible[column / 64] >> column % 64 & 1) != 0; }

    int64_t columns;
    // What the query sees, and what it sees with nothing added.
    Bits visible, plain;
};

class RunReader {
  public:
    RunReader(const Operands& operands, Runs& found)
        : operands_(operands), found_(found), row_(operands.columns()), before_(row_.visible.size()) {}

    void add(int query) {
        const int slice = query / operands_.slice_queries;
        const bool follows = query % operands_.slice_queries != 0;
        if (operands_.mask == nullptr) {
            row_.read(nullptr, nullptr);
        } else {
            row_.read(operands_.mask_row(query), follows ? operands_.mask_row(query - 1) : nullptr);
        }
        if (!follows || !continues_run(slice)) {
            std::ranges::fill(before_, 0);
            list_new_columns(slice);
            found_.runs.push_back({slice, query, 0, {}, {}, {}});
            first_seen_ = 0;
        }
        before_ = row_.visible;

        Run& run = found_.runs.back();
        ++run.queries;
        run.columns.insert(run.columns.end(), added_.begin(), added_.end());
        const auto end = static_cast<int32_t>(run.columns.size());
        while (first_seen_ < end && !row_.sees(run.columns[first_seen_])) ++first_seen_;
        int64_t seen = 0;
        for (const uint64_t word : row_.visible) seen += std::popcount(word);
        const bool is_plain = !sees_padding_ && row_.plain == row_.visible && seen == end - first_seen_;
        found_.sights.push_back({{first_seen_, end}, is_plain});
    }

  private:
    // The next query of a sequence sees nearly all that the last one did, and anything new comes after that.
    bool continues_run(int slice) {
        int64_t kept = 0;
        int64_t lost = 0;
        for (size_t word = 0; word < before_.size(); ++word) {
            kept += std::popcount(before_[word] & row_.visible[word]);
            lost += std::popcount(before_[word] & ~row_.visible[word]);
        }
        const std::vector<int32_t>& listed = found_.runs.back().columns;
        if (kept == 0 || lost > kMostLostCells || listed.empty()) return false;
        list_new_columns(slice);
        return added_.empty() || order(slice, listed.back()) < order(slice, added_.front());
    }

    // Those that this query sees and the last one did not, by position.
    void list_new_columns(int slice) {
        added_.clear();
        for (size_t word = 0; word < before_.size(); ++word) {
            for (uint64_t left = row_.visible[word] & ~before_[word]; left != 0; left &= left - 1) {
                const auto column = static_cast<int32_t>(64 * word + std::countr_zero(left));
                if (operands_.cell(slice, column) >= 0) {
                    added_.push_back(column);
                } else {
                    sees_padding_ = true;
                }
            }
        }
        if (added_.size() > 1 && !sort_if_consecutive(slice)) {
            std::ranges::sort(added_, {}, [&](int32_t column) { return order(slice, column); });
        }
    }

    // Text has one cell for each position, so a position says where its cell belongs.
    bool sort_if_consecutive(int slice) {
        const auto position = [&](int32_t column) { return std::get<0>(order(slice, column)); };
        int32_t lowest = position(added_[0]);
        for (const int32_t column : added_) lowest = std::min(lowest, position(column));
        sorted_.assign(added_.size(), -1);
        for (const int32_t column : added_) {
            const auto at = static_cast<size_t>(position(column) - lowest);
            if (at >= sorted_.size() || sorted_[at] >= 0) return false;
            sorted_[at] = column;
        }
        added_.swap(sorted_);
        return true;
    }

    std::tuple<int32_t, int32_t, int32_t> order(int slice, int32_t column) const {
        return operands_.positions.order(operands_.cell(slice, column));
    }

    const Operands& operands_;
    Runs& found_;
    MaskRow row_;
    // What the last query saw.
    Bits before_;
    std::vector<int32_t> added_, sorted_;
    int32_t first_seen_ = 0;
    // A column that only pads has no cell, so counting columns no longer shows that a query sees a whole span.
    bool sees_padding_ = false;
};

// A stretch also ends when it is full: an image's cells may share one position, and an encoder's have none.
void cut_into_stretches(const Operands& operands, Run& run) {
    const auto count = static_cast<int32_t>(run.columns.size());
    const int32_t* positions = operands.positions.positions;
    run.cells.resize(count + kPaddingCells);
    run.borders = {0};
    for (int32_t at = 0, last_group = 0; at < count; ++at) {
        run.cells[at] = operands.cell(run.slice, run.columns[at]);
        const int32_t group = positions != nullptr ? positions[run.cells[at]] / kStretchCells : 0;
        if (at > 0 && (group != last_group || at - run.borders.back() == kStretchCells)) run.borders.push_back(at);
        last_group = group;
    }
    run.borders.push_back(count);
    std::fill(run.cells.begin() + count, run.cells.end(), count > 0 ? run.cells[count - 1] : 0);
}

}  // namespace

void Runs::read(const Operands& operands) {
    runs.clear();
    sights.clear();
    RunReader reader(operands, *this);
    for (int query = 0; query < operands.slices * operands.slice_queries; ++query) reader.add(query);
    for (Run& run : runs) cut_into_stretches(operands, run);
}

}  // namespace fitserve
