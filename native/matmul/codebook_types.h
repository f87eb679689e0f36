// How to read the IQ1, IQ2 and IQ3 types. See codebook.h.
//
// `write_entry` makes a block of zeros start with an entry, whose weights are then whole numbers of `kUnit`.
#pragma once

#include "matmul/codebook.h"

namespace fitserve::types {

constexpr uint16_t kHalfOne = 0x3C00;

// The levels of the IQ2 types reach 43. Without VNNI, eight such products fit a short only with coarser
// activations, which are still about as fine as llama.cpp's with its one scale for 256.
template <int Parts>
using Iq2Coding = ByteCoding<43, kHasVnni ? Parts : 2, OctetOrder, kHasVnni ? 127 : 95>;

// IQ2_XXS and IQ3_XXS have a word for each group, with seven signs for each octet and then the scale.
FITSERVE_INLINE Shorts signs_beside_scale(Words word, int part, int half) {
    return even_signs(two_fields<7>(word, 14 * part), half);
}

// IQ2_S and IQ3_S have a word of signs for each group.
FITSERVE_INLINE Shorts plain_signs(Words word, int part, int half) {
    return spread_signs(two_bytes(word, 2 * part) >> 4 * half & 15);
}

// Item `index` of a field of words, whose items have `Bits` bits. It lies in the low bits.
template <class Of, int Bits>
FITSERVE_INLINE Words item(const uint8_t* block, unsigned index, int vector) {
    return words<Of>(block, index * Bits / 32, vector) >> index * Bits % 32;
}

struct Iq3Xxs : CodebookType<Iq3Xxs> {
    using Scale = Field<0, uint16_t>;
    using Indices = Field<2, uint32_t, 16>;
    using SignsAndScales = Field<66, uint32_t, 8>;
    using Block = Layout<256, Scale, Indices, SignsAndScales>;
    static constexpr auto kType = ggml::Type::iq3_xxs;
    static constexpr int kEntries = 256, kEntryWeights = 4, kOffset = 32;
    static constexpr float kUnit = 0.5F;
    // The levels reach 31, so shorts hold the sums of only half a group.
    using Coding = ByteCoding<kOffset, kHasVnni ? 1 : 2, OctetOrder>;

    static void write_entry(int index, uint8_t* plain) {
        store(plain, kHalfOne);
        plain[2] = index;
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int half, int vector) {
        return Shorts(words<Indices>(block, 2 * group + part, vector)) >> 8 * half & 255;
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int part, int half, int vector) {
        return signs_beside_scale(words<SignsAndScales>(block, group, vector), part, half);
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int /*part*/, int vector) {
        return words<SignsAndScales>(block, group, vector) >> 28;
    }
};

struct Iq3S : CodebookType<Iq3S> {
    using Scale = Field<0, uint16_t>;
    using Indices = Field<2, uint32_t, 16>;
    using NinthBits = Field<66, uint32_t, 2>;
    using Signs = Field<74, uint32_t, 8>;
    using Scales = Field<106, uint32_t>;
    using Block = Layout<256, Scale, Indices, NinthBits, Signs, Scales>;
    static constexpr auto kType = ggml::Type::iq3_s;
    static constexpr int kEntries = 512, kEntryWeights = 4, kOffset = 16;
    static constexpr float kUnit = 1;
    using Coding = ByteCoding<kOffset, 1, OctetOrder>;

    static void write_entry(int index, uint8_t* plain) {
        store(plain, kHalfOne);
        plain[2] = index;
        plain[66] = index >> 8;
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int half, int vector) {
        const Shorts ninth = two_fields<2>(item<NinthBits, 8>(block, group, vector), 4 * part) << (8 - half) & 256;
        return (Shorts(words<Indices>(block, 2 * group + part, vector)) >> 8 * half & 255) | ninth;
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int part, int half, int vector) {
        return plain_signs(words<Signs>(block, group, vector), part, half);
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int /*part*/, int vector) {
        return item<Scales, 4>(block, group, vector) & 15;
    }
};

struct Iq2Xxs : CodebookType<Iq2Xxs> {
    using Scale = Field<0, uint16_t>;
    // For each group a word of indices, and one of signs and scale.
    using Groups = Field<2, uint32_t, 16>;
    using Block = Layout<256, Scale, Groups>;
    static constexpr auto kType = ggml::Type::iq2_xxs;
    static constexpr int kEntries = 256, kEntryWeights = 8, kOffset = 43;
    static constexpr float kUnit = 0.125F;
    using Coding = Iq2Coding<1>;

    static void write_entry(int index, uint8_t* plain) {
        store(plain, kHalfOne);
        plain[2] = index;
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int /*half*/, int vector) {
        return two_bytes(words<Groups>(block, 2 * group, vector), 2 * part);
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int part, int half, int vector) {
        return signs_beside_scale(words<Groups>(block, 2 * group + 1, vector), part, half);
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int /*part*/, int vector) {
        return words<Groups>(block, 2 * group + 1, vector) >> 28;
    }
};

struct Iq2Xs : CodebookType<Iq2Xs> {
    using Scale = Field<0, uint16_t>;
    // A short for each: nine bits of index, and seven signs.
    using Octets = Field<2, uint32_t, 16>;
    using Scales = Field<66, uint32_t, 2>;
    using Block = Layout<256, Scale, Octets, Scales>;
    static constexpr auto kType = ggml::Type::iq2_xs;
    static constexpr int kEntries = 512, kEntryWeights = 8, kOffset = 43;
    static constexpr float kUnit = 0.125F;
    using Coding = Iq2Coding<2>;

