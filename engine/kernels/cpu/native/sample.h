// Sampling and logprobs, without a sort.
//
// The drawn token is the one whose weight over its own exponential noise is largest. Top-p needs no cut-off in
// advance: if the winner lies outside the nucleus, the race is run again among the heavier tokens.
#pragma once

#include <initializer_list>

#include "parallel.h"

namespace {

// Returns the largest value, or NaN if any value is NaN.
INLINE float peak_of(const float* x, int size) {
  vf peaks = splat(-INFINITY);
  vi broken{};
  for (int i = 0; i < size; i += kLanes) {
    const vf value = load(x + i, size - i, -INFINITY);
    peaks = larger(peaks, value);
    broken |= value != value;
  }
  return any_above(broken ? splat(1) : vf{}, vf{}) ? NAN : largest(peaks);
}

// Sums term(i) for each vector. Short runs in float, joined in double, keep the error far below a token's weight.
template <class Term> INLINE double total(int size, Term term) {
  double result = 0;
  for (int begin = 0; begin < size; begin += 64 * kLanes) {
    vf sums{};
    for (int i = begin; i < least(size, begin + 64 * kLanes); i += kLanes) sums += term(i);
    result += sum(sums);
  }
  return result;
}

// Fills `heap` with the `count` largest values' tokens, the least of them first. Of equal values the lower token wins.
class Largest {
 public:
  Largest(const float* x, int size, int* heap, int count) : x_(x), heap_(heap), count_(count) {
    for (int i = 0; i < count; i++) heap[i] = i;
    for (int i = count / 2 - 1; i >= 0; i--) sink(i);
    for (int i = count; i < size; i += kLanes) {
      if (!any_above(load(x + i, size - i, -INFINITY), splat(x[heap[0]]))) continue;
      for (int j = i; j < least(size, i + kLanes); j++) {
        if (x[j] > x[heap[0]]) heap[0] = j, sink(0);
      }
    }
  }

  // Leaves the tokens in order, the largest first.
  void sort() {
    while (--count_ > 0) swap(0, count_), sink(0);
  }

 private:
  bool below(int i, int j) const {
    return x_[heap_[i]] != x_[heap_[j]] ? x_[heap_[i]] < x_[heap_[j]] : heap_[i] > heap_[j];
  }
  void swap(int i, int j) {
    const int token = heap_[i];
    heap_[i] = heap_[j], heap_[j] = token;
  }
  void sink(int i) {
    for (int child; (child = 2 * i + 1) < count_; i = child) {
      if (child + 1 < count_ && below(child + 1, child)) child++;
      if (!below(child, i)) return;
      swap(child, i);
    }
  }

  const float* x_;
  int* heap_;
  int count_;
};

INLINE vf uniform_noise(uint64_t key, int first_token) {
  vu bits = vu(lane_numbers() + first_token);
  for (const uint32_t half : {uint32_t(key), uint32_t(key >> 32)}) {
    bits = (bits ^ half) * 0x9E3779B1u;
    bits = (bits ^ bits >> 16) * 0x85EBCA6Bu;
    bits ^= bits >> 13;
  }
  const vf uniform = (__builtin_convertvector(vi(bits >> 1), vf) + 0.5f) * 0x1p-31f;
  return uniform < 1.f ? uniform : splat(1.f - 0x1p-24f);
}

// Returns the token whose weight over its noise is largest, among the weights above `floor`. `size` is a whole number
// of vectors.
INLINE int race(const float* weights, int size, float floor, uint64_t key) {
  int winner = -1;
  float best = 0;
  for (int i = 0; i < size; i += kLanes) {
    const vf weight = load(weights + i);
    if (!any_above(weight, splat(floor))) continue;
    const vf uniform = uniform_noise(key, i);
    if (!any_above(weight, uniform * best)) continue;  // the noise is at least `uniform`, so few need the logarithm
    for (int j = 0; j < kLanes; j++) {
      if (weight[j] <= floor || weight[j] <= uniform[j] * best) continue;
      const float score = weight[j] / -log1pf(-uniform[j]);
      if (score > best) best = score, winner = i + j;
    }
  }
  return winner;
}

INLINE int first_at(const float* x, int size, float peak) {
  int i = 0;
  while (i + kLanes <= size && !any_above(load(x + i) == peak ? splat(1) : vf{}, vf{})) i += kLanes;
  while (x[i] != peak) i++;
  return i;
}

int draw_token(const float* logits, int size, const Draw& draw, float* weights, int* heap) {
  const float peak = peak_of(logits, size);
  if (!(peak > -INFINITY)) return -1;
  if (draw.temperature == 0 || peak == INFINITY) return first_at(logits, size, peak);
  const int padded = round_up(size, kLanes);
  const float coldness = 1.f / draw.temperature;
  for (int i = 0; i < size; i += kLanes) {
    store(weights + i, exp((load(logits + i, size - i, -INFINITY) - peak) * coldness));
  }
  const auto mass_above = [&](float floor) {
    return total(padded, [&](int i) { return load(weights + i) > floor ? load(weights + i) : vf{}; });
  };
  float floor = 0;
  if (draw.top_k > 0 && draw.top_k < size) {
    Largest(weights, size, heap, draw.top_k);
    floor = nextafterf(weights[heap[0]], 0);
  }
  const double nucleus = draw.top_p < 1 ? draw.top_p * mass_above(floor) : 0;
  floor = most(floor, nextafterf(draw.min_p, 0));
  for (;;) {
    const int winner = race(weights, padded, floor, draw.key);
    floor = weights[winner];
    if (draw.top_p >= 1 || floor == 1 || mass_above(floor) < nucleus) return winner;
  }
}

void sample(Logits logits, const Draw* draws, int count, int* tokens, Team& team) {
  static thread_local Scratch<float> weight_scratch;
  static thread_local Scratch<int> heap_scratch;
  const size_t padded = round_up(logits.vocabulary, kLanes), lanes = team.size;
  float* const weights = weight_scratch.get(lanes * padded);
  int* const heaps = heap_scratch.get(lanes * padded);
  parallel_for(count, team, [&](int i, int thread) {
    const float* row = logits.data + size_t(draws[i].row) * logits.width;
    tokens[i] = draw_token(row, logits.vocabulary, draws[i], weights + thread * padded, heaps + thread * padded);
  });
}

void logprobs(Logits logits, const Score* scores, int count, Team& team) {
  parallel_for(count, team, [&](int index, int) {
    const Score& score = scores[index];
    const int width = logits.width;
    const float* row = logits.data + size_t(score.row) * width;
    const float peak = peak_of(row, width);
    const double log_mass = log(total(width, [&](int i) { return exp(load(row + i, width - i, -INFINITY) - peak); }));
    const auto logprob = [&](int token) { return float(double(row[token]) - peak - log_mass); };
    *score.value = logprob(score.token);
    if (score.count) Largest(row, logits.vocabulary, score.top_tokens, score.count).sort();
    for (int i = 0; i < score.count; i++) score.top_values[i] = logprob(score.top_tokens[i]);
  });
}

}  // namespace
