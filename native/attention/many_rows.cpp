#include "attention/cells.h"
#include "attention/kernels.h"
#include "simd/tiles.h"

namespace fitserve {
namespace {

// A *block* is up to three vectors of rows. With four keys or dimensions, that fills 16 registers.
constexpr int kBlockVectors = 3;
// As floats, a *tile* of keys or values leaves room in the first-level cache for what it is multiplied by.
constexpr int kTileCells = 32;
// Between a tile's cells, so that their equal dimensions do not compete for one set of the first-level cache.
constexpr int kGapFloats = kCacheLine / sizeof(float);

template <int Vectors>
constexpr int kBroadcasts = Vectors == 1 || kLanes == 16 ? 8 : 4;

// held[b][v] += the sum over `depth` of scalars[b * across + d * along] * lanes[d][v]
template <int Vectors, int Broadcasts>
FITSERVE_INLINE void accumulate(const Floats* lanes, int depth, const float* scalars, size_t across, size_t along,
                                Floats (&held)[Broadcasts][Vectors]) {
    if (depth < 1) __builtin_unreachable();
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
                held[at][vector] = fused(scalar, rows[vector], held[at][vector]);
            }
        }
    }
}

template <int Vectors, int Broadcasts, class Visit>
FITSERVE_INLINE void for_each_held(Floats (&held)[Broadcasts][Vectors], Visit visit) {
    FITSERVE_UNROLL
    for (int at = 0; at < Broadcasts; ++at) {
        FITSERVE_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) visit(held[at][vector], at * Vectors + vector);
    }
}

// Prefetches cells that are converted a stretch later. Asked for all at once, they would stall the core.
class CellsAhead {
  public:
    CellsAhead(const CacheHead& head, const int32_t* cells, int count)
        : head_(head), next_(cells), end_(cells + count) {}

    FITSERVE_INLINE void prefetch_some(int cells) {
        for (; cells > 0 && next_ < end_; --cells, ++next_) {
            for (size_t line = 0; line < head_.bytes; line += kCacheLine) prefetch(head_[*next_] + line);
        }
    }

  private:
    const CacheHead& head_;
    const int32_t *next_, *end_;
};

// One part of the scores of a few keys, added to the first `Waiting` of the sums that wait for it.
// Inlined, the compiler would keep the running sums in memory.
template <int Vectors, int Waiting>
[[gnu::noinline]] void score_part(const Floats* queries, int depth, const float* keys, size_t stride,
                                  const Floats* waiting, Floats* to) {
    constexpr int kAtOnce = kBroadcasts<Vectors>;
    Floats held[kAtOnce][Vectors] = {};
    accumulate(queries, depth, keys, stride, kScoreParts, held);
    for_each_held(held, [&](Floats& sum, int at) {
        FITSERVE_UNROLL
        for (int level = 0; level < Waiting; ++level) sum += waiting[level * kAtOnce * Vectors + at];
        to[at] = sum;
    });
}

// `queries` go by score part, then dimension. Writes whole groups of keys' scores, so up to 7 more than `count`.
template <int Vectors>
void score_tile(const Floats* queries, int size, const float* keys, int count, Floats* scores, CellsAhead& ahead,
                int blocks) {
    constexpr int kAtOnce = kBroadcasts<Vectors>;
    constexpr ptrdiff_t kHeld = ptrdiff_t{kAtOnce} * Vectors;
    const size_t stride = size + kGapFloats;
    const ptrdiff_t depth = size / kScoreParts;
    // The sums of 1, 2 and 4 parts, while they wait for their neighbours'.
    Floats waiting[3 * kHeld];
    for (int key = 0; key < count; key += kAtOnce, keys += kAtOnce * stride, scores += kHeld) {
        ahead.prefetch_some(divide_up(kAtOnce, blocks));
        FITSERVE_UNROLL
        for (unsigned part = 0; part < kScoreParts; ++part) {
            const int level = std::countr_one(part);
            Floats* to = part == kScoreParts - 1 ? scores : waiting + level * kHeld;
            with_constant<4>(level + 1, [&](auto levels) {
                score_part<Vectors, levels - 1>(queries + part * depth * Vectors, static_cast<int>(depth), keys + part,
                                                stride, waiting, to);
            });
        }
    }
}

