#include "team.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace octavo {
namespace {

constexpr int kSpins = 200;
constexpr auto kWakeful = std::chrono::milliseconds(3);  // outlasts the gap between two steps

// Waits a little; after the first few times, in a way that lets another thread have the core.
void relax(int times) {
  if (times >= kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

struct Team::State {
  // A thread's own run of neighbouring tasks, so that it reads memory in one stream. One word holds its end and its
  // next task, so that a thread which comes late can only ever claim a task of the current call.
  struct alignas(128) Run {
    std::atomic<uint64_t> tasks{0};
  };

  explicit State(int size) : runs(size) {}

  // Works through the thread's own run, and then helps with the others'.
  void work(int thread) {
    const auto is_open = [](uint64_t tasks) { return uint32_t(tasks) < tasks >> 32; };
    for (size_t i = 0; i < runs.size(); i++) {
      auto& tasks = runs[(thread + i) % runs.size()].tasks;
      int done = 0;
      for (uint64_t claim; is_open(tasks.load(std::memory_order_relaxed)) && is_open(claim = tasks++); done++) {
        task(context, uint32_t(claim), thread);
      }
      if (done) pending -= done;
    }
  }

  void serve(int thread) {
    for (uint64_t seen = 0; !closing; work(thread)) {
      const auto since = std::chrono::steady_clock::now();
      for (int times = 0; calls == seen; times++) {
        relax(times);
        if (times < kSpins || std::chrono::steady_clock::now() - since < kWakeful) continue;
        std::unique_lock lock(mutex);
        sleepers++;
        wake.wait(lock, [&] { return calls != seen; });
        sleepers--;
      }
      seen = calls;
    }
  }

  void announce() {
    calls++;
    if (sleepers) {
      std::lock_guard lock(mutex);
      wake.notify_all();
    }
  }

  std::vector<Run> runs;
  std::vector<std::thread> threads;
  Task task = nullptr;
  void* context = nullptr;
  alignas(128) std::atomic<int> pending{0};
  alignas(128) std::atomic<uint64_t> calls{0};
  std::atomic<int> sleepers{0};
  std::atomic<bool> closing{false};
  std::mutex mutex;
  std::condition_variable wake;
};

Team::Team(int size) : size(size), state_(new State(size)) {
  for (int thread = 1; thread < size; thread++) state_->threads.emplace_back(&State::serve, state_, thread);
}

Team::~Team() {
  state_->closing = true;
  state_->announce();
  for (auto& thread : state_->threads) thread.join();
  delete state_;
}

void Team::run(int count, Task task, void* context) {
  State& state = *state_;
  state.task = task, state.context = context, state.pending = count;
  const auto first = [&](int thread) { return (uint64_t(count) * thread + size - 1) / size; };
  for (int thread = 0; thread < size; thread++) state.runs[thread].tasks = first(thread + 1) << 32 | first(thread);
  state.announce();
  state.work(0);
  for (int times = 0; state.pending; times += times < kSpins) relax(times);
}

}  // namespace octavo
