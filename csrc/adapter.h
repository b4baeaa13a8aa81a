// An adapter's factors, packed at their true rank in the order that a step reads them.
#pragma once

#include <vector>

#include "matrix.h"
#include "model.h"

namespace multigraft {

struct Factors {
  int linear, part;
  Tensor a, b;
  float scale;
};

// What an adapter adds to one linear op.
struct Graft {
  struct Part {
    Matrix b;            // without outputs if the adapter leaves this part alone
    int first_rank = 0;  // among the outputs of `a`
  };

  Matrix a;                   // all the parts' A factors, joined
  std::vector<float> scales;  // one for each output of `a`
  std::vector<Part> parts;    // none if the adapter leaves this op alone
};

class Adapter {
 public:
  Adapter(const Model& model, std::vector<Factors> factors);

  const Model& model;
  std::vector<Graft> grafts;  // one for each linear op
  int max_joined_rank = 0;

 private:
  Arena arena_;
};

}  // namespace multigraft
