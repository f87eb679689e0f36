#include "graph/nodes.h"

namespace fitserve {

bool computes(const ggml::Tensor& node) {
    return ggml::op_of(node) != ggml::Op::view && (node.flags & ggml::Tensor::kMustCompute) != 0 && node.elements() > 0;
}

std::optional<std::vector<Reader>> readers_of(const ggml::Graph& graph, int32_t place) {
    const ggml::Tensor* result = graph.nodes[place];
    if (result->view_src != nullptr) return std::nullopt;
    std::vector<Reader> readers;
    // ggml counted the uses of each tensor in the whole model's graph, of which this may be a part.
    int64_t unseen = 0;
    for (; place < graph.n_nodes; ++place) {
        const ggml::Tensor& node = *graph.nodes[place];
        for (int source = 0; source < static_cast<int>(std::size(node.src)); ++source) {
            if (owner_of(node.src[source]) != result) continue;
            --unseen;
            if (computes(node)) readers.push_back({place, source});
        }
        if (owner_of(&node) == result) {
            const std::optional<int32_t> uses = ggml::uses_of(graph, node);
            if (!uses || (node.flags & ggml::Tensor::kOutput) != 0) return std::nullopt;
            unseen += *uses;
        }
        if (unseen == 0) return readers;
    }
    return std::nullopt;
}

}  // namespace fitserve
