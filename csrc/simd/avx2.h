// AVX2 with FMA and F16C, and with or without AVX-VNNI.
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

// GCC would widen each half of the vector on its own.
INLINE Words widen(Halves halves) { return (Words)_mm256_cvtepu16_epi32((__m128i)halves); }

INLINE Floats from_float16(Halves halves) { return _mm256_cvtph_ps((__m128i)halves); }

INLINE Words look_up(Words table, Words bytes) {
  return (Words)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes);
}

#ifdef __AVXVNNI__
inline constexpr int kQuantizedRows = 4;
inline constexpr int kInt8Offset = 128;  // the instruction takes unsigned weights

INLINE Ints dot_quads(Ints sums, Words weights, Words x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
  return sums;
}
#else
#define PAIRED_PRODUCTS 1
inline constexpr int kQuantizedRows = 4;
inline constexpr int kInt8Offset = 0;  // unsigned weights would saturate the 16-bit sums

INLINE Shorts multiply_pairs(Words unsigned_bytes, Words x) {
  return (Shorts)_mm256_maddubs_epi16((__m256i)unsigned_bytes, (__m256i)x);
}
INLINE Shorts multiply_signed_pairs(Words bytes, Words x) {
  const __m256i a = (__m256i)bytes;
  return multiply_pairs((Words)_mm256_abs_epi8(a), (Words)_mm256_sign_epi8((__m256i)x, a));
}
INLINE Ints add_pairs(Shorts values) {
  return (Ints)_mm256_madd_epi16((__m256i)values, _mm256_set1_epi16(1));
}
#endif

INLINE Floats high_halves(Words words) {
  static constexpr Words kMask = Words{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return (Floats)words;
}

}  // namespace multigraft::ISA
