// What a job leaves for a row: sums that are weighted by a softmax. Finished at once, or merged with other jobs'.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/plan.h"
#include "simd/math.h"

namespace fitserve {

// The highest score before any is seen. It is finite, so that differences from it are never NaN.
constexpr float kNoScore = std::numeric_limits<float>::lowest();

struct Softmax {
    // `total`, and the values that go with it, are sums weighted by e^(score - highest).
    float highest = kNoScore;
    float total = 0;
};

// Adds a stretch's sums to those of all earlier ones. A stretch of which nothing is seen changes no bit.
class Merger {
  public:
    FITSERVE_INLINE Merger(Floats earlier_highest, Floats later_highest)
        : highest(larger(earlier_highest, later_highest)),
          earlier_(exponential(earlier_highest - highest)),
          later_(exponential(later_highest - highest)) {}

    FITSERVE_INLINE Floats operator()(Floats earlier, Floats later) const {
        return fused(later, later_, earlier * earlier_);
    }

    const Floats highest;

  private:
    Floats earlier_, later_;
};

// For one row, whose `size` values lie side by side.
FITSERVE_INLINE void merge_row(Softmax& all, float* sums, Softmax later, const float* later_sums, size_t size) {
    const Merger merged(splat(all.highest), splat(later.highest));
    all = {merged.highest[0], merged(splat(all.total), splat(later.total))[0]};
    for (size_t at = 0; at < size; at += kLanes) {
        store(sums + at, merged(load<Floats>(sums + at), load<Floats>(later_sums + at)));
    }
}

class Results {
  public:
    Results(const Operands& operands, uint8_t* slots) : operands_(operands), slots_(reinterpret_cast<float*>(slots)) {}

    static size_t slot_bytes(const Operands& operands) { return operands.heads * row_floats(operands) * sizeof(float); }

    // The job's result number `result`, for its segment's query number `at`. Its values lie `stride` floats apart.
    FITSERVE_INLINE void put(const AttentionJob& job, int result, int at, int head, Softmax softmax,
                             const float* values, size_t stride) const {
        const std::vector<int32_t>& queries = job.segment->queries;
        const bool is_final = job.first_slot == AttentionJob::kFinal;
        const int size = operands_.value_size;
        float* to = is_final ? operands_.out_row(queries[at], head)
                             : slot_row(job.first_slot + result * queries.size() + at, head);
        const float factor = is_final ? normaliser(softmax, head) : 1;
        if (stride == 1) {
            for (int each = 0; each < size; each += kLanes) store(to + each, load<Floats>(values + each) * factor);
        } else {
            for (int each = 0; each < size; ++each) to[each] = values[each * stride] * factor;
        }
        if (!is_final) store(to + size, softmax);
    }

    void merge(const AttentionPlan::Merge& merge, int head) const {
        const int size = operands_.value_size;
        float* out = operands_.out_row(merge.query, head);
        const float* first = slot_row(merge.slots[0], head);
        std::copy_n(first, size, out);
        auto all = load<Softmax>(first + size);
        for (size_t at = 1; at < merge.slots.size(); ++at) {
            const float* later = slot_row(merge.slots[at], head);
            merge_row(all, out, load<Softmax>(later + size), later, size);
        }
        const float factor = normaliser(all, head);
        for (int at = 0; at < size; at += kLanes) store(out + at, load<Floats>(out + at) * factor);
    }

  private:
    static size_t row_floats(const Operands& operands) { return operands.value_size + sizeof(Softmax) / sizeof(float); }

    float* slot_row(size_t slot, int head) const {
        return slots_ + (slot * operands_.heads + head) * row_floats(operands_);
    }

    // A sink is one more score, whose value is zero. A row that sees nothing is zero.
    float normaliser(Softmax softmax, int head) const {
        if (softmax.total == 0) return 0;
        const ggml::Tensor* sinks = operands_.sinks;
        return 1 / (softmax.total + (sinks != nullptr ? std::exp(sinks->at<float>(0)[head] - softmax.highest) : 0));
    }

    const Operands& operands_;
    float* slots_;
};

FITSERVE_INLINE Floats capped(Floats scores, float soft_cap) {
    return soft_cap != 0 ? soft_cap * hyperbolic_tangent(scores) : scores;
}

}  // namespace fitserve
