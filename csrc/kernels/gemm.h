// The GEMM for base weights and for LoRA A and B, and its epilogues.
#pragma once

#include "kernels/compressed.h"
#include "kernels/prefetch.h"
#include "kernels/tile.h"

namespace multigraft::ISA {

// Decompressing hides only beside bfloat16 dot products: a tile that widens has no time to spare.
template <class Precision>
inline constexpr bool kCompresses = sizeof(typename Precision::Narrow) == 2 && !kUsesAmx<Precision>;

template <class Precision, int kRows, int kVectors>
struct GemmTile : Tile<Precision, kRows, kVectors> {
  INLINE GemmTile(const float* sums, bool resume) {
    this->each([&](Floats& sum, int r, int v) {
      sum = resume ? load(sums + r * kPanelColumns + v * kLanes) : Floats{};
    });
  }
  INLINE void finish(float* sums) {
    this->each([&](Floats& sum, int r, int v) {
      store(sums + r * kPanelColumns + v * kLanes, sum);
    });
  }
};

template <class Precision, int kRows, int kVectors>
__attribute__((noinline)) void gemm_tile(Rows rows, const Word* words, int depth, int columns,
                                         float* sums, bool resume, Prefetcher& shared) {
  GemmTile<Precision, kRows, kVectors> tile(sums, resume);
  Prefetcher ahead = shared;
  Inputs x = rows;
  tile.add(x, depth, [&](int v) { return words + v * kLanes; }, [&] { pin(words += columns); },
           [&] { ahead.step(); });
  shared = ahead;
  tile.finish(sums);
}

// Decompresses in registers. With `kKeeps` it leaves the words in `scratch`, for other tiles.
template <int kRows, bool kKeeps>
__attribute__((noinline)) void decompressing_tile(Rows rows, Decompressor& source, int depth,
                                                  Word* scratch, float* sums, bool resume,
                                                  Prefetcher& shared) {
  constexpr int kVectors = kPanelColumns / kLanes, kDepth = 4;  // between checks for exceptions
  GemmTile<Bf16, kRows, kVectors> tile(sums, resume);
  Prefetcher ahead = shared;
  Decompressor own = source;
  Inputs x = rows;
  for (; depth > 0; depth -= kDepth, scratch += kKeeps * kDepth * kPanelColumns) {
    if (depth < kDepth || own.has_exception(kDepth)) {
      const int count = smaller(depth, kDepth);
      own.read(count, scratch);
      const Word* words = scratch;
      tile.add(x, count, [&](int v) { return words + v * kLanes; }, [&] { words += kPanelColumns; },
               [&] { ahead.step(); });
      continue;
    }
    UNROLL for (int k = 0; k < kDepth; ++k) {
      if (k % kPrefetchDepth == 0) ahead.step();
      Words row[kVectors];
      own.read_row(row);
      UNROLL for (int v = 0; v < kKeeps * kVectors; ++v) {
        store_as(scratch + k * kPanelColumns + v * kLanes, row[v]);
      }
      tile.add(x, 1, [&](int v) { return &row[v]; }, [] {});
    }
  }
  source = own;
  shared = ahead;
  tile.finish(sums);
}

template <class Precision>
void vector_gemm(const GemmArgs& args, Decompressor* source = nullptr) {
  const int depth = args.panel.depth, columns = args.panel.columns;
  const size_t num_tiles = ceil_div(args.num_rows, kTileRows) *
                           ceil_div(columns, kLanes * tile_vectors(next_tile_rows(args.num_rows)));
  Prefetcher ahead(args.ahead, num_tiles * ceil_div(depth, kPrefetchDepth));
  const int block_depth = source ? decompressed_depth(args.num_rows) : kBlockDepth;
  for (int k = 0; k < depth; k += block_depth) {
    const size_t offset = k * Precision::kPerWord * sizeof(typename Precision::Narrow);
    const Word* words = source ? args.scratch : args.panel.words + size_t(k) * columns;
    const int count = smaller(block_depth, depth - k);
    const bool resume = args.resume || k > 0;
    for (int row = 0, rows; row < args.num_rows; row += rows) {
      rows = next_tile_rows(args.num_rows - row);
      if (k + count == depth) prefetch_for_write(args.results.from(row), rows, args.result_bytes);
      const Rows x = args.x.from(row, offset);
      float* sums = args.sums + row * kPanelColumns;
      if constexpr (kCompresses<Precision>) {
        if (source && row == 0) {
          with_constant<kTileRows>(rows, [&]<int kRows>() {
            const auto tile = rows < args.num_rows ? decompressing_tile<kRows, true>
                                                   : decompressing_tile<kRows, false>;
            tile(x, *source, count, args.scratch, sums, resume, ahead);
          });
          continue;
        }
      }
      across_columns(rows, columns, [&]<int kRows, int kVectors>(int column) {
        gemm_tile<Precision, kRows, kVectors>(x, words + column, count, columns, sums + column,
                                              resume, ahead);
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
  if (kCompresses<Precision> && args.panel.compressed_bytes) {
    Decompressor source(args.panel.words);
    return vector_gemm<Precision>(args, &source);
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
