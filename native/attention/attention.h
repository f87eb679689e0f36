// ggml's FLASH_ATTN_EXT.
#pragma once

#include <deque>
#include <memory>

#include "attention/plan.h"
#include "graph/step.h"

namespace fitserve {

// A graph's plans, each with the first node that uses it.
using AttentionPlans = std::deque<std::pair<Operands, AttentionPlan>>;

bool is_attention(const ggml::Tensor& node);

std::unique_ptr<Step> attention_step(const ggml::Tensor& node, AttentionPlans& plans);

}  // namespace fitserve
