// Where a recurrent operation reads and writes its sequences' states.
//
// llama.cpp keeps a row of its cache for each sequence. Its graph gathers the batch's rows, computes new states
// into the operation's result, and stores those in the cache. It also moves the rows of idle sequences that lay
// between the batch's. Where the graph shows that nothing else sees these copies, we drop them: states are read
// from the cache, and a new state goes straight to its row unless another sequence has yet to read that row.
#pragma once

#include <optional>
#include <vector>

#include "graph/nodes.h"

namespace fitserve {

class States {
  public:
    // Sequence s starts from state `ids[s]` of `table`, or from state s without ids. `values` is [values, heads,
    // tokens, sequences]. The node's result holds as many outputs, and then the states after each of the last
    // `snapshots` tokens, the latest first.
    States(const ggml::Tensor& node, const ggml::Tensor& table, const ggml::Tensor* ids, const ggml::Tensor& values);

    // Takes over the copies round the operation at `place`, if that is safe, and drops their nodes. `start` is the
    // place of the first node that reads the cache: the gather, or the operation itself.
    bool take_copies(const ggml::Graph& graph, int32_t start, int32_t place, PlannedSteps& planned);

    // Reads the ids, whose memory ggml may reuse once the gather has had its turn. Every thread calls it.
    void locate(Worker& worker);

    const float* old_state(int64_t sequence) const { return reinterpret_cast<const float*>(sources_[sequence]); }

    float* new_state(int64_t sequence, int64_t snapshot) const {
        return reinterpret_cast<float*>(is_direct_[sequence] != 0 ? store_->at(sequence, snapshot)
                                                                  : result_row(sequence, snapshot));
    }

    // Makes the copies that could not be avoided, once all old states are read. Every thread calls it.
    void settle(Worker& worker) const;
    size_t own_bytes() const;

    const int64_t sequences, snapshots;

  private:
    struct Move {
        const uint8_t* from;
        uint8_t* to;
    };

    uint8_t* result_row(int64_t sequence, int64_t snapshot) const {
        return node_.at(0) + output_bytes_ + (snapshot * sequences + sequence) * row_bytes_;
    }
    bool is_rows_of(const ggml::Tensor& rows, const ggml::Tensor* owner) const;
    std::optional<int32_t> find_store(const ggml::Graph& graph, int32_t place) const;
    bool is_wanted_by_others(int64_t sequence, const uint8_t* row) const;

    const ggml::Tensor& node_;
    const ggml::Tensor* table_;
    const ggml::Tensor* ids_;
    size_t output_bytes_, row_bytes_;
    // The nodes taken over.
    const ggml::Tensor* gather_ = nullptr;
    const ggml::Tensor* idle_store_ = nullptr;
    const ggml::Tensor* store_ = nullptr;

    // For this run of the graph.
    std::vector<const uint8_t*> sources_;
    std::vector<uint8_t> is_direct_;
    std::vector<Move> idle_rows_;
    bool has_copies_ = false;
};

}  // namespace fitserve
