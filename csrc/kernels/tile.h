// The block of sums that GEMMs and attention keep in vector registers.
#pragma once

#include <type_traits>

#include "kernels.h"
#include "simd/vector.h"

namespace multigraft::ISA {

struct Fp32 {
  using Stored = float;
  using Narrow = float;
  static constexpr int kPerWord = 1;
};

struct Bf16 {
  using Stored = Bfloat16;
#ifdef NATIVE_BFLOAT16
  using Narrow = Bfloat16;
#else
  using Narrow = float;
#endif
  static constexpr int kPerWord = 2;
};

// The cheaper way for a kernel to hold values that it has just computed, for a tile to multiply.
using Widened = std::conditional_t<sizeof(Bf16::Narrow) == 2, Bf16, Fp32>;

// Whether GEMMs run on AMX.
template <class Precision>
inline constexpr bool kUsesAmx =
#ifdef HAS_AMX
    Precision::kPerWord == 2;
#else
    false;
#endif

// Words of depth in one turn of a loop. Widening leaves a core few slots for the loop's own work.
#ifdef NATIVE_BFLOAT16
inline constexpr int kRunWords = 1;
#else
inline constexpr int kRunWords = 4;
#endif

// Words between prefetches. A Zen 5 reads memory faster from an even trickle than from bursts.
inline constexpr int kPrefetchDepth = kRunWords;

// Hides a value from the compiler, which would keep an address for each load, and spill them.
INLINE void pin(auto& value) {
  if constexpr (kRunWords > 1) asm volatile("" : "+r"(value));
}

// A tile's rows, in three registers: an x86 address can add a stride once or twice.
struct Inputs {
  const char* bases[2];
  size_t stride;

  INLINE Inputs(Rows x) : bases{x.data, x.data + 3 * x.stride}, stride(x.stride) {}
  INLINE void advance(int bytes) { bases[0] += bytes, bases[1] += bytes; }
  template <class T>
  INLINE T at(int row, int offset) const {
    return *reinterpret_cast<const T*>(bases[row / 3] + row % 3 * stride + offset);
  }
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

  // Adds `depth` words: each row of x times the vectors at `words(v)`, which `advance` moves on.
  INLINE void add(Inputs& x, int depth, auto words, auto advance) {
    ROLLED for (; depth >= kRunWords; depth -= kRunWords) run<kRunWords>(x, words, advance);
    ROLLED for (; depth > 0; --depth) run<1>(x, words, advance);
  }

  // The same, with a call to `meanwhile` before each kPrefetchDepth words.
  INLINE void add(Inputs& x, int depth, auto words, auto advance, auto meanwhile) {
    ROLLED for (; depth >= kPrefetchDepth; depth -= kPrefetchDepth) {
      meanwhile();
      add(x, kPrefetchDepth, words, advance);
    }
    add(x, depth, words, advance);
  }

 private:
  template <int kWords>
  INLINE void run(Inputs& x, auto words, auto advance) {
    constexpr int kBytes = Precision::kPerWord * sizeof(Narrow);
    UNROLL for (int k = 0; k < kWords; ++k) {
      step(x, k * kBytes, words);
      advance();
    }
    x.advance(kWords * kBytes);
  }

  INLINE void step(Inputs& x, int offset, auto words) {
    const auto bits = [&](int v) { return load_as<Words>(words(v)); };
    if constexpr (Precision::kPerWord == 1) {
      multiply(x, offset, [&](int v) { return (Floats)bits(v); });
    } else {
#ifdef NATIVE_BFLOAT16
      Words columns[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = bits(v);
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Words pair = x.at<Word>(r, offset) + Words{};
        UNROLL for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = dot_pairs(columns[v], pair, sums[r][v]);
        }
      }
#else
      multiply(x, offset, [&](int v) { return (Floats)(bits(v) << 16); });
      // The volatile pointer loads the words again: keeping them would spill the sums.
      typedef const volatile Words Again __attribute__((aligned(sizeof(Word))));
      multiply(x, offset + sizeof(float), [&](int v) { return high_halves(*(Again*)words(v)); });
#endif
    }
  }

  INLINE void multiply(Inputs& x, int offset, auto column) {
    if constexpr (kRows > 1) pin(x.stride), pin(x.bases[0]);
    if constexpr (kRows > 3) pin(x.bases[1]);
    Floats columns[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) columns[v] = column(v);
    UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats value = splat(x.at<float>(r, offset));
      UNROLL for (int v = 0; v < kVectors; ++v) multiply_add(sums[r][v], columns[v], value);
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
