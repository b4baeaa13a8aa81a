// The op list with its weights packed. The ops mean what multigraft/model/ops.py says.
#pragma once

#include <optional>
#include <variant>
#include <vector>

#include "kernels.h"
#include "matrix.h"
#include "memory.h"

namespace multigraft {

struct Buffer {
  int index;
  int width;
  bool narrow;
};

struct Projection {
  Matrix weight;
  std::vector<float> bias;  // or none
};

struct Embed {
  Buffer dst;
  Matrix tokens;
  std::optional<Matrix> positions;
};

struct Angles {
  Buffer dst;
  std::vector<float> frequencies;
  float magnitude;
};

struct Norm {
  Buffer src, dst;
  std::vector<float> weight, bias;
  float eps;
  bool centred;
};

struct Linear {
  // A panel of one part, and where its columns go in dst.
  struct Slice {
    int part, panel, column;
  };

  Buffer src, dst;
  std::vector<Projection> parts;
  bool accumulate;
  int index = 0;  // among the linear ops
  std::vector<Slice> slices = {};

  Panel panel(const Slice& slice) const { return parts[slice.part].weight.panel(slice.panel); }
};

struct Rope {
  Buffer qkv, angles;
  int num_heads, head_size;
};

struct Attend {
  Buffer qkv, dst;
  int num_heads, num_kv_heads, head_size;
  float scale;
  size_t page_offset_words = 0;
};

struct Activate {
  Buffer src, dst;
  Activation function;
};

struct Select {
  std::vector<Buffer> buffers;
};

using Op = std::variant<Embed, Angles, Norm, Linear, Rope, Attend, Activate, Select>;

// Built op by op, each checked as it is added, and constant from the first `seal` on.
class Model {
 public:
  Model(const std::string& isa, bool bfloat16) : kernels(find_kernels(isa, bfloat16)) {}

  Buffer add_buffer(int width, bool narrow);
  Matrix pack(const Tensor& tensor);
  void add(Op op);
  const Model& seal();

  const Linear& linear(size_t index) const { return std::get<Linear>(ops[linear_ops[index]]); }
  const Linear& head() const { return linear(linear_ops.size() - 1); }
  size_t head_words(const Attend& op) const {
    return 2 * kPageTokens * op.head_size / kernels.values_per_word;
  }

  const Kernels& kernels;
  std::vector<Buffer> buffers;
  std::vector<Op> ops;
  std::vector<size_t> linear_ops;
  size_t page_words = 0;  // of all layers and heads
  int max_head_size = 0;
  int num_tokens = INT32_MAX, num_positions = INT32_MAX;  // that the embeddings hold

 private:
  void expect(const Buffer& buffer, bool narrow, int64_t width) const;
  void bind(Embed& op);
  void bind(Angles& op);
  void bind(Norm& op);
  void bind(Linear& op);
  void bind(Rope& op);
  void bind(Attend& op);
  void bind(Activate& op);
  void bind(Select& op);

  Arena arena_{64 << 20};
  bool selected_ = false, sealed_ = false;
};

}  // namespace multigraft
