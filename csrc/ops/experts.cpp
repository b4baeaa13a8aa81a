// A mixture as two grouped GEMMs, each one pass of tasks over all the experts that any row chose.
// A row's experts are summed in the order of their indices.
#include <cstring>

#include "runner/runner.h"

namespace multigraft {

namespace {

// Calls body(first, count, band, num_bands) for even bands of rows that each fit a task's sums.
void across_bands(int begin, int end, int tile_rows, const auto& body) {
  if (begin == end) return;
  const int num_bands = ceil_div(end - begin, kTaskRows);
  const int band_rows = round_up(ceil_div(end - begin, num_bands), tile_rows);
  for (int first = begin, band = 0; first < end; first += band_rows, ++band) {
    body(first, std::min(band_rows, end - first), band, num_bands);
  }
}

void add_bias(const Kernels& kernels, const Linear& op, const Linear::Slice& slice, int count,
              float* sums) {
  const std::vector<float>& bias = op.parts[slice.part].bias;
  if (bias.empty()) return;
  kernels.finish(sums, count, slice.num_columns, &bias[slice.panel * kPanelColumns], {},
                 as_rows(sums));
}

}  // namespace

void Runner::apply(const Experts& op, Step& step) {
  const std::span<GemmProblem> problems = dispatch(op, step.row_set);
  prepare(problems);
  multiply_up(op, problems);
  for (size_t i = 0; i < problems.size(); ++i) {
    problems[i].op = &op.experts[dispatch_.experts[i]].down;
    problems[i].src = activated_;
  }
  prepare(problems);
  multiply_down(op, problems, step.row_set.rows.size());
}

// Routes the rows, copies them in the order of their experts, and returns those experts' GEMMs.
std::span<GemmProblem> Runner::dispatch(const Experts& op, const RowSet& row_set) {
  const int num_rows = row_set.rows.size(), top_k = op.routing.top_k;
  dispatch_.choices.resize(num_rows * top_k);
  for_each(num_rows, 16 * op.router.width, [&](int row, int thread) {
    scratch_[thread].router.choose(op.routing, rows(op.router).row(row), op.router.width,
                                   &dispatch_.choices[row * top_k]);
  });
  dispatch_.sort(op.router.width, top_k);
  // A GEMM reads one value past an odd width, where a wider mixture may have left a NaN.
  const size_t bytes = kernels_.narrow_bytes, inner = op.inner_size();
  for_each(dispatch_.rows.size(), op.src.width / 4 + 1, [&](int i, int) {
    std::memcpy(gathered_.row(i), rows(op.src).row(dispatch_.rows[i]),
                bytes * round_up(op.src.width, 2));
    if (inner % 2) std::memset(activated_.from(i, bytes * inner).data, 0, bytes);
  });

  chosen_rows_.segments.clear();
  const auto is_changed = [&](const LoraSegment& each) { return each.adapter->changes(op); };
  if (std::ranges::any_of(row_set.segments, is_changed)) {
    chosen_rows_.rows.clear();
    for (int row : dispatch_.rows) chosen_rows_.rows.push_back(row_set.rows[row]);
    chosen_rows_.make_segments(kernels_, dispatch_.bounds);
  }
  auto next = chosen_rows_.segments.begin();
  for (size_t i = 0; i < dispatch_.experts.size(); ++i) {
    const int begin = dispatch_.bounds[i], end = dispatch_.bounds[i + 1];
    const auto first = next;
    while (next != chosen_rows_.segments.end() && next->begin < end) ++next;
    problems_[i].reset(op.experts[dispatch_.experts[i]].up, gathered_, begin, end, {first, next});
  }
  return {problems_.data(), dispatch_.experts.size()};
}

// All experts' rows together outgrow the cache, so each GEMM prefetches the next expert's too.
Span Runner::inputs_of(const GemmProblem& problem) const {
  if (!problem.op->input_orders.empty()) return {};  // Its blocks are not side by side.
  const Rows x = problem.src.from(problem.begin);
  return {x.data, x.stride * std::min(problem.end - problem.begin, kTaskRows)};
}

// A task is one panel of one expert's activations.
void Runner::multiply_up(const Experts& op, std::span<const GemmProblem> problems) {
  const int per_task = op.experts[0].up.parts.size(), num_slices = op.experts[0].up.slices.size();
  const int num_tasks = problems.size() * (num_slices / per_task);
  // The panels that a thread will need, if it keeps to its own tasks.
  const auto panel_at = [&](int index, int thread) {
    if (index / per_task < pool_->first_task(thread + 1, num_tasks)) {
      const Linear& up = *problems[index / num_slices].op;
      return up.slices[index % num_slices].weights.span();
    }
    const Matrix& down = op.experts[dispatch_.experts[0]].down.parts[0].weight;
    return down.panel(pool_->first_task(thread, down.num_panels())).span();
  };
  pool_->run(num_tasks, [&](int task, int thread) {
    const int place = task * per_task;
    const GemmProblem& problem = problems[place / num_slices];
    const Linear& up = *problem.op;
    const Linear::Slice& front = up.slices[place % num_slices];
    Scratch& scratch = scratch_[thread];
    if (const size_t next = place / num_slices + 1; next < problems.size()) {
      const int first = place % num_slices;
      scratch.ahead.add(pieces(inputs_of(problems[next]), first, first + per_task, num_slices));
    }
    across_bands(problem.begin, problem.end, kernels_.tile_rows,
                 [&](int first, int count, int band, int num_bands) {
      const Rows results = activated_.from(first, kernels_.narrow_bytes * front.column);
      for (int index = place; index < place + per_task; ++index) {
        const Linear::Slice& slice = up.slices[index % num_slices];
        const Span own = slice.weights.span();
        problem.prefetch_expansions(slice, first, first + count, scratch.ahead);
        if (num_bands > 1) {
          scratch.ahead.add_part(own, panel_at(index + per_task, thread), band, num_bands);
        } else {
          scratch.ahead.add_lead(own, panel_at(index + 1, thread));
        }
        float* sums = index == place ? scratch.sums : scratch.up_sums;
        const bool is_last = index + 1 == place + per_task;
        sum_slice(problem, slice, first, count, sums, scratch, results,
                  is_last ? kernels_.narrow_bytes * slice.num_columns : 0);
        add_bias(kernels_, up, slice, count, sums);
      }
      const Rows src = as_rows(scratch.sums);
      const Rows ups = per_task == 2 ? as_rows(scratch.up_sums) : Rows{};
      if (op.swiglu) {
        kernels_.clamped_swiglu(src, ups, count, front.num_columns, *op.swiglu, results);
      } else {
        kernels_.activate(src, ups, count, front.num_columns, op.function, results);
      }
    });
  });
}

// A task is one panel of dst for a range of its rows, through all of their experts in turn.
void Runner::multiply_down(const Experts& op, std::span<const GemmProblem> problems, int num_rows) {
  constexpr int kTasksPerThread = 8;
  const int num_panels = ceil_div(op.dst.width, kPanelColumns), num_threads = pool_->num_threads();
  // Each range reads the weights again, which pays only where experts have tiles to spare.
  const int num_ranges = std::clamp<int>(
      dispatch_.rows.size() / problems.size() / (2 * kernels_.tile_rows), 1,
      num_threads > 1 ? ceil_div(kTasksPerThread * num_threads, num_panels) : 1);
  pool_->run(num_panels * num_ranges, [&](int task, int thread) {
    const int panel = task / num_ranges, range = task % num_ranges;
    const int first_row = int64_t{num_rows} * range / num_ranges;
    const int end_row = int64_t{num_rows} * (range + 1) / num_ranges;
    const Linear::Slice& front = op.experts[0].down.slices[panel];
    const Rows dst = rows(op.dst).from(0, sizeof(float) * front.column);
    for (int row = first_row; !op.accumulate && row < end_row; ++row) {
      std::fill_n(dst.row(row), front.num_columns, 0.f);
    }
    Scratch& scratch = scratch_[thread];
    const int* places = dispatch_.rows.data();
    for (size_t i = 0; i < problems.size(); ++i) {
      const GemmProblem& problem = problems[i];
      const Linear::Slice& slice = problem.op->slices[panel];
      const auto place_of = [&](int row) {
        return std::lower_bound(places + problem.begin, places + problem.end, row) - places;
      };
      const bool is_last = i + 1 == problems.size();
      const GemmProblem& following = problems[is_last ? 0 : i + 1];
      const int next_panel = is_last ? (task + 1) / num_ranges : panel;
      const Span own = slice.weights.span();
      const Span next = following.op->parts[0].weight.panel(next_panel).span();
      across_bands(place_of(first_row), place_of(end_row), kernels_.tile_rows,
                   [&](int first, int count, int band, int num_bands) {
        problem.prefetch_expansions(slice, first, first + count, scratch.ahead);
        if (!band) scratch.ahead.add(pieces(inputs_of(following), range, range + 1, num_ranges));
        if (num_bands > 1) {
          scratch.ahead.add_part(own, next, band, num_bands);
        } else {
          scratch.ahead.add_lead(own, next);
        }
        sum_slice(problem, slice, first, count, scratch.sums, scratch);
        add_bias(kernels_, *problem.op, slice, count, scratch.sums);
        kernels_.scatter(scratch.sums, count, slice.num_columns, places + first,
                         &dispatch_.shares[first], dst);
      });
    }
  });
}

}  // namespace multigraft
