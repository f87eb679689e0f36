// llama.cpp joins a sequence's remembered inputs and its new ones into a *window*, [times, channels, sequences],
// convolves that, and remembers the window's end. That transposes every input, and leaves no two channels side
// by side for a vector. Where we take all of the window's readers, we keep it *by time*, as [channels, times,
// sequences].
#include "recurrent/convolution.h"

#include <algorithm>

#include "simd/isa.h"

namespace fitserve {
namespace {

using ggml::Op;
using ggml::Tensor;

constexpr int kMostTaps = 8;
// A job's share, whose weights and last few inputs stay in the first-level cache.
constexpr int64_t kJobChannels = 512, kJobTokens = 32;

// Of a window that is kept by time.
float* inputs_at(const Tensor& window, int64_t time, int64_t sequence) {
    return window.at<float>(0, sequence) + time * window.ne[1];
}

// Calls `job(first channel, channels, first, end)` for blocks of the channels and of `count` other things.
template <class Job>
void share_blocks(Worker& worker, int64_t channels, int64_t count, int64_t each, Job job) {
    const int64_t blocks = divide_up(channels, kJobChannels);
    worker.share(blocks * divide_up(count, each), [&](int64_t number) {
        const int64_t channel = number % blocks * kJobChannels;
        const int64_t first = number / blocks * each;
        job(channel, std::min(kJobChannels, channels - channel), first, std::min(count, first + each));
    });
}

void copy_strided(int64_t count, const float* from, int64_t from_stride, float* to, int64_t to_stride) {
    FITSERVE_UNROLL
    for (int64_t at = 0; at < count; ++at) to[at * to_stride] = from[at * from_stride];
}

class JoinWindow final : public Step {
  public:
    explicit JoinWindow(const Tensor& window) : window_(window), past_(*window.src[0]), fresh_(*window.src[1]) {}

    void run(Worker& worker) override {
        const int64_t times = past_.ne[0];
        const int64_t tokens = fresh_.ne[0];
        const auto join = [&](int64_t channel, int64_t channels, int64_t first, int64_t end) {
            for (int64_t row = first; row < end; ++row) {
                const int64_t sequence = row / tokens;
                const int64_t token = row % tokens;
                for (int64_t time = 0; time < times && token == 0; ++time) {
                    copy_strided(channels, past_.at<float>(channel, sequence) + time, times,
                                 inputs_at(window_, time, sequence) + channel, 1);
                }
                std::memcpy(inputs_at(window_, times + token, sequence) + channel,
                            fresh_.at(channel, sequence) + token * fresh_.nb[0], channels * sizeof(float));
            }
        };
        share_blocks(worker, window_.ne[1], tokens * window_.ne[2], kJobTokens, join);
    }

  private:
    const Tensor &window_, &past_, &fresh_;
};

// A copy of the window's end to the cache. For drafts, the ends after each of the last tokens are set as rows.
class RememberWindow final : public Step {
  public:
    RememberWindow(const Tensor& node, const Tensor& window)
        : node_(node), window_(window), read_(*node.src[0]), has_snapshots_(ggml::op_of(node) == Op::set_rows) {}

    bool is_understood() const {
        const int axis = has_snapshots_ ? 2 : 1;
        const bool reads_ends = read_.ne[axis] == window_.ne[1] && read_.nb[axis] == window_.nb[1] &&
                                read_.ne[axis + 1] == window_.ne[2] && read_.nb[axis + 1] == window_.nb[2] &&
                                read_.has_float_rows() && first_time() + read_.ne[0] + ends() - 1 <= window_.ne[0];
        if (!reads_ends || !node_.has_float_rows() || owner_of(&node_) == &window_) return false;
        if (has_snapshots_) {
            return read_.nb[1] == sizeof(float) && node_.nb[2] == node_.ne[0] * sizeof(float) &&
                   node_.src[1]->type == ggml::Type::i32 && node_.src[1]->rows() == 1;
        }
        return ggml::op_of(node_) == Op::cpy && read_.ne[3] == 1 &&
               (has_row_for_each() || ggml::library.is_contiguous(&node_));
    }

    void run(Worker& worker) override {
        const int64_t times = read_.ne[0];
        const auto remember = [&](int64_t channel, int64_t channels, int64_t number, int64_t /*next*/) {
            const int64_t sequence = number / ends();
            const int64_t end = number % ends();
            for (int64_t time = 0; time < times; ++time) {
                copy_strided(channels, inputs_at(window_, first_time() + end + time, sequence) + channel, 1,
                             target(end, sequence) + channel * times + time, times);
            }
        };
        share_blocks(worker, window_.ne[1], ends() * window_.ne[2], 1, remember);
    }

  private:
    int64_t first_time() const { return static_cast<int64_t>(read_.view_offs / sizeof(float)); }
    int64_t ends() const { return has_snapshots_ ? read_.ne[1] : 1; }
    bool has_row_for_each() const { return node_.ne[1] == window_.ne[2] && node_.rows() == node_.ne[1]; }

