// Divides the ops with recurrent state into tasks. A slot is laid out in the order of those tasks.
#include <cmath>

#include "runner/runner.h"

namespace multigraft {

namespace {

Rows rows_at(const float* first, size_t width) {
  return {reinterpret_cast<char*>(const_cast<float*>(first)), sizeof(float) * width};
}

float time_step(const Recurrence& op, int head, const float* raw) {
  const float x = raw[head] + op.time_step_biases[head];
  return x > 20 ? x : std::log1p(std::exp(x));
}

// A decay that leaves next to nothing counts as zero, since subnormal products are slow.
float decay(const Recurrence& op, int head, float time_step) {
  const float exponent = -op.decay_rates[head] * time_step;
  return exponent < -50 ? 0 : std::exp(exponent);
}

}  // namespace

void Runner::apply(const Convolve& op, Step& step) {
  constexpr int kBlockColumns = 1024;
  const int width = op.dst.width, taps = op.taps(), num_rows = step.row_set.rows.size();
  const int num_blocks = ceil_div(width, kBlockColumns);
  for_each(num_blocks * num_rows, size_t(taps) * kBlockColumns, [&](int task, int) {
    const int row = task / num_blocks, column = task % num_blocks * kBlockColumns;
    const int count = std::min(kBlockColumns, width - column), slot = step.slots_written[row];
    const TokenSpan& at = step.row_set.rows[row];
    const size_t offset = op.state_offset + size_t(column) * (taps - 1);
    const int num_past = std::max(taps - 1 - at.first_token, 0);
    const ConvolveArgs args = {
        rows_at(&op.weight[column], width),
        rows_at(state_of(*at.sequence) + offset, count).from(taps - 1 - num_past),
        rows(op.src).from(row - (taps - 1 - num_past), sizeof(float) * column),
        num_past, taps, count, &op.bias[column], op.function, rows(op.dst).row(row) + column};
    kernels_.convolve(args);
    for (int tap = 1; slot != kNoSlot && tap < taps; ++tap) {
      std::copy_n(args.input(tap), count, slots_.row(slot) + offset + (tap - 1) * count);
    }
  });
}

void Runner::apply(const DeltaRule& op, Step& step) {
  const Recurrence& heads = op.heads;
  const int depth = heads.depth, width = heads.num_groups * depth;
  const int per_group = heads.num_heads / heads.num_groups;
  const auto inverse_length = [&](const float* values) {
    return 1 / std::sqrt(kernels_.sum_squares(values, depth) + 1e-6f);
  };
  for_each(step.row_set.rows.size(), 2 * width + 64 * heads.num_heads, [&](int row, int) {
    const float *gains = rows(op.gains).row(row), *raw = rows(heads.time_steps).row(row);
    for (int group = 0, head = 0; group < heads.num_groups; ++group) {
      const float* query = rows(heads.src).row(row) + group * depth;
      const float query_factor = inverse_length(query) / std::sqrt(float(depth));
      const float key_factor = inverse_length(query + width);
      for (int i = 0; i < per_group; ++i, ++head) {
        head_steps_.row<HeadStep>(row)[head] = {decay(heads, head, time_step(heads, head, raw)),
                                                1 / (1 + std::exp(-gains[head])), key_factor,
                                                query_factor};
      }
    }
  });
  recur(heads, {.keys = width, .queries = 0, .values = 2 * width}, nullptr, kernels_.delta_rule,
        step);
}

void Runner::apply(const SelectiveScan& op, Step& step) {
  const Recurrence& heads = op.heads;
  for_each(step.row_set.rows.size(), 64 * heads.num_heads, [&](int row, int) {
    for (int head = 0; head < heads.num_heads; ++head) {
      const float free = time_step(heads, head, rows(heads.time_steps).row(row));
      const float held = std::min(std::max(free, op.min_time_step), op.max_time_step);
      head_steps_.row<HeadStep>(row)[head] = {decay(heads, head, held), held, 1, 1};
    }
  });
  const int keys = heads.dst.width, queries = keys + heads.num_groups * heads.depth;
  recur(heads, {keys, queries, 0}, op.skips.data(), kernels_.selective_scan, step);
}

// A task is one strip of one head, through all of one sequence's tokens.
void Runner::recur(const Recurrence& op, HeadColumns columns, const float* skips,
                   void (*kernel)(const RecurrenceArgs&), const Step& step) {
  const int most = kernels_.strip_columns, per_head = ceil_div(op.head_size, most);
  const int num_strips = op.num_heads * per_head, per_group = op.num_heads / op.num_groups;
  pool_->run(step.sequences.size() * num_strips, [&](int task, int thread) {
    const Sequence& sequence = step.sequences[task / num_strips];
    const int head = task % num_strips / per_head, first = task % per_head * most;
    const int row = sequence.first_row, column = head * op.head_size + first;
    const int group_column = head / per_group * op.depth;
    const size_t offset = op.state_offset + head * op.head_floats() + size_t(first) * op.depth;
    const auto src = [&](int at) { return rows(op.src).from(row, sizeof(float) * at); };
    kernel({src(columns.keys + group_column), src(columns.queries + group_column),
            src(columns.values + column), rows(op.dst).from(row, sizeof(float) * column),
            head_steps_.from(row, sizeof(HeadStep) * head),
            static_cast<int>(sequence.input->tokens.size()), op.depth,
            std::min(most, op.head_size - first), skips ? skips[head] : 0,
            state_of(sequence) + offset, &step.slots_written[row],
            slots_.from(0, sizeof(float) * offset), scratch_[thread].strip.data<float>()});
  });
}

}  // namespace multigraft
