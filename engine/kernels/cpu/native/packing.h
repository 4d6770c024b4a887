// Into and out of a matrix's packed format.
#pragma once

#include "float_format.h"
#include "integer_format.h"
#ifdef OCTAVO_AVX2
#include "word_format.h"
#endif

namespace {

template <class Body> INLINE void with_format(const Matrix& m, Body body) {
#ifdef OCTAVO_AVX2
  if (m.bits == 16) return body(WordFormat{});
#endif
  if (m.bits) return m.bits == 8 ? body(IntegerFormat<8>{}) : body(IntegerFormat<4>{});
  with_type(m.dtype, [&](auto type) { body(FloatFormat<decltype(type)>{}); });
}

size_t packed_bytes(const Matrix& m) {
  size_t bytes = 0;
  with_format(m, [&](auto format) { bytes = format.header_bytes(m) + panel_count(m) * format.panel_bytes(m); });
  return bytes;
}

// The matrix's memory starts as zeros, which is what its padding has to be.
void pack(const Matrix& m, const void* source, Team& team) {
  Scratch<float> scratch;
  const size_t width = round_up(m.inputs, kMix);
  float* const rows = scratch.get(team.size * width);
  with_format(m, [&](auto format) {
    format.put_header(m, source, team);
    parallel_for(panel_count(m), team, [&](int p, int thread) {
      for (int column = 0; column < kPanel; column++) {
        const int output = p * panel_outputs(m) + column % panel_outputs(m);
        if (output >= m.outputs) continue;
        const size_t row = output + column / panel_outputs(m) * m.outputs;
        format.put_column(m, panel_at<decltype(format)>(m, p), column, source, row, rows + thread * width);
      }
    });
  });
}

void embed(const Matrix& m, const int32_t* tokens, int rows, float scale, float* out, Team& team) {
  with_format(m, [&](auto format) {
    for_rows(rows, team, [&](size_t row) {
      float* const to = out + row * m.inputs;
      format.get_column(m, panel_at<decltype(format)>(m, tokens[row] / kPanel), tokens[row] % kPanel, to);
      for (int i = 0; i < m.inputs; i += kLanes) store(to + i, load(to + i, m.inputs - i) * scale, m.inputs - i);
    });
  });
}

}  // namespace
