// Arithmetic, norms, activations and gated units.
#include <cmath>
#include <functional>

#include "rows/sums.h"

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

// The right operand is repeated to the left one's shape. Its rows are as wide, or hold one value.
template <class Function>
std::unique_ptr<RowOp> binary(const Tensor& node, Function function) {
    const Tensor& right = *node.src[1];
    if (!right.has_float_rows() || (right.ne[0] != node.ne[0] && right.ne[0] != 1)) return nullptr;
    const RowOperands operands{in_step(&node), in_step(node.src[0]), RowOperand{&right, right.rows() == node.rows()}};
    return each_row(node, operands, [&node, &right, function](RowIndex row) {
        const auto repeat = [](int64_t index, int64_t size) {
            return index < size ? index : size == 1 ? 0 : index % size;
        };
        const float* left = row.in(*node.src[0]);
        const float* other =
            right.at<float>(repeat(row.i1, right.ne[1]), repeat(row.i2, right.ne[2]), repeat(row.i3, right.ne[3]));
        if (right.ne[0] > 1) return map_row(node.ne[0], row.in(node), function, left, other);
        const Floats value = splat(*other);
        map_row(node.ne[0], row.in(node), [=](Floats x) { return function(x, value); }, left);
    });
}

template <class Function>
std::unique_ptr<RowOp> unary(const Tensor& node, Function function) {
    return each_row(
        node, [&node, function](RowIndex row) { map_row(node.ne[0], row.in(node), function, row.in(*node.src[0])); });
}

// The gate and what it scales are two tensors, or the halves of one, in either order.
template <class Function>
std::unique_ptr<RowOp> gated_unit(const Tensor& node, Function function) {
    const Tensor* second = node.src[1];
    if (second != nullptr && !second->has_float_rows()) return nullptr;
    const RowOperands operands{in_step(&node), in_step(node.src[0]), in_step(second)};
    return each_row(node, operands, [&node, second, function](RowIndex row) {
        const float* gate = row.in(*node.src[0]);
        const float* up = second != nullptr ? row.in(*second) : gate + node.ne[0];
        if (second == nullptr && node.op_params[1] != 0) std::swap(gate, up);
        map_row(node.ne[0], row.in(node), function, gate, up);
    });
}

std::unique_ptr<RowOp> norm(const Tensor& node, bool centres) {
    return each_row(node, [&node, centres](RowIndex row) {
        const int64_t count = node.ne[0];
        const auto size = static_cast<float>(count);
        const float* values = row.in(*node.src[0]);
        const float mean = centres ? sum_of(count, values) / size : 0;
        const float variance = sum_of(count, values, [=](Floats x) { return (x - mean) * (x - mean); }) / size;
        const float scale = 1 / std::sqrt(variance + node.float_param(0));
        map_row(count, row.in(node), [=](Floats x) { return (x - mean) * scale; }, values);
    });
}

FITSERVE_INLINE Floats silu(Floats x) { return gated(x, x); }

// The tanh form, which llama.cpp reads from a table of halves.
FITSERVE_INLINE Floats gelu(Floats x) {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
    return gated(x, kTwiceRootOfTwoOverPi * x * fused(0.044715F * x, x, 1.0F));
}

FITSERVE_INLINE Floats clamped(Floats x, float least, float most) {
    return larger(splat(least), smaller(splat(most), x));
}

}  // namespace

std::unique_ptr<RowOp> elementwise_op(const Tensor& node) {
    if (!node.has_float_rows()) return nullptr;
    const Op op = ggml::op_of(node);
    switch (op) {
        case Op::add:
            return binary(node, std::plus{});
        case Op::mul:
            return binary(node, std::multiplies{});
        case Op::div:
            return binary(node, std::divides{});
        case Op::scale:
            return unary(node, [by = node.float_param(0), bias = node.float_param(1)](Floats x) {
                return fused(x, splat(by), bias);
            });
        case Op::clamp:
            return unary(node, [least = node.float_param(0), most = node.float_param(1)](Floats x) {
                return clamped(x, least, most);
            });
        case Op::norm:
        case Op::rms_norm:
            return norm(node, op == Op::norm);
        case Op::silu:
            return unary(node, [](Floats x) { return silu(x); });
        case Op::gelu:
            return unary(node, [](Floats x) { return gelu(x); });
        case Op::sigmoid:
            return unary(node, [](Floats x) { return gated(splat(1), x); });
        case Op::tanh:
            return unary(node, [](Floats x) { return hyperbolic_tangent(x); });
        case Op::softplus:
            return each_row(node, [&node](RowIndex row) {
                const float* values = row.in(*node.src[0]);
                std::transform(values, values + node.ne[0], row.in(node), softplus);
            });
        case Op::swiglu:
            return gated_unit(node, [](Floats gate, Floats up) { return silu(gate) * up; });
        case Op::geglu:
            return gated_unit(node, [](Floats gate, Floats up) { return gelu(gate) * up; });
        case Op::swiglu_oai:
            return gated_unit(node, [slope = node.float_param(2), limit = node.float_param(3)](Floats gate, Floats up) {
                const Floats capped = smaller(splat(limit), gate);
                return gated(capped, slope * capped) * (clamped(up, -limit, limit) + 1.0F);
            });
        default:
            return nullptr;
    }
}

}  // namespace fitserve
