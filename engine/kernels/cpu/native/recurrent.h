// Gated delta and Mamba-2 layers, whose rows and state recurrence.py describes.
//
// Prompts and decodes take the same recurrence, token by token, so that chunking changes no bit. A head's matrix lies
// in strips of a few columns, and each strip stays in the first-level cache while all of a span's tokens pass.
#pragma once

#include "norm.h"

namespace {

class Recurrent {
 public:
  Recurrent(const Recurrence& r, const States& states, const float* rows, float* out)
      : r_(r), states_(states), rows_(rows), out_(out), values_(r.value_heads * r.value_size),
        channels_(2 * r.key_heads * r.key_size + values_), inputs_(channels_ + (1 + r.delta) * r.value_heads),
        padded_(round_up(r.value_size, 16)), stride_(round_up(channels_ + 2 * r.value_heads, 16)),
        chunk_(most(1, kChunkFloats / r.key_size) * r.key_size) {}

  void run(Team& team) {
    static thread_local Scratch<float> prepared, scratch;
    static thread_local Scratch<size_t> firsts;
    firsts_ = firsts.get(states_.count);
    size_t tokens = 0;
    for (int i = 0; i < states_.count; i++) firsts_[i] = tokens, tokens += end(states_.runs[i]) - states_.runs[i].base;
    prepared_ = prepared.get(tokens * stride_);
    const size_t own = round_up(most(r_.key_size * kStrip, r_.slots * most(chunk_, inputs_ - channels_)), 16);
    float* const scratches = scratch.get(team.size * own);

    const int parts = ceil_div(channels_, chunk_) + 1;
    parallel_for(states_.count * parts, team, [&](int task, int thread) {
      const int first = least(channels_, task % parts * chunk_);
      const int count = first < channels_ ? least(chunk_, channels_ - first) : inputs_ - channels_;
      prepare(states_.runs[task / parts], first, count, scratches + thread * own);
    });
    parallel_for(states_.count * r_.value_heads, team, [&](int task, int thread) {
      for (int column = 0; column < r_.value_size; column += kStrip) {
        with_count<kStrip / 16>(least(kStrip, padded_ - column) / 16, [&](auto width) {
          const Run& run = states_.runs[task / r_.value_heads];
          const int head = task % r_.value_heads;
          r_.delta ? recur<width.value * 16, true>(run, head, column, scratches + thread * own)
                   : recur<width.value * 16, false>(run, head, column, scratches + thread * own);
        });
      }
    });
    for_rows(row_count(states_.runs, states_.count), team, [&](int row) { finish(row); });
  }

 private:
  static constexpr int kStrip = kLanes == 16 ? 32 : 16, kChunkFloats = 512;

  static int end(const Run& run) { return run.start + run.width; }
  static bool is_due(const Run& run, int position) { return run.start < position && position <= end(run); }
  const float* row(size_t index) const { return rows_ + index * (inputs_ + values_); }

  // Returns where a token's prepared inputs lie: its convolved channels, and then each head's decay and gain.
  float* prepared(const Run& run, int position) const {
    return prepared_ + (firsts_[&run - states_.runs] + position - run.base) * stride_;
  }

  // Calls body(memory, floats before it, floats) for each piece of some floats of a state.
  template <class Body> INLINE void for_pieces(Kept kept, size_t first, size_t count, Body body) const {
    const size_t each = states_.block_bytes / sizeof(float);
    for (size_t done = 0, at = states_.offset / sizeof(float) + first; done < count;) {
      const size_t block = at / each, within = at - block * each, floats = least(count - done, each - within);
      body(reinterpret_cast<float*>(states_.addresses[states_.blocks[kept.origin + block]]) + within, done, floats);
      done += floats, at += floats;
    }
  }
  void read(Kept kept, size_t first, size_t count, float* to) const {
    for_pieces(kept, first, count, [&](float* at, size_t done, size_t n) { memcpy(to + done, at, n * sizeof(float)); });
  }
  void write(Kept kept, size_t first, size_t count, const float* from) const {
    for_pieces(kept, first, count, [&](float* at, size_t done, size_t n) { memcpy(at, from + done, n * sizeof(float)); });
  }

