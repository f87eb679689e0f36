#include "rows/rope.h"

#include <cmath>

#include "simd/math.h"

namespace fitserve {
namespace {

using ggml::Tensor;

// Places in a node's parameters.
enum RopeParam : uint8_t { kDimensions = 1, kMode = 2, kBase = 5, kScale = 6, kYarn = 7, kMagnitude = 8, kOffset = 15 };

// Which two dimensions turn together: neighbours, or those half the rotated width apart.
constexpr int32_t kNeighbours = 0, kHalves = 2;

class Rope final : public RowOp {
  public:
    Rope(const Tensor& node, RopeTable& table)
        : RowOp(node, node.ne[2]), table_(table), dimensions_(node.op_params[kDimensions]) {}

    void compute(int64_t first_unit, int64_t end_unit) override {
        for (int64_t token = first_unit; token < end_unit; ++token) {
            float* cosines = table_.factors.data() + 2 * token * dimensions_;
            if (table_.filler == &node) fill(token, cosines, cosines + dimensions_);
            for (int64_t head = 0; head < node.ne[1]; ++head) {
                rotate(node.src[0]->at<float>(head, token), node.at<float>(head, token), cosines,
                       cosines + dimensions_);
            }
        }
    }

  private:
    bool pairs_neighbours() const { return node.op_params[kMode] == kNeighbours; }

    void fill(int64_t token, float* cosines, float* sines) const {
        const Tensor* divisors = node.src[2];
        // The angles are rounded step by step as llama.cpp rounds them, since it may turn cached keys further.
        const float ratio = std::pow(node.float_param(kBase), -2.0F / static_cast<float>(dimensions_));
        auto unscaled = static_cast<float>(node.src[1]->at<int32_t>(0)[token]);
        for (int64_t pair = 0; pair < dimensions_ / 2; ++pair, unscaled *= ratio) {
            const float angle =
                node.float_param(kScale) * (divisors != nullptr ? unscaled / divisors->at<float>(0)[pair] : unscaled);
            const int64_t first = pairs_neighbours() ? 2 * pair : pair;
            const int64_t second = pairs_neighbours() ? first + 1 : first + dimensions_ / 2;
            cosines[first] = cosines[second] = std::cos(angle) * node.float_param(kMagnitude);
            sines[second] = std::sin(angle) * node.float_param(kMagnitude);
            sines[first] = -sines[second];
        }
    }

    void rotate(const float* from, float* to, const float* cosines, const float* sines) const {
        const auto turn = [&](int64_t at, Floats own, Floats partner) {
            store(to + at, own * load<Floats>(cosines + at) + partner * load<Floats>(sines + at));
        };
        const int64_t half = dimensions_ / 2;
        const bool neighbours = pairs_neighbours();
        for (int64_t at = 0; at < half; at += kLanes) {
            const auto low = load<Floats>(from + at);
            const auto high = load<Floats>(from + half + at);
            turn(at, low, neighbours ? swap_lanes<1>(low) : high);
            turn(half + at, high, neighbours ? swap_lanes<1>(high) : low);
        }
        if (from != to) std::copy(from + dimensions_, from + node.ne[0], to + dimensions_);
    }

    RopeTable& table_;
    int64_t dimensions_;
};

// Each layer has a tensor of its own for the divisors, but they all lie at one address.
bool turn_alike(const Tensor& a, const Tensor& b) {
    const auto divisors = [](const Tensor& node) { return node.src[2] != nullptr ? node.src[2]->data : nullptr; };
    return a.src[1] == b.src[1] && divisors(a) == divisors(b) && a.ne[2] == b.ne[2] &&
           std::ranges::equal(a.op_params, b.op_params);
}

}  // namespace

std::unique_ptr<RowOp> rope_op(const Tensor& node, RopeTables& tables) {
    const int32_t mode = node.op_params[kMode];
    const int64_t dimensions = node.op_params[kDimensions];
    if (!node.has_float_rows() || !node.src[0]->has_float_rows() || node.ne[3] != 1 ||
        (mode != kNeighbours && mode != kHalves) || node.float_param(kYarn) != 0 || node.op_params[kOffset] != 0 ||
        dimensions % (int64_t{2} * kLanes) != 0) {
        return nullptr;
    }
    auto table = std::ranges::find_if(tables, [&](const RopeTable& each) { return turn_alike(*each.filler, node); });
    if (table == tables.end()) {
        tables.push_back({&node, std::vector<float>(2 * node.ne[2] * dimensions)});
        table = tables.end() - 1;
    }
    return std::make_unique<Rope>(node, *table);
}

}  // namespace fitserve
