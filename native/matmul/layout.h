// Interleaving ggml's blocks into panels, and back. Every byte keeps a place, so nothing is lost.
#pragma once

#include "matmul/format.h"

namespace fitserve {

// `Count` values of type `Unit`, from byte `Offset` of a block. In a panel's block, each value is
// followed by the same one of the other rows.
template <int Offset, class Unit, int Count = 1>
struct Field {
    FITSERVE_INLINE static const uint8_t* in(const uint8_t* block, int index, int vector) {
        return block + (Offset + index * sizeof(Unit)) * kPanelRows + vector * kLanes * sizeof(Unit);
    }

    FITSERVE_INLINE static void pack(const uint8_t* plain, int row, uint8_t* block) {
        FITSERVE_UNROLL
        for (int at = 0; at < Count; ++at)
            store(block + place(at, row), load<Unit>(plain + Offset + at * sizeof(Unit)));
    }

    FITSERVE_INLINE static void unpack(const uint8_t* block, int row, uint8_t* plain) {
        for (int at = 0; at < Count; ++at)
            store(plain + Offset + at * sizeof(Unit), load<Unit>(block + place(at, row)));
    }

    static constexpr size_t place(int index, int row) {
        return (Offset + index * sizeof(Unit)) * kPanelRows + row * sizeof(Unit);
    }

    static constexpr size_t kBytes = Count * sizeof(Unit);
};

// A block of `Columns` weights that is made of these fields.
template <int Columns, class... Fields>
struct Layout {
    static constexpr int kColumns = Columns;
    static constexpr size_t kRowBytes = (Fields::kBytes + ...);
    static constexpr size_t kBlockBytes = kRowBytes * kPanelRows;

    static void pack(const uint8_t* rows, size_t row_stride, int count, int64_t columns, uint8_t* panel) {
        if (count < kPanelRows) std::memset(panel, 0, columns / Columns * kBlockBytes);
        for (int64_t block = 0; block < columns / Columns; ++block) {
            for (int row = 0; row < count; ++row) {
                (Fields::pack(rows + row * row_stride + block * kRowBytes, row, panel + block * kBlockBytes), ...);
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
