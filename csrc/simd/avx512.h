// AVX-512 with BF16 and VNNI.
#pragma once

#include <immintrin.h>

#define LANES 16
#define NATIVE_BFLOAT16 1
#include "simd/types.h"

namespace multigraft::ISA {

constexpr int tile_vectors(int /*rows*/) { return 4; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Floats dot_pairs(Words a, Words b, Floats sums) {
  return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

// Stores past the cache, so that the line is not read first. `dst` is aligned.
INLINE void stream(float* dst, Floats values) { _mm512_stream_ps(dst, values); }

// GCC would widen each half of the vector on its own.
INLINE Words widen(Halves halves) {
  return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves);
}

INLINE Floats from_float16(Halves halves) { return _mm512_maskz_cvtph_ps(-1, (__m256i)halves); }

INLINE Words look_up(Words table, Words bytes) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes);
}

inline constexpr int kQuantizedRows = 3;
inline constexpr int kInt8Offset = 128;  // the instruction takes unsigned weights

INLINE Ints dot_quads(Ints sums, Words weights, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));  // the intrinsic copies the sums
  return sums;
}

// Words with a bfloat16 of `even` in their low halves, and of `odd` in their high ones.
INLINE Words to_pairs(Floats even, Floats odd) {
  const Words lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const Words places = lanes | (lanes + 16) << 16;
  return (Words)_mm512_permutexvar_epi16((__m512i)places, (__m512i)_mm512_cvtne2ps_pbh(odd, even));
}

INLINE void store_two(uint16_t* dst, Floats first, Floats second) {
  _mm512_storeu_si512(dst, (__m512i)_mm512_cvtne2ps_pbh(second, first));
}

INLINE Halves to_bfloat16(Floats values) { return (Halves)_mm512_cvtneps_pbh(values); }

}  // namespace multigraft::ISA
