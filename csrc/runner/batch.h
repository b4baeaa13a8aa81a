// A step's input and output. The fields mean what multigraft/backends/interface.py says.
#pragma once

#include <string>
#include <utility>
#include <vector>

namespace multigraft {

class Adapter;

inline constexpr int kNoToken = -1, kNoSlot = -1;

struct SampleSpec {
  std::vector<std::pair<int, float>> logit_bias;
  float repetition_penalty, frequency_penalty, presence_penalty, temperature, min_p;
  int top_k;
  float top_p;
  int vocab_size;
  double uniform;
  int num_logprobs;
  std::vector<int> history;
  int num_prompt_tokens;
  std::vector<int> banned;
  std::string allowed;
};

struct ImageRows {
  int first, num_rows, width;
  const float* embeddings;
};

struct SequenceInput {
  std::vector<int> tokens;
  int start;
  std::vector<std::vector<int>> blocks;
  std::vector<std::pair<const Adapter*, float>> adapters;
  std::vector<SampleSpec> sample_specs;
  std::vector<int> targets;
  int num_target_logprobs, target_vocab_size;
  int state;
  std::vector<std::pair<int, int>> state_writes;
  int num_hidden;
  std::vector<ImageRows> images;
  int rotary_offset = 0;
  std::vector<int> rotary_positions;  // [axis][token], or none

  int num_logit_rows() const { return targets.size() + sample_specs.size(); }
  int num_selected_rows() const { return num_logit_rows() + num_hidden; }
};

struct Scores {
  float value = 0;
  int rank = 0;
  std::vector<int> top_tokens;  // sized before the step, so that no task allocates
  std::vector<float> top_values;
};

struct SequenceOutput {
  bool finite = true;
  std::vector<int> tokens;
  std::vector<Scores> scores;
  std::vector<float> hidden;
};

}  // namespace multigraft
