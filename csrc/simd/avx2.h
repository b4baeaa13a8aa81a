// AVX2 with FMA.
#pragma once

#include <immintrin.h>

#define LANES 8
#include "simd/types.h"

namespace multigraft::ISA {

// Sums and operands must fit 16 registers.
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

}  // namespace multigraft::ISA
