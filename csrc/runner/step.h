// A validated batch, laid out as rows.
#pragma once

#include <vector>

#include "model/adapter.h"
#include "runner/batch.h"

namespace multigraft {

struct RunnerConfig {
  int max_rows, max_context, block_size;
  std::vector<int> num_blocks;  // of each table
  int num_slots;
};

void check_adapters(std::span<const std::pair<const Adapter*, float>> blend, const Model& model);

// Neighbouring rows that take one adapter at one strength.
struct LoraSegment {
  const Adapter* adapter;
  float strength;
  int begin, end;
  Rows shrunk;  // narrow: the rows times LoRA A of the op in progress
};

struct Sequence {
  const SequenceInput* input;
  SequenceOutput* output;
  int first_row;  // of its first token, had that not been dropped
  int target_vocab_size;
  std::vector<std::vector<uint32_t>> pages;  // in each table
  // The next two have an item for each token, or none if the input has no image.
  std::vector<const float*> embeddings = {};  // null for text
  std::vector<int> contexts = {};  // how many positions it sees under bidirectional attention
};

// Consecutive tokens of one sequence.
struct TokenSpan {
  const Sequence* sequence;
  int first_token, num_tokens;

  int first_row() const { return sequence->first_row + first_token; }
  int position() const { return sequence->input->start + first_token; }
  int64_t rotary_position(int axis) const {
    const SequenceInput& input = *sequence->input;
    if (input.rotary_positions.empty()) return int64_t{position()} + input.rotary_offset;
    return input.rotary_positions[axis * input.tokens.size() + first_token];
  }
};

// The rows that an op works on.
class RowSet {
 public:
  // No segment crosses any of the `bounds`, which rise from 0 to the number of rows.
  void make_segments(const Kernels& kernels, std::span<const int> bounds);

  std::vector<TokenSpan> rows;        // of one token each
  std::vector<LoraSegment> segments;  // a blend's adapters come in its own order

 private:
  void add_segments(int begin, int end);

  std::vector<char> shrunk_;
};

class Step {
 public:
  Step(const Model& model, const RunnerConfig& config, const std::vector<SequenceInput>& batch);

  // Keeps that many of each sequence's last rows, and returns where each of them was.
  std::vector<int> select(int (SequenceInput::*num_kept)() const);
  void fail(const Sequence& sequence) {  // from any thread
    __atomic_store_n(&sequence.output->finite, false, __ATOMIC_RELAXED);
  }

  std::vector<SequenceOutput> outputs;  // in the batch's order
  std::vector<Sequence> sequences;      // sorted by adapter
  std::vector<TokenSpan> spans;         // the tokens of a sequence that share a page
  RowSet row_set;
  std::vector<int> slots_written;  // by each row before Select, or kNoSlot
  int vocab_size = 0;  // the largest of any sequence

 private:
  void group_rows();

  const Model& model_;
};

}  // namespace multigraft