    float* target(int64_t end, int64_t sequence) const {
        if (has_snapshots_) {
            return node_.at<float>(load<int32_t>(node_.src[1]->at(0) + end * node_.src[1]->nb[0]), 0, sequence);
        }
        if (has_row_for_each()) return node_.at<float>(sequence);
        return node_.at<float>(0) + sequence * read_.ne[0] * read_.ne[1];
    }

    const Tensor &node_, &window_, &read_;
    bool has_snapshots_;
};

// The same arithmetic for both layouts of the window.
class Convolution final : public Step {
  public:
    Convolution(const Tensor& node, bool is_by_time)
        : node_(node), window_(*node.src[0]), taps_(node.src[1]->ne[0]), is_by_time_(is_by_time) {}

    size_t own_bytes() const override { return 2 * kBlockFloats * sizeof(float); }

    void run(Worker& worker) override {
        auto* weights = reinterpret_cast<float*>(worker.scratch());
        float* gathered = weights + kBlockFloats;
        const auto convolve_block = [&](int64_t channel, int64_t channels, int64_t first, int64_t end) {
            gather(*node_.src[1], node_.src[1]->at<float>(channel), channels, weights);
            for (int64_t row = first; row < end; ++row) {
                const int64_t sequence = row / node_.ne[1];
                const int64_t token = row % node_.ne[1];
                float* out = node_.at<float>(token, sequence) + channel;
                if (is_by_time_) {
                    convolve(inputs_at(window_, token, sequence) + channel, window_.ne[1], weights, channels, out);
                } else {
                    gather(window_, window_.at<float>(channel, sequence) + token, channels, gathered);
                    convolve(gathered, kJobChannels, weights, channels, out);
                }
            }
        };
        share_blocks(worker, node_.ne[0], node_.rows(), kJobTokens, convolve_block);
    }

  private:
    static constexpr size_t kBlockFloats = kMostTaps * kJobChannels;

    // From a row for each channel to a row for each tap.
    void gather(const Tensor& tensor, const float* from, int64_t channels, float* to) const {
        const auto stride = static_cast<int64_t>(tensor.nb[1] / sizeof(float));
        for (int64_t tap = 0; tap < taps_; ++tap)
            copy_strided(channels, from + tap, stride, to + tap * kJobChannels, 1);
    }

    void convolve(const float* inputs, int64_t stride, const float* weights, int64_t channels, float* out) const {
        const int64_t taps = taps_;
        for (int64_t at = 0; at < channels; at += kLanes) {
            Floats sum{};
            for (int64_t tap = 0; tap < taps; ++tap) {
                const auto weight = load<Floats>(weights + tap * kJobChannels + at);
                sum = fused(load<Floats>(inputs + tap * stride + at), weight, sum);
            }
            store(out + at, sum);
        }
    }

    const Tensor &node_, &window_;
    int64_t taps_;
    bool is_by_time_;
};

bool is_convolution(const Tensor& node) {
    return ggml::op_of(node) == Op::ssm_conv && node.ne[0] % kLanes == 0 && node.src[0]->has_float_rows() &&
           node.src[1]->has_float_rows() && node.src[1]->ne[0] <= kMostTaps;
}

// The new inputs are a transposed view, so their channels lie side by side.
bool is_window(const Tensor& node) {
    if (ggml::op_of(node) != Op::concat || node.op_params[0] != 0 || node.type != ggml::Type::f32) return false;
    const Tensor& past = *node.src[0];
    return node.ne[3] == 1 && past.has_float_rows() && past.nb[1] == past.ne[0] * sizeof(float) &&
           node.src[1]->nb[1] == sizeof(float);
}

void plan_by_time(const ggml::Graph& graph, int32_t place, PlannedSteps& planned) {
    const Tensor& window = *graph.nodes[place];
    PlannedSteps steps;
    for (const Reader reader : readers_of(graph, place).value_or(std::vector<Reader>{})) {
        const Tensor& node = *graph.nodes[reader.place];
        if (reader.source != 0 || planned.contains(&node)) return;
        if (is_convolution(node) && node.src[0] == &window) {
            steps[&node] = std::make_unique<Convolution>(node, true);
            continue;
        }
        auto step = std::make_unique<RememberWindow>(node, window);
        if (!step->is_understood()) return;
        steps[&node] = std::move(step);
    }
    if (steps.empty()) return;
    steps[&window] = std::make_unique<JoinWindow>(window);
    planned.merge(steps);
}

}  // namespace

void plan_convolution(const ggml::Graph& graph, int32_t place, PlannedSteps& planned) {
    const Tensor& node = *graph.nodes[place];
    if (is_convolution(node)) planned[&node] = std::make_unique<Convolution>(node, false);
    if (is_window(node)) plan_by_time(graph, place, planned);
}

}  // namespace fitserve
