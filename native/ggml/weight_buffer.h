// The buffer type whose tensors are repacked into panels (see matmul/format.h) as they are loaded.
#pragma once

#include "ggml/abi.h"

namespace fitserve {

struct Format;

ggml::BufferType* weight_buffer_type();

// Whether `node` is the loader's question about our buffer type, for a weight that we have no kernel for.
bool is_unwanted_weight(const ggml::Tensor& node);

bool is_repacked(const ggml::Tensor& tensor);

// That of its panels if it is repacked, and else the one to pack it in. Null for a type that we have no kernel for.
const Format* format_of(const ggml::Tensor& weights);

// Gives `tensor`, or the one that it is a view of, ggml's own layout back, for good. A few architectures
// slice a matrix that the loader announced as a plain factor.
void restore_layout(ggml::Tensor& tensor);

}  // namespace fitserve
