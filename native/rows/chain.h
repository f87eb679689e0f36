// Fuses neighbouring row operations: a thread takes a few tokens through all of them, while their values
// are in its cache, and one barrier serves for all.
#pragma once

#include <memory>

#include "graph/step.h"
#include "rows/rope.h"

namespace fitserve {

// Null unless we have a kernel for this node.
std::unique_ptr<Step> chain_step(const ggml::Tensor& node, RopeTables& rope_tables);

}  // namespace fitserve
