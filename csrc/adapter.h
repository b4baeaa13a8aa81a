// An adapter, packed at its true rank in the order that a step reads it.
#pragma once

#include <optional>
#include <vector>

#include "matrix.h"
#include "model.h"

namespace multigraft {

// As in multigraft/batch.py, but that an embedding's `a` and `b` are transposed.
struct Change {
  Site site;
  std::optional<Tensor> a, b;
  float scale;
  std::vector<int> indices;
  std::optional<Tensor> rows;
  std::vector<float> gain, bias, input_gain;  // each may be empty
};

// What an adapter does to one linear op.
struct Graft {
  struct Part {
    Matrix b;                       // without outputs if there are no factors
    int first_rank = 0;             // among the outputs of `a`
    std::vector<Matrix> rows;       // one for each panel, without outputs where it is unchanged
    std::vector<float> gain, bias;  // none, or for whole panels
  };

  Matrix a;                   // all the parts' A factors, joined
  std::vector<float> scales;  // one for each output of `a`
  std::vector<Part> parts;    // none if the adapter leaves this op alone
  std::vector<float> input_gain;
  bool has_extras = false;  // rows, a bias, or a gain that reaches past its factors
};

struct TableGraft {
  // dst += strength * what the adapter adds to one row, and then dst *= gain
  void apply(const Kernels& kernels, int index, float strength, float* dst) const;

  Matrix a, b, rows;  // an output for each token, each rank, and each of `indices`
  float scale = 0;
  std::vector<int> indices;
  std::vector<float> gain;
};

struct NormGraft {
  std::vector<float> weight, bias;
};

class Adapter {
 public:
  Adapter(const Model& model, std::vector<Change> changes);

  const Model& model;
  // By the index of their site. The last two are empty for most adapters.
  std::vector<Graft> grafts;
  std::vector<TableGraft> tables;
  std::vector<NormGraft> norms;
  int max_joined_rank = 0;

 private:
  Arena arena_;
};

}  // namespace multigraft
