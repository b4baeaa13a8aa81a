// The ops, with their weights packed. They mean what multigraft/model/ops.py says.
#pragma once

#include <compare>
#include <concepts>
#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"
#include "model/matrix.h"

namespace multigraft {

inline constexpr int kMaxAddedTokens = 1 << 16;
inline constexpr int kRotaryAxes = 3;

struct Buffer {
  int index;
  int width;
  bool narrow;
};

struct Columns {
  Buffer buffer;
  int start, width;
};

// A module that adapters can change.
struct Site {
  enum Kind { kLinear, kExpert, kEmbedding, kNorm } kind;
  int index;  // among its kind
  int part;

  auto operator<=>(const Site&) const = default;
};

struct Projection {
  Matrix weight;
  std::vector<float> bias;  // or none
  std::optional<Matrix> centre = {};  // the mean row, which was subtracted from `weight`
};

struct Embed {
  Buffer dst;
  Matrix tokens;
  std::optional<Matrix> positions;
  float scale;
  std::optional<Matrix> centre;  // of `tokens`, as in Projection
  bool takes_images;
  int index = 0;  // of `tokens` among the embeddings, with `positions` next
};

struct Angles {
  Buffer dst;
  std::vector<float> frequencies;
  float magnitude;
  std::vector<int> axes;  // one for each frequency, or none
};

// Normalizes `count` groups of `size` columns, from `column` on, so it covers NormHeads too.
struct Norm {
  Buffer src, dst;
  int column, count, size;
  std::vector<float> weight, bias;  // for one group, or for all
  float eps;
  bool centred, accumulate;
  int index = 0;  // among the norms
};

struct Gather {
  std::vector<Columns> parts;
  Buffer dst;
};

struct Gate {
  Columns src, gate;
  Buffer dst;
  Activation function;
  bool accumulate;
};

// columns *= factor * (1 + beta * log(1 + position / period)), so it covers ScaleByPosition too.
struct Scale {
  Columns columns;
  float factor, beta;
  int period;
};

struct Activate {
  Buffer src, dst;
  Activation function;
  bool fused = false;  // into the Linear before it
};

struct Attend;

struct Linear {
  // A panel of one part, and where its columns go in dst.
  struct Slice {
    int part, panel, column, num_columns;
    Panel weights = {};  // a copy, since each step would miss the cache on the way to the matrix
  };

  Buffer src, dst;
  std::vector<Projection> parts;
  Epilogue epilogue;
  int index = 0;     // among the linear ops, or among those of its mixture
  int mixture = -1;  // the index of the Experts op that it is a part of
  // The input is quantized once for each order that an integer part has. Null is the plain order.
  std::vector<const int*> input_orders = {};
  std::vector<Slice> slices = {};
  bool grows = false;  // whether the slices go on past the weights, for added tokens
  const Activate* activate = nullptr;  // fused; if gated, slices alternate between gate and up
  // The next attention, and the part of its KV that this op prefetches.
  const Attend* attend = nullptr;
  float first_share = 0, last_share = 0;

  int slices_per_task() const { return activate ? dst.width / activate->dst.width : 1; }
};

struct Rope {
  Buffer qkv, angles;
  int num_heads, head_size, num_sections;
};

struct Attend {
  Buffer qkv, dst;
  int layer, num_heads, num_kv_heads, head_size;
  float scale;
  int window;
  float soft_cap;
  std::vector<float> slopes, sinks;
  bool is_bidirectional;
  int table = 0;
  size_t page_offset_words = 0;

  bool stores_kv() const { return qkv.width != dst.width; }
};

struct AttendAll {
  Buffer qkv, dst;
  int num_heads, num_kv_heads, head_size;
  float scale;
  int index = 0;        // among the attentions
  size_t place = 0;     // among all ops
  int padded_size = 0;  // of a head as it is stored, with zeros at its end
};

struct Clamp {
  Buffer src, dst;
  float low, high;
};

struct Standardize {
  Buffer buffer;
  float factor;
  std::vector<float> mean, scale;
};

struct Merge {
  Buffer src, dst;
  int count;
};

struct Convolve {
  Columns src;
  Buffer dst;
  std::vector<float> weight, bias;  // the weight is [taps][columns]
  Activation function;
  size_t state_offset = 0;  // in a slot, in floats

  int taps() const { return weight.size() / dst.width; }
};

// What the delta rule and Mamba-2's scan share. Each head has a state of [depth][head_size], and
// a group of heads has one key and one query, each of `depth` values.
struct Recurrence {
  Buffer src, dst;
  Columns time_steps;
  std::vector<float> decay_rates, time_step_biases;  // a rate is exp(a_log)
  int num_groups, num_heads, depth, head_size;
  size_t state_offset = 0;  // in a slot, in floats

  size_t head_floats() const { return depth * round_up(head_size, kStateAlignment); }
};

struct DeltaRule {
  Recurrence heads;
  Columns gains;
};

struct SelectiveScan {
  Recurrence heads;
  std::vector<float> skips;
  float min_time_step, max_time_step;
};

struct Routing {
  int top_k;
  bool sigmoid;
  std::vector<float> choice_bias;
  int num_groups, top_groups;
  bool normalize;
  float eps, scale;
  std::vector<float> expert_scales;
};

struct Experts {
  // These ops have no buffers, as they work on a copy of the rows that chose them.
  struct Expert {
    Linear up, down;  // `up` begins with the gate, if there is one
  };

  Buffer src, router, dst;
  std::vector<Projection> parts;  // of each expert in turn, until they move to `experts`
  Routing routing;
  Activation function;
  std::optional<ClampedSwiglu> swiglu;  // in place of `function`
  bool accumulate;
  int index = 0;  // among the mixtures
  std::vector<Expert> experts = {};

  int inner_size() const { return experts[0].down.src.width; }
};

struct Select {
  std::vector<Buffer> buffers;
};

using Op = std::variant<Embed, Angles, Norm, Linear, Gather, Activate, Gate, Scale, Rope, Attend,
                        Convolve, DeltaRule, SelectiveScan, Experts, Select, AttendAll, Clamp,
                        Standardize, Merge>;

template <class Kind, class... Kinds>
inline constexpr bool kIsOneOf = (std::same_as<Kind, Kinds> || ...);
template <class Kind>
inline constexpr bool kIsDecoderOp = !kIsOneOf<Kind, AttendAll, Clamp, Standardize, Merge>;
template <class Kind>
inline constexpr bool kIsTowerOp =
    !kIsDecoderOp<Kind> || kIsOneOf<Kind, Norm, Linear, Gather, Activate, Gate, Rope>;

}  // namespace multigraft
