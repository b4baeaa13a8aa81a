// Any processor, through the compiler's vector extensions.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define LANES 4
#include "simd/types.h"

namespace multigraft::ISA {

#ifdef __aarch64__
constexpr int tile_vectors(int /*rows*/) { return 4; }

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}
#else
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
#endif

}  // namespace multigraft::ISA
