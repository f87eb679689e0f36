#include "attention/cells.h"
#include "attention/kernels.h"
#include "simd/tiles.h"

namespace fitserve {
namespace {

constexpr int kRowTile = 4;
// A *strip* is one KV head of this many cells. A stretch is read strip by strip, all heads of some cells
// before the next cells, so that memory sees a few streams that each run forward.
constexpr int kStripCells = std::max(kLanes, 8);
// Far enough to cover the memory's latency, and near enough that the lines are still in the first-level cache.
constexpr int kStripsAhead = 2;

// A stretch's scores, and then its weights.
using RowScores = float[kStretchCells];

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

// With 16 lanes, a vector holds the score parts of two keys, which lie half a strip apart.
constexpr int kKeysInVector = kLanes / kScoreParts;
constexpr int kStripVectors = kStripCells / kKeysInVector;

// The lower or the upper halves of two vectors.
template <int Half>
FITSERVE_INLINE Floats halves(Floats a, Floats b) {
    return shuffle(a, b,
                   [](int lane) { return lane / kScoreParts * kLanes + Half * kScoreParts + lane % kScoreParts; });
}

// Each key is loaded once for all rows, and each vector of a query once for several keys.
template <class Cache, int Rows>
FITSERVE_INLINE void score_keys(const Strip& keys, const Strip& ahead, size_t size, const float* queries,
                                float* scores) {
    constexpr int kVectors = kSpan<Rows>;
    Floats unsummed[Rows][kStripVectors];
    for (int first = 0; first < kStripVectors; first += kVectors) {
        prefetch_cells<Cache>(ahead, first * kKeysInVector, kVectors * kKeysInVector, size);
        const uint8_t* cells[kVectors][kKeysInVector];
        FITSERVE_UNROLL
        for (int at = 0; at < kVectors; ++at) {
            FITSERVE_UNROLL
            for (int key = 0; key < kKeysInVector; ++key) cells[at][key] = keys[first + at + key * kStripVectors];
        }
        Floats dots[Rows][kVectors] = {};
#pragma GCC unroll 2
        for (size_t dimension = 0; dimension < size; dimension += kLanes) {
            FITSERVE_UNROLL
            for (int at = 0; at < kVectors; ++at) {
                Floats parts[kKeysInVector] = {Cache::read(cells[at][0], dimension)};
                if constexpr (kKeysInVector == 2) {
                    const Floats other = Cache::read(cells[at][kKeysInVector - 1], dimension);
                    parts[kKeysInVector - 1] = halves<kKeysInVector - 1>(parts[0], other);
                    parts[0] = halves<0>(parts[0], other);
                }
                FITSERVE_UNROLL
                for (int row = 0; row < Rows; ++row) {
                    const float* query = queries + (row * size + dimension) * kKeysInVector;
                    FITSERVE_UNROLL
                    for (size_t part = 0; part < kKeysInVector; ++part) {
                        dots[row][at] = fused(parts[part], load<Floats>(query + part * kLanes), dots[row][at]);
                    }
                }
            }
        }
        FITSERVE_UNROLL
        for (int row = 0; row < Rows; ++row) {
            FITSERVE_UNROLL
            for (int at = 0; at < kVectors; ++at) unsummed[row][first + at] = dots[row][at];
        }
    }
    for (size_t row = 0; row < Rows; ++row) {
        for (int key = 0; key < kStripCells; key += kLanes) {
            store(scores + row * kStretchCells + key, sums_across<kScoreParts>(unsummed[row] + key));
        }
    }
}

// `Vectors` vectors of each row's sums, from `dimension`.
template <class Cache, int Rows, int Vectors>
FITSERVE_INLINE void add_value_span(const Strip& values, const Strip& ahead, size_t size, size_t dimension, int count,
                                    const float* weights, float* sums) {
    Floats held[Rows][Vectors];
    FITSERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
        FITSERVE_UNROLL
        for (size_t at = 0; at < Vectors; ++at)
            held[row][at] = load<Floats>(sums + row * size + dimension + at * kLanes);
    }
#pragma GCC unroll 2
    for (int key = 0; key < count; ++key) {
        const uint8_t* cell = values[key];
        FITSERVE_UNROLL
        for (size_t line = 0; line < size_t{2} * Vectors * kLanes; line += kCacheLine) {
            prefetch(ahead[key] + Cache::bytes(dimension) + line);
        }
        FITSERVE_UNROLL
        for (size_t at = 0; at < Vectors; ++at) {
            const Floats part = Cache::read(cell, dimension + at * kLanes);
            FITSERVE_UNROLL
            for (int row = 0; row < Rows; ++row)
                held[row][at] = fused(part, weights[row * kStretchCells + key], held[row][at]);
        }
    }
    FITSERVE_UNROLL
    for (int row = 0; row < Rows; ++row) {
        FITSERVE_UNROLL
        for (size_t at = 0; at < Vectors; ++at) store(sums + row * size + dimension + at * kLanes, held[row][at]);
    }
}

template <class Cache, int Rows>
FITSERVE_INLINE void add_values(const Strip& values, const Strip& ahead, size_t size, int count, const float* weights,
                                float* sums) {
    constexpr size_t kDimensions = size_t{kSpan<Rows>} * kLanes;
    size_t dimension = 0;
    for (; dimension + kDimensions <= size; dimension += kDimensions) {
        add_value_span<Cache, Rows, kSpan<Rows>>(values, ahead, size, dimension, count, weights, sums);
    }
    for (; dimension < size; dimension += kLanes)
        add_value_span<Cache, Rows, 1>(values, ahead, size, dimension, count, weights, sums);
}

// One job. Its rows go by KV head, then query, then head of the group.
class FewRows {
  public:
    FewRows(const Operands& operands, Carver& carver)
        : operands_(operands),
          queries_(carver.take<float>(size_t{kSegmentRows} * kKeysInVector * operands.key_size)),
          merged_sums_(carver.take<float>(size_t{kSegmentRows} * operands.value_size)),
          later_sums_(carver.take<float>(size_t{kSegmentRows} * operands.value_size)),
          scores_(carver.take<RowScores>(kSegmentRows)),
          merged_(carver.take<Softmax>(kSegmentRows)),
          later_(carver.take<Softmax>(kSegmentRows)),
          strips_(
              carver.take<Strip>(size_t{3} * std::min(kSegmentRows, operands.kv_heads) * kStretchCells / kStripCells)) {
    }

