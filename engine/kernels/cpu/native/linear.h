// Linear layers, with the norm before them and the bias, gated activation and residual after them.
#pragma once

#include "packing.h"

namespace {

constexpr int kBandBytes = 384 << 10;  // of activations that stay in the L2 cache while all the weights pass by
constexpr int kLeastBandTiles = 4;
constexpr int kStreamAheadBytes = 1536;
constexpr int kWideRows = kRegisters == 32 ? 5 : 2;  // so few rows leave registers for two panels at once
template <class Format> constexpr int kMostWideRows = kWideRows;
template <int Bits, int Table, int Group> constexpr int kMostWideRows<CodedFormat<Bits, Table, Group>> = 5;

constexpr float kClamp = 7;

INLINE vf activate(Gate gate, vf x) {
  if (gate == kReluSquared) return x < 0 ? vf{} : x * x;
  if (gate == kClampedSilu) return x = x > kClamp ? splat(kClamp) : x, x * sigmoid(1.702f * x);
  return x * sigmoid(gate == kSilu ? x : 1.59576912f * fma(0.044715f * x * x, x, x));
}

INLINE vf gated(Gate gate, vf gates, vf x) {
  if (gate == kClampedSilu) x = (x > kClamp ? splat(kClamp) : x < -kClamp ? splat(-kClamp) : x) + 1.f;
  return activate(gate, gates) * x;
}

// Finishes one row's two vectors of panel `p`.
INLINE void finish(const Matrix& m, int p, vf first, vf second, float* out, bool add) {
  const auto put = [&](int at, vf value) __attribute__((always_inline)) {
    if (m.activation) value = activate(m.activation, value);
    if (m.gated_by) value = gated(m.gated_by, load(out + at, m.outputs - at), value);
    store(out + at, add ? value + load(out + at, m.outputs - at) : value, m.outputs - at);
  };
  const int at = p * panel_outputs(m), left = m.outputs - at;
  if (m.bias) {
    first += load(m.bias + at, left);
    second += m.gate ? load(m.bias + m.outputs + at, left) : load(m.bias + at + kLanes, left - kLanes);
  }
  if (m.gate) return put(at, gated(m.gate, first, second));
  put(at, first);
  put(at + kLanes, second);
}

__attribute__((noinline)) void finish_tile(const Matrix& m, int p, int rows, int panels, const vf* totals, float* out,
                                           bool add) {
  const int half = panels > 1 ? panel_count(m) / 2 : 0;
  for (int r = 0; r < rows; r++, out += m.stride) {
    for (int q = 0; q < panels; q++, totals += 2) finish(m, p + q * half, totals[0], totals[1], out, add);
  }
}

template <class Format, int Rows, int Panels>
__attribute__((noinline)) void linear_tile(const Matrix& m, const char* tile, const char* panel, int p, Ahead ahead,
                                           float* out, bool add) {
  for (int r = 0; r < Rows; r++) {
    for (int i = 0; Panels == 1 && i < panel_outputs(m); i += 16) {
      __builtin_prefetch(out + size_t(r) * m.stride + p * panel_outputs(m) + i, 1);
    }
  }
  vf totals[Rows][2 * Panels];
  Format::product(m, tile, panel, ahead, totals);
  finish_tile(m, p, Rows, Panels, reinterpret_cast<const vf*>(&totals), out, add);
}

// Some rows times a matrix. Its tiles of rows are packed first, and then its tasks multiply them by the panels.
struct Product {
  const Matrix* matrix;
  const float* x;
  const int32_t* sources;  // the row of `x` for each of its rows; null for its own
  int rows;
  Norm norm;
  float* out;
  bool add;
  int stride;  // between the rows of `x`, or 0 where they have only the matrix's inputs

  void (*pack)(const Product&, int tile);
  void (*multiply)(const Product&, int task, char* opened);
  char* packed;
  size_t row_bytes, panel_bytes;
  int tiles, bands, turn_bytes;
  int first_tile, first_task;  // among those of all the products in a call

