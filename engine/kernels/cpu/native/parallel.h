// Hands work to the team. No result depends on which thread computed it.
#pragma once

#include <cstdlib>
#include <new>
#include <utility>

#include "simd.h"

namespace {

// A buffer that is reused from call to call. Its content is not kept.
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

// Cuts arrays from one piece of memory. Given no memory, it only adds up how much they need.
struct Carver {
  char* memory = nullptr;
  size_t used = 0;

  template <class T> T* take(size_t count) {
    const size_t at = std::exchange(used, used + (count * sizeof(T) + 63) / 64 * 64);
    return memory ? reinterpret_cast<T*>(memory + at) : nullptr;
  }
};

// Calls body(task, thread) for each task below `count`.
template <class Body> void parallel_for(int count, Team& team, Body body) {
  if (count > 1 && team.size > 1) {
    return team.run(count, [](void* body, int task, int thread) { (*static_cast<Body*>(body))(task, thread); }, &body);
  }
  for (int task = 0; task < count; task++) body(task, 0);
}

// Calls `body` for each row. It is for cheap work, where a few rows are not worth waking a thread for.
template <class Body> void for_rows(int rows, Team& team, Body body) {
  constexpr int kFewRows = 4;
  const int each = rows <= kFewRows ? kFewRows : least(kFewRows, ceil_div(rows, team.size));
  parallel_for(ceil_div(rows, each), team, [&](int task, int) {
    for (int row = task * each; row < least(rows, (task + 1) * each); row++) body(row);
  });
}

template <class S> INLINE int row_count(const S* spans, int count) {
  return spans[count - 1].row + spans[count - 1].width;
}

// Returns the last item whose `first` is at most `index`.
template <class T> INLINE const T& last_from(const T* items, int count, int T::*first, int index) {
  int low = 0, high = count - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    items[middle].*first <= index ? low = middle : high = middle - 1;
  }
  return items[low];
}

template <class S> INLINE const S& span_of(const S* spans, int count, int row) {
  return last_from(spans, count, &S::row, row);
}

}  // namespace
