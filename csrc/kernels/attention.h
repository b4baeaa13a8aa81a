// Attention over the paged KV cache, with an online softmax. Both GEMMs use tiles whose rows are
// (token, head) pairs. Blocks and sums run by absolute position, so chunking changes no result.
#pragma once

#include <algorithm>

#include "kernels/prefetch.h"
#include "kernels/softmax.h"
#include "kernels/tile.h"

namespace multigraft::ISA {

inline constexpr float kLog2E = 1.44269504f;  // scores are kept times this, for exp2

template <class Precision>
INLINE size_t key_words(int head_size) {
  return head_size * (kPageTokens / Precision::kPerWord);
}

template <class Precision>
void write_cache(const CacheView& cache, int position, const float* key, const float* value) {
  constexpr int kPerWord = Precision::kPerWord;
  const int size = cache.head_size, slot = position % kPageTokens;
  Word* keys = cache.page_of(position) + slot;
  Word* values = cache.page_of(position) + key_words<Precision>(size) + slot / kPerWord * size;
  for (int i = 0; i < size; i += kLanes) {
    const int count = smaller(kLanes, size - i);
    Word words[kLanes];
    store(reinterpret_cast<Precision::Stored*>(words), load(key + i, count));
    for (int w = 0; w < count / kPerWord; ++w) keys[(i / kPerWord + w) * kPageTokens] = words[w];

    Words bits = (Words)load(value + i, count);
    if constexpr (kPerWord == 2) {
      // An even slot clears its partner, because a stale NaN times a weight of zero is NaN.
      bits = widen(to_bfloat16((Floats)bits));
      if (slot % 2) bits = bits << 16 | (load_as<Words>(values + i, count) & 0xffff);
    }
    store_as(values + i, bits, count);
  }
}

// Some positions of one block of keys and values, from the start of a page.
struct KvRange {
  const Span* pages;
  int count, head_size;
  float scale;

  INLINE const Word* page_of(int position) const {
    return reinterpret_cast<const Word*>(pages[unsigned(position) / kPageTokens].data);
  }
};

// scores[row][first...] = queries * keys * scale
template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void score_tile(const KvRange& kv, Rows queries, int first, Rows scores,
                                          Prefetcher& shared) {
  const Word* keys[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    keys[v] = kv.page_of(first + v * kLanes) + (first + v * kLanes) % kPageTokens;
  }
  Tile<Precision, kRows, kVectors> tile;
  tile.clear();
  Prefetcher ahead = shared;
  Inputs x = queries;
  size_t at = 0;
  tile.add(x, kv.head_size / Precision::kPerWord, [&](int v) { return keys[v] + at; },
           [&] { at += kPageTokens; }, [&] { ahead.step(); });
  shared = ahead;
  const float scale = kv.scale;
  tile.each([&](Floats& sum, int r, int v) {
    store(scores.row(r) + first + v * kLanes, sum * scale);
  });
}

// sums[row][first...] += weights * values
template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void weighted_sum_tile(const KvRange& kv, Rows weights, int first,
                                                 Rows sums, Prefetcher& shared) {
  constexpr int kPageDepth = kPageTokens / Precision::kPerWord;
  Tile<Precision, kRows, kVectors> tile;
  tile.each([&](Floats& sum, int r, int v) { sum = load(sums.row(r) + first + v * kLanes); });
  Prefetcher ahead = shared;
  Inputs x = weights;
  const size_t pitch = kv.head_size, offset = key_words<Precision>(pitch) + first;
  const Span* page = kv.pages;
  for (int left = ceil_div(kv.count, Precision::kPerWord); left > 0; left -= kPageDepth) {
    const Word* values = reinterpret_cast<const Word*>(page++->data) + offset;
    tile.add(x, smaller(left, kPageDepth), [&](int v) { return values + v * kLanes; },
             [&] { pin(values += pitch); }, [&] { ahead.step(); });
  }
  shared = ahead;
  tile.each([&](Floats& sum, int r, int v) { store(sums.row(r) + first + v * kLanes, sum); });
}

// Tiles are kept even, because a thin one would wait on latency: a head of 72 is 3 + 2 vectors.
template <class Precision>
INLINE void weighted_sum(const KvRange& kv, int num_rows, Rows weights, Rows sums,
                         Prefetcher& ahead) {
  with_constant<kTileRows>(num_rows, [&]<int kRows>() {
    for (int first = 0, vectors; first < kv.head_size; first += vectors * kLanes) {
      vectors = next_tile_rows(ceil_div(kv.head_size - first, kLanes), tile_vectors(kRows));
      with_constant<tile_vectors(kRows)>(vectors, [&]<int kVectors>() {
        weighted_sum_tile<Precision, kRows, kVectors>(kv, weights, first, sums, ahead);
      });
    }
  });
}

void amx_score(const KvRange& kv, int num_rows, Rows queries, Rows scores, Prefetcher& ahead);
void amx_weighted_sum(const KvRange& kv, int num_rows, Rows weights, Rows sums, Prefetcher& ahead);

// Applies the soft cap, ALiBi and the window to `count` scores, for the token at `length - 1`.
INLINE void adjust_scores(const AttentionArgs& args, int head, int count, int length,
                          float* scores) {
  const float slope = args.slopes ? args.slopes[head] * kLog2E : 0, cap = args.soft_cap * kLog2E;
  for (int i = 0; (cap || slope) && i < count; i += kLanes) {
    const Floats x = cap ? soft_cap(load(scores + i), cap) : load(scores + i);
    store(scores + i, x + slope * __builtin_convertvector(lanes() + (i + 1 - length), Floats));
  }
  const int unseen = args.window ? smaller(count, length - args.window) : 0;
  for (int i = 0; i < unseen; ++i) scores[i] = -kInfinity;
}

// One row's softmax so far.
struct OnlineSoftmax {
  Floats totals;
  float best;

