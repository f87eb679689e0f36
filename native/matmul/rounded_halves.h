// F16 and BF16 weights, read as 16-bit integers, of which a CPU multiplies twice as many at once as of floats.
//
// Each group is rounded to 13 bits, as it is read or once as it is loaded. Its scale is a power of two, so the
// larger weights stay exact. Activations have outliers, and get the 15 bits that the sums then have room for.
#pragma once

#include "matmul/coding.h"
#include "matmul/layout.h"
#include "simd/convert.h"

namespace fitserve::types {

using HalvesCoding = ShortCoding<16383, 1>;

// Of a group whose largest weight has this exponent, in a float's bits. That weight's leading bit becomes bit 11.
FITSERVE_INLINE Floats scale_for(Words exponent) {
    // A weight that is not finite makes it a NaN.
    return fused(Floats(exponent), 0.0F, Floats(exponent) * 0x1p-11F);
}

FITSERVE_INLINE Floats inverse_for(Words exponent) {
    return Floats((((2 * 127 + 11) << 23) - exponent) & Words(Floats(exponent) > kNegligible));
}

// Sizes are compared as integers, so that a NaN is the largest.
FITSERVE_INLINE Shorts larger_half(Shorts largest, Shorts halves) {
    const Shorts sizes = halves & 0x7FFF;
    return sizes > largest ? sizes : largest;
}

template <class Type>
struct RoundedHalves {
    using Coding = HalvesCoding;
    static constexpr bool kHasBias = false;

    struct Opened {
        const uint8_t* block;
        Words exponents[kPanelVectors];
        Floats inverses[kPanelVectors];
    };

    FITSERVE_INLINE static Opened open(const uint8_t* block) {
        Opened opened;
        opened.block = block;
        Floats largest[kPanelVectors];
        Type::find_largest(block, largest);
        FITSERVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
            opened.exponents[vector] = Words(largest[vector]) & 0x7F800000;
            opened.inverses[vector] = inverse_for(opened.exponents[vector]);
        }
        return opened;
    }

    FITSERVE_INLINE static Words codes(const Opened& opened, int /*group*/, int step, int vector) {
        // Added to a small float, it leaves the nearest integer in the low bits.
        constexpr float kRounder = 0x1.8p23F;
        const int column = step / 2 * 4 + step % 2;
        const Floats low = fused(Type::weights(opened.block, column, vector), opened.inverses[vector], kRounder);
        const Floats high = fused(Type::weights(opened.block, column + 2, vector), opened.inverses[vector], kRounder);
        return join_shorts(Words(low), Words(high));
    }

    FITSERVE_INLINE static Floats scale(const Opened& opened, int /*group*/, int /*part*/, int vector) {
        return scale_for(opened.exponents[vector]);
    }

  private:
    friend Type;
    RoundedHalves() = default;
};

struct F16 : RoundedHalves<F16> {
    using Halves = Field<0, uint16_t, kGroupColumns>;
    using Block = Layout<kGroupColumns, Halves>;

    FITSERVE_INLINE static Floats weights(const uint8_t* block, int column, int vector) {
        return load_f16(Halves::in(block, column, vector));
    }

    static uint16_t narrow(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }

    // A column of the whole panel is one vector.
    FITSERVE_INLINE static void find_largest(const uint8_t* block, Floats (&largest)[kPanelVectors]) {
        Shorts tops[2] = {};
        FITSERVE_UNROLL
        for (int column = 0; column < kGroupColumns; column += 2) {
            tops[0] = larger_half(tops[0], load<Shorts>(Halves::in(block, column, 0)));
            tops[1] = larger_half(tops[1], load<Shorts>(Halves::in(block, column + 1, 0)));
        }
        const Shorts top = larger_half(tops[0], tops[1]);
        largest[0] = load_f16(&top);
        largest[1] = load_f16(reinterpret_cast<const uint16_t*>(&top) + kLanes);
    }
};

