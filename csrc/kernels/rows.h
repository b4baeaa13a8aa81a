// Kernels that turn one row into another.
#pragma once

#include "kernels/tile.h"

namespace multigraft::ISA {

template <class Precision>
void norm(const NormArgs& args) {
  const auto [src, width, weight, bias, eps, centred, narrow, accumulate, dst] = args;
  Floats sums = {}, squares = {};
  for (int i = 0; centred && i < width; i += kLanes) sums += load(src + i, width - i);
  const float mean = sum_lanes(sums) / width;
  for (int i = 0; i < width; i += kLanes) {
    const Floats x = first_lanes(width - i) ? load(src + i, width - i) - mean : Floats{};
    squares = fma(x, x, squares);
  }
  const float factor = 1 / __builtin_sqrtf(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i += kLanes) {
    Floats x = (load(src + i, width - i) - mean) * factor * load(weight + i, width - i);
    if (bias) x += load(bias + i, width - i);
    if (narrow) {
      store(static_cast<Precision::Narrow*>(dst) + i, x, width - i);
    } else {
      float* out = static_cast<float*>(dst) + i;
      store(out, accumulate ? load(out, width - i) + x : x, width - i);
    }
  }
}

template <class Precision>
void scale_narrow(void* row, int width, const float* gain) {
  auto* values = static_cast<Precision::Narrow*>(row);
  for (int i = 0; i < width; i += kLanes) {
    store(values + i, load(values + i, width - i) * load(gain + i, width - i), width - i);
  }
}

inline void rope(float* heads, int num_heads, int head_size, const float* cosines,
                 const float* sines, int num_pairs) {
  for (int i = 0; i < num_pairs; i += kLanes) {
    const int count = num_pairs - i;
    const Floats cos = load(cosines + i, count), sin = load(sines + i, count);
    for (int head = 0; head < num_heads; ++head) {
      float* at = heads + head * head_size + i;
      const Floats x = load(at, count), y = load(at + num_pairs, count);
      store(at, x * cos - y * sin, count);
      store(at + num_pairs, y * cos + x * sin, count);
    }
  }
}

template <class Precision>
void copy(const float* src, int width, bool narrow, void* dst) {
  if (!narrow) return void(std::memcpy(dst, src, sizeof(float) * width));
  for (int i = 0; i < width; i += kLanes) {
    store(static_cast<Precision::Narrow*>(dst) + i, load(src + i, width - i), width - i);
  }
}

template <class Precision>
void clamp(const float* src, int width, float low, float high, bool narrow, void* dst) {
  const auto write = [&](auto* values) {
    for (int i = 0; i < width; i += kLanes) {
      const Floats x = larger(splat(low), load(src + i, width - i));
      store(values + i, x > high ? splat(high) : x, width - i);
    }
  };
  narrow ? write(static_cast<Precision::Narrow*>(dst)) : write(static_cast<float*>(dst));
}

template <class Precision>
bool is_finite(const void* row, int width, bool narrow) {
  const auto check = [&](const auto* values) {
    Ints bad = {};
    for (int i = 0; i < width; i += kLanes) bad |= load(values + i, width - i) * 0.f != 0.f;
    return sum_lanes(__builtin_convertvector(bad, Floats)) == 0;
  };
  return narrow ? check(static_cast<const Precision::Narrow*>(row))
                : check(static_cast<const float*>(row));
}

}  // namespace multigraft::ISA
