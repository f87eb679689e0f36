// Rewrites ggml's graphs: each stretch of nodes that we have kernels for becomes one node that calls us.
// ggml still runs the result, on its threads, and computes all other nodes itself.
#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <vector>

#include "attention/attention.h"
#include "ggml/abi.h"
#include "graph/step.h"
#include "rows/rope.h"

namespace fitserve {

inline std::atomic<uint64_t> nodes_taken;

class Program {
  public:
    // The result is valid until the next call. Throws `std::bad_alloc`.
    ggml::Graph rewrite(const ggml::Graph& graph, int threads);

  private:
    struct Stretch {
        Team* team = nullptr;
        std::vector<std::unique_ptr<Step>> steps;
        ggml::Tensor node{};
    };

    void translate(const ggml::Graph& graph, int threads);
    std::unique_ptr<Step> step_for(const ggml::Tensor& node, int threads);
    Stretch& open_stretch();

    Team team_;
    std::deque<Stretch> stretches_;
    std::vector<ggml::Tensor*> nodes_;
    // What the layers of one graph have in common.
    AttentionPlans attention_plans_;
    RopeTables rope_tables_;
    // What the steps were made for. llama.cpp runs one graph again as long as batches keep their shape.
    uint64_t uid_ = 0;
    int threads_ = 0;
};

}  // namespace fitserve
