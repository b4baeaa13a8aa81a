// Fetches memory at an even rate from inside a loop that is bound by arithmetic.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace multigraft::ISA {

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

INLINE void prefetch_for_write(Rows rows, int num_rows, int bytes) {
  for (int at = 0; at < bytes; at += kLineBytes) {
    for (int r = 0; r < num_rows; ++r) __builtin_prefetch(rows.row<char>(r) + at, 1, 3);
  }
}

class Prefetcher {
 public:
  Prefetcher(std::span<const Span> spans, size_t num_steps)
      : span_(spans.data()), end_(span_ + spans.size()) {
    size_t bytes = 0;
    for (const Span& span : spans) bytes += span.bytes;
    if (bytes) bytes_per_step_ = ceil_div(bytes, num_steps);
  }

  INLINE void step(int count = 1) {
    credit_ += count * bytes_per_step_;
    for (; credit_ > 0; credit_ -= kLineBytes, next_ += kLineBytes) {
      while (__builtin_expect(next_ >= stop_, 0)) {
        if (span_ == end_) return void(credit_ = bytes_per_step_ = 0);
        next_ = reinterpret_cast<uintptr_t>(span_->data);
        stop_ = next_ + span_++->bytes;
      }
      prefetch(reinterpret_cast<const void*>(next_));
    }
  }

 private:
  const Span *span_, *end_;
  uintptr_t next_ = 0, stop_ = 0;
  ptrdiff_t credit_ = 0, bytes_per_step_ = 0;
};

}  // namespace multigraft::ISA