    void attend(const AttentionJob& job, const Sight* sights, const Results& results) {
        const size_t size = operands_.value_size;
        heads_ = job.heads;
        rows_ = job.rows;
        for_each_row(job, [&](size_t row, int at, int head) { copy_query(row, job.segment->queries[at], head); });
        for (int stretch = job.first_stretch; stretch < job.end_stretch; ++stretch) {
            if (job.merges && stretch > job.first_stretch) {
                sum_stretch(job, sights, stretch, later_, later_sums_);
                for (int row = 0; row < heads_ * rows_; ++row) {
                    merge_row(merged_[row], merged_sums_ + row * size, later_[row], later_sums_ + row * size, size);
                }
            } else {
                sum_stretch(job, sights, stretch, merged_, merged_sums_);
            }
            if (job.merges && stretch + 1 < job.end_stretch) continue;
            for_each_row(job, [&](size_t row, int at, int head) {
                const int result = job.merges ? 0 : stretch - job.first_stretch;
                results.put(job, result, at, head, merged_[row], merged_sums_ + row * size, 1);
            });
        }
    }

  private:
    // Scaled, and repeated for each key of a vector.
    void copy_query(size_t row, int query, int head) {
        const float* from = operands_.query_row(query, head);
        float* to = queries_ + row * kKeysInVector * operands_.key_size;
        for (int at = 0; at < operands_.key_size; at += kLanes, to += ptrdiff_t{kKeysInVector} * kLanes) {
            const Floats scaled = load<Floats>(from + at) * operands_.scale;
            store(to, halves<0>(scaled, scaled));
            if constexpr (kKeysInVector == 2) store(to + kLanes, halves<kKeysInVector - 1>(scaled, scaled));
        }
    }

