// What a mixture of experts does to choose a token's experts, and to add their biases.
#include <functional>

#include "rows/sums.h"

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

// Ranking compares every pair of values, which beats sorting up to about this many.
constexpr int64_t kMostRanked = 1024;

std::unique_ptr<RowOp> soft_max(const Tensor& node) {
    // With a mask or sinks, it is part of attention.
    if (node.src[1] != nullptr || node.src[2] != nullptr) return nullptr;
    return each_row(node, [&node](RowIndex row) {
        const int64_t count = node.ne[0];
        const float scale = node.float_param(0);
        float* out = row.in(node);
        map_row(count, out, [=](Floats x) { return x * scale; }, row.in(*node.src[0]));
        const int64_t whole = count - count % kLanes;
        Floats most = load_part(out + whole, count - whole, -kInfinity);
        for (int64_t at = 0; at < whole; at += kLanes) most = larger(most, load<Floats>(out + at));
        const float top = max_across(most);
        map_row(count, out, [=](Floats x) { return exponential(x - top); }, out);
        const float share = 1 / sum_of(count, out);
        map_row(count, out, [=](Floats x) { return x * share; }, out);
    });
}

// Integers in the order of the floats, with a place for NaN too, so that the ranks are always a permutation.
// The least integer is left free.
FITSERVE_INLINE Floats sort_keys(Floats values) {
    const auto bits = Ints(values + 0.0F);
    return Floats(bits < 0 ? -(bits & INT32_MAX) : bits);
}

// A value's rank is the number of those that are larger, or equal and earlier.
void rank_descending(int32_t count, const int32_t* keys, int32_t* order) {
    for (int32_t first = 0; first < count; first += kLanes) {
        const int32_t end = std::min(first + kLanes, count);
        auto bar = Ints(load_part(reinterpret_cast<const float*>(keys + first), end - first)) - 1;
        Ints ranks{};
        for (int32_t other = 0; other < first; ++other) ranks -= keys[other] > bar;
        Ints places;
        for (int lane = 0; lane < kLanes; ++lane) places[lane] = first + lane;
        for (int32_t other = first; other < end; ++other) {
            bar -= places == other;
            ranks -= keys[other] > bar;
        }
        for (int32_t other = end; other < count; ++other) ranks -= keys[other] > bar;
        for (int32_t place = first; place < end; ++place) order[ranks[place - first]] = place;
    }
}

std::unique_ptr<RowOp> argsort(const Tensor& node) {
    constexpr int32_t kDescending = 1;
    if (node.op_params[0] != kDescending || node.ne[0] > kMostRanked) return nullptr;
    return each_row(node, [&node](RowIndex row) {
        int32_t keys[kMostRanked];
        map_row(
            node.ne[0], reinterpret_cast<float*>(keys), [](Floats x) { return sort_keys(x); }, row.in(*node.src[0]));
        rank_descending(static_cast<int32_t>(node.ne[0]), keys, row.in<int32_t>(node));
    });
}

// The node is [values, a token's experts, tokens]. ggml marks an unused place among the experts with -1.
std::unique_ptr<RowOp> add_expert_biases(const Tensor& node) {
    const Tensor& biases = *node.src[1];
    const Tensor& ids = *node.src[2];
    if (!biases.has_float_rows() || node.ne[3] != 1) return nullptr;
    const RowOperands operands{in_step(&node), in_step(node.src[0]), anywhere(&biases), anywhere(&ids)};
    return each_row(node, operands, [&node, &biases, &ids](RowIndex row) {
        const auto expert = load<int32_t>(ids.at(row.i2) + row.i1 * ids.nb[0]);
        const float* values = row.in(*node.src[0]);
        if (expert >= 0 && expert < biases.ne[1]) {
            map_row(node.ne[0], row.in(node), std::plus{}, values, biases.at<float>(expert));
        } else {
            std::memmove(row.in(node), values, node.ne[0] * sizeof(float));
        }
    });
}

}  // namespace

std::unique_ptr<RowOp> routing_op(const Tensor& node) {
    switch (ggml::op_of(node)) {
        case Op::soft_max:
            return soft_max(node);
        case Op::argsort:
            return argsort(node);
        case Op::sum_rows:
            return each_row(
                node, [&node](RowIndex row) { *row.in(node) = sum_of(node.src[0]->ne[0], row.in(*node.src[0])); });
        case Op::add_id:
            return add_expert_biases(node);
        default:
            return nullptr;
    }
}

}  // namespace fitserve
