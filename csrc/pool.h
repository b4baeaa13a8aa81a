// Threads that share out the tasks of one op.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "kernels.h"

namespace multigraft {

// Each thread starts on its own contiguous range of tasks, so that it can prefetch for the next
// task, and then steals from the ends of the other ranges. `run` waits for the tasks and not for
// the threads, so a thread that has lost its core holds nothing up.
class Pool {
 public:
  static constexpr int kMaxThreads = 1 << 12;

  // The caller of `run` counts as a thread. Before it sleeps, the last of the others calls
  // `idle_work` until that returns false or there are tasks.
  explicit Pool(int num_threads, std::function<bool()> idle_work = {});
  ~Pool() { stop(); }

  int num_threads() const { return static_cast<int>(shares_.size()); }
  int first_task(int thread, int num_tasks) const {
    return (int64_t{num_tasks} * thread + num_threads() - 1) / num_threads();
  }

  // Memory for a thread to prefetch whenever it has to wait. Only that thread may call this.
  void when_idle(int thread, Span ahead) { shares_[thread].ahead = ahead; }

  // Calls body(task, thread) for every task. The body must not throw.
  template <class Body>
  void run(int num_tasks, const Body& body) {
    run_erased(num_tasks, &body, [](const void* erased, int task, int thread) noexcept {
      (*static_cast<const Body*>(erased))(task, thread);
    });
  }

 private:
  using Call = void (*)(const void* body, int task, int thread) noexcept;

  struct alignas(128) Share {
    std::atomic<uint64_t> range = 0;  // the first task in the low half, the end in the high
    alignas(128) Span ahead;
  };

  // A condition to wait for: by spinning briefly, then asleep.
  class Signal {
   public:
    template <class Ready>
    void wait(const Ready& ready, Span& ahead, const std::function<bool()>* idle_work = nullptr);
    void notify();

   private:
    std::atomic<int> num_sleeping_ = 0;
    std::mutex mutex_;
    std::condition_variable wake_;
  };

  void run_erased(int num_tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  const std::function<bool()> idle_work_;
  std::vector<Share> shares_;
  alignas(128) std::atomic<uint64_t> num_runs_ = 0;
  std::atomic<bool> stopping_ = false;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> num_unfinished_ = 0;
  Signal started_, finished_;
  std::vector<std::thread> threads_;
};

}  // namespace multigraft