  // Prepares some columns of a span's inputs, read from the ring and the rows, and saves them in each ring that is to
  // keep them.
  void prepare(const Run& run, int first, int count, float* earlier) const {
    const int history = r_.taps - 1, oldest = most(0, run.base - history);
    const int column = first < channels_ ? r_.channels_at + first : channels_ + values_;
    const auto slot = [&](int position) {
      return size_t(r_.value_heads) * r_.key_size * padded_ + size_t(position % r_.slots) * inputs_ + first;
    };
    const auto input = [&](int position) -> const float* {
      return position < run.start ? earlier + (position - oldest) * count : row(run.row + position - run.start) + column;
    };
    for (int p = oldest; p < run.start; p++) read(run.kept[0], slot(p), count, earlier + (p - oldest) * count);
    for (int p = run.base; p < end(run); p++) {
      if (first == channels_) {
        put_gains(input(p), prepared(run, p) + channels_);
        continue;
      }
      const float* taps[kMostTaps];
      for (int tap = 0; tap < r_.taps; tap++) taps[tap] = p - history + tap < 0 ? nullptr : input(p - history + tap);
      convolve(taps, p + 1 < end(run) ? input(p + 1) : input(p), first, count, prepared(run, p));
    }
    for (int p = most(run.start, end(run) - r_.slots); p < end(run); p++) write(run.kept[0], slot(p), count, input(p));
    for (int i = 1; i < kKept; i++) {
      const Kept kept = run.kept[i];
      if (!is_due(run, kept.position)) continue;
      for (int p = most(0, kept.position - history); p < kept.position; p++) write(kept, slot(p), count, input(p));
    }
  }

  void put_gains(const float* scalars, float* to) const {
    const int heads = r_.value_heads;
    for (int h = 0, n = heads; n > 0; h += kLanes, n -= kLanes) {
      vf step = load(scalars + r_.delta * heads + h, n) + load(r_.step_bias + h, n);
      for (int i = 0; i < least(n, kLanes); i++) {
        step[i] = least(r_.most_step, most(r_.least_step, step[i] > 20 ? step[i] : log1pf(expf(step[i]))));
      }
      const vf exponent = step * load(r_.rates + h, n);  // a smaller decay would only make subnormal numbers
      store(to + h, exponent < -40.f ? vf{} : exp(exponent), n);
      store(to + heads + h, r_.delta ? sigmoid(load(scalars + h, n)) : step, n);
    }
  }

  void convolve(const float* const* taps, const float* next, int first, int count, float* to) const {
    for (int i = 0, n = count; n > 0; i += kLanes, n -= kLanes) {
      __builtin_prefetch(next + i);
      vf total = r_.taps_bias ? load(r_.taps_bias + first + i, n) : vf{};
      for (int tap = 0; tap < r_.taps; tap++) {
        if (taps[tap]) total = fma(load(r_.weights + tap * channels_ + first + i, n), load(taps[tap] + i, n), total);
      }
      store(to + first + i, total * sigmoid(total), n);
    }
    const int size = r_.key_size;
    for (int at = first; r_.delta && at < least(first + count, r_.values_at); at += size) {
      const float scale = norm_scale(to + at, size, 1e-6f / size) / (at < r_.keys_at ? size : sqrtf(size));
      for (int i = 0; i < size; i += kLanes) store(to + at + i, load(to + at + i, size - i) * scale, size - i);
    }
  }

