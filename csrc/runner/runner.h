// Runs a decoder's ops over a batch. The runner owns the caches, activations and threads.
#pragma once

#include <sys/types.h>

#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "runner/encoding.h"
#include "runner/op_runner.h"

namespace multigraft {

class Runner : public OpRunner {
 public:
  Runner(const Model& model, const RunnerConfig& config, int num_threads, ScoreMode mode);
  ~Runner() override;

  std::vector<SequenceOutput> run(const std::vector<SequenceInput>& batch);
  // Runs a piece of an encoding on these threads.
  void encode(Encoding& encoding, int stage, int begin, int end);

 private:
  static constexpr int kLogitRows = 96;  // the most rows whose logits exist at once

  using OpRunner::apply;
  template <class Kind>
  void apply(const Kind& op, Step& step) {
    if constexpr (kIsDecoderOp<Kind>) apply(op, step.row_set);
  }
  void apply(const Attend& op, Step& step);
  void apply(const Convolve& op, Step& step);
  void apply(const DeltaRule& op, Step& step);
  void apply(const SelectiveScan& op, Step& step);
  void apply(const Experts& op, Step& step);
  void apply(const Select& op, Step& step);
  // Moves the rows at `places` to the front of the buffer.
  void compact(const Buffer& buffer, std::span<const int> places);
  // Returns the rows that want hidden states, and drops them before the LM head.
  void take_hidden(const Buffer& hidden, Step& step);
  void finish(const Linear& head, Step& step);

  CacheView cache_of(const Attend& op, const Sequence& sequence, int kv_head) const;
  void prefetch_kv(const Linear& op, const RowSet& row_set, int task, int num_tasks,
                   PrefetchList& ahead) const override;

  std::span<GemmProblem> dispatch(const Experts& op, const RowSet& row_set);
  Span inputs_of(const GemmProblem& problem) const;
  void multiply_up(const Experts& op, std::span<const GemmProblem> problems);
  void multiply_down(const Experts& op, std::span<const GemmProblem> problems, int num_rows);

  // Where a row of the source holds the first head's key, query and value.
  struct HeadColumns {
    int keys, queries, values;
  };
  void recur(const Recurrence& op, HeadColumns columns, const float* skips,
             void (*kernel)(const RecurrenceArgs&), const Step& step);
  // The state that a sequence starts from.
  const float* state_of(const Sequence& sequence) const {
    return slots_.row(sequence.input->start ? sequence.input->state : config_.num_slots);
  }

  static size_t logits_stride(int vocab_size);
  void note_use(const Step& step);

  const RunnerConfig config_;
  std::deque<GrowingMapping> caches_;  // one for each table
  GrowingMapping states_;
  const Rows slots_;  // the one after the last holds zeros
  Mapping logits_;
  Rows head_steps_;  // of the recurrence in progress
  // The next three describe the mixture in progress, with a row for each choice of an expert.
  Dispatch dispatch_;
  RowSet chosen_rows_;
  Rows gathered_, activated_;
  std::unique_ptr<Pool> threads_;
  std::mutex running_;
  const pid_t process_;
};

}  // namespace multigraft
