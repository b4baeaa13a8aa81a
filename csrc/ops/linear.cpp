// Divides a linear op into tasks.
#include "runner/op_runner.h"

namespace multigraft {

namespace {

// A task is one panel for one band of rows. A panel's bands are neighbours, so that a thread
// reads it from memory once. A quantized panel is far smaller than a band's activations, so there
// a band's panels are neighbours, and the activations stay in the cache.
struct Grid {
  Grid(const Linear& op, int num_panels, int num_rows, int tile_rows, int num_threads)
      : is_by_band(!op.input_orders.empty()), num_panels(num_panels) {
    const int max_band_rows = is_by_band ? kQuantizedTaskRows : kTaskRows;
    constexpr int kTasksPerThread = 8;  // enough for threads to finish together
    const int num_tiles = ceil_div(num_rows, tile_rows);
    const int wanted = num_threads > 1 ? ceil_div(kTasksPerThread * num_threads, num_panels) : 1;
    num_bands = std::max<int>(ceil_div(num_rows, max_band_rows), std::min(wanted, num_tiles));
    band_rows = ceil_div(num_rows, num_bands);
    if (num_rows > 8 * kTileRows) band_rows = round_up(band_rows, tile_rows);
    num_bands = ceil_div(num_rows, band_rows);
    num_tasks = num_bands * num_panels;
  }

  int panel(int task) const { return is_by_band ? task % num_panels : task / num_bands; }
  int band(int task) const { return is_by_band ? task / num_panels : task % num_bands; }

  bool is_by_band;
  int num_panels, num_bands, band_rows, num_tasks;
};

// How much of the next op's LoRA A a thread prefetches. More would not stay in the cache.
constexpr size_t kShrinkBytes = 1 << 20;

// A LoRA shrink has too little arithmetic to hide its reads, so the previous op's tasks prefetch A.
void prefetch_shrink(const Linear& op, const RowSet& row_set, int task, int num_tasks,
                     int num_threads, PrefetchList& ahead) {
  const int64_t num_segments = row_set.segments.size(), begin = task * num_segments;
  for (int64_t at = begin, stop; at < begin + num_segments; at = stop) {
    const int64_t index = at / num_tasks, origin = index * num_tasks;
    stop = std::min(begin + num_segments, origin + num_tasks);
    const Span lora_a = start_of(row_set.segments[index].adapter->linears[op.index].a.span(),
                                 kShrinkBytes * num_threads / num_segments);
    ahead.add(pieces(lora_a, at - origin, stop - origin, num_tasks));
  }
}

}  // namespace

void OpRunner::apply(const Linear& op, const RowSet& row_set) {
  multiply(op, op.slices.size(), row_set, 0, row_set.rows.size(), rows(op.dst));
}

void OpRunner::multiply(const Linear& op, int num_slices, const RowSet& row_set, int begin, int end,
                        Rows dst) {
  GemmProblem& problem = problems_[0];
  problem.reset(op, rows(op.src), begin, end, row_set.segments);
  prepare({&problem, 1});
  const int per_task = op.slices_per_task(), num_threads = pool_->num_threads();
  const int tile_rows = kernels_.tile_rows;
  const Grid grid(op, num_slices / per_task, end - begin, tile_rows, num_threads);
  const Linear& next_op = *model_.linears[(op.index + 1) % model_.linears.size()];
  const int next_per_task = next_op.slices_per_task();
  const Grid next_grid(next_op, ceil_div(next_op.dst.width, kPanelColumns * next_per_task),
                       end - begin, tile_rows, num_threads);

  // The panels that a thread will need, if it keeps to its own tasks.
  const auto in_next_op = [&](int thread, int offset) {
    const int first = next_grid.panel(pool_->first_task(thread, next_grid.num_tasks));
    const size_t place = first * next_per_task + offset;
    return place < next_op.slices.size() ? next_op.slices[place].weights.span() : Span{};
  };
  const auto panel_at = [&](int index, int band, int thread) {
    const int panel = index / per_task;
    const int task = grid.is_by_band ? band * grid.num_panels + panel : panel * grid.num_bands;
    return task < pool_->first_task(thread + 1, grid.num_tasks)
               ? op.slices[index % num_slices].weights.span()
               : in_next_op(thread, index % per_task);
  };

  pool_->run(grid.num_tasks, [&](int task, int thread) {
    const int place = grid.panel(task) * per_task, band = grid.band(task);
    const int first = begin + band * grid.band_rows, count = std::min(grid.band_rows, end - first);
    Scratch& scratch = scratch_[thread];
    if (task == pool_->first_task(thread, grid.num_tasks)) {
      // A matrix's panels lie end to end, so this reaches on into the following ones.
      const Span second = in_next_op(thread, 1);
      pool_->when_idle(thread, {second.data, second.data ? kLeadBytes : 0});
      // The weights flush the cache, so even the description of an op is far away.
      const Linear* later = model_.linears[(op.index + 2) % model_.linears.size()];
      scratch.ahead.add(span_of(later, 1));
      scratch.ahead.add(start_of(span_of(next_op.slices.data(), next_op.slices.size()), 4096));
      scratch.ahead.add(span_of(next_op.parts.data(), next_op.parts.size()));
    }
    const Linear::Slice& front = op.slices[place];
    __builtin_prefetch(&front + 2 * per_task + 1);
    const int value_bytes = op.activate ? kernels_.narrow_bytes : sizeof(float);
    const size_t offset = value_bytes * front.column;
    const Rows results =
        op.activate ? rows(op.activate->dst).from(first, offset) : dst.from(first - begin, offset);
    for (int index = place; index < place + per_task; ++index) {
      const Linear::Slice& slice = op.slices[index];
      problem.prefetch_expansions(slice, first, first + count, scratch.ahead);
      const Span own = slice.weights.span();
      if (grid.num_bands > 1 && !grid.is_by_band) {
        scratch.ahead.add_part(own, panel_at(index + per_task, band, thread), band, grid.num_bands);
      } else {
        scratch.ahead.add_lead(own, panel_at(index + 1, band, thread));
      }
      const bool is_last = index + 1 == place + per_task;
      const int turn = task * per_task + index - place, num_turns = grid.num_tasks * per_task;
      prefetch_shrink(next_op, row_set, turn, num_turns, num_threads, scratch.ahead);
      prefetch_kv(op, row_set, turn, num_turns, scratch.ahead);
      float* sums = index == place ? scratch.sums : scratch.up_sums;
      sum_slice(problem, slice, first, count, sums, scratch, results,
                is_last ? value_bytes * slice.num_columns : 0);
      const std::vector<float>& bias = op.parts[slice.part].bias;
      if (op.activate && bias.empty() && op.epilogue.keeps_sums()) continue;
      kernels_.finish(sums, count, slice.num_columns,
                      bias.empty() ? nullptr : &bias[slice.panel * kPanelColumns], op.epilogue,
                      op.activate ? as_rows(sums) : results);
    }
    if (!op.activate) return;
    kernels_.activate(as_rows(scratch.sums), per_task == 2 ? as_rows(scratch.up_sums) : Rows{},
                      count, front.num_columns, op.activate->function, results);
  });
}

}  // namespace multigraft
