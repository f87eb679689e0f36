#include "rows/rope.h"

#include <cmath>
#include <numbers>

#include "simd/math.h"

namespace fitserve {
namespace {

using ggml::Tensor;

// Places in a node's parameters.
enum RopeParam : uint8_t {
    kDimensions = 1,
    kMode = 2,
    kHasExactRamp = 3,
    kTrainedContext = 4,
    kBase = 5,
    kScale = 6,
    kYarn = 7,
    kMagnitude = 8,
    kFastTurns = 9,
    kSlowTurns = 10,
    kSections = 11,
    kOffset = 15,
};

// Which two dimensions turn together: neighbours, or those half the rotated width apart. The multimodal modes
// pair as `kHalves` does, and give a token four positions, of which each pair follows one.
constexpr int32_t kNeighbours = 0, kHalves = 2, kAxesInSections = 8, kAxesInTurn = 40;
constexpr int kPositionAxes = 4;

int position_axis(const Tensor& node, int64_t pair) {
    const int32_t mode = node.op_params[kMode];
    if (mode != kAxesInSections && mode != kAxesInTurn) return 0;
    const int32_t* sections = node.op_params + kSections;
    int64_t place = pair % (sections[0] + sections[1] + sections[2] + sections[3]);
    if (mode == kAxesInTurn) return place / 3 < sections[place % 3] ? static_cast<int>(place % 3) : 3;
    int axis = 0;
    while (place >= sections[axis]) place -= sections[axis++];
    return axis;
}

// YaRN leaves the pairs that turn often within the trained context unscaled, and ramps down to the slow ones.
class YarnRamp {
  public:
    explicit YarnRamp(const Tensor& node) : strength_(node.float_param(kYarn)) {
        if (strength_ == 0) return;
        const auto dimensions = static_cast<float>(node.op_params[kDimensions]);
        const auto pair_turning = [&](float turns) {
            const auto context = static_cast<float>(node.op_params[kTrainedContext]);
            return dimensions * std::log(context / (turns * 2 * std::numbers::pi_v<float>)) /
                   (2 * std::log(node.float_param(kBase)));
        };
        const float fast = pair_turning(node.float_param(kFastTurns));
        const float slow = pair_turning(node.float_param(kSlowTurns));
        const bool is_exact = node.op_params[kHasExactRamp] != 0;
        start_ = std::max(0.0F, is_exact ? fast : std::floor(fast));
        length_ = std::max(0.001F, std::min(dimensions - 1, is_exact ? slow : std::ceil(slow)) - start_);
        gain = 1 + 0.1F * std::log(1 / node.float_param(kScale));
    }

    float angle(int64_t pair, float scaled, float unscaled) const {
        if (strength_ == 0) return scaled;
        const float share = strength_ * (1 - std::clamp((static_cast<float>(pair) - start_) / length_, 0.0F, 1.0F));
        return scaled * (1 - share) + unscaled * share;
    }

    float gain = 1;

  private:
    float strength_, start_ = 0, length_ = 1;
};

// Its rows are tokens.
class Rope final : public RowOp {
  public:
    Rope(const Tensor& node, RopeTable& table)
        : RowOp(node.ne[2], {in_step(&node), in_step(node.src[0]), anywhere(node.src[1]), anywhere(node.src[2])}),
          node_(node),
          table_(table),
          dimensions_(node.op_params[kDimensions]) {}

    void compute(int64_t first_row, int64_t end_row) override {
        for (int64_t token = first_row; token < end_row; ++token) {
            float* cosines = table_.factors.data() + 2 * token * dimensions_;
            if (table_.filler == &node_) fill(token, cosines, cosines + dimensions_);
            for (int64_t head = 0; head < node_.ne[1]; ++head) {
                rotate(node_.src[0]->at<float>(head, token), node_.at<float>(head, token), cosines,
                       cosines + dimensions_);
            }
        }
    }

  private:
    bool pairs_neighbours() const { return node_.op_params[kMode] == kNeighbours; }

    void fill(int64_t token, float* cosines, float* sines) const {
        const Tensor& positions = *node_.src[1];
        const Tensor* divisors = node_.src[2];
        const YarnRamp yarn(node_);
        const float magnitude = node_.float_param(kMagnitude) * yarn.gain;
        // The angles are rounded step by step as llama.cpp rounds them, since it may turn cached keys further.
        const float ratio = std::pow(node_.float_param(kBase), -2.0F / static_cast<float>(dimensions_));
        float angles[kPositionAxes] = {};
        for (int axis = 0; axis < kPositionAxes && axis * rows < positions.ne[0]; ++axis) {
            angles[axis] = static_cast<float>(positions.at<int32_t>(0)[axis * rows + token]);
        }
        for (int64_t pair = 0; pair < dimensions_ / 2; ++pair) {
            const float divisor = divisors != nullptr ? divisors->at<float>(0)[pair] : 1;
            const float unscaled = angles[position_axis(node_, pair)] / divisor;
            const float angle = yarn.angle(pair, node_.float_param(kScale) * unscaled, unscaled);
            const int64_t first = pairs_neighbours() ? 2 * pair : pair;
            const int64_t second = pairs_neighbours() ? first + 1 : first + dimensions_ / 2;
            cosines[first] = cosines[second] = std::cos(angle) * magnitude;
            sines[second] = std::sin(angle) * magnitude;
            sines[first] = -sines[second];
            for (float& each : angles) each *= ratio;
        }
    }

    void rotate(const float* from, float* to, const float* cosines, const float* sines) const {
        const int64_t offset = node_.op_params[kOffset];
        const auto turn = [&](int64_t at, Floats own, Floats partner) {
            store(to + offset + at, fused(own, load<Floats>(cosines + at), partner * load<Floats>(sines + at)));
        };
        const int64_t half = dimensions_ / 2;
        const bool neighbours = pairs_neighbours();
        for (int64_t at = 0; at < half; at += kLanes) {
            const auto low = load<Floats>(from + offset + at);
            const auto high = load<Floats>(from + offset + half + at);
            turn(at, low, neighbours ? swap_lanes<1>(low) : high);
            turn(half + at, high, neighbours ? swap_lanes<1>(high) : low);
        }
        if (from == to) return;
        std::copy_n(from, offset, to);
        std::copy(from + offset + dimensions_, from + node_.ne[0], to + offset + dimensions_);
    }

    const Tensor& node_;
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
    const bool is_known = mode == kNeighbours || mode == kHalves || mode == kAxesInSections || mode == kAxesInTurn;
    if (!node.has_float_rows() || node.ne[3] != 1 || !is_known || dimensions % (int64_t{2} * kLanes) != 0)
        return nullptr;
    auto table = std::ranges::find_if(tables, [&](const RopeTable& each) { return turn_alike(*each.filler, node); });
    if (table == tables.end()) {
        tables.push_back({&node, std::vector<float>(2 * node.ne[2] * dimensions)});
        table = tables.end() - 1;
    }
    return std::make_unique<Rope>(node, *table);
}

}  // namespace fitserve