template <int Vectors>
[[gnu::noinline]] void add_dimensions(const Floats* weights, int count, const float* values, size_t stride,
                                      Floats* sums) {
    Floats held[kBroadcasts<Vectors>][Vectors];
    for_each_held(held, [&](Floats& sum, int at) { sum = sums[at]; });
    accumulate(weights, count, values, 1, stride, held);
    for_each_held(held, [&](Floats& sum, int at) { sums[at] = sum; });
}

template <int Vectors>
void add_tile(const Floats* weights, int count, const float* values, int size, Floats* sums, CellsAhead& ahead,
              int blocks) {
    constexpr int kAtOnce = kBroadcasts<Vectors>;
    const int cells_each = divide_up(kTileCells * kAtOnce, size * blocks);
    for (int dimension = 0; dimension < size; dimension += kAtOnce, sums += ptrdiff_t{kAtOnce} * Vectors) {
        ahead.prefetch_some(cells_each);
        add_dimensions<Vectors>(weights, count, values + dimension, size + kGapFloats, sums);
    }
}

template <class Cache>
void convert_tile(const CacheHead& head, const int32_t* cells, int count, float* to) {
    const int size = head.size;
    for (int key = 0; key < count; ++key, to += size + kGapFloats) {
        const uint8_t* cell = head[cells[key]];
#pragma GCC unroll 4
        for (int at = 0; at < size; at += kLanes) store(to + at, Cache::read(cell, at));
    }
}

// The weighted sums of some stretches. A block's values go by dimension, then row.
struct Sums {
    Sums(const Operands& operands, size_t vectors, Carver& carver)
        : values(carver.take<Floats>(vectors * operands.value_size)),
          highest(carver.take<Floats>(vectors)),
          totals(carver.take<Floats>(vectors)) {}

    Floats *values, *highest, *totals;
};

// The job of one KV head.
class ManyRows {
  public:
    ManyRows(const Operands& operands, Carver& carver)
        : operands_(operands),
          most_vectors_(divide_up(std::max(kSegmentRows, operands.group), kLanes)),
          queries_(carver.take<Floats>(most_vectors_ * operands.key_size)),
          scores_(carver.take<Floats>(most_vectors_ * kStretchCells)),
          merged_(operands, most_vectors_, carver),
          later_(operands, most_vectors_, carver),
          firsts_(carver.take<Ints>(most_vectors_)),
          ends_(carver.take<Ints>(most_vectors_)),
          blocks_(carver.take<Block>(most_vectors_)),
          tile_(carver.take<float>(size_t{kTileCells} *
                                   (std::max(operands.key_size, operands.value_size) + kGapFloats))) {}

    void attend(const AttentionJob& job, const Sight* sights, const Results& results) {
        job_ = &job;
        sights_ = sights;
        seen_ = sights[query_of(0)].span;
        for_each_block([&](int vectors, int first_vector) { prepare(vectors, first_vector); });
        for (int stretch = job.first_stretch; stretch < job.end_stretch; ++stretch) {
            const bool is_later = job.merges && stretch > job.first_stretch;
            sum_stretch(seen_.within(job.segment->run->stretch(stretch)), is_later ? later_ : merged_);
            if (is_later) for_each_block([&](int vectors, int first_vector) { merge(vectors, first_vector); });
            if (!job.merges) put(stretch - job.first_stretch, results);
        }
        if (job.merges) put(0, results);
    }

  private:
    struct Block {
        // The cells that any of its rows sees, and those that all see.
        Span any, all;
        bool is_plain;
    };

    int place_of(int row) const { return (job_->first_row + row) / operands_.group; }
    int query_of(int row) const { return job_->segment->queries[place_of(row)]; }
    int head_of(int row) const {
        return job_->first_head * operands_.group + (job_->first_row + row) % operands_.group;
    }

    template <class Work>
    void for_each_block(Work work) const {
        for_each_tile<kBlockVectors>(divide_up(job_->rows, kLanes), work);
    }

