#include "recurrent/states.h"

#include <algorithm>

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

// Rows may change places, so a job copies this many bytes of every row that moves, through scratch memory.
constexpr size_t kMovedBytes = 2048;

bool touches(const Tensor& node, const Tensor* owner) {
    return owner_of(&node) == owner ||
           std::ranges::any_of(node.src, [&](const Tensor* source) { return owner_of(source) == owner; });
}

bool is_list_of_ids(const Tensor& ids) { return ids.rows() == 1 && ids.nb[0] == sizeof(int32_t); }

}  // namespace

States::States(const Tensor& node, const Tensor& table, const Tensor* ids, const Tensor& values)
    : sequences(values.ne[3]),
      snapshots(std::min<int64_t>(node.op_params[0], values.ne[2])),
      node_(node),
      table_(&table),
      ids_(ids),
      output_bytes_(values.elements() * sizeof(float)),
      row_bytes_(table.ne[0] * table.ne[1] * table.ne[2] * sizeof(float)),
      sources_(sequences),
      is_direct_(sequences) {}

// A row of one such tensor is a row of another, or does not overlap it.
bool States::is_rows_of(const Tensor& rows, const Tensor* owner) const {
    return owner_of(&rows) == owner && rows.has_float_rows() && rows.ne[0] * sizeof(float) == row_bytes_ &&
           rows.ne[3] == 1 && rows.view_offs % row_bytes_ == 0 && rows.nb[1] == row_bytes_ &&
           rows.nb[2] % row_bytes_ == 0;
}

// The place of the copy that is the only reader of the new states.
std::optional<int32_t> States::find_store(const ggml::Graph& graph, int32_t place) const {
    std::optional<int32_t> store;
    for (const Reader reader : readers_of(graph, place).value_or(std::vector<Reader>{})) {
        const Tensor& node = *graph.nodes[reader.place];
        const Tensor& read = *node.src[reader.source];
        if (read.view_offs + ggml::library.nbytes(&read) <= output_bytes_) continue;
        const bool copies_all = ggml::op_of(node) == Op::cpy && reader.source == 0 && read.view_offs == output_bytes_ &&
                                ggml::library.is_contiguous(&read);
        if (store || !copies_all || node.ne[1] != sequences || node.ne[2] != snapshots) return std::nullopt;
        store = reader.place;
    }
    return store;
}

bool States::take_copies(const ggml::Graph& graph, int32_t start, int32_t place, PlannedSteps& planned) {
    const bool gathers_first = start != place;
    const Tensor* cache = owner_of(gathers_first ? graph.nodes[start]->src[0] : table_);
    const std::optional<int32_t> end = find_store(graph, place);
    if (!end || !is_rows_of(*graph.nodes[*end], cache) || table_->view_offs != 0) return false;

    // Up to the store, only the operation, one gather and the idle rows' store may touch the cache.
    const Tensor* gather = nullptr;
    const Tensor* idle_store = nullptr;
    for (int32_t at = start; at < *end; ++at) {
        const Tensor& node = *graph.nodes[at];
        if (at == place || &node == idle_store || !computes(node) || !touches(node, cache)) continue;
        if (gather != nullptr || ggml::op_of(node) != Op::get_rows) return false;
        gather = &node;
        const Tensor& ids = *node.src[1];
        // The ids of a later gather must be an input of the graph, to be there already.
        const bool has_ids = gathers_first || (at > place && ggml::op_of(*owner_of(&ids)) == Op::view);
        const auto readers = readers_of(graph, at);
        if (!has_ids || !is_list_of_ids(ids) || !is_rows_of(*node.src[0], cache) || !readers) return false;
        for (const Reader reader : *readers) {
            const Tensor& next = *graph.nodes[reader.place];
            const Tensor& read = *next.src[reader.source];
            if (gathers_first && reader.place == place && &read == table_) continue;
            const bool stores_rows = ggml::op_of(next) == Op::cpy && reader.source == 0 && next.ne[2] == 1 &&
                                     is_rows_of(read, gather) && is_rows_of(next, cache) && read.ne[1] == next.ne[1];
            if (idle_store != nullptr || !stores_rows || reader.place > *end) return false;
            idle_store = &next;
        }
    }

    gather_ = gather;
    idle_store_ = idle_store;
    store_ = graph.nodes[*end];
    if (gathers_first) {
        table_ = graph.nodes[start]->src[0];
        ids_ = graph.nodes[start]->src[1];
    }
    idle_rows_.resize(idle_store != nullptr ? idle_store->ne[1] : 0);
    for (const Tensor* node : {gather_, idle_store_, store_}) {
        if (node != nullptr) planned[node] = nullptr;
    }
    return true;
}

bool States::is_wanted_by_others(int64_t sequence, const uint8_t* row) const {
    return std::ranges::count(sources_, row) > (sources_[sequence] == row ? 1 : 0) ||
           std::ranges::any_of(idle_rows_, [&](const Move& move) { return move.from == row || move.to == row; });
}

void States::locate(Worker& worker) {
    if (worker.index == 0) {
        for (int64_t sequence = 0; sequence < sequences; ++sequence) {
            const int64_t id = ids_ != nullptr ? ids_->at<int32_t>(0)[sequence] : sequence;
            sources_[sequence] = table_->at(0) + id * row_bytes_;
        }
        has_copies_ = false;
        for (int64_t at = 0; at < std::ssize(idle_rows_); ++at) {
            const int32_t* ids = gather_->src[1]->at<int32_t>(0) + idle_store_->src[0]->view_offs / row_bytes_;
            idle_rows_[at] = {gather_->src[0]->at(ids[at]), idle_store_->at(at)};
            has_copies_ = has_copies_ || idle_rows_[at].from != idle_rows_[at].to;
        }
        for (int64_t sequence = 0; sequence < sequences && store_ != nullptr; ++sequence) {
            bool is_direct = true;
            for (int64_t snapshot = 0; snapshot < snapshots; ++snapshot) {
                is_direct = is_direct && !is_wanted_by_others(sequence, store_->at(sequence, snapshot));
            }
            is_direct_[sequence] = is_direct ? 1 : 0;
            has_copies_ = has_copies_ || !is_direct;
        }
    }
    worker.barrier();
}

size_t States::own_bytes() const { return idle_rows_.size() * kMovedBytes; }

void States::settle(Worker& worker) const {
    if (!has_copies_) return;
    worker.share(static_cast<int64_t>(divide_up(row_bytes_, kMovedBytes)), [&](int64_t job) {
        const size_t start = job * kMovedBytes;
        const size_t bytes = std::min(kMovedBytes, row_bytes_ - start);
        for (const bool reads : {true, false}) {
            uint8_t* kept = worker.scratch();
            for (const Move& move : idle_rows_) {
                if (move.from == move.to) continue;
                std::memcpy(reads ? kept : move.to + start, reads ? move.from + start : kept, bytes);
                kept += bytes;
            }
        }
        for (int64_t sequence = 0; sequence < sequences; ++sequence) {
            for (int64_t snapshot = 0; snapshot < snapshots && is_direct_[sequence] == 0; ++snapshot) {
                std::memcpy(store_->at(sequence, snapshot) + start, result_row(sequence, snapshot) + start, bytes);
            }
        }
    });
}

}  // namespace fitserve
