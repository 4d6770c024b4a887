// Hands work to OpenMP's threads, which torch shares. No result depends on which thread computed it.
#pragma once

#include <cstdlib>
#include <new>

#include "simd.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

constexpr int kMaxThreads = 1024;

// Memory that is kept from call to call, and whose content is not.
template <class T> class Scratch {
 public:
  ~Scratch() { free(data_); }

  T* get(size_t count) {
    if (count > capacity_) {
      free(data_);
      data_ = static_cast<T*>(aligned_alloc(64, (count * sizeof(T) + 63) / 64 * 64));
      capacity_ = data_ ? count : 0;
      if (!data_) throw std::bad_alloc();
    }
    return data_;
  }

 private:
  T* data_ = nullptr;
  size_t capacity_ = 0;
};

// Calls body(task, thread) for each task below `count`. A thread works through a run of neighbouring tasks, so
// that it reads memory in one stream, and then helps with the others' runs: the front end may have taken a core.
template <class Body> void parallel_for(int count, int threads, Body body) {
  threads = least(threads, count);
#ifdef _OPENMP
  if (threads > 1) {
    struct alignas(64) Run {
      int next, end;
    } runs[kMaxThreads];
    for (int t = 0; t < threads; t++) runs[t] = {int(int64_t(count) * t / threads), int(int64_t(count) * (t + 1) / threads)};
#pragma omp parallel num_threads(threads)
    for (int thread = omp_get_thread_num(), i = 0; i < threads; i++) {
      Run& run = runs[(thread + i) % threads];
      while (__atomic_load_n(&run.next, __ATOMIC_RELAXED) < run.end) {
        const int task = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED);
        if (task < run.end) body(task, thread);
      }
    }
    return;
  }
#endif
  for (int task = 0; task < count; task++) body(task, 0);
}

// For cheap work on each row: a few rows are not worth waking a thread for.
template <class Body> void for_rows(int rows, int threads, Body body) {
  constexpr int kRowsPerTask = 4;
  parallel_for(ceil_div(rows, kRowsPerTask), threads, [&](int task, int) {
    for (int row = task * kRowsPerTask; row < least(rows, (task + 1) * kRowsPerTask); row++) body(row);
  });
}

}  // namespace
