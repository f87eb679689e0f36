// llama.cpp reports a context's memory in a std::map, which only C++ can read.
#include <cstddef>
#include <map>

#include "export.h"

namespace {

struct Sizes {
    size_t weights, kv_cache, compute;
};

using Breakdown = std::map<void*, Sizes>;

}  // namespace

// Calls `report` for each buffer type. Returns false if this llama.cpp does not export the function.
FITSERVE_EXPORT bool fitserve_memory_breakdown(void* (*find)(const char* symbol), const void* context,
                                               void (*report)(void* buffer_type, size_t, size_t, size_t)) {
    void* function = find("_Z26llama_get_memory_breakdownPK13llama_context");
    if (function == nullptr) return false;
    for (const auto& [buffer_type, sizes] : reinterpret_cast<Breakdown (*)(const void*)>(function)(context)) {
        report(buffer_type, sizes.weights, sizes.kv_cache, sizes.compute);
    }
    return true;
}
