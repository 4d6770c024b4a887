// Latent attention's cache, in which one vector for each token is both the key and the value of all heads.
//
// A layer's part of a block is the tokens' latents, then their rotated parts, each [token][dimension]. With int8, the
// scales of either follow. Scores need keys in panels, so they are transposed once for all the rows of a job.
#pragma once

#include <utility>

#include "rope.h"

namespace {

template <class W> using OpenedKey = std::conditional_t<kPack<W> == 2, W, float>;

void store_latents(const Attention& a, const Pages& pages, float* rows, const float* rotation, Team& team) {
  const int rotary = a.head_size - a.latent;
  for_rows(row_count(pages.spans, pages.span_count), team, [&](size_t row) {
    float* const latent = rows + row * a.head_size;
    float rotated[kMaxHeadSize];
    normalize(latent, a.latent, a.key_norm, latent);
    rotate_into(rotated, latent + a.latent, rotation + row * rotary, rotary / 2, a.paired);
    const Span& span = span_of(pages.spans, pages.span_count, row);
    const int position = span.start + row - span.row, token = position % kBlockTokens;
#ifdef OCTAVO_X86
    if (a.dtype != kInt8 && caches_int16(a)) {
      int16_t* const block = reinterpret_cast<int16_t*>(pages.block(span, position));
      return store_int16_latent(a.latent, rotary, latent, rotated, block, token);
    }
#endif
    with_cache_type(a.dtype, [&](auto type) {
      using W = decltype(type);
      W narrow[kMaxHeadSize], *const block = reinterpret_cast<W*>(pages.block(span, position));
      float* const scales = reinterpret_cast<float*>(block + kBlockTokens * a.head_size);
      for (int part = 0; part < 2; part++) {
        const int size = part ? rotary : a.latent;
        const float scale = narrow_head(part ? rotated : latent, size, narrow);
        memcpy(block + part * kBlockTokens * a.latent + token * size, narrow, size * sizeof(W));
        if (kScaled<W>) scales[part * kBlockTokens + token] = scale;
      }
    });
  });
}

// Interleaves the lanes of `a` and `b`, `Step` at a time. Of each two such runs it takes the first, or with `From` the
// second.
template <int Step, int From, int... Lane> INLINE vf alternate(vf a, vf b, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (Lane + From + (Lane & Step ? kLanes - Step : 0))...);
#else
  return __builtin_shuffle(a, b, vi{(Lane + From + (Lane & Step ? kLanes - Step : 0))...});
#endif
}

template <int Step = kLanes / 2> INLINE void transpose(vf (&rows)[kLanes]) {
  constexpr auto lanes = std::make_integer_sequence<int, kLanes>{};
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i & Step) continue;
    const vf a = rows[i], b = rows[i + Step];
    rows[i] = alternate<Step, 0>(a, b, lanes), rows[i + Step] = alternate<Step, Step>(a, b, lanes);
  }
  if constexpr (Step > 1) transpose<Step / 2>(rows);
}

// Transposes the latents or the rotated parts into a panel. A lane holds a float or a pair of bfloat16. It writes up to
// kLanes rows of the panel past its end.
template <class W> INLINE void open_part(const W* stored, int size, const float* scales, float* panel) {
  constexpr int kStep = kLanes * kPack<W>;
  const auto lanes = [](const W* from) {
    if constexpr (kPack<W> == 2) return load_as<vf>(from);
    else return load(from);
  };
  for (int token = 0; token < kBlockTokens; token += kLanes) {
    for (int at = 0; at < size; at += kStep) {
      vf rows[kLanes];
      if (at + kStep <= size) {
        UNROLL for (int i = 0; i < kLanes; i++) rows[i] = lanes(stored + (token + i) * size + at);
      } else {
        W rest[kLanes][kStep]{};
        for (int i = 0; i < kLanes; i++) memcpy(rest[i], stored + (token + i) * size + at, (size - at) * sizeof(W));
        UNROLL for (int i = 0; i < kLanes; i++) rows[i] = lanes(rest[i]);
      }
      transpose(rows);
      UNROLL for (int i = 0; i < kLanes; i++) {
        store(panel + (at / kPack<W> + i) * kBlockTokens + token, kScaled<W> ? rows[i] * load(scales + token) : rows[i]);
      }
    }
  }
}

template <class W> size_t opened_floats(const Attention& a) { return (a.head_size / kPack<W> + kLanes) * kBlockTokens; }

// Writes a block's keys as plain attention stores them, but with their scales applied.
template <class W> __attribute__((noinline)) void open_keys(const Attention& a, const W* block, float* panel) {
  const float* const scales = reinterpret_cast<const float*>(block + kBlockTokens * a.head_size);
  open_part(block, a.latent, scales, panel);
  open_part(block + kBlockTokens * a.latent, a.head_size - a.latent, scales + kBlockTokens,
            panel + a.latent / kPack<W> * kBlockTokens);
}

}  // namespace
