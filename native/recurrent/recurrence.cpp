// In both rules a head's state is a matrix, of which each row depends on no other. For each token,
//
//     row = row * decay + amount * key
//     output = row . query
//
// and the rules differ in where the decay and a row's amount come from. A job takes a *strip* of rows through
// all of a sequence's tokens, one by one, so the strip stays in the first-level cache, and the arithmetic is
// the same wherever a batch begins.
#include "recurrent/recurrence.h"

#include <cmath>

#include "recurrent/states.h"
#include "rows/sums.h"

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

constexpr int64_t kStripFloats = 4096;
// A token's inputs lie far from the last one's, where the CPU does not look ahead by itself.
constexpr int64_t kTokensAhead = 2;

struct StateStrip {
    int64_t sequence, head, first_row, rows, width;
};

// What a rule works out for one token and one strip.
struct StripUpdate {
    const float* key;
    const float* query;
    // For each column, and for each row.
    float* decays;
    float* amounts;
    // A row's width of scratch memory.
    float* spare;
};

FITSERVE_INLINE void prefetch_floats(const void* values, size_t count) {
    const size_t bytes = count * sizeof(float);
    for (size_t at = 0; at < bytes; at += kCacheLine) prefetch(static_cast<const uint8_t*>(values) + at);
}

// Of `kLanes` rows, each with `vector`. Inlined, this and the next would have their addresses spilled.
[[gnu::noinline]] Floats dot_rows(const float* rows, int64_t width, const float* vector) {
    Floats sums[kLanes] = {};
    for (int64_t column = 0; column < width; column += kLanes) {
        const auto factor = load<Floats>(vector + column);
        FITSERVE_UNROLL
        for (int row = 0; row < kLanes; ++row) {
            sums[row] = fused(load<Floats>(rows + row * width + column), factor, sums[row]);
        }
    }
    return sums_across(sums);
}

// So many rows at a time leave registers for their amounts and addresses.
constexpr int kRowsUpdated = 4;

// Updates the rows from `first` on, and leaves their outputs to be summed across. With `Fetches`, as many floats
// from `ahead` on are fetched meanwhile.
template <bool Fetches>
[[gnu::noinline]] void update_rows(const float* from, float* to, int64_t width, const StripUpdate& update,
                                   int64_t first, const float* ahead, Floats* outputs) {
    const float* keys = update.key;
    const float* queries = update.query;
    const float* decays = update.decays;
    Floats amounts[kRowsUpdated];
    Floats sums[kRowsUpdated] = {};
    FITSERVE_UNROLL
    for (int row = 0; row < kRowsUpdated; ++row) amounts[row] = splat(update.amounts[first + row]);
    for (int64_t column = 0; column < width; column += kLanes) {
        if constexpr (Fetches) prefetch_floats(ahead + column * kRowsUpdated, int64_t{kRowsUpdated} * kLanes);
        const auto key = load<Floats>(keys + column);
        const auto query = load<Floats>(queries + column);
        const auto decay = load<Floats>(decays + column);
        FITSERVE_UNROLL
        for (int row = 0; row < kRowsUpdated; ++row) {
            const Floats state = fused(amounts[row], key, load<Floats>(from + row * width + column) * decay);
            store(to + row * width + column, state);
            sums[row] = fused(state, query, sums[row]);
        }
    }
    FITSERVE_UNROLL
    for (int row = 0; row < kRowsUpdated; ++row) outputs[row] = sums[row];
}

// The amount corrects what the decayed state recalls for the key toward the token's value.
class DeltaRule {
  public:
    static constexpr int kStateSource = 5;

    explicit DeltaRule(const Tensor& node)
        : values(*node.src[2]),
          table(*node.src[kStateSource]),
          output_scale(1 / std::sqrt(static_cast<float>(values.ne[0]))),
          queries_(*node.src[0]),
          keys_(*node.src[1]),
          gates_(*node.src[3]),
          betas_(*node.src[4]) {}

