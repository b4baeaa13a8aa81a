// One crop on its way through a vision tower, as in multigraft/backends/interface.py.
#pragma once

#include <mutex>
#include <utility>
#include <vector>

#include "runner/op_runner.h"

namespace multigraft {

struct Crop {
  std::vector<std::pair<Buffer, Tensor>> inputs;  // float32, with a row for each patch
  std::vector<Buffer> carried;                    // whose values live across an attention
  Buffer output;
  std::vector<std::pair<const Adapter*, float>> adapters;
};

// An encoding owns its activations, and borrows a decoder's threads for each piece.
class Encoding : public OpRunner {
 public:
  Encoding(const Model& model, const Crop& crop);

  void run(Pool& pool, int stage, int begin, int end);
  std::span<const float> result();

 private:
  // The most rows that pass through a stage at once, so that their activations stay in the cache.
  static constexpr int kChunkRows = 3 * kTaskRows;

  void run_chunk(int stage, int begin, int end);
  void set_rows(int count);

  using OpRunner::apply;
  void apply(const AttendAll& op, const RowSet& row_set);
  void apply(const Merge& op, const RowSet& row_set);
  // Keeps the chunk's queries, keys and values for the next stage, which begins with this op.
  void store(const AttendAll& op);
  CacheView cache_of(const AttendAll& op, int kv_head) const;

  const int num_patches_, patches_per_token_, max_rows_;
  const Buffer output_;
  SequenceInput input_ = {};  // which has only the adapters
  Sequence sequence_ = {};
  RowSet row_set_;
  std::vector<std::pair<int, Rows>> whole_;  // the buffers that have all rows, by index
  Rows queries_;
  Rows attended_;  // narrow, for an attention whose heads are padded or whose dst is not narrow
  Word* kv_[2];  // A stage reads one while it fills the other.
  std::vector<uint32_t> pages_;
  std::vector<int> contexts_;
  std::vector<float> result_;
  int stage_ = 0, next_row_ = 0;  // where the next chunk begins
  bool broken_ = false;
  std::mutex running_;
};

}  // namespace multigraft
