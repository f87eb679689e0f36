// The position of the token in each cell of a KV cache. A graph does not hold it: its mask only says what is seen.
#pragma once

#include <cstdint>
#include <tuple>

#include "ggml/abi.h"

namespace fitserve {

// llama.cpp's record. With multimodal positions, an image's tokens share one position and differ in this.
struct PlaceInImage {
    int32_t x, y, token;
};

// llama.cpp's own arrays, by cell. Both are null where there is no cache, as in an encoder.
struct CellPositions {
    const int32_t* positions = nullptr;
    const PlaceInImage* places = nullptr;

    bool are_known() const { return positions != nullptr; }

    // Sorts a sequence's cells as its tokens. Without a cache, the cells are the batch's tokens.
    std::tuple<int32_t, int32_t, int32_t> order(int32_t cell) const {
        if (!are_known()) return {cell, 0, 0};
        return {positions[cell], places[cell].y, places[cell].x};
    }
};

// `keys` is a view of a layer's keys.
CellPositions positions_of(const ggml::Tensor& keys);

}  // namespace fitserve