  size_t first_row(int tile) const { return size_t(rows) * tile / tiles; }  // tiles of nearly equal height
};

template <class Format> void pack_tile(const Product& p, int tile) {
  const size_t first = p.first_row(tile), height = p.first_row(tile + 1) - first;
  const size_t stride = p.stride ? p.stride : p.matrix->inputs;
  for (size_t r = 0; r < height; r++) {
    const size_t source = p.sources ? p.sources[first + r] : first + r;
    Format::put_row(*p.matrix, p.packed + first * p.row_bytes, height, r, p.x + source * stride, p.norm);
  }
}

// So few rows are bound by memory. A task takes a panel from each half of the matrix, and a thread takes neighbouring
// tasks, so it reads two long streams. Those keep the memory busier than one, or than many short ones.
template <class Format> void multiply_wide(const Product& p, int task, char*) {
  const char* panel = panel_at<Format>(*p.matrix, task);
  const Ahead ahead{panel + kStreamAheadBytes, p.turn_bytes, panel_count(*p.matrix) / 2 * p.panel_bytes};
  with_count<kMostWideRows<Format>>(p.rows, [&](auto height) {
    linear_tile<Format, height.value, 2>(*p.matrix, p.packed, panel, task, ahead, p.out, p.add);
  });
}

template <class Format> void multiply_band(const Product& p, int task, char* opened) {
  static_assert(kWideRows < (kTileRows + 1) / 2, "no tile of a taller batch is as low as kWideRows");
  using Opened = typename Format::Opened;
  constexpr bool kOpens = !std::is_same_v<Opened, Format>;
  const Matrix& m = *p.matrix;
  const int band = task / panel_count(m), index = task % panel_count(m);
  const int begin = p.tiles * band / p.bands, count = p.tiles * (band + 1) / p.bands - begin;
  const char* const stored = panel_at<Format>(m, index);
  if constexpr (kOpens) Format::open(m, stored, opened);
  for (int i = 0; i < count; i++) {
    // While the band's tiles take turns on this panel, each fetches its share of the next.
    const Ahead ahead = count == 1 && !kOpens
                            ? Ahead{stored + 2 * kStreamAheadBytes, p.turn_bytes}
                            : Ahead{stored + p.panel_bytes + p.panel_bytes * i / count, ceil_div(p.turn_bytes, count)};
    const size_t first = p.first_row(begin + i);
    with_count<kTileRows>(p.first_row(begin + i + 1) - first, [&](auto height) {
      if constexpr (height.value > kWideRows) {
        linear_tile<Opened, height.value, 1>(m, p.packed + first * p.row_bytes, kOpens ? opened : stored, index, ahead,
                                             p.out + first * m.stride, p.add);
      }
    });
  }
}

// The threads share the work of all the products, each of which has a row or more.
void multiply_all(Product* products, int count, Team& team) {
  static thread_local Scratch<char> tile_scratch, panel_scratch;
  size_t packed_bytes = 0, opened_bytes = 0;
  int tiles = 0, tasks = 0;
  const auto bytes_of = [](const Product& p) { return (p.rows * p.row_bytes + 63) / 64 * 64; };
  for (Product* p = products; p < products + count; p++) {
    const Matrix& m = *p->matrix;
    bool wide = false;
    with_format(m, [&](auto format) {
      using Format = decltype(format);
      wide = p->rows <= kMostWideRows<Format>;
      p->pack = pack_tile<Format>, p->multiply = wide ? multiply_wide<Format> : multiply_band<Format>;
      p->row_bytes = Format::row_bytes(m), p->panel_bytes = Format::panel_bytes(m);
      p->turn_bytes = p->panel_bytes / Format::turns(m);
      if (!std::is_same_v<typename Format::Opened, Format>) opened_bytes = most(opened_bytes, Format::Opened::panel_bytes(m));
    });
    p->tiles = ceil_div(p->rows, kTileRows);
    p->bands = ceil_div(p->tiles, most<int>(kLeastBandTiles, kBandBytes / (kTileRows * p->row_bytes)));
    p->first_tile = tiles, p->first_task = tasks;
    tiles += p->tiles, tasks += wide ? panel_count(m) / 2 : p->bands * panel_count(m), packed_bytes += bytes_of(*p);
  }
  char *packed = tile_scratch.get(packed_bytes), *const opened = panel_scratch.get(team.size * opened_bytes);
  for (Product* p = products; p < products + count; packed += bytes_of(*p++)) p->packed = packed;
  parallel_for(tiles, team, [&](int tile, int) {
    const Product& p = last_from(products, count, &Product::first_tile, tile);
    p.pack(p, tile - p.first_tile);
  });
  parallel_for(tasks, team, [&](int task, int thread) {
    const Product& p = last_from(products, count, &Product::first_task, task);
    p.multiply(p, task - p.first_task, opened + thread * opened_bytes);
  });
}

void linear(const Matrix& m, const float* x, int rows, Norm norm, float* out, bool add, Team& team) {
  Product product{&m, x, nullptr, rows, norm, out, add};
  multiply_all(&product, rows > 0, team);
}

}  // namespace
