#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "kernels.h"

// The sanitizer knows nothing of mmap, so gaps are left around each piece and marked for it.
#ifdef MULTIGRAFT_GUARDS
#include <sanitizer/asan_interface.h>
constexpr size_t kGuardBytes = 1024;
#else
#define ASAN_POISON_MEMORY_REGION(at, bytes) static_cast<void>(at)
#define ASAN_UNPOISON_MEMORY_REGION(at, bytes) static_cast<void>(at)
constexpr size_t kGuardBytes = 0;
#endif

namespace multigraft {

constexpr size_t kHugePageBytes = 2 << 20;

Mapping::Mapping(size_t bytes, [[maybe_unused]] bool huge_pages)
    : length_(bytes + kHugePageBytes + kLineBytes + 2 * kGuardBytes) {
  if (length_ < bytes) throw std::bad_alloc();
  start_ = mmap(nullptr, length_, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<char*>(
      round_up(reinterpret_cast<uintptr_t>(start_) + kGuardBytes, kHugePageBytes));
  guard(data_ - kGuardBytes);
  guard(data_ + bytes + kLineBytes);
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Mapping::~Mapping() {
  for (char* at : guards_) ASAN_UNPOISON_MEMORY_REGION(at, kGuardBytes);
  munmap(start_, length_);
}

void Mapping::guard(char* at) {
  if (kGuardBytes) ASAN_POISON_MEMORY_REGION(guards_.emplace_back(at), kGuardBytes);
}

bool GrowingMapping::commit_ahead() {
#ifdef MADV_POPULATE_WRITE
  constexpr size_t kMostLead = 512 << 20;
  const size_t used = used_, goal = std::min(bytes_, used + std::min(used, kMostLead));
  committed_ = std::max(committed_, round_up(used, kHugePageBytes));
  if (committed_ + kHugePageBytes > goal) return false;
  committed_ += kHugePageBytes;
  return madvise(data() + committed_ - kHugePageBytes, kHugePageBytes, MADV_POPULATE_WRITE) == 0;
#else
  return false;
#endif
}

char* Arena::take(size_t bytes) {
  bytes = round_up(bytes, kLineBytes) + (kGuardBytes ? kLineBytes + kGuardBytes : 0);
  if (bytes > bytes_left_) {
    const size_t size = std::max(bytes, chunk_bytes_);
    next_ = chunks_.emplace_back(size).data();
    bytes_left_ = size;
  }
  bytes_left_ -= bytes;
  next_ += bytes;
  if (kGuardBytes) chunks_.back().guard(next_ - kGuardBytes);
  return next_ - bytes;
}

}  // namespace multigraft
