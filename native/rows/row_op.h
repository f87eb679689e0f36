// The small operations between products, in which a token's rows depend on that token alone.
//
// Whether we take a node, and each value's arithmetic, follow from the operation and the width of its rows.
// The number of rows plays no part, so a row gets the same bits in every batch.
#pragma once

#include <algorithm>
#include <array>
#include <memory>

#include "ggml/abi.h"
#include "simd/isa.h"

namespace fitserve {

struct RowOperand {
    const ggml::Tensor* tensor = nullptr;
    // The n-th part of the operation's rows touches only the n-th part of the tensor, however many the parts.
    bool is_in_step = false;
};

inline RowOperand in_step(const ggml::Tensor* tensor) { return {tensor, true}; }
inline RowOperand anywhere(const ggml::Tensor* tensor) { return {tensor, false}; }

// The first is written, and the others are read.
using RowOperands = std::array<RowOperand, 4>;

class RowOp {
  public:
    RowOp(int64_t rows, const RowOperands& operands) : rows(rows), operands(operands) {}
    virtual ~RowOp() = default;

    virtual void compute(int64_t first_row, int64_t end_row) = 0;

    const int64_t rows;
    const RowOperands operands;
};

// A row's place in a tensor's three outer dimensions.
struct RowIndex {
    int64_t i1, i2, i3;

    template <class T = float>
    T* in(const ggml::Tensor& tensor) const {
        return tensor.at<T>(i1, i2, i3);
    }
};

template <class Visit>
class EachRow final : public RowOp {
  public:
    EachRow(const ggml::Tensor& shape, const RowOperands& operands, Visit visit)
        : RowOp(shape.rows(), operands), shape_(shape), visit_(visit) {}

    void compute(int64_t first_row, int64_t end_row) override {
        const int64_t* ne = shape_.ne;
        RowIndex index{first_row, 0, 0};
        if (first_row >= ne[1]) index = {first_row % ne[1], first_row / ne[1] % ne[2], first_row / ne[1] / ne[2]};
        for (int64_t row = first_row; row < end_row; ++row) {
            visit_(index);
            if (++index.i1 < ne[1]) continue;
            index = index.i2 + 1 < ne[2] ? RowIndex{0, index.i2 + 1, index.i3} : RowIndex{0, 0, index.i3 + 1};
        }
    }

  private:
    const ggml::Tensor& shape_;
    Visit visit_;
};

// An operation that calls `visit(RowIndex)` for each row of `shape`.
template <class Visit>
std::unique_ptr<RowOp> each_row(const ggml::Tensor& shape, const RowOperands& operands, Visit visit) {
    return std::make_unique<EachRow<Visit>>(shape, operands, visit);
}

// The same for a node whose row depends on the same row of its first source alone.
template <class Visit>
std::unique_ptr<RowOp> each_row(const ggml::Tensor& node, Visit visit) {
    return each_row(node, {in_step(&node), in_step(node.src[0])}, visit);
}

// Fewer values than a vector holds. The other lanes are `rest`.
inline Floats load_part(const float* from, int64_t count, float rest = 0) {
    Floats values = splat(rest);
    std::memcpy(&values, from, count * sizeof(float));
    return values;
}

// The end of a row goes through the same vector arithmetic as the rest of it.
template <class Function, class... Inputs>
FITSERVE_INLINE void map_row(int64_t count, float* out, Function function, const Inputs*... inputs) {
    int64_t at = 0;
    for (; at + kLanes <= count; at += kLanes) store(out + at, function(load<Floats>(inputs + at)...));
    if (at == count) return;
    const Floats last = function(load_part(inputs + at, count - at)...);
    std::memcpy(out + at, &last, (count - at) * sizeof(float));
}

// Each is null unless it has a kernel for this node, whose first source has rows of floats.
std::unique_ptr<RowOp> elementwise_op(const ggml::Tensor& node);
std::unique_ptr<RowOp> copy_op(const ggml::Tensor& node);
std::unique_ptr<RowOp> routing_op(const ggml::Tensor& node);

}  // namespace fitserve
