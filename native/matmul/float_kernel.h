// The product of an F32, F16 or BF16 panel and any number of tokens. Activations stay floats.
#pragma once

#include "matmul/layout.h"
#include "matmul/read_ahead.h"
#include "simd/convert.h"
#include "simd/tiles.h"

namespace fitserve {

// Each token holds two sums in registers, beside two vectors of weights and a broadcast.
constexpr int kFloatTile = kRegisters == 16 ? 6 : 8;
// Half a slab, since floats are larger than codes.
constexpr int64_t kFloatColumns = kSlabColumns / 2;
// Columns between two portions of reading ahead.
constexpr int64_t kFloatStride = 16;

template <class Unit, Floats (*Load)(const void*)>
struct FloatType {
    using Weight = Field<0, Unit>;
    using Block = Layout<1, Weight>;

    FITSERVE_INLINE static Floats weights(const uint8_t* panel, int64_t column, int vector) {
        return Load(Weight::in(panel + column * Block::kBlockBytes, 0, vector));
    }
};

template <class Type, int Tokens>
[[gnu::noinline]] void multiply_float_tile(const uint8_t* panel, int64_t first, int64_t end, const uint8_t* const* rows,
                                           PanelSums* sums, ReadAhead& read_ahead) {
    // One or two tokens have too few sums to keep the multipliers busy, so columns take turns on two sets.
    constexpr int kSets = Tokens <= 2 ? 2 : 1;
    Floats held[kSets][Tokens][kPanelVectors] = {};
    const float* tokens[Tokens];
    FITSERVE_UNROLL
    for (int token = 0; token < Tokens; ++token) tokens[token] = reinterpret_cast<const float*>(rows[token]);
    const auto add_column = [&](int64_t column, int set) __attribute__((always_inline)) {
        Floats weights[kPanelVectors] = {Type::weights(panel, column, 0), Type::weights(panel, column, 1)};
        pin(weights[0]);
        pin(weights[1]);
        FITSERVE_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            const Floats activation = splat(tokens[token][column]);
            FITSERVE_UNROLL
            for (int vector = 0; vector < kPanelVectors; ++vector) {
                held[set][token][vector] += weights[vector] * activation;
                pin(held[set][token][vector]);
            }
        }
    };
    ReadAhead ahead = read_ahead;
    int64_t column = first;
    for (; column + kFloatStride <= end; column += kFloatStride) {
        ahead.fetch_portion();
        for (int64_t four = column; four < column + kFloatStride; four += 4) {
            FITSERVE_UNROLL
            for (int at = 0; at < 4; ++at) add_column(four + at, at % kSets);
        }
    }
    for (; column < end; ++column) add_column(column, 0);
    read_ahead = ahead;
    FITSERVE_UNROLL
    for (int token = 0; token < Tokens; ++token) {
        FITSERVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
            FITSERVE_UNROLL
            for (int set = 0; set < kSets; ++set) sums[token].vectors[vector] += held[set][token][vector];
        }
    }
}

template <class Type>
void multiply_floats(const Panels& panels, int64_t columns, const Activations& tokens, PanelSums* sums) {
    constexpr size_t kColumnBytes = Type::Block::kBlockBytes;
    const int tiles = divide_up(tokens.count, kFloatTile);
    const int64_t span = panels.count > 1 ? kFloatStride : kFloatColumns;
    const size_t lead = tiles == 1 ? kReadAheadBytes : kFloatColumns * kColumnBytes;
    for (int64_t first = 0; first < columns; first += span) {
        const int64_t count = std::min(span, columns - first);
        const size_t portions = divide_up(count, kFloatStride) * tiles;
        for (int64_t at = 0; at < panels.count; ++at) {
            const uint8_t* panel = panels.first + at * panels.stride;
            ReadAhead ahead(panel + first * kColumnBytes + lead, count * kColumnBytes, portions);
            for_each_tile<kFloatTile>(tokens.count, [&](auto size, int token) {
                multiply_float_tile<Type, size>(panel, first, first + count, tokens.rows + token,
                                                sums + at * tokens.count + token, ahead);
            });
        }
    }
}

}  // namespace fitserve
