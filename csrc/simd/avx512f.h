// AVX-512 without BF16, as Xeons have it from Skylake to Ice Lake.
#pragma once

#include <immintrin.h>

#define LANES 16
#define PINNED_REGISTERS 1
#include "simd/types.h"

namespace multigraft::ISA {

constexpr int tile_vectors(int /*rows*/) { return 4; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// Left to itself, the compiler spills three of a tile's sums.
INLINE void multiply_add(Floats& sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

INLINE Floats high_halves(Words words) { return (Floats)(words & 0xffff0000); }

// Stores past the cache, so that the line is not read first. `dst` is aligned.
INLINE void stream(float* dst, Floats values) { _mm512_stream_ps(dst, values); }

inline constexpr int kQuantizedRows = 4;
inline constexpr int kInt8Offset = 0;  // unsigned weights would saturate the 16-bit sums

template <bool kNibbles>
INLINE void add_quads(Ints& sums, Words weights, Words x) {
  __m512i a = (__m512i)weights, b = (__m512i)x;
  if (!kNibbles) {
    b = _mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b);
    a = _mm512_abs_epi8(a);
  }
  sums += (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16(a, b), _mm512_set1_epi16(1));
  asm("" : "+v"(sums));  // or the compiler reorders the additions, and spills their terms
}

}  // namespace multigraft::ISA
