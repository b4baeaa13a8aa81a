// Loads, conversions and arithmetic for every instruction set. Each of them propagates NaN.
#pragma once

#include <cstring>
#include <limits>
#include <utility>

#include SIMD_HEADER

namespace multigraft::ISA {

using Bfloat16 = uint16_t;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

INLINE int smaller(int a, int b) { return a < b ? a : b; }
INLINE Floats splat(float value) { return value - Floats{}; }  // unlike +, this keeps -0
INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

INLINE Ints lanes() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Ints{kLane...};
  }(std::make_integer_sequence<int, kLanes>());
}

// All bits set in the lanes below `count`.
INLINE Ints first_lanes(int count) { return lanes() < count; }

// Lanes from `count` up are zero. A tail takes the same arithmetic as a whole vector.
template <class Vector, class T>
INLINE Vector load_as(const T* src, int count = kLanes) {
  Vector whole;
  if (__builtin_expect(count >= kLanes, 1)) {
    std::memcpy(&whole, src, sizeof whole);
    return whole;
  }
  Vector part = {};
  std::memcpy(&part, src, count * sizeof(T));
  return part;
}

template <class Vector, class T>
INLINE void store_as(T* dst, Vector vector, int count = kLanes) {
  if (__builtin_expect(count >= kLanes, 1)) {
    std::memcpy(dst, &vector, sizeof vector);
  } else {
    const Vector part = vector;
    std::memcpy(dst, &part, count * sizeof(T));
  }
}

#ifndef PINNED_REGISTERS
INLINE void multiply_add(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
INLINE Floats high_halves(Words words) { return (Floats)(words & 0xffff0000); }
#endif

#ifndef NATIVE_BFLOAT16
INLINE Halves to_bfloat16(Floats values) {
  const Words bits = (Words)values;
  const Words nearest_even = bits + 0x7fff + (bits >> 16 & 1);
  return __builtin_convertvector((values == values ? nearest_even : bits | 0x400000) >> 16, Halves);
}
#endif

INLINE Floats load(const float* src, int count = kLanes) { return load_as<Floats>(src, count); }
INLINE Floats load(const Bfloat16* src, int count = kLanes) {
  return (Floats)(widen(load_as<Halves>(src, count)) << 16);
}
INLINE void store(float* dst, Floats values, int count = kLanes) { store_as(dst, values, count); }
INLINE void store(Bfloat16* dst, Floats values, int count = kLanes) {
  store_as(dst, to_bfloat16(values), count);
}

template <class T>
INLINE void store_two(T* dst, Floats first, Floats second) {
  store(dst, first);
  store(dst + kLanes, second);
}

// Folds the lanes as a tree, in one fixed order.
template <int kStep = kLanes / 2>
INLINE float reduce(Floats values, auto combine) {
  const Floats partners = [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(values, values, (kLane ^ kStep)...);
  }(std::make_integer_sequence<int, kLanes>());
  if constexpr (kStep == 1) {
    return combine(values, partners)[0];
  } else {
    return reduce<kStep / 2>(combine(values, partners), combine);
  }
}
INLINE float sum_lanes(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return a + b; });
}
INLINE float max_lane(Floats values) {
  return reduce(values, [](Floats a, Floats b) { return larger(a, b); });
}

// Evaluates by Horner's rule, highest power first.
template <class... Rest>
INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats result = splat(first);
  ((result = fma(result, x, splat(rest))), ...);
  return result;
}

// The result is within 3e-7 of the true value for x up to 88, and zero below -87.
INLINE Floats exp(Floats x) {
  const Floats rounder = splat(0x1.8p23f + 127);  // leaves the biased exponent in the low bits
  const Floats shifted = fma(x, splat(1.44269504f), rounder), n = shifted - rounder;
  const Floats rest = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  const Floats series = polynomial(rest, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, .5f, 1.f, 1.f);
  return x < -87.f ? Floats{} : series * (Floats)((Words)shifted << 23);
}

// For x up to 127, and zero below -125. It is within 2e-7 of the true value, or 1.1e-4 if rough.
template <bool kRough>
INLINE Floats exp2(Floats x) {
#if LANES == 16
  const Floats whole = _mm512_maskz_roundscale_ps(-1, x, _MM_FROUND_NO_EXC), rest = x - whole;
#else
  const Floats rounder = splat(0x1.8p23f + 127), shifted = x + rounder;
  const Floats rest = x - (shifted - rounder);
#endif
  const Floats series = kRough ? polynomial(rest, 0.055008931f, 0.24221097f, 0.69328293f, 1.f)
                               : polynomial(rest, 0.00015353362f, 0.0013398875f, 0.0096184374f,
                                            0.055503325f, 0.24022648f, 0.6931472f, 1.f);
#if LANES == 16
  return _mm512_maskz_scalef_ps(_mm512_cmpnlt_ps_mask(x, splat(-125)), series, whole);
#else
  return x < -125.f ? Floats{} : series * (Floats)((Words)shifted << 23);
#endif
}

// cap * tanh(x / cap)
INLINE Floats soft_cap(Floats x, float cap) {
  const Words sign = (Words)x & 0x80000000;
  const Floats tail = exp((Floats)((Words)x ^ sign) * (-2 / cap));
  return (Floats)((Words)(cap * (1.f - tail) / (1.f + tail)) ^ sign);
}

}  // namespace multigraft::ISA
