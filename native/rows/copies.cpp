// Copying and picking rows, and storing keys and values as halves. None of it rounds otherwise than llama.cpp.
#include "rows/row_op.h"
#include "simd/convert.h"

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

// llama.cpp shares a longer row among its threads.
constexpr int64_t kLongestCopiedRow = 16384;

FITSERVE_INLINE void narrow(int64_t count, const float* from, uint16_t* to) {
    for (int64_t at = 0; at < count; at += kLanes) store_f16(to + at, load<Floats>(from + at));
}

std::unique_ptr<RowOp> narrowing_op(const Tensor& node, Op op) {
    const Tensor& source = *node.src[0];
    if (node.nb[0] != sizeof(uint16_t) || node.ne[0] % kLanes != 0) return nullptr;
    if (op == Op::cpy && std::ranges::equal(source.ne, node.ne)) {
        return each_row(node,
                        [&node, &source](RowIndex row) { narrow(node.ne[0], row.in(source), row.in<uint16_t>(node)); });
    }
    if (op != Op::set_rows || source.rows() != source.ne[1] || node.src[1]->type != ggml::Type::i64) return nullptr;
    const Tensor& cells = *node.src[1];
    const RowOperands operands{anywhere(&node), in_step(&source), anywhere(&cells)};
    return each_row(source, operands, [&node, &source, &cells](RowIndex row) {
        const auto cell = load<int64_t>(cells.at(0) + row.i1 * cells.nb[0]);
        if (cell >= 0 && cell < node.ne[1]) narrow(node.ne[0], row.in(source), node.at<uint16_t>(cell));
    });
}

// The target may have another shape, and then takes the values in their order.
std::unique_ptr<RowOp> copy_rows(const Tensor& node) {
    const Tensor& source = *node.src[0];
    if (source.ne[0] > kLongestCopiedRow || !ggml::library.is_contiguous(&node)) return nullptr;
    return each_row(source, {in_step(&node), in_step(&source)}, [&node, &source](RowIndex row) {
        const int64_t place = row.i1 + source.ne[1] * (row.i2 + source.ne[2] * row.i3);
        std::memmove(node.at<float>(0) + place * source.ne[0], row.in(source), source.ne[0] * sizeof(float));
    });
}

// With several rows of ids, as when each token picks its experts' weights, each has a table of its own.
std::unique_ptr<RowOp> pick_rows(const Tensor& node) {
    const Tensor& table = *node.src[0];
    const Tensor& ids = *node.src[1];
    const auto pick = [&node, &table, &ids](RowIndex row) {
        const auto id = load<int32_t>(ids.at(row.i2, row.i3) + row.i1 * ids.nb[0]);
        if (id >= 0 && id < table.ne[1]) {
            std::copy_n(table.at<float>(id, row.i2, row.i3), node.ne[0], row.in(node));
        } else {
            std::fill_n(row.in(node), node.ne[0], 0.0F);
        }
    };
    if (ids.rows() == 1) return each_row(node, {in_step(&node), anywhere(&table), anywhere(&ids)}, pick);
    const RowOperands operands{in_step(&node), RowOperand{&table, table.ne[2] * table.ne[3] == ids.rows()},
                               in_step(&ids)};
    return each_row(ids, operands, [&ids, pick](RowIndex row) {
        for (int64_t at = 0; at < ids.ne[0]; ++at) pick({at, row.i1, row.i2});
    });
}

}  // namespace

std::unique_ptr<RowOp> copy_op(const Tensor& node) {
    const Op op = ggml::op_of(node);
    if (node.type == ggml::Type::f16) return narrowing_op(node, op);
    if (!node.has_float_rows()) return nullptr;
    if (op == Op::cpy || op == Op::cont) return copy_rows(node);
    return op == Op::get_rows ? pick_rows(node) : nullptr;
}

}  // namespace fitserve
