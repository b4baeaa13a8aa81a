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

inline constexpr int kQuantizedRows = 6;
inline constexpr int kInt8Offset = 128;  // the instruction takes unsigned weights

// Adds each lane's four products of bytes. With `kNibbles`, weights are from 0 to 15.
template <bool kNibbles>
INLINE void add_quads(Ints& sums, Words weights, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));  // the intrinsic copies the sums
}

INLINE Halves to_bfloat16(Floats values) { return (Halves)_mm512_cvtneps_pbh(values); }

}  // namespace multigraft::ISA
