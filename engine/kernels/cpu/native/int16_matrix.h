// Weights and activations as 16-bit integers, which AVX2 multiplies faster than float32.
//
// Each segment of a column, and of a row of activations, is scaled by its length (int16_dot.h). Rounding both costs
// under a fifth of what rounding the activations to bfloat16 would.
//
// A matrix is its inputs' balance, then its panels. A panel is a scale for each column, then [inputs / 2][columns][2].
#pragma once

#include "balance.h"
#include "int16_dot.h"
#include "norm.h"

namespace {

struct Int16Format {
  using Opened = Int16Format;
  static constexpr int kSegment = 512, kChunk = 32, kPairBytes = 4 * kPanel, kScaleBytes = kPanel * sizeof(float);

  static int padded(const Matrix& m) { return round_up(m.inputs, kChunk); }
  static int turns(const Matrix& m) { return padded(m) / 2; }
  static size_t header_bytes(const Matrix& m) { return padded(m) * sizeof(float); }
  static size_t panel_bytes(const Matrix& m) { return kScaleBytes + size_t(turns(m)) * kPairBytes; }
  // A tile is [inputs / kChunk][rows][kChunk] integers, then [segments][rows] scales.
  static size_t row_bytes(const Matrix& m) {
    return 2 * padded(m) + round_up(ceil_div(m.inputs, kSegment) * sizeof(float), 64);
  }

  static void put_row(const Matrix& m, char* tile, int rows, int row, const float* x, Norm norm) {
    const float scale = norm.weight ? norm_scale(x, m.inputs, norm.eps) : 1.f;
    float* unit = reinterpret_cast<float*>(tile + size_t(rows) * 2 * padded(m)) + row;
    for (int begin = 0; begin < padded(m); begin += kSegment, unit += rows) {
      const int size = least(kSegment, padded(m) - begin);
      alignas(64) float values[kSegment];
      balance_activations(m, x, scale, norm, begin, size, values);
      const float inverse = reciprocal(*unit = int16_unit(values, size));
      for (int i = begin; i < begin + size; i += kLanes) {
        const vh integers = to_int16(load(values + i - begin) * inverse);
        memcpy(tile + 2 * ((i / kChunk * rows + row) * kChunk + i % kChunk), &integers, sizeof integers);
      }
    }
  }

  template <int Rows, int Vectors>
  static INLINE void product(const Matrix& m, const char* tile, const char* panel, Ahead ahead,
                             vf (&totals)[Rows][Vectors]) {
    const size_t gap = ahead.gap;
    const float* units = reinterpret_cast<const float*>(tile + size_t(Rows) * 2 * padded(m));
    const char* at = panel + kScaleBytes;
    memset(totals, 0, sizeof totals);
    for (int left = padded(m); left > 0; left -= kSegment, units += Rows) {
      vi sums[Rows][Vectors];
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = vi{};
      }
      for (const char* end = tile + Rows * 2 * least(left, kSegment); tile < end; tile += Rows * 64) {
        _Pragma("GCC unroll 2") for (const char* x = tile; x < tile + 64; x += 4, at += kPairBytes) {
          UNROLL for (int p = 0; p < Vectors / 2; p++) ahead.fetch<kPairBytes>(p * gap);
          ahead.at += ahead.step;
          add_pair(x, at, gap, sums);
        }
      }
      asm("" : "+m"(totals));  // keeps them in memory: the sums need the registers
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int v = 0; v < Vectors; v++) {
          totals[r][v] = fma(__builtin_convertvector(sums[r][v], vf), splat(units[r]), totals[r][v]);
        }
      }
    }
    for (int r = 0; r < Rows; r++) {
      for (int v = 0; v < Vectors; v++) totals[r][v] *= load_as<vf>(panel + v / 2 * gap + v % 2 * sizeof(vf));
    }
  }

  static void put_header(const Matrix& m, const void* source, Team& team) { put_balance(m, source, team); }

  static void put_column(const Matrix& m, char* panel, int column, const void* source, size_t row, float* values) {
    const int size = padded(m);
    balance_weights(m, source, row, 1.f, values, size);
    float& unit = reinterpret_cast<float*>(panel)[column];
    for (int i = 0; i < size; i += kSegment) {
      const float own = int16_unit(values + i, least(kSegment, size - i));
      if (own > unit || own != own) unit = own;
    }
    const float inverse = reciprocal(unit);
    for (int i = 0; i < size; i += kLanes) {
      const vh integers = to_int16(load(values + i) * inverse);
      UNROLL for (int j = 0; j < kLanes; j += 2) {
        memcpy(panel + place(i + j, column), reinterpret_cast<const char*>(&integers) + 2 * j, 4);
      }
    }
  }

  static void get_column(const Matrix& m, const char* panel, int column, float* out) {
    const float unit = reinterpret_cast<const float*>(panel)[column], *balance = static_cast<const float*>(m.data);
    for (int i = 0; i < m.inputs; i++) out[i] = load_as<int16_t>(panel + place(i, column)) * unit * balance[i];
  }

 private:
  static size_t place(size_t input, int column) {
    return kScaleBytes + input / 2 * kPairBytes + 4 * column + input % 2 * 2;
  }

  template <int Rows, int Vectors>
  static INLINE void add_pair(const char* x, const char* pair, size_t gap, vi (&sums)[Rows][Vectors]) {
    vu w[Vectors];
    UNROLL for (int v = 0; v < Vectors; v++) w[v] = load_as<vu>(pair + v / 2 * gap + v % 2 * sizeof(vu));
    UNROLL for (int r = 0; r < Rows; r++) {
      const vu values = load_as<uint32_t>(x + r * 64) + vu{};
      UNROLL for (int v = 0; v < Vectors; v += 2) add_products(sums[r][v], sums[r][v + 1], values, w[v], w[v + 1]);
    }
  }
};

}  // namespace
