#include "attention/cells.h"
#include "attention/kernels.h"
#include "simd/tiles.h"

namespace fitserve {
namespace {

constexpr int kRowTile = 4;

// A tile's scores, and then its weights.
using RowScores = float[kTileCells];

// Each key is loaded once for all rows, and each vector of a query once for several keys.
template <class Cache, int Rows>
void score_keys(const CacheHead& keys, const CellTile& tile, const CellTile& next, const float* queries,
                RowScores* scores) {
    constexpr int kKeys = Rows * 4 + Rows < kRegisters ? 4 : 2;
    for (int first = 0; first < tile.count; first += kLanes) {
        Floats unsummed[Rows][kLanes];
        for (int key = 0; key < kLanes; key += kKeys) {
            const uint8_t* cells[kKeys];
            FITSERVE_UNROLL
            for (int at = 0; at < kKeys; ++at) {
                cells[at] = keys[tile.cells[first + key + at]];
                prefetch_cell<Cache>(keys, next.cells[first + key + at]);
            }
            Floats dots[Rows][kKeys] = {};
            for (int dimension = 0; dimension < keys.size; dimension += kLanes) {
                FITSERVE_UNROLL
                for (int at = 0; at < kKeys; ++at) {
                    const Floats part = Cache::read(cells[at], dimension);
                    FITSERVE_UNROLL
                    for (int row = 0; row < Rows; ++row) {
                        dots[row][at] += part * load<Floats>(queries + row * keys.size + dimension);
                    }
                }
            }
            FITSERVE_UNROLL
            for (int row = 0; row < Rows; ++row) {
                FITSERVE_UNROLL
                for (int at = 0; at < kKeys; ++at) unsummed[row][key + at] = dots[row][at];
            }
        }
        for (int row = 0; row < Rows; ++row) store(scores[row] + first, sums_across(unsummed[row]));
    }
}

// `Vectors` vectors of each row's values, from `dimension`.
template <class Cache, int Rows, int Vectors>
FITSERVE_INLINE void add_value_span(const CacheHead& values, const CellTile& tile, const CellTile& next, int dimension,
                                    const RowScores* weights, const float* fadings, float* sums) {
    Floats held[Rows][Vectors];
    FITSERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
        FITSERVE_UNROLL
        for (int at = 0; at < Vectors; ++at) {
            held[row][at] = load<Floats>(sums + row * values.size + dimension + at * kLanes) * fadings[row];
        }
    }
    for (int key = 0; key < tile.count; ++key) {
        const uint8_t* cell = values[tile.cells[key]];
        FITSERVE_UNROLL
        for (size_t line = 0; line < size_t{2} * Vectors * kLanes; line += kCacheLine) {
            prefetch(values[next.cells[key]] + Cache::bytes(dimension) + line);
        }
        FITSERVE_UNROLL
        for (int at = 0; at < Vectors; ++at) {
            const Floats part = Cache::read(cell, dimension + at * kLanes);
            FITSERVE_UNROLL
            for (int row = 0; row < Rows; ++row) held[row][at] += part * weights[row][key];
        }
    }
    FITSERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
        FITSERVE_UNROLL
        for (int at = 0; at < Vectors; ++at) store(sums + row * values.size + dimension + at * kLanes, held[row][at]);
    }
}

template <class Cache, int Rows>
void add_values(const CacheHead& values, const CellTile& tile, const CellTile& next, const RowScores* weights,
                const float* fadings, float* sums) {
    constexpr int kSpan = Rows * 4 + Rows < kRegisters ? 4 : 2;
    int dimension = 0;
    for (; dimension + kSpan * kLanes <= values.size; dimension += kSpan * kLanes) {
        add_value_span<Cache, Rows, kSpan>(values, tile, next, dimension, weights, fadings, sums);
    }
    for (; dimension < values.size; dimension += kLanes) {
        add_value_span<Cache, Rows, 1>(values, tile, next, dimension, weights, fadings, sums);
    }
}

