#include "matmul/lookup.h"

#include <algorithm>

#include "ggml/weight_buffer.h"
#include "matmul/format.h"

namespace fitserve {
namespace {

using ggml::Tensor;

class Lookup final : public Step {
  public:
    explicit Lookup(const Tensor& node) : node_(node), table_(*node.src[0]), ids_(*node.src[1]) {}

    size_t own_bytes() const override { return table_.nb[1]; }

    void run(Worker& worker) override {
        worker.share(ids_.ne[0],
                     [&](int64_t at) { copy_row(ids_.at<int32_t>(0)[at], worker.scratch(), node_.at<float>(at)); });
    }

  private:
    void copy_row(int64_t id, uint8_t* scratch, float* to) const {
        const int64_t columns = table_.ne[0];
        if (id < 0 || id >= table_.ne[1]) {
            std::fill_n(to, columns, 0.0F);
            return;
        }
        const uint8_t* row = table_.at(id);
        const int64_t first = id - id % kPanelRows;
        if (is_repacked(table_) && first + kPanelRows <= table_.ne[1]) {
            format_of(table_)->unpack_row(table_.at(first), static_cast<int>(id - first), columns, scratch);
            row = scratch;
        }
        if (table_.type == ggml::Type::f32) {
            std::memcpy(to, row, table_.nb[1]);
        } else {
            ggml::library.type_traits(table_.type)->to_float(row, to, columns);
        }
    }

    const Tensor& node_;
    const Tensor& table_;
    const Tensor& ids_;
};

}  // namespace

bool is_lookup(const Tensor& node) {
    if (ggml::op_of(node) != ggml::Op::get_rows) return false;
    const Tensor& ids = *node.src[1];
    return is_repacked(*node.src[0]) && node.has_float_rows() && ids.rows() == 1 && ids.nb[0] == sizeof(int32_t);
}

std::unique_ptr<Step> lookup_step(const Tensor& node) { return std::make_unique<Lookup>(node); }

}  // namespace fitserve
