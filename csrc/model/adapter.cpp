#include "model/adapter.h"

#include <algorithm>
#include <span>

#include "require.h"

namespace multigraft {

namespace {

// Ranks are padded so that each part of a fused projection starts on a word.
int padded_rank(const ModuleDelta& delta) { return delta.a ? round_up(delta.a->outputs, 2) : 0; }

// The size of all LoRA A and B matrices, so that they share one run of huge pages. Any other
// matrix goes in a further chunk.
size_t chunk_bytes(const Model& model, const std::vector<ModuleDelta>& deltas) {
  size_t bytes = kLineBytes;
  for (const ModuleDelta& delta : deltas) {
    require(delta.a.has_value() == delta.b.has_value(), "an adapter has only one of LoRA A and B");
    require(std::ssize(delta.indices) == (delta.rows ? delta.rows->outputs : 0) &&
                std::ranges::is_sorted(delta.indices) &&
                (delta.indices.empty() || delta.indices.front() >= 0),
            "an adapter's rows do not match their indices");
    if (delta.a) {
      bytes += Matrix::bytes(model.kernels, padded_rank(delta), delta.a->inputs) +
               Matrix::bytes(model.kernels, delta.b->outputs, delta.b->inputs);
    }
  }
  return std::max<size_t>(bytes, 1 << 16);
}

Matrix packed(const Kernels& kernels, Arena& arena, const Tensor& tensor, int outputs = 0) {
  Matrix matrix(kernels, arena, std::max(outputs, tensor.outputs), tensor.inputs);
  matrix.fill(kernels, tensor);
  return matrix;
}

LinearLora::Part pack_part(const Model& model, Arena& arena, const Linear& op,
                           const ModuleDelta& delta) {
  const Kernels& kernels = model.kernels;
  const int outputs = op.parts[delta.site.part].weight.outputs();
  const int most = outputs + (op.grows ? kMaxAddedTokens : 0);
  const auto fits = [&](int64_t count) { return count >= outputs && count <= most; };
  const auto whole_panels = [&](std::vector<float> values) {
    require(values.empty() || fits(values.size()), "an adapter's vector does not fit its module");
    values.resize(round_up(values.size(), kPanelColumns));
    return values;
  };
  LinearLora::Part part = {{}, 0, {}, whole_panels(delta.gain), whole_panels(delta.bias)};
  if (delta.a) {
    require(delta.a->inputs == op.src.width && fits(delta.b->outputs) &&
                delta.a->outputs == delta.b->inputs,
            "LoRA A and B do not fit their module");
    // A narrow panel leaves rubbish in the sums beside it, where added tokens would be.
    const int width = op.grows ? round_up(delta.b->outputs, kPanelColumns) : 0;
    part.b = packed(kernels, arena, *delta.b, width);
  }
  if (delta.rows) {
    require(delta.rows->inputs == op.src.width && delta.indices.back() < most,
            "an adapter's rows do not fit their module");
    part.rows.resize(delta.indices.back() / kPanelColumns + 1);
    for (int row = 0; row < delta.rows->outputs; ++row) {
      Matrix& panel = part.rows[delta.indices[row] / kPanelColumns];
      if (panel.outputs() == 0) panel = Matrix(kernels, arena, kPanelColumns, op.src.width);
      panel.fill(kernels, delta.rows->slice(row, 1), delta.indices[row] % kPanelColumns);
    }
  }
  return part;
}

LinearLora pack_linear(const Model& model, Arena& arena, const Linear& op,
                       std::span<const ModuleDelta> joined) {
  LinearLora lora;
  lora.parts.resize(op.parts.size());
  for (const ModuleDelta& delta : joined) {
    lora.scales.insert(lora.scales.end(), padded_rank(delta), delta.scale);
  }
  lora.a = Matrix(model.kernels, arena, lora.scales.size(), op.src.width);
  int first_rank = 0;
  for (const ModuleDelta& delta : joined) {
    LinearLora::Part& part = lora.parts.at(delta.site.part);
    part = pack_part(model, arena, op, delta);
    if (delta.a) lora.a.fill(model.kernels, *delta.a, part.first_rank = first_rank);
    first_rank += padded_rank(delta);
    lora.has_extras |=
        !part.rows.empty() || !part.bias.empty() ||
        (!part.gain.empty() && std::ssize(part.gain) != part.b.num_panels() * kPanelColumns);
    if (delta.input_gain.empty()) continue;
    require(op.parts.size() == 1 && std::ssize(delta.input_gain) == op.src.width,
            "an adapter's input gain does not fit its module");
    lora.input_gain = delta.input_gain;
  }
  return lora;
}

EmbeddingLora pack_embedding(const Model& model, Arena& arena, const ModuleDelta& delta) {
  const int width = model.embedding_widths.at(delta.site.index);
  require((!delta.a || (delta.a->inputs == delta.b->outputs && delta.b->inputs == width)) &&
              (!delta.rows || delta.rows->inputs == width) &&
              (delta.gain.empty() || std::ssize(delta.gain) == width),
          "an adapter does not fit its embedding");
  const auto pack = [&](const std::optional<Tensor>& tensor) {
    return tensor ? packed(model.kernels, arena, *tensor) : Matrix();
  };
  return {pack(delta.a), pack(delta.b), pack(delta.rows), delta.scale, delta.indices, delta.gain};
}

NormLora pack_norm(const Model& model, const ModuleDelta& delta) {
  const size_t width = model.norm_widths.at(delta.site.index);
  require((delta.gain.empty() || delta.gain.size() == width) &&
              (delta.bias.empty() || delta.bias.size() == width),
          "an adapter does not fit its norm");
  return {delta.gain, delta.bias};
}

}  // namespace

void EmbeddingLora::apply(const Kernels& kernels, int index, float strength, float* dst) const {
  if (const auto at = std::ranges::lower_bound(indices, index);
      at != indices.end() && *at == index) {
    rows.add_output(kernels, at - indices.begin(), strength, dst);
  }
  for (int rank = 0; index < a.outputs() && rank < b.outputs(); ++rank) {
    b.add_output(kernels, rank, strength * scale * a.at(kernels, index, rank), dst);
  }
  for (size_t i = 0; i < gain.size(); ++i) dst[i] *= gain[i];
}

Adapter::Adapter(const Model& model, std::vector<ModuleDelta> deltas)
    : model(model), linears(model.linears.size()), arena_(chunk_bytes(model, deltas)) {
  std::ranges::sort(deltas, {}, &ModuleDelta::site);
  require(std::ranges::adjacent_find(deltas, {}, &ModuleDelta::site) == deltas.end(),
          "an adapter changes a module twice");
  for (auto first = deltas.begin(), end = first; first != deltas.end(); first = end) {
    const auto [kind, index, _] = first->site;
    while (end != deltas.end() && end->site.kind == kind && end->site.index == index) ++end;
    if (kind == Site::kLinear || kind == Site::kExpert) {
      const Linear& op = *(kind == Site::kLinear ? model.linears : model.expert_linears).at(index);
      if (kind == Site::kExpert) {
        experts.resize(model.mixtures.size());
        experts[op.mixture].resize(2 * model.mixtures[op.mixture]->experts.size());
      }
      LinearLora& lora = (kind == Site::kLinear ? linears : experts[op.mixture])[op.index];
      lora = pack_linear(model, arena_, op, {first, end});
      max_joined_rank = std::max(max_joined_rank, lora.a.outputs());
    } else if (kind == Site::kEmbedding) {
      embeddings.resize(model.embedding_widths.size());
      embeddings.at(index) = pack_embedding(model, arena_, *first);
    } else {
      norms.resize(model.norm_widths.size());
      norms.at(index) = pack_norm(model, *first);
    }
  }
}

}  // namespace multigraft
