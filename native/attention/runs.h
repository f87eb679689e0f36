// Which cells each query attends to, in the order of their positions. Read from the mask once for all layers.
//
// A query's result must not depend on its batch, on the threads or on where its cells lie. So its cells are cut into
// *stretches* at fixed positions, each stretch is summed in order, and the stretches are merged in order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "attention/operands.h"

namespace fitserve {

// Changing this changes the results' last bits. Threads and shared prefixes take whole stretches.
constexpr int kStretchCells = 128;
// Kernels read whole vectors' worth of a run's list, and prefetch up to a stretch ahead.
constexpr int kPaddingCells = kStretchCells + 32;

// Part of a run's list of cells.
struct Span {
    int32_t first = 0, end = 0;

    int32_t size() const { return end - first; }
    bool holds(Span other) const { return first <= other.first && other.end <= end; }
    Span within(Span other) const {
        const int32_t start = std::clamp(first, other.first, other.end);
        return {start, std::clamp(end, start, other.end)};
    }
    Span joined(Span other) const { return {std::min(first, other.first), std::max(end, other.end)}; }
};

struct Sight {
    // The query sees no cell outside it.
    Span span;
    // Whether it sees all within, with nothing added. If not, the mask must be read.
    bool is_plain = true;
};

// Neighbouring queries of one sequence, and the cells that any of them sees.
struct Run {
    int stretches() const { return static_cast<int>(borders.size()) - 1; }
    Span stretch(int at) const { return {borders[at], borders[at + 1]}; }

    int slice = 0;
    int first_query = 0;
    int queries = 0;
    // By position, and then the padding.
    std::vector<int32_t> cells;
    // Each cell's column in the mask.
    std::vector<int32_t> columns;
    // Where each stretch starts in the list, and where the last one ends.
    std::vector<int32_t> borders;
};

struct Runs {
    void read(const Operands& operands);

    std::vector<Run> runs;
    // By query.
    std::vector<Sight> sights;
};

}  // namespace fitserve
