#include "attention/cells.h"
#include "attention/kernels.h"
#include "simd/tiles.h"

namespace fitserve {
namespace {

constexpr int kRowTile = 4;
// A *strip* is one KV head of this many cells. A tile is read strip by strip, all heads of some cells
// before the next cells, so that memory sees a few streams that each run forward.
constexpr int kStripCells = std::max(kLanes, 8);
// Far enough to cover the memory's latency, and near enough that the lines are still in the first-level cache.
constexpr int kStripsAhead = 2;

// A tile's scores, and then its weights.
using RowScores = float[kTileCells];

struct Strip {
    const uint8_t* operator[](int at) const { return head + cells[at] * stride; }

    const uint8_t* head;
    size_t stride;
    const int32_t* cells;
};

// With `Rows` rows, how many keys or vectors of values have their sums in registers at once.
template <int Rows>
constexpr int kSpan = Rows * 5 < kRegisters ? 4 : 2;

template <class Cache>
FITSERVE_INLINE void prefetch_cells(const Strip& ahead, int first, int count, size_t size) {
    for (size_t line = 0; line < Cache::bytes(size); line += kCacheLine) {
        FITSERVE_UNROLL
        for (int at = first; at < first + count; ++at) prefetch(ahead[at] + line);
    }
}

// Each key is loaded once for all rows, and each vector of a query once for several keys.
template <class Cache, int Rows>
FITSERVE_INLINE void score_keys(const Strip& keys, const Strip& ahead, size_t size, const float* queries,
                                float* scores) {
    constexpr int kKeys = kSpan<Rows>;
    Floats unsummed[Rows][kStripCells];
    for (int key = 0; key < kStripCells; key += kKeys) {
        prefetch_cells<Cache>(ahead, key, kKeys, size);
        const uint8_t* cells[kKeys];
        FITSERVE_UNROLL
        for (int at = 0; at < kKeys; ++at) cells[at] = keys[key + at];
        Floats dots[Rows][kKeys] = {};
#pragma GCC unroll 2
        for (size_t dimension = 0; dimension < size; dimension += kLanes) {
            FITSERVE_UNROLL
            for (int at = 0; at < kKeys; ++at) {
                const Floats part = Cache::read(cells[at], dimension);
                FITSERVE_UNROLL
                for (int row = 0; row < Rows; ++row)
                    dots[row][at] += part * load<Floats>(queries + row * size + dimension);
            }
        }
        FITSERVE_UNROLL
        for (int row = 0; row < Rows; ++row) {
            FITSERVE_UNROLL
            for (int at = 0; at < kKeys; ++at) unsummed[row][key + at] = dots[row][at];
        }
    }
    for (size_t row = 0; row < Rows; ++row) {
        for (int key = 0; key < kStripCells; key += kLanes)
            store(scores + row * kTileCells + key, sums_across(unsummed[row] + key));
    }
}

// `Vectors` vectors of each row's sums, from `dimension`.
template <class Cache, int Rows, int Vectors>
FITSERVE_INLINE void add_value_span(const Strip& values, const Strip& ahead, size_t size, size_t dimension,
                                    const float* weights, float* sums) {
    Floats held[Rows][Vectors];
    FITSERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
        FITSERVE_UNROLL
        for (size_t at = 0; at < Vectors; ++at)
            held[row][at] = load<Floats>(sums + row * size + dimension + at * kLanes);
    }
#pragma GCC unroll 2
    for (int key = 0; key < kStripCells; ++key) {
        const uint8_t* cell = values[key];
        FITSERVE_UNROLL
        for (size_t line = 0; line < size_t{2} * Vectors * kLanes; line += kCacheLine) {
            prefetch(ahead[key] + Cache::bytes(dimension) + line);
        }
        FITSERVE_UNROLL
        for (size_t at = 0; at < Vectors; ++at) {
            const Floats part = Cache::read(cell, dimension + at * kLanes);
            FITSERVE_UNROLL
            for (int row = 0; row < Rows; ++row) held[row][at] += part * weights[row * kTileCells + key];
        }
    }
    FITSERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
        FITSERVE_UNROLL
        for (size_t at = 0; at < Vectors; ++at) store(sums + row * size + dimension + at * kLanes, held[row][at]);
    }
}

template <class Cache, int Rows>
FITSERVE_INLINE void add_values(const Strip& values, const Strip& ahead, size_t size, const float* weights,
                                float* sums) {
    constexpr size_t kDimensions = size_t{kSpan<Rows>} * kLanes;
    size_t dimension = 0;
    for (; dimension + kDimensions <= size; dimension += kDimensions) {
        add_value_span<Cache, Rows, kSpan<Rows>>(values, ahead, size, dimension, weights, sums);
    }
    for (; dimension < size; dimension += kLanes)
        add_value_span<Cache, Rows, 1>(values, ahead, size, dimension, weights, sums);
}

