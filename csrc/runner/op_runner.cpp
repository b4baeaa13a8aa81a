#include "runner/op_runner.h"

#include <bit>
#include <cstring>

namespace multigraft {

namespace {

int widest_row(const Model& model) {
  int width = model.merge ? model.merge->src.width : 0;
  for (const AttendAll* op : model.attentions) width = std::max(width, 2 * op->padded_size);
  for (int each : model.embedding_widths) width = std::max(width, each);
  for (int each : model.norm_widths) width = std::max(width, each);
  return width;
}

int most_experts(const Model& model) {
  int count = 0;
  for (const Experts* op : model.mixtures) count = std::max(count, op->router.width);
  return count;
}

}  // namespace

OpRunner::Scratch::Scratch(const Model& model, ScoreMode mode)
    : row(widest_row(model)),
      attention(sizeof(float) * attention_scratch_floats(model.max_head_size), false),
      strip(sizeof(float) * model.max_state_depth * model.kernels.strip_columns, false),
      router(most_experts(model)),
      sampler(model.kernels, model.max_vocab_size(), mode) {}

OpRunner::OpRunner(const Model& model, int max_rows, ScoreMode mode)
    : model_(model),
      kernels_(model.kernels),
      shifts_(reinterpret_cast<float*>(arena_.take(sizeof(float) * max_rows))),
      problems_(std::max(most_experts(model), 1)),
      mode_(mode) {}

void OpRunner::use(Pool& pool) {
  while (std::ssize(scratch_) < pool.num_threads()) scratch_.emplace_back(model_, mode_);
  pool_ = &pool;
}

void OpRunner::widen(const void* narrow, int width, float* dst) const {
  if (kernels_.narrow_bytes == sizeof(float)) {
    std::memcpy(dst, narrow, sizeof(float) * width);
    return;
  }
  const auto* halves = static_cast<const uint16_t*>(narrow);
  std::transform(halves, halves + width, dst,
                 [](uint32_t half) { return std::bit_cast<float>(half << 16); });
}

}  // namespace multigraft
