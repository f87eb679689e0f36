// The product of a panel of floats and any number of tokens. Activations stay floats.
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
// Every kernel sums this many columns in order, and then adds them to the output.
constexpr int64_t kFloatRun = 16;

// The panel is the rows transposed, so any width will do.
template <class Unit, Floats (*Load)(const void*)>
struct FloatType {
    using Weight = Field<0, Unit>;

    struct Block : Layout<1, Weight> {
        static void pack(PlainPanel from, int64_t columns, uint8_t* panel) {
            constexpr int kAtOnce = 16;
            Layout<kAtOnce, Field<0, Unit, kAtOnce>>::pack(from, columns, panel);
            if (const int64_t left = columns % kAtOnce) {
                from.first += (columns - left) * sizeof(Unit);
                Layout<1, Weight>::pack(from, left, panel + (columns - left) * sizeof(Unit) * kPanelRows);
            }
        }
    };

    FITSERVE_INLINE static Floats weights(const uint8_t* panel, int64_t column, int vector) {
        return Load(Weight::in(panel + column * Block::kBlockBytes, 0, vector));
    }
};

// Adds the columns from `first`, at which a run starts, to `end`.
template <class Type, int Tokens>
[[gnu::noinline]] void multiply_float_tile(const uint8_t* panel, int64_t first, int64_t end, const uint8_t* const* rows,
                                           PanelSums* sums, ReadAhead& read_ahead) {
    const float* tokens[Tokens];
    FITSERVE_UNROLL
    for (int token = 0; token < Tokens; ++token) tokens[token] = reinterpret_cast<const float*>(rows[token]);
    ReadAhead ahead = read_ahead;
    for (int64_t column = first; column < end;) {
        Floats held[Tokens][kPanelVectors];
        FITSERVE_UNROLL
        for (int token = 0; token < Tokens; ++token) held[token][0] = held[token][1] = Floats{};
        ahead.fetch_portion();
        const int64_t run_end = std::min(column + kFloatRun, end);
#pragma GCC unroll 4
        for (; column < run_end; ++column) {
            Floats weights[kPanelVectors] = {Type::weights(panel, column, 0), Type::weights(panel, column, 1)};
            pin(weights[0]);
            pin(weights[1]);
            FITSERVE_UNROLL
            for (int token = 0; token < Tokens; ++token) {
                held[token][0] = fused(weights[0], tokens[token][column], held[token][0]);
                held[token][1] = fused(weights[1], tokens[token][column], held[token][1]);
            }
        }
        FITSERVE_UNROLL
        for (int token = 0; token < Tokens; ++token) {
            sums[token].vectors[0] += held[token][0];
            sums[token].vectors[1] += held[token][1];
        }
    }
    read_ahead = ahead;
}

template <class Type>
void multiply_floats(const Panels& panels, int64_t columns, const Activations& tokens, PanelSums* sums) {
    constexpr size_t kColumnBytes = Type::Block::kBlockBytes;
    const int tiles = divide_up(tokens.count, kFloatTile);
    const int64_t span = panels.count > 1 ? kFloatRun : kFloatColumns;
    const size_t lead = tiles == 1 ? kReadAheadBytes : kFloatColumns * kColumnBytes;
    for (int64_t first = 0; first < columns; first += span) {
        const int64_t count = std::min(span, columns - first);
        for (int64_t at = 0; at < panels.count; ++at) {
            const uint8_t* panel = panels.first + at * panels.stride;
            ReadAhead ahead(panel + first * kColumnBytes + lead, count * kColumnBytes,
                            divide_up(count, kFloatRun) * tiles);
            for_each_tile<kFloatTile>(tokens.count, [&](auto size, int token) {
                multiply_float_tile<Type, size>(panel, first, first + count, tokens.rows + token,
                                                sums + at * tokens.count + token, ahead);
            });
        }
    }
}

}  // namespace fitserve
