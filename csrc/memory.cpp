#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#include "kernels.h"

namespace multigraft {

constexpr size_t kHugePageBytes = 2 << 20;

Mapping::Mapping(size_t bytes, [[maybe_unused]] bool huge_pages)
    : length_(bytes + kHugePageBytes + kLineBytes) {
  if (length_ < bytes) throw std::bad_alloc();
  start_ = mmap(nullptr, length_, PROT_READ | PROT_WRITE,
                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start_ == MAP_FAILED) throw std::bad_alloc();
  data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(start_), kHugePageBytes));
#ifdef MADV_HUGEPAGE
  if (huge_pages) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
}

Mapping::~Mapping() { munmap(start_, length_); }

char* Arena::take(size_t bytes) {
  bytes = round_up(bytes, kLineBytes);
  if (bytes > bytes_left_) {
    const size_t size = std::max(bytes, chunk_bytes_);
    next_ = chunks_.emplace_back(size).data();
    bytes_left_ = size;
  }
  bytes_left_ -= bytes;
  return (next_ += bytes) - bytes;
}

}  // namespace multigraft
