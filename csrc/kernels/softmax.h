// Passes over a row of scores, for attention and for sampling.
#pragma once

#include "simd/vector.h"

namespace multigraft::ISA {

// Lanes from `count` up are minus infinity, and so weigh nothing.
INLINE Floats load_scores(const float* src, int count) {
  return count >= kLanes ? load(src) : first_lanes(count) ? load(src) : splat(-kInfinity);
}

inline float max(const float* values, int count) {
  const Floats none = splat(-kInfinity);
  Floats best[4] = {none, none, none, none};
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    UNROLL for (int v = 0; v < 4; ++v) best[v] = larger(load(values + i + v * kLanes), best[v]);
  }
  for (; i < count; i += kLanes) best[0] = larger(load_scores(values + i, count - i), best[0]);
  return max_lane(larger(larger(best[0], best[1]), larger(best[2], best[3])));
}

// Writes whole vectors.
inline float weigh(const float* values, int count, float max, float* weights) {
  Floats sums = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats weight = exp(load_scores(values + i, count - i) - max);
    sums += weight;
    store(weights + i, weight);
  }
  return sum_lanes(sums);
}

inline int find(const float* values, int count, float wanted) {
  constexpr int kChunk = 256;
  int i = 0;
  while (i + kChunk < count && max(values + i, kChunk) < wanted) i += kChunk;
  while (i + 1 < count && values[i] != wanted) ++i;
  return i;
}

// A finite value stays finite.
inline void divide(float* values, int count, float divisor) {
  const Floats most = splat(std::numeric_limits<float>::max());
  for (int i = 0; i < count; i += kLanes) {
    const Floats value = load(values + i), x = larger(value / divisor, -most);
    store(values + i, value == -kInfinity ? value : x > most ? most : x, count - i);
  }
}

inline float weight_from(const float* values, const float* weights, int count, float cut) {
  constexpr int kChains = 4;  // a single chain would wait on the latency of each addition
  Floats sums[kChains] = {};
  const auto term = [&](int i, int left) {
    const Floats weight = weights ? load(weights + i) : splat(1);
    return (load(values + i) >= cut) & first_lanes(left) ? weight : Floats{};
  };
  int i = 0;
  for (; i + kChains * kLanes <= count; i += kChains * kLanes) {
    UNROLL for (int c = 0; c < kChains; ++c) sums[c] += term(i + c * kLanes, kLanes);
  }
  for (; i < count; i += kLanes) sums[0] += term(i, count - i);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

inline int pass_goal(const float* weights, int count, double goal) {
  int i = 0;
  for (; i + kLanes < count; i += kLanes) {
    const float sum = sum_lanes(load(weights + i));
    if (sum > goal) break;
    goal -= sum;
  }
  for (; i < count; ++i) {
    if (weights[i] > goal) return i;
    goal -= weights[i];
  }
  while (--i > 0 && weights[i] == 0) continue;
  return i;
}

inline int list_from(const float* values, int count, float cut, int* indices) {
  int found = 0;
  for (int first = 0; first < count; first += kLanes) {
    if (max_lane(load_scores(values + first, count - first)) < cut) continue;
    for (int i = first; i < smaller(count, first + kLanes); ++i) {
      indices[found] = i;
      found += values[i] >= cut;
    }
  }
  return found;
}

inline void drop_below(float* values, int count, float cut) {
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i);
    store(values + i, x < cut ? splat(-kInfinity) : x, count - i);
  }
}

}  // namespace multigraft::ISA
