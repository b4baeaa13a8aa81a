// Divides attention into tasks. No sum is ever split between them.
#include "runner.h"

namespace multigraft {

void Runner::apply(const Attend& op, Step& step) {
  const int size = op.head_size, group = op.num_heads / op.num_kv_heads;
  const auto cache_of = [&](const TokenSpan& span, int head) {
    const int words = model_.head_words(op);
    return CacheView{
        caches_[op.table].data<Word>() + kSlabPages * (op.page_offset_words + size_t(head) * words),
        kSlabPages * model_.page_words[op.table], span.sequence->pages[op.table].data(), size,
        words};
  };
  const int num_spans = step.spans.size(), num_tasks = num_spans * op.num_kv_heads;

  // Two tokens share each word of values, so one task writes all of a page's new ones.
  const size_t values_each = 16 * size * step.row_set.rows.size() / num_spans;
  for_each(op.stores_kv() ? num_tasks : 0, values_each, [&](int task, int) {
    const TokenSpan& span = step.spans[task / op.num_kv_heads];
    const int head = task % op.num_kv_heads;
    for (int i = 0; i < span.num_tokens; ++i) {
      const float* key = rows(op.qkv).row(span.first_row() + i) + (op.num_heads + head) * size;
      kernels_.write_cache(cache_of(span, head), span.position() + i, key,
                           key + op.num_kv_heads * size);
    }
  });

  // With too few tasks for the threads, the heads that share keys are divided too.
  int parts = std::min<int>(group, ceil_div(pool_->num_threads(), num_tasks));
  while (group % parts) ++parts;
  const int count = group / parts;

  // Tasks are ordered by head, so that a thread's next task reads the same keys as its last.
  pool_->run(num_tasks * parts, [&](int task, int thread) {
    const TokenSpan& span = step.spans[task % num_spans];
    const TokenSpan& next = step.spans[(task + 1) % num_spans];
    const int head = task / num_spans * count, column = head * size;
    const int next_head = (task + 1) / num_spans * count % op.num_heads;
    const bool is_warm = next.sequence == span.sequence && next_head / group == head / group;
    kernels_.attend(
        {cache_of(span, head / group), rows(op.qkv).from(span.first_row(), sizeof(float) * column),
         rows(op.dst).from(span.first_row(), kernels_.narrow_bytes * column), span.position(),
         span.num_tokens, count, op.scale, op.window, op.soft_cap,
         op.slopes.empty() ? nullptr : &op.slopes[head],
         op.sinks.empty() ? nullptr : &op.sinks[head], scratch_[thread].attention.data<float>(),
         cache_of(next, next_head / group), is_warm ? 0 : next.position()});
  });
}

}  // namespace multigraft
