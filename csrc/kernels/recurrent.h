// The short convolution, the delta rule and Mamba-2's scan. All run token by token, and a token
// takes the same steps wherever it lies in a chunk, so chunking cannot change a result.
#pragma once

#include "kernels/activation.h"
#include "kernels/prefetch.h"
#include "kernels/tile.h"

namespace multigraft::ISA {

// A strip of 128 rows takes at most half of the first-level cache, where it stays for a chunk.
inline constexpr int kStripVectors = kLanes == 16 ? 2 : 4;

inline void convolve(const ConvolveArgs& args) {
  constexpr int kLeadFloats = 512;
  const auto [weights, past, recent, num_past, taps, width, bias, function, dst] = args;
  const float* newest = args.input(taps - 1);
  with_activation(function, [&](auto f) {
    for (int i = 0; i < width; i += kLanes) {
      __builtin_prefetch(newest + i + kLeadFloats);
      __builtin_prefetch(dst + i + kLeadFloats, 1);
      const int count = width - i;
      Floats sums = load(bias + i, count);
      const auto add = [&](int tap, const float* input) __attribute__((always_inline)) {
        sums = fma(load(weights.row(tap) + i, count), load(input + i, count), sums);
      };
      for (int tap = 0; tap < num_past; ++tap) add(tap, past.row(tap));
      for (int tap = num_past; tap < taps; ++tap) add(tap, recent.row(tap - num_past));
      store(dst + i, f(sums), count);
    }
  });
}

inline float sum_squares(const float* values, int count) {
  Floats sums = {};
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i, count - i);
    sums = fma(x, x, sums);
  }
  return sum_lanes(sums);
}

template <bool kDelta, int kVectors>
class Strip {
 public:
  INLINE explicit Strip(const RecurrenceArgs& args)
      : args_(args),
        state_(args.state),
        ahead_(reinterpret_cast<const char*>(args.state + size_t(args.depth) * kColumns)) {}

  INLINE void run() {
    if constexpr (kDelta) recall_first();
    for (int token = 0; token + 1 < args_.num_tokens; ++token) advance<false>(token);
    advance<true>(args_.num_tokens - 1);
  }

 private:
  static constexpr int kColumns = kVectors * kLanes;
  // The delta rule passes over a strip twice in decoding, and fetches half of the next each time.
  static constexpr int kAheadBytes = sizeof(float) * kColumns / (kDelta ? 2 : 1);

  INLINE void prefetch_next_strip() {
    UNROLL for (int at = 0; at < kAheadBytes; at += kLineBytes) prefetch(ahead_ + at);
    ahead_ += kAheadBytes;
  }

  // A token's rows lie too far from the last one's for the processor to foresee.
  INLINE void prefetch_token(int token) {
    for (int i = 0; i < args_.depth; i += kLineBytes / sizeof(float)) {
      __builtin_prefetch(args_.keys.row(token) + i);
      __builtin_prefetch(args_.queries.row(token) + i);
    }
    UNROLL for (int i = 0; i < kColumns; i += kLineBytes / sizeof(float)) {
      __builtin_prefetch(args_.values.row(token) + i);
      __builtin_prefetch(args_.dst.row(token) + i, 1);
    }
    __builtin_prefetch(args_.steps.row(token));
  }

  // Gives the first token what `advance` gives each later one.
  INLINE void recall_first() {
    const float *key = args_.keys.row(0), *from = state_;
    UNROLL for (int v = 0; v < kVectors; ++v) recalled_[v] = Floats{};
    for (int i = 0, depth = args_.depth; i < depth; ++i, from += kColumns) {
      prefetch_next_strip();
      UNROLL for (int v = 0; v < kVectors; ++v) {
        recalled_[v] = fma(splat(key[i]), load(from + v * kLanes), recalled_[v]);
      }
    }
  }

  // One pass decays and updates the state, and reads it with this query and the next key.
  template <bool kLast>
  INLINE void advance(int token) {
    constexpr int kLeadTokens = 3;
    if (token + kLeadTokens < args_.num_tokens) prefetch_token(token + kLeadTokens);
    const HeadStep step = *args_.steps.row<HeadStep>(token);
    const float *key = args_.keys.row(token), *query = args_.queries.row(token);
    const float* next_key = kLast ? nullptr : args_.keys.row(token + 1);
    Floats values[kVectors], changes[kVectors], sums[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int count = args_.columns - v * kLanes;
      values[v] = count > 0 ? load(args_.values.row(token) + v * kLanes, count) : Floats{};
    }
    UNROLL for (int v = 0; v < kVectors; ++v) {
      changes[v] = kDelta ? (values[v] - recalled_[v] * (step.decay * step.key_factor)) *
                                (step.gain * step.key_factor)
                          : values[v] * step.gain;
      sums[v] = recalled_[v] = Floats{};
    }

    const int slot = args_.writes[token];
    float* to = slot >= 0 ? args_.slots.row(slot) : args_.scratch;
    const float* from = std::exchange(state_, to);
    const Floats decay = splat(step.decay);
    _Pragma("GCC unroll 2")
    for (int i = 0, depth = args_.depth; i < depth; ++i, from += kColumns, to += kColumns) {
      if constexpr (kLast) prefetch_next_strip();
      const Floats k = splat(key[i]), q = splat(query[i]);
      const Floats next = kDelta && !kLast ? splat(next_key[i]) : Floats{};
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Floats state = fma(k, changes[v], decay * load(from + v * kLanes));
        sums[v] = fma(q, state, sums[v]);
        if constexpr (!kLast) {
          if constexpr (kDelta) recalled_[v] = fma(next, state, recalled_[v]);
          store(to + v * kLanes, state);
        } else if (slot >= 0) {
          // Only a later step reads this, and the pool's locked instructions publish it by then.
          stream(to + v * kLanes, state);
        }
      }
    }

    UNROLL for (int v = 0; v < kVectors; ++v) {
      const int count = args_.columns - v * kLanes;
      const Floats result = kDelta ? sums[v] * step.query_factor : sums[v] + args_.skip * values[v];
      if (count > 0) store(args_.dst.row(token) + v * kLanes, result, count);
    }
  }

  const RecurrenceArgs& args_;
  const float* state_;
  const char* ahead_;
  Floats recalled_[kVectors] = {};  // the coming token's key times the state
};

template <bool kDelta>
void recur(const RecurrenceArgs& args) {
  constexpr int kUnit = kStateAlignment / kLanes;
  with_constant<kStripVectors / kUnit>(
      ceil_div(args.columns, kStateAlignment),
      [&]<int kUnits>() { Strip<kDelta, kUnits * kUnit>(args).run(); });
}

}  // namespace multigraft::ISA