    // Lanes past the last row repeat it.
    void prepare(int vectors, int first_vector) {
        const int depth = operands_.key_size / kScoreParts;
        const size_t stride = static_cast<size_t>(vectors) * kLanes;
        const float scale = operands_.scale;
        const Span first = sights_[query_of(first_vector * kLanes)].span;
        Block block{first, first, true};
        for (int lane = 0; lane < vectors * kLanes; ++lane) {
            const int row = std::min(first_vector * kLanes + lane, job_->rows - 1);
            const Sight sight = sights_[query_of(row)];
            block = {block.any.joined(sight.span), sight.span.within(block.all), block.is_plain && sight.is_plain};
            firsts_[first_vector + lane / kLanes][lane % kLanes] = sight.span.first;
            ends_[first_vector + lane / kLanes][lane % kLanes] = sight.span.end;
            const float* from = operands_.query_row(query_of(row), head_of(row));
            float* to = reinterpret_cast<float*>(queries_ + ptrdiff_t{first_vector} * operands_.key_size) + lane;
            for (int step = 0; step < depth; ++step) {
                FITSERVE_UNROLL
                for (int part = 0; part < kScoreParts; ++part) {
                    to[(part * depth + step) * stride] = from[step * kScoreParts + part] * scale;
                }
            }
        }
        blocks_[first_vector] = block;
        seen_ = seen_.joined(block.any);
    }

    void sum_stretch(Span span, const Sums& sums) {
        const Run& run = *job_->segment->run;
        const CacheHead keys(operands_, operands_.k, run.slice, job_->first_head);
        const CacheHead values(operands_, operands_.v, run.slice, job_->first_head);
        const int blocks = divide_up(job_->rows, kBlockVectors * kLanes);
        const auto scores_at = [&](int vectors, size_t first_vector, int cell) {
            return scores_ + first_vector * kStretchCells + static_cast<size_t>(cell - span.first) * vectors;
        };
        for (int first = span.first; first < span.end; first += kTileCells) {
            const Span tile{first, std::min(first + kTileCells, span.end)};
            const int32_t* cells = run.cells.data() + first;
            with_cache_type(operands_.k.type, [&]<class Cache>(Cache) {
                convert_tile<Cache>(keys, cells, round_up(tile.size(), 8), tile_);
            });
            CellsAhead ahead(values, cells, tile.size());
            for_each_block([&](auto vectors, size_t first_vector) {
                const Span seen = blocks_[first_vector].any.within(tile);
                if (seen.size() == 0) return;
                score_tile<vectors>(queries_ + first_vector * keys.size, keys.size, tile_, seen.end - first,
                                    scores_at(vectors, first_vector, first), ahead, blocks);
            });
        }
        for_each_block([&](auto vectors, size_t first_vector) {
            const Span seen = blocks_[first_vector].any.within(span);
            Floats* scores = scores_at(vectors, first_vector, seen.first);
            mask(vectors, static_cast<int>(first_vector), seen, scores);
            weigh<vectors>(seen.size(), scores, sums.highest + first_vector, sums.totals + first_vector);
            std::fill_n(sums.values + first_vector * values.size, vectors * values.size, Floats{});
        });
        for (int first = span.first; first < span.end; first += kTileCells) {
            const Span tile{first, std::min(first + kTileCells, span.end)};
            const int32_t* cells = run.cells.data() + first;
            with_cache_type(operands_.v.type,
                            [&]<class Cache>(Cache) { convert_tile<Cache>(values, cells, tile.size(), tile_); });
            CellsAhead ahead(keys, cells + span.size(), tile.size());
            for_each_block([&](auto vectors, size_t first_vector) {
                const Span seen = blocks_[first_vector].any.within(tile);
                if (seen.size() == 0) return;
                add_tile<vectors>(scores_at(vectors, first_vector, seen.first), seen.size(),
                                  tile_ + ptrdiff_t{seen.first - first} * (values.size + kGapFloats), values.size,
                                  sums.values + first_vector * values.size, ahead, blocks);
            });
        }
    }

