// Questions about the nodes of a graph, for steps that change where or how an intermediate result is kept.
#pragma once

#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "ggml/abi.h"
#include "graph/step.h"

namespace fitserve {

bool computes(const ggml::Tensor& node);

// The tensor whose memory it is, or is a view of.
inline const ggml::Tensor* owner_of(const ggml::Tensor* tensor) {
    return tensor != nullptr && tensor->view_src != nullptr ? tensor->view_src : tensor;
}

// A node that computes from a result, or from a view of it.
struct Reader {
    // Places in the graph's nodes, and in that node's sources.
    int32_t place;
    int source;
};

// All readers of the node at `place`, in order. None is returned if the result may be read outside this
// graph: by the caller, or by the part of the model that another device computes.
std::optional<std::vector<Reader>> readers_of(const ggml::Graph& graph, int32_t place);

// Steps that were made ahead of their nodes' turn, as they work together. A null step drops its node.
using PlannedSteps = std::unordered_map<const ggml::Tensor*, std::unique_ptr<Step>>;

}  // namespace fitserve
