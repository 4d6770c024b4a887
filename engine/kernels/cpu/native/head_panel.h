// Products of one token's heads with keys that all heads share.
//
// The heads lie in the lanes, as a panel of [dimension][kPanel heads]. So a key is read in place from anywhere in the
// cache, and a softmax never crosses lanes.
#pragma once

#include "compressed_cache.h"
#include "latent.h"

namespace {

constexpr int kHeadVectors = kPanel / kLanes;

INLINE size_t panel_vectors(int size) { return size_t(round_up(size, kPanel)) * kHeadVectors; }

// Makes a panel of up to kPanel heads, each times its factor if there are any. The rest of it is zeros.
void open_heads(const float* heads, int count, int size, const float* factors, vf* panel) {
  for (int first = 0; first < kPanel; first += kLanes) {
    const vf factor = factors ? load(factors + first, count - first) : splat(1);
    for (int at = 0; at < round_up(size, kPanel); at += kLanes) {
      vf rows[kLanes];
      for (int i = 0; i < kLanes; i++) {
        rows[i] = first + i < count ? load(heads + size_t(first + i) * size + at, size - at) : vf{};
      }
      transpose(rows);
      UNROLL for (int i = 0; i < kLanes; i++) panel[(at + i) * kHeadVectors + first / kLanes] = rows[i] * factor;
    }
  }
}

void close_heads(const vf* panel, int count, int size, float* heads) {
  for (int first = 0; first < count; first += kLanes) {
    for (int at = 0; at < size; at += kLanes) {
      vf rows[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) rows[i] = panel[(at + i) * kHeadVectors + first / kLanes];
      transpose(rows);
      for (int i = 0; i < least(kLanes, count - first); i++) {
        store(heads + size_t(first + i) * size + at, rows[i], size - at);
      }
    }
  }
}

// Some keys, where they lie in the cache.
struct Keys {
  const char* const* each;
  int count, size;
  DType dtype;

  // Writes `Width` dimensions of each, from `at` on, as [key][Width]. Those past a key's end are zeros.
  template <int Width> __attribute__((noinline)) void widen(int at, float* out) const {
    with_cache_type(dtype, [&, n = least(Width, size - at)](auto type) {
      using W = decltype(type);
      const auto put = [&](int key, const W* from) {
        const float scale = kScaled<W> ? load_as<float>(each[key] + size) : 1.f;
        UNROLL for (int i = 0; i < Width; i += kLanes) {
          store(out + key * Width + i, kScaled<W> ? load(from + i) * scale : load(from + i));
        }
      };
      if (n == Width) {
        for (int key = 0; key < count; key++) put(key, reinterpret_cast<const W*>(each[key]) + at);
        return;
      }
      W rest[Width]{};
      for (int key = 0; key < count; key++) memcpy(rest, each[key] + at * sizeof(W), n * sizeof(W)), put(key, rest);
    });
  }

  // Writes the tile of keys from `first` on. Where they run out, the last one is repeated.
  void tile(int first, float* out) const {
    const char* own[kTileRows];
    for (int i = 0; i < kTileRows; i++) own[i] = each[least(first + i, count - 1)];
    for (int at = 0; at < size; at += kChunk<float>) {
      Keys{own, kTileRows, size, dtype}.widen<kChunk<float>>(at, out + at * kTileRows);
    }
  }
};

INLINE size_t tile_vectors(int size) { return round_up(size, kChunk<float>) / kLanes * kTileRows; }

// Writes [kTileRows keys][heads]. `next` is the first of the keys that follow, which mostly lie together.
__attribute__((noinline)) void score_tile(const float* tile, const vf* panel, int size, Ahead next, vf* scores) {
  vf sums[kTileRows][kHeadVectors];
  multiply<kPanel>(tile, reinterpret_cast<const float*>(panel), 0, ceil_div(size, 2), next, sums);
  UNROLL for (int r = 0; r < kTileRows; r++) {
    UNROLL for (int v = 0; v < kHeadVectors; v++) scores[r * kHeadVectors + v] = sums[r][v];
  }
}

INLINE Ahead next_tile(const Keys& keys, int first) {
  const int step = 2 * kTileRows * vector_bytes(keys.dtype, keys.size) / keys.size;
  return {keys.each[least(first + kTileRows, keys.count - 1)], step};
}

// Writes kPanel dimensions of a panel: the sum of `values` [key][kPanel] times `weights` [key][heads], key by key.
__attribute__((noinline)) void weigh_strip(const float* values, const vf* weights, int count, vf* panel) {
  constexpr int kRows = kRegisters / 4;
  for (int at = 0; at < kPanel; at += kRows) {
    vf sums[kRows][kHeadVectors];
    UNROLL for (int r = 0; r < kRows; r++) sums[r][0] = sums[r][1] = vf{};
    for (int key = 0; key < count; key++) {
      const vf low = weights[key * kHeadVectors], high = weights[key * kHeadVectors + 1];
      UNROLL for (int r = 0; r < kRows; r++) {
        const vf value = splat(values[key * kPanel + at + r]);
        sums[r][0] = accumulate(sums[r][0], value, low), sums[r][1] = accumulate(sums[r][1], value, high);
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kHeadVectors; v++) panel[(at + r) * kHeadVectors + v] = sums[r][v];
    }
  }
}

}  // namespace