    // Applies the soft cap too.
    void mask(int vectors, int first_vector, Span span, Floats* scores) const {
        for (int at = 0; operands_.soft_cap != 0 && at < span.size() * vectors; ++at) {
            scores[at] = capped(scores[at], operands_.soft_cap);
        }
        const Block& block = blocks_[first_vector];
        if (!block.is_plain) add_biases(vectors, first_vector, span, reinterpret_cast<float*>(scores));
        for (int cell = span.first; cell < span.end; ++cell, scores += vectors) {
            if (block.all.holds({cell, cell + 1})) continue;
            for (int vector = 0; vector < vectors; ++vector) {
                const Ints is_seen = (firsts_[first_vector + vector] <= cell) & (ends_[first_vector + vector] > cell);
                scores[vector] = is_seen ? scores[vector] : splat(-kInfinity);
            }
        }
    }

    void add_biases(int vectors, int first_vector, Span span, float* scores) const {
        const std::vector<int32_t>& columns = job_->segment->run->columns;
        for (int lane = 0; lane < std::min(vectors * kLanes, job_->rows - first_vector * kLanes); ++lane) {
            const int query = query_of(first_vector * kLanes + lane);
            const float slope = operands_.slope(head_of(first_vector * kLanes + lane));
            for (int cell = span.first; cell < span.end; ++cell) {
                scores[(cell - span.first) * vectors * kLanes + lane] += operands_.bias(query, columns[cell], slope);
            }
        }
    }

    // Turns scores into weights.
    template <int Vectors>
    [[gnu::noinline]] static void weigh(int count, Floats* scores, Floats* highest_out, Floats* totals_out) {
        Floats highest[1][Vectors];
        Floats totals[1][Vectors] = {};
        for_each_held(highest, [](Floats& top, int /*at*/) { top = splat(kNoScore); });
        for (int key = 0; key < count; ++key) {
            for_each_held(highest, [&](Floats& top, int at) { top = larger(top, scores[key * Vectors + at]); });
        }
        for (int key = 0; key < count; ++key, scores += Vectors) {
            for_each_held(totals, [&](Floats& total, int at) {
                scores[at] = exponential(scores[at] - highest[0][at]);
                total += scores[at];
            });
        }
        std::copy_n(highest[0], Vectors, highest_out);
        std::copy_n(totals[0], Vectors, totals_out);
    }

    void merge(int vectors, int first_vector) const {
        for (int vector = first_vector; vector < first_vector + vectors; ++vector) {
            const Merger merged(merged_.highest[vector], later_.highest[vector]);
            merged_.highest[vector] = merged.highest;
            merged_.totals[vector] = merged(merged_.totals[vector], later_.totals[vector]);
            const int size = operands_.value_size;
            const int first = first_vector * size + vector - first_vector;
            for (int at = first; at < first + size * vectors; at += vectors) {
                merged_.values[at] = merged(merged_.values[at], later_.values[at]);
            }
        }
    }

    void put(int result, const Results& results) const {
        for_each_block([&](int vectors, int first_vector) {
            const int first = first_vector * kLanes;
            const auto* sums =
                reinterpret_cast<const float*>(merged_.values + ptrdiff_t{first_vector} * operands_.value_size);
            for (int row = first; row < std::min(job_->rows, first + vectors * kLanes); ++row) {
                const Softmax softmax{merged_.highest[row / kLanes][row % kLanes],
                                      merged_.totals[row / kLanes][row % kLanes]};
                results.put(*job_, result, place_of(row), head_of(row), softmax, sums + (row - first),
                            static_cast<size_t>(vectors) * kLanes);
            }
        });
    }

    const Operands& operands_;
    size_t most_vectors_;
    // A block's scores go by cell, then row.
    Floats *queries_, *scores_;
    Sums merged_, later_;
    // Each row's span.
    Ints *firsts_, *ends_;
    // At each block's first vector.
    Block* blocks_;
    // By cell, then dimension.
    float* tile_;
    const AttentionJob* job_ = nullptr;
    const Sight* sights_ = nullptr;
    // What any row sees.
    Span seen_;
};

}  // namespace

size_t many_rows_scratch(const Operands& operands) {
    Carver carver;
    const ManyRows sized(operands, carver);
    return carver.used();
}

void attend_many_rows(const Operands& operands, const AttentionJob& job, const Sight* sights, uint8_t* scratch,
                      const Results& results) {
    Carver carver(scratch);
    ManyRows(operands, carver).attend(job, sights, results);
}

}  // namespace fitserve
