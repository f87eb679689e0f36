// Reading a job's cells of the KV cache, a tile at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <numeric>

#include "attention/plan.h"
#include "graph/team.h"
#include "simd/convert.h"

namespace fitserve {

// As floats, a tile's keys and values leave room in the first-level cache for what they are multiplied by.
constexpr int kTileCells = 32;

struct CellTile {
    int count = 0;
    // Past `count` the last one is repeated, so that a kernel may read whole vectors' worth.
    int32_t cells[kTileCells];
    // The mask's column for each, or null if they are open.
    const int32_t* columns = nullptr;
};

// The open cells, and then the masked ones.
class CellReader {
  public:
    CellReader(const Operands& operands, const AttentionJob& job)
        : operands_(operands), job_(job), word_(job.first_word), masked_(job.first_masked) {}

    // The count is 0 at the end.
    void read(CellTile& tile) {
        const Segment& segment = *job_.segment;
        int count = 0;
        while (count < kTileCells && (bits_ != 0 || word_ < job_.end_word)) {
            if (bits_ == 0) {
                bits_ = segment.open[word_++];
                continue;
            }
            // A whole run of neighbouring cells at once.
            const int first = std::countr_zero(bits_);
            const int length = std::min(std::countr_one(bits_ >> first), kTileCells - count);
            std::iota(tile.cells + count, tile.cells + count + length, static_cast<int32_t>(64 * (word_ - 1)) + first);
            bits_ ^= ~uint64_t{0} >> (64 - length) << first;
            count += length;
        }
        tile.columns = count == 0 ? segment.masked.data() + masked_ : nullptr;
        while (tile.columns != nullptr && count < kTileCells && masked_ < job_.end_masked) {
            tile.cells[count++] = operands_.cell(segment.slice, segment.masked[masked_++]);
        }
        tile.count = count;
        std::fill(tile.cells + count, std::end(tile.cells), count > 0 ? tile.cells[count - 1] : 0);
    }

  private:
    const Operands& operands_;
    const AttentionJob& job_;
    size_t word_, masked_;
    uint64_t bits_ = 0;
};

// Calls `work(tile, next)` for each tile. `next` is there to be prefetched.
template <class Work>
void for_each_cell_tile(const Operands& operands, const AttentionJob& job, Work work) {
    CellReader reader(operands, job);
    CellTile tiles[2];
    reader.read(tiles[0]);
    for (int at = 0; tiles[at].count > 0; at = 1 - at) {
        reader.read(tiles[1 - at]);
        work(tiles[at], tiles[1 - at]);
    }
}

// One KV head of the keys or of the values.
struct CacheHead {
    CacheHead(const Operands& operands, const ggml::Tensor& cache, int slice, int kv_head)
        : start(operands.cache_of(cache, slice, kv_head)), stride(cache.nb[1]), size(static_cast<int>(cache.ne[0])) {}

    const uint8_t* operator[](int32_t cell) const { return start + cell * stride; }

    const uint8_t* start;
    size_t stride;
    int size;
};

// The cache's number formats. `read` gives a vector's worth of a cell, from dimension `at`.
template <Floats (*Load)(const void*)>
struct HalfCache {
    FITSERVE_INLINE static Floats read(const uint8_t* cell, size_t at) { return Load(cell + 2 * at); }
    FITSERVE_INLINE static size_t bytes(size_t size) { return 2 * size; }
};

struct Q8Cache {
    FITSERVE_INLINE static Floats read(const uint8_t* cell, size_t at) {
        const uint8_t* block = cell + bytes(at);
        return to_floats(load_int8(block + 2 + at % 32)) * from_f16(load<uint16_t>(block));
    }
    FITSERVE_INLINE static size_t bytes(size_t size) { return size / 32 * 34; }
};

inline bool is_cache_type(ggml::Type type) {
    return type == ggml::Type::f16 || type == ggml::Type::bf16 || type == ggml::Type::q8_0;
}

template <class Work>
FITSERVE_INLINE void with_cache_type(ggml::Type type, Work work) {
    if (type == ggml::Type::f16) return work(HalfCache<load_f16>{});
    if (type == ggml::Type::bf16) return work(HalfCache<load_bf16>{});
    work(Q8Cache{});
}

template <class Cache>
FITSERVE_INLINE void prefetch_cell(const uint8_t* cell, size_t size) {
    for (size_t line = 0; line < Cache::bytes(size); line += kCacheLine) prefetch(cell + line);
}

}  // namespace fitserve
