// Causal attention over the paged cache. Both products are tiles whose rows are (token, head)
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

// scores[row][first...] = queries * keys * scale. With `cold`, it prefetches what comes next.
template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void score_tile(const Attention& job, Rows queries, int first,
                                          int context, bool cold, Rows scores) {
  const Word *keys[kVectors], *next_keys[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const int position = first + v * kLanes;
    keys[v] = keys_of(job.cache, position) + position % kPageTokens;
    next_keys[v] = keys_of(job.cache, smaller(position + kVectors * kLanes, context - 1));
  }
  Tile<Precision, kRows, kVectors> tile;
  tile.clear();
  const size_t num_words = key_words<Precision>(job.cache);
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
  const float scale = job.scale;
  tile.each([&](Floats& sum, int r, int v) {
    store(scores.row(r) + first + v * kLanes, sum * scale);
  });
}

// dst[row][first...] = weights * values / totals[row]. With `last`, it prefetches the next keys.
template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void mix_tile(const Attention& job, Rows weights, const float* totals,
                                        int first, int begin, int context, bool last,
                                        typename Precision::Narrow* const* dst) {
  const CacheView& cache = job.cache;
  Tile<Precision, kRows, kVectors> tile;
  tile.clear();
  Inputs x = weights.from(0, begin * sizeof(typename Precision::Narrow));
  const size_t pitch = cache.head_size;
  for (int page = begin; page < context; page += kPageTokens) {
    const Word* values = keys_of(cache, page) + key_words<Precision>(cache) + first;
    const int depth = ceil_div(smaller(kPageTokens, context - page), Precision::kPerWord);
    const bool fetches = last && page < job.next_context;
    const Word* ahead = fetches ? keys_of(job.next_cache, page) + first : nullptr;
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

// Applies the cap, the slope and the window to the scores of the token at `length - 1`.
INLINE void shape_scores(const Attention& job, int head, int begin, int length, float* scores) {
  const float slope = job.slopes ? job.slopes[head] : 0;
  for (int i = begin; (job.soft_cap || slope) && i < length; i += kLanes) {
    const Floats x = job.soft_cap ? soft_cap(load(scores + i), job.soft_cap) : load(scores + i);
    store(scores + i, x + slope * __builtin_convertvector(lanes() + (i + 1 - length), Floats));
  }
  for (int i = begin; job.window && i < length - job.window; ++i) scores[i] = -kInfinity;
}

// Some neighbouring (token, head) pairs, and the positions that any of them sees.
struct QueryRows {
  int count, begin, context;
  bool first, last;  // of the job
};

void unit_score(const Attention& job, const QueryRows& rows, Rows queries, Rows scores);
void unit_mix(const Attention& job, const QueryRows& rows, Rows weights, const float* totals,
              Bfloat16* const* dst);

template <class Precision, bool kUnit = kInUnit<Precision>>
void attend(const Attention& job) {
  using Narrow = Precision::Narrow;
  constexpr int kMostRows = kUnit ? kUnitRows : kTileRows;
  const int size = job.cache.head_size, num_rows = job.num_tokens * job.group;
  if (kUnit && size % kLanes) return attend<Precision, false>(job);
  const size_t stride = sizeof(float) * (round_up(job.position + job.num_tokens, 64) + 16);
  const Rows scores = {reinterpret_cast<char*>(job.scratch), stride};
  const Rows weights = scores.from(kMostRows);
  const Rows queries = {weights.from(kMostRows).data, sizeof(Narrow) * round_up(size, 16)};

  for (int row = 0, rows; row < num_rows; row += rows) {
    rows = next_tile_rows(num_rows - row, kMostRows);
    Narrow* dst[kMostRows];
    int lengths[kMostRows] = {};
    for (int r = 0; r < rows; ++r) {
      const int token = (row + r) / job.group, offset = (row + r) % job.group * size;
      const float* query = job.queries.row(token) + offset;
      for (int i = 0; i < size; i += kLanes) {
        store(queries.row<Narrow>(r) + i, load(query + i, size - i));
      }
      dst[r] = job.dst.row<Narrow>(token) + offset;
      lengths[r] = job.position + token + 1;
    }
    const int context = lengths[rows - 1];
    // On a page, so that each position keeps its lane. Those before a row's window weigh nothing.
    const int unseen = job.window && lengths[0] > job.window ? lengths[0] - job.window : 0;
    const int begin = unseen / kPageTokens * kPageTokens;
    const QueryRows these = {rows, begin, context, row == 0, row + rows == num_rows};
    if constexpr (kUnit) {
      unit_score(job, these, queries, scores);
    } else {
      across_columns(rows, context - begin, [&]<int kRows, int kVectors>(int first) {
        score_tile<Precision, kRows, kVectors>(job, queries, begin + first, context, these.first,
                                               scores);
      });
    }
    float totals[kMostRows];
    for (int r = 0; r < rows; ++r) {
      Narrow* out = weights.row<Narrow>(r);
      shape_scores(job, (row + r) % job.group, begin, lengths[r], scores.row(r));
      const float* seen = scores.row(r) + begin;
      totals[r] = weigh(seen, lengths[r] - begin, max(seen, lengths[r] - begin), out + begin);
      for (int i = round_up(lengths[r], kLanes); i < context; i += kLanes) store(out + i, Floats{});
    }
    if constexpr (kUnit) {
      unit_mix(job, these, weights, totals, dst);
    } else {
      across_columns(rows, size, [&]<int kRows, int kVectors>(int first) {
        mix_tile<Precision, kRows, kVectors>(job, weights, totals, first, begin, context,
                                             these.last, dst);
      });
    }
  }
}

}  // namespace multigraft::ISA
