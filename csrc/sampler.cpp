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

// Maps a float's bits to an integer of the same order, and back.
int32_t reorder(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocab_size, ScoreMode mode)
    : kernels_(kernels),
      mode_(mode),
      copy_(sizeof(float) * vocab_size, false),
      weights_(sizeof(float) * vocab_size, false),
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
    if (token < draw.vocab_size) logits[token] += bias;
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
  for (int token : draw.history) {
    const int times = std::exchange(counts[token], 0) - 1;
    if (times < 0 || token >= draw.vocab_size) continue;
    float logit = logits[token];
    logit = logit > 0 ? logit / draw.repetition_penalty : logit * draw.repetition_penalty;
    logit -= draw.frequency_penalty * times;
    logit -= times > 0 ? draw.presence_penalty : 0;
    logits[token] = std::clamp(logit, kLowest, kLargest);
  }
}

int Sampler::sample(float* logits, const Draw& draw) {
  const int count = draw.vocab_size;
  float* weights = weights_.data<float>();
  if (draw.temperature != 1) kernels_.divide(logits, count, draw.temperature);
  const float max = kernels_.max(logits, count);
  if (draw.min_p > 0) kernels_.drop_below(logits, count, max + std::log(draw.min_p));
  if (draw.top_k > 0 && draw.top_k < count) {
    kernels_.drop_below(logits, count, highest_cut(logits, nullptr, count, draw.top_k));
  }
  float total = kernels_.weigh(logits, count, max, weights);
  if (draw.top_p < 1) {
    kernels_.drop_below(logits, count, highest_cut(logits, weights, count, draw.top_p * total));
    total = kernels_.weigh(logits, count, max, weights);
  }
  return kernels_.pass_goal(weights, count, draw.uniform * total);
}

// The highest cut that keeps a weight of `goal`. Bisecting its bits takes 32 passes and no sort.
float Sampler::highest_cut(const float* logits, const float* weights, int count, float goal) const {
  const auto to_float = [](int64_t key) { return std::bit_cast<float>(reorder(key)); };
  int64_t low = reorder(std::bit_cast<int32_t>(kLowest));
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
