#include "runner/runner.h"

#include <unistd.h>

#include <cstring>

#include "require.h"

namespace multigraft {

namespace {

const RunnerConfig& checked(const RunnerConfig& config, const Model& model) {
  require(!model.is_tower, "a tower runs no step");
  require(config.max_rows > 0 && config.max_context > 0 && config.max_context <= 1 << 30 &&
              config.block_size > 0 && config.block_size % kPageTokens == 0 &&
              config.num_blocks.size() == model.page_words.size() && config.num_slots >= 0,
          "a limit is out of range");
  require(model.slot_floats <= INT32_MAX, "a state slot is too large");
  return config;
}

size_t cache_bytes(int num_blocks, int block_size, size_t page_words) {
  require(num_blocks > 0, "a limit is out of range");
  const size_t num_pages = size_t(num_blocks) * (block_size / kPageTokens);
  require(num_pages <= INT32_MAX && page_words <= INT32_MAX, "the cache is too large");
  return round_up(num_pages, kSlabPages) * page_words * sizeof(Word);
}

}  // namespace

Runner::Runner(const Model& model, const RunnerConfig& config, int num_threads, ScoreMode mode)
    : OpRunner(model, checked(config, model).max_rows, mode),
      config_(config),
      states_(sizeof(float) * model.slot_floats * (size_t(config.num_slots) + 1)),
      slots_{states_.data(), sizeof(float) * model.slot_floats},
      logits_(kLogitRows * logits_stride(model.max_vocab_size())),
      process_(getpid()) {
  for (size_t table = 0; table < model.page_words.size(); ++table) {
    caches_.emplace_back(
        cache_bytes(config.num_blocks[table], config.block_size, model.page_words[table]));
  }
  for (const Buffer& buffer : model.buffers) {
    buffers_.push_back(take_rows(config.max_rows, buffer.width * value_bytes(buffer)));
  }
  head_steps_ = take_rows(config.max_rows, sizeof(HeadStep) * model.max_state_heads);

  size_t top_k = 0;
  int expert_inputs = 0, inner_size = 0;
  for (const Experts* op : model.mixtures) {
    top_k = std::max<size_t>(top_k, op->routing.top_k);
    expert_inputs = std::max(expert_inputs, op->src.width);
    inner_size = std::max(inner_size, op->inner_size());
  }
  const size_t num_choices = top_k * config.max_rows;
  require(num_choices <= INT32_MAX, "a limit is out of range");
  gathered_ = take_rows(num_choices, expert_inputs * kernels_.narrow_bytes);
  activated_ = take_rows(num_choices, inner_size * kernels_.narrow_bytes);

  int widest = std::max(expert_inputs, inner_size);
  for (const Linear* op : model.linears) widest = std::max(widest, op->src.width);
  const size_t most_pitch = std::max<size_t>(config.max_rows, num_choices) | 1;
  quantized_ = take_rows(model.max_input_orders,
                         sizeof(QuantizedBlock) * most_pitch * ceil_div(widest, kBlockValues));
  threads_ = std::make_unique<Pool>(num_threads, [this] {
    return std::ranges::any_of(caches_, &GrowingMapping::commit_ahead) || states_.commit_ahead();
  });
  use(*threads_);
}

size_t Runner::logits_stride(int vocab_size) {
  return stride_of(sizeof(float) * round_up(vocab_size, kPanelColumns));
}

Runner::~Runner() {
  // A forked child has none of the pool's threads, and joining them would hang.
  if (getpid() != process_) static_cast<void>(threads_.release());
}

std::vector<SequenceOutput> Runner::run(const std::vector<SequenceInput>& batch) {
  require(getpid() == process_, "a runner does not survive a fork");
  const std::lock_guard lock(running_);
  Step step(model_, config_, batch);
  note_use(step);
  for (size_t i = 0; i + 1 < model_.ops.size() && !step.row_set.rows.empty(); ++i) {
    std::visit([&](const auto& op) { apply(op, step); }, model_.ops[i]);
  }
  take_hidden(model_.head().src, step);
  finish(model_.head(), step);
  return std::move(step.outputs);
}

void Runner::encode(Encoding& encoding, int stage, int begin, int end) {
  require(getpid() == process_, "a runner does not survive a fork");
  const std::lock_guard lock(running_);
  encoding.run(*pool_, stage, begin, end);
}

void Runner::note_use(const Step& step) {
  for (const Sequence& sequence : step.sequences) {
    for (size_t table = 0; table < caches_.size(); ++table) {
      const size_t num_pages = round_up(sequence.pages[table].back() + 1, kSlabPages);
      caches_[table].note_use(sizeof(Word) * model_.page_words[table] * num_pages);
    }
    for (const auto& [_, slot] : sequence.input->state_writes) {
      states_.note_use(slots_.stride * (slot + 1));
    }
  }
}

void Runner::apply(const Select& op, Step& step) {
  for (const Buffer& buffer : op.buffers) {
    for_each(step.row_set.rows.size(), buffer.width, [&](int row, int) {
      if (!kernels_.is_finite(rows(buffer).row(row), buffer.width, buffer.narrow)) {
        step.fail(*step.row_set.rows[row].sequence);
      }
    });
  }
  const std::vector<int> places = step.select(&SequenceInput::num_selected_rows);
  for (const Buffer& buffer : op.buffers) compact(buffer, places);
}

void Runner::compact(const Buffer& buffer, std::span<const int> places) {
  const Rows all = rows(buffer);
  for (size_t row = 0; row < places.size(); ++row) {
    std::memmove(all.row(row), all.row(places[row]), all.stride);
  }
}

void Runner::take_hidden(const Buffer& hidden, Step& step) {
  const auto wants_hidden = [](const Sequence& each) { return each.input->num_hidden > 0; };
  if (std::ranges::none_of(step.sequences, wants_hidden)) return;
  for_each(step.row_set.rows.size(), hidden.width, [&](int row, int) {
    const TokenSpan& span = step.row_set.rows[row];
    const SequenceInput& input = *span.sequence->input;
    if (!input.num_hidden) return;
    const size_t index = span.first_token + input.num_hidden - input.tokens.size();
    float* values = &span.sequence->output->hidden[index * hidden.width];
    widen(rows(hidden).row(row), hidden.width, values);
    if (!kernels_.is_finite(values, hidden.width, false)) step.fail(*span.sequence);
  });
  compact(hidden, step.select(&SequenceInput::num_logit_rows));
}

void Runner::finish(const Linear& head, Step& step) {
  const int num_slices = head.grows ? ceil_div(step.vocab_size, kPanelColumns) : head.slices.size();
  const Rows all_logits = {logits_.data(),
                           logits_stride(std::max(step.vocab_size, head.dst.width))};
  for (int begin = 0, end; begin < std::ssize(step.row_set.rows); begin = end) {
    const int rows_left = step.row_set.rows.size() - begin;
    end = begin + ceil_div(rows_left, ceil_div(rows_left, kLogitRows));
    multiply(head, num_slices, step.row_set, begin, end, all_logits);
    pool_->run(end - begin, [&](int task, int thread) {
      const TokenSpan& row = step.row_set.rows[begin + task];
      const SequenceInput& input = *row.sequence->input;
      SequenceOutput& output = *row.sequence->output;
      Sampler& sampler = scratch_[thread].sampler;
      float* logits = all_logits.row(task);
      const size_t index = row.first_token + input.num_logit_rows() - input.tokens.size();
      Scores* scores = index < output.scores.size() ? &output.scores[index] : nullptr;
      const int sample = index - input.targets.size();
      const int count =
          sample < 0 ? row.sequence->target_vocab_size : input.sample_specs[sample].vocab_size;
      if (!kernels_.is_finite(logits, count, false)) {
        step.fail(*row.sequence);
      } else if (sample < 0) {
        sampler.score(logits, count, input.targets[index], *scores);
      } else {
        output.tokens[sample] = sampler.sample(logits, input.sample_specs[sample], scores);
      }
    });
  }
}

}  // namespace multigraft
