// Finds the position of each cell in a context's KV caches, which llama.cpp's C interface does not give.
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <typeinfo>
#include <vector>

#include "export.h"

namespace {

// The start of `llama_kv_cells`. Its arrays are allocated once, with the cache.
struct Cells {
    struct PlaceInImage {
        int32_t x, y, token;
    };

    bool has_shift;
    std::set<uint32_t> used;
    std::vector<int32_t> positions;
    std::vector<PlaceInImage> places;
};

// Stands for `llama_memory_i`, to ask which class an object has.
struct Memory {
    virtual ~Memory() = default;
};

struct CellFinder {
    // False for a kind of memory that we do not know.
    bool visit(const Memory* memory) const {
        const std::string_view name = typeid(*memory).name();
        if (name == "14llama_kv_cache") return visit_cache(memory);
        if (name == "19llama_kv_cache_iswa")
            return visit_part(memory, "8get_baseEv") && visit_part(memory, "7get_swaEv");
        if (name == "19llama_memory_hybrid" || name == "24llama_memory_hybrid_iswa") {
            return visit_part(memory, "12get_mem_attnEv");
        }
        return name == "22llama_memory_recurrent";
    }

    bool visit_part(const Memory* memory, const char* getter) const {
        auto* part = method<const Memory*>(memory, getter);
        return part != nullptr && visit(part(memory));
    }

    bool visit_cache(const Memory* cache) const {
        auto* size = method<uint32_t>(cache, "8get_sizeEv");
        auto* cells_of = method<const Cells&, int32_t>(cache, "9get_cellsEi");
        auto* layers = method<std::vector<uint32_t>>(cache, "13get_layer_idsEv");
        auto* keys = method<const void*, int32_t>(cache, "13get_k_storageEi");
        if (size == nullptr || cells_of == nullptr || layers == nullptr || keys == nullptr) return false;
        // Our caches are unified, so every sequence has these cells.
        const Cells& cells = cells_of(cache, 0);
        if (cells.positions.size() != size(cache) || cells.places.size() != size(cache)) return false;
        for (const uint32_t layer : layers(cache)) {
            report(keys(cache, static_cast<int32_t>(layer)), cells.positions.data(), cells.places.data());
        }
        return true;
    }

    // A const method of the object's class, by the end of its mangled name.
    template <class Result, class... Arguments>
    auto method(const Memory* memory, const char* name) const -> Result (*)(const Memory*, Arguments...) {
        const std::string symbol = std::string("_ZNK") + typeid(*memory).name() + name;
        return reinterpret_cast<Result (*)(const Memory*, Arguments...)>(find(symbol.c_str()));
    }

    void* (*find)(const char* symbol);
    void (*report)(const void* keys, const void* positions, const void* places);
};

}  // namespace

// Calls `report` for each layer's tensor of keys. Returns false unless it has found them all.
FITSERVE_EXPORT bool fitserve_cell_positions(void* (*find)(const char* symbol), const void* memory,
                                             void (*report)(const void*, const void*, const void*)) {
    return CellFinder{find, report}.visit(static_cast<const Memory*>(memory));
}
