// Weights as 8-bit or 4-bit integers, quantized at load, and activations as 8-bit integers.
//
// Outliers would waste most of an integer's range. So each input is first scaled to balance the matrix's columns,
// and each 64 inputs are mixed by a Hadamard transform; the weights get the inverse of both.
//
// A matrix is its inputs' balance, then its panels. A panel is a scale for each column, then
//   8 bits: [inputs / 4][columns][4] bytes;
//   4 bits: for each group of 32 inputs, a step and a lowest byte for each column, then [4][columns][4] bytes of two
//           nibbles. A nibble n stands for the byte lowest + n * step, so both widths share their arithmetic.
#pragma once

#include <initializer_list>

#include "balance.h"
#include "integer_dot.h"
#include "norm.h"

namespace {

constexpr int kMix = 64, kGroup = 32;
constexpr int kSegment = kActivationPeak == 127 ? 256 : 128;  // inputs of one row that share a scale
constexpr int kQuadBytes = 4 * kPanel, kGroupBytes = 2 * kPanel + 4 * kQuadBytes, kScaleBytes = kPanel * sizeof(float);

template <int Distance> INLINE vf mix_lanes(vf x) {
  if constexpr (Distance < kLanes) {
    vf partners;
    UNROLL for (int i = 0; i < kLanes; i++) partners[i] = x[i ^ Distance];
    return mix_lanes<2 * Distance>(fma(x, (lane_numbers() & Distance) != 0 ? splat(-1) : splat(1), partners));
  }
  return x;
}

// Applies the Hadamard transform to each kMix values, in place. Applied twice, it multiplies by kMix.
INLINE void mix(float* x, int size) {
  constexpr int kVectors = kMix / kLanes;
  for (float* end = x + size; x < end; x += kMix) {
    vf v[kVectors];
    UNROLL for (int i = 0; i < kVectors; i++) v[i] = mix_lanes<1>(load(x + i * kLanes));
    UNROLL for (int distance = 1; distance < kVectors; distance *= 2) {
      UNROLL for (int i = 0; i < kVectors; i++) {
        const vf low = v[i & ~distance], high = v[i | distance];
        if (!(i & distance)) v[i] = low + high, v[i | distance] = low - high;
      }
    }
    UNROLL for (int i = 0; i < kVectors; i++) store(x + i * kLanes, v[i]);
  }
}

// Finds the step and lowest byte that fit a group's values, from 0 to 255, with the least squared error.
INLINE void fit_group(const float* values, int& step, int& lowest, int32_t* nibbles) {
  vf highs = load(values), lows = -highs;
  for (int i = kLanes; i < kGroup; i += kLanes) {
    highs = larger(highs, load(values + i)), lows = larger(lows, -load(values + i));
  }
  const float high = largest(highs), low = -largest(lows);
  const auto nibble = [](vf steps) { return nearest(larger(-larger(-steps, splat(-15)), vf{})); };
  const auto allowed = [](float base, int step) { return most(0, least(255 - 15 * step, int(base + 0.5f))); };
  float best = INFINITY;
  const int widest = least(17, int((high - low) / 15 + 1));
  step = 1, lowest = 0;
  for (int tried = widest; tried >= most(1, widest - 2); tried--) {
    const float centre = (low + high - 15 * tried) / 2, inverse = 1.f / tried;
    for (const float base : {centre, centre - tried / 3.f, centre + tried / 3.f}) {
      vf errors{}, squares{};
      for (int i = 0; i < kGroup; i += kLanes) {
        const vf steps = (load(values + i) - base) * inverse, error = steps - nibble(steps);
        errors += error, squares = fma(error, error, squares);
      }
      const float mean = sum(errors) / kGroup;
      const int moved = allowed(base + mean * tried, tried);
      const float shift = (moved - base) * inverse;
      const float error = (sum(squares) + kGroup * shift * (shift - 2 * mean)) * tried * tried;
      if (error < best) best = error, step = tried, lowest = moved;
    }
  }
  for (int i = 0; i < kGroup; i += kLanes) {
    const vi found = __builtin_convertvector(nibble((load(values + i) - float(lowest)) * (1.f / step)), vi);
    memcpy(nibbles + i, &found, sizeof found);
  }
}

// One vector of columns of a 4-bit group.
struct Nibbles {
  vwords steps;
  vbytes lowest;

  Nibbles() = default;
  INLINE Nibbles(const char* group, int vector) {
    const vu both = __builtin_convertvector(load_as<vh>(group + 2 * kLanes * vector), vu), step = both & 0xFF;
    steps = vwords(step | step << 16), lowest = vbytes((both >> 8) * 0x01010101u);
  }

