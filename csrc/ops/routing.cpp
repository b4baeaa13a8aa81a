#include "ops/routing.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace multigraft {

namespace {

// Lists the indices of the `wanted` largest values, best first, and the lower first among equals.
void find_best(const float* values, int count, int wanted, int* best) {
  for (int i = 0; i < count; ++i) {
    int place = std::min(i, wanted);
    for (; place > 0 && values[i] > values[best[place - 1]]; --place) {
      if (place < wanted) best[place] = best[place - 1];
    }
    if (place < wanted) best[place] = i;
  }
}

}  // namespace

void Router::choose(const Routing& routing, const float* logits, int count, Choice* choices) {
  float total = routing.sigmoid;  // what the scores are yet to be divided by
  if (routing.sigmoid) {
    for (int i = 0; i < count; ++i) total += 0 * (scores_[i] = 1 / (1 + std::exp(-logits[i])));
  } else {
    const float max = *std::max_element(logits, logits + count);
    for (int i = 0; i < count; ++i) total += scores_[i] = std::exp(logits[i] - max);
  }
  const std::vector<float>& bias = routing.choice_bias;
  for (int i = 0; i < count; ++i) {
    merits_[i] = bias.empty() ? scores_[i] : scores_[i] / total + bias[i];
  }
  if (routing.top_groups < routing.num_groups) keep_best_groups(routing, count);
  find_best(merits_.data(), count, routing.top_k, best_.data());

  float chosen = 0;
  for (int k = 0; k < routing.top_k; ++k) chosen += scores_[best_[k]];
  const float divisor = routing.normalize ? chosen + routing.eps * total : total;
  for (int k = 0; k < routing.top_k; ++k) {
    const int expert = best_[k];
    const float own = routing.expert_scales.empty() ? 1 : routing.expert_scales[expert];
    choices[k] = {expert, scores_[expert] / divisor * routing.scale * own};
  }
}

void Router::keep_best_groups(const Routing& routing, int count) {
  const int size = count / routing.num_groups;
  for (int group = 0; group < routing.num_groups; ++group) {
    const float* merits = &merits_[group * size];
    int two[2] = {};
    find_best(merits, size, 2, two);
    group_merits_[group] = merits[two[0]] + (size > 1 ? merits[two[1]] : 0);
  }
  find_best(group_merits_.data(), routing.num_groups, routing.num_groups, best_.data());
  for (int rank = routing.top_groups; rank < routing.num_groups; ++rank) {
    std::fill_n(&merits_[best_[rank] * size], size, -INFINITY);
  }
}

void Dispatch::sort(int num_experts, int top_k) {
  next_.assign(num_experts, 0);
  for (const Choice& choice : choices) ++next_[choice.expert];
  experts.clear();
  bounds.assign(1, 0);
  for (int expert = 0; expert < num_experts; ++expert) {
    const int count = std::exchange(next_[expert], bounds.back());
    if (!count) continue;
    experts.push_back(expert);
    bounds.push_back(bounds.back() + count);
  }
  rows.resize(choices.size());
  shares.resize(choices.size());
  for (size_t i = 0; i < choices.size(); ++i) {
    const int place = next_[choices[i].expert]++;
    rows[place] = i / top_k;
    shares[place] = choices[i].share;
  }
}

}  // namespace multigraft
