// Which builds of the kernels this CPU can run. This library itself runs on any.
#include <string>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "export.h"

namespace {

std::string instruction_sets() {
    std::string names;
#ifdef __x86_64__
    unsigned eax = 0;
    unsigned ebx = 0;
    unsigned ecx = 0;
    unsigned edx = 0;
    // Older compilers have no names for these two. The built-in also asks whether the system saves the registers.
    const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx >> 29 & 1) != 0;
    const bool avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) != 0 && (eax >> 4 & 1) != 0;
    if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("bmi2")) {
        return names;
    }
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
        names += __builtin_cpu_supports("avx512vnni") ? "avx512-vnni avx512 " : "avx512 ";
    }
    names += avx_vnni ? "avx2-vnni avx2" : "avx2";
#elif defined(__aarch64__)
    names = "neon";
#endif
    return names;
}

}  // namespace

// Separated by spaces, the fastest first.
FITSERVE_EXPORT const char* fitserve_instruction_sets() {
    static const std::string names = instruction_sets();
    return names.c_str();
}
