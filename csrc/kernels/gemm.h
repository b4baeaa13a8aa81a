// The GEMM for base weights and for LoRA A and B, and its epilogues.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/tile.h"

namespace multigraft::ISA {

// This much of a panel stays in the second-level cache while all rows pass over it.
inline constexpr int kBlockDepth = 768;
inline constexpr int kPrefetchDepth = 4;  // between prefetches

template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void gemm_tile(Rows rows, Panel panel, float* sums, bool resume,
                                         Prefetcher& shared) {
  Tile<Precision, kRows, kVectors> tile;
  tile.each([&](Floats& sum, int r, int v) {
    sum = resume ? load(sums + r * kPanelColumns + v * kLanes) : Floats{};
  });
  Prefetcher ahead = shared;
  const Word* words = panel.words;
  Inputs x = rows;
  const auto vectors = [&](int v) { return words + v * kLanes; };
  const auto advance = [&] { pin(words += panel.columns); };
  for (int left = panel.depth / kPrefetchDepth; left > 0; --left) {
    ahead.step();
    tile.add(x, kPrefetchDepth, vectors, advance);
  }
  tile.add(x, panel.depth % kPrefetchDepth, vectors, advance);
  shared = ahead;
  tile.each([&](Floats& sum, int r, int v) { store(sums + r * kPanelColumns + v * kLanes, sum); });
}

template <class Precision>
void vector_gemm(const GemmArgs& args) {
  const auto [words, depth, columns, format] = args.panel;
  const size_t num_tiles = ceil_div(args.num_rows, kTileRows) *
                           ceil_div(columns, kLanes * tile_vectors(next_tile_rows(args.num_rows)));
  Prefetcher ahead(args.ahead, num_tiles * ceil_div(depth, kPrefetchDepth));
  for (int k = 0; k < depth; k += kBlockDepth) {
    const size_t offset = k * Precision::kPerWord * sizeof(typename Precision::Narrow);
    for (int row = 0, rows; row < args.num_rows; row += rows) {
      rows = next_tile_rows(args.num_rows - row);
      if (k + kBlockDepth >= depth) {
        prefetch_for_write(args.results.from(row), rows, args.result_bytes);
      }
      across_columns(rows, columns, [&]<int kRows, int kVectors>(int column) {
        gemm_tile<Precision, kRows, kVectors>(
            args.x.from(row, offset),
            {words + size_t(k) * columns + column, smaller(kBlockDepth, depth - k), columns},
            args.sums + row * kPanelColumns + column, args.resume || k > 0, ahead);
      });
    }
  }
}

void amx_gemm(const GemmArgs& args);

template <class Precision>
INLINE bool uses_amx(Panel panel) {
  return kUsesAmx<Precision> && panel.depth >= kAmxDepth;
}

template <class Precision>
void gemm(const GemmArgs& args) {
  if constexpr (kUsesAmx<Precision>) {
    if (uses_amx<Precision>(args.panel)) return amx_gemm(args);
  }
  vector_gemm<Precision>(args);
}

inline void adjust(float* sums, int num_rows, const float* gain, Rows extra, float strength) {
  for (int r = 0; r < num_rows; ++r, sums += kPanelColumns) {
    for (int c = 0; c < kPanelColumns; c += kLanes) {
      Floats values = load(sums + c);
      if (gain) values *= load(gain + c);
      if (extra.data) values += load(extra.row(r) + c) * strength;
      store(sums + c, values);
    }
  }
}

template <class Precision>
void expand(std::span<const Expansion> all, int index, int begin, int end, float* sums) {
  constexpr int kVectors = tile_vectors(1);
  for (const Expansion& each : all) {
    const int first = each.begin > begin ? each.begin : begin;
    const int count = smaller(each.end, end) - first;
    if (count <= 0) continue;
    const Panel panel = each.panel(index);
    if (!panel.columns) continue;
    const Rows x = each.shrunk.from(first - each.begin);
    float* own = sums + (first - begin) * kPanelColumns;
    if (count > 1 || panel.columns < kPanelColumns || uses_amx<Precision>(panel)) {
      gemm<Precision>({x, count, panel, own, true});
    } else {  // The common case is too little work to pay for a GEMM's set-up.
      for (int column = 0; column < kPanelColumns; column += kVectors * kLanes) {
        Tile<Precision, 1, kVectors> tile;
        tile.each([&](Floats& sum, int, int v) { sum = load(own + column + v * kLanes); });
        Inputs row = x;
        const Word* words = panel.words + column;
        tile.add(row, panel.depth, [&](int v) { return words + v * kLanes; },
                 [&] { words += kPanelColumns; });
        tile.each([&](Floats& sum, int, int v) { store(own + column + v * kLanes, sum); });
      }
    }
    if (each.gain) adjust(own, count, each.gain + index * kPanelColumns, {}, 0);
  }
}

inline void finish(const float* sums, int num_rows, int columns, const float* bias,
                   Epilogue epilogue, Rows dst) {
  const auto [accumulate, scale, clip, cap] = epilogue;
  const bool plain = epilogue.keeps_sums();
  for (int r = 0; r < num_rows; ++r) {
    float* out = dst.row(r);
    for (int c = 0; c < columns; c += kLanes) {
      Floats values = load(sums + r * kPanelColumns + c);
      if (bias) values += load(bias + c, columns - c);
      if (!plain) {
        values *= scale;
        if (clip) values = values > clip ? splat(clip) : values < -clip ? splat(-clip) : values;
        if (cap) values = soft_cap(values, cap);
      }
      if (accumulate) values += load(out + c, columns - c);
      store(out + c, values, columns - c);
    }
  }
}

template <class Precision>
void finish_narrow(const float* sums, int num_rows, int columns, const float* scales,
                   float strength, Rows dst) {
  for (int c = 0; c < columns; c += kLanes) {
    const Floats factors = load(scales + c, columns - c) * strength;
    for (int r = 0; r < num_rows; ++r) {
      store(dst.row<typename Precision::Narrow>(r) + c,
            load(sums + r * kPanelColumns + c) * factors, columns - c);
    }
  }
}

inline void scatter(const float* sums, int num_rows, int columns, const int* places,
                    const float* shares, Rows dst) {
  for (int r = 0; r < num_rows; ++r, sums += kPanelColumns) {
    float* out = dst.row(places[r]);
    for (int c = 0; c < columns; c += kLanes) {
      store(out + c, load(out + c, columns - c) + shares[r] * load(sums + c), columns - c);
    }
  }
}

template <class Precision>
void to_words(const void* src, Dtype dtype, int count, Word* dst) {
  dst[(count - 1) / Precision::kPerWord] = 0;  // an odd count leaves half a word unwritten
  const auto* floats = static_cast<const float*>(src);
  const auto* halves = static_cast<const uint16_t*>(src);
  for (int i = 0; i < count; i += kLanes) {
    const Floats values = dtype == Dtype::kFloat32    ? load(floats + i, count - i)
                          : dtype == Dtype::kBfloat16 ? load(halves + i, count - i)
                              : from_float16(load_as<Halves>(halves + i, count - i));
    store(reinterpret_cast<Precision::Stored*>(dst) + i, values, count - i);
  }
}

}  // namespace multigraft::ISA
