// The tensors and parameters of one FLASH_ATTN_EXT node.
#pragma once

#include <bit>
#include <cmath>

#include "attention/positions.h"
#include "ggml/abi.h"
#include "simd/convert.h"

namespace fitserve {

// A batch comes in *slices* of equally many queries. A slice's mask has a *column* for each key that it may
// see, and `kv_rows`, if present, says which *cell* of the KV cache that is. Queries are numbered through
// all slices. The heads that share a KV head are its *group*.
struct Operands {
    explicit Operands(const ggml::Tensor& node)
        : out(node),
          q(*node.src[0]),
          k(*node.src[1]),
          v(*node.src[2]),
          mask(node.src[3]),
          sinks(node.src[4]),
          kv_rows(node.src[5]),
          positions(positions_of(k)),
          key_size(static_cast<int>(k.ne[0])),
          value_size(static_cast<int>(v.ne[0])),
          heads(static_cast<int>(q.ne[2])),
          kv_heads(static_cast<int>(k.ne[2])),
          group(heads / kv_heads),
          slices(static_cast<int>(q.ne[3])),
          slice_queries(static_cast<int>(q.ne[1])),
          max_bias(node.float_param(1)),
          soft_cap(node.float_param(2)),
          scale(soft_cap != 0 ? node.float_param(0) / soft_cap : node.float_param(0)) {}

    int64_t columns() const { return kv_rows != nullptr ? kv_rows->ne[0] : k.ne[1]; }

    // Negative for a column that only pads.
    int32_t cell(int slice, int32_t column) const {
        return kv_rows != nullptr ? kv_rows->at<int32_t>(slice)[column] : column;
    }

    const uint16_t* mask_row(int query) const {
        return mask->at<uint16_t>(query % slice_queries, 0, query / slice_queries % mask->ne[3]);
    }

    // What the mask adds to a score. A node without a mask adds nothing.
    float bias(int query, int32_t column, float slope) const {
        return mask != nullptr ? slope * from_f16(mask_row(query)[column]) : 0;
    }

    const float* query_row(int query, int head) const {
        return q.at<float>(query % slice_queries, head, query / slice_queries);
    }

    float* out_row(int query, int head) const {
        return out.at<float>(head, query % slice_queries, query / slice_queries);
    }

    // Where cell 0 of a KV head lies in `k` or `v`.
    const uint8_t* cache_of(const ggml::Tensor& cache, int slice, int kv_head) const {
        return cache.at(0, kv_head, slice / (slices / cache.ne[3]));
    }

    // ALiBi: what the mask is multiplied by for this head.
    float slope(int head) const {
        if (max_bias <= 0) return 1;
        const auto whole = static_cast<int>(std::bit_floor(static_cast<unsigned>(heads)));
        const float power = head < whole ? static_cast<float>(head + 1) : static_cast<float>(head - whole) + 0.5F;
        return std::exp2(-max_bias * power / static_cast<float>(whole));
    }

    const ggml::Tensor &out, &q, &k, &v;
    const ggml::Tensor *mask, *sinks, *kv_rows;
    CellPositions positions;
    int key_size, value_size, heads, kv_heads, group, slices, slice_queries;
    float max_bias, soft_cap, scale;
};

}  // namespace fitserve