  // Takes one strip of a head's state through a span. A single pass over the strip writes a token into it, reads it
  // with the query, and reads it with the next token's key.
  template <int Width, bool Delta> void recur(const Run& run, int head, int column, float* strip) const {
    constexpr int kVectors = Width / kLanes;
    const int size = r_.key_size, columns = r_.value_size - column;
    const int key_head = r_.tiled ? head % r_.key_heads : head / (r_.value_heads / r_.key_heads);
    const size_t place = (size_t(head) * padded_ + column) * size, floats = size_t(size) * Width;
    run.base ? read(run.kept[0], place, floats, strip) : void(memset(strip, 0, floats * sizeof(float)));
    const float* ahead = strip;  // the next strip, which the ring follows at last
    for_pieces(run.kept[0], place + floats, 1, [&](float* at, size_t, size_t) { ahead = at; });

    vf recalled[kVectors] = {};
    const float* token = prepared(run, run.base);
    for (int i = 0; Delta && i < size; i++) {
      const vf key = splat(token[r_.keys_at + key_head * size + i]);
      UNROLL for (int v = 0; v < kVectors; v++) recalled[v] = fma(key, load(strip + i * Width + v * kLanes), recalled[v]);
    }
    for (int p = run.base; p < end(run); p++, token += stride_, ahead = strip) {
      const float *key = token + r_.keys_at + key_head * size, *query = token + r_.queries_at + key_head * size;
      const float* const values = token + r_.values_at + head * r_.value_size + column;
      const float* const next = p + 1 < end(run) ? key + stride_ : key;
      for (int i = 0; i < size; i += 16) __builtin_prefetch(query + i + stride_), __builtin_prefetch(key + i + 2 * stride_);
      __builtin_prefetch(values + stride_), __builtin_prefetch(values + stride_ + Width - 1);
      __builtin_prefetch(token + stride_ + channels_ + head);
      const vf decay = splat(token[channels_ + head]), gain = splat(token[channels_ + r_.value_heads + head]);
      vf changes[kVectors], results[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) {
        const vf value = load(values + v * kLanes, columns - v * kLanes);
        changes[v] = (Delta ? value - recalled[v] * decay : value) * gain;
        results[v] = r_.skip ? value * r_.skip[head] : vf{}, recalled[v] = vf{};
      }
      for (int i = 0; i < size; i++) {
        UNROLL for (int line = 0; line < Width; line += 16) __builtin_prefetch(ahead + i * Width + line, 0, 2);
        const vf k = splat(key[i]), q = splat(query[i]), n = splat(next[i]);
        UNROLL for (int v = 0; v < kVectors; v++) {
          float* const at = strip + i * Width + v * kLanes;
          const vf state = fma(k, changes[v], load(at) * decay);
          store(at, state);
          results[v] = fma(q, state, results[v]);
          if constexpr (Delta) recalled[v] = fma(n, state, recalled[v]);
        }
      }
      if (p < run.start) continue;
      float* const to = out_ + size_t(run.row + p - run.start) * values_ + head * r_.value_size + column;
      UNROLL for (int v = 0; v < kVectors; v++) store(to + v * kLanes, results[v], columns - v * kLanes);
      for (const Kept& kept : run.kept) {
        if (kept.position == p + 1) write(kept, place, floats, strip);
      }
    }
  }

  // Gates and norms a result. Mamba-2 gates before its norm, and a gated delta layer after.
  void finish(size_t index) const {
    float* const out = out_ + index * values_;
    const auto gate = [&] {
      for (int i = 0, n = values_; n > 0; i += kLanes, n -= kLanes) {
        const vf z = load(row(index) + r_.gates_at + i, n);
        store(out + i, load(out + i, n) * (z * sigmoid(z)), n);
      }
    };
    if (!r_.delta) gate();
    for (int i = 0; i < values_; i += r_.norm_size) {
      normalize(out + i, r_.norm_size, {r_.norm.weight + i, r_.norm.eps}, out + i);
    }
    if (r_.delta) gate();
  }

  const Recurrence r_;
  const States& states_;
  const float* const rows_;
  float* const out_;
  const int values_, channels_, inputs_, padded_, stride_, chunk_;
  float* prepared_ = nullptr;
  size_t* firsts_ = nullptr;  // of each span's prepared tokens
};

void recur(const Recurrence& r, const States& states, const float* rows, float* out, Team& team) {
  Recurrent(r, states, rows, out).run(team);
}

}  // namespace
