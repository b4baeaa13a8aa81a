// Chooses each row's experts, and sorts those choices by expert.
#pragma once

#include <vector>

#include "model/ops.h"

namespace multigraft {

struct Choice {
  int expert;
  float share;
};

// One thread's memory for routing.
class Router {
 public:
  explicit Router(int count)  // the most experts
      : scores_(count), merits_(count), group_merits_(count), best_(count) {}

  // Gives `top_k` different experts, whatever the logits. A NaN spreads to all their shares.
  void choose(const Routing& routing, const float* logits, int count, Choice* choices);

 private:
  void keep_best_groups(const Routing& routing, int count);

  std::vector<float> scores_, merits_, group_merits_;
  std::vector<int> best_;
};

// The choices of all rows, in the order of their experts and then of their rows.
class Dispatch {
 public:
  void sort(int num_experts, int top_k);

  std::vector<Choice> choices;  // what `sort` reads: `top_k` for each row
  std::vector<int> experts;     // that any row chose
  std::vector<int> bounds;      // where each of those begins below, and then the end
  std::vector<int> rows;
  std::vector<float> shares;

 private:
  std::vector<int> next_;
};

}  // namespace multigraft
