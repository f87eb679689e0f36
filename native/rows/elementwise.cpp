// Sums, products, norms, activations, and storing keys and values as halves.
#include <cmath>

#include "rows/row_op.h"
#include "simd/math.h"

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

template <class Row>
class EachRow final : public RowOp {
  public:
    EachRow(const Tensor& node, Row row) : RowOp(node, units_of(*node.src[0])), row_(row) {}

    void compute(int64_t first_unit, int64_t end_unit) override {
        for_each_row(*node.src[0], first_unit, end_unit, row_);
    }

  private:
    Row row_;
};

template <class Row>
std::unique_ptr<RowOp> each_row(const Tensor& node, Row row) {
    return std::make_unique<EachRow<Row>>(node, row);
}

// Rows are whole vectors. Other widths are rare, and go to llama.cpp.
template <class Function, class... Inputs>
FITSERVE_INLINE void map(int64_t count, float* out, Function function, const Inputs*... inputs) {
    for (int64_t at = 0; at < count; at += kLanes) store(out + at, function(load<Floats>(inputs + at)...));
}

template <class Function>
std::unique_ptr<RowOp> binary(const Tensor& node, Function function) {
    const Tensor& right = *node.src[1];
    if (!right.has_float_rows() || right.ne[0] != node.ne[0]) return nullptr;
    return each_row(node, [&node, &right, function](int64_t i1, int64_t i2) {
        const auto repeat = [](int64_t index, int64_t size) {
            return index < size ? index : size == 1 ? 0 : index % size;
        };
        map(node.ne[0], node.at<float>(i1, i2), function, node.src[0]->at<float>(i1, i2),
            right.at<float>(repeat(i1, right.ne[1]), repeat(i2, right.ne[2])));
    });
}

template <class Function>
std::unique_ptr<RowOp> unary(const Tensor& node, Function function) {
    return each_row(node, [&node, function](int64_t i1, int64_t i2) {
        map(node.ne[0], node.at<float>(i1, i2), function, node.src[0]->at<float>(i1, i2));
    });
}

// The gate and what it scales are two tensors, or the halves of one, in either order.
template <class Function>
std::unique_ptr<RowOp> gated_unit(const Tensor& node, Function activation) {
    const Tensor* second = node.src[1];
    if (second != nullptr && !second->has_float_rows()) return nullptr;
    return each_row(node, [&node, second, activation](int64_t i1, int64_t i2) {
        const int64_t count = node.ne[0];
        const float* gate = node.src[0]->at<float>(i1, i2);
        const float* up = second != nullptr ? second->at<float>(i1, i2) : gate + count;
        if (second == nullptr && node.op_params[1] != 0) std::swap(gate, up);
        map(count, node.at<float>(i1, i2), [=](Floats x, Floats y) { return activation(x) * y; }, gate, up);
    });
}

template <class Term>
FITSERVE_INLINE float mean_of(int64_t count, const float* row, Term term) {
    // Two sums, to halve the chain of additions that wait for each other.
    Floats even{};
    Floats odd{};
    for (int64_t at = 0; at < count; at += kLanes) {
        even += term(load<Floats>(row + at));
        std::swap(even, odd);
    }
    return sum_across(even + odd) / static_cast<float>(count);
}

std::unique_ptr<RowOp> norm(const Tensor& node, bool centres) {
    return each_row(node, [&node, centres](int64_t i1, int64_t i2) {
        const int64_t count = node.ne[0];
        const float* row = node.src[0]->at<float>(i1, i2);
        const float mean = centres ? mean_of(count, row, [](Floats x) { return x; }) : 0;
        const float variance = mean_of(count, row, [=](Floats x) { return (x - mean) * (x - mean); });
        const float scale = 1 / std::sqrt(variance + node.float_param(0));
        map(count, node.at<float>(i1, i2), [=](Floats x) { return (x - mean) * scale; }, row);
    });
}

FITSERVE_INLINE void narrow(int64_t count, const float* from, uint16_t* to) {
    for (int64_t at = 0; at < count; at += kLanes) store_f16(to + at, load<Floats>(from + at));
}

std::unique_ptr<RowOp> narrowing_op(const Tensor& node, Op op) {
    const Tensor& source = *node.src[0];
    if (op == Op::cpy && std::ranges::equal(source.ne, node.ne)) {
        return each_row(node, [&node, &source](int64_t i1, int64_t i2) {
            narrow(node.ne[0], source.at<float>(i1, i2), node.at<uint16_t>(i1, i2));
        });
    }
    if (op != Op::set_rows || source.ne[2] != 1 || node.src[1]->type != ggml::Type::i64) return nullptr;
    return each_row(node, [&node, &source](int64_t i1, int64_t /*i2*/) {
        const Tensor& cells = *node.src[1];
        const auto cell = load<int64_t>(cells.at(0) + i1 * cells.nb[0]);
        if (cell >= 0 && cell < node.ne[1]) narrow(node.ne[0], source.at<float>(i1), node.at<uint16_t>(cell));
    });
}

constexpr auto kSilu = [](Floats x) { return gated(x, x); };

// The tanh form, which llama.cpp reads from a table of halves.
constexpr auto kGelu = [](Floats x) {
    constexpr float kTwiceRootOfTwoOverPi = 1.59576912F;
    return gated(x, kTwiceRootOfTwoOverPi * x * (1.0F + 0.044715F * x * x));
};

}  // namespace

std::unique_ptr<RowOp> elementwise_op(const Tensor& node) {
    const Op op = ggml::op_of(node);
    if (op == Op::other || !node.src[0]->has_float_rows() || node.ne[3] != 1 || node.ne[0] % kLanes != 0)
        return nullptr;
    if (node.type == ggml::Type::f16 && node.nb[0] == sizeof(uint16_t)) return narrowing_op(node, op);
    if (!node.has_float_rows()) return nullptr;
    switch (op) {
        case Op::add:
            return binary(node, std::plus{});
        case Op::mul:
            return binary(node, std::multiplies{});
        case Op::norm:
        case Op::rms_norm:
            return norm(node, op == Op::norm);
        case Op::silu:
            return unary(node, kSilu);
        case Op::gelu:
            return unary(node, kGelu);
        case Op::swiglu:
            return gated_unit(node, kSilu);
        case Op::geglu:
            return gated_unit(node, kGelu);
        default:
            return nullptr;
    }
}

}  // namespace fitserve
