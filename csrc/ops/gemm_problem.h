// A GEMM in progress, and the memory that it prefetches.
#pragma once

#include <algorithm>
#include <span>
#include <utility>
#include <vector>

#include "runner/step.h"

namespace multigraft {

// The most rows whose sums a task holds at once. Unpacking a panel takes more rows to pay for.
inline constexpr int kTaskRows = 96, kQuantizedTaskRows = 144;
// How far ahead of its use a panel is prefetched, when one pass reads it.
inline constexpr size_t kLeadBytes = 192 << 10;

inline Rows as_rows(float* sums) {
  return {reinterpret_cast<char*>(sums), sizeof(float) * kPanelColumns};
}

template <class T>
Span span_of(const T* first, size_t count) {
  return {reinterpret_cast<const char*>(first), sizeof(T) * count};
}

inline Span start_of(Span whole, size_t bytes) {
  return {whole.data, std::min(whole.bytes, bytes)};
}

inline Span pieces(Span whole, int first, int stop, int count) {
  const size_t begin = whole.bytes * first / count, end = whole.bytes * stop / count;
  return {whole.data + begin, end - begin};
}

// The memory for one GEMM to prefetch. What does not fit is left out.
class PrefetchList {
 public:
  void add(Span span) {
    if (count_ < std::size(spans_)) spans_[count_++] = span;
  }
  // Keeps ahead of one pass over a panel, and on into the next panel.
  void add_lead(Span own, Span next) {
    const size_t lead = std::min(own.bytes, kLeadBytes);
    add({own.data + lead, own.bytes - lead});
    add(start_of(next, lead));
  }
  // One band's part of the next panel, where several bands of rows pass over each.
  void add_part(Span own, Span next, int band, int num_bands) {
    add(pieces(start_of(next, own.bytes), band, band + 1, num_bands));
  }
  std::span<const Span> take() { return {spans_, std::exchange(count_, 0)}; }

 private:
  Span spans_[4 * kTaskRows];
  size_t count_ = 0;
};

// The panel that a thread decompressed last. Its next band of rows can read the plain words.
class DecompressedPanel {
 public:
  void lend(GemmArgs& args) {
    if (!args.panel.compressed_bytes) return;
    if (args.panel.words == source_) {
      args.panel = {words_.data<Word>(), args.panel.depth, kPanelColumns};
      return;
    }
    args.scratch = words_.data<Word>();
    const int kept = args.num_rows > kTileRows ? decompressed_depth(args.num_rows) : 0;
    source_ = args.panel.depth <= kept ? args.panel.words : nullptr;
  }

 private:
  Mapping words_{sizeof(Word) * kBlockDepth * kPanelColumns, false};
  const Word* source_ = nullptr;
};

// One GEMM, alone or of a grouped GEMM: a linear op over the rows of `src` from `begin` to `end`.
struct GemmProblem {
  const Linear* op;
  Rows src;
  int begin, end;
  std::span<const LoraSegment> segments;
  std::vector<std::vector<Expansion>> expansions;  // by part
  std::vector<const LoraSegment*> with_extras;     // segments that need more than LoRA B

  // Starts another GEMM in the memory that the lists already have.
  void reset(const Linear& linear, Rows rows, int first, int stop,
             std::span<const LoraSegment> own) {
    op = &linear, src = rows, begin = first, end = stop, segments = own;
  }
  void list_expansions(const Kernels& kernels);
  void prefetch_expansions(const Linear::Slice& slice, int first, int stop,
                           PrefetchList& ahead) const;
};

}  // namespace multigraft
