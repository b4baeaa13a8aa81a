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
INLINE void add_product(Floats& sum, Floats a, Floats b) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

INLINE Floats high_halves(Words words) {
  static constexpr Words kMask = Words{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(words) : "m"(kMask));
  return (Floats)words;
}

}  // namespace multigraft::ISA
