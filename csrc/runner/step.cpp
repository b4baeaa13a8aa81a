#include "runner/step.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "require.h"

namespace multigraft {

namespace {

bool all_below(const std::vector<int>& values, int64_t limit) {
  return std::ranges::all_of(values, [&](int value) { return value >= 0 && value < limit; });
}

int target_size(const SequenceInput& input, const Model& model) {
  return input.target_vocab_size ? input.target_vocab_size : model.head().dst.width;
}

void check(const SampleSpec& spec, int vocab_size) {
  require(spec.vocab_size > 0 && spec.vocab_size <= vocab_size, "vocab_size is out of range");
  require(all_below(spec.history, vocab_size) && all_below(spec.banned, vocab_size),
          "a token id is out of range");
  for (const auto& [token, bias] : spec.logit_bias) {
    require(token >= 0 && token < vocab_size, "a token id is out of range");
    require(std::isfinite(bias), "a logit's bias is not finite");
  }
  // A NaN, or a cut above the best logit, would leave the sampler no candidate.
  const auto is_share = [](double value) { return value >= 0 && value <= 1; };
  require(is_share(spec.min_p) && is_share(spec.top_p) && is_share(spec.uniform) &&
              spec.temperature >= 0 && spec.repetition_penalty >= 0 &&
              std::isfinite(spec.frequency_penalty) && std::isfinite(spec.presence_penalty),
          "a sampling parameter is out of range");
  require(spec.allowed.empty() || spec.allowed.size() >= ceil_div(spec.vocab_size, 8),
          "the mask of allowed tokens is too short");
}

void check_images(const SequenceInput& input, const Model& model) {
  int64_t end = 0;
  for (const ImageRows& image : input.images) {
    require(model.image_width, "this model takes no images");
    require(image.width == model.image_width, "an image's embeddings have the wrong width");
    require(image.first >= end, "an image's rows are out of range or out of order");
    end = int64_t{image.first} + image.num_rows;
  }
  require(end <= std::ssize(input.tokens), "an image's rows are out of range or out of order");
  require(input.rotary_positions.empty() ||
              input.rotary_positions.size() == kRotaryAxes * input.tokens.size(),
          "expected three rotary positions for each token");
}

void check(const SequenceInput& input, const Model& model, const RunnerConfig& config) {
  const int64_t count = std::ssize(input.tokens), end = input.start + count;
  const int vocab_size = input.adapters.empty() ? model.head().dst.width : model.max_vocab_size();
  const int64_t num_tokens = int64_t{model.num_tokens} + vocab_size - model.head().dst.width;
  require(input.target_vocab_size >= 0 && input.target_vocab_size <= vocab_size,
          "target_vocab_size is out of range");
  require(!input.num_hidden || (input.num_hidden > 0 && !input.num_logit_rows()),
          "a sequence asks for both logits and hidden states");
  require(count > 0 && input.num_selected_rows() <= count, "a sequence has too few tokens");
  require(input.start >= 0 && end <= std::min(config.max_context, model.num_positions),
          "a position is out of range");
  require(input.blocks.size() == config.num_blocks.size(), "expected a table for each window");
  for (size_t table = 0; table < input.blocks.size(); ++table) {
    const std::vector<int>& blocks = input.blocks[table];
    require(end <= std::ssize(blocks) * config.block_size, "a sequence has too few blocks");
    require(all_below(blocks, config.num_blocks[table]), "a block id is out of range");
  }
  require(all_below(input.tokens, num_tokens) &&
              all_below(input.targets, target_size(input, model)),
          "a token id is out of range");
  check_adapters(input.adapters, model);
  check_images(input, model);
  for (const SampleSpec& spec : input.sample_specs) {
    check(spec, vocab_size);
    require(spec.num_logprobs == input.sample_specs[0].num_logprobs,
            "a sequence's samples differ in num_logprobs");
  }
}

void check_slots(const std::vector<SequenceInput>& batch, const Model& model, int num_slots) {
  const auto exists = [&](int slot) { return slot >= 0 && slot < num_slots; };
  std::vector<int> written;
  for (const SequenceInput& input : batch) {
    int last = input.start;
    for (const auto& [position, slot] : input.state_writes) {
      require(position > last && position - input.start <= std::ssize(input.tokens),
              "a state's position is out of range or out of order");
      require(exists(slot), "a state slot is out of range");
      written.push_back(slot);
      last = position;
    }
  }
  std::ranges::sort(written);
  require(std::ranges::adjacent_find(written) == written.end(), "a state slot is written twice");
  for (const SequenceInput& input : batch) {
    if (!model.slot_floats || !input.start) continue;
    require(exists(input.state), "a state slot is out of range");
    require(!std::ranges::binary_search(written, input.state), "a state slot is read and written");
  }
}

std::vector<uint32_t> pages_of(const std::vector<int>& blocks, int block_size, int length) {
  const int per_block = block_size / kPageTokens;
  std::vector<uint32_t> pages(ceil_div(length, kPageTokens));
  for (size_t page = 0; page < pages.size(); ++page) {
    pages[page] = blocks[page / per_block] * per_block + page % per_block;
  }
  return pages;
}

void place_images(Sequence& sequence) {
  const SequenceInput& input = *sequence.input;
  sequence.embeddings.resize(input.tokens.size());
  sequence.contexts.resize(input.tokens.size());
  std::iota(sequence.contexts.begin(), sequence.contexts.end(), input.start + 1);
  for (const auto& [first, num_rows, width, embeddings] : input.images) {
    for (int row = 0; row < num_rows; ++row) {
      sequence.embeddings[first + row] = embeddings + size_t(row) * width;
      sequence.contexts[first + row] = input.start + first + num_rows;
    }
  }
}

SequenceOutput empty_output(const SequenceInput& input, int vocab_size) {
  const auto room = [](int wanted, int most) {
    const int count = std::clamp(wanted, 0, most);
    return Scores{0, 0, std::vector<int>(count), std::vector<float>(count)};
  };
  SequenceOutput output;
  output.scores.assign(input.targets.size(), room(input.num_target_logprobs, vocab_size));
  output.tokens.assign(input.sample_specs.size(), kNoToken);
  for (const SampleSpec& spec : input.sample_specs) {
    if (spec.num_logprobs >= 0) output.scores.push_back(room(spec.num_logprobs, spec.vocab_size));
  }
  return output;
}

}  // namespace

void check_adapters(std::span<const std::pair<const Adapter*, float>> blend, const Model& model) {
  for (const auto& [adapter, strength] : blend) {
    require(adapter && &adapter->model == &model, "an adapter was prepared for another model");
    require(!std::isnan(strength), "a strength is NaN");  // NaN would break a step's sort
  }
}

Step::Step(const Model& model, const RunnerConfig& config, const std::vector<SequenceInput>& batch)
    : outputs(batch.size()), model_(model) {
  size_t num_rows = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    check(batch[i], model, config);
    num_rows += batch[i].tokens.size();
    require(num_rows <= size_t(config.max_rows), "the batch has too many tokens");
    const int size = target_size(batch[i], model);
    outputs[i] = empty_output(batch[i], size);
    outputs[i].hidden.resize(size_t(batch[i].num_hidden) * model.head().src.width);
    sequences.push_back({&batch[i], &outputs[i], 0, size, {}});
    vocab_size = std::max(vocab_size, size);
    for (const SampleSpec& spec : batch[i].sample_specs) {
      vocab_size = std::max(vocab_size, spec.vocab_size);
    }
  }
  check_slots(batch, model, config.num_slots);
  std::ranges::stable_sort(sequences, [](const Sequence& a, const Sequence& b) {
    return a.input->adapters < b.input->adapters;
  });

