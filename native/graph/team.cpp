#include "graph/team.h"

#include <chrono>

namespace fitserve {
namespace {

// Longer than most jobs, so that a thread sleeps only when the one that it waits for has lost its core.
// Its own core is then free for that one.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerLook = 64;

void relax() {
#ifdef __x86_64__
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
}

}  // namespace

void Team::prepare(int threads, size_t own_bytes, size_t shared_bytes) {
    if (seats.size() < static_cast<size_t>(threads)) seats = std::vector<Seat>(threads);
    for (Seat& seat : seats) {
        seat.turn = 0;
        seat.counters[0].taken.store(0, std::memory_order_relaxed);
        seat.scratch.reserve(own_bytes);
    }
    shared.reserve(shared_bytes);
}

void Worker::reserve_shared(size_t size) {
    if (size <= team_.shared.size()) return;
    // All must have seen the old size before it changes.
    barrier();
    if (index == 0) team_.shared.reserve(size);
    barrier();
}

void Worker::barrier() {
    if (count == 1) return;
    const int32_t round = team_.round.load(std::memory_order_relaxed);
    if (team_.arrived.fetch_add(1, std::memory_order_acq_rel) == count - 1) {
        team_.arrived.store(0, std::memory_order_relaxed);
        team_.round.fetch_add(1);
        if (team_.sleepers.load() > 0) team_.round.notify_all();
        return;
    }
    using Clock = std::chrono::steady_clock;
    Clock::time_point deadline;
    for (int looks = 0; looks < 2 || Clock::now() < deadline; ++looks) {
        // Most waits end before the clock is worth reading.
        if (looks == 1) deadline = Clock::now() + kSpinTime;
        for (int spins = 0; spins < kSpinsPerLook; ++spins) {
            if (team_.round.load(std::memory_order_acquire) != round) return;
            relax();
        }
    }
    team_.sleepers.fetch_add(1);
    team_.round.wait(round);
    team_.sleepers.fetch_sub(1);
}

}  // namespace fitserve