  // Rescales the row's weighted sums to the best score, counting these.
  INLINE void raise(const float* scores, int count, float* sums, int size) {
    const Floats both = larger(splat(max(scores, count)), splat(best));
    const Floats factor = exp2<false>(best - both);
    for (int i = 0; i < size; i += kLanes) store(sums + i, load(sums + i) * factor);
    totals *= factor;
    best = both[0];
  }

  // Writes whole vectors of weights.
  template <class Precision>
  INLINE void weigh(const float* scores, int count, Precision::Narrow* weights) {
    constexpr bool kRough = sizeof *weights == 2;  // rounding to bfloat16 loses far more
    const Floats shift = splat(best);
    Floats more = totals;
    int i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
      Floats each[4];
      UNROLL for (int v = 0; v < 4; ++v) each[v] = load(scores + i + v * kLanes) - shift;
      UNROLL for (int v = 0; v < 4; ++v) more += each[v] = exp2<kRough>(each[v]);
      store_two(weights + i, each[0], each[1]);
      store_two(weights + i + 2 * kLanes, each[2], each[3]);
    }
    for (; i < count; i += kLanes) {
      const Floats weight = exp2<kRough>(load_scores(scores + i, count - i) - shift);
      more += weight;
      store(weights + i, weight);
    }
    totals = more;
  }
};

// The pages from `begin` to the end of its block, or to `end`.
INLINE std::span<const Span> list_pages(const CacheView& cache, int begin, int end, Span* pages) {
  end = smaller(end, round_up(begin + 1, kAttentionBlock));
  size_t count = 0;
  for (; begin < end; begin += kPageTokens) pages[count++] = cache.span_of(begin);
  return {pages, count};
}

