// The gated short convolution, over the rolling window that cache/rolling.py describes.
#pragma once

#include "parallel.h"

namespace {

class ShortConv {
 public:
  ShortConv(const Conv& conv, const Windows& windows, const float* bcx) : c_(conv), windows_(windows), bcx_(bcx) {}

  void compute(const Roll& roll, int position, float* out) const {
    const size_t row = roll.row + position - roll.start;
    for (int i = 0, n = c_.channels; n > 0; i += kLanes, n -= kLanes) {
      vf total = c_.bias ? load(c_.bias + i, n) : vf{};
      for (int tap = most(0, c_.taps - 1 - position); tap < c_.taps; tap++) {
        total = fma(load(c_.weight + tap * c_.channels + i, n), input(roll, position - (c_.taps - 1) + tap, i), total);
      }
      store(out + row * c_.channels + i, total * load(bcx_ + (3 * row + 1) * c_.channels + i, n), n);
    }
  }

  void advance(const Roll& roll) const {
    const int end = roll.start + roll.width, oldest = most(roll.base, end - c_.width);
    if (roll.snapshot >= 0 && roll.start < roll.snapshot_end && roll.snapshot_end <= end) {
      write(roll, roll.snapshot, most(0, roll.snapshot_end - (c_.taps - 1)), roll.snapshot_end);
    }
    if (oldest < roll.start) {
      const size_t bytes = size_t(roll.start - oldest) * c_.channels * sizeof(float);
      memmove(slot(roll.block, end, oldest), slot(roll.block, roll.tokens, oldest), bytes);
    }
    write(roll, roll.block, most(oldest, roll.start), end);
  }

 private:
  // Returns where a window that ends at `end` keeps `position`.
  float* slot(int block, int end, int position) const {
    return reinterpret_cast<float*>(windows_.addresses[block] + windows_.offset) +
           size_t(c_.width - (end - position)) * c_.channels;
  }

  vf input(const Roll& roll, int position, int channel) const {
    const int n = c_.channels - channel;
    if (position < roll.start) return load(slot(roll.block, roll.tokens, position) + channel, n);
    const float* row = bcx_ + size_t(roll.row + position - roll.start) * 3 * c_.channels + channel;
    return load(row, n) * load(row + 2 * c_.channels, n);
  }

  void write(const Roll& roll, int block, int begin, int end) const {
    for (int position = begin; position < end; position++) {
      for (int i = 0; i < c_.channels; i += kLanes) {
        store(slot(block, end, position) + i, input(roll, position, i), c_.channels - i);
      }
    }
  }

  const Conv& c_;
  const Windows& windows_;
  const float* const bcx_;
};

void short_conv(const Conv& conv, const Windows& windows, const float* bcx, float* out, Team& team) {
  const ShortConv layer(conv, windows, bcx);
  for_rows(row_count(windows.rolls, windows.count), team, [&](int row) {
    const Roll& roll = span_of(windows.rolls, windows.count, row);
    layer.compute(roll, roll.start + row - roll.row, out);
  });
  for_rows(windows.count, team, [&](int i) { layer.advance(windows.rolls[i]); });
}

}  // namespace
