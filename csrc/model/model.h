// The op list, the memory of its weights, and the sizes that follow from it.
#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "memory.h"
#include "model/ops.h"
#include "pool.h"

namespace multigraft {

// A model is built op by op, checks each op as it is added, and is constant after `seal`.
class Model {
 public:
  Model(const std::string& isa, bool bfloat16, int num_threads, bool is_tower);

  Buffer add_buffer(int width, bool narrow);
  // `order` lists the input that each stored one belongs to, or is empty.
  Matrix add_matrix(int outputs, int inputs, std::optional<Format> format, std::vector<int> order);
  // Fills whole panels from `first_output` on, so that a large tensor can be read in parts.
  void pack(Matrix matrix, int first_output, const Tensor& tensor);
  void pack(Matrix matrix, int first_output, const QuantizedTensor& tensor);
  // Returns the op's sites, in the order of its fields.
  std::vector<Site> add(Op op);
  const Model& seal();
  void expect(const Buffer& buffer, bool narrow, int64_t width) const;
  void expect_own(const std::optional<Matrix>& matrix) const;

  const Linear& head() const { return *linears.back(); }
  int max_vocab_size() const { return head().dst.width + (head().grows ? kMaxAddedTokens : 0); }
  size_t head_words(size_t head_size) const {
    return 2 * kPageTokens * head_size / kernels.values_per_word;
  }

  const Kernels& kernels;
  const bool is_tower;  // or else a decoder
  std::vector<Buffer> buffers;
  std::deque<Op> ops;
  std::vector<const Linear*> linears, expert_linears;
  std::vector<const Experts*> mixtures;
  std::vector<const AttendAll*> attentions;  // of a tower
  const Merge* merge = nullptr;
  int image_width = 0;  // of an image's embeddings, if an Embed takes them
  std::vector<int> embedding_widths, norm_widths;
  std::vector<size_t> page_words;  // of each block table, over its layers and heads
  size_t slot_floats = 0;
  size_t max_input_orders = 0;  // of any linear op
  int max_head_size = 0;
  int max_state_heads = 0, max_state_depth = 0;
  int num_tokens = INT32_MAX, num_positions = INT32_MAX;  // that the embeddings hold

 private:
  void expect(const Columns& columns, bool narrow, int64_t width) const;
  void expect_filled(const std::optional<Matrix>& matrix) const;
  void compress(Matrix matrix, int first_output, const Tensor& tensor);
  void fill(const Matrix& matrix, int first_output, int outputs, const auto& fill_panel);
  int64_t slice(Linear& op, Site::Kind kind, int index);
  size_t take_state(size_t floats);
  void expect_heads(const auto& attention, bool has_kv);
  void grow_head();
  void lay_out_tables();
  void share_out_kv();
  void bind(Embed& op);
  void bind(Angles& op);
  void bind(Norm& op);
  void bind(Linear& op);
  void bind(Rope& op);
  void bind(Attend& op);
  void bind(Activate& op);
  void bind(Gather& op);
  void bind(Gate& op);
  void bind(Scale& op);
  void bind(Convolve& op);
  void bind(Recurrence& op);
  void bind(DeltaRule& op);
  void bind(SelectiveScan& op);
  void bind(Experts& op);
  void bind(Select& op);
  void bind(AttendAll& op);
  void bind(Clamp& op);
  void bind(Standardize& op);
  void bind(Merge& op);

  std::optional<Pool> packers_;
  Linear* just_bound_ = nullptr;
  Arena arena_{64 << 20};
  std::set<Matrix> matrices_;
  std::deque<Format> formats_;
  std::set<std::vector<int>> orders_;  // each once, so that equal orders have equal addresses
  std::map<int, const Attend*> kv_owners_;  // by layer
  std::map<int, size_t> window_words_;      // of a page
  std::vector<Site> new_sites_;
  bool selected_ = false, sealed_ = false, broken_ = false;
};

}  // namespace multigraft
