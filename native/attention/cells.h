// Reading cells of the KV cache as floats.
#pragma once

#include "attention/operands.h"
#include "graph/team.h"
#include "simd/convert.h"

namespace fitserve {

// One KV head of the keys or of the values.
struct CacheHead {
    CacheHead(const Operands& operands, const ggml::Tensor& cache, int slice, int kv_head)
        : start(operands.cache_of(cache, slice, kv_head)),
          stride(cache.nb[1]),
          size(static_cast<int>(cache.ne[0])),
          bytes(cache.nb[0] * (size / ggml::library.type_traits(cache.type)->block_elements)) {}

    const uint8_t* operator[](int32_t cell) const { return start + cell * stride; }

    const uint8_t* start;
    size_t stride;
    int size;
    // Of one cell.
    size_t bytes;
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

// A block's first 16 values are the low halves of its bytes, and the others the high halves.
struct Q4Cache {
    FITSERVE_INLINE static Floats read(const uint8_t* cell, size_t at) {
        const uint8_t* block = cell + bytes(at);
        const Words codes = load_uint8(block + 2 + at % 16) >> static_cast<uint32_t>(at % 32 / 16 * 4) & 15;
        return to_floats(Ints(codes) - 8) * from_f16(load<uint16_t>(block));
    }
    FITSERVE_INLINE static size_t bytes(size_t size) { return size / 32 * 18; }
};

inline bool is_cache_type(ggml::Type type) {
    return type == ggml::Type::f16 || type == ggml::Type::bf16 || type == ggml::Type::q8_0 || type == ggml::Type::q4_0;
}

template <class Work>
FITSERVE_INLINE void with_cache_type(ggml::Type type, Work work) {
    if (type == ggml::Type::f16) return work(HalfCache<load_f16>{});
    if (type == ggml::Type::bf16) return work(HalfCache<load_bf16>{});
    if (type == ggml::Type::q8_0) return work(Q8Cache{});
    work(Q4Cache{});
}

}  // namespace fitserve
