// A packed matrix is a header, then panels of kPanel columns. What is inside them is up to its format.
//
// A gated matrix pairs each vector of gate columns with its vector of other columns in one panel, so that the
// gated activation needs no pass of its own.
#pragma once

#include "parallel.h"
#include "tile.h"

namespace {

INLINE int panel_outputs(const Matrix& m) { return m.gate ? kLanes : kPanel; }
INLINE int panel_count(const Matrix& m) { return round_up(ceil_div(m.outputs, panel_outputs(m)), 2); }

template <class Format> INLINE char* panel_at(const Matrix& m, int p) {
  return static_cast<char*>(m.data) + Format::header_bytes(m) + p * Format::panel_bytes(m);
}

// Copies `size` elements, from element `first` on, as floats.
void widen_row(DType dtype, const void* source, size_t first, int size, float* out) {
  with_type(dtype, [&](auto type) {
    const auto* row = static_cast<const decltype(type)*>(source) + first;
    int i = 0;
    for (; i + kLanes <= size; i += kLanes) store(out + i, load(row + i));
    for (; i < size; i++) out[i] = to_float(row[i]);
  });
}

}  // namespace
