// The thread pool for ThreadSanitizer. Tasks use plain memory, so only the pool orders them.
// With an argument, two tasks write one variable, which must be reported.
#include "pool.h"

#include <cstdio>
#include <cstdlib>
#include <random>

using multigraft::Pool;

namespace {

void race() {
  Pool pool(2);
  std::atomic<int> num_started = 0;
  volatile int shared = 0;
  pool.run(2, [&](int task, int) {
    for (++num_started; num_started < 2;) std::this_thread::yield();
    shared = task;
  });
}

// Each job reads what other tasks wrote in the one before.
void run_jobs(Pool& pool, unsigned seed) {
  constexpr int kJobs = 400, kMostTasks = 70;
  std::mt19937 random(seed);
  std::vector<int> before(kMostTasks), after(kMostTasks), by_thread(pool.num_threads());
  for (int job = 0; job < kJobs; ++job) {
    const int num_tasks = random() % (job % 2 ? 5 : kMostTasks);
    const int slow = random() % 8 ? -1 : random() % 4;  // which puts the other threads to sleep
    std::fill(after.begin(), after.end(), 0);
    pool.run(num_tasks, [&](int task, int thread) {
      if (task == slow) std::this_thread::sleep_for(std::chrono::microseconds(500));
      after[task] += 1 + 2 * (before[(task + 1) % kMostTasks] % 1000);
      ++by_thread[thread];
      pool.when_idle(thread, {reinterpret_cast<char*>(before.data()), sizeof(int) * kMostTasks});
    });
    for (int task = 0; task < kMostTasks; ++task) {
      const int once = 1 + 2 * (before[(task + 1) % kMostTasks] % 1000);
      if (after[task] != (task < num_tasks ? once : 0)) std::abort();
    }
    before.swap(after);
    if (random() % 16 == 0) std::this_thread::sleep_for(std::chrono::microseconds(random() % 600));
  }
}

}  // namespace

int main(int num_arguments, char**) {
  if (num_arguments > 1) return race(), 0;
  for (int num_threads : {1, 2, 3, 4, 8, 17}) {
    Pool pool(num_threads);
    run_jobs(pool, num_threads);
    std::thread([&] { run_jobs(pool, 100 + num_threads); }).join();  // the caller may change
    for (int i = 0; i < 20; ++i) Pool(num_threads).run(i % 3, [](int, int) {});
  }
  std::puts("the pool ran every task once, with no race");
}
