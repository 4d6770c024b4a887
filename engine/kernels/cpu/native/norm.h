// RMS norm.
#pragma once

#include "parallel.h"

namespace {

INLINE float norm_scale(const float* x, int size, float eps) {
  vf squares{};
  for (int i = 0; i < size; i += kLanes) {
    const vf value = load(x + i, size - i);
    squares = fma(value, value, squares);
  }
  return 1.f / sqrtf(sum(squares) / size + eps);
}

INLINE void normalize(const float* x, int size, Norm norm, float* out, bool add = false) {
  const float scale = norm_scale(x, size, norm.eps);
  for (int i = 0; i < size; i += kLanes) {
    const vf value = load(x + i, size - i) * scale * load(norm.weight + i, size - i);
    store(out + i, add ? value + load(out + i, size - i) : value, size - i);
  }
}

void norm(const float* x, int rows, int size, Norm norm, float* out, bool add, Team& team) {
  for_rows(rows, team, [&](size_t row) { normalize(x + row * size, size, norm, out + row * size, add); });
}

}  // namespace
