// Runs a model's ops over a batch. It owns the cache, the activations and the threads.
#pragma once

#include <sys/types.h>

#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "model.h"
#include "pool.h"
#include "sampler.h"
#include "step.h"

namespace multigraft {

class Runner {
 public:
  Runner(const Model& model, const Limits& limits, int num_threads, ScoreMode mode);
  ~Runner();

  std::vector<Outcome> run(const std::vector<Work>& batch);

 private:
  static constexpr int kTaskRows = 96;    // the most in one task of a product
  static constexpr int kLogitRows = 96;  // the most whose logits exist at once

  struct Scratch {
    Scratch(const Model& model, const Limits& limits, ScoreMode mode);

    alignas(kLineBytes) float sums[kTaskRows * kPanelColumns];
    Mapping attention;
    Sampler sampler;
  };

  void apply(const Embed& op, Step& step);
  void apply(const Angles& op, Step& step);
  void apply(const Norm& op, Step& step);
  void apply(const Linear& op, Step& step);
  void apply(const Rope& op, Step& step);
  void apply(const Attend& op, Step& step);
  void apply(const Activate& op, Step& step);
  void apply(const Select& op, Step& step);
  void finish(const Linear& head, Step& step);

  // Rows from `begin` to `end` of the op's source go to `dst`, from its first row on.
  void multiply(const Linear& op, const Step& step, int begin, int end, Rows dst);
  void shrink(const Linear& op, const Step& step, int begin, int end);
  void expand(const Linear& op, const Linear::Slice& slice, const Step& step, int begin, int end,
              float* sums) const;

  // Calls body(i) for each i below `count`, on other threads only where that repays the handover.
  template <class Body>
  void for_each(int count, size_t values_each, const Body& body) {
    constexpr size_t kTaskValues = 8192;
    const int per_task = ceil_div(kTaskValues, values_each);
    pool_->run(ceil_div(count, per_task), [&](int task, int) {
      for (int i = task * per_task; i < std::min(count, (task + 1) * per_task); ++i) body(i);
    });
  }

  Rows rows(const Buffer& buffer) const { return buffers_[buffer.index]; }

  const Model& model_;
  const Kernels& kernels_;
  const Limits limits_;
  Mapping cache_;
  Arena arena_{16 << 20};
  std::vector<Rows> buffers_;
  Rows logits_;
  std::deque<Scratch> scratch_;  // one for each thread
  std::unique_ptr<Pool> pool_;
  std::mutex running_;
  const pid_t process_;
};

}  // namespace multigraft
