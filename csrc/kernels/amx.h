// The GEMM and attention's two GEMMs (scores and weighted sum), on AMX.
#pragma once

#include "kernels/attention.h"
#include "kernels/block.h"
#include "kernels/gemm.h"

namespace multigraft::ISA {

static_assert(kLanes == kPageTokens);

template <int kVectors>
__attribute__((flatten)) void gemm_blocks(const GemmArgs& args, int depth) {
  const Rows x = args.x, sums = {reinterpret_cast<char*>(args.sums), sizeof(float) * kPanelColumns};
  const size_t pitch = args.panel.columns;
  Prefetcher ahead(args.ahead, ceil_div(args.num_rows, kAmxRows) * kVectors * (depth / kAmxDepth));
  for (int begin = 0; begin < depth; begin += kBlockDepth) {
    const int end = smaller(depth, begin + kBlockDepth);
    for (int row = 0; row < args.num_rows; row += kAmxRows) {
      const int rows = smaller(kAmxRows, args.num_rows - row);
      if (end == depth) prefetch_for_write(args.results.from(row), rows, args.result_bytes);
      AmxBlock<kVectors> block(rows, kAmxDepth);
      args.resume || begin ? block.load(sums.from(row)) : block.clear();
      const Word* words = args.panel.words + begin * pitch;
      for (int k = begin; k < end; k += kAmxDepth, words += kAmxDepth * pitch) {
        block.add(x.from(row, sizeof(Word) * k), pitch, [&](int v) {
          ahead.step();
          return words + v * kLanes;
        });
      }
      block.store(sums.from(row));
    }
  }
}

// The vector kernel takes the remainder of the depth that does not fill an AMX register.
void amx_gemm(const GemmArgs& args) {
  const int depth = args.panel.depth, columns = args.panel.columns;
  const int whole = depth / kAmxDepth * kAmxDepth;
  across_blocks(columns, [&]<int kVectors>(int) { gemm_blocks<kVectors>(args, whole); });
  if (whole == depth) return;
  vector_gemm<Bf16>({args.x.from(0, sizeof(Word) * whole), args.num_rows,
                     {args.panel.words + size_t(whole) * columns, depth - whole, columns},
                     args.sums, true});
}

void amx_score(const KvRange& kv, int num_rows, Rows queries, Rows scores, Prefetcher& ahead) {
  const int size = kv.head_size / 2, depth = size % kAmxDepth ? kAmxDepth / 2 : kAmxDepth;
  across_blocks(kv.count, [&]<int kVectors>(int first) {
    AmxBlock<kVectors> block(num_rows, depth);
    block.clear();
    for (int k = 0; k < size; k += depth) {
      ahead.step(depth / kPrefetchDepth);
      block.add(queries.from(0, sizeof(Word) * k), kPageTokens,
                [&](int v) { return kv.page_of(first + v * kLanes) + k * kPageTokens; });
    }
    block.store(scores.from(0, sizeof(float) * first));
  });
  for (int r = 0; r < num_rows; ++r) {
    float* at = scores.row(r);
    for (int i = 0; i < kv.count; i += kLanes) store(at + i, load(at + i) * kv.scale);
  }
}

void amx_weighted_sum(const KvRange& kv, int num_rows, Rows weights, Rows sums, Prefetcher& ahead) {
  constexpr int kDepth = kPageTokens / 2;
  const int size = kv.head_size, whole = kv.count / kPageTokens * kPageTokens;
  across_blocks(size, [&]<int kVectors>(int first) {
    const auto values_of = [&](int page) {
      return kv.page_of(page) + key_words<Bf16>(size) + first;
    };
    // The last page's unused slots may hold a stale NaN, and AMX cannot skip them.
    Words last[kDepth][kVectors];
    for (int k = 0; k < kDepth; ++k) {
      for (int v = 0; v < kVectors; ++v) {
        last[k][v] = whole + 2 * k < kv.count
                         ? load_as<Words>(values_of(whole) + k * size + v * kLanes)
                         : Words{};
      }
    }
    AmxBlock<kVectors> block(num_rows, kDepth);
    block.load(sums.from(0, sizeof(float) * first));
    for (int page = 0; page < kv.count; page += kPageTokens) {
      const Word* values = page < whole ? values_of(page) : reinterpret_cast<const Word*>(last);
      ahead.step(kDepth / kPrefetchDepth);
      block.add(weights.from(0, sizeof(Bfloat16) * page), page < whole ? size : kVectors * kLanes,
                [&](int v) { return values + v * kLanes; });
    }
    block.store(sums.from(0, sizeof(float) * first));
  });
}

}  // namespace multigraft::ISA
