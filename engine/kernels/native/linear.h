// Linear layers, with the norm before them and the bias, gated activation and residual after them.
#pragma once

#include "norm.h"
#include "packing.h"

namespace {

constexpr int kBandBytes = 384 << 10;  // of activations that stay in the L2 cache while all the weights pass by
constexpr int kLeastBandTiles = 4;
constexpr int kStreamAheadBytes = 2048;
constexpr int kWideRows = kRegisters == 32 ? 5 : 2;  // so few rows leave registers for two panels at once

INLINE vf activate(Gate gate, vf x) {
  return x * sigmoid(gate == kSilu ? x : 1.59576912f * fma(0.044715f * x * x, x, x));
}

// Finishes one row's two vectors of panel `p`.
INLINE void finish(const Matrix& m, int p, vf first, vf second, float* out, bool add) {
  const auto put = [&](int at, vf value) {
    store(out + at, add ? value + load(out + at, m.outputs - at) : value, m.outputs - at);
  };
  const int at = p * panel_outputs(m), left = m.outputs - at;
  if (m.bias) {
    first += load(m.bias + at, left);
    second += m.gate ? load(m.bias + m.outputs + at, left) : load(m.bias + at + kLanes, left - kLanes);
  }
  if (m.gate) return put(at, activate(m.gate, first) * second);
  put(at, first);
  put(at + kLanes, second);
}

template <int Rows, int Panels, class A, class W>
__attribute__((noinline)) void linear_tile(const Matrix& m, const A* tile, int p, Ahead ahead, float* out, bool add) {
  vf sums[Rows][2 * Panels], kept[Rows][2 * Panels];
  const W* panel = static_cast<const W*>(m.data) + p * panel_size(m);
  for (int r = 0; r < Rows; r++) {
    for (int i = 0; i < Panels * panel_outputs(m); i += 16) {
      __builtin_prefetch(out + size_t(r) * m.outputs + p * panel_outputs(m) + i, 1);
    }
  }
  multiply<kPanel>(tile, panel, panel_size(m), ceil_div(m.inputs, 2), ahead, sums);
  UNROLL for (int r = 0; r < Rows; r++) {  // only `kept` is indexed at run time, so `sums` can stay in registers
    UNROLL for (int v = 0; v < 2 * Panels; v++) kept[r][v] = sums[r][v];
  }
  for (int i = 0; i < Rows * Panels; i++) {
    const int r = i / Panels, q = i % Panels;
    finish(m, p + q, kept[r][2 * q], kept[r][2 * q + 1], out + size_t(r) * m.outputs, add);
  }
}

template <class W> void linear_as(const Matrix& m, const float* x, int rows, Norm norm, float* out, bool add, Team& team) {
  using A = Activation<W>;
  static thread_local Scratch<A> scratch;
  const size_t padded = round_up(m.inputs, kChunk<A>), panel_bytes = panel_size(m) * sizeof(W);
  A* const packed = scratch.get(rows * padded);
  const int tiles = ceil_div(rows, kTileRows), panels = panel_count(m);
  const auto first_row = [&](int tile) { return size_t(rows) * tile / tiles; };  // tiles of nearly equal height
  const auto panel_at = [&](int p) { return static_cast<const char*>(m.data) + p * panel_bytes; };

  parallel_for(tiles, team, [&](int tile, int) {
    const size_t first = first_row(tile), height = first_row(tile + 1) - first;
    for (size_t r = 0; r < height; r++) {
      const float* row = x + (first + r) * m.inputs;
      const float scale = norm.weight ? norm_scale(row, m.inputs, norm.eps) : 1.f;
      put_row(packed + first * padded, height, r, row, m.inputs, scale, norm.weight);
    }
  });

  constexpr int kPairBytes = 2 * kPanel * sizeof(W);
  if (rows <= kWideRows) {  // bound by memory, which two streams keep busier than one
    return with_count<kWideRows>(rows, [&](auto height) {
      parallel_for(panels / 2, team, [&](int task, int) {
        const Ahead ahead{panel_at(2 * task) + kStreamAheadBytes, kPairBytes};
        linear_tile<height.value, 2, A, W>(m, packed, 2 * task, ahead, out, add);
      });
    });
  }
  const int bands = ceil_div(tiles, most<int>(kLeastBandTiles, kBandBytes / (kTileRows * padded * sizeof(A))));
  parallel_for(bands * panels, team, [&](int task, int) {
    const int band = task / panels, p = task % panels;
    const int begin = tiles * band / bands, count = tiles * (band + 1) / bands - begin;
    for (int i = 0; i < count; i++) {
      // While the band's tiles take turns on this panel, each fetches its share of the next.
      const Ahead ahead = count == 1 ? Ahead{panel_at(p) + 2 * kStreamAheadBytes, kPairBytes}
                                     : Ahead{panel_at(p + 1) + panel_bytes * i / count, ceil_div(kPairBytes, count)};
      const size_t first = first_row(begin + i);
      with_count<kTileRows>(first_row(begin + i + 1) - first, [&](auto height) {
        if constexpr (height.value > kWideRows) {
          linear_tile<height.value, 1, A, W>(m, packed + first * padded, p, ahead, out + first * m.outputs, add);
        }
      });
    }
  });
}

void linear(const Matrix& m, const float* x, int rows, Norm norm, float* out, bool add, Team& team) {
  static_assert(kWideRows < (kTileRows + 1) / 2, "no tile of a taller batch is as low as kWideRows");
  if (rows) with_type(m.dtype, [&](auto type) { linear_as<decltype(type)>(m, x, rows, norm, out, add, team); });
}

}  // namespace
