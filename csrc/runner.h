// Runs a model's ops over a batch. The runner owns the caches, activations and threads.
#pragma once

#include <sys/types.h>

#include <deque>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "gemm_problem.h"
#include "model.h"
#include "pool.h"
#include "routing.h"
#include "sampler.h"
#include "step.h"

namespace multigraft {

class Runner {
 public:
  Runner(const Model& model, const RunnerConfig& config, int num_threads, ScoreMode mode);
  ~Runner();

  std::vector<SequenceOutput> run(const std::vector<SequenceInput>& batch);

 private:
  static constexpr int kSums = std::max(kTaskRows, kQuantizedTaskRows) * kPanelColumns;
  static constexpr int kLogitRows = 96;  // the most rows whose logits exist at once

  struct Scratch {
    Scratch(const Model& model, ScoreMode mode);

    alignas(kLineBytes) float sums[kSums];
    alignas(kLineBytes) float extra_sums[kSums];
    alignas(kLineBytes) float up_sums[kSums];  // of a fused, gated activation
    PrefetchList ahead;
    DecompressedPanel panels[2];  // a fused, gated activation alternates between two
    std::vector<float> row;  // as wide as any embedding or norm
    Mapping attention, strip;
    Router router;
    Sampler sampler;
  };

  void apply(const Embed& op, const RowSet& row_set);
  void apply(const Angles& op, const RowSet& row_set);
  void apply(const Norm& op, const RowSet& row_set);
  void apply(const Linear& op, const RowSet& row_set);
  void apply(const Rope& op, const RowSet& row_set);
  void apply(const Activate& op, const RowSet& row_set);
  void apply(const Gather& op, const RowSet& row_set);
  void apply(const Gate& op, const RowSet& row_set);
  void apply(const Scale& op, const RowSet& row_set);
  void apply(const auto& op, Step& step) { apply(op, step.row_set); }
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

  // Rows from `begin` to `end` of the op's source go to `dst`, from its first row on.
  void multiply(const Linear& op, int num_slices, const RowSet& row_set, int begin, int end,
                Rows dst);
  // Runs LoRA A and quantizes the inputs, for GEMMs with one source and width.
  void prepare(std::span<GemmProblem> problems);
  void shrink(std::span<const GemmProblem> problems);
  QuantizedBlock* blocks_of(int order, int row) const {
    return quantized_.row<QuantizedBlock>(order) + row;
  }
  // Fills `sums` for `count` rows from `first` on. The caller adds the module's bias.
  void sum_slice(const GemmProblem& problem, const Linear::Slice& slice, int first, int count,
                 float* sums, Scratch& scratch, Rows results = {}, int result_bytes = 0) const;
  void add_extras(const GemmProblem& problem, const Linear::Slice& slice, int begin, int end,
                  float* all_sums, Scratch& scratch) const;

  CacheView cache_of(const Attend& op, const Sequence& sequence, int kv_head) const;
  void prefetch_kv(const Linear& op, const RowSet& row_set, int task, int num_tasks,
                   PrefetchList& ahead) const;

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

  // Calls body(i, thread) for each i below `count`, on other threads only where that pays.
  template <class Body>
  void for_each(int count, size_t values_each, const Body& body) {
    constexpr size_t kTaskValues = 8192;
    const int per_task = ceil_div(kTaskValues, values_each);
    pool_->run(ceil_div(count, per_task), [&](int task, int thread) {
      const int end = std::min(count, (task + 1) * per_task);
      for (int i = task * per_task; i < end; ++i) body(i, thread);
    });
  }

  Rows rows(const Buffer& buffer) const { return buffers_[buffer.index]; }
  size_t value_bytes(const Buffer& buffer) const {
    return buffer.narrow ? kernels_.narrow_bytes : sizeof(float);
  }
  Rows rows(const Columns& columns) const {
    return rows(columns.buffer).from(0, columns.start * value_bytes(columns.buffer));
  }
  void note_use(const Step& step);
  Rows take_rows(size_t count, size_t row_bytes);

  const Model& model_;
  const Kernels& kernels_;
  const RunnerConfig config_;
  std::deque<GrowingMapping> caches_;  // one for each table
  GrowingMapping states_;
  const Rows slots_;  // the one after the last holds zeros
  Arena arena_{16 << 20};
  std::vector<Rows> buffers_;
  Mapping logits_;
  Rows head_steps_;  // of the recurrence in progress
  // The next four members describe the linear op in progress, or a mixture's.
  // For each order of inputs, blocks[block][block_pitch_]: a tile's rows are then side by side.
  Rows quantized_;
  size_t block_pitch_ = 0;
  float* shifts_;  // each row times its centre
  std::vector<GemmProblem> problems_;
  // The next three describe the mixture in progress, with a row for each choice of an expert.
  Dispatch dispatch_;
  RowSet chosen_rows_;
  Rows gathered_, activated_;
  std::deque<Scratch> scratch_;  // one for each thread
  std::unique_ptr<Pool> pool_;
  std::mutex running_;
  const pid_t process_;
};

}  // namespace multigraft
