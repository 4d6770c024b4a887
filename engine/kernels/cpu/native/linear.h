// Linear layers, with the norm before them and the bias, gated activation and residual after them.
#pragma once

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
    if (m.gated_by) value *= activate(m.gated_by, load(out + at, m.outputs - at));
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

__attribute__((noinline)) void finish_tile(const Matrix& m, int p, int rows, int panels, const vf* totals, float* out,
                                           bool add) {
  for (int r = 0; r < rows; r++, out += m.stride) {
    for (int q = 0; q < panels; q++, totals += 2) finish(m, p + q, totals[0], totals[1], out, add);
  }
}

template <class Format, int Rows, int Panels>
__attribute__((noinline)) void linear_tile(const Matrix& m, const char* tile, const char* panel, int p, Ahead ahead,
                                           float* out, bool add) {
  for (int r = 0; r < Rows; r++) {
    for (int i = 0; i < Panels * panel_outputs(m); i += 16) {
      __builtin_prefetch(out + size_t(r) * m.stride + p * panel_outputs(m) + i, 1);
    }
  }
  vf totals[Rows][2 * Panels];
  Format::product(m, tile, panel, ahead, totals);
  finish_tile(m, p, Rows, Panels, reinterpret_cast<const vf*>(&totals), out, add);
}

template <class Format>
void linear_as(const Matrix& m, const float* x, int rows, Norm norm, float* out, bool add, Team& team) {
  static thread_local Scratch<char> tile_scratch, panel_scratch;
  const size_t row_bytes = Format::row_bytes(m), panel_bytes = Format::panel_bytes(m);
  char* const packed = tile_scratch.get(rows * row_bytes);
  const int tiles = ceil_div(rows, kTileRows), panels = panel_count(m), turn_bytes = panel_bytes / Format::turns(m);
  const auto first_row = [&](int tile) { return size_t(rows) * tile / tiles; };  // tiles of nearly equal height

  parallel_for(tiles, team, [&](int tile, int) {
    const size_t first = first_row(tile), height = first_row(tile + 1) - first;
    for (size_t r = 0; r < height; r++) {
      Format::put_row(m, packed + first * row_bytes, height, r, x + (first + r) * m.inputs, norm);
    }
  });

  if (rows <= kWideRows) {  // bound by memory, which two streams keep busier than one
    return with_count<kWideRows>(rows, [&](auto height) {
      parallel_for(panels / 2, team, [&](int task, int) {
        const char* panel = panel_at<Format>(m, 2 * task);
        const Ahead ahead{panel + kStreamAheadBytes, turn_bytes};
        for (int i = 0; i < kStreamAheadBytes; i += 64) __builtin_prefetch(panel + panel_bytes + i, 0, 2);
        linear_tile<Format, height.value, 2>(m, packed, panel, 2 * task, ahead, out, add);
      });
    });
  }

  using Opened = typename Format::Opened;
  constexpr bool kOpens = !std::is_same_v<Opened, Format>;
  char* const opened = kOpens ? panel_scratch.get(team.size * Opened::panel_bytes(m)) : nullptr;
  const int bands = ceil_div(tiles, most<int>(kLeastBandTiles, kBandBytes / (kTileRows * row_bytes)));
  parallel_for(bands * panels, team, [&](int task, int thread) {
    const int band = task / panels, p = task % panels;
    const int begin = tiles * band / bands, count = tiles * (band + 1) / bands - begin;
    const char* const stored = panel_at<Format>(m, p);
    char* const panel = kOpens ? opened + thread * Opened::panel_bytes(m) : panel_at<Format>(m, p);
    if constexpr (kOpens) Format::open(m, stored, panel);
    for (int i = 0; i < count; i++) {
      // While the band's tiles take turns on this panel, each fetches its share of the next.
      const Ahead ahead = count == 1 && !kOpens
                              ? Ahead{stored + 2 * kStreamAheadBytes, turn_bytes}
                              : Ahead{stored + panel_bytes + panel_bytes * i / count, ceil_div(turn_bytes, count)};
      const size_t first = first_row(begin + i);
      with_count<kTileRows>(first_row(begin + i + 1) - first, [&](auto height) {
        if constexpr (height.value > kWideRows) {
          linear_tile<Opened, height.value, 1>(m, packed + first * row_bytes, panel, p, ahead, out + first * m.stride,
                                               add);
        }
      });
    }
  });
}

void linear(const Matrix& m, const float* x, int rows, Norm norm, float* out, bool add, Team& team) {
  static_assert(kWideRows < (kTileRows + 1) / 2, "no tile of a taller batch is as low as kWideRows");
  if (rows) with_format(m, [&](auto format) { linear_as<decltype(format)>(m, x, rows, norm, out, add, team); });
}

}  // namespace