// Turns scores into weights. Returns the factor by which all earlier weights fade.
float weigh(const Operands& operands, const CellTile& tile, int query, int head, RowScores& scores, Softmax& softmax) {
    const int padded = round_up(tile.count, kLanes);
    if (operands.soft_cap != 0) {
        for (int at = 0; at < padded; at += kLanes) store(scores + at, capped(load<Floats>(scores + at), operands.soft_cap));
    }
    if (tile.columns != nullptr) {
        const uint16_t* mask = operands.mask != nullptr ? operands.mask_row(query) : nullptr;
        const float slope = operands.slope(head);
        for (int at = 0; mask != nullptr && at < tile.count; ++at) scores[at] += slope * from_f16(mask[tile.columns[at]]);
    }
    std::fill(scores + tile.count, scores + padded, -kInfinity);
    Floats top = splat(softmax.highest);
    for (int at = 0; at < padded; at += kLanes) top = larger(top, load<Floats>(scores + at));
    const float highest = max_across(top);
    Floats total{};
    for (int at = 0; at < padded; at += kLanes) {
        const Floats weights = exponential(load<Floats>(scores + at) - highest);
        store(scores + at, weights);
        total += weights;
    }
    const float fading = highest > softmax.highest ? exponential(splat(softmax.highest - highest))[0] : 1;
    softmax = {highest, softmax.total * fading + sum_across(total)};
    return fading;
}

// By KV head, then query, then head of the group.
struct FewRows {
    FewRows(const Operands& operands, Carver& carver)
        : queries(carver.take<float>(size_t{kSegmentRows} * operands.key_size)),
          sums(carver.take<float>(size_t{kSegmentRows} * operands.value_size)) {}

    float* queries;
    float* sums;
    Softmax softmaxes[kSegmentRows];
};

}  // namespace

size_t few_rows_scratch(const Operands& operands) {
    Carver carver;
    const FewRows sized(operands, carver);
    return carver.used();
}

void attend_few_rows(const Operands& operands, const AttentionJob& job, uint8_t* scratch, const Results& results) {
    Carver carver(scratch);
    FewRows state(operands, carver);
    const Segment& segment = *job.segment;
    const int rows = static_cast<int>(segment.queries.size()) * operands.group;
    const size_t key_size = operands.key_size;
    const size_t value_size = operands.value_size;
    // Calls `visit(row, query's place, head)` for one KV head.
    const auto for_each_row = [&](int kv_head, auto visit) {
        int row = kv_head * rows;
        for (int at = 0; at < std::ssize(segment.queries); ++at) {
            for (int member = 0; member < operands.group; ++member) {
                visit(row++, at, (job.first_head + kv_head) * operands.group + member);
            }
        }
    };

    std::fill_n(state.sums, job.heads * value_size * rows, 0.0F);
    for (int kv_head = 0; kv_head < job.heads; ++kv_head) {
        for_each_row(kv_head, [&](int row, int at, int head) {
            const float* query = operands.query_row(segment.queries[at], head);
            for (size_t each = 0; each < key_size; ++each) state.queries[row * key_size + each] = query[each] * operands.scale;
        });
    }
    const CacheHead first_keys(operands, operands.k, segment.slice, job.first_head);
    const CacheHead first_values(operands, operands.v, segment.slice, job.first_head);
    for_each_cell_tile(operands, job, [&](const CellTile& tile, const CellTile& next) {
        CacheHead keys = first_keys;
        CacheHead values = first_values;
        for (int kv_head = 0; kv_head < job.heads; ++kv_head) {
            const int base = kv_head * rows;
            RowScores scores[kFewRows];
            float fadings[kFewRows];
            with_cache_type(operands.k.type, [&]<class Cache>(Cache) {
                for_each_tile<kRowTile>(rows, [&](auto size, int row) {
                    score_keys<Cache, size>(keys, tile, next, state.queries + (base + row) * key_size, scores + row);
                });
            });
            for_each_row(kv_head, [&](int row, int at, int head) {
                fadings[row - base] = weigh(operands, tile, segment.queries[at], head, scores[row - base], state.softmaxes[row]);
            });
            with_cache_type(operands.v.type, [&]<class Cache>(Cache) {
                for_each_tile<kRowTile>(rows, [&](auto size, int row) {
                    add_values<Cache, size>(values, tile, next, scores + row, fadings + row, state.sums + (base + row) * value_size);
                });
            });
            keys.start += operands.k.nb[2];
            values.start += operands.v.nb[2];
        }
    });
    for (int kv_head = 0; kv_head < job.heads; ++kv_head) {
        for_each_row(kv_head, [&](int row, int at, int head) {
            results.put(job, at, head, state.softmaxes[row], state.sums + row * value_size, 1);
        });
    }
}

}  // namespace fitserve
