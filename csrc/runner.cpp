#include "runner.h"

#include <unistd.h>

#include <cmath>
#include <cstring>

#include "require.h"

namespace multigraft {

namespace {

size_t cache_bytes(const Model& model, const Limits& limits) {
  require(limits.max_rows > 0 && limits.max_context > 0 && limits.max_context <= 1 << 30 &&
              limits.num_blocks > 0 && limits.block_size > 0 &&
              limits.block_size % kPageTokens == 0,
          "a limit is out of range");
  const size_t num_pages = size_t(limits.num_blocks) * (limits.block_size / kPageTokens);
  require(num_pages <= INT32_MAX && model.page_words <= INT32_MAX, "the cache is too large");
  return num_pages * model.page_words * sizeof(Word);
}

}  // namespace

Runner::Scratch::Scratch(const Model& model, const Limits& limits, ScoreMode mode)
    : attention(sizeof(float) * attention_scratch_floats(limits.max_context, model.max_head_size),
                false),
      sampler(model.kernels, model.head().dst.width, mode) {}

Runner::Runner(const Model& model, const Limits& limits, int num_threads, ScoreMode mode)
    : model_(model),
      kernels_(model.kernels),
      limits_(limits),
      cache_(cache_bytes(model, limits)),
      process_(getpid()) {
  require(num_threads > 0, "num_threads must be positive");
  const auto allocate = [&](const Buffer& buffer, size_t num_rows) {
    const size_t bytes = size_t(buffer.width) * (buffer.narrow ? kernels_.narrow_bytes : 4);
    // An odd number of lines keeps a tile's rows in different sets of the cache.
    const size_t stride = (ceil_div(bytes, kLineBytes) | 1) * kLineBytes;
    return Rows{arena_.take(stride * num_rows), stride};
  };
  for (const Buffer& buffer : model.buffers) buffers_.push_back(allocate(buffer, limits.max_rows));
  logits_ = allocate(model.head().dst, kLogitRows);
  for (int thread = 0; thread < num_threads; ++thread) scratch_.emplace_back(model, limits, mode);
  pool_ = std::make_unique<Pool>(num_threads);
}

Runner::~Runner() {
  // A forked child has none of the pool's threads, and joining them would hang.
  if (getpid() != process_) static_cast<void>(pool_.release());
}

std::vector<Outcome> Runner::run(const std::vector<Work>& batch) {
  require(getpid() == process_, "a runner does not survive a fork");
  const std::lock_guard lock(running_);
  Step step(model_, limits_, batch);
  for (size_t i = 0; i + 1 < model_.ops.size() && !step.rows.empty(); ++i) {
    std::visit([&](const auto& op) { apply(op, step); }, model_.ops[i]);
  }
  finish(model_.head(), step);
  return std::move(step.outcomes);
}

void Runner::apply(const Embed& op, Step& step) {
  for_each(step.rows.size(), 16 * op.dst.width, [&](int row) {
    const Stretch& at = step.rows[row];
    float* dst = rows(op.dst).row(row);
    std::fill_n(dst, op.dst.width, 0.f);
    op.tokens.add_output(kernels_, at.sequence->work->tokens[at.first_token], dst);
    if (op.positions) op.positions->add_output(kernels_, at.position(), dst);
  });
}

void Runner::apply(const Angles& op, Step& step) {
  const size_t num_pairs = op.frequencies.size();
  for_each(step.rows.size(), 32 * op.dst.width, [&](int row) {
    float* dst = rows(op.dst).row(row);
    for (size_t i = 0; i < num_pairs; ++i) {
      // Rounded to float32, as it was in training.
      const float angle = step.rows[row].position() * op.frequencies[i];
      dst[i] = op.magnitude * std::cos(angle);
      dst[num_pairs + i] = op.magnitude * std::sin(angle);
    }
  });
}

void Runner::apply(const Norm& op, Step& step) {
  for_each(step.rows.size(), op.src.width, [&](int row) {
    kernels_.norm(rows(op.src).row(row), op.src.width, op.weight.data(),
                  op.bias.empty() ? nullptr : op.bias.data(), op.eps, op.centred,
                  rows(op.dst).row(row));
  });
}

void Runner::apply(const Linear& op, Step& step) {
  multiply(op, step, 0, step.rows.size(), rows(op.dst));
}

void Runner::apply(const Rope& op, Step& step) {
  for_each(step.rows.size(), op.qkv.width, [&](int row) {
    kernels_.rope(rows(op.qkv).row(row), op.num_heads, op.head_size, rows(op.angles).row(row),
                  op.angles.width / 2);
  });
}

void Runner::apply(const Activate& op, Step& step) {
  for_each(step.rows.size(), op.src.width, [&](int row) {
    kernels_.activate(rows(op.src).row(row), op.dst.width, op.function,
                      op.src.width != op.dst.width, rows(op.dst).row(row));
  });
}

void Runner::apply(const Select& op, Step& step) {
  for (const Buffer& buffer : op.buffers) {
    for_each(step.rows.size(), buffer.width, [&](int row) {
      if (!kernels_.is_finite(rows(buffer).row(row), buffer.width, buffer.narrow)) {
        step.fail(*step.rows[row].sequence);
      }
    });
  }
  step.select();
  for (const Buffer& buffer : op.buffers) {
    const Rows all = rows(buffer);
    for (size_t row = 0; row < step.rows.size(); ++row) {
      std::memmove(all.row(row), all.row(step.rows[row].first_row()), all.stride);
    }
  }
}

void Runner::finish(const Linear& head, Step& step) {
  for (int begin = 0, end; begin < std::ssize(step.rows); begin = end) {
    const int rows_left = step.rows.size() - begin;
    end = begin + ceil_div(rows_left, ceil_div(rows_left, kLogitRows));
    multiply(head, step, begin, end, logits_);
    pool_->run(end - begin, [&](int task, int thread) {
      const Stretch& row = step.rows[begin + task];
      const Work& work = *row.sequence->work;
      Outcome& outcome = *row.sequence->outcome;
      Sampler& sampler = scratch_[thread].sampler;
      float* logits = logits_.row(task);
      const size_t index = row.first_token + work.num_logit_rows() - work.tokens.size();
      Scores* scores = index < outcome.scores.size() ? &outcome.scores[index] : nullptr;
      if (!kernels_.is_finite(logits, head.dst.width, false)) {
        step.fail(*row.sequence);
      } else if (index < work.targets.size()) {
        sampler.score(logits, head.dst.width, work.targets[index], *scores);
      } else {
        outcome.token = sampler.draw(logits, *work.draw, scores);
      }
    });
  }
}

}  // namespace multigraft
