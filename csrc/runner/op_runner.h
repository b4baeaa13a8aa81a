// Runs the ops that a decoder and a vision tower share, in which no row depends on another.
#pragma once

#include <deque>
#include <vector>

#include "model/model.h"
#include "ops/gemm_problem.h"
#include "ops/routing.h"
#include "pool.h"
#include "runner/sampler.h"
#include "runner/step.h"

namespace multigraft {

class OpRunner {
 public:
  virtual ~OpRunner() = default;

 protected:
  static constexpr int kSums = std::max(kTaskRows, kQuantizedTaskRows) * kPanelColumns;

  struct Scratch {
    Scratch(const Model& model, ScoreMode mode);

    alignas(kLineBytes) float sums[kSums];
    alignas(kLineBytes) float extra_sums[kSums];
    alignas(kLineBytes) float up_sums[kSums];  // of a fused, gated activation
    PrefetchList ahead;
    DecompressedPanel panels[2];  // a fused, gated activation alternates between two
    std::vector<float> row;  // as wide as any embedding, norm, merged row, or key with its value
    Mapping attention, strip;
    Router router;
    Sampler sampler;
  };

  OpRunner(const Model& model, int max_rows, ScoreMode mode);

  // Ops run on this pool from now on.
  void use(Pool& pool);

  void apply(const Embed& op, const RowSet& row_set);
  void apply(const Angles& op, const RowSet& row_set);
  void apply(const Norm& op, const RowSet& row_set);
  void apply(const Linear& op, const RowSet& row_set);
  void apply(const Rope& op, const RowSet& row_set);
  void apply(const Activate& op, const RowSet& row_set);
  void apply(const Gather& op, const RowSet& row_set);
  void apply(const Gate& op, const RowSet& row_set);
  void apply(const Scale& op, const RowSet& row_set);
  void apply(const Clamp& op, const RowSet& row_set);
  void apply(const Standardize& op, const RowSet& row_set);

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
  virtual void prefetch_kv(const Linear&, const RowSet&, int /*task*/, int /*num_tasks*/,
                           PrefetchList&) const {}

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

  void widen(const void* narrow, int width, float* dst) const;

  Rows rows(const Buffer& buffer) const { return buffers_[buffer.index]; }
  size_t value_bytes(const Buffer& buffer) const {
    return buffer.narrow ? kernels_.narrow_bytes : sizeof(float);
  }
  Rows rows(const Columns& columns) const {
    return rows(columns.buffer).from(0, columns.start * value_bytes(columns.buffer));
  }
  // An odd number of lines keeps a tile's rows in different sets of the cache.
  static size_t stride_of(size_t row_bytes) {
    return (ceil_div(row_bytes, kLineBytes) | 1) * kLineBytes;
  }
  Rows take_rows(size_t count, size_t row_bytes) {
    return {arena_.take(count * stride_of(row_bytes)), stride_of(row_bytes)};
  }

  const Model& model_;
  const Kernels& kernels_;
  Arena arena_{16 << 20};
  std::vector<Rows> buffers_;
  // The next four members describe the linear op in progress, or a mixture's.
  // For each order of inputs, blocks[block][block_pitch_]: a tile's rows are then side by side.
  Rows quantized_ = {};
  size_t block_pitch_ = 0;
  float* shifts_;  // each row times its centre
  std::vector<GemmProblem> problems_;
  std::deque<Scratch> scratch_;  // one for each thread
  Pool* pool_ = nullptr;

 private:
  const ScoreMode mode_;
};

}  // namespace multigraft