    void prepare(const StateStrip& strip, int64_t token, const float* state, StripUpdate& update) const {
        // Several heads may share a key and a query.
        const auto shared_row = [&](const Tensor& tensor) {
            return tensor.at<float>(strip.head % tensor.ne[1], token, strip.sequence * tensor.ne[3] / values.ne[3]);
        };
        const auto own_row = [&](const Tensor& tensor) { return tensor.at<float>(strip.head, token, strip.sequence); };
        update.key = shared_row(keys_);
        update.query = shared_row(queries_);
        const float* wanted = own_row(values) + strip.first_row;
        const float* gates = own_row(gates_);
        if (token + kTokensAhead < values.ne[2]) {
            const auto later = [](const float* row, const Tensor& tensor) {
                return reinterpret_cast<const uint8_t*>(row) + kTokensAhead * tensor.nb[2];
            };
            prefetch_floats(later(update.key, keys_), strip.width);
            prefetch_floats(later(update.query, queries_), strip.width);
            prefetch_floats(later(wanted, values), strip.rows);
            prefetch_floats(later(gates, gates_), gates_.ne[0]);
        }
        const Floats head_decay = exponential(splat(gates[0]));
        for (int64_t column = 0; column < strip.width; column += kLanes) {
            const Floats decay = gates_.ne[0] == 1 ? head_decay : exponential(load<Floats>(gates + column));
            store(update.decays + column, decay);
            store(update.spare + column, decay * load<Floats>(update.key + column));
        }
        const float beta = *own_row(betas_);
        for (int64_t row = 0; row < strip.rows; row += kLanes) {
            const Floats recalled = dot_rows(state + row * strip.width, strip.width, update.spare);
            store(update.amounts + row, (load<Floats>(wanted + row) - recalled) * beta);
        }
    }

    const Tensor &values, &table;
    const Tensor* const ids = nullptr;
    const float output_scale;

  private:
    const Tensor &queries_, &keys_, &gates_, &betas_;
};

// The amount is the token's value times its time step, which also sets the decay.
class Mamba2Rule {
  public:
    explicit Mamba2Rule(const Tensor& node)
        : values(*node.src[1]),
          table(*node.src[0]),
          ids(node.src[6]),
          time_steps_(*node.src[2]),
          rates_(*node.src[3]),
          keys_(*node.src[4]),
          queries_(*node.src[5]) {}

    void prepare(const StateStrip& strip, int64_t token, const float* /*state*/, StripUpdate& update) const {
        const int64_t group = strip.head * keys_.ne[1] / values.ne[1];
        update.key = keys_.at<float>(group, token, strip.sequence);
        update.query = queries_.at<float>(group, token, strip.sequence);
        const float step = softplus(time_steps_.at<float>(token, strip.sequence)[strip.head]);
        const Floats decay = exponential(splat(step * *rates_.at<float>(strip.head)));
        for (int64_t column = 0; column < strip.width; column += kLanes) store(update.decays + column, decay);
        const float* own = values.at<float>(strip.head, token, strip.sequence) + strip.first_row;
        map_row(strip.rows, update.amounts, [=](Floats x) { return x * step; }, own);
    }

    const Tensor &values, &table;
    const Tensor* const ids;
    const float output_scale = 1;

  private:
    const Tensor &time_steps_, &rates_, &keys_, &queries_;
};

// Stands in for a gather that was dropped.
class LocateStates final : public Step {
  public:
    explicit LocateStates(States& states) : states_(states) {}
    void run(Worker& worker) override { states_.locate(worker); }

  private:
    States& states_;
};

template <class Rule>
class Recurrence final : public Step {
  public:
    explicit Recurrence(const Tensor& node)
        : node_(node),
          rule_(node),
          states_(node, rule_.table, rule_.ids, rule_.values),
          width_(rule_.table.ne[0]),
          head_rows_(rule_.table.ne[1]),
          strip_rows_(std::min(head_rows_, round_up(divide_up(kStripFloats, width_), kLanes))) {}

    // As `States::take_copies`.
    bool take_copies(const ggml::Graph& graph, int32_t start, int32_t place, PlannedSteps& planned) {
        if (!states_.take_copies(graph, start, place, planned)) return false;
        is_located_earlier_ = start != place;
        if (is_located_earlier_) planned[graph.nodes[start]] = std::make_unique<LocateStates>(states_);
        return true;
    }

    size_t own_bytes() const override {
        Carver carver;
        carve(carver);
        return std::max(carver.used(), states_.own_bytes());
    }

