// A chain cuts each of its operations into the same number of *units*, usually tokens, and a job takes some
// units through all operations. That is right as long as no unit touches bytes that another one writes.
#include "rows/chain.h"

#include <numeric>
#include <vector>

#include "ggml/weight_buffer.h"

namespace fitserve {
namespace {

using ggml::Tensor;

// A job's share of a tensor. With no more than this in all, one thread is quicker than several.
constexpr int64_t kJobElements = 4096;

// The bytes of a tensor that an operation reads or writes.
struct Access {
    const uint8_t* start;
    const uint8_t* end;
    // The tensor is so many equal parts at even distances. 1 if any unit may touch any byte.
    int64_t parts = 1;
    size_t part_stride = 0;
    bool writes;

    Access(const RowOperand& operand, bool writes)
        : start(operand.tensor->at(0)), end(start + ggml::library.nbytes(operand.tensor)), writes(writes) {
        const Tensor& tensor = *operand.tensor;
        for (int axis = 1; axis < 4 && operand.is_in_step; ++axis) {
            if (tensor.ne[axis] == 1) continue;
            const bool continues = parts > 1 && tensor.nb[axis] == parts * part_stride;
            if (!continues) part_stride = tensor.nb[axis];
            parts = (continues ? parts : 1) * tensor.ne[axis];
        }
    }

    size_t unit_stride(int64_t units) const { return parts / units * part_stride; }

    // ggml gives the memory of a spent tensor to a later one, so this goes by address and not by tensor.
    bool collides_with(const Access& other, int64_t units) const {
        if (start >= other.end || other.start >= end || !(writes || other.writes)) return false;
        const size_t stride = unit_stride(units);
        const auto together = static_cast<size_t>(std::max(end, other.end) - std::min(start, other.start));
        return stride != other.unit_stride(units) || together > stride * units;
    }
};

// An operation with what a chain must know of it.
struct Link {
    std::unique_ptr<RowOp> op;
    std::vector<Access> accesses;
    // The most that it can be cut into. Any divisor will do too.
    int64_t units;
    int64_t elements = 0;

    explicit Link(std::unique_ptr<RowOp> row_op) : op(std::move(row_op)), units(op->rows) {
        accesses.reserve(op->operands.size());
        for (const RowOperand& operand : op->operands) {
            if (operand.tensor == nullptr) continue;
            const Access& access = accesses.emplace_back(operand, accesses.empty());
            if (!operand.is_in_step) continue;
            units = std::gcd(units, access.parts);
            elements = std::max(elements, operand.tensor->elements());
        }
    }

    bool is_serial() const { return units == 1 || elements <= kJobElements; }

    bool collides_with(const Link& other, int64_t common_units) const {
        return std::ranges::any_of(accesses, [&](const Access& own) {
            return std::ranges::any_of(other.accesses,
                                       [&](const Access& each) { return own.collides_with(each, common_units); });
        });
    }
};

std::unique_ptr<RowOp> row_op(const Tensor& node, RopeTables& rope_tables) {
    const ggml::Op kind = ggml::op_of(node);
    if (kind == ggml::Op::other || !node.src[0]->has_float_rows() || is_repacked(*node.src[0])) return nullptr;
    if (kind == ggml::Op::rope) return rope_op(node, rope_tables);
    if (auto op = elementwise_op(node)) return op;
    if (auto op = copy_op(node)) return op;
    return routing_op(node);
}

class Chain final : public Step {
  public:
    Chain(Link first, RopeTables& rope_tables) : rope_tables_(rope_tables), units_(first.units) {
        add(std::move(first));
    }

    bool absorb(const Tensor& node) override {
        // A rotation that is made here but refused is made again for the next step, and finds its table.
        auto op = row_op(node, rope_tables_);
        if (op == nullptr) return false;
        Link link(std::move(op));
        if (is_serial_ && !link.is_serial()) return false;
        if (!is_serial_) {
            const int64_t units = std::gcd(units_, link.units);
            const auto collides = [&](const Link& each) { return each.collides_with(link, units); };
            if (units == 1 || std::ranges::any_of(links_, collides)) return false;
            units_ = units;
        }
        add(std::move(link));
        return true;
    }

    void run(Worker& worker) override {
        if (is_serial_) {
            if (worker.index == 0) {
                for (const Link& link : links_) link.op->compute(0, link.op->rows);
            }
            return worker.barrier();
        }
        const int64_t each = divide_up(kJobElements * units_, elements_);
        worker.share(divide_up(units_, each), [&](int64_t job) {
            for (const Link& link : links_) {
                const int64_t rows = link.op->rows / units_;
                link.op->compute(job * each * rows, std::min(units_, (job + 1) * each) * rows);
            }
        });
    }

  private:
    void add(Link link) {
        is_serial_ = is_serial_ && link.is_serial();
        elements_ = std::max(elements_, link.elements);
        links_.push_back(std::move(link));
    }

    RopeTables& rope_tables_;
    int64_t units_;
    // Of the largest tensor.
    int64_t elements_ = 0;
    bool is_serial_ = true;
    std::vector<Link> links_;
};

}  // namespace

std::unique_ptr<Step> chain_step(const Tensor& node, RopeTables& rope_tables) {
    auto op = row_op(node, rope_tables);
    return op != nullptr ? std::make_unique<Chain>(Link(std::move(op)), rope_tables) : nullptr;
}

}  // namespace fitserve