    static void write_entry(int index, uint8_t* plain) {
        store(plain, kHalfOne);
        store(plain + 2, static_cast<uint16_t>(index));
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int /*half*/, int vector) {
        return Shorts(words<Octets>(block, 2 * group + part, vector)) & 511;
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int part, int half, int vector) {
        return even_signs(Shorts(words<Octets>(block, 2 * group + part, vector)) >> 9, half);
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int part, int vector) {
        return item<Scales, 8>(block, group, vector) >> 4 * part & 15;
    }
};

struct Iq2S : CodebookType<Iq2S> {
    using Scale = Field<0, uint16_t>;
    using Indices = Field<2, uint32_t, 8>;
    using Signs = Field<34, uint32_t, 8>;
    using HighBits = Field<66, uint32_t, 2>;
    using Scales = Field<74, uint32_t, 2>;
    using Block = Layout<256, Scale, Indices, Signs, HighBits, Scales>;
    static constexpr auto kType = ggml::Type::iq2_s;
    static constexpr int kEntries = 1024, kEntryWeights = 8, kOffset = 43;
    static constexpr float kUnit = 0.125F;
    using Coding = Iq2Coding<2>;

    static void write_entry(int index, uint8_t* plain) {
        store(plain, kHalfOne);
        plain[2] = index;
        plain[66] = index >> 8;
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int /*half*/, int vector) {
        const Shorts high = two_fields<2>(item<HighBits, 8>(block, group, vector), 4 * part);
        return two_bytes(words<Indices>(block, group, vector), 2 * part) | high << 8;
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int part, int half, int vector) {
        return plain_signs(words<Signs>(block, group, vector), part, half);
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int part, int vector) {
        return item<Scales, 8>(block, group, vector) >> 4 * part & 15;
    }
};

// An IQ1 weight is -1, 0 or 1, plus or minus an eighth. The sign is that eighth's.
struct Iq1Levels {
    static constexpr int kEntries = 2048, kEntryWeights = 8, kOffset = 16;
    static constexpr float kUnit = 0.125F;
};

struct Iq1S : CodebookType<Iq1S>, Iq1Levels {
    using Scale = Field<0, uint16_t>;
    using Indices = Field<2, uint32_t, 8>;
    // A short for each group: three more bits of each index, three of the scale, and the sign.
    using Rest = Field<34, uint32_t, 4>;
    using Block = Layout<256, Scale, Indices, Rest>;
    static constexpr auto kType = ggml::Type::iq1_s;
    using Coding = ByteCoding<kOffset, 1, OctetOrder>;

    static int with_sign(int level) { return level - 2; }

    static void write_entry(int index, uint8_t* plain) {
        store(plain, kHalfOne);
        plain[2] = index;
        plain[34] = index >> 8;
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int /*half*/, int vector) {
        const Shorts high = two_fields<3>(item<Rest, 16>(block, group, vector), 6 * part);
        return two_bytes(words<Indices>(block, group, vector), 2 * part) | high << 8;
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int /*part*/, int /*half*/, int vector) {
        return Shorts(Ints(item<Rest, 16>(block, group, vector) << 16) >> 31) & kSignBits;
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int /*part*/, int vector) {
        return item<Rest, 16>(block, group, vector) >> 12 & 7;
    }
};

struct Iq1M : CodebookType<Iq1M>, Iq1Levels {
    using Indices = Field<0, uint32_t, 8>;
    // A nibble for each octet: three more bits of its index, and its sign.
    using Rest = Field<32, uint32_t, 4>;
    // A short for two groups: three bits for each part's scale, and a nibble of the block's, which is a half.
    using Scales = Field<48, uint32_t, 2>;
    using Block = Layout<256, Indices, Rest, Scales>;
    static constexpr auto kType = ggml::Type::iq1_m;
    using Coding = ByteCoding<kOffset, 2, OctetOrder>;

    static int with_sign(int level) { return level - 2; }

    static void write_entry(int index, uint8_t* plain) {
        for (int at = 0; at < 4; ++at) plain[49 + 2 * at] = (kHalfOne >> 4 * at & 15) << 4;
        plain[0] = index;
        plain[32] = index >> 8;
    }

    FITSERVE_INLINE static Shorts rest(const uint8_t* block, int group, int part, int vector) {
        return two_fields<4>(item<Rest, 16>(block, group, vector), 8 * part);
    }

    FITSERVE_INLINE static Shorts indices(const uint8_t* block, int group, int part, int /*half*/, int vector) {
        return two_bytes(words<Indices>(block, group, vector), 2 * part) | (rest(block, group, part, vector) & 7) << 8;
    }

    FITSERVE_INLINE static Shorts signs(const uint8_t* block, int group, int part, int /*half*/, int vector) {
        return times(rest(block, group, part, vector) & 8, 0x1111);
    }

    FITSERVE_INLINE static Words scale_bits(const uint8_t* block, int group, int part, int vector) {
        return item<Scales, 16>(block, group / 2, vector) >> (group % 2 * 6 + 3 * part) & 7;
    }

    FITSERVE_INLINE static Floats block_scale(const uint8_t* block, int vector) {
        const Words nibbles =
            (words<Scales>(block, 0, vector) >> 12 & 0x000F000F) | (words<Scales>(block, 1, vector) >> 4 & 0x0F000F00);
        using Halves = uint16_t __attribute__((vector_size(kVectorBytes / 2)));
        const auto halves = __builtin_convertvector(nibbles | nibbles >> 12, Halves);
        return load_f16(&halves);
    }
};

}  // namespace fitserve::types
