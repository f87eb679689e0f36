#include "graph/repeatable.h"

#include <algorithm>

#include "attention/attention.h"
#include "matmul/product.h"

namespace fitserve {
namespace {

// In the pinned llama.cpp, as in our kernels, these compute each row from that row's operands alone.
constexpr std::string_view kRowByRow[] = {
    "ADD", "ADD_ID", "ARANGE", "ARGMAX", "ARGSORT",  "CLAMP", "CONCAT",  "CONT", "COS",
    "CPY", "DIV",    "DUP",    "FILL",   "GET_ROWS", "GLU",   "L2_NORM", "LOG",  "MEAN",
    "MUL", "NORM",   "PAD",    "REPEAT", "RMS_NORM", "ROPE",  "SCALE",   "SET",  "SET_ROWS",
    "SIN", "SQR",    "SQRT",   "SUB",    "SUM_ROWS", "TOP_K", "UNARY",
};

// These take a sequence's tokens one at a time, and keep their state in float32 between batches.
constexpr std::string_view kTokenByToken[] = {"GATED_DELTA_NET", "SSM_CONV", "SSM_SCAN"};

}  // namespace

bool is_repeatable(const ggml::Tensor& node, std::string_view name) {
    if (ggml::op_of(node) == ggml::Op::view || node.elements() == 0 || is_product(node) || is_attention(node))
        return true;
    // With a mask it is attention, and sums over cells in the order in which they happen to lie.
    if (name == "SOFT_MAX") return node.src[1] == nullptr;
    return std::ranges::count(kRowByRow, name) + std::ranges::count(kTokenByToken, name) > 0;
}

}  // namespace fitserve
