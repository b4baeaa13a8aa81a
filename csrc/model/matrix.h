// A weight matrix, packed for the GEMM kernel.
#pragma once

#include <algorithm>
#include <compare>

#include "kernels.h"
#include "memory.h"

namespace multigraft {

// A row-major array as a checkpoint holds it: (outputs, inputs).
struct Tensor {
  const void* data;
  Dtype dtype;
  int outputs;
  int inputs;

  Tensor slice(int first, int count) const {
    const size_t row_bytes = size_t(inputs) * (dtype == Dtype::kFloat32 ? 4 : 2);
    return {static_cast<const char*>(data) + first * row_bytes, dtype, count, inputs};
  }
};

// Some rows of a quantized matrix: a row-major array for each field, with a byte for each code.
struct QuantizedTensor {
  std::array<const uint8_t*, Format::kEnd> fields;
  int outputs;
};

// Each output is a column, stored in panels of kPanelColumns. The last panel has its true width.
class Matrix {
 public:
  Matrix() = default;
  Matrix(const Kernels& kernels, Arena& arena, int outputs, int inputs,
         const Format* format = nullptr, const int* order = nullptr);
  // A matrix whose panels get their memory from `place_panel`, once their size is known.
  static Matrix compressed(const Kernels& kernels, Arena& arena, int outputs, int inputs);

  static size_t bytes(const Kernels& kernels, size_t outputs, size_t inputs) {
    return round_up(sizeof(Word) * outputs * ceil_div(inputs, kernels.values_per_word), kLineBytes);
  }

  auto operator<=>(const Matrix&) const = default;

  int outputs() const { return outputs_; }
  int inputs() const { return inputs_; }
  const Format* format() const { return format_; }  // if quantized
  bool has_integers() const { return format_ && !format_->is_fp8; }
  bool is_compressed() const { return panels_; }
  const int* order() const { return order_; }  // of the inputs, if they are stored in another
  int num_panels() const { return ceil_div(outputs_, kPanelColumns); }
  Span span() const {  // of a plain matrix
    return {reinterpret_cast<const char*>(words_), sizeof(Word) * outputs_ * depth_};
  }
  Panel panel(int index) const {
    if (index >= num_panels()) return {nullptr, 0, 0};
    if (panels_) return panels_[index];
    return {words_ + index * panel_words_, depth_,
            std::min(kPanelColumns, outputs_ - index * kPanelColumns), format_};
  }

  // Copies or quantizes one panel from the tensor's first rows.
  void fill_panel(const Kernels& kernels, const Tensor& tensor, int index);
  void fill_panel(const Kernels& kernels, const QuantizedTensor& tensor, int first_row, int index);
  // Makes a panel in `words` from the tensor's first rows, compressed if that pays.
  Panel compress_panel(const Kernels& kernels, const Tensor& tensor,
                       std::vector<Word>& words) const;
  void place_panel(int index, Panel panel) { panels_[index] = panel; }
  // Copies the tensor into a plain matrix's columns from `first_output` on.
  void fill(const Kernels& kernels, const Tensor& tensor, int first_output = 0);
  float at(const Kernels& kernels, int output, int input) const;  // of a plain matrix
  // dst += factor * the weights of one output, which lets a tied head serve as the embedding.
  void add_output(const Kernels& kernels, int output, float factor, float* dst) const;

 private:
  Panel plain_panel(const Kernels& kernels, const Tensor& tensor, std::vector<Word>& words) const;
  void add_quantized_output(const Kernels& kernels, int output, float factor, float* dst) const;

  Word* words_ = nullptr;
  Panel* panels_ = nullptr;  // in place of `words_`, if compressed
  size_t panel_words_ = 0;
  int outputs_ = 0, inputs_ = 0, depth_ = 0;
  const Format* format_ = nullptr;
  const int* order_ = nullptr;
};

}  // namespace multigraft
