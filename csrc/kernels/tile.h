// The block of sums that matrix products and attention keep in registers.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace multigraft::ISA {

struct Full {
  using Stored = float;
  using Narrow = float;
  static constexpr int kPerWord = 1;
};

struct Half {
  using Stored = Bfloat16;
#ifdef NATIVE_BFLOAT16
  using Narrow = Bfloat16;
#else
  using Narrow = float;
#endif
  static constexpr int kPerWord = 2;
};

// Each sum takes the same steps whatever the tile's shape, so a row's neighbours cannot change it.
template <class Precision, int kRows, int kVectors>
struct Tile {
  using Narrow = Precision::Narrow;

  Floats sums[kRows][kVectors];

  INLINE void each(auto visit) {
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) visit(sums[r][v], r, v);
    }
  }

  INLINE void clear() {
    each([](Floats& sum, int, int) { sum = Floats{}; });
  }

  // Adds one word of depth: x[row * stride] times the vectors that start at `words(v)`.
  INLINE void step(const Narrow* x, size_t stride, auto words) {
    const auto bits = [&](int v) { return load_as<Words>(words(v)); };
    if constexpr (Precision::kPerWord == 1) {
      multiply(x, stride, [&](int v) { return (Floats)bits(v); });
    } else {
#ifdef NATIVE_BFLOAT16
      Words columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = bits(v);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words pair = *reinterpret_cast<const Word*>(x + r * stride) + Words{};
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = dot_pairs(columns[v], pair, sums[r][v]);
        }
      }
#else
      multiply(x, stride, [&](int v) { return (Floats)(bits(v) << 16); });
      asm("" ::: "memory");  // Load the words again: keeping them would spill the sums.
      multiply(x + 1, stride, [&](int v) { return high_halves(bits(v)); });
#endif
    }
  }

 private:
  INLINE void multiply(const float* x, size_t stride, auto column) {
    Floats columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = column(v);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats value = splat(x[r * stride]);
      UNROLL for (int v = 0; v < kVectors; ++v) add_product(sums[r][v], columns[v], value);
    }
  }
};

// Calls body<count>(), for a count from 1 to kMost.
template <int kMost>
INLINE void with_constant(int count, auto&& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body.template operator()<kMost>();
}

// Covers `columns` with tiles of `rows` rows: calls body<rows, vectors>(first column) for each.
template <int kMostRows = kTileRows>
INLINE void across_columns(int rows, int columns, auto&& body) {
  with_constant<kMostRows>(rows, [&]<int kRows>() {
    for (int column = 0; column < columns; column += tile_vectors(kRows) * kLanes) {
      with_constant<tile_vectors(kRows)>(ceil_div(columns - column, kLanes), [&]<int kVectors>() {
        body.template operator()<kRows, kVectors>(column);
      });
    }
  });
}

// The rows of the next tile. Tiles are kept even, because a thin last one would wait on latency.
INLINE int next_tile_rows(int rows_left, int most = kTileRows) {
  return rows_left <= most ? rows_left : ceil_div(rows_left, ceil_div(rows_left, most));
}

}  // namespace multigraft::ISA
