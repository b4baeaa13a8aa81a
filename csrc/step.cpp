#include "step.h"

#include <algorithm>
#include <cmath>

#include "require.h"

namespace multigraft {

namespace {

bool all_below(const std::vector<int>& values, int64_t limit) {
  return std::ranges::all_of(values, [&](int value) { return value >= 0 && value < limit; });
}

int target_size(const Work& work, const Model& model) {
  return work.target_vocab_size ? work.target_vocab_size : model.head().dst.width;
}

void check(const Draw& draw, int vocab_size) {
  require(draw.vocab_size > 0 && draw.vocab_size <= vocab_size, "vocab_size is out of range");
  require(all_below(draw.history, vocab_size) && all_below(draw.banned, vocab_size),
          "a token id is out of range");
  for (const auto& [token, bias] : draw.logit_bias) {
    require(token >= 0 && token < vocab_size, "a token id is out of range");
    require(std::isfinite(bias), "a logit's bias is not finite");
  }
  // A NaN, or a cut above the best logit, would leave the sampler no candidate.
  const auto is_share = [](double value) { return value >= 0 && value <= 1; };
  require(is_share(draw.min_p) && is_share(draw.top_p) && is_share(draw.uniform) &&
              draw.temperature >= 0 && draw.repetition_penalty >= 0 &&
              std::isfinite(draw.frequency_penalty) && std::isfinite(draw.presence_penalty),
          "a sampling parameter is out of range");
  require(draw.allowed.empty() || draw.allowed.size() >= ceil_div(draw.vocab_size, 8),
          "the mask of allowed tokens is too short");
}

void check(const Work& work, const Model& model, const Limits& limits) {
  const int64_t count = std::ssize(work.tokens), end = work.start + count;
  const int vocab_size = work.adapters.empty() ? model.head().dst.width : model.max_vocab_size();
  const int64_t num_tokens = int64_t{model.num_tokens} + vocab_size - model.head().dst.width;
  require(work.target_vocab_size >= 0 && work.target_vocab_size <= vocab_size,
          "target_vocab_size is out of range");
  require(count > 0 && work.num_logit_rows() <= count, "a work has too few tokens");
  require(work.start >= 0 && end <= std::min(limits.max_context, model.num_positions),
          "a position is out of range");
  require(end <= std::ssize(work.blocks) * limits.block_size, "a work has too few blocks");
  require(all_below(work.blocks, limits.num_blocks), "a block id is out of range");
  require(all_below(work.tokens, num_tokens) && all_below(work.targets, target_size(work, model)),
          "a token id is out of range");
  for (const auto& [adapter, strength] : work.adapters) {
    require(adapter && &adapter->model == &model, "an adapter was prepared for another model");
    require(!std::isnan(strength), "a strength is NaN");  // which has no place in a sort
  }
  if (work.draw) check(*work.draw, vocab_size);
}

Outcome empty_outcome(const Work& work, int vocab_size) {
  const auto room = [](int wanted, int most) {
    const int count = std::clamp(wanted, 0, most);
    return Scores{0, 0, std::vector<int>(count), std::vector<float>(count)};
  };
  Outcome outcome;
  outcome.scores.assign(work.targets.size(), room(work.num_target_logprobs, vocab_size));
  if (work.draw && work.draw->num_logprobs >= 0) {
    outcome.scores.push_back(room(work.draw->num_logprobs, work.draw->vocab_size));
  }
  return outcome;
}

}  // namespace

Step::Step(const Model& model, const Limits& limits, const std::vector<Work>& batch)
    : outcomes(batch.size()), model_(model) {
  size_t num_rows = 0;
  for (size_t i = 0; i < batch.size(); ++i) {
    check(batch[i], model, limits);
    num_rows += batch[i].tokens.size();
    require(num_rows <= size_t(limits.max_rows), "the batch has too many tokens");
    const int size = target_size(batch[i], model);
    outcomes[i] = empty_outcome(batch[i], size);
    sequences.push_back({&batch[i], &outcomes[i], 0, size, {}});
    vocab_size = std::max({vocab_size, size, batch[i].draw ? batch[i].draw->vocab_size : 0});
  }
  std::ranges::stable_sort(sequences, [](const Sequence& a, const Sequence& b) {
    return a.work->adapters < b.work->adapters;
  });

  const int pages_per_block = limits.block_size / kPageTokens;
  for (Sequence& sequence : sequences) {
    const Work& work = *sequence.work;
    const int count = work.tokens.size();
    sequence.first_row = lineup.rows.size();
    sequence.pages.resize(ceil_div(work.start + count, kPageTokens));
    for (size_t page = 0; page < sequence.pages.size(); ++page) {
      sequence.pages[page] =
          work.blocks[page / pages_per_block] * pages_per_block + page % pages_per_block;
    }
    for (int token = 0; token < count; ++token) {
      lineup.rows.push_back({&sequence, token, 1});
      if (token == 0 || (work.start + token) % kPageTokens == 0) {
        stretches.push_back({&sequence, token, 0});
      }
      ++stretches.back().num_tokens;
    }
  }
  lineup.make_groups(model.kernels);
}

void Step::select() {
  std::erase_if(lineup.rows, [](const Stretch& row) {
    const Work& work = *row.sequence->work;
    return row.first_token + work.num_logit_rows() < std::ssize(work.tokens);
  });
  lineup.make_groups(model_.kernels);
}

void Lineup::make_groups(const Kernels& kernels) {
  size_t longest_blend = 0;
  for (const Stretch& row : rows) {
    longest_blend = std::max(longest_blend, row.sequence->work->adapters.size());
  }
  groups.clear();
  for (size_t slot = 0; slot < longest_blend; ++slot) {
    const size_t first_group = groups.size();
    for (int row = 0; row < std::ssize(rows); ++row) {
      const auto& blend = rows[row].sequence->work->adapters;
      if (slot >= blend.size()) continue;
      if (groups.size() == first_group || groups.back().end != row ||
          std::pair(groups.back().adapter, groups.back().strength) != blend[slot]) {
        groups.push_back({blend[slot].first, blend[slot].second, row, row, {}});
      }
      ++groups.back().end;
    }
  }

  size_t bytes = 0;
  for (Group& group : groups) {
    group.shrunk.stride =
        round_up(size_t(group.adapter->max_joined_rank) * kernels.narrow_bytes, kLineBytes);
    bytes += group.shrunk.stride * (group.end - group.begin);
  }
  shrunk_.resize(bytes);
  char* next = shrunk_.data();
  for (Group& group : groups) {
    group.shrunk.data = next;
    next += group.shrunk.stride * (group.end - group.begin);
  }
}

}  // namespace multigraft