    void sum_stretch(const AttentionJob& job, const Sight* sights, int stretch, Softmax* softmaxes, float* sums) {
        const Run& run = *job.segment->run;
        const Span span = run.stretch(stretch);
        const int count = span.size();
        const size_t key_size = operands_.key_size;
        const size_t value_size = operands_.value_size;
        const CacheHead keys(operands_, operands_.k, run.slice, job.first_head);
        const CacheHead values(operands_, operands_.v, run.slice, job.first_head);
        // In the order of their use: this stretch's keys, its values, and the next one's keys.
        const int32_t* cells = run.cells.data() + span.first;
        Strip* value_strips = list_strips(keys, operands_.k.nb[2], cells, count, strips_);
        Strip* next_strips = list_strips(values, operands_.v.nb[2], cells, count, value_strips);
        list_strips(keys, operands_.k.nb[2], cells + count, kStripsAhead * kStripCells, next_strips);

        for_each_strip(operands_.k.type, strips_, count,
                       [&]<class Cache>(Cache, auto rows, const Strip* strip, size_t row, int key) {
                           score_keys<Cache, rows>(strip[0], strip[kStripsAhead], key_size,
                                                   queries_ + row * kKeysInVector * key_size, scores_[row] + key);
                       });
        for_each_row(job, [&](size_t row, int at, int head) {
            const int query = job.segment->queries[at];
            mask(run, span, sights[query], query, head, scores_[row]);
            softmaxes[row].highest = weigh(count, scores_[row]);
        });
        for_each_tile<kRowTile>(heads_ * rows_, [&](auto rows, int first_row) {
            add_weights<rows>(count, scores_ + first_row, softmaxes + first_row);
        });
        std::fill_n(sums, value_size * heads_ * rows_, 0.0F);
        for_each_strip(operands_.v.type, value_strips, count,
                       [&]<class Cache>(Cache, auto rows, const Strip* strip, size_t row, int key) {
                           add_values<Cache, rows>(strip[0], strip[kStripsAhead], value_size,
                                                   std::min(kStripCells, count - key), scores_[row] + key,
                                                   sums + row * value_size);
                       });
    }

    // Applies the soft cap too.
    void mask(const Run& run, Span span, Sight sight, int query, int head, RowScores& scores) const {
        const int padded = round_up(span.size(), kLanes);
        for (int at = 0; operands_.soft_cap != 0 && at < padded; at += kLanes) {
            store(scores + at, capped(load<Floats>(scores + at), operands_.soft_cap));
        }
        const Span seen = sight.span.within(span);
        std::fill(scores, scores + (seen.first - span.first), -kInfinity);
        std::fill(scores + (seen.end - span.first), scores + padded, -kInfinity);
        if (sight.is_plain) return;
        const float slope = operands_.slope(head);
        for (int at = seen.first; at < seen.end; ++at) {
            scores[at - span.first] += operands_.bias(query, run.columns[at], slope);
        }
    }

    // Turns scores into weights, and returns the highest score.
    static float weigh(int count, RowScores& scores) {
        Floats top = splat(kNoScore);
        for (int at = 0; at < count; at += kLanes) top = larger(top, load<Floats>(scores + at));
        const float highest = max_across(top);
        for (int at = 0; at < count; at += kLanes) store(scores + at, exponential(load<Floats>(scores + at) - highest));
        return highest;
    }

    // Several rows at once, since each addition waits for the one before.
    template <int Rows>
    FITSERVE_INLINE static void add_weights(int count, const RowScores* weights, Softmax* softmaxes) {
        float totals[Rows] = {};
        for (int key = 0; key < count; ++key) {
            FITSERVE_UNROLL
            for (int row = 0; row < Rows; ++row) totals[row] += weights[row][key];
        }
        FITSERVE_UNROLL
        for (int row = 0; row < Rows; ++row) softmaxes[row].total = totals[row];
    }

    // Calls `visit(row, its query's place in the segment, its head)`.
    template <class Visit>
    FITSERVE_INLINE void for_each_row(const AttentionJob& job, Visit visit) const {
        const int group = operands_.group;
        size_t row = 0;
        for (int kv_head = job.first_head; kv_head < job.first_head + heads_; ++kv_head) {
            for (int at = job.first_row; at < job.first_row + rows_; ++at) {
                visit(row++, at / group, kv_head * group + at % group);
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

    // Calls `work(the cache's format, a number of rows, strip, the first row, the strip's place in the stretch)`.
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
    float *queries_, *merged_sums_, *later_sums_;
    RowScores* scores_;
    Softmax *merged_, *later_;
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

void attend_few_rows(const Operands& operands, const AttentionJob& job, const Sight* sights, uint8_t* scratch,
                     const Results& results) {
    Carver carver(scratch);
    FewRows(operands, carver).attend(job, sights, results);
}

}  // namespace fitserve
