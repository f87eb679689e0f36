// Whether a node gives a token the same bits whatever the batch and the threads.
#pragma once

#include <string_view>

#include "ggml/abi.h"

namespace fitserve {

// `name` is ggml's for the node's operation. What has not been checked counts as not repeatable.
bool is_repeatable(const ggml::Tensor& node, std::string_view name);

}  // namespace fitserve
