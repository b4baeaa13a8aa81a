#include "sampler.h"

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

int Sampler::draw(float* logits, const Draw& draw, Scores* scores) {
  const float* scored = logits;
  if (scores && !mode_.processed) {
    std::copy_n(logits, draw.vocab_size, copy_.data<float>());
    scored = copy_.data<float>();
  }
  for (const auto& [token, bias] : draw.logit_bias) {
    if (token < draw.vocab_size) logits[token] = saturated(logits[token] + bias);
  }
  penalize(logits, draw);
  restrict(logits, draw);
  const float max = kernels_.max(logits, draw.vocab_size);
  if (max == -kInfinity) return kNoToken;
  const int token =
      draw.temperature > 0 ? sample(logits, draw) : kernels_.find(logits, draw.vocab_size, max);
  if (scores) score(scored, draw.vocab_size, token, *scores);
  return token;
}

void Sampler::restrict(float* logits, const Draw& draw) const {
  for (int token : draw.banned) {
    if (token < draw.vocab_size) logits[token] = -kInfinity;
  }
  if (draw.allowed.empty()) return;
  for (int token = 0; token < draw.vocab_size; ++token) {
    if (!(draw.allowed[token / 8] >> token % 8 & 1)) logits[token] = -kInfinity;
  }
}

void Sampler::penalize(float* logits, const Draw& draw) {
  int* counts = counts_.data<int>();  // one more than the times in the output; zero between draws
  for (int i = 0; i < std::ssize(draw.history); ++i) {
    int& count = counts[draw.history[i]];
    count = std::max(count, 1) + (i >= draw.num_prompt_tokens);
  }
  const float penalty = saturated(draw.repetition_penalty);  // Zero times infinity is NaN.
  for (int token : draw.history) {
    const int times = std::exchange(counts[token], 0) - 1;
    if (times < 0 || token >= draw.vocab_size) continue;
    float logit = logits[token];
    logit = saturated(logit > 0 ? logit / penalty : logit * penalty);
    logit -= draw.frequency_penalty * times;
    logit -= times > 0 ? draw.presence_penalty : 0;
    logits[token] = saturated(logit);
  }
}

int Sampler::sample(float* logits, const Draw& draw) {
  const int size = draw.vocab_size;
  float *weights = weights_.data<float>(), *values = values_.data<float>();
  if (draw.temperature != 1) kernels_.divide(logits, size, draw.temperature);
  const float max = kernels_.max(logits, size);
  const bool has_top_k = draw.top_k > 0 && draw.top_k < size;
  float cut = draw.min_p > 0 ? max + std::log(draw.min_p) : kLowest, total = 0;
  if (has_top_k) cut = std::max(cut, bound_on_top(logits, size, draw.top_k));
  if (cut == kLowest && !has_top_k) {
    total = kernels_.weigh(logits, size, max, weights);
    if (draw.top_p >= 1) return kernels_.pass_goal(weights, size, draw.uniform * total);
    // All the tokens below this together weigh half of what top_p drops.
    cut = max + std::log((1 - draw.top_p) * total / size / 2);
  }

  // The exact cuts take many passes, so they are made among the few that are left.
  int* tokens = tokens_.data<int>();
  const int count = kernels_.list_from(logits, size, cut, tokens);
  for (int i = 0; i < count; ++i) values[i] = logits[tokens[i]];
  if (has_top_k && draw.top_k < count) {
    kernels_.drop_below(values, count, cut = highest_cut(values, nullptr, count, cut, draw.top_k));
  }
  float kept = kernels_.weigh(values, count, max, weights);
  if (draw.top_p < 1) {
    const float goal = draw.top_p * (total ? total : kept);
    kernels_.drop_below(values, count, cut = highest_cut(values, weights, count, cut, goal));
    kept = kernels_.weigh(values, count, max, weights);
  }
  if (mode_.processed) kernels_.drop_below(logits, size, cut);
  return tokens[kernels_.pass_goal(weights, count, draw.uniform * kept)];
}

// A value that at least `top_k` logits reach: the least of the largest of that many stretches.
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