// Attends with the rows from `first_row` on, which all pass over one block before the next.
template <class Precision, bool kAmx>
void attend_rows(const AttentionArgs& args, int first_row, int num_rows, bool is_last) {
  using Narrow = Precision::Narrow;
  constexpr int kMostRows = kAmx ? kAmxRows : kTileRows;
  const int size = args.cache.head_size, group = args.group;
  const Rows scores = {reinterpret_cast<char*>(args.scratch), sizeof(float) * kScoresPitch};
  const Rows weights = scores.from(kMostRows);
  const Rows sums = {weights.from(kMostRows).data, sizeof(float) * round_up(size, 16)};
  const Rows queries = {sums.from(num_rows).data, sizeof(Narrow) * round_up(size, 16)};

  OnlineSoftmax softmax[kAttentionRows];
  int tokens[kAttentionRows], heads[kAttentionRows];
  for (int r = 0, token = first_row / group, head = first_row % group; r < num_rows; ++r) {
    const float* query = args.queries.row(token) + head * size;
    for (int i = 0; i < size; i += kLanes) {
      store(queries.row<Narrow>(r) + i, load(query + i, size - i));
      store(sums.row(r) + i, Floats{});
    }
    // The best score starts finite, since a row's window may leave it nothing of a block.
    const float sink = args.sinks ? args.sinks[head] * kLog2E : -kInfinity;
    softmax[r] = sink == -kInfinity ? OnlineSoftmax{{}, std::numeric_limits<float>::lowest()}
                                    : OnlineSoftmax{{1}, sink};
    tokens[r] = token, heads[r] = head;
    if (++head == group) head = 0, ++token;
  }

  // Scores begin on a page boundary, so that each position keeps its SIMD lane.
  const int context = args.context(tokens[num_rows - 1]);
  Span both[2][kAttentionBlock / kPageTokens], *pages = both[0], *next_pages = both[1];
  int begin = first_seen(args.position + tokens[0], args.window);
  list_pages(args.cache, begin, context, pages);
  for (int end; begin < context; begin = end, std::swap(pages, next_pages)) {
    end = smaller(context, round_up(begin + 1, kAttentionBlock));
    const size_t num_words = 2 * (end - begin) * size / Precision::kPerWord;
    const int step_words = kPrefetchDepth * kLanes * tile_vectors(next_tile_rows(num_rows));
    Prefetcher ahead(
        end < context ? list_pages(args.cache, end, context, next_pages)
                      : list_pages(args.next_cache, first_seen(args.next_context, args.window),
                                   is_last ? args.next_context : 0, next_pages),
        ceil_div(ceil_div(num_rows, kMostRows) * num_words, step_words));
    for (int row = 0, rows; row < num_rows; row += rows) {
      rows = next_tile_rows(num_rows - row, kMostRows);
      const int stop = smaller(end, args.context(tokens[row + rows - 1]));
      if (stop <= begin) continue;  // text, on the page of an image that reaches into this block
      const KvRange kv = {pages, stop - begin, size, args.scale * kLog2E};
      if constexpr (kAmx) {
        amx_score(kv, rows, queries.from(row), scores, ahead);
      } else {
        across_columns(rows, kv.count, [&]<int kRows, int kVectors>(int first) {
          score_tile<Precision, kRows, kVectors>(kv, queries.from(row), first, scores, ahead);
        });
      }
      int counts[kMostRows];
      for (int r = 0; r < rows; ++r) {
        const int length = args.position + tokens[row + r] + 1 - begin;
        counts[r] = std::clamp(args.context(tokens[row + r]) - begin, 0, kv.count);
        adjust_scores(args, heads[row + r], counts[r], length, scores.row(r));
        softmax[row + r].raise(scores.row(r), counts[r], sums.row(row + r), size);
      }
      for (int r = 0; r < rows; ++r) {
        Narrow* out = weights.row<Narrow>(r);
        softmax[row + r].template weigh<Precision>(scores.row(r), counts[r], out);
        for (int i = round_up(counts[r], kLanes); i < kv.count; i += kLanes) {
          store(out + i, Floats{});
        }
      }
      if constexpr (kAmx) {
        amx_weighted_sum(kv, rows, weights, sums.from(row), ahead);
      } else {
        weighted_sum<Precision>(kv, rows, weights, sums.from(row), ahead);
      }
    }
  }

  for (int r = 0; r < num_rows; ++r) {
    Narrow* dst = args.dst.row<Narrow>(tokens[r]) + heads[r] * size;
    const float factor = 1 / sum_lanes(softmax[r].totals);
    for (int i = 0; i < size; i += kLanes) store(dst + i, load(sums.row(r) + i) * factor, size - i);
  }
}

template <class Precision, bool kAmx = kUsesAmx<Precision>>
void attend(const AttentionArgs& args) {
  if (kAmx && args.cache.head_size % kLanes) return attend<Precision, false>(args);
  const int num_rows = args.num_tokens * args.group;
  for (int row = 0, rows; row < num_rows; row += rows) {
    rows = next_tile_rows(num_rows - row, kAttentionRows);
    attend_rows<Precision, kAmx>(args, row, rows, row + rows == num_rows);
  }
}

}  // namespace multigraft::ISA
