// Weights as they are in the checkpoint, in the panels that tile.h multiplies.
#pragma once

#include "norm.h"
#include "panels.h"

namespace {

template <class W> struct FloatFormat {
  using A = Activation<W>;
  using Opened = FloatFormat;

  static int turns(const Matrix& m) { return ceil_div(m.inputs, 2); }  // of the innermost loop
  static size_t header_bytes(const Matrix&) { return 0; }
  static size_t panel_bytes(const Matrix& m) { return size_t(turns(m)) * 2 * kPanel * sizeof(W); }
  static size_t row_bytes(const Matrix& m) { return round_up(m.inputs, kChunk<A>) * sizeof(A); }

  static void put_row(const Matrix& m, char* tile, int rows, int row, const float* x, Norm norm) {
    const float scale = norm.weight ? norm_scale(x, m.inputs, norm.eps) : 1.f;
    put_tile_row(reinterpret_cast<A*>(tile), rows, row, x, m.inputs, scale, norm.weight);
  }

  template <int Rows, int Vectors>
  static INLINE void product(const Matrix& m, const char* tile, const char* panel, Ahead ahead,
                             vf (&totals)[Rows][Vectors]) {
    vf sums[Rows][Vectors];  // never indexed at run time, unlike `totals`, so they can stay in registers
    multiply<kPanel>(reinterpret_cast<const A*>(tile), reinterpret_cast<const W*>(panel), ahead.gap / sizeof(W),
                     turns(m), ahead, sums);
    UNROLL for (int r = 0; r < Rows; r++) {
      UNROLL for (int v = 0; v < Vectors; v++) totals[r][v] = sums[r][v];
    }
  }

  static void put_header(const Matrix&, const void*, Team&) {}

  static void put_column(const Matrix& m, char* panel, int column, const void* source, size_t row, float*) {
    const W* from = static_cast<const W*>(source) + row * m.inputs;
    W* to = reinterpret_cast<W*>(panel);
    const int inputs = m.inputs;
    for (int i = 0; i + kPack<W> <= inputs; i += kPack<W>) {
      memcpy(to + place(i, column), from + i, kPack<W> * sizeof(W));
    }
    to[place(inputs - 1, column)] = from[inputs - 1];
  }

  static void get_column(const Matrix& m, const char* panel, int column, float* out) {
    for (int i = 0; i < m.inputs; i++) out[i] = to_float(reinterpret_cast<const W*>(panel)[place(i, column)]);
  }

 private:
  static size_t place(size_t input, int column) {
    return (input / kPack<W> * kPanel + column) * kPack<W> + input % kPack<W>;
  }
};

}  // namespace
