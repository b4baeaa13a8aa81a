// AVX-512 without BF16, as Xeons have it from Skylake to Ice Lake. The later ones have VNNI.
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

// GCC would widen each half of the vector on its own.
INLINE Words widen(Halves halves) {
  return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves);
}

INLINE Floats from_float16(Halves halves) { return _mm512_maskz_cvtph_ps(-1, (__m256i)halves); }

INLINE Words look_up(Words table, Words bytes) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes);
}

#ifdef __AVX512VNNI__
inline constexpr int kQuantizedRows = 3;
inline constexpr int kInt8Offset = 128;  // the instruction takes unsigned weights

INLINE Ints dot_quads(Ints sums, Words weights, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
  return sums;
}
#else
#define PAIRED_PRODUCTS 1
inline constexpr int kQuantizedRows = 4;
inline constexpr int kInt8Offset = 0;  // unsigned weights would saturate the 16-bit sums

INLINE Shorts multiply_pairs(Words unsigned_bytes, Words x) {
  return (Shorts)_mm512_maddubs_epi16((__m512i)unsigned_bytes, (__m512i)x);
}
INLINE Shorts multiply_signed_pairs(Words bytes, Words x) {
  const __m512i a = (__m512i)bytes, b = (__m512i)x;
  return multiply_pairs((Words)_mm512_abs_epi8(a),
                        (Words)_mm512_mask_sub_epi8(b, _mm512_movepi8_mask(a), __m512i{}, b));
}
INLINE Ints add_pairs(Shorts values) {
  return (Ints)_mm512_madd_epi16((__m512i)values, _mm512_set1_epi16(1));
}
#endif

}  // namespace multigraft::ISA
