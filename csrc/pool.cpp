#include "pool.h"

#include <chrono>

#include "require.h"

namespace multigraft {

namespace {

using namespace std::chrono_literals;

constexpr int kIdleBytes = 8 * kLineBytes;  // prefetched between two polls
constexpr auto kSpinTime = 20us;
constexpr auto kYieldTime = 300us;  // long enough to bridge the gap between two steps

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the first or the last task of a range. Returns -1 if there is none.
int claim(std::atomic<uint64_t>& range, bool first) {
  uint64_t seen = range.load();
  while (true) {
    const uint32_t begin = seen, end = seen >> 32;
    if (begin >= end) return -1;
    if (range.compare_exchange_weak(seen, first ? seen + 1 : seen - (uint64_t{1} << 32))) {
      return first ? begin : end - 1;
    }
  }
}

}  // namespace

template <class Ready>
void Pool::Signal::wait(const Ready& ready, Span& ahead, const std::function<bool()>* idle_work) {
  if (ready()) return;
  using Clock = std::chrono::steady_clock;
  const auto start = Clock::now();
  for (auto waited = 0ns; waited < kYieldTime; waited = Clock::now() - start) {
    if (waited > kSpinTime) std::this_thread::yield();
    for (int spin = 0; spin < 32; ++spin) {
      if (ready()) return;
      if (ahead.bytes < kIdleBytes) relax();
      for (int at = 0; at < kIdleBytes && ahead.bytes >= kLineBytes; at += kLineBytes) {
        __builtin_prefetch(ahead.data, 0, 2);
        ahead = {ahead.data + kLineBytes, ahead.bytes - kLineBytes};
      }
    }
  }
  while (idle_work && !ready() && (*idle_work)()) continue;
  std::unique_lock lock(mutex_);
  ++num_sleeping_;
  wake_.wait(lock, ready);
  --num_sleeping_;
}

void Pool::Signal::notify() {
  if (num_sleeping_ == 0) return;
  { std::lock_guard lock(mutex_); }  // The sleeper is now either waiting or yet to check.
  wake_.notify_all();
}

Pool::Pool(int num_threads, std::function<bool()> idle_work) : idle_work_(std::move(idle_work)) {
  require(num_threads > 0 && num_threads <= kMaxThreads, "num_threads is out of range");
  shares_ = std::vector<Share>(num_threads);
  try {
    for (int thread = 1; thread < num_threads; ++thread) {
      threads_.emplace_back(&Pool::serve, this, thread);
    }
  } catch (...) {
    stop();
    throw;
  }
}

void Pool::stop() {
  stopping_ = true;
  started_.notify();
  for (std::thread& thread : threads_) thread.join();
}

void Pool::run_erased(int num_tasks, const void* body, Call call) {
  if (num_tasks <= 1 || threads_.empty()) {
    for (int task = 0; task < num_tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  num_unfinished_.store(num_tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < num_threads(); ++thread) {
    const uint64_t begin = first_task(thread, num_tasks), end = first_task(thread + 1, num_tasks);
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++num_runs_;
  started_.notify();
  work(0);
  finished_.wait([&] { return num_unfinished_ == 0; }, shares_[0].ahead);
}

// A claimed task keeps `run` from returning, so the body is read only after a claim.
void Pool::work(int thread) {
  int num_done = 0;
  for (int offset = 0; offset < num_threads(); ++offset) {
    std::atomic<uint64_t>& range = shares_[(thread + offset) % num_threads()].range;
    for (int task; (task = claim(range, offset == 0)) >= 0; ++num_done) call_(body_, task, thread);
  }
  if (num_done > 0 && num_unfinished_.fetch_sub(num_done) == num_done) finished_.notify();
}

void Pool::serve(int thread) {
  const auto* idle_work = idle_work_ && thread == num_threads() - 1 ? &idle_work_ : nullptr;
  for (uint64_t seen = 0; !stopping_; work(thread)) {
    started_.wait([&] { return num_runs_ != seen || stopping_; }, shares_[thread].ahead, idle_work);
    seen = num_runs_;
  }
}

}  // namespace multigraft
