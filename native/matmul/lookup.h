// ggml's GET_ROWS on a repacked matrix: the tokens' embeddings.
#pragma once

#include <memory>

#include "graph/step.h"

namespace fitserve {

bool is_lookup(const ggml::Tensor& node);

std::unique_ptr<Step> lookup_step(const ggml::Tensor& node);

}  // namespace fitserve
