// Checks each op as a model takes it, and works out what the runner needs to know of it.
#include <utility>

#include "model/model.h"
#include "require.h"

namespace multigraft {

namespace {

bool is_empty_or(const std::vector<float>& values, int64_t size) {
  return values.empty() || std::ssize(values) == size;
}

// Puts each panel of an activation's gate before the panel that it multiplies, if they line up.
bool pair_slices(std::vector<Linear::Slice>& slices, int width) {
  std::vector<Linear::Slice> paired;
  for (size_t i = 0, half = slices.size() / 2; i < half; ++i) {
    if (slices.size() % 2 || slices[i].column + width != slices[half + i].column) return false;
    paired.insert(paired.end(), {slices[i], slices[half + i]});
  }
  if (paired.empty()) return false;
  slices = paired;
  return true;
}

void check(const Routing& routing, int count) {
  require(routing.num_groups > 0 && count % routing.num_groups == 0 && routing.top_groups > 0 &&
              routing.top_groups <= routing.num_groups,
          "the experts' groups are out of range");
  require(routing.top_k > 0 && routing.top_k <= count / routing.num_groups * routing.top_groups,
          "top_k is out of range");
  require(is_empty_or(routing.choice_bias, count) && is_empty_or(routing.expert_scales, count),
          "a router's vector has the wrong size");
}

}  // namespace

void Model::expect(const Buffer& buffer, bool narrow, int64_t width) const {
  const Buffer& own = buffers.at(buffer.index);
  require(own.width == buffer.width && own.narrow == buffer.narrow, "another model's buffer");
  require(buffer.narrow == narrow, "only GEMMs read narrow buffers, and they read no other");
  require(buffer.width == width, "a buffer has the wrong width");
}

void Model::expect(const Columns& columns, bool narrow, int64_t width) const {
  expect(columns.buffer, narrow, columns.buffer.width);
  require(columns.width == width && columns.start >= 0 && width > 0 &&
              columns.start + width <= columns.buffer.width,
          "columns do not fit their buffer");
}

// Another model's matrix may have another layout, and its memory goes when that model does.
void Model::expect_own(const std::optional<Matrix>& matrix) const {
  require(!matrix || matrices_.contains(*matrix), "another model's matrix");
}

void Model::expect_filled(const std::optional<Matrix>& matrix) const {
  expect_own(matrix);
  for (int index = 0; matrix && index < matrix->num_panels(); ++index) {
    require(matrix->panel(index).words, "a matrix is not filled");
  }
}

void Model::bind(Embed& op) {
  for (const auto& each : {std::optional(op.tokens), op.positions, op.centre}) expect_filled(each);
  require(!selected_, "Embed must come before Select");
  expect(op.dst, false, op.tokens.inputs());
  if (op.centre) expect(op.dst, false, op.centre->inputs());
  num_tokens = std::min(num_tokens, op.tokens.outputs());
  if (op.positions) {
    expect(op.dst, false, op.positions->inputs());
    num_positions = std::min(num_positions, op.positions->outputs());
  }
  if (op.takes_images) {
    require(!image_width || image_width == op.dst.width, "images have embeddings of one width");
    image_width = op.dst.width;
  }
  op.index = embedding_widths.size();
  for (int i = 0; i < 1 + op.positions.has_value(); ++i) {
    new_sites_.push_back({Site::kEmbedding, op.index + i, 0});
    embedding_widths.push_back(op.dst.width);
  }
}

void Model::bind(Angles& op) {
  require(!selected_, "Angles must come before Select");
  expect(op.dst, false, 2 * op.frequencies.size());
  const auto is_axis = [](int axis) { return axis >= 0 && axis < kRotaryAxes; };
  require((op.axes.empty() || op.axes.size() == op.frequencies.size()) &&
              std::ranges::all_of(op.axes, is_axis),
          "a rotary axis is missing or out of range");
}

void Model::bind(Norm& op) {
  expect(op.src, false, op.src.width);
  expect(op.dst, op.dst.narrow && !op.accumulate, op.src.width);
  require(op.column >= 0 && op.count > 0 && op.size > 0 &&
              op.column + int64_t{op.count} * op.size <= op.src.width &&
              (std::ssize(op.weight) == op.size || std::ssize(op.weight) == op.count * op.size),
          "a norm does not fit its buffer");
  require(is_empty_or(op.bias, op.weight.size()), "a bias has the wrong size");
  op.index = norm_widths.size();
  new_sites_.push_back({Site::kNorm, op.index, 0});
  norm_widths.push_back(op.weight.size());
}

// Lists the op's slices and sites, and returns the width of its result.
int64_t Model::slice(Linear& op, Site::Kind kind, int index) {
  int64_t width = 0;
  for (int part = 0; part < std::ssize(op.parts); ++part) {
    const auto& [weight, bias, centre] = op.parts[part];
    expect_filled(weight);
    expect_filled(centre);
    require(!centre || (kind == Site::kLinear && op.parts.size() == 1 &&
                        centre->inputs() == weight.inputs() && centre->outputs() == 1 &&
                        !centre->format()),
            "bad centre");
    if (weight.has_integers() && !std::ranges::count(op.input_orders, weight.order())) {
      op.input_orders.push_back(weight.order());
      max_input_orders = std::max(max_input_orders, op.input_orders.size());
    }
    require(weight.inputs() == op.src.width, "a matrix has the wrong width");
    require(is_empty_or(bias, weight.outputs()), "a bias has the wrong size");
    for (int panel = 0; panel < weight.num_panels(); ++panel) {
      op.slices.push_back({part, panel, static_cast<int>(width + panel * kPanelColumns),
                           weight.panel(panel).columns, weight.panel(panel)});
    }
    new_sites_.push_back({kind, index, part});
    width += weight.outputs();
  }
  return width;
}

void Model::bind(Linear& op) {
  op.index = linears.size();
  linears.push_back(just_bound_ = &op);
  expect(op.src, true, op.src.width);
  expect(op.dst, false, slice(op, Site::kLinear, op.index));
}

void Model::bind(Gather& op) {
  int64_t width = 0;
  for (const Columns& part : op.parts) {
    expect(part, false, part.width);
    require(part.buffer.index != op.dst.index, "Gather cannot work in place");
    width += part.width;
  }
  expect(op.dst, op.dst.narrow, width);
}

void Model::bind(Gate& op) {
  expect(op.dst, op.dst.narrow && !op.accumulate, op.dst.width);
  expect(op.src, op.src.buffer.narrow, op.dst.width);
  expect(op.gate, false, op.gate.width);
  require(op.src.width % op.gate.width == 0, "a gate's width must divide its source's");
}

void Model::bind(Scale& op) {
  expect(op.columns, false, op.columns.width);
  require(op.period > 0, "a period is out of range");
}

void Model::bind(Rope& op) {
  expect(op.qkv, false, op.qkv.width);
  expect(op.angles, false, op.angles.width);
  require(op.num_heads > 0 && op.angles.width <= op.head_size &&
              int64_t{op.num_heads} * op.head_size <= op.qkv.width,
          "Rope's heads do not fit");
  require(op.num_sections > 0 && op.head_size % op.num_sections == 0 &&
              op.angles.width / 2 % op.num_sections == 0,
          "Rope's sections must divide its heads and its angles");
}

void Model::expect_heads(const auto& op, bool has_kv) {
  require(op.num_heads > 0 && op.num_kv_heads > 0 && op.num_heads % op.num_kv_heads == 0 &&
              op.head_size > 0 && (is_tower || op.head_size % 2 == 0),
          "heads must have an even size, and key heads must divide them");
  expect(op.dst, op.dst.narrow || !is_tower, int64_t{op.num_heads} * op.head_size);
  expect(op.qkv, false, op.dst.width + has_kv * 2 * op.num_kv_heads * op.head_size);
  max_head_size = std::max(max_head_size, op.head_size);
}

void Model::bind(Attend& op) {
  expect_heads(op, op.stores_kv());
  require(op.window >= 0 && is_empty_or(op.slopes, op.num_heads) &&
              is_empty_or(op.sinks, op.num_heads),
          "a bad window, or bad slopes or sinks");
  const Attend*& owner = kv_owners_[op.layer];
  if (op.stores_kv()) {
    require(!selected_, "an Attend that stores KV must come before Select");
    owner = &op;
    op.page_offset_words = window_words_[op.window];
    window_words_[op.window] += op.num_kv_heads * head_words(op.head_size);
    return;
  }
  require(owner && owner->window == op.window && owner->num_kv_heads == op.num_kv_heads &&
              owner->head_size == op.head_size,
          "no earlier Attend stores KV of this layer, window and shape");
  op.page_offset_words = owner->page_offset_words;
}

// Returns where an op's state begins in a slot.
size_t Model::take_state(size_t floats) {
  require(!selected_, "an op with state must come before Select");
  require(floats <= INT32_MAX, "a state is too large");
  return std::exchange(slot_floats, slot_floats + round_up(floats, kStateAlignment));
}

void Model::bind(Convolve& op) {
  expect(op.dst, false, op.dst.width);
  expect(op.src, false, op.dst.width);
  require(op.src.buffer.index != op.dst.index, "Convolve cannot work in place");
  require(!op.weight.empty() && op.weight.size() % op.dst.width == 0 &&
              is_empty_or(op.bias, op.dst.width),
          "a convolution's weight or bias has the wrong size");
  op.state_offset = take_state(op.weight.size() - op.dst.width);
  op.bias.resize(op.dst.width);
}

void Model::bind(Recurrence& op) {
  require(op.num_groups > 0 && op.num_heads > 0 && op.num_heads % op.num_groups == 0 &&
              op.depth > 0 && op.head_size > 0,
          "a recurrence's groups must divide its heads");
  expect(op.dst, false, int64_t{op.num_heads} * op.head_size);
  expect(op.src, false, op.dst.width + int64_t{2} * op.num_groups * op.depth);
  expect(op.time_steps, false, op.num_heads);
  require(std::ssize(op.decay_rates) == op.num_heads &&
              std::ssize(op.time_step_biases) == op.num_heads,
          "a recurrence needs a rate and a bias for each head");
  op.state_offset = take_state(op.num_heads * op.head_floats());
  max_state_heads = std::max(max_state_heads, op.num_heads);
  max_state_depth = std::max(max_state_depth, op.depth);
}

void Model::bind(DeltaRule& op) {
  bind(op.heads);
  expect(op.gains, false, op.heads.num_heads);
}

void Model::bind(SelectiveScan& op) {
  bind(op.heads);
  require(std::ssize(op.skips) == op.heads.num_heads, "a scan needs a skip for each head");
}

void Model::bind(Activate& op) {
  expect(op.dst, true, op.dst.width);
  expect(op.src, false, op.src.width == op.dst.width ? op.dst.width : 2 * op.dst.width);
  Linear* before = std::exchange(just_bound_, nullptr);
  if (!before || before->dst.index != op.src.index || before->src.index == op.dst.index ||
      before->epilogue.accumulate) {
    return;
  }
  if (op.src.width != op.dst.width && !pair_slices(before->slices, op.dst.width)) return;
  before->activate = &op;
  op.fused = true;
}

void Model::bind(Experts& op) {
  expect(op.src, true, op.src.width);
  expect(op.router, false, op.router.width);
  expect(op.dst, false, op.dst.width);
  const size_t count = op.router.width, num_parts = op.parts.size() / count;
  check(op.routing, count);
  require(op.parts.size() % count == 0 && (num_parts == 3 || (num_parts == 2 && !op.swiglu)),
          "an expert has the wrong number of parts");
  op.index = mixtures.size();
  mixtures.push_back(&op);
  const int inner = op.parts[0].weight.outputs();
  op.experts.resize(count);
  auto next = std::make_move_iterator(op.parts.begin());
  const auto take = [&](Linear& linear, int index, int inputs, int outputs, size_t size) {
    linear = {{-1, inputs, true}, {}, {next, next + size}, {}, index, op.index};
    next += size;
    slice(linear, Site::kExpert, expert_linears.size());
    expert_linears.push_back(&linear);
    for (const Projection& part : linear.parts) {
      require(part.weight.outputs() == outputs, "the experts' shapes differ");
    }
  };
  for (size_t i = 0; i < count; ++i) {
    auto& [up, down] = op.experts[i];
    take(up, 2 * i, op.src.width, inner, num_parts - 1);
    take(down, 2 * i + 1, inner, op.dst.width, 1);
    if (num_parts == 3) pair_slices(up.slices, inner);
  }
  op.parts = {};
}

void Model::bind(Select& op) {
  require(!selected_, "a program has one Select");
  for (const Buffer& buffer : op.buffers) expect(buffer, buffer.narrow, buffer.width);
  selected_ = true;
}

void Model::bind(AttendAll& op) {
  require(!merge, "an attention must come before Merge");
  expect_heads(op, true);
  op.index = attentions.size();
  op.place = ops.size() - 1;
  // A word may hold two values, and a head of 72 would not run on AMX.
  op.padded_size = round_up(op.head_size, kernels.tile_rows == kAmxRows ? kAmxDepth : 2);
  attentions.push_back(&op);
}

void Model::bind(Clamp& op) {
  expect(op.src, false, op.src.width);
  expect(op.dst, op.dst.narrow, op.src.width);
}

void Model::bind(Standardize& op) {
  expect(op.buffer, false, op.buffer.width);
  require(std::ssize(op.mean) == op.buffer.width && std::ssize(op.scale) == op.buffer.width,
          "a mean or a scale has the wrong size");
}

void Model::bind(Merge& op) {
  require(!merge && op.count > 0 && op.count < 1 << 12, "a tower has one Merge, of a few rows");
  require(op.src.index != op.dst.index, "Merge cannot work in place");
  expect(op.src, false, op.src.width);
  const bool is_mean = op.dst.width == op.src.width;
  expect(op.dst, op.dst.narrow, int64_t{op.src.width} * (is_mean ? 1 : op.count));
  merge = &op;
}

}  // namespace multigraft
