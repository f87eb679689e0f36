// mtmd reports a projector's memory in a std::map, which only C++ can read.
#include <cstddef>
#include <cstdint>
#include <map>

#include "export.h"

namespace {

// mtmd_context_params, which Python fills in. It is passed by value, so only its size matters here.
struct Params {
    uint64_t words[12];
};

struct Usage {
    std::map<void*, size_t> bytes_by_device;
    int most_tokens;
    bool is_not_causal;
};

}  // namespace

// Reports 0 bytes for a file that mtmd refuses. Returns false if this mtmd does not export the function.
FITSERVE_EXPORT bool fitserve_projector_memory(void* (*find)(const char* symbol), const char* path, const void* params,
                                               void (*report)(size_t bytes, int most_tokens, bool is_not_causal)) {
    void* function = find("_Z21mtmd_get_memory_usagePKc19mtmd_context_params");
    if (function == nullptr) return false;
    const Usage usage =
        reinterpret_cast<Usage (*)(const char*, Params)>(function)(path, *static_cast<const Params*>(params));
    size_t total = 0;
    for (const auto& [device, bytes] : usage.bytes_by_device) total += bytes;
    report(total, usage.most_tokens, usage.is_not_causal);
    return true;
}
