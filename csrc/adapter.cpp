#include "adapter.h"

#include <algorithm>
#include <span>

#include "require.h"

namespace multigraft {

namespace {

// Each part's ranks start on a word.
int padded_rank(const Factors& factors) { return round_up(factors.a.outputs, 2); }

size_t checked_bytes(const Model& model, const std::vector<Factors>& all) {
  size_t bytes = 0;
  for (const Factors& factors : all) {
    require(size_t(factors.linear) < model.linear_ops.size(), "no such linear op");
    const Matrix& weight = model.linear(factors.linear).parts.at(factors.part).weight;
    require(factors.a.inputs == weight.inputs() && factors.b.outputs == weight.outputs() &&
                factors.a.outputs == factors.b.inputs,
            "an adapter's factors do not fit their module");
    bytes += Matrix::bytes(model.kernels, padded_rank(factors), weight.inputs()) +
             Matrix::bytes(model.kernels, weight.outputs(), factors.b.inputs);
  }
  return bytes;
}

Graft pack(const Model& model, Arena& arena, std::span<const Factors> joined) {
  const Linear& op = model.linear(joined.front().linear);
  Graft graft;
  graft.parts.resize(op.parts.size());
  for (const Factors& factors : joined) {
    graft.parts[factors.part].first_rank = graft.scales.size();
    graft.scales.insert(graft.scales.end(), padded_rank(factors), factors.scale);
  }
  graft.a = Matrix(model.kernels, arena, graft.scales.size(), op.src.width);
  for (const Factors& factors : joined) {
    Graft::Part& part = graft.parts[factors.part];
    require(part.b.outputs() == 0, "a module has two pairs of factors");
    graft.a.fill(model.kernels, factors.a, part.first_rank);
    part.b = Matrix(model.kernels, arena, factors.b.outputs, factors.b.inputs);
    part.b.fill(model.kernels, factors.b);
  }
  return graft;
}

}  // namespace

Adapter::Adapter(const Model& model, std::vector<Factors> factors)
    : model(model), grafts(model.linear_ops.size()), arena_(checked_bytes(model, factors)) {
  std::ranges::sort(factors, {}, [](const Factors& f) { return std::pair(f.linear, f.part); });
  for (auto first = factors.begin(), end = first; first != factors.end(); first = end) {
    while (end != factors.end() && end->linear == first->linear) ++end;
    const Graft& graft = grafts[first->linear] = pack(model, arena_, {first, end});
    max_joined_rank = std::max(max_joined_rank, graft.a.outputs());
  }
}

}  // namespace multigraft
