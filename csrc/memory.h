// Memory straight from the system: zeroed, committed as it is used, and returned when dropped.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <vector>

namespace multigraft {

// A mapping starts on a huge page, and has a spare line at the end for kernels to read.
class Mapping {
 public:
  explicit Mapping(size_t bytes, bool huge_pages = true);
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  template <class T = char>
  T* data() const { return reinterpret_cast<T*>(data_); }
  // Has AddressSanitizer report any use of a few lines from `at` on. Other builds do nothing.
  void guard(char* at);

 private:
  void* start_;
  size_t length_;
  char* data_;
  std::vector<char*> guards_;
};

// A mapping that fills from its start. A page's first touch is slow, above all in a virtual
// machine, so an idle thread commits some memory ahead of its use.
class GrowingMapping : public Mapping {
 public:
  explicit GrowingMapping(size_t bytes) : Mapping(bytes), bytes_(bytes) {}

  void note_use(size_t end) {
    if (end > used_) used_ = end;
  }
  // Commits one huge page, or returns false if there is enough. Only one thread may call this.
  bool commit_ahead();

 private:
  const size_t bytes_;
  std::atomic<size_t> used_ = 0;
  size_t committed_ = 0;
};

// An arena hands out pieces side by side, so that small ones share huge pages.
class Arena {
 public:
  explicit Arena(size_t chunk_bytes) : chunk_bytes_(chunk_bytes) {}
  Arena(const Arena&) = delete;
  char* take(size_t bytes);

 private:
  size_t chunk_bytes_;
  std::deque<Mapping> chunks_;
  char* next_ = nullptr;
  size_t bytes_left_ = 0;
};

}  // namespace multigraft
