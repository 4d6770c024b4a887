// A matrix for each head, as latent attention folds them into its queries and its result.
#pragma once

#include "linear.h"
#include "rope.h"

namespace {

void head_linear(const HeadMatrices& h, const float* x, int rows, const float* rotation, float* out, Team& team) {
  static thread_local Scratch<Product> list;
  Product* const products = list.get(h.count);
  const int inputs = h.each->inputs + h.rotary, outputs = h.each->outputs + h.rotary;
  for (int i = 0; i < h.count; i++) {
    products[i] = {h.each + i, x + i * inputs, nullptr, rows, {}, out + i * outputs, false, h.count * inputs};
  }
  multiply_all(products, rows ? h.count : 0, team);
  for_rows(h.rotary ? rows : 0, team, [&](size_t row) {
    for (size_t next = row * h.count + 1; next <= (row + 1) * h.count; next++) {
      rotate_into(out + next * outputs - h.rotary, x + next * inputs - h.rotary, rotation + row * h.rotary,
                  h.rotary / 2, h.paired);
    }
  });
}

}  // namespace
