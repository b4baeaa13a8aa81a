// Turns a row of logits into a token and its scores.
#pragma once

#include "kernels.h"
#include "memory.h"
#include "runner/batch.h"

namespace multigraft {

struct ScoreMode {
  bool processed;  // after masks, penalties, temperature, min_p, top_k and top_p
  bool logprobs;   // or logits
};

// Each thread has its own sampler. The logits must be finite.
class Sampler {
 public:
  Sampler(const Kernels& kernels, int vocab_size, ScoreMode mode);

  void score(const float* logits, int count, int token, Scores& scores);
  // May overwrite the logits. Fills `scores` if it is given and a token is left to sample.
  int sample(float* logits, const SampleSpec& spec, Scores* scores);

 private:
  void restrict(float* logits, const SampleSpec& spec) const;
  void penalize(float* logits, const SampleSpec& spec);
  int sample_random(float* logits, const SampleSpec& spec);
  float bound_on_top(const float* logits, int count, int top_k) const;
  float highest_cut(const float* logits, const float* weights, int count, float lowest,
                    float goal) const;

  const Kernels& kernels_;
  ScoreMode mode_;
  Mapping copy_, weights_, values_, tokens_, counts_;
};

}  // namespace multigraft
