// x86's dot product of 16-bit integers: two times two, added to a 32-bit lane.
//
// Two vectors whose lengths are below the square root of 2^31 have a dot product that fits 32 bits, whatever its terms.
#pragma once

#include "simd.h"

namespace {

// Returns the scale of a vector: the value that the integer 1 stands for, so that its length and its largest term fit.
// It is NaN unless all values are finite.
INLINE float int16_unit(const float* values, int size) {
  constexpr float kLength = 46300;  // rounding 576 terms by up to 1 adds 24, and the bound is 46,340
  const float peak = magnitude(values, size), inverse = reciprocal(peak);
  vf squares{};
  for (int i = 0; i < size; i += kLanes) {
    const vf term = load(values + i) * inverse;
    squares = fma(term, term, squares);
  }
  return peak * most(1.f / 32767, sqrtf(sum(squares)) / kLength);
}

INLINE vh to_int16(vf values) {
#ifdef OCTAVO_AVX512
  return vh(_mm512_cvtsepi32_epi16(_mm512_cvtps_epi32(values)));
#else
  const __m256i whole = _mm256_cvtps_epi32(values);
  return vh(_mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
#endif
}

// Stores sixteen floats as int16, each times `factor`.
INLINE void store_int16(void* to, const float* from, float factor) {
#ifdef OCTAVO_AVX512
  const vh integers = to_int16(load(from) * factor);
#else
  const __m256i low = _mm256_cvtps_epi32(load(from) * factor), high = _mm256_cvtps_epi32(load(from + 8) * factor);
  const __m256i integers = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xD8);
#endif
  memcpy(to, &integers, sizeof integers);
}

INLINE void add_products(vi& first, vi& second, vu pairs, vu left, vu right) {
  vi a = first, b = second;  // an element of an array would be kept in memory
#if defined(OCTAVO_VNNI) && defined(__AVX512VNNI__)
  asm("vpdpwssd %3, %2, %0\n\tvpdpwssd %4, %2, %1" : "+&v"(a), "+v"(b) : "v"(pairs), "v"(left), "v"(right));
#elif defined(OCTAVO_VNNI) && defined(__AVXVNNI__)
  asm("%{vex%} vpdpwssd %3, %2, %0\n\t%{vex%} vpdpwssd %4, %2, %1"
      : "+&x"(a), "+x"(b)
      : "x"(pairs), "x"(left), "x"(right));
#else  // both multiplications go first, or the additions take their ports
  vi products;
  asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
      : "+v"(a), "+v"(b), "=&v"(products), "+&v"(pairs)
      : "v"(left), "v"(right));
#endif
  first = a, second = b;
}

}  // namespace
