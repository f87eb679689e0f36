#include "attention/positions.h"

#include <map>
#include <mutex>

#include "export.h"
#include "graph/nodes.h"

namespace fitserve {
namespace {

// Contexts are made and freed on other threads than the one that computes.
std::mutex positions_lock;
// A drafter's context may list the served model's tensors again.
std::multimap<const ggml::Tensor*, CellPositions> positions_by_keys;

}  // namespace

CellPositions positions_of(const ggml::Tensor& keys) {
    const ggml::Tensor* stored = owner_of(&keys);
    // A float32 cache is converted before attention.
    if (ggml::op_of(*stored) == ggml::Op::cpy) stored = owner_of(stored->src[0]);
    const std::lock_guard lock(positions_lock);
    const auto found = positions_by_keys.find(stored);
    return found != positions_by_keys.end() ? found->second : CellPositions{};
}

}  // namespace fitserve

// The arrays must stay valid until `fitserve_forget_positions` is called for this tensor of keys.
FITSERVE_EXPORT void fitserve_note_positions(const ggml::Tensor* keys, const int32_t* positions,
                                             const fitserve::PlaceInImage* places) {
    const std::lock_guard lock(fitserve::positions_lock);
    fitserve::positions_by_keys.emplace(keys, fitserve::CellPositions{positions, places});
}

FITSERVE_EXPORT void fitserve_forget_positions(const ggml::Tensor* keys) {
    auto& noted = fitserve::positions_by_keys;
    const std::lock_guard lock(fitserve::positions_lock);
    if (const auto found = noted.find(keys); found != noted.end()) noted.erase(found);
}
