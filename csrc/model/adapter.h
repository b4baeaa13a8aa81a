// An adapter, packed at its true rank in the order that a step reads it.
#pragma once

#include <optional>
#include <vector>

#include "model/matrix.h"
#include "model/model.h"

namespace multigraft {

// As in multigraft/backends/interface.py, except that an embedding's `a` and `b` are transposed.
struct ModuleDelta {
  Site site;
  std::optional<Tensor> a, b;
  float scale;
  std::vector<int> indices;
  std::optional<Tensor> rows;
  std::vector<float> gain, bias, input_gain;  // each may be empty
};

// What an adapter does to one linear op.
struct LinearLora {
  struct Part {
    Matrix b;                       // LoRA B; without outputs if the part has none
    int first_rank = 0;             // among the outputs of `a`
    std::vector<Matrix> rows;       // one for each panel, without outputs where it is unchanged
    std::vector<float> gain, bias;  // none, or for whole panels
  };

  Matrix a;                   // the LoRA A matrices of all parts, joined
  std::vector<float> scales;  // one for each output of `a`
  std::vector<Part> parts;    // none if the adapter leaves this op alone
  std::vector<float> input_gain;
  bool has_extras = false;  // rows, a bias, or a gain that reaches past LoRA B
};

struct EmbeddingLora {
  // dst += strength * what the adapter adds to one row, and then dst *= gain
  void apply(const Kernels& kernels, int index, float strength, float* dst) const;

  Matrix a, b, rows;  // an output for each token, each rank, and each of `indices`
  float scale = 0;
  std::vector<int> indices;
  std::vector<float> gain;
};

struct NormLora {
  std::vector<float> weight, bias;
};

class Adapter {
 public:
  Adapter(const Model& model, std::vector<ModuleDelta> deltas);

  bool changes(const Experts& op) const { return !experts.empty() && !experts[op.index].empty(); }
  const LinearLora& lora_of(const Linear& op) const {
    if (op.mixture < 0) return linears[op.index];
    return experts.empty() || experts[op.mixture].empty() ? kNone : experts[op.mixture][op.index];
  }

  const Model& model;
  // Indexed by `Site::index`. Most adapters leave `embeddings` and `norms` empty.
  std::vector<LinearLora> linears;
  std::vector<EmbeddingLora> embeddings;
  std::vector<NormLora> norms;
  // By mixture, and empty for one that is left alone: a model may have 50,000 experts.
  std::vector<std::vector<LinearLora>> experts;
  int max_joined_rank = 0;

 private:
  static inline const LinearLora kNone = {};

  Arena arena_;
};

}  // namespace multigraft