struct Bf16 : RoundedHalves<Bf16> {
    using Pairs = Field<0, uint32_t, kGroupColumns / 2>;
    using Block = Layout<kGroupColumns, Pairs>;

    FITSERVE_INLINE static Floats weights(const uint8_t* block, int column, int vector) {
        const auto pair = load<Words>(Pairs::in(block, column / 2, vector));
        return Floats(column % 2 == 0 ? pair << 16 : pair & 0xFFFF0000);
    }

    static uint16_t narrow(float value) { return load<uint32_t>(&value) >> 16; }

    FITSERVE_INLINE static void find_largest(const uint8_t* block, Floats (&largest)[kPanelVectors]) {
        FITSERVE_UNROLL
        for (int vector = 0; vector < kPanelVectors; ++vector) {
            Shorts top = {};
            FITSERVE_UNROLL
            for (int pair = 0; pair < kGroupColumns / 2; ++pair) {
                top = larger_half(top, load<Shorts>(Pairs::in(block, pair, vector)));
            }
            largest[vector] = Floats(Words(larger_half(top, Shorts(Words(top) << 16))) & 0xFFFF0000);
        }
    }
};

// A group's codes, ready for use. Those of the first two steps lie three bits higher, above the exponent's bits.
struct StoredCodes {
    using Steps = Field<0, uint32_t, HalvesCoding::kSteps>;
    using Block = Layout<kGroupColumns, Steps>;
    using Coding = HalvesCoding;
    static constexpr bool kHasBias = false;

    FITSERVE_INLINE static Words codes(const uint8_t* block, int /*group*/, int step, int vector) {
        using SignedShorts = int16_t __attribute__((vector_size(kVectorBytes)));
        const auto stored = load<SignedShorts>(Steps::in(block, step, vector));
        return Words(step < 2 ? stored >> 3 : stored);
    }

    FITSERVE_INLINE static Floats scale(const uint8_t* block, int /*group*/, int /*part*/, int vector) {
        const Words nibbles = (load<Words>(Steps::in(block, 0, vector)) & 0x30003) |
                              (load<Words>(Steps::in(block, 1, vector)) & 0x30003) << 2;
        return scale_for(nibbles << 23 | (nibbles >> 16) << 27);
    }

    template <class Type>
    static void pack(PlainPanel from, int64_t columns, uint8_t* panel) {
        Type::Block::pack(from, columns, panel);
        for (int64_t group = 0; group < columns / kGroupColumns; ++group, panel += Block::kBlockBytes) {
            const auto opened = Type::open(panel);
            Words steps[Coding::kSteps][kPanelVectors];
            for (int vector = 0; vector < kPanelVectors; ++vector) {
                FITSERVE_UNROLL
                for (int step = 0; step < Coding::kSteps; ++step)
                    steps[step][vector] = Type::codes(opened, 0, step, vector);
                const Words nibbles = join_shorts(opened.exponents[vector] >> 23, opened.exponents[vector] >> 27);
                for (int step = 0; step < 2; ++step) {
                    steps[step][vector] = Words(Shorts(steps[step][vector]) << 3) | (nibbles >> 2 * step & 0x30003);
                }
            }
            std::memcpy(panel, steps, sizeof steps);
        }
    }

    // The rounded weights, which the type holds exactly and which round to the same codes again.
    template <class Type>
    static void unpack_row(const uint8_t* panel, int row, int64_t columns, uint8_t* to) {
        const int vector = row / kLanes;
        const int lane = row % kLanes;
        for (int64_t first = 0; first < columns; first += kGroupColumns, panel += Block::kBlockBytes) {
            const float unit = scale(panel, 0, 0, vector)[lane];
            for (int column = 0; column < kGroupColumns; ++column) {
                const uint32_t pair = codes(panel, 0, column / 4 * 2 + column % 2, vector)[lane];
                const auto code = static_cast<int16_t>(pair >> column % 4 / 2 * 16);
                store(to + (first + column) * sizeof(uint16_t), Type::narrow(unit * static_cast<float>(code)));
            }
        }
    }
};

}  // namespace fitserve::types
