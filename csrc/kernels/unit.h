// Products and attention's two products, on the matrix unit.
#pragma once

#include "kernels/attention.h"
#include "kernels/block.h"
#include "kernels/product.h"

namespace multigraft::ISA {

static_assert(kLanes == kPageTokens);

template <int kVectors>
__attribute__((flatten)) void product_blocks(const Product& job, int depth) {
  const Rows x = job.x, sums = {reinterpret_cast<char*>(job.sums), sizeof(float) * kPanelColumns};
  const size_t pitch = job.panel.columns;
  Prefetcher ahead(job.ahead, ceil_div(job.num_rows, kUnitRows) * kVectors * (depth / kUnitDepth));
  for (int begin = 0; begin < depth; begin += kBlockDepth) {
    const int end = smaller(depth, begin + kBlockDepth);
    for (int row = 0; row < job.num_rows; row += kUnitRows) {
      const int rows = smaller(kUnitRows, job.num_rows - row);
      if (end == depth) claim(job.results.from(row), rows, job.result_bytes);
      Block<kVectors> block(rows, kUnitDepth);
      job.resume || begin ? block.load(sums.from(row)) : block.clear();
      const Word* words = job.panel.words + begin * pitch;
      for (int k = begin; k < end; k += kUnitDepth, words += kUnitDepth * pitch) {
        block.add(x.from(row, sizeof(Word) * k), pitch, [&](int v) {
          ahead.step();
          return words + v * kLanes;
        });
      }
      block.store(sums.from(row));
    }
  }
}

// Tiles take the depth that does not fill a register.
void unit_product(const Product& job) {
  const auto [words, depth, columns, format] = job.panel;
  const int whole = depth / kUnitDepth * kUnitDepth;
  across_blocks(columns, [&]<int kVectors>(int) { product_blocks<kVectors>(job, whole); });
  if (whole == depth) return;
  tile_product<Half>({job.x.from(0, sizeof(Word) * whole), job.num_rows,
                      {words + size_t(whole) * columns, depth - whole, columns}, job.sums, true});
}

INLINE void prefetch_words(const Word* words, int count) {
  for (int i = 0; i < count; i += kLanes) prefetch(words + i);
}

void unit_score(const Attention& job, const QueryRows& rows, Rows queries, Rows scores) {
  const int size = job.cache.head_size / 2, depth = size % kUnitDepth ? kUnitDepth / 2 : kUnitDepth;
  across_blocks(rows.context - rows.begin, [&]<int kVectors>(int offset) {
    const int first = rows.begin + offset;
    Block<kVectors> block(rows.count, depth);
    block.clear();
    for (int k = 0; k < size; k += depth) {
      block.add(queries.from(0, sizeof(Word) * k), kPageTokens, [&](int v) {
        const int position = first + v * kLanes, next = position + kVectors * kLanes;
        const int at = k * kPageTokens, count = depth * kPageTokens;
        const Word* keys = keys_of(job.cache, position) + at;
        if (rows.first) {
          if (next < rows.context) prefetch_words(keys_of(job.cache, next) + at, count);
          prefetch_words(keys + key_words<Half>(job.cache), count);
        }
        return keys;
      });
    }
    block.store(scores.from(0, sizeof(float) * first));
  });
  for (int r = 0; r < rows.count; ++r) {
    float* at = scores.row(r);
    for (int i = rows.begin; i < rows.context; i += kLanes) store(at + i, load(at + i) * job.scale);
  }
}

void unit_mix(const Attention& job, const QueryRows& rows, Rows weights, const float* totals,
              Bfloat16* const* dst) {
  constexpr int kDepth = kPageTokens / 2;
  const CacheView& cache = job.cache;
  const int size = cache.head_size, whole = rows.context / kPageTokens * kPageTokens;
  across_blocks(size, [&]<int kVectors>(int first) {
    const auto values_of = [&](int page) {
      return keys_of(cache, page) + key_words<Half>(cache) + first;
    };
    // The last page's unused slots may hold a stale NaN, and a register cannot skip them.
    Words last[kDepth][kVectors];
    for (int k = 0; k < kDepth; ++k) {
      for (int v = 0; v < kVectors; ++v) {
        last[k][v] = whole + 2 * k < rows.context
                         ? load_as<Words>(values_of(whole) + k * size + v * kLanes)
                         : Words{};
      }
    }
    Block<kVectors> block(rows.count, kDepth);
    block.clear();
    for (int page = rows.begin; page < rows.context; page += kPageTokens) {
      const Word* values = page < whole ? values_of(page) : reinterpret_cast<const Word*>(last);
      const Word* ahead = rows.last && page < job.next_context
                              ? keys_of(job.next_cache, page) + first * kDepth
                              : nullptr;
      block.add(weights.from(0, sizeof(Bfloat16) * page), page < whole ? size : kVectors * kLanes,
                [&](int v) {
                  if (ahead) prefetch_words(ahead + v * kLanes * kDepth, kLanes * kDepth);
                  return values + v * kLanes;
                });
    }
    Floats sums[kUnitRows][kVectors];
    block.store({reinterpret_cast<char*>(sums), sizeof sums[0]});
    for (int r = 0; r < rows.count; ++r) {
      for (int v = 0; v < kVectors; ++v) {
        store(dst[r] + first + v * kLanes, sums[r][v] * (1 / totals[r]));
      }
    }
  });
}

}  // namespace multigraft::ISA
