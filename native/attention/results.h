// What a job leaves for a row: the online softmax's state. Finished at once, or merged with other jobs'.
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

class Results {
  public:
    Results(const Operands& operands, uint8_t* slots) : operands_(operands), slots_(reinterpret_cast<float*>(slots)) {}

    static size_t slot_bytes(const Operands& operands) { return operands.heads * row_floats(operands) * sizeof(float); }

    // For the job's query number `at`. Its values lie `stride` floats apart.
    FITSERVE_INLINE void put(const AttentionJob& job, int at, int head, Softmax softmax, const float* values,
                             size_t stride) const {
        const bool is_final = job.first_slot == AttentionJob::kFinal;
        const int size = operands_.value_size;
        float* to = is_final ? operands_.out_row(job.segment->queries[at], head) : slot_row(job.first_slot + at, head);
        const float factor = is_final ? normaliser(softmax, head) : 1;
        for (int dimension = 0; dimension < size; ++dimension) to[dimension] = values[dimension * stride] * factor;
        if (!is_final) store(to + size, softmax);
    }

    void merge(const AttentionPlan::Merge& merge, int head) const {
        const int size = operands_.value_size;
        Softmax all;
        for (const int32_t slot : merge.slots) all.highest = std::max(all.highest, slot_row(slot, head)[size]);
        float* out = operands_.out_row(merge.query, head);
        std::fill_n(out, size, 0.0F);
        for (const int32_t slot : merge.slots) {
            const float* part = slot_row(slot, head);
            const Floats weight = exponential(splat(part[size] - all.highest));
            all.total += weight[0] * part[size + 1];
            for (int at = 0; at < size; at += kLanes)
                store(out + at, load<Floats>(out + at) + load<Floats>(part + at) * weight);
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
