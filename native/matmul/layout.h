// Interleaving ggml's blocks into panels, and back. Every bit keeps a place, so nothing is lost.
//
// Weights that were not repacked as they loaded are packed for every product, so packing must be quick.
#pragma once

#include <algorithm>
#include <type_traits>

#include "graph/team.h"
#include "matmul/format.h"
#include "simd/integers.h"

namespace fitserve {

// Rows in ggml's layout that are packed together.
struct PlainRows {
    static constexpr int kRows = sizeof(EightWords) / sizeof(uint32_t);

    // The last row stands in for those that are missing.
    FITSERVE_INLINE PlainRows(const PlainPanel& panel, int first) : first(first) {
        FITSERVE_UNROLL
        for (int row = 0; row < kRows; ++row)
            starts[row] = panel.first + std::min(first + row, panel.rows - 1) * panel.row_stride;
    }

    const uint8_t* starts[kRows];
    int first;
};

struct SameBits {
    template <class Word>
    FITSERVE_INLINE static Word apply(Word word) {
        return word;
    }
};

// Exchanges the bits in `Mask` with those `Distance` higher, and then does `Next`. Twice changes nothing.
template <uint32_t Mask, int Distance, class Next = SameBits>
struct SwappedBits {
    template <class Word>
    FITSERVE_INLINE static Word apply(Word word) {
        const Word differing = (word ^ word >> Distance) & Mask;
        return Next::apply(word ^ differing ^ differing << Distance);
    }
};

// `Count` values of type `Unit`, from byte `Offset` of a block. In a panel's block, each value is
// followed by the same one of the other rows. `Bits` moves a word's bits to where a kernel wants them.
template <int Offset, class Unit, int Count = 1, class Bits = SameBits>
struct Field {
    static constexpr size_t kBytes = Count * sizeof(Unit);

    FITSERVE_INLINE static const uint8_t* in(const uint8_t* block, int index, int vector) {
        return block + place(index, vector * kLanes);
    }

    // The plain block lies `start` bytes into each row.
    FITSERVE_INLINE static void pack(const PlainRows& plain, size_t start, uint8_t* block) {
        constexpr int kInWord = 4 / sizeof(Unit);
        constexpr int kTransposed = sizeof(Unit) > 1 ? Count - Count % (4 * kInWord) : 0;
        block += place(0, plain.first);
        start += Offset;
        for (int at = 0; at < kTransposed; at += 4 * kInWord) {
            EightWords words[4];
            transpose_words(plain.starts, start + at * sizeof(Unit), words);
            FITSERVE_UNROLL
            for (int word = 0; word < 4; ++word) put(words[word], block + (at + word * kInWord) * kUnitStride);
        }
        for (int at = kTransposed; at < Count; ++at) {
            uint8_t* to = block + at * kUnitStride;
            FITSERVE_UNROLL
            for (int row = 0; row < PlainRows::kRows; ++row) {
                store(to + row * sizeof(Unit), load<Unit>(plain.starts[row] + start + at * sizeof(Unit)));
            }
            if constexpr (!std::is_same_v<Bits, SameBits>) put(load<EightWords>(to), to);
        }
    }

    FITSERVE_INLINE static void unpack(const uint8_t* block, int row, uint8_t* plain) {
        for (int at = 0; at < Count; ++at) {
            store(plain + Offset + at * sizeof(Unit), Bits::apply(load<Unit>(block + place(at, row))));
        }
    }

  private:
    static constexpr size_t kUnitStride = sizeof(Unit) * kPanelRows;

    static constexpr size_t place(int index, int row) {
        return Offset * kPanelRows + index * kUnitStride + row * sizeof(Unit);
    }

    FITSERVE_INLINE static void put(EightWords words, uint8_t* to) {
        if constexpr (sizeof(Unit) == sizeof(uint32_t)) return store(to, Bits::apply(words));
        store_shorts_apart(words, to, to + kUnitStride);
    }
};

// A block of `Columns` weights that is made of these fields.
template <int Columns, class... Fields>
struct Layout {
    static constexpr int kColumns = Columns;
    static constexpr size_t kRowBytes = (Fields::kBytes + ...);
    static constexpr size_t kBlockBytes = kRowBytes * kPanelRows;

    static void pack(PlainPanel from, int64_t columns, uint8_t* panel) {
        constexpr size_t kBytesAtOnce = kRowBytes * PlainRows::kRows;
        const uint8_t* ahead = from.ahead;
        for (int first = 0; first < kPanelRows; first += PlainRows::kRows) {
            const PlainRows plain(from, first);
            for (int64_t block = 0; block < columns / Columns; ++block, ahead += kBytesAtOnce) {
                for (size_t line = 0; line < kBytesAtOnce; line += kCacheLine) prefetch(ahead + line);
                (Fields::pack(plain, block * kRowBytes, panel + block * kBlockBytes), ...);
            }
        }
    }

    static void unpack_row(const uint8_t* panel, int row, int64_t columns, uint8_t* to) {
        for (int64_t block = 0; block < columns / Columns; ++block) {
            (Fields::unpack(panel + block * kBlockBytes, row, to + block * kRowBytes), ...);
        }
    }
};

}  // namespace fitserve
