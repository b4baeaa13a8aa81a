// The ops that turn each row into another, with no GEMM and no cache.
#include <cmath>

#include "runner/op_runner.h"

namespace multigraft {

void OpRunner::apply(const Embed& op, const RowSet& row_set) {
  for_each(row_set.rows.size(), 16 * op.dst.width, [&](int row, int thread) {
    const TokenSpan& at = row_set.rows[row];
    const SequenceInput& input = *at.sequence->input;
    const auto look_up = [&](const Matrix& table, int site, int index, float* dst) {
      std::fill_n(dst, op.dst.width, 0.f);
      if (index < table.outputs()) {
        table.add_output(kernels_, index, 1, dst);
        if (site == op.index && op.centre) op.centre->add_output(kernels_, 0, 1, dst);
      }
      for (const auto& [adapter, strength] : input.adapters) {
        if (!adapter->embeddings.empty()) {
          adapter->embeddings[site].apply(kernels_, index, strength, dst);
        }
      }
    };
    float *dst = rows(op.dst).row(row), *place = scratch_[thread].row.data();
    const std::vector<const float*>& embeddings = at.sequence->embeddings;
    if (op.takes_images && !embeddings.empty() && embeddings[at.first_token]) {
      std::copy_n(embeddings[at.first_token], op.dst.width, dst);
      return;
    }
    look_up(op.tokens, op.index, input.tokens[at.first_token], dst);
    for (int i = 0; i < op.dst.width; ++i) dst[i] *= op.scale;
    if (!op.positions) return;
    look_up(*op.positions, op.index + 1, at.position(), place);
    for (int i = 0; i < op.dst.width; ++i) dst[i] += place[i];
  });
}

void OpRunner::apply(const Angles& op, const RowSet& row_set) {
  const size_t num_pairs = op.frequencies.size();
  for_each(row_set.rows.size(), 32 * op.dst.width, [&](int row, int) {
    float* dst = rows(op.dst).row(row);
    for (size_t i = 0; i < num_pairs; ++i) {
      const int axis = op.axes.empty() ? 0 : op.axes[i];
      // Rounded to float32, as it was in training.
      const float angle = row_set.rows[row].rotary_position(axis) * op.frequencies[i];
      dst[i] = op.magnitude * std::cos(angle);
      dst[num_pairs + i] = op.magnitude * std::sin(angle);
    }
  });
}

void OpRunner::apply(const Norm& op, const RowSet& row_set) {
  const int width = op.weight.size();
  for_each(row_set.rows.size(), op.count * op.size, [&](int row, int thread) {
    const float *weight = op.weight.data(), *bias = op.bias.empty() ? nullptr : op.bias.data();
    for (const auto& [adapter, strength] : row_set.rows[row].sequence->input->adapters) {
      if (adapter->norms.empty()) continue;
      const NormLora& lora = adapter->norms[op.index];
      if (!lora.weight.empty()) weight = lora.weight.data();
      if (lora.bias.empty()) continue;
      float* sum = scratch_[thread].row.data();
      for (int i = 0; i < width; ++i) sum[i] = (bias ? bias[i] : 0) + strength * lora.bias[i];
      bias = sum;
    }
    for (int i = 0, column = op.column; i < op.count; ++i, column += op.size) {
      const int first = width == op.size ? 0 : i * op.size;
      kernels_.norm({rows(op.src).row(row) + column, op.size, weight + first,
                     bias ? bias + first : nullptr, op.eps, op.centred, op.dst.narrow,
                     op.accumulate, rows(op.dst).from(row, column * value_bytes(op.dst)).data});
    }
  });
}

void OpRunner::apply(const Rope& op, const RowSet& row_set) {
  const int size = op.head_size / op.num_sections, half = op.angles.width / 2;
  const int num_pairs = half / op.num_sections;
  for_each(row_set.rows.size(), op.qkv.width, [&](int row, int) {
    for (int section = 0; section < op.num_sections; ++section) {
      const float* cosines = rows(op.angles).row(row) + section * num_pairs;
      kernels_.rope(rows(op.qkv).row(row) + section * size, op.num_heads, op.head_size, cosines,
                    cosines + half, num_pairs);
    }
  });
}

void OpRunner::apply(const Activate& op, const RowSet& row_set) {
  if (op.fused) return;
  for_each(row_set.rows.size(), op.src.width, [&](int row, int) {
    const Rows src = rows(op.src).from(row), second_half = src.from(0, 4 * op.dst.width);
    kernels_.activate(src, op.src.width == op.dst.width ? Rows{} : second_half, 1, op.dst.width,
                      op.function, rows(op.dst).from(row));
  });
}

void OpRunner::apply(const Gather& op, const RowSet& row_set) {
  for_each(row_set.rows.size(), op.dst.width, [&](int row, int) {
    char* dst = rows(op.dst).row<char>(row);
    for (const Columns& part : op.parts) {
      kernels_.copy(rows(part).row(row), part.width, op.dst.narrow, dst);
      dst += part.width * value_bytes(op.dst);
    }
  });
}

void OpRunner::apply(const Gate& op, const RowSet& row_set) {
  for_each(row_set.rows.size(), op.dst.width, [&](int row, int) {
    kernels_.gate({rows(op.src).row(row), rows(op.gate).row(row), rows(op.dst).row(row),
                   op.dst.width, op.dst.width / op.gate.width, op.function, op.src.buffer.narrow,
                   op.dst.narrow, op.accumulate});
  });
}

void OpRunner::apply(const Scale& op, const RowSet& row_set) {
  for_each(row_set.rows.size(), op.columns.width, [&](int row, int) {
    const float periods = row_set.rows[row].position() / op.period;
    const float factor = op.factor * (1 + op.beta * std::log1p(periods));
    float* values = rows(op.columns).row(row);
    for (int i = 0; i < op.columns.width; ++i) values[i] *= factor;
  });
}

void OpRunner::apply(const Clamp& op, const RowSet& row_set) {
  for_each(row_set.rows.size(), op.src.width, [&](int row, int) {
    kernels_.clamp(rows(op.src).row(row), op.src.width, op.low, op.high, op.dst.narrow,
                   rows(op.dst).row(row));
  });
}

void OpRunner::apply(const Standardize& op, const RowSet& row_set) {
  for_each(row_set.rows.size(), op.buffer.width, [&](int row, int) {
    float* values = rows(op.buffer).row(row);
    for (int i = 0; i < op.buffer.width; ++i) {
      values[i] = (values[i] * op.factor - op.mean[i]) * op.scale[i];
    }
  });
}

}  // namespace multigraft
