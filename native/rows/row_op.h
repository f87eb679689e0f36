// The small operations between products, in which a token's rows depend on that token alone.
#pragma once

#include <algorithm>
#include <memory>

#include "ggml/abi.h"
#include "simd/isa.h"

namespace fitserve {

// A tensor is [values, tokens] or [values, heads, tokens]. Its outermost dimension counts its *units*.
class RowOp {
  public:
    RowOp(const ggml::Tensor& node, int64_t units) : node(node), units(units) {}
    virtual ~RowOp() = default;

    virtual void compute(int64_t first_unit, int64_t end_unit) = 0;

    const ggml::Tensor& node;
    const int64_t units;
};

inline int64_t units_of(const ggml::Tensor& tensor) { return tensor.ne[2] > 1 ? tensor.ne[2] : tensor.ne[1]; }

// Calls `visit(i1, i2)` for each row of these units.
template <class Visit>
FITSERVE_INLINE void for_each_row(const ggml::Tensor& tensor, int64_t first_unit, int64_t end_unit, Visit visit) {
    for (int64_t unit = first_unit; unit < end_unit; ++unit) {
        if (tensor.ne[2] == 1) {
            visit(unit, int64_t{0});
            continue;
        }
        for (int64_t row = 0; row < tensor.ne[1]; ++row) visit(row, unit);
    }
}

// Null unless we have a kernel for this node.
std::unique_ptr<RowOp> elementwise_op(const ggml::Tensor& node);

}  // namespace fitserve
