#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <queue>
#include <thread>
#include <vector>

#ifdef __linux__
#include <pthread.h>
#endif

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

// Pins a thread to a CPU. Where that fails, as after a change of the container's CPUs, the thread runs on any.
void pin(std::thread& thread, int cpu) {
#ifdef __linux__
  if (cpu < 0 || cpu >= CPU_SETSIZE) return;
  cpu_set_t set;
  CPU_ZERO(&set);
  CPU_SET(cpu, &set);
  pthread_setaffinity_np(thread.native_handle(), sizeof set, &set);
#endif
}

std::vector<int> first_threads(int size, const Core* cores) {
  std::vector<int> firsts{0};
  for (int i = 1; cores && i < size; i++) {
    if (cores[i].node != cores[i - 1].node) firsts.push_back(i);
  }
  return firsts;
}

// Runs a call's tasks on this thread, and adds up how long they would take if each went to the thread that is free
// first.
void rehearse(Tally& tally, int threads, int count, Team::Task task, void* context) {
  std::priority_queue<double, std::vector<double>, std::greater<>> ends({}, std::vector<double>(threads));
  double longest = 0;
  for (int i = 0; i < count; i++) {
    const auto started = std::chrono::steady_clock::now();
    task(context, i, 0);
    const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count();
    const double end = ends.top() + seconds;
    ends.pop(), ends.push(end);
    tally.work += seconds, longest = std::max(longest, end);
  }
  tally.calls++, tally.tasks += count, tally.longest += longest;
}

}  // namespace

struct Team::State {
  // A thread's own run of neighbouring tasks, so that it reads memory in one stream. One word holds its end and its
  // next task, so that a thread which comes late can only ever claim a task of the current call.
  struct alignas(128) Run {
    std::atomic<uint64_t> tasks{0};
  };

  State(int size, const Core* cores) : runs(size), speeds_before(size + 1), node_threads(first_threads(size, cores)) {
    for (int i = 0; i < size; i++) speeds_before[i + 1] = speeds_before[i] + (cores ? cores[i].speed : 1);
    node_threads.push_back(size);
  }

  uint64_t first(int thread, int count) const {
    return (count * speeds_before[thread] + speeds_before.back() - 1) / speeds_before.back();
  }

  // Works through the thread's own run, and then helps with the others', its neighbours first.
  void work(int thread) {
    const auto is_open = [](uint64_t tasks) { return uint32_t(tasks) < tasks >> 32; };
    for (size_t i = 0; i < runs.size() && pending.load(std::memory_order_relaxed); i++) {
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
  std::vector<uint64_t> speeds_before;
  std::vector<int> node_threads;  // the first of each node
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

Team::Team(int size, const Core* cores)
    : size(size), nodes(first_threads(size, cores).size()), state_(new State(size, cores)) {
  for (int thread = 1; thread < size; thread++) {
    pin(state_->threads.emplace_back(&State::serve, state_, thread), cores ? cores[thread].cpu : -1);
  }
}

Team::~Team() {
  state_->closing = true;
  state_->announce();
  for (auto& thread : state_->threads) thread.join();
  delete state_;
}

void Team::run(int count, Task task, void* context) {
  if (rehearsal) return rehearse(*rehearsal, size, count, task, context);
  State& state = *state_;
  state.task = task, state.context = context, state.pending = count;
  uint64_t begin = 0;
  for (int thread = 0; thread < size; thread++) {  // a stronger order would wait for each thread's line in turn
    const uint64_t end = state.first(thread + 1, count);
    state.runs[thread].tasks.store(end << 32 | begin, std::memory_order_release);
    begin = end;
  }
  state.announce();
  state.work(0);
  for (int times = 0; state.pending; times += times < kSpins) relax(times);
}

int Team::first_of_node(int node, int count) const { return state_->first(state_->node_threads[node], count); }

void Team::settle(char* pieces, size_t piece_bytes, int count) {
  constexpr size_t kLeastPage = 4096;
  std::atomic<int> arrived{0};
  auto touch = [&](int thread) {
    arrived++;  // no task ends before all have begun, so each thread gets one
    for (int times = 0; arrived < size; times += times < kSpins) relax(times);
    if (!thread) return;  // it may be on any node, so its neighbour stands in
    const size_t end = state_->first(thread + 1, count) * piece_bytes;
    for (size_t at = state_->first(thread > 1 ? thread : 0, count) * piece_bytes; at < end; at += kLeastPage) {
      static_cast<volatile char*>(pieces)[at] = 0;
    }
  };
  run(size, [](void* body, int, int thread) { (*static_cast<decltype(touch)*>(body))(thread); }, &touch);
}

}  // namespace octavo
