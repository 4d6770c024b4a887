// Each instruction set's dot product of bytes: four weights times four activations, added to a 32-bit lane.
#pragma once

#include "simd.h"

namespace {

typedef uint8_t vbytes __attribute__((vector_size(4 * kLanes)));
typedef uint16_t vwords __attribute__((vector_size(4 * kLanes)));

// Activations are signed, up to kActivationPeak. A weight w is stored as the byte w + kWeightBias.
#if defined(OCTAVO_VNNI)
constexpr int kActivationPeak = 127, kWeightBias = 128;
#elif defined(OCTAVO_AVX512) || defined(OCTAVO_AVX2)
constexpr int kActivationPeak = 64, kWeightBias = 128;  // vpmaddubsw saturates, so 2 * 255 * 64 has to fit 16 bits
#else
constexpr int kActivationPeak = 127, kWeightBias = 0;
#endif

INLINE vi dot(vi sums, vu weights, vu activations) {
#if defined(OCTAVO_VNNI) && defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(activations));
  return sums;
#elif !defined(OCTAVO_VNNI) && (defined(OCTAVO_AVX512) || defined(OCTAVO_AVX2))
  static const vu kOnes = vu{} + 0x00010001;
  vi products;
  asm("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(products)
#ifdef OCTAVO_AVX512
      : "v"(weights), "v"(activations), "v"(kOnes));
#else
      : "v"(weights), "v"(activations), "m"(kOnes));  // a full tile leaves no register for it
#endif
  return sums;
#elif defined(__ARM_FEATURE_DOTPROD) && defined(OCTAVO_NEON)
  return vdotq_s32(sums, int8x16_t(weights), int8x16_t(activations));
#elif defined(OCTAVO_NEON)
  const int8x16_t w = int8x16_t(weights), a = int8x16_t(activations);
  return vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)), vmull_high_s8(w, a)));
#else  // portable code, and the check of the VNNI kernels on a processor that lacks the instruction
  typedef int16_t halves __attribute__((vector_size(4 * kLanes)));
  UNROLL for (int shift = 8; shift >= 0; shift -= 8) {
    const vwords w = vwords(weights) << shift;
    const halves a = halves(vwords(activations) << shift) >> 8;
    const vu products = vu((kWeightBias ? halves(w >> 8) : halves(w) >> 8) * a);
    sums += (vi(products << 16) >> 16) + (vi(products) >> 16);
  }
  return sums;
#endif
}

}  // namespace
