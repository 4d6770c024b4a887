// Scaling, capping and activations, which treat each value on its own.
#pragma once

#include "linear.h"

namespace {

void pointwise(const Pointwise& p, float* x, int rows, Team& team) {
  constexpr int kPiece = 1 << 14;  // a row of logits is worth sharing out
  const int pieces = ceil_div(p.size, kPiece);
  const auto change = [&](size_t row, int first) {
    float* const values = x + row * p.size;
    for (int i = first, n = least(kPiece, p.size - first); n > 0; i += kLanes, n -= kLanes) {
      vf value = load(values + i, n);
      if (p.gate) value = activate(p.gate, value) * load(p.gated + row * p.stride + i, n);
      store(values + i, (p.capped ? tanh(value * (1.f / p.factor)) : value) * p.factor, n);
    }
  };
  if (pieces == 1) return for_rows(rows, team, [&](size_t row) { change(row, 0); });
  parallel_for(rows * pieces, team, [&](int task, int) { change(task / pieces, task % pieces * kPiece); });
}

// Applies an activation to a result that was made without it. With `halves`, a row is `size` gates and then the values
// that they gate.
void activate_rows(Gate gate, bool halves, const float* x, int rows, int size, float* out, Team& team) {
  for_rows(rows, team, [&](size_t row) {
    const float* const from = x + row * size * (1 + halves);
    for (int i = 0, n = size; n > 0; i += kLanes, n -= kLanes) {
      const vf first = load(from + i, n);
      store(out + row * size + i, halves ? gated(gate, first, load(from + size + i, n)) : activate(gate, first), n);
    }
  });
}

}  // namespace