  // Widens the low or the high nibbles to bytes. No product exceeds a byte, so one 16-bit multiplication serves two.
  template <int Half> INLINE vu bytes(vu packed) const {
    return vu(vbytes(vwords((packed >> 4 * Half) & 0x0F0F0F0F) * steps) + lowest);
  }
};

template <int Bits> struct IntegerFormat {
  struct Segment {
    float scale;
    int32_t start;  // cancels the weights' bias
  };
  using Opened = IntegerFormat<8>;

  static int padded(const Matrix& m) { return round_up(m.inputs, kMix); }
  static int turns(const Matrix& m) { return padded(m) / 4; }
  static size_t header_bytes(const Matrix& m) { return padded(m) * sizeof(float); }
  static size_t panel_bytes(const Matrix& m) {
    return kScaleBytes + size_t(padded(m) / kGroup) * (Bits == 8 ? 8 * kQuadBytes : kGroupBytes);
  }
  // A tile is [inputs / 64][rows][64] bytes, then [segments][rows] of Segment.
  static size_t row_bytes(const Matrix& m) {
    return padded(m) + round_up(ceil_div(m.inputs, kSegment) * sizeof(Segment), 64);
  }

  static void put_row(const Matrix& m, char* tile, int rows, int row, const float* x, Norm norm) {
    const float scale = norm.weight ? norm_scale(x, m.inputs, norm.eps) : 1.f;
    Segment* segment = reinterpret_cast<Segment*>(tile + size_t(rows) * padded(m)) + row;
    for (int begin = 0; begin < padded(m); begin += kSegment, segment += rows) {
      const int size = least(kSegment, padded(m) - begin);
      alignas(64) float values[kSegment];
      balance_activations(m, x, scale, norm, begin, size, values);
      mix(values, size);
      segment->scale = magnitude(values, size) / kActivationPeak;
      const float inverse = reciprocal(segment->scale);
      vf total{};
      for (int i = begin; i < begin + size; i += kLanes) {
        const vf whole = nearest(load(values + i - begin) * inverse);
        store(reinterpret_cast<i8*>(tile) + (i / 64 * rows + row) * 64 + i % 64, whole);
        total += whole;
      }
      segment->start = -kWeightBias * int(most(sum(total), -65536.f));  // a NaN shows in the scale alone
    }
  }

  template <int Rows, int Vectors>
  static INLINE void product(const Matrix& m, const char* tile, const char* panel, Ahead ahead,
                             vf (&totals)[Rows][Vectors]) {
    const size_t gap = ahead.gap;
    const Segment* segment = reinterpret_cast<const Segment*>(tile + size_t(Rows) * padded(m));
    const char* at = panel + kScaleBytes;
    memset(totals, 0, sizeof totals);
    for (int left = padded(m); left > 0; left -= kSegment, segment += Rows) {
      vi sums[Rows][Vectors];
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = segment[r].start + vi{};
      }
      regroup(sums);
      for (const char* end = tile + Rows * least(left, kSegment); tile < end; tile += Rows * 64) {
        add_chunk(tile, at, gap, ahead, sums);
      }
      regroup(sums);
      asm("" : "+m"(totals));  // keeps them in memory: the sums need the registers
      UNROLL for (int r = 0; r < Rows; r++) {
        UNROLL for (int v = 0; v < Vectors; v++) {
          totals[r][v] = fma(__builtin_convertvector(sums[r][v], vf), splat(segment[r].scale), totals[r][v]);
        }
      }
    }
    for (int r = 0; r < Rows; r++) {
      for (int v = 0; v < Vectors; v++) totals[r][v] *= load_as<vf>(panel + v / 2 * gap + v % 2 * sizeof(vf));
    }
  }

  // Widens a 4-bit panel to 8 bits once, for all the tiles that are multiplied by it.
  static void open(const Matrix& m, const char* panel, char* opened) {
    memcpy(opened, panel, kScaleBytes);
    opened += kScaleBytes;
    for (const char* group = panel + kScaleBytes; group < panel + panel_bytes(m);
         group += kGroupBytes, opened += 8 * kQuadBytes) {
      UNROLL for (int v = 0; v < 2; v++) {
        const Nibbles nibbles(group, v);
        UNROLL for (int i = 0; i < 4; i++) {
          const vu packed = load_as<vu>(group + 2 * kPanel + i * kQuadBytes + v * sizeof(vu));
          const vu low = nibbles.bytes<0>(packed), high = nibbles.bytes<1>(packed);
          memcpy(opened + 2 * i * kQuadBytes + v * sizeof(vu), &low, sizeof low);
          memcpy(opened + (2 * i + 1) * kQuadBytes + v * sizeof(vu), &high, sizeof high);
        }
      }
    }
  }

  static void put_header(const Matrix& m, const void* source, Team& team) { put_balance(m, source, team); }