    void run(Worker& worker) override {
        if (!is_located_earlier_) states_.locate(worker);
        Carver carver(worker.scratch());
        const StripUpdate update = carve(carver);
        const int64_t heads = rule_.values.ne[1];
        const int64_t strips = divide_up(head_rows_, strip_rows_);
        worker.share(states_.sequences * heads * strips, [&](int64_t job) {
            const int64_t first_row = job % strips * strip_rows_;
            const int64_t rows = std::min(strip_rows_, head_rows_ - first_row);
            advance({job / strips / heads, job / strips % heads, first_row, rows, width_}, update);
        });
        states_.settle(worker);
    }

  private:
    StripUpdate carve(Carver& carver) const {
        return {.key = nullptr,
                .query = nullptr,
                .decays = carver.take<float>(width_),
                .amounts = carver.take<float>(strip_rows_),
                .spare = carver.take<float>(width_)};
    }

    void advance(const StateStrip strip, StripUpdate update) const {
        const int64_t heads = rule_.values.ne[1];
        const int64_t tokens = rule_.values.ne[2];
        const int64_t start = (strip.head * head_rows_ + strip.first_row) * strip.width;
        const float* from = states_.old_state(strip.sequence) + start;
        float* out = node_.at<float>(0) + (strip.sequence * tokens * heads + strip.head) * head_rows_ + strip.first_row;
        for (int64_t token = 0; token < tokens; ++token, out += heads * head_rows_) {
            // Until the first snapshot is due, the state is kept where that one belongs.
            float* to = states_.new_state(strip.sequence, std::min(states_.snapshots, tokens - token) - 1) + start;
            rule_.prepare(strip, token, from, update);
            if (token + kTokensAhead < tokens) prefetch_floats(out + kTokensAhead * heads * head_rows_, strip.rows);
            const auto update_some = token == 0 ? update_rows<true> : update_rows<false>;
            for (int64_t first = 0; first < strip.rows; first += kLanes) {
                Floats outputs[kLanes];
                for (int row = 0; row < kLanes; row += kRowsUpdated) {
                    const int64_t at = (first + row) * strip.width;
                    // A thread's next job is usually the next strip.
                    const float* ahead = from + at + strip.rows * strip.width;
                    update_some(from + at, to + at, strip.width, update, first + row, ahead, outputs + row);
                }
                store(out + first, sums_across(outputs) * rule_.output_scale);
            }
            from = to;
        }
    }

    const Tensor& node_;
    Rule rule_;
    States states_;
    int64_t width_, head_rows_, strip_rows_;
    bool is_located_earlier_ = false;
};

bool is_whole_vectors(const Tensor& table) {
    return table.ne[0] % kLanes == 0 && table.ne[1] % kLanes == 0 && ggml::library.is_contiguous(&table);
}

bool is_delta_rule(const Tensor& node) {
    return ggml::op_of(node) == Op::gated_delta_net && is_whole_vectors(*node.src[DeltaRule::kStateSource]);
}

// Mamba-1 has a rate of decay for each column.
bool is_mamba2_scan(const Tensor& node) {
    return ggml::op_of(node) == Op::ssm_scan && node.src[3]->ne[0] == 1 && is_whole_vectors(*node.src[0]);
}

void plan_after_gather(const ggml::Graph& graph, int32_t place, PlannedSteps& planned) {
    for (const Reader reader : readers_of(graph, place).value_or(std::vector<Reader>{})) {
        const Tensor& node = *graph.nodes[reader.place];
        if (reader.source != DeltaRule::kStateSource || !is_delta_rule(node)) continue;
        auto step = std::make_unique<Recurrence<DeltaRule>>(node);
        if (step->take_copies(graph, place, reader.place, planned)) planned[&node] = std::move(step);
        return;
    }
}

}  // namespace

void plan_recurrence(const ggml::Graph& graph, int32_t place, PlannedSteps& planned) {
    const Tensor& node = *graph.nodes[place];
    if (is_delta_rule(node)) {
        planned[&node] = std::make_unique<Recurrence<DeltaRule>>(node);
    } else if (is_mamba2_scan(node)) {
        auto step = std::make_unique<Recurrence<Mamba2Rule>>(node);
        step->take_copies(graph, place, place, planned);
        planned[&node] = std::move(step);
    } else if (ggml::op_of(node) == Op::get_rows && node.src[1]->rows() == 1) {
        plan_after_gather(graph, place, planned);
    }
}

}  // namespace fitserve
