// The header of a matrix of integers: each input's root mean square over all the outputs.
//
// Weights are divided by it and activations multiplied, so that each input gets range in proportion to its effect.
#pragma once

#include "panels.h"

namespace {

// Computes the balance and writes it as the matrix's header. It sums in a fixed order, so that threads change nothing.
void put_balance(const Matrix& m, const void* source, Team& team) {
  constexpr int kWidth = 256;
  float* const balance = static_cast<float*>(m.data);
  const int rows = m.outputs * (m.gate ? 2 : 1);
  parallel_for(ceil_div(m.inputs, kWidth), team, [&](int task, int) {
    const int begin = task * kWidth, size = least(kWidth, m.inputs - begin);
    alignas(64) float values[kWidth] = {}, squares[kWidth] = {};
    for (size_t row = 0; row < size_t(rows); row++) {
      widen_row(m.dtype, source, row * m.inputs + begin, size, values);
      for (int i = 0; i < size; i += kLanes) {
        store(squares + i, fma(load(values + i), load(values + i), load(squares + i)));
      }
    }
    for (int i = 0; i < size; i++) balance[begin + i] = sqrtf(squares[i] / rows);
  });
}

// Fills `values`, up to `size`, with one output's balanced weights.
INLINE void balance_weights(const Matrix& m, const void* source, size_t row, float scale, float* values, int size) {
  widen_row(m.dtype, source, row * m.inputs, m.inputs, values);
  for (int i = 0; i < size; i += kLanes) {
    const vf by = load(static_cast<const float*>(m.data) + i);
    store(values + i, by > 0 ? load(values + i, m.inputs - i) / by * scale : vf{});
  }
}

// Fills `values` with `size` of a row's normalized and balanced activations, from input `begin` on.
INLINE void balance_activations(const Matrix& m, const float* x, float scale, Norm norm, int begin, int size,
                                float* values) {
  for (int i = begin; i < begin + size; i += kLanes) {
    const vf value = load(x + i, m.inputs - i) * scale * load(static_cast<const float*>(m.data) + i);
    store(values + i - begin, norm.weight ? value * load(norm.weight + i, m.inputs - i) : value);
  }
}

}  // namespace
