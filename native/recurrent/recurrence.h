// The gated delta rule, and Mamba-2's scan.
#pragma once

#include "graph/nodes.h"

namespace fitserve {

// Plans the steps of the recurrence that the node at `place` is, or gathers the states for. Any other node is
// left alone.
void plan_recurrence(const ggml::Graph& graph, int32_t place, PlannedSteps& planned);

}  // namespace fitserve