// Turns scores into weights. Returns the factor by which all earlier weights fade.
float weigh(const Operands& operands, const CellTile& tile, int query, int head, RowScores& scores, Softmax& softmax) {
    const int padded = round_up(tile.count, kStripCells);
    if (operands.soft_cap != 0) {
        for (int at = 0; at < padded; at += kLanes)
            store(scores + at, capped(load<Floats>(scores + at), operands.soft_cap));
    }
    if (tile.columns != nullptr) {
        const uint16_t* mask = operands.mask != nullptr ? operands.mask_row(query) : nullptr;
        const float slope = operands.slope(head);
        for (int at = 0; mask != nullptr && at < tile.count; ++at)
            scores[at] += slope * from_f16(mask[tile.columns[at]]);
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

// One job. Its rows go by KV head, then query, then head of the group.
class FewRows {
  public:
    FewRows(const Operands& operands, Carver& carver)
        : operands_(operands),
          queries_(carver.take<float>(size_t{kSegmentRows} * operands.key_size)),
          sums_(carver.take<float>(size_t{kSegmentRows} * operands.value_size)),
          scores_(carver.take<RowScores>(kSegmentRows)),
          softmaxes_(carver.take<Softmax>(kSegmentRows)),
          strips_(carver.take<Strip>(size_t{3} * kMostJobHeads * kTileCells / kStripCells)) {}

    void attend(const AttentionJob& job, const Results& results) {
        const Segment& segment = *job.segment;
        const size_t key_size = operands_.key_size;
        const size_t value_size = operands_.value_size;
        heads_ = job.heads;
        rows_ = static_cast<int>(segment.queries.size()) * operands_.group;
        std::fill_n(sums_, value_size * heads_ * rows_, 0.0F);
        for_each_row(job, [&](size_t row, int at, int head) {
            const float* query = operands_.query_row(segment.queries[at], head);
            for (size_t each = 0; each < key_size; each += kLanes) {
                store(queries_ + row * key_size + each, load<Floats>(query + each) * operands_.scale);
            }
            softmaxes_[row] = {};
        });
        const CacheHead keys(operands_, operands_.k, segment.slice, job.first_head);
        const CacheHead values(operands_, operands_.v, segment.slice, job.first_head);
        for_each_cell_tile(operands_, job, [&](const CellTile& tile, const CellTile& next) {
            // In the order of their use: this tile's keys, its values, and the next one's keys.
            Strip* value_strips = list_strips(keys, operands_.k.nb[2], tile.cells, tile.count, strips_);
            Strip* next_strips = list_strips(values, operands_.v.nb[2], tile.cells, tile.count, value_strips);
            list_strips(keys, operands_.k.nb[2], next.cells, kStripsAhead * kStripCells, next_strips);

            for_each_strip(operands_.k.type, strips_, tile.count,
                           [&]<class Cache>(Cache, auto rows, const Strip* strip, size_t row, int key) {
                               score_keys<Cache, rows>(strip[0], strip[kStripsAhead], key_size,
                                                       queries_ + row * key_size, scores_[row] + key);
                           });
            for_each_row(job, [&](size_t row, int at, int head) {
                const float fading = weigh(operands_, tile, segment.queries[at], head, scores_[row], softmaxes_[row]);
                float* sums = sums_ + row * value_size;
                for (size_t each = 0; fading != 1 && each < value_size; each += kLanes) {
                    store(sums + each, load<Floats>(sums + each) * fading);
                }
            });
            for_each_strip(operands_.v.type, value_strips, tile.count,
                           [&]<class Cache>(Cache, auto rows, const Strip* strip, size_t row, int key) {
                               add_values<Cache, rows>(strip[0], strip[kStripsAhead], value_size, scores_[row] + key,
                                                       sums_ + row * value_size);
                           });
        });
        for_each_row(job, [&](size_t row, int at, int head) {
            results.put(job, at, head, softmaxes_[row], sums_ + row * value_size, 1);
        });
    }

  private:
    // Calls `visit(row, its query's place, its head)`.
    template <class Visit>
    FITSERVE_INLINE void for_each_row(const AttentionJob& job, Visit visit) const {
        size_t row = 0;
        for (int kv_head = job.first_head; kv_head < job.first_head + heads_; ++kv_head) {
            for (int at = 0; at < std::ssize(job.segment->queries); ++at) {
                for (int member = 0; member < operands_.group; ++member)
                    visit(row++, at, kv_head * operands_.group + member);
            }
        }
    }

    // Returns the list's end.
    Strip* list_strips(const CacheHead& first, size_t head_bytes, const int32_t* cells, int count, Strip* to) const {
        for (int key = 0; key < count; key += kStripCells) {
            for (int head = 0; head < heads_; ++head)
                *to++ = {first.start + head * head_bytes, first.stride, cells + key};
        }
        return to;
    }

    // Calls `work(the cache's format, a number of rows, strip, the first row, the strip's place in the tile)`.
    template <class Work>
    void for_each_strip(ggml::Type type, const Strip* strips, int count, Work work) const {
        with_cache_type(type, [&](auto format) {
            for_each_tile<kRowTile>(rows_, [&](auto rows, int first_row) __attribute__((noinline)) {
                const Strip* strip = strips;
                for (int key = 0; key < count; key += kStripCells) {
                    for (int head = 0; head < heads_; ++head)
                        work(format, rows, strip++, head * rows_ + first_row, key);
                }
            });
        });
    }

    const Operands& operands_;
    float *queries_, *sums_;
    RowScores* scores_;
    Softmax* softmaxes_;
    Strip* strips_;
    int heads_ = 0;
    // For each KV head.
    int rows_ = 0;
};

}  // namespace

size_t few_rows_scratch(const Operands& operands) {
    Carver carver;
    const FewRows sized(operands, carver);
    return carver.used();
}

void attend_few_rows(const Operands& operands, const AttentionJob& job, uint8_t* scratch, const Results& results) {
    Carver carver(scratch);
    FewRows(operands, carver).attend(job, results);
}

}  // namespace fitserve
