// Causal attention over the paged KV cache. Both GEMMs use tiles whose rows are (token, head)
// pairs, and every sum runs by absolute position, so chunking cannot change a result.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/softmax.h"
#include "kernels/tile.h"

namespace multigraft::ISA {

INLINE Word* keys_of(const CacheView& cache, int position) {
  const size_t page = cache.pages[unsigned(position) / kPageTokens];
  return cache.first_page + page / kSlabPages * cache.slab_stride_words +
         page % kSlabPages * cache.page_words;
}

template <class Precision>
INLINE size_t key_words(const CacheView& cache) {
  return cache.head_size * (kPageTokens / Precision::kPerWord);
}

template <class Precision>
void write_cache(const CacheView& cache, int position, const float* key, const float* value) {
  constexpr int kPerWord = Precision::kPerWord;
  const int size = cache.head_size, slot = position % kPageTokens;
  Word* keys = keys_of(cache, position) + slot;
  Word* values = keys_of(cache, position) + key_words<Precision>(cache) + slot / kPerWord * size;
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

// scores[row][first...] = queries * keys * scale. `cold` prefetches the next keys and the values.
template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void score_tile(const AttentionArgs& args, Rows queries, int first,
                                          int context, bool cold, Rows scores) {
  const Word *keys[kVectors], *next_keys[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int position = first + v * kLanes;
    keys[v] = keys_of(args.cache, position) + position % kPageTokens;
    next_keys[v] = keys_of(args.cache, smaller(position + kVectors * kLanes, context - 1));
  }
  Tile<Precision, kRows, kVectors> tile;
  tile.clear();
  const size_t num_words = key_words<Precision>(args.cache);
  Inputs x = queries;
  size_t at = 0;
  tile.add(x, num_words / kPageTokens, [&](int v) { return keys[v] + at; }, [&] {
    if (cold) {
      UNROLL for (int v = 0; v < kVectors; v += kPageTokens / kLanes) {
        prefetch(next_keys[v] + at);
        prefetch(keys[v] + num_words + at);
      }
    }
    at += kPageTokens;
  });
  const float scale = args.scale;
  tile.each([&](Floats& sum, int r, int v) {
    store(scores.row(r) + first + v * kLanes, sum * scale);
  });
}

// dst[row][first...] = weights * values / totals[row]. `last` prefetches the next task's keys.
template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void weighted_sum_tile(const AttentionArgs& args, Rows weights,
                                                 const float* totals, int first, int begin,
                                                 int context, bool last,
                                                 typename Precision::Narrow* const* dst) {
  const CacheView& cache = args.cache;
  Tile<Precision, kRows, kVectors> tile;
  tile.clear();
  Inputs x = weights.from(0, begin * sizeof(typename Precision::Narrow));
  const size_t pitch = cache.head_size;
  for (int page = begin; page < context; page += kPageTokens) {
    const Word* values = keys_of(cache, page) + key_words<Precision>(cache) + first;
    const int depth = ceil_div(smaller(kPageTokens, context - page), Precision::kPerWord);
    const bool fetches = last && page < args.next_context;
    const Word* ahead = fetches ? keys_of(args.next_cache, page) + first : nullptr;
    tile.add(x, depth, [&](int v) { return values + v * kLanes; }, [&] {
      if (fetches) {
        UNROLL for (int c = 0; c < kVectors * kLanes; c += 16) prefetch(ahead + c);
        ahead += pitch;
      }
      pin(values += pitch);
    });
  }
  Floats means[kRows][kVectors];
  tile.each([&](Floats& sum, int r, int v) { means[r][v] = sum * (1 / totals[r]); });
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0, c = first; v < kVectors; ++v, c += kLanes) {
      store(dst[r] + c, means[r][v], cache.head_size - c);
    }
  }
}

