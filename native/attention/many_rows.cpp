#include "attention/cells.h"
#include "attention/kernels.h"
#include "simd/tiles.h"

namespace fitserve {
namespace {

// A *block* is up to three vectors of rows. With four keys or dimensions, that fills 16 registers.
constexpr int kBlockVectors = 3;

template <int Vectors>
constexpr int kBroadcasts = Vectors == 1 || kLanes == 16 ? 8 : 4;

// held[b][v] += the sum over `depth` of scalars[b * across + d * along] * lanes[d][v]
template <int Vectors, int Broadcasts>
FITSERVE_INLINE void accumulate(const Floats* lanes, int depth, const float* scalars, size_t across, size_t along,
                                Floats (&held)[Broadcasts][Vectors]) {
#pragma GCC unroll 2
    for (int step = 0; step < depth; ++step, lanes += Vectors, scalars += along) {
        Floats rows[Vectors];
        FITSERVE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            rows[vector] = lanes[vector];
            pin(rows[vector]);
        }
        FITSERVE_UNROLL
        for (int at = 0; at < Broadcasts; ++at) {
            const Floats scalar = splat(scalars[at * across]);
            FITSERVE_UNROLL
            for (int vector = 0; vector < Vectors; ++vector) {
                held[at][vector] += scalar * rows[vector];
                pin(held[at][vector]);
            }
        }
    }
}

template <class Cache>
void convert_tile(const CacheHead& head, const CellTile& tile, const CellTile& next, float* to) {
    for (int key = 0; key < round_up(tile.count, 8); ++key, to += head.size) {
        const uint8_t* cell = head[tile.cells[key]];
        prefetch_cell<Cache>(head[next.cells[key]], head.size);
        for (int at = 0; at < head.size; at += kLanes) store(to + at, Cache::read(cell, at));
    }
}

// The job of one KV head. Its rows go by query, then head of the group.
class ManyRows {
  public:
    ManyRows(const Operands& operands, Carver& carver)
        : operands_(operands),
          most_vectors_(divide_up(std::max(kSegmentRows, operands.group), kLanes)),
          queries_(carver.take<Floats>(most_vectors_ * operands.key_size)),
          sums_(carver.take<Floats>(most_vectors_ * operands.value_size)),
          highest_(carver.take<Floats>(most_vectors_)),
          totals_(carver.take<Floats>(most_vectors_)),
          slopes_(carver.take<float>(most_vectors_ * kLanes)),
          masks_(carver.take<const uint16_t*>(most_vectors_ * kLanes)),
          keys_(carver.take<float>(size_t{kTileCells} * operands.key_size)),
          values_(carver.take<float>(size_t{kTileCells} * operands.value_size)) {}

    void attend(const AttentionJob& job, const Results& results) {
        const Segment& segment = *job.segment;
        const int group = operands_.group;
        rows_ = static_cast<int>(segment.queries.size()) * group;
        const size_t vectors = divide_up(rows_, kLanes);
        std::fill_n(queries_, vectors * operands_.key_size, Floats{});
        std::fill_n(sums_, vectors * operands_.value_size, Floats{});
        std::fill_n(highest_, vectors, splat(kNoScore));
        std::fill_n(totals_, vectors, Floats{});
        for_each_row([&](int row, size_t first_vector, size_t place, size_t stride) {
            const int query = segment.queries[row / group];
            const int head = job.first_head * group + row % group;
            const float* from = operands_.query_row(query, head);
            float* to = reinterpret_cast<float*>(queries_ + first_vector * operands_.key_size) + place;
            const float scale = operands_.scale;
            for (int at = 0; at < operands_.key_size; ++at) to[at * stride] = from[at] * scale;
            if (job.first_masked == job.end_masked || operands_.mask == nullptr) return;
            masks_[row] = operands_.mask_row(query);
            slopes_[row] = operands_.slope(head);
        });

        const CacheHead keys(operands_, operands_.k, segment.slice, job.first_head);
        const CacheHead values(operands_, operands_.v, segment.slice, job.first_head);
        for_each_cell_tile(operands_, job, [&](const CellTile& tile, const CellTile& next) {
            with_cache_type(operands_.k.type,
                            [&]<class Cache>(Cache) { convert_tile<Cache>(keys, tile, next, keys_); });
            with_cache_type(operands_.v.type,
                            [&]<class Cache>(Cache) { convert_tile<Cache>(values, tile, next, values_); });
            for_each_block([&](auto size, size_t first_vector) { add_tile<size>(tile, first_vector); });
        });

        for_each_row([&](int row, size_t first_vector, size_t place, size_t stride) {
            const Softmax softmax{highest_[row / kLanes][row % kLanes], totals_[row / kLanes][row % kLanes]};
            const float* sums = reinterpret_cast<const float*>(sums_ + first_vector * operands_.value_size) + place;
            results.put(job, row / group, job.first_head * group + row % group, softmax, sums, stride);
        });
    }

  private:
    template <class Work>
    void for_each_block(Work work) const {
        for_each_tile<kBlockVectors>(divide_up(rows_, kLanes), work);
    }

