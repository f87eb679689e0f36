// The short convolution over each channel's last few tokens.
#pragma once

#include "graph/nodes.h"

namespace fitserve {

// Plans the steps of the convolution that the node at `place` is, or joins the window for. Any other node is
// left alone.
void plan_convolution(const ggml::Graph& graph, int32_t place, PlannedSteps& planned);

}  // namespace fitserve