// Applies the soft cap, ALiBi and the window to the scores of the token at `length - 1`.
INLINE void adjust_scores(const AttentionArgs& args, int head, int begin, int length,
                          float* scores) {
  const float slope = args.slopes ? args.slopes[head] : 0;
  for (int i = begin; (args.soft_cap || slope) && i < length; i += kLanes) {
    const Floats x = args.soft_cap ? soft_cap(load(scores + i), args.soft_cap) : load(scores + i);
    store(scores + i, x + slope * __builtin_convertvector(lanes() + (i + 1 - length), Floats));
  }
  for (int i = begin; args.window && i < length - args.window; ++i) scores[i] = -kInfinity;
}

// Some neighbouring (token, head) pairs, and the positions that any of them sees.
struct QueryRows {
  int count, begin, context;
  bool first, last;  // of the task's rows
};

void amx_score(const AttentionArgs& args, const QueryRows& rows, Rows queries, Rows scores);
void amx_weighted_sum(const AttentionArgs& args, const QueryRows& rows, Rows weights,
                      const float* totals, Bfloat16* const* dst);

template <class Precision, bool kAmx = kUsesAmx<Precision>>
void attend(const AttentionArgs& args) {
  using Narrow = Precision::Narrow;
  constexpr int kMostRows = kAmx ? kAmxRows : kTileRows;
  const int size = args.cache.head_size, num_rows = args.num_tokens * args.group;
  if (kAmx && size % kLanes) return attend<Precision, false>(args);
  const size_t stride = sizeof(float) * (round_up(args.position + args.num_tokens, 64) + 16);
  const Rows scores = {reinterpret_cast<char*>(args.scratch), stride};
  const Rows weights = scores.from(kMostRows);
  const Rows queries = {weights.from(kMostRows).data, sizeof(Narrow) * round_up(size, 16)};

  for (int row = 0, rows; row < num_rows; row += rows) {
    rows = next_tile_rows(num_rows - row, kMostRows);
    Narrow* dst[kMostRows];
    int lengths[kMostRows] = {};
    for (int r = 0; r < rows; ++r) {
      const int token = (row + r) / args.group, offset = (row + r) % args.group * size;
      const float* query = args.queries.row(token) + offset;
      for (int i = 0; i < size; i += kLanes) {
        store(queries.row<Narrow>(r) + i, load(query + i, size - i));
      }
      dst[r] = args.dst.row<Narrow>(token) + offset;
      lengths[r] = args.position + token + 1;
    }
    const int context = lengths[rows - 1];
    // Scores begin on a page boundary, so that each position keeps its SIMD lane. Positions before
    // a row's window get zero weight.
    const int unseen = args.window && lengths[0] > args.window ? lengths[0] - args.window : 0;
    const int begin = unseen / kPageTokens * kPageTokens;
    const QueryRows these = {rows, begin, context, row == 0, row + rows == num_rows};
    if constexpr (kAmx) {
      amx_score(args, these, queries, scores);
    } else {
      across_columns(rows, context - begin, [&]<int kRows, int kVectors>(int first) {
        score_tile<Precision, kRows, kVectors>(args, queries, begin + first, context, these.first,
                                               scores);
      });
    }
    float totals[kMostRows];
    for (int r = 0; r < rows; ++r) {
      Narrow* out = weights.row<Narrow>(r);
      adjust_scores(args, (row + r) % args.group, begin, lengths[r], scores.row(r));
      const float* seen = scores.row(r) + begin;
      const float* sink = args.sinks ? &args.sinks[(row + r) % args.group] : nullptr;
      float best = max(seen, lengths[r] - begin);
      if (sink && *sink > best) best = *sink;
      totals[r] = weigh(seen, lengths[r] - begin, best, out + begin);
      if (sink) totals[r] += exp(splat(*sink - best))[0];
      for (int i = round_up(lengths[r], kLanes); i < context; i += kLanes) store(out + i, Floats{});
    }
    if constexpr (kAmx) {
      amx_weighted_sum(args, these, weights, totals, dst);
    } else {
      across_columns(rows, size, [&]<int kRows, int kVectors>(int first) {
        weighted_sum_tile<Precision, kRows, kVectors>(args, weights, totals, first, begin, context,
                                                      these.last, dst);
      });
    }
  }
}

}  // namespace multigraft::ISA
