// Divides attention into tasks. No sum is ever split between them.
#include "runner/runner.h"

namespace multigraft {

CacheView Runner::cache_of(const Attend& op, const Sequence& sequence, int kv_head) const {
  const int words = model_.head_words(op.head_size);
  const size_t offset = kSlabPages * (op.page_offset_words + size_t(kv_head) * words);
  return {caches_[op.table].data<Word>() + offset, kSlabPages * model_.page_words[op.table],
          sequence.pages[op.table].data(), op.head_size, words};
}

// A batch's attention waits for memory, while its GEMMs leave some bandwidth unused.
void Runner::prefetch_kv(const Linear& op, const RowSet& row_set, int task, int num_tasks,
                         PrefetchList& ahead) const {
  constexpr size_t kMostBytes = 4 << 20;  // that the last-level cache keeps until their use
  const int64_t num_rows = row_set.rows.size();
  // With few rows, or few for each adapter, the GEMMs wait for memory too.
  const int64_t least_rows = 3 * kernels_.tile_rows + 4 * std::ssize(row_set.segments);
  if (!op.attend || num_rows < least_rows) return;
  const int64_t count = num_rows * op.attend->num_kv_heads;
  const size_t page_bytes = sizeof(Word) * model_.head_words(op.attend->head_size);
  const int most_pages = kMostBytes / (count * page_bytes);
  for (int64_t at = count * task / num_tasks; at < count * (task + 1) / num_tasks; ++at) {
    const TokenSpan& row = row_set.rows[at % num_rows];
    if (row.first_token || !row.position()) continue;
    const CacheView cache = cache_of(*op.attend, *row.sequence, at / num_rows);
    const int first = first_seen(row.position(), op.attend->window) / kPageTokens;
    const int num_pages = std::min(most_pages, row.position() / kPageTokens + 1 - first);
    for (int page = op.first_share * num_pages; page < int(op.last_share * num_pages); ++page) {
      ahead.add(cache.span_of((first + page) * kPageTokens));
    }
  }
}

void Runner::apply(const Attend& op, Step& step) {
  const int size = op.head_size, group = op.num_heads / op.num_kv_heads;
  const int num_spans = step.spans.size(), num_tasks = num_spans * op.num_kv_heads;

  // Two tokens share each word of values, so one task writes all of a page's new ones.
  const auto write = [&](const TokenSpan& span, int head) {
    for (int i = 0; op.stores_kv() && i < span.num_tokens; ++i) {
      const float* key = rows(op.qkv).row(span.first_row() + i) + (op.num_heads + head) * size;
      kernels_.write_cache(cache_of(op, *span.sequence, head), span.position() + i, key,
                           key + op.num_kv_heads * size);
    }
  };

  // With too few tasks for the threads, the heads that share keys are divided too.
  int parts = std::min<int>(group, ceil_div(pool_->num_threads(), num_tasks));
  while (group % parts) ++parts;
  const int count = group / parts;

  // A task that alone reads its new KV also writes it, on the page that it has prefetched.
  const auto writes_own = [&](const TokenSpan& span) {
    return parts == 1 && span.num_tokens == std::ssize(span.sequence->input->tokens);
  };
  const size_t values_each = 16 * size * step.row_set.rows.size() / num_spans;
  if (op.stores_kv() && !std::ranges::all_of(step.spans, writes_own)) {
    for_each(num_tasks, values_each, [&](int task, int) {
      const TokenSpan& span = step.spans[task / op.num_kv_heads];
      if (!writes_own(span)) write(span, task % op.num_kv_heads);
    });
  }

  // Tasks are ordered by head, so that a thread's next task reads the same keys as its last.
  pool_->run(num_tasks * parts, [&](int task, int thread) {
    const TokenSpan& span = step.spans[task % num_spans];
    const TokenSpan& next = step.spans[(task + 1) % num_spans];
    const int head = task / num_spans * count, column = head * size;
    const int next_head = (task + 1) / num_spans * count % op.num_heads;
    const bool is_warm = next.sequence == span.sequence && next_head / group == head / group &&
                         span.position() < kAttentionBlock;
    const std::vector<int>& contexts = span.sequence->contexts;
    if (writes_own(span)) write(span, head / group);
    kernels_.attend(
        {cache_of(op, *span.sequence, head / group),
         rows(op.qkv).from(span.first_row(), sizeof(float) * column),
         rows(op.dst).from(span.first_row(), kernels_.narrow_bytes * column), span.position(),
         span.num_tokens, count, op.scale, op.window, op.soft_cap,
         op.slopes.empty() ? nullptr : &op.slopes[head],
         op.sinks.empty() ? nullptr : &op.sinks[head], scratch_[thread].attention.data<float>(),
         cache_of(op, *next.sequence, next_head / group), is_warm ? 0 : next.position() + 1,
         op.is_bidirectional && !contexts.empty() ? &contexts[span.first_token] : nullptr});
  });
}

}  // namespace multigraft
