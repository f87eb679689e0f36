// ggml's MUL_MAT, and MUL_MAT_ID, its product with the experts that each token chose.
#pragma once

#include <memory>

#include "graph/step.h"

namespace fitserve {

bool is_product(const ggml::Tensor& node);

std::unique_ptr<Step> product_step(const ggml::Tensor& node, int threads);

}  // namespace fitserve
