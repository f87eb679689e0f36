#include "rows/chain.h"

#include <vector>

namespace fitserve {
namespace {

using ggml::Tensor;

// A job's share of a tensor. With no more than this in all, one thread is quicker than several.
constexpr int64_t kJobElements = 4096;

// The bytes of a tensor that an operation reads or writes.
struct Access {
    const uint8_t* start;
    const uint8_t* end;
    // Unit u touches only its own `unit_bytes` from `start`. 0 if any unit may touch any byte.
    size_t unit_bytes;
    bool writes;

    // ggml gives the memory of a spent tensor to a later one, so this goes by address and not by tensor.
    bool collides_with(const Access& other) const {
        const bool overlaps = start < other.end && other.start < end;
        const bool same_units = start == other.start && unit_bytes == other.unit_bytes && unit_bytes != 0;
        return overlaps && (writes || other.writes) && !same_units;
    }
};

Access access_of(const Tensor& tensor, const RowOp& op, bool writes) {
    const size_t bytes = ggml::library.nbytes(&tensor);
    const size_t stride = tensor.nb[tensor.ne[2] > 1 ? 2 : 1];
    const Tensor& input = *op.node.src[0];
    const bool scatters = writes && ggml::op_of(op.node) == ggml::Op::set_rows;
    const bool goes_by_unit = tensor.ne[1] == input.ne[1] && tensor.ne[2] == input.ne[2] && bytes <= stride * op.units;
    return {tensor.at(0), tensor.at(0) + bytes, goes_by_unit && !scatters ? stride : 0, writes};
}

std::unique_ptr<RowOp> row_op(const Tensor& node, RopeTables& rope_tables) {
    return ggml::op_of(node) == ggml::Op::rope ? rope_op(node, rope_tables) : elementwise_op(node);
}

class Chain final : public Step {
  public:
    Chain(std::unique_ptr<RowOp> first, RopeTables& rope_tables)
        : rope_tables_(rope_tables), is_serial_(is_small(*first)) {
        add(std::move(first));
    }

    bool absorb(const Tensor& node) override {
        // A rotation that is made here but refused is made again for the next step, and finds its table.
        auto op = row_op(node, rope_tables_);
        if (op == nullptr || is_small(*op) != is_serial_) return false;
        if (!is_serial_ && (op->units != ops_[0]->units || collides(*op))) return false;
        add(std::move(op));
        return true;
    }

    void run(Worker& worker) override {
        if (is_serial_) {
            if (worker.index == 0) {
                for (const auto& op : ops_) op->compute(0, op->units);
            }
            return worker.barrier();
        }
        const int64_t units = ops_[0]->units;
        const int64_t each = divide_up(kJobElements * units, ops_[0]->node.src[0]->elements());
        worker.share(divide_up(units, each), [&](int64_t job) {
            for (const auto& op : ops_) op->compute(job * each, std::min(units, (job + 1) * each));
        });
    }

  private:
    static bool is_small(const RowOp& op) { return op.units == 1 || op.node.src[0]->elements() <= kJobElements; }

    template <class Visit>
    static void for_each_access(const RowOp& op, Visit visit) {
        visit(access_of(op.node, op, true));
        // The last source of a copy is its target.
        const ggml::Op kind = ggml::op_of(op.node);
        const int sources = kind == ggml::Op::cpy ? 1 : kind == ggml::Op::set_rows ? 2 : 3;
        for (int at = 0; at < sources; ++at) {
            if (op.node.src[at] != nullptr) visit(access_of(*op.node.src[at], op, false));
        }
    }

    bool collides(const RowOp& op) const {
        bool found = false;
        for_each_access(op, [&](const Access& access) {
            found =
                found || std::ranges::any_of(accesses_, [&](const Access& each) { return each.collides_with(access); });
        });
        return found;
    }

    void add(std::unique_ptr<RowOp> op) {
        if (!is_serial_) for_each_access(*op, [&](const Access& access) { accesses_.push_back(access); });
        ops_.push_back(std::move(op));
    }

    RopeTables& rope_tables_;
    bool is_serial_;
    std::vector<std::unique_ptr<RowOp>> ops_;
    std::vector<Access> accesses_;
};

}  // namespace

std::unique_ptr<Step> chain_step(const Tensor& node, RopeTables& rope_tables) {
    auto op = row_op(node, rope_tables);
    return op != nullptr ? std::make_unique<Chain>(std::move(op), rope_tables) : nullptr;
}

}  // namespace fitserve
