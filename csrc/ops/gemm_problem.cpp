// The sums of a GEMM. A row's sum is the base GEMM, then each adapter's LoRA term in the blend's
// order, then the adapters' extras (rows, gains and biases), however rows and columns are divided.
#include "runner/op_runner.h"

namespace multigraft {

// Lists each adapter's LoRA B once, since looking it up for each panel costs more than using it.
void GemmProblem::list_expansions(const Kernels& kernels) {
  expansions.resize(std::max(expansions.size(), op->parts.size()));
  for (std::vector<Expansion>& each : expansions) each.clear();
  with_extras.clear();
  for (const LoraSegment& segment : segments) {
    const LinearLora& lora = segment.adapter->lora_of(*op);
    for (size_t index = 0; index < lora.parts.size(); ++index) {
      const LinearLora::Part& part = lora.parts[index];
      if (!part.b.outputs()) continue;
      const Panel first = part.b.panel(0);
      expansions[index].push_back(
          {segment.begin, segment.end,
           segment.shrunk.from(0, part.first_rank * kernels.narrow_bytes), first.words,
           first.depth, part.b.outputs(),
           lora.has_extras || part.gain.empty() ? nullptr : part.gain.data()});
    }
    if (lora.has_extras) with_extras.push_back(&segment);
  }
}

void GemmProblem::prefetch_expansions(const Linear::Slice& slice, int first, int stop,
                                      PrefetchList& ahead) const {
  for (const Expansion& each : expansions[slice.part]) {
    if (each.end <= first || each.begin >= stop) continue;
    ahead.add(each.panel(slice.panel).span());
    if (each.gain) ahead.add(span_of(each.gain + slice.panel * kPanelColumns, kPanelColumns));
  }
}

void OpRunner::prepare(std::span<GemmProblem> problems) {
  shrink(problems);
  for (GemmProblem& problem : problems) problem.list_expansions(kernels_);
  const Linear& op = *problems.front().op;
  const Rows src = problems.front().src;
  const int begin = problems.front().begin, end = problems.back().end;
  const std::optional<Matrix>& centre = op.parts[0].centre;
  for (int row = begin; centre && row < end; ++row) {
    kernels_.gemm({src.from(row), 1, centre->panel(0), scratch_[0].sums});
    shifts_[row] = scratch_[0].sums[0];
  }
  const auto is_plain = [](const GemmProblem& each) { return each.op->input_orders.empty(); };
  if (std::ranges::all_of(problems, is_plain)) return;
  block_pitch_ = end | 1;  // off a power of two, which would thrash the cache
  for_each(end - begin, op.src.width, [&](int i, int) {
    const int row = begin + i;
    const Linear& own = *std::ranges::upper_bound(problems, row, {}, &GemmProblem::end)->op;
    for (size_t order = 0; order < own.input_orders.size(); ++order) {
      kernels_.quantized.quantize_row(src.row(row), op.src.width, own.input_orders[order],
                                      blocks_of(order, row), block_pitch_);
    }
  });
}

void OpRunner::sum_slice(const GemmProblem& problem, const Linear::Slice& slice, int first,
                         int count, float* sums, Scratch& scratch, Rows results,
                         int result_bytes) const {
  const Panel panel = slice.weights;
  GemmArgs args = {problem.src.from(first), count, panel, sums, false, scratch.ahead.take(),
                   results, result_bytes, block_pitch_};
  scratch.panels[count > kTileRows && sums == scratch.up_sums].lend(args);
  if (panel.format && !panel.format->is_fp8) {
    const std::vector<const int*>& orders = problem.op->input_orders;
    const auto order = std::ranges::find(orders, problem.op->parts[slice.part].weight.order());
    args.x = {reinterpret_cast<char*>(blocks_of(order - orders.begin(), first)),
              sizeof(QuantizedBlock)};
    kernels_.quantized.integer_gemm(args);
  } else if (panel.columns) {
    (panel.format ? kernels_.quantized.fp8_gemm : kernels_.gemm)(args);
  }
  const bool is_centred = problem.op->parts[0].centre.has_value(),
             is_past_end = panel.columns < slice.num_columns;
  for (int row = 0; (is_centred || is_past_end) && row < count; ++row) {
    float* own = sums + row * kPanelColumns;
    for (int c = 0; is_centred && c < kPanelColumns; ++c) own[c] += shifts_[first + row];
    std::fill(own + panel.columns, own + kPanelColumns, 0.f);  // for added tokens
  }
  kernels_.expand(problem.expansions[slice.part], slice.panel, first, first + count, sums);
  add_extras(problem, slice, first, first + count, sums, scratch);
}

void OpRunner::shrink(std::span<const GemmProblem> problems) {
  struct Task {
    const LoraSegment* segment;
    const LinearLora* lora;
    int panel, first, count;
  };
  const int band_rows = round_up(4 * kTileRows, kernels_.tile_rows);
  const Rows src = problems.front().src;
  std::vector<Task> tasks;
  for (const GemmProblem& problem : problems) {
    for (const LoraSegment& segment : problem.segments) {
      const int begin = std::max(problem.begin, segment.begin);
      const int end = std::min(problem.end, segment.end);
      const LinearLora& lora = segment.adapter->lora_of(*problem.op);
      for (int row = begin; !lora.input_gain.empty() && row < end; ++row) {
        kernels_.scale_narrow(src.row(row), problem.op->src.width, lora.input_gain.data());
      }
      for (int panel = 0; panel < lora.a.num_panels(); ++panel) {
        for (int first = begin; first < end; first += band_rows) {
          tasks.push_back({&segment, &lora, panel, first, std::min(band_rows, end - first)});
        }
      }
    }
  }
  const auto panel_of = [](const Task& task) { return task.lora->a.panel(task.panel); };
  pool_->run(tasks.size(), [&](size_t index, int thread) {
    const auto [segment, own, number, first, count] = tasks[index];
    const Panel panel = panel_of(tasks[index]);
    const int column = number * kPanelColumns;
    float* sums = scratch_[thread].sums;
    const LinearLora& lora = *own;
    const Span ahead[] = {span_of(&lora.scales[column], panel.columns),
                          span_of(lora.parts.data(), lora.parts.size()),
                          index + 1 < tasks.size() ? panel_of(tasks[index + 1]).span() : Span{}};
    kernels_.gemm({src.from(first), count, panel, sums, false, ahead});
    kernels_.finish_narrow(
        sums, count, panel.columns, &lora.scales[column], segment->strength,
        segment->shrunk.from(first - segment->begin, column * kernels_.narrow_bytes));
  });
}

void OpRunner::add_extras(const GemmProblem& problem, const Linear::Slice& slice, int begin,
                          int end, float* all_sums, Scratch& scratch) const {
  const size_t column = slice.panel * kPanelColumns;
  for (const LoraSegment* each : problem.with_extras) {
    const LoraSegment& segment = *each;
    const int first = std::max(begin, segment.begin), count = std::min(end, segment.end) - first;
    if (count <= 0) continue;
    const LinearLora& lora = segment.adapter->lora_of(*problem.op);
    const auto& [b, _, patches, gain, bias] = lora.parts[slice.part];
    float* sums = all_sums + (first - begin) * kPanelColumns;
    if (slice.panel < std::ssize(patches) && patches[slice.panel].outputs()) {
      kernels_.gemm(
          {problem.src.from(first), count, patches[slice.panel].panel(0), scratch.extra_sums});
      kernels_.adjust(sums, count, nullptr, as_rows(scratch.extra_sums), segment.strength);
    }
    if (column < gain.size() || column < bias.size()) {
      const Rows same = {column < bias.size() ? (char*)&bias[column] : nullptr, 0};
      kernels_.adjust(sums, count, column < gain.size() ? &gain[column] : nullptr, same,
                      segment.strength);
    }
  }
}

}  // namespace multigraft
