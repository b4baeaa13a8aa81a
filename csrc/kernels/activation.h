// Activation functions, and the kernels that apply them.
#pragma once

#include "kernels/tile.h"

namespace multigraft::ISA {

INLINE Floats times_sigmoid(Floats x, Floats of) {
  return x / (1.f + exp(of < -88.f ? splat(88.f) : -of));
}

// Uses formula 7.1.26 of Abramowitz and Stegun for the error function, good to 1.5e-7.
INLINE Floats gelu(Floats x) {
  const Floats z = (Floats)((Words)x & 0x7fffffff) * 0.70710678f;
  const Floats t = 1.f / fma(z, splat(0.3275911f), splat(1));
  const Floats tail =
      0.5f * t * exp(-z * z) *
      polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
  return x * (x < 0.f ? tail : 1.f - tail);
}

// Calls apply(f), where f is the function on a vector.
INLINE void with_activation(Activation function, auto apply) {
  switch (function) {
    case Activation::kSilu:
      return apply([](Floats x) { return times_sigmoid(x, x); });
    case Activation::kGelu:
      return apply([](Floats x) { return gelu(x); });
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return apply([](Floats x) {
        return times_sigmoid(x, x * polynomial(x * x, 1.59576912f * 0.044715f, 1.59576912f));
      });
    case Activation::kRelu:
      return apply([](Floats x) { return x < 0.f ? Floats{} : x; });
    case Activation::kRelu2:
      return apply([](Floats x) { return x < 0.f ? Floats{} : x * x; });
    case Activation::kSigmoid:
      return apply([](Floats x) { return times_sigmoid(splat(1), x); });
    case Activation::kIdentity:
      return apply([](Floats x) { return x; });
  }
}

template <class Precision>
void activate(Rows src, Rows up, int num_rows, int width, Activation function, Rows dst) {
  with_activation(function, [&](auto f) {
    for (int r = 0; r < num_rows; ++r) {
      for (int i = 0; i < width; i += kLanes) {
        Floats x = f(load(src.row(r) + i, width - i));
        if (up.data) x *= load(up.row(r) + i, width - i);
        store(dst.row<typename Precision::Narrow>(r) + i, x, width - i);
      }
    }
  });
}

template <class Precision>
void clamped_swiglu(Rows gate, Rows up, int num_rows, int width, ClampedSwiglu swiglu, Rows dst) {
  const Floats limit = splat(swiglu.limit);
  for (int r = 0; r < num_rows; ++r) {
    for (int i = 0; i < width; i += kLanes) {
      Floats g = load(gate.row(r) + i, width - i), u = load(up.row(r) + i, width - i);
      g = g > limit ? limit : g;
      u = u > limit ? limit : u < -limit ? -limit : u;
      store(dst.row<typename Precision::Narrow>(r) + i,
            times_sigmoid(g, swiglu.alpha * g) * (1.f + u), width - i);
    }
  }
}

template <class Precision>
void gate(const GateArgs& args) {
  using Narrow = Precision::Narrow;
  const auto [src, gates, dst, width, run, function, narrow_src, narrow_dst, accumulate] = args;
  const auto put = [&](Floats x, int at, int count) __attribute__((always_inline)) {
    x *= narrow_src ? load(static_cast<const Narrow*>(src) + at, count)
                    : load(static_cast<const float*>(src) + at, count);
    if (narrow_dst) return store(static_cast<Narrow*>(dst) + at, x, count);
    float* out = static_cast<float*>(dst) + at;
    store(out, accumulate ? load(out, count) + x : x, count);
  };
  with_activation(function, [&](auto f) {
    if (run == 1) {
      for (int i = 0; i < width; i += kLanes) put(f(load(gates + i, width - i)), i, width - i);
      return;
    }
    for (int first = 0; first < width; first += run) {
      const Floats factor = f(splat(gates[first / run]));
      for (int i = 0; i < run; i += kLanes) put(factor, first + i, run - i);
    }
  });
}

}  // namespace multigraft::ISA
