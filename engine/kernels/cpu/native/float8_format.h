// Weights that arrive as float8_e4m3fn with a scale for each block. They are widened to bfloat16, which holds them all.
//
// A panel is, for each block, its scales and then [inputs][columns] bytes. Once opened, those are tile.h's pairs.
#pragma once

#include "factors.h"
#include "float_format.h"

namespace {

template <bool IsOpened> struct Float8Format {
  using Opened = Float8Format<true>;
  using A = Activation<bf16>;

  static int turns(const Matrix& m) { return unit_count(m) * kUnit / 2; }
  static size_t header_bytes(const Matrix&) { return 0; }
  static size_t panel_bytes(const Matrix& m) {
    return size_t(block_count(m)) * kPanel * factor_bytes(m.coding.scale) + size_t(turns(m)) * kPairBytes;
  }
  static size_t row_bytes(const Matrix& m) { return unit_count(m) * kUnit * sizeof(A); }

  static void put_row(const Matrix& m, char* tile, int rows, int row, const float* x, Norm norm) {
    const size_t last = (row_bytes(m) / 64 - 1) * rows + row;  // a chunk that may lie wholly past the inputs
    memset(tile + last * 64, 0, 64);
    FloatFormat<bf16>::put_row(m, tile, rows, row, x, norm);
  }

  template <int Rows, int Vectors>
  static INLINE void product(const Matrix& m, const char* tile, const char* at, Ahead ahead,
                             vf (&totals)[Rows][Vectors]) {
    const size_t gap = ahead.gap;
    memset(totals, 0, sizeof totals);
    for_blocks(m, [&](int block_pairs) {
      vf scale[Vectors];
      read_factors(m.coding.scale, at, gap, scale);
      for (int left = block_pairs; left > 0; left -= kRunPairs) {
        const int pairs = least(left, kRunPairs);
        const A* const x = reinterpret_cast<const A*>(tile);
        vf sums[Rows][Vectors];
        if constexpr (IsOpened) {
          multiply<kPanel>(x, reinterpret_cast<const bf16*>(at), 0, pairs, ahead, sums);
        } else {
          alignas(64) bf16 wide[Vectors / 2][kRunPairs * 2 * kPanel];
          for (int p = 0; p < Vectors / 2; p++) widen_pairs(at + p * gap, pairs, wide[p], ahead.at + p * gap);
          multiply<kPanel>(x, wide[0], kRunPairs * 2 * kPanel, pairs, {reinterpret_cast<const char*>(wide), 0}, sums);
        }
        UNROLL for (int r = 0; r < Rows; r++) {
          UNROLL for (int v = 0; v < Vectors; v++) totals[r][v] = fma(sums[r][v], scale[v] * 256.f, totals[r][v]);
        }
        at += pairs * kPairBytes, ahead.at += pairs * ahead.step, tile += 2 * pairs * Rows * sizeof(A);
      }
    });
  }

  static void open(const Matrix& m, const char* at, char* opened) {
    const int scales = kPanel * factor_bytes(m.coding.scale);
    for_blocks(m, [&](int pairs) {
      memcpy(opened, at, scales);
      widen_pairs(at + scales, pairs, reinterpret_cast<bf16*>(opened + scales), at);
      at += scales + pairs * kPairBytes, opened += scales + 2 * pairs * kPairBytes;
    });
  }

  static void put_codes(const Matrix& m, const Codes& codes, Team& team) {
    for_strips<Float8Format>(m, codes, team, [&](Strip strip) {
      for (int input = 0; input < m.inputs; input += kUnit, strip.at += kUnit * kPanel) {
        if (input % m.coding.block == 0) {
          strip.put_factors(m.coding.scale, codes.scales, block_count(m), input / m.coding.block);
        }
        for (int i = 0; i < strip.count; i++) {
          char bytes[kUnit];
          strip.get_codes(m, codes, i, input, bytes);
          UNROLL for (int j = 0; j < kUnit; j++) strip.at[j * kPanel + strip.column + i] = bytes[j];
        }
      }
    });
  }

  static void get_column(const Matrix& m, const char* at, int column, float* out) {
    const int v = column / kLanes, lane = column % kLanes;
    int input = 0;
    for_blocks(m, [&](int pairs) {
      vf scale[2];
      read_factors(m.coding.scale, at, 0, scale);
      for (int i = 0; i < 2 * pairs && input < m.inputs; i++, at += kPanel) {
        out[input++] = load_float8_over_256(at + v * kLanes)[lane] * 256.f * scale[v][lane];
      }
    });
  }

 private:
  static constexpr int kPairBytes = (IsOpened ? 4 : 2) * kPanel, kRunPairs = 64;

  template <class Body> static INLINE void for_blocks(const Matrix& m, Body body) {
    for (int left = turns(m); left > 0; left -= m.coding.block / 2) body(least(left, m.coding.block / 2));
  }

  static INLINE void widen_pairs(const char* from, int pairs, bf16* to, const char* ahead) {
    for (int i = 0; i < 2 * pairs * kPanel; i += 2 * kPanel) {
      __builtin_prefetch(ahead + i, 0, 2);
      UNROLL for (int v = 0; v < 2; v++) {
        const char* const first = from + i + v * kLanes;
        const vu both = vu(load_float8_over_256(first)) >> 16 | vu(load_float8_over_256(first + kPanel));
        memcpy(to + i + 2 * v * kLanes, &both, sizeof both);
      }
    }
  }
};

}  // namespace
