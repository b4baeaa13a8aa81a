// Divides a linear op into tasks. A row's sum is the base product, then each of its adapters'
// in the blend's order, then the bias, however the rows and columns are divided.
#include "runner.h"

namespace multigraft {

namespace {

// A task is one panel for one band of rows. A panel's bands are neighbours, so that a thread
// reads it from memory once.
struct Grid {
  Grid(int num_panels, int num_rows, int max_band_rows, int num_threads) {
    constexpr int kTasksPerThread = 8;  // enough for threads to finish together
    const int num_tiles = ceil_div(num_rows, kTileRows);
    const int wanted = num_threads > 1 ? ceil_div(kTasksPerThread * num_threads, num_panels) : 1;
    num_bands = std::max<int>(ceil_div(num_rows, max_band_rows), std::min(wanted, num_tiles));
    band_rows = ceil_div(num_rows, num_bands);
    if (num_rows > 8 * kTileRows) band_rows = round_up(band_rows, kTileRows);
    num_bands = ceil_div(num_rows, band_rows);
    num_tasks = num_bands * num_panels;
  }

  int num_bands, band_rows, num_tasks;
};

Span piece(Span whole, int index, int count) {
  const size_t begin = whole.bytes * index / count, end = whole.bytes * (index + 1) / count;
  return {whole.data + begin, end - begin};
}

}  // namespace

void Runner::multiply(const Linear& op, int num_slices, const Lineup& lineup, int begin, int end,
                      Rows dst) {
  shrink(op, lineup, begin, end);
  const std::optional<Matrix>& centre = op.parts[0].centre;
  for (int row = begin; centre && row < end; ++row) {
    kernels_.product({rows(op.src).from(row), 1, centre->panel(0), scratch_[0].sums});
    shifts_[row] = scratch_[0].sums[0];
  }
  const int num_threads = pool_->num_threads();
  const Grid grid(num_slices, end - begin, kTaskRows, num_threads);
  const Linear& next_op = *model_.linears[(op.index + 1) % model_.linears.size()];
  const Grid next_grid(ceil_div(next_op.dst.width, kPanelColumns), end - begin, kTaskRows, num_threads);

  // The panel that a thread will need after this one, if it keeps to its own tasks.
  const auto next_panel = [&](int slice, int thread) {
    const int task = (slice + 1) * grid.num_bands;
    if (task < pool_->first_task(thread + 1, grid.num_tasks)) return op.panel(op.slices[slice + 1]);
    const int first = pool_->first_task(thread, next_grid.num_tasks) / next_grid.num_bands;
    return next_op.panel(next_op.slices[first % next_op.slices.size()]);
  };

  pool_->run(grid.num_tasks, [&](int task, int thread) {
    const int index = task / grid.num_bands, band = task % grid.num_bands;
    const int first = begin + band * grid.band_rows, count = std::min(grid.band_rows, end - first);
    const Linear::Slice& slice = op.slices[index];
    const Panel panel = op.panel(slice);
    Span ahead = next_panel(index, thread).span();
    ahead.bytes = std::min(ahead.bytes, panel.span().bytes);
    float* sums = scratch_[thread].sums;
    if (panel.columns) {
      kernels_.product({rows(op.src).from(first), count, panel, sums, false,
                        piece(ahead, band, grid.num_bands)});
    }
    for (int r = 0; centre && r < count; ++r) {
      for (int c = 0; c < kPanelColumns; ++c) sums[r * kPanelColumns + c] += shifts_[first + r];
    }
    for (int r = 0; panel.columns < slice.num_columns && r < count; ++r) {  // for added tokens
      std::fill(sums + r * kPanelColumns + panel.columns, sums + (r + 1) * kPanelColumns, 0.f);
    }
    expand(op, slice, lineup, first, first + count, scratch_[thread]);
    const std::vector<float>& bias = op.parts[slice.part].bias;
    kernels_.finish(sums, count, slice.num_columns,
                    bias.empty() ? nullptr : &bias[slice.panel * kPanelColumns], op.ending,
                    dst.from(first - begin, sizeof(float) * slice.column));
  });
}

void Runner::shrink(const Linear& op, const Lineup& lineup, int begin, int end) {
  struct Task {
    const Group* group;
    int panel, first, count;
  };
  constexpr int kBandRows = 4 * kTileRows;
  std::vector<Task> tasks;
  for (const Group& group : lineup.groups) {
    const int last = std::min(end, group.end);
    const std::vector<float>& gain = group.adapter->grafts[op.index].input_gain;
    for (int row = std::max(begin, group.begin); !gain.empty() && row < last; ++row) {
      kernels_.scale_narrow(rows(op.src).row(row), op.src.width, gain.data());
    }
    for (int panel = 0; panel < group.adapter->grafts[op.index].a.num_panels(); ++panel) {
      for (int first = std::max(begin, group.begin); first < last; first += kBandRows) {
        tasks.push_back({&group, panel, first, std::min(kBandRows, last - first)});
      }
    }
  }
  const auto panel_of = [&](const Task& task) {
    return task.group->adapter->grafts[op.index].a.panel(task.panel);
  };
  pool_->run(tasks.size(), [&](size_t index, int thread) {
    const auto [group, number, first, count] = tasks[index];
    const Panel panel = panel_of(tasks[index]);
    const int column = number * kPanelColumns;
    float* sums = scratch_[thread].sums;
    kernels_.product({rows(op.src).from(first), count, panel, sums, false,
                      index + 1 < tasks.size() ? panel_of(tasks[index + 1]).span() : Span{}});
    kernels_.finish_narrow(sums, count, panel.columns,
                           &group->adapter->grafts[op.index].scales[column], group->strength,
                           group->shrunk.from(first - group->begin, column * kernels_.narrow_bytes));
  });
}

void Runner::expand(const Linear& op, const Linear::Slice& slice, const Lineup& lineup, int begin,
                    int end, Scratch& scratch) const {
  const size_t column = slice.panel * kPanelColumns;
  for (const Group& group : lineup.groups) {
    const int first = std::max(begin, group.begin), count = std::min(end, group.end) - first;
    if (count <= 0) continue;
    const Graft& graft = group.adapter->grafts[op.index];
    if (graft.parts.empty()) continue;
    const auto& [b, first_rank, patches, gain, bias] = graft.parts[slice.part];
    float* sums = scratch.sums + (first - begin) * kPanelColumns;
    if (const Panel panel = b.panel(slice.panel); panel.columns) {
      const Span ahead = {panel.span().data + panel.span().bytes, panel.span().bytes};
      kernels_.product({group.shrunk.from(first - group.begin, first_rank * kernels_.narrow_bytes),
                        count, panel, sums, true, ahead});
    }
    if (slice.panel < std::ssize(patches) && patches[slice.panel].outputs()) {
      kernels_.product(
          {rows(op.src).from(first), count, patches[slice.panel].panel(0), scratch.extra_sums});
      const Rows extra = {reinterpret_cast<char*>(scratch.extra_sums), 4 * kPanelColumns};
      kernels_.adjust(sums, count, nullptr, extra, group.strength);
    }
    if (column < gain.size() || column < bias.size()) {
      const Rows same = {column < bias.size() ? (char*)&bias[column] : nullptr, 0};
      kernels_.adjust(sums, count, column < gain.size() ? &gain[column] : nullptr, same,
                      group.strength);
    }
  }
}

}  // namespace multigraft
