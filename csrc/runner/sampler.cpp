#include "runner/sampler.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace multigraft {

namespace {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr float kLargest = std::numeric_limits<float>::max();
constexpr float kInfinity = std::numeric_limits<float>::infinity();

float saturated(float value) { return std::clamp(value, kLowest, kLargest); }

// Maps a float's bits to an integer of the same order, and back.
int32_t reorder(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size, ScoreMode mode)
    : kernels_(kernels),
      mode_(mode),
      copy_(sizeof(float) * vocab_size, false),
      weights_(sizeof(float) * vocab_size, false),
      values_(sizeof(float) * vocab_size, false),
      tokens_(sizeof(int) * vocab_size, false),
      counts_(sizeof(int) * vocab_size, false) {}

void Sampler::score(const float* logits, int count, int token, Scores& scores) {
  float max = 0, log_total = 0;
  if (mode_.logprobs) {
    max = kernels_.max(logits, count);
    log_total = std::log(kernels_.weigh(logits, count, max, weights_.data<float>()));
  }
  scores.value = logits[token] - max - log_total;
  scores.rank =
      1 + kernels_.weight_from(logits, nullptr, count, std::nextafter(logits[token], kInfinity));

  std::vector<int>& top = scores.top_tokens;
  if (top.empty()) return;
  const auto better = [&](int a, int b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  for (size_t i = 0; i < top.size(); ++i) top[i] = i;
  std::ranges::make_heap(top, better);
  for (int other = top.size(); other < count; ++other) {
    if (logits[other] <= logits[top.front()]) continue;
    std::ranges::pop_heap(top, better);
    top.back() = other;
    std::ranges::push_heap(top, better);
  }
  std::ranges::sort_heap(top, better);
  for (size_t i = 0; i < top.size(); ++i) scores.top_values[i] = logits[top[i]] - max - log_total;
}

int Sampler::sample(float* logits, const SampleSpec& spec, Scores* scores) {
  const float* scored = logits;
  if (scores && !mode_.processed) {
    std::copy_n(logits, spec.vocab_size, copy_.data<float>());
    scored = copy_.data<float>();
  }
  for (const auto& [token, bias] : spec.logit_bias) {
    if (token < spec.vocab_size) logits[token] = saturated(logits[token] + bias);
  }
  penalize(logits, spec);
  restrict(logits, spec);
  const float max = kernels_.max(logits, spec.vocab_size);
  if (max == -kInfinity) return kNoToken;
  const int token = spec.temperature > 0 ? sample_random(logits, spec)
                                         : kernels_.find(logits, spec.vocab_size, max);
  if (scores) score(scored, spec.vocab_size, token, *scores);
  return token;
}

void Sampler::restrict(float* logits, const SampleSpec& spec) const {
  for (int token : spec.banned) {
    if (token < spec.vocab_size) logits[token] = -kInfinity;
  }
  if (spec.allowed.empty()) return;
  for (int token = 0; token < spec.vocab_size; ++token) {
    if (!(spec.allowed[token / 8] >> token % 8 & 1)) logits[token] = -kInfinity;
  }
}

void Sampler::penalize(float* logits, const SampleSpec& spec) {
  int* counts = counts_.data<int>();  // one more than the times in the output; zero between calls
  for (int i = 0; i < std::ssize(spec.history); ++i) {
    int& count = counts[spec.history[i]];
    count = std::max(count, 1) + (i >= spec.num_prompt_tokens);
  }
  const float penalty = saturated(spec.repetition_penalty);  // Zero times infinity is NaN.
  for (int token : spec.history) {
    const int times = std::exchange(counts[token], 0) - 1;
    if (times < 0 || token >= spec.vocab_size) continue;
    float logit = logits[token];
    logit = saturated(logit > 0 ? logit / penalty : logit * penalty);
    logit -= spec.frequency_penalty * times;
    logit -= times > 0 ? spec.presence_penalty : 0;
    logits[token] = saturated(logit);
  }
}

int Sampler::sample_random(float* logits, const SampleSpec& spec) {
  const int size = spec.vocab_size;
  float *weights = weights_.data<float>(), *values = values_.data<float>();
  if (spec.temperature != 1) kernels_.divide(logits, size, spec.temperature);
  const float max = kernels_.max(logits, size);
  const bool has_top_k = spec.top_k > 0 && spec.top_k < size;
  float cut = spec.min_p > 0 ? max + std::log(spec.min_p) : kLowest, total = 0;
  if (has_top_k) cut = std::max(cut, bound_on_top(logits, size, spec.top_k));
  if (cut == kLowest && !has_top_k) {
    total = kernels_.weigh(logits, size, max, weights);
    if (spec.top_p >= 1) return kernels_.pass_goal(weights, size, spec.uniform * total);
    // All the tokens below this cut together weigh half of what top_p drops.
    cut = max + std::log((1 - spec.top_p) * total / size / 2);
  }

  // The exact cuts take many passes, so they are made among the few tokens that are left.
  int* tokens = tokens_.data<int>();
  const int count = kernels_.list_from(logits, size, cut, tokens);
  for (int i = 0; i < count; ++i) values[i] = logits[tokens[i]];
  if (has_top_k && spec.top_k < count) {
    kernels_.drop_below(values, count, cut = highest_cut(values, nullptr, count, cut, spec.top_k));
  }
  float kept = kernels_.weigh(values, count, max, weights);
  if (spec.top_p < 1) {
    const float goal = spec.top_p * (total ? total : kept);
    kernels_.drop_below(values, count, cut = highest_cut(values, weights, count, cut, goal));
    kept = kernels_.weigh(values, count, max, weights);
  }
  if (mode_.processed) kernels_.drop_below(logits, size, cut);
  return tokens[kernels_.pass_goal(weights, count, spec.uniform * kept)];
}

// A value that at least `top_k` logits reach: the least of the maxima of that many chunks.
float Sampler::bound_on_top(const float* logits, int count, int top_k) const {
  float bound = kLargest;
  for (int i = 0, length = count / top_k; i < top_k; ++i) {
    bound = std::min(bound, kernels_.max(logits + i * length, length));
  }
  return bound;
}

// The highest cut that keeps a weight of `goal`. Bisecting its bits takes 32 passes and no sort.
float Sampler::highest_cut(const float* logits, const float* weights, int count, float lowest,
                           float goal) const {
  const auto to_float = [](int64_t key) { return std::bit_cast<float>(reorder(key)); };
  int64_t low = reorder(std::bit_cast<int32_t>(lowest));
  int64_t high = reorder(std::bit_cast<int32_t>(kernels_.max(logits, count)));
  while (low < high) {
    const int64_t middle = low + (high - low + 1) / 2;
    if (kernels_.weight_from(logits, weights, count, to_float(middle)) >= goal) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return to_float(low);
}

}  // namespace multigraft
