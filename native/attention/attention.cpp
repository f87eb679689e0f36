#include "attention/attention.h"

#include "attention/cells.h"
#include "attention/kernels.h"

namespace fitserve {
namespace {

using ggml::Tensor;

// Rows of results that one job merges.
constexpr int64_t kMergedRows = 4;

class Attention final : public Step {
  public:
    Attention(const Operands& operands, AttentionPlan& plan, bool makes_plan)
        : operands_(operands), plan_(plan), makes_plan_(makes_plan) {}

    size_t own_bytes() const override { return std::max(few_rows_scratch(operands_), many_rows_scratch(operands_)); }

    void run(Worker& worker) override {
        // The mask may be a result of the graph, so it cannot be read earlier.
        if (makes_plan_) {
            if (worker.index == 0) plan_.make(operands_, worker.count);
            worker.barrier();
        }
        worker.reserve_shared(plan_.slots * Results::slot_bytes(operands_));
        const Results results(operands_, worker.shared());
        worker.share(std::ssize(plan_.jobs), [&](int64_t at) {
            const AttentionJob& job = plan_.jobs[at];
            const auto attend = job.rows <= kFewRows ? attend_few_rows : attend_many_rows;
            attend(operands_, job, plan_.found.sights.data(), worker.scratch(), results);
        });
        if (plan_.merges.empty()) return;
        const int64_t rows = std::ssize(plan_.merges) * operands_.heads;
        worker.share(divide_up(rows, kMergedRows), [&](int64_t job) {
            for (int64_t row = job * kMergedRows; row < std::min(rows, (job + 1) * kMergedRows); ++row) {
                results.merge(plan_.merges[row / operands_.heads], static_cast<int>(row % operands_.heads));
            }
        });
    }

  private:
    Operands operands_;
    AttentionPlan& plan_;
    bool makes_plan_;
};

bool is_readable_cache(const Tensor& cache) {
    return is_cache_type(cache.type) && cache.elements() > 0 && cache.ne[0] % std::max(kLanes, 8) == 0 &&
           cache.nb[0] == ggml::library.type_traits(cache.type)->block_bytes;
}

}  // namespace

bool is_attention(const Tensor& node) {
    if (ggml::op_of(node) != ggml::Op::flash_attn) return false;
    const Tensor &k = *node.src[1], &v = *node.src[2];
    const Tensor* mask = node.src[3];
    return node.src[0]->has_float_rows() && is_readable_cache(k) && is_readable_cache(v) && k.ne[2] == v.ne[2] &&
           (mask == nullptr || (mask->type == ggml::Type::f16 && mask->ne[2] == 1));
}

std::unique_ptr<Step> attention_step(const Tensor& node, AttentionPlans& plans) {
    const Operands operands(node);
    for (auto& [first, plan] : plans) {
        if (AttentionPlan::serves_both(first, operands)) return std::make_unique<Attention>(operands, plan, false);
    }
    return std::make_unique<Attention>(operands, plans.emplace_back(operands, AttentionPlan{}).second, true);
}

}  // namespace fitserve