  static void put_column(const Matrix& m, char* panel, int column, const void* source, size_t row, float* values) {
    const int size = padded(m);
    balance_weights(m, source, row, 1.f / kMix, values, size);
    mix(values, size);
    const float scale = reinterpret_cast<float*>(panel)[column] = magnitude(values, size) / 127;
    const float inverse = reciprocal(scale);
    for (int i = 0; i < size; i += kLanes) store(values + i, fma(load(values + i), splat(inverse), splat(128)));
    for (int i = 0; i < size; i += kGroup) {
      char* const group = panel + group_at(i);
      if constexpr (Bits == 8) {
        i8 bytes[kGroup];
        for (int j = 0; j < kGroup; j += kLanes) {
          store(bytes + j, nearest(load(values + i + j)) + float(kWeightBias - 128));
        }
        for (int j = 0; j < 8; j++) memcpy(group + j * kQuadBytes + 4 * column, bytes + 4 * j, 4);
      } else {
        int32_t step, lowest, nibbles[kGroup];
        fit_group(values + i, step, lowest, nibbles);
        group[2 * column] = step, group[2 * column + 1] = lowest + kWeightBias - 128;
        for (int j = 0; j < 16; j++) {
          group[2 * kPanel + j / 4 * kQuadBytes + 4 * column + j % 4] =
              nibbles[j / 4 * 8 + j % 4] | nibbles[j / 4 * 8 + 4 + j % 4] << 4;
        }
      }
    }
  }

  static void get_column(const Matrix& m, const char* panel, int column, float* out) {
    const float scale = reinterpret_cast<const float*>(panel)[column];
    for (int begin = 0; begin < m.inputs; begin += kMix) {
      alignas(64) float values[kMix];
      for (int i = 0; i < kMix; i++) values[i] = int8_t(byte_at(panel, begin + i, column) - kWeightBias) * scale;
      mix(values, kMix);
      for (int i = begin; i < least(m.inputs, begin + kMix); i++) {
        out[i] = values[i - begin] * static_cast<const float*>(m.data)[i];
      }
    }
  }

 private:
  static size_t group_at(int input) {
    return kScaleBytes + size_t(input / kGroup) * (Bits == 8 ? 8 * kQuadBytes : kGroupBytes);
  }

  static int byte_at(const char* panel, int input, int column) {
    const uint8_t* group = reinterpret_cast<const uint8_t*>(panel + group_at(input));
    const int quad = input % kGroup / 4, place = 4 * column + input % 4;
    if (Bits == 8) return group[quad * kQuadBytes + place];
    const int nibble = group[2 * kPanel + quad / 2 * kQuadBytes + place] >> quad % 2 * 4 & 15;
    return group[2 * column + 1] + group[2 * column] * nibble;
  }

  template <int Rows, int Vectors>
  static INLINE void add_quad(const char* x, const vu (&w)[Vectors], vi (&sums)[Rows][Vectors]) {
    UNROLL for (int r = 0; r < Rows; r++) {
      const vu values = load_as<uint32_t>(x + r * 64) + vu{};
      UNROLL for (int v = 0; v < Vectors; v++) sums[r][v] = dot(sums[r][v], w[v], values);
    }
  }

  // Adds 64 inputs, and moves `at` past their weights.
  template <int Rows, int Vectors>
  static INLINE void add_chunk(const char* tile, const char*& at, size_t gap, Ahead& ahead, vi (&sums)[Rows][Vectors]) {
    vu w[Vectors], packed[Vectors];
    const auto load_quad = [&](vu(&into)[Vectors]) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < Vectors; v++) into[v] = load_as<vu>(at + v / 2 * gap + v % 2 * sizeof(vu));
      UNROLL for (int p = 0; p < Vectors / 2; p++) ahead.fetch<Bits == 8 ? kQuadBytes : kGroupBytes / 4>(p * gap);
      at += kQuadBytes, ahead.at += ahead.step * (8 / Bits);
    };
    for (const char* x = tile; x < tile + 64;) {
      if constexpr (Bits == 8 && kMultipliesBlocks) {
        load_quad(w), load_quad(packed), add_blocks(x, 64, w, packed, sums);
        x += 8;
      } else if constexpr (Bits == 8) {
        load_quad(w);
        add_quad(x, w, sums);
        x += 4;
      } else {
        Nibbles nibbles[Vectors];
        UNROLL for (int v = 0; v < Vectors; v++) nibbles[v] = Nibbles(at + v / 2 * gap, v % 2);
        at += 2 * kPanel;
        for (const char* end = x + kGroup; x < end; x += 8) {
          load_quad(packed);
          UNROLL for (int v = 0; v < Vectors; v++) w[v] = nibbles[v].template bytes<0>(packed[v]);
          if constexpr (kMultipliesBlocks) {
            UNROLL for (int v = 0; v < Vectors; v++) packed[v] = nibbles[v].template bytes<1>(packed[v]);
            add_blocks(x, 64, w, packed, sums);
            continue;
          }
          add_quad(x, w, sums);
          UNROLL for (int v = 0; v < Vectors; v++) w[v] = nibbles[v].template bytes<1>(packed[v]);
          add_quad(x + 4, w, sums);
        }
      }
    }
  }
};

}  // namespace
