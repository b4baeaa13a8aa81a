// The fallback for any processor, through the compiler's vector extensions.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#define LANES 4
#include "simd/types.h"

namespace multigraft::ISA {

INLINE void stream(float* dst, Floats values) { __builtin_memcpy(dst, &values, sizeof values); }

INLINE Words widen(Halves halves) { return __builtin_convertvector(halves, Words); }

inline constexpr int kQuantizedRows = 3;
inline constexpr int kInt8Offset = 0;

#ifdef __aarch64__
constexpr int tile_vectors(int /*rows*/) { return 4; }

INLINE Floats fma(Floats a, Floats b, Floats c) {
  return (Floats)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

INLINE Floats from_float16(Halves halves) { return (Floats)vcvt_f32_f16((float16x4_t)halves); }

INLINE Words look_up(Words table, Words bytes) {
  return (Words)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
}

INLINE Ints dot_quads(Ints sums, Words weights, Words x) {
  const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)x;
#ifdef __ARM_FEATURE_DOTPROD
  return (Ints)vdotq_s32((int32x4_t)sums, a, b);
#else
  const int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
}
#else
constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : 2; }

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats from_float16(Halves halves) {
  const Words bits = widen(halves), size = bits & 0x7fff;
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  const Words normal = (size << 13) + ((127 - 15) << 23), special = size << 13 | 0x7f800000;
  return (Floats)((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) |
                  (bits & 0x8000) << 16);
}

inline Words look_up(Words table, Words bytes) {
  auto* each = reinterpret_cast<uint8_t*>(&bytes);
  for (int i = 0; i < 16; ++i) each[i] = reinterpret_cast<const uint8_t*>(&table)[each[i]];
  return bytes;
}

INLINE Ints dot_quads(Ints sums, Words weights, Words x) {
  const auto even = [](Words bytes) { return (Shorts)(bytes << 8) >> 8; };
  const auto odd = [](Words bytes) { return (Shorts)bytes >> 8; };
  const Words pairs = (Words)(even(weights) * even(x) + odd(weights) * odd(x));
  return sums + ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}
#endif

}  // namespace multigraft::ISA
