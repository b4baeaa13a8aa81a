// A checked batch, laid out as rows.
#pragma once

#include <vector>

#include "adapter.h"
#include "batch.h"

namespace multigraft {

struct Limits {
  int max_rows, max_context, block_size, num_blocks;
};

// Neighbouring rows that take one adapter at one strength.
struct Group {
  const Adapter* adapter;
  float strength;
  int begin, end;
  Rows shrunk;  // narrow: the rows times the A factors of the op under way
};

struct Sequence {
  const Work* work;
  Outcome* outcome;
  int first_row;
  int target_vocab_size;
  std::vector<uint32_t> pages;
};

// Some tokens of one sequence.
struct Stretch {
  const Sequence* sequence;
  int first_token, num_tokens;

  int first_row() const { return sequence->first_row + first_token; }
  int position() const { return sequence->work->start + first_token; }
};

// The rows that an op works on.
class Lineup {
 public:
  void make_groups(const Kernels& kernels);

  std::vector<Stretch> rows;  // of one token each
  std::vector<Group> groups;  // a blend's adapters come in its own order

 private:
  std::vector<char> shrunk_;
};

class Step {
 public:
  Step(const Model& model, const Limits& limits, const std::vector<Work>& batch);

  // From here on, the rows are those that need logits.
  void select();
  void fail(const Sequence& sequence) {  // from any thread
    __atomic_store_n(&sequence.outcome->finite, false, __ATOMIC_RELAXED);
  }

  std::vector<Outcome> outcomes;    // in the batch's order
  std::vector<Sequence> sequences;  // sorted by adapter
  std::vector<Stretch> stretches;   // the tokens of a sequence that share a page
  Lineup lineup;
  int vocab_size = 0;  // the largest of any work

 private:
  const Model& model_;
};

}  // namespace multigraft
