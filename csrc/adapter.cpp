#include "adapter.h"

#include <algorithm>
#include <span>

#include "require.h"

namespace multigraft {

namespace {

// Each part's ranks start on a word.
int padded_rank(const Change& change) { return change.a ? round_up(change.a->outputs, 2) : 0; }

// Exact for factors, so that they share one run of huge pages. Other matrices spill over.
size_t chunk_bytes(const Model& model, const std::vector<Change>& changes) {
  size_t bytes = kLineBytes;
  for (const Change& change : changes) {
    require(change.a.has_value() == change.b.has_value(), "an adapter has half a pair of factors");
    require(std::ssize(change.indices) == (change.rows ? change.rows->outputs : 0) &&
                std::ranges::is_sorted(change.indices) &&
                (change.indices.empty() || change.indices.front() >= 0),
            "an adapter's rows do not match their indices");
    if (change.a) {
      bytes += Matrix::bytes(model.kernels, padded_rank(change), change.a->inputs) +
               Matrix::bytes(model.kernels, change.b->outputs, change.b->inputs);
    }
  }
  return std::max<size_t>(bytes, 1 << 16);
}

Matrix packed(const Kernels& kernels, Arena& arena, const Tensor& tensor, int outputs = 0) {
  Matrix matrix(kernels, arena, std::max(outputs, tensor.outputs), tensor.inputs);
  matrix.fill(kernels, tensor);
  return matrix;
}

Graft::Part pack_part(const Model& model, Arena& arena, const Linear& op, const Change& change) {
  const Kernels& kernels = model.kernels;
  const int outputs = op.parts[change.site.part].weight.outputs();
  const int most = outputs + (op.grows ? kMaxAddedTokens : 0);
  const auto fits = [&](int64_t count) { return count >= outputs && count <= most; };
  const auto whole_panels = [&](std::vector<float> values) {
    require(values.empty() || fits(values.size()), "an adapter's vector does not fit its module");
    values.resize(round_up(values.size(), kPanelColumns));
    return values;
  };
  Graft::Part part = {{}, 0, {}, whole_panels(change.gain), whole_panels(change.bias)};
  if (change.a) {
    require(change.a->inputs == op.src.width && fits(change.b->outputs) &&
                change.a->outputs == change.b->inputs,
            "an adapter's factors do not fit their module");
    // A narrow panel leaves rubbish in the sums beside it, where added tokens would be.
    const int width = op.grows ? round_up(change.b->outputs, kPanelColumns) : 0;
    part.b = packed(kernels, arena, *change.b, width);
  }
  if (change.rows) {
    require(change.rows->inputs == op.src.width && change.indices.back() < most,
            "an adapter's rows do not fit their module");
    part.rows.resize(change.indices.back() / kPanelColumns + 1);
    for (int row = 0; row < change.rows->outputs; ++row) {
      Matrix& panel = part.rows[change.indices[row] / kPanelColumns];
      if (panel.outputs() == 0) panel = Matrix(kernels, arena, kPanelColumns, op.src.width);
      panel.fill(kernels, change.rows->slice(row, 1), change.indices[row] % kPanelColumns);
    }
  }
  return part;
}

Graft pack_linear(const Model& model, Arena& arena, std::span<const Change> joined) {
  const Linear& op = *model.linears.at(joined.front().site.index);
  Graft graft;
  graft.parts.resize(op.parts.size());
  for (const Change& change : joined) {
    graft.scales.insert(graft.scales.end(), padded_rank(change), change.scale);
  }
  graft.a = Matrix(model.kernels, arena, graft.scales.size(), op.src.width);
  int first_rank = 0;
  for (const Change& change : joined) {
    Graft::Part& part = graft.parts.at(change.site.part);
    part = pack_part(model, arena, op, change);
    if (change.a) graft.a.fill(model.kernels, *change.a, part.first_rank = first_rank);
    first_rank += padded_rank(change);
    graft.has_extras |= !part.rows.empty() || !part.bias.empty() ||
                        (!part.gain.empty() &&
                         std::ssize(part.gain) != part.b.num_panels() * kPanelColumns);
    if (change.input_gain.empty()) continue;
    require(op.parts.size() == 1 && std::ssize(change.input_gain) == op.src.width,
            "an adapter's input gain does not fit its module");
    graft.input_gain = change.input_gain;
  }
  return graft;
}

TableGraft pack_table(const Model& model, Arena& arena, const Change& change) {
  const int width = model.table_widths.at(change.site.index);
  require((!change.a || (change.a->inputs == change.b->outputs && change.b->inputs == width)) &&
              (!change.rows || change.rows->inputs == width) &&
              (change.gain.empty() || std::ssize(change.gain) == width),
          "an adapter does not fit its embedding");
  const auto pack = [&](const std::optional<Tensor>& tensor) {
    return tensor ? packed(model.kernels, arena, *tensor) : Matrix();
  };
  return {pack(change.a), pack(change.b), pack(change.rows),
          change.scale,   change.indices, change.gain};
}

NormGraft pack_norm(const Model& model, const Change& change) {
  const size_t width = model.norm_widths.at(change.site.index);
  require((change.gain.empty() || change.gain.size() == width) &&
              (change.bias.empty() || change.bias.size() == width),
          "an adapter does not fit its norm");
  return {change.gain, change.bias};
}

}  // namespace

void TableGraft::apply(const Kernels& kernels, int index, float strength, float* dst) const {
  if (const auto at = std::ranges::lower_bound(indices, index);
      at != indices.end() && *at == index) {
    rows.add_output(kernels, at - indices.begin(), strength, dst);
  }
  for (int rank = 0; index < a.outputs() && rank < b.outputs(); ++rank) {
    b.add_output(kernels, rank, strength * scale * a.at(kernels, index, rank), dst);
  }
  for (size_t i = 0; i < gain.size(); ++i) dst[i] *= gain[i];
}

Adapter::Adapter(const Model& model, std::vector<Change> changes)
    : model(model), grafts(model.linears.size()), arena_(chunk_bytes(model, changes)) {
  std::ranges::sort(changes, {}, &Change::site);
  require(std::ranges::adjacent_find(changes, {}, &Change::site) == changes.end(),
          "an adapter changes a module twice");
  for (auto first = changes.begin(), end = first; first != changes.end(); first = end) {
    const auto [kind, index, _] = first->site;
    while (end != changes.end() && end->site.kind == kind && end->site.index == index) ++end;
    if (kind == Site::kLinear) {
      const Graft& graft = grafts.at(index) = pack_linear(model, arena_, {first, end});
      max_joined_rank = std::max(max_joined_rank, graft.a.outputs());
    } else if (kind == Site::kTable) {
      tables.resize(model.table_widths.size());
      tables.at(index) = pack_table(model, arena_, *first);
    } else {
      norms.resize(model.norm_widths.size());
      norms.at(index) = pack_norm(model, *first);
    }
  }
}

}  // namespace multigraft