    // A block's arrays go by dimension, then row. `place` is the row's within its block.
    template <class Visit>
    void for_each_row(Visit visit) const {
        for_each_block([&](int size, int first_vector) {
            const int first = first_vector * kLanes;
            for (int row = first; row < std::min(rows_, first + size * kLanes); ++row) {
                visit(row, first_vector, row - first, static_cast<size_t>(size) * kLanes);
            }
        });
    }

    template <int Vectors>
    [[gnu::noinline]] void add_tile(const CellTile& tile, size_t first_vector) {
        constexpr int kAtOnce = kBroadcasts<Vectors>;
        const size_t key_size = operands_.key_size;
        const size_t value_size = operands_.value_size;
        Floats scores[kTileCells][Vectors];
        for (int key = 0; key < tile.count; key += kAtOnce) {
            Floats held[kAtOnce][Vectors] = {};
            accumulate(queries_ + first_vector * key_size, operands_.key_size, keys_ + key * key_size, key_size, 1,
                       held);
            FITSERVE_UNROLL
            for (int at = 0; at < kAtOnce; ++at) {
                FITSERVE_UNROLL
                for (int vector = 0; vector < Vectors; ++vector) scores[key + at][vector] = held[at][vector];
            }
        }
        if (operands_.soft_cap != 0) {
            for (int key = 0; key < tile.count; ++key) {
                for (Floats& score : scores[key]) score = capped(score, operands_.soft_cap);
            }
        }
        if (tile.columns != nullptr && operands_.mask != nullptr) add_mask(tile, first_vector, scores);

        Floats fadings[Vectors];
        weigh(tile.count, first_vector, scores, fadings);

        Floats* sums = sums_ + first_vector * value_size;
        for (size_t dimension = 0; dimension < value_size; dimension += kAtOnce, sums += kAtOnce * Vectors) {
            Floats held[kAtOnce][Vectors];
            FITSERVE_UNROLL
            for (int at = 0; at < kAtOnce; ++at) {
                FITSERVE_UNROLL
                for (int vector = 0; vector < Vectors; ++vector)
                    held[at][vector] = sums[at * Vectors + vector] * fadings[vector];
            }
            accumulate(scores[0], tile.count, values_ + dimension, 1, value_size, held);
            FITSERVE_UNROLL
            for (int at = 0; at < kAtOnce; ++at) {
                FITSERVE_UNROLL
                for (int vector = 0; vector < Vectors; ++vector) sums[at * Vectors + vector] = held[at][vector];
            }
        }
    }

    template <int Vectors>
    void add_mask(const CellTile& tile, size_t first_vector, Floats (&scores)[kTileCells][Vectors]) const {
        const int first = static_cast<int>(first_vector) * kLanes;
        const int count = std::min(Vectors * kLanes, rows_ - first);
        uint16_t halves[kTileCells][Vectors * kLanes] = {};
        float slopes[Vectors * kLanes] = {};
        for (int place = 0; place < count; ++place) {
            const uint16_t* mask = masks_[first + place];
            for (int key = 0; key < tile.count; ++key) halves[key][place] = mask[tile.columns[key]];
            slopes[place] = slopes_[first + place];
        }
        for (int key = 0; key < tile.count; ++key) {
            for (int vector = 0; vector < Vectors; ++vector) {
                scores[key][vector] += load_f16(halves[key] + vector * kLanes) * load<Floats>(slopes + vector * kLanes);
            }
        }
    }

    // Turns scores into weights, and gives the factors by which all earlier weights fade.
    template <int Vectors>
    FITSERVE_INLINE void weigh(int count, size_t first_vector, Floats (&scores)[kTileCells][Vectors],
                               Floats (&fadings)[Vectors]) {
        FITSERVE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
            const Floats before = highest_[first_vector + vector];
            Floats highest = before;
            for (int key = 0; key < count; ++key) highest = larger(highest, scores[key][vector]);
            Floats total{};
            for (int key = 0; key < count; ++key) {
                scores[key][vector] = exponential(scores[key][vector] - highest);
                total += scores[key][vector];
            }
            fadings[vector] = exponential(before - highest);
            highest_[first_vector + vector] = highest;
            totals_[first_vector + vector] = totals_[first_vector + vector] * fadings[vector] + total;
        }
    }

    const Operands& operands_;
    size_t most_vectors_;
    Floats *queries_, *sums_, *highest_, *totals_;
    // By row, for masked cells.
    float* slopes_;
    const uint16_t** masks_;
    // The tile, by cell and then dimension.
    float *keys_, *values_;
    int rows_ = 0;
};

}  // namespace

size_t many_rows_scratch(const Operands& operands) {
    Carver carver;
    const ManyRows sized(operands, carver);
    return carver.used();
}

void attend_many_rows(const Operands& operands, const AttentionJob& job, uint8_t* scratch, const Results& results) {
    Carver carver(scratch);
    ManyRows(operands, carver).attend(job, results);
}

}  // namespace fitserve
