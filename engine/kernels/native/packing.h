// The packed form of a weight matrix: panels of kPanel columns, one after the other.
//
// A gated matrix pairs each vector of gate columns with its vector of other columns in one panel, so that the
// gated activation happens in registers.
#pragma once

#include "parallel.h"
#include "tile.h"

namespace {

INLINE int panel_outputs(const Matrix& m) { return m.gate ? kLanes : kPanel; }
INLINE int panel_count(const Matrix& m) { return round_up(ceil_div(m.outputs, panel_outputs(m)), 2); }
INLINE size_t panel_size(const Matrix& m) { return size_t(round_up(m.inputs, 2)) * kPanel; }

template <class W> INLINE size_t place_in_panel(int input, int column) {
  return (size_t(input / kPack<W>) * kPanel + column) * kPack<W> + input % kPack<W>;
}

size_t packed_bytes(const Matrix& m) { return panel_count(m) * panel_size(m) * (m.dtype == kFloat32 ? 4 : 2); }

// The matrix's memory starts as zeros, which is what its padding has to be.
void pack(const Matrix& m, const void* source, Team& team) {
  with_type(m.dtype, [&](auto type) {
    using W = decltype(type);
    parallel_for(panel_count(m), team, [&](int p, int) {
      W* panel = static_cast<W*>(m.data) + p * panel_size(m);
      for (int column = 0; column < kPanel; column++) {
        const int output = p * panel_outputs(m) + column % panel_outputs(m);
        if (output >= m.outputs) continue;
        const W* row = static_cast<const W*>(source) + size_t(output + column / panel_outputs(m) * m.outputs) * m.inputs;
        const int whole = m.inputs / kPack<W>;
        for (int i = 0; i < whole; i++) memcpy(panel + (i * kPanel + column) * kPack<W>, row + i * kPack<W>, kPack<W> * sizeof(W));
        if (whole * kPack<W> < m.inputs) panel[place_in_panel<W>(m.inputs - 1, column)] = row[m.inputs - 1];
      }
    });
  });
}

void embed(const Matrix& m, const int32_t* tokens, int rows, float scale, float* out, Team& team) {
  with_type(m.dtype, [&](auto type) {
    using W = decltype(type);
    for_rows(rows, team, [&](size_t row) {
      const W* panel = static_cast<const W*>(m.data) + tokens[row] / kPanel * panel_size(m);
      for (int i = 0; i < m.inputs; i++) {
        out[row * m.inputs + i] = to_float(panel[place_in_panel<W>(i, tokens[row] % kPanel)]) * scale;
      }
    });
  });
}

}  // namespace
