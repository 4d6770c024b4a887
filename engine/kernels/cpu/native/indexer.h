// Chooses the pooled rows that each query sees. A row's score depends on that row and the query alone.
#pragma once

#include "head_panel.h"

namespace {

// Returns an integer that sorts as the float does.
INLINE int32_t rank_of(float score) {
  const int32_t bits = load_as<int32_t>(&score);
  return bits < 0 ? -(bits & INT32_MAX) : bits;
}

INLINE int count_above(const int32_t* ranks, int count, int32_t bar) {
  vi lanes{};
  int total = 0, i = 0;
  for (; i + kLanes <= count; i += kLanes) lanes -= load_as<vi>(ranks + i) > bar;
  for (; i < count; i++) total += ranks[i] > bar;
  for (i = 0; i < kLanes; i++) total += lanes[i];
  return total;
}

// Lists the places of the `wanted` highest ranks, in ascending order of place. Of ranks that tie, it takes the earlier.
void list_highest(const int32_t* ranks, int count, int wanted, int32_t* places) {
  int64_t low = INT32_MIN, high = INT32_MAX;  // the lowest that is taken lies between them
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    count_above(ranks, count, middle) < wanted ? high = middle : low = middle + 1;
  }
  int ties = wanted - count_above(ranks, count, low);
  for (int i = 0; i < count; i++) {
    if (ranks[i] > low || (ranks[i] == low && ties-- > 0)) *places++ = i;
  }
}

class Indexer {
 public:
  Indexer(const Compressed& c, const Pages& pooled, const CompressedQueries& in)
      : c_(c), pooled_(pooled), in_(in), size_(c.poolers[1].size), panels_(ceil_div(c.index_heads, kPanel)) {}

  // Returns the chosen pooled rows as [row][chosen], for each row of the batch that has more to choose from than that.
  const int32_t* choose(Team& team) const {
    int longest = 0;
    for (int i = 0; i < pooled_.span_count; i++) {
      longest = most(longest, (pooled_.spans[i].start + pooled_.spans[i].width) / c_.rate);
    }
    if (longest <= c_.chosen) return nullptr;
    const int rows = row_count(pooled_.spans, pooled_.span_count), runs = ceil_div(longest, kRunKeys);
    const int wave = least(rows, most(1, c_.tile_scores / longest));
    const size_t each = panels_ * panel_vectors(size_) + tile_vectors(size_);
    static thread_local Scratch<int32_t> scores, lists;
    static thread_local Scratch<float> scratch;
    int32_t *const ranks = scores.get(size_t(wave) * longest), *const chosen = lists.get(size_t(rows) * c_.chosen);
    vf* const own = reinterpret_cast<vf*>(scratch.get(team.size * each * kLanes));
    for (int first = 0; first < rows; first += wave) {
      const int count = least(wave, rows - first);
      parallel_for(count * runs, team, [&](int task, int thread) {
        const size_t i = task / runs;
        score_run(first + i, task % runs * kRunKeys, own + thread * each, ranks + i * longest);
      });
      parallel_for(count, team, [&](size_t i, int) {
        const int finished = Query(pooled_, first + i).finished(c_);
        if (finished <= c_.chosen) return;
        list_highest(ranks + i * longest, finished, c_.chosen, chosen + (first + i) * c_.chosen);
      });
    }
    return chosen;
  }

 private:
  static constexpr int kRunKeys = 32 * kTileRows;  // that one task scores

  void score_run(size_t row, int start, vf* panels, int32_t* ranks) const {
    const Query query(pooled_, row);
    const int finished = query.finished(c_), heads = c_.index_heads;
    if (finished <= c_.chosen || finished <= start) return;
    const char* each[kRunKeys];
    const Keys keys{each, least(kRunKeys, finished - start), size_, c_.dtype};
    for (int i = 0; i < keys.count; i++) each[i] = pooled_key(c_, pooled_, query.span, start + i, 1);
    const auto panel = [&](int head) { return panels + head / kPanel * panel_vectors(size_); };
    for (int head = 0; head < heads; head += kPanel) {
      open_heads(in_.index_queries + (row * heads + head) * size_, heads - head, size_, nullptr, panel(head));
      turn_pairs<kHeadVectors>(panel(head) + size_ * kHeadVectors, in_.rotation + row * 2 * c_.pairs, c_.pairs);
    }
    float* const tile = reinterpret_cast<float*>(panel(panels_ * kPanel));
    for (int first = 0; first < keys.count; first += kTileRows) {
      vf scores[kTileRows * kHeadVectors], totals[kTileRows]{};
      keys.tile(first, tile);
      for (int head = 0; head < heads; head += kPanel) {
        score_tile(tile, panel(head), size_, next_tile(keys, first), scores);
        for (int v = 0, at = head; v < kHeadVectors; v++, at += kLanes) {
          const vf weights = load(in_.index_weights + row * heads + at, heads - at);
          UNROLL for (int r = 0; r < kTileRows; r++) {
            totals[r] = fma(larger(scores[r * kHeadVectors + v], vf{}), weights, totals[r]);
          }
        }
      }
      for (int r = 0; r < least(kTileRows, keys.count - first); r++) ranks[start + first + r] = rank_of(sum(totals[r]));
    }
  }

  const Compressed& c_;
  const Pages& pooled_;
  const CompressedQueries& in_;
  const int size_, panels_;
};

}  // namespace
