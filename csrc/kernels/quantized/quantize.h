// Rounds activations to 8 bits, and weights to `int8` or `int4`.
#pragma once

#include <bit>

#include "kernels/tile.h"

namespace multigraft::ISA {

typedef int8_t Bytes __attribute__((vector_size(kLanes)));

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats nearest(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }
INLINE Floats inverse(Floats x) { return magnitude(x) > 1e-30f ? 1.f / x : Floats{}; }

// Rounds to the nearest integer from `low` to `high`. A NaN gives `low`, and survives in the scale.
INLINE Floats level_of(Floats x, float low, float high) {
  x = larger(x, splat(low));
  return nearest(x < high ? x : splat(high));
}

inline constexpr int kHalfGroups = 2 * kBlockGroups;

// Folds the lanes of each vector into one result, in fewer steps than one at a time.
INLINE void reduce_each(Words (&each)[kHalfGroups], auto combine, uint32_t* results) {
  const auto every_other = []<int kFirst, int... kLane>(Words a, Words b,
                                                        std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(a, b, (2 * kLane + kFirst)...);
  };
  constexpr auto kAll = std::make_integer_sequence<int, kLanes>();
  UNROLL for (int count = kHalfGroups / 2; count >= kHalfGroups / kLanes; count /= 2) {
    UNROLL for (int i = 0; i < count; ++i) {
      each[i] = combine(every_other.template operator()<0>(each[2 * i], each[2 * i + 1], kAll),
                        every_other.template operator()<1>(each[2 * i], each[2 * i + 1], kAll));
    }
  }
  std::memcpy(results, each, sizeof(uint32_t) * kHalfGroups);
}

INLINE void quantize_block(const Bf16::Narrow* src, QuantizedBlock& dst) {
  constexpr int kHalf = kGroupValues / 2, kMaxExponent = 32;
  constexpr float kOrigin = 0x1.8p23f;
  // Magnitudes are compared by their bits, so that a NaN is the largest and reaches the scale.
  const auto most = [](auto a, auto b) { return a > b ? a : b; };
  Words each[kHalfGroups];
  UNROLL for (int h = 0; h < kHalfGroups; ++h) {
    each[h] = Words{};
    UNROLL for (int i = 0; i < kHalf; i += kLanes) {
      each[h] = most(each[h], (Words)magnitude(load(src + h * kHalf + i)));
    }
  }
  uint32_t found[kHalfGroups], top = 0;
  reduce_each(each, most, found);
  for (uint32_t bits : found) top = most(top, bits);
  const float largest = std::bit_cast<float>(top), factor = largest > 1e-20f ? 127 / largest : 0;
  dst.scale = largest * (1.f / 127);
  float factors[kBlockGroups], units[kBlockGroups], scaled_sums[kBlockGroups];
  for (int g = 0; g < kBlockGroups; ++g) {
    const int exponent = smaller((top - most(found[2 * g], found[2 * g + 1])) >> 23, kMaxExponent);
    factors[g] = factor * std::bit_cast<float>((127 + exponent) << 23);
    units[g] = std::bit_cast<float>((127 - exponent) << 23);
  }
  UNROLL for (int h = 0; h < kHalfGroups; ++h) {
    each[h] = Words{};
    UNROLL for (int i = h * kHalf; i < (h + 1) * kHalf; i += kLanes) {
      const Floats rounded = load(src + i) * factors[h / 2] + kOrigin;
      const Words levels = (Words)rounded - (Words)splat(kOrigin);
      store_as(dst.levels + i, __builtin_convertvector(levels, Bytes));
      each[h] += levels;
    }
  }
  reduce_each(each, [](Words a, Words b) { return a + b; }, found);
  for (int h = 0; h < kHalfGroups; ++h) dst.half_sums[h] = found[h];
  for (int g = 0; g < kBlockGroups; ++g) {
    dst.sums[g] = found[2 * g] + found[2 * g + 1];
    dst.origins[g] = kOrigin * units[g];
    scaled_sums[g] = dst.sums[g] * units[g];
  }
  for (int g = 0; g < kBlockGroups; g += kLanes) {
    const int count = smaller(kLanes, kBlockGroups - g);
    const Floats sums = load(scaled_sums + g, count);
    store(reinterpret_cast<Bf16::Narrow*>(dst.scaled_sums) + g, sums, count);
  }
}

inline void quantize_row(const void* row, int width, const int* order, QuantizedBlock* dst,
                         size_t pitch) {
  const auto* src = static_cast<const Bf16::Narrow*>(row);
  for (int first = 0; first < width; first += kBlockValues, dst += pitch) {
    const int count = smaller(kBlockValues, width - first);
    const Bf16::Narrow* values = src + first;
    Bf16::Narrow copy[kBlockValues];
    if (order || count < kBlockValues) {
      std::memset(copy, 0, sizeof copy);
      for (int i = 0; order && i < count; ++i) copy[i] = src[order[first + i]];
      if (!order) std::memcpy(copy, values, count * sizeof *src);
      values = copy;
    }
    quantize_block(values, *dst);
  }
}

// Each lane holds one group. Tries scales near its largest value, for the least squared error.
INLINE Floats best_scale(const Floats (&values)[kGroupValues], int bits) {
  Floats extreme = {}, poison = {};
  for (Floats x : values) {
    extreme = magnitude(x) > magnitude(extreme) ? x : extreme;
    poison += x * 0.f;
  }
  if (bits == 8) return magnitude(extreme) / 127 + poison;
  Floats best = {}, best_fit = {};
  for (float reach : {-8.f, -8.3f, -8.6f, -9.f, -7.7f, -7.4f, -7.f, 7.f, 7.4f}) {
    const Floats factor = reach * inverse(extreme);
    Floats cross = {}, squares = {};
    for (Floats x : values) {
      const Floats level = level_of(x * factor, -8, 7);
      cross = fma(x, level, cross);
      squares = fma(level, level, squares);
    }
    const Floats scale = cross * inverse(squares), fit = scale * cross;
    best = fit > best_fit ? scale : best;
    best_fit = larger(fit, best_fit);
  }
  return best + poison;
}

// The format has 4 or 8 bits, and a bfloat16 scale for each kGroupValues inputs.
inline void quantize_panel(Panel source, const Format& format, int inputs, char* dst) {
  const int bits = format.bits, offset = bits == 4 ? 8 : kInt8Offset;
  const float low = bits == 4 ? -8 : -127, high = bits == 4 ? 7 : 127;
  const size_t block_bytes = format.panel_bytes(kBlockValues);
  for (int input = 0; input < inputs; input += kGroupValues) {
    const int group = input / kGroupValues % kBlockGroups, first = input / 2;
    const int block_inputs = smaller(kBlockValues, inputs - input + group * kGroupValues);
    char* block = dst + input / kBlockValues * block_bytes;
    auto* scales = reinterpret_cast<Bfloat16*>(block) + group * kPanelColumns;
    Word* codes = reinterpret_cast<Word*>(block + format.layout(block_inputs)[Format::kCodes]) +
                  group * bits * kPanelColumns;
    for (int c = 0; c < source.columns; c += kLanes) {
      Floats values[kGroupValues] = {};
      for (int k = 0; k < smaller(kGroupValues / 2, source.depth - first); ++k) {
        const Word* at = source.words + size_t(first + k) * source.columns + c;
        const Words pair = load_as<Words>(at, source.columns - c);
        values[2 * k] = (Floats)(pair << 16);
        values[2 * k + 1] = (Floats)(pair & 0xffff0000);
      }
      store(scales + c, best_scale(values, bits));
      const Floats factor = inverse(load(scales + c));
      Words packed[kGroupValues / 4] = {};
      for (int i = 0; i < kGroupValues; ++i) {
        const Ints level = __builtin_convertvector(level_of(values[i] * factor, low, high), Ints);
        const int bit = i / 4 * bits;
        packed[bit / 8] |= ((Words)(level + offset) & 0xff) << (i % 4 * 8 + bit % 8);
      }
      for (int k = 0; k < bits; ++k) store_as(codes + k * kPanelColumns + c, packed[k]);
    }
  }
}

}  // namespace multigraft::ISA
