#include "ggml/abi.h"

#include <array>
#include <string_view>
#include <utility>

namespace ggml {

Library library;

namespace {

constexpr std::string_view kVersion = "1.0.0";
constexpr std::string_view kCommit = "f5e6915";
constexpr int32_t kBackendApi = 3;
// ggml puts a header of this size before each tensor.
constexpr size_t kObjectBytes = 32;
constexpr int kCpuDevice = 0;

constexpr std::pair<std::string_view, Op> kOpNames[] = {
    {"NONE", Op::view},
    {"VIEW", Op::view},
    {"RESHAPE", Op::view},
    {"PERMUTE", Op::view},
    {"TRANSPOSE", Op::view},
    {"ADD", Op::add},
    {"MUL", Op::mul},
    {"NORM", Op::norm},
    {"RMS_NORM", Op::rms_norm},
    {"MUL_MAT", Op::mul_mat},
    {"MUL_MAT_ID", Op::mul_mat_id},
    {"CPY", Op::cpy},
    {"GET_ROWS", Op::get_rows},
    {"SET_ROWS", Op::set_rows},
    {"ROPE", Op::rope},
    {"FLASH_ATTN_EXT", Op::flash_attn},
    {"ADD_ID", Op::add_id},
    {"DIV", Op::div},
    {"SCALE", Op::scale},
    {"CLAMP", Op::clamp},
    {"SUM_ROWS", Op::sum_rows},
    {"SOFT_MAX", Op::soft_max},
    {"ARGSORT", Op::argsort},
    {"CONT", Op::cont},
    {"CONCAT", Op::concat},
    {"SSM_CONV", Op::ssm_conv},
    {"SSM_SCAN", Op::ssm_scan},
    {"GATED_DELTA_NET", Op::gated_delta_net},
    {"SIGMOID", Op::sigmoid},
    {"SOFTPLUS", Op::softplus},
    {"TANH", Op::tanh},
    {"GELU", Op::gelu},
    {"SILU", Op::silu},
    {"GEGLU", Op::geglu},
    {"SWIGLU", Op::swiglu},
    {"SWIGLU_OAI", Op::swiglu_oai},
};

// Ours by ggml's number. The functions of the two families stand in a node's first parameter.
using OpTable = std::array<Op, 256>;
OpTable plain_ops, unary_ops, glu_ops;
int32_t unary_family, glu_family;

using NameOf = const char* (*)(int32_t);

// ggml does not say where its lists of names end, so each is read up to a name that it is known to hold.
int32_t read_names(NameOf name_of, std::string_view last, OpTable& table) {
    for (int32_t number = 0;; ++number) {
        const std::string_view name = name_of(number);
        for (const auto& [known, op] : kOpNames) {
            if (name == known) table[number] = op;
        }
        if (name == last) return number;
    }
}

Op look_up(const OpTable& table, int32_t number) {
    return static_cast<size_t>(number) < table.size() ? table[number] : Op::other;
}

struct Finder {
    FindSymbol find;
    bool found_all = true;

    template <class Function>
    Function* get(const char* name) {
        void* address = find(name);
        found_all = found_all && address != nullptr;
        return reinterpret_cast<Function*>(address);
    }
};

}  // namespace

const char* connect(FindSymbol find) {
    Finder finder{find};
    auto* version = finder.get<const char*()>("ggml_version");
    auto* commit = finder.get<const char*()>("ggml_commit");
    auto* tensor_overhead = finder.get<size_t()>("ggml_tensor_overhead");
    auto* device_by_type = finder.get<Device*(int)>("ggml_backend_dev_by_type");
    auto* registration_of = finder.get<Registration*(Device*)>("ggml_backend_dev_backend_reg");
    auto* op_name = finder.get<const char*(int32_t)>("ggml_op_name");
    auto* unary_name = finder.get<const char*(int32_t)>("ggml_unary_op_name");
    auto* glu_name = finder.get<const char*(int32_t)>("ggml_glu_op_name");
    library.nbytes = finder.get<size_t(const Tensor*)>("ggml_nbytes");
    library.is_contiguous = finder.get<bool(const Tensor*)>("ggml_is_contiguous");
    library.type_traits = finder.get<const TypeTraits*(Type)>("ggml_get_type_traits");
    if (!finder.found_all) return "this llama.cpp lacks functions that they call";

    // A build made without git does not know its commit.
    const std::string_view built_from = commit();
    if (version() != kVersion || !(built_from.starts_with(kCommit) || built_from.starts_with("unknown"))) {
        return "they were built for another version of llama.cpp";
    }
    library.cpu = device_by_type(kCpuDevice);
    if (library.cpu == nullptr || tensor_overhead() != sizeof(Tensor) + kObjectBytes ||
        library.cpu->registration != registration_of(library.cpu) ||
        library.cpu->registration->api_version != kBackendApi) {
        return "this llama.cpp lays out its structs otherwise than they expect";
    }
    unary_family = read_names(op_name, "UNARY", plain_ops);
    library.custom_op = read_names(op_name, "CUSTOM", plain_ops);
    glu_family = read_names(op_name, "GLU", plain_ops);
    read_names(unary_name, "SOFTPLUS", unary_ops);
    read_names(glu_name, "SWIGLU_OAI", glu_ops);
    return nullptr;
}

Op op_of(const Tensor& node) {
    if (node.op == unary_family) return look_up(unary_ops, node.op_params[0]);
    if (node.op == glu_family) return look_up(glu_ops, node.op_params[0]);
    return look_up(plain_ops, node.op);
}

std::optional<int32_t> uses_of(const Graph& graph, const Tensor& tensor) {
    // ggml hashes the address without its lowest bits, and probes linearly.
    const size_t hash = reinterpret_cast<uintptr_t>(&tensor) >> 4;
    for (size_t probes = 0; probes < graph.slots; ++probes) {
        const size_t slot = (hash + probes) % graph.slots;
        if ((graph.filled_slots[slot / 32] >> slot % 32 & 1) == 0) break;
        if (graph.tensors_by_slot[slot] == &tensor) return graph.use_counts[slot];
    }
    return std::nullopt;
}

}  // namespace ggml
