// The scales and offsets of a matrix that arrives quantized. They keep their own types, and are widened in use.
#pragma once

#include "panels.h"

namespace {

constexpr int kUnit = 32;  // inputs: the least that has scales of its own, in whole words of codes

INLINE int factor_bytes(DType type) {
  return type == kAbsent ? 0 : type == kFloat32 ? 4 : type == kInt8 || type == kFloat8 ? 1 : 2;
}

INLINE int unit_count(const Matrix& m) { return ceil_div(m.inputs, kUnit); }
INLINE int block_count(const Matrix& m) { return ceil_div(m.inputs, m.coding.block); }

// Loads float8_e4m3fn values divided by 256, which is what their bits mean once they are moved to their places in a
// float16. That holds for subnormals too.
INLINE vf load_float8_over_256(const char* from) {
  typedef int16_t halves __attribute__((vector_size(2 * kLanes)));
#if defined(OCTAVO_AVX512)
  const halves wide = halves(_mm256_cvtepi8_epi16(load_as<__m128i>(from)));
#elif defined(OCTAVO_AVX2)
  const halves wide = halves(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load_as<int64_t>(from))));
#else
  const halves wide = __builtin_convertvector(load_as<vb>(from), halves);
#endif
  const vh bits = vh(wide) << 7 & 0xBFFF;
  f16 lanes[kLanes];
  memcpy(lanes, &bits, sizeof bits);
  return load(lanes);
}

// Reads one factor for each column of panels that lie `gap` bytes apart, and moves `at` past them.
template <int Vectors> INLINE void read_factors(DType type, const char*& at, size_t gap, vf (&into)[Vectors]) {
  const auto read = [&](auto element) __attribute__((always_inline)) {
    using T = decltype(element);
    UNROLL for (int v = 0; v < Vectors; v++) into[v] = load(reinterpret_cast<const T*>(at + v / 2 * gap) + v % 2 * kLanes);
    at += kPanel * sizeof(T);
  };
  if (type == kInt8) return read(i8{});
  if (type == kFloat16) return read(f16{});
  if (type == kBFloat16) return read(bf16{});
  if (type == kFloat32) return read(float{});
  UNROLL for (int v = 0; v < Vectors; v++) into[v] = load_float8_over_256(at + v / 2 * gap + v % 2 * kLanes) * 256.f;
  at += kPanel;
}

// As read_factors, for a group's factors, which are mostly bytes. The innermost loop cannot afford a jump by table.
INLINE void read_fine_factors(DType type, const char*& at, vf (&into)[2]) {
  __builtin_expect(type == kInt8, 1) ? read_factors(kInt8, at, 0, into) : read_factors(type, at, 0, into);
}

// Some rows of `Codes` that are neighbouring columns of one panel.
struct Strip {
  int row, count, column;
  char* at;  // in the panel

  // Writes the factor at `index` of each row's `width`, and moves past them.
  INLINE void put_factors(DType type, const void* factors, size_t width, int index) {
    const auto copy = [&](auto element) {
      using T = decltype(element);
      const T* from = static_cast<const T*>(factors) + row * width + index;
      for (int i = 0; i < count; i++) memcpy(at + (column + i) * sizeof(T), from + i * width, sizeof(T));
      at += kPanel * sizeof(T);
    };
    const int bytes = factor_bytes(type);
    if (bytes) bytes == 1 ? copy(uint8_t{}) : bytes == 2 ? copy(uint16_t{}) : copy(uint32_t{});
  }

  // Reads one unit of a row's codes. Those past the row's end do not matter, since their activations are zero.
  INLINE void get_codes(const Matrix& m, const Codes& codes, int i, int input, void* into) const {
    const uint8_t* from = codes.codes + size_t(row + i) * m.inputs + input;
    if (input + kUnit <= m.inputs) return void(memcpy(into, from, kUnit));
    memcpy(memset(into, 0, kUnit), from, m.inputs - input);
  }
};

// Calls `body` with each strip of the rows.
template <class Format, class Body> void for_strips(const Matrix& m, const Codes& codes, Team& team, Body body) {
  parallel_for(ceil_div(codes.rows, kPanel), team, [&](int task, int) {
    for (int row = task * kPanel, end = least(codes.rows, row + kPanel); row < end;) {
      const int output = (codes.first + row) % m.outputs, half = (codes.first + row) / m.outputs;
      const int within = output % panel_outputs(m);
      const int count = least(end - row, least(panel_outputs(m) - within, m.outputs - output));
      body(Strip{row, count, within + half * kLanes, panel_at<Format>(m, output / panel_outputs(m))});
      row += count;
    }
  });
}

}  // namespace