  slots_written.assign(num_rows, kNoSlot);
  for (Sequence& sequence : sequences) {
    const SequenceInput& input = *sequence.input;
    const int count = input.tokens.size();
    sequence.first_row = row_set.rows.size();
    for (const std::vector<int>& blocks : input.blocks) {
      sequence.pages.push_back(pages_of(blocks, config.block_size, input.start + count));
    }
    for (const auto& [position, slot] : input.state_writes) {
      slots_written[sequence.first_row + (position - input.start) - 1] = slot;
    }
    if (!input.images.empty()) place_images(sequence);
    for (int token = 0; token < count; ++token) row_set.rows.push_back({&sequence, token, 1});
  }
  group_rows();
}

std::vector<int> Step::select(int (SequenceInput::*num_kept)() const) {
  std::vector<int> places;
  row_set.rows.clear();
  for (Sequence& sequence : sequences) {
    const int count = sequence.input->tokens.size();
    for (int token = count - (sequence.input->*num_kept)(); token < count; ++token) {
      row_set.rows.push_back({&sequence, token, 1});
      places.push_back(sequence.first_row + token);
    }
    sequence.first_row = std::ssize(row_set.rows) - count;
  }
  group_rows();
  return places;
}

void Step::group_rows() {
  spans.clear();
  for (const TokenSpan& row : row_set.rows) {
    if (spans.empty() || spans.back().sequence != row.sequence ||
        row.position() % kPageTokens == 0) {
      spans.push_back(row);
    } else {
      ++spans.back().num_tokens;
    }
  }
  const int bounds[] = {0, static_cast<int>(row_set.rows.size())};
  row_set.make_segments(model_.kernels, bounds);
}

void RowSet::add_segments(int begin, int end) {
  size_t longest_blend = 0;
  for (int row = begin; row < end; ++row) {
    longest_blend = std::max(longest_blend, rows[row].sequence->input->adapters.size());
  }
  for (size_t slot = 0; slot < longest_blend; ++slot) {
    const size_t first_segment = segments.size();
    for (int row = begin; row < end; ++row) {
      const auto& blend = rows[row].sequence->input->adapters;
      if (slot >= blend.size()) continue;
      if (segments.size() == first_segment || segments.back().end != row ||
          std::pair(segments.back().adapter, segments.back().strength) != blend[slot]) {
        segments.push_back({blend[slot].first, blend[slot].second, row, row, {}});
      }
      ++segments.back().end;
    }
  }
}

void RowSet::make_segments(const Kernels& kernels, std::span<const int> bounds) {
  segments.clear();
  for (size_t i = 1; i < bounds.size(); ++i) add_segments(bounds[i - 1], bounds[i]);
  size_t bytes = 0;
  for (LoraSegment& segment : segments) {
    segment.shrunk.stride =
        round_up(size_t(segment.adapter->max_joined_rank) * kernels.narrow_bytes, kLineBytes);
    bytes += segment.shrunk.stride * (segment.end - segment.begin);
  }
  shrunk_.resize(bytes);
  char* next = shrunk_.data();
  for (LoraSegment& segment : segments) {
    segment.shrunk.data = next;
    next += segment.shrunk.stride * (segment.end - segment.begin);
  }
}

}  // namespace multigraft
