// AVX2 with FMA.
#pragma once

#include <immintrin.h>

#define LANES 8
#define PINNED_REGISTERS 1
#include "simd/types.h"

namespace multigraft::ISA {

// Sums and operands must fit 16 registers.
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// A tile has no register to spare, and left to itself the compiler spills a sum.
INLINE void multiply_add(Floats& sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

// Stores past the cache, so that the line is not read first. `dst` is aligned.
INLINE void stream(float* dst, Floats values) { _mm256_stream_ps(dst, values); }

inline constexpr int kQuantizedRows = 4;
inline constexpr int kInt8Offset = 0;  // unsigned weights would saturate the 16-bit sums

template <bool kNibbles>
INLINE void add_quads(Ints& sums, Words weights, Words x) {
  const __m256i a = (__m256i)weights, b = (__m256i)x;
  const __m256i pairs = kNibbles ? _mm256_maddubs_epi16(a, b)
                                 : _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a));
  sums += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  asm("" : "+x"(sums));  // or the compiler reorders the additions, and spills their terms
}

INLINE Floats high_halves(Words words) {
  static constexpr Words kMask = Words{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return (Floats)words;
}

}  // namespace multigraft::ISA
