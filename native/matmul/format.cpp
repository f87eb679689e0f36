#include "matmul/format.h"

#ifdef FITSERVE_NEON

// Arm keeps llama.cpp's matrix kernels.
const fitserve::Format* fitserve::format_of(ggml::Type /*type*/, int64_t /*columns*/) { return nullptr; }

#else

#include "matmul/codebook_types.h"
#include "matmul/float_kernel.h"
#include "matmul/k_types.h"
#include "matmul/quantized_kernel.h"
#include "matmul/quantized_types.h"
#include "matmul/rounded_halves.h"

namespace fitserve {
namespace {

template <class Type>
constexpr Format kQuantized{Type::Block::pack, Type::Block::unpack_row, &kActivationCoding<typename Type::Coding>,
                            multiply_quantized<Type>};

template <class Type>
constexpr Format kFloats{Type::Block::pack, Type::Block::unpack_row, nullptr, multiply_floats<Type>};

template <class Type>
constexpr Format kRounded{types::StoredCodes::pack<Type>, types::StoredCodes::unpack_row<Type>,
                          &kActivationCoding<types::HalvesCoding>, multiply_quantized<types::StoredCodes>};

template <class Type>
constexpr Format kHalfFloats{Type::Block::pack, Type::Block::unpack_row, &kActivationCoding<types::HalvesCoding>,
                             multiply_quantized<Type>, &kRounded<Type>};

}  // namespace

const Format* format_of(ggml::Type type, int64_t columns) {
    using ggml::Type;
    const bool has_groups = columns % kGroupColumns == 0;
    switch (type) {
        case Type::f32:
            return &kFloats<FloatType<float, load<Floats> > >;
        case Type::f16:
            return has_groups ? &kHalfFloats<types::F16> : &kFloats<FloatType<uint16_t, load_f16> >;
        case Type::bf16:
            return has_groups ? &kHalfFloats<types::Bf16> : &kFloats<FloatType<uint16_t, load_bf16> >;
        case Type::q8_0:
            return &kQuantized<types::Q8_0>;
        case Type::q4_0:
            return &kQuantized<types::Q4_0>;
        case Type::q5_0:
            return &kQuantized<types::Q5_0>;
        case Type::mxfp4:
            return &kQuantized<types::Mxfp4>;
        case Type::iq4_nl:
            return &kQuantized<types::Iq4Nl>;
        case Type::iq4_xs:
            return &kQuantized<types::Iq4Xs>;
        case Type::q4_k:
            return &kQuantized<types::Q4K>;
        case Type::q5_k:
            return &kQuantized<types::Q5K>;
        case Type::q6_k:
            return &kQuantized<types::Q6K>;
        case Type::q4_1:
            return &kQuantized<types::Q4_1>;
        case Type::q5_1:
            return &kQuantized<types::Q5_1>;
        case Type::q2_0:
            return &kQuantized<types::Q2_0>;
        case Type::nvfp4:
            return &kQuantized<types::Nvfp4>;
        case Type::q2_k:
            return &kQuantized<types::Q2K>;
        case Type::q3_k:
            return &kQuantized<types::Q3K>;
        case Type::iq3_s:
            return &kQuantized<types::Iq3S>;
        case Type::iq3_xxs:
            return &kQuantized<types::Iq3Xxs>;
        case Type::iq2_s:
            return &kQuantized<types::Iq2S>;
        case Type::iq2_xs:
            return &kQuantized<types::Iq2Xs>;
        case Type::iq2_xxs:
            return &kQuantized<types::Iq2Xxs>;
        case Type::iq1_m:
            return &kQuantized<types::Iq1M>;
        case Type::iq1_s:
            return &kQuantized<types::Iq1S>;
        default:
            return nullptr;
    }
}

}  // namespace fitserve

#endif
