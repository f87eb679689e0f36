// Rotary position embeddings. The sines and cosines are worked out once for all layers.
#pragma once

#include <deque>
#include <vector>

#include "rows/row_op.h"

namespace fitserve {

struct RopeTable {
    // The first node that uses it, and so fills it.
    const ggml::Tensor* filler;
    // For each token, a cosine and then a signed sine for each rotated dimension.
    std::vector<float> factors;
};

using RopeTables = std::deque<RopeTable>;

// Null unless we have a kernel for this node.
std::unique_ptr<RowOp> rope_op(const ggml::Tensor& node, RopeTables& tables);

}  // namespace fitserve
