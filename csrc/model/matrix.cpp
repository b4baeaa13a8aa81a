#include "model/matrix.h"

#include <bit>

namespace multigraft {

Matrix::Matrix(const Kernels& kernels, Arena& arena, int outputs, int inputs, const Format* format,
               const int* order)
    : outputs_(outputs), inputs_(inputs), format_(format), order_(order) {
  depth_ = format ? inputs : ceil_div(inputs, kernels.values_per_word);
  panel_words_ = Panel{nullptr, depth_, kPanelColumns, format}.span().bytes / sizeof(Word);
  words_ = reinterpret_cast<Word*>(arena.take(
      format ? sizeof(Word) * num_panels() * panel_words_ : bytes(kernels, outputs, inputs)));
}

Matrix Matrix::compressed(const Kernels& kernels, Arena& arena, int outputs, int inputs) {
  Matrix matrix;
  matrix.outputs_ = outputs;
  matrix.inputs_ = inputs;
  matrix.depth_ = ceil_div(inputs, kernels.values_per_word);
  matrix.panels_ = reinterpret_cast<Panel*>(arena.take(sizeof(Panel) * matrix.num_panels()));
  return matrix;
}

Panel Matrix::plain_panel(const Kernels& kernels, const Tensor& tensor,
                          std::vector<Word>& words) const {
  Matrix plain;
  plain.outputs_ = std::min(tensor.outputs, kPanelColumns);
  plain.inputs_ = inputs_;
  plain.depth_ = ceil_div(inputs_, kernels.values_per_word);
  words.resize(size_t(plain.depth_) * plain.outputs_);
  plain.words_ = words.data();
  plain.fill(kernels, tensor.slice(0, plain.outputs_));
  return plain.panel(0);
}

void Matrix::fill_panel(const Kernels& kernels, const Tensor& tensor, int index) {
  if (!format_) return fill(kernels, tensor.slice(0, panel(index).columns), index * kPanelColumns);
  std::vector<Word> words;
  kernels.quantized.quantize_panel(plain_panel(kernels, tensor, words), *format_, inputs_,
                                   reinterpret_cast<char*>(words_ + index * panel_words_));
}

Panel Matrix::compress_panel(const Kernels& kernels, const Tensor& tensor,
                             std::vector<Word>& words) const {
  Panel panel = plain_panel(kernels, tensor, words);
  std::vector<Word> smaller(words.size() + kLineBytes / sizeof(Word));
  if ((panel.compressed_bytes = kernels.compress_panel(panel, smaller.data()))) words.swap(smaller);
  panel.words = words.data();
  return panel;
}

void Matrix::fill(const Kernels& kernels, const Tensor& tensor, int first_output) {
  constexpr int kBatch = kLineBytes / sizeof(Word);  // columns that fill a line together
  const size_t stride = depth_ + kBatch;  // off a power of two, which would thrash the cache
  std::vector<Word> rows(std::min(kBatch, tensor.outputs) * stride);
  for (int row = 0, count; row < tensor.outputs; row += count) {
    const int output = first_output + row;
    count = std::min(kBatch - output % kBatch, tensor.outputs - row);
    for (int r = 0; r < count; ++r) {
      kernels.to_words(tensor.slice(row + r, 1).data, tensor.dtype, inputs_, &rows[r * stride]);
    }
    const Panel target = panel(output / kPanelColumns);
    Word* dst = words_ + (target.words - words_) + output % kPanelColumns;
    for (int k = 0; k < target.depth; ++k, dst += target.columns) {
      if (count == kBatch) {  // the compiler unrolls this case
        for (int r = 0; r < kBatch; ++r) dst[r] = rows[r * stride + k];
      } else {
        for (int r = 0; r < count; ++r) dst[r] = rows[r * stride + k];
      }
    }
  }
}

float Matrix::at(const Kernels& kernels, int output, int input) const {
  const Panel source = panel(output / kPanelColumns);
  const bool paired = kernels.values_per_word == 2;
  const Word word =
      source.words[size_t(paired ? input / 2 : input) * source.columns + output % kPanelColumns];
  return std::bit_cast<float>(!paired ? word : input % 2 ? word & 0xffff0000 : word << 16);
}

void Matrix::add_output(const Kernels& kernels, int output, float factor, float* dst) const {
  if (format_) return add_quantized_output(kernels, output, factor, dst);
  const Panel source = panel(output / kPanelColumns);
  if (source.compressed_bytes) {
    return kernels.add_compressed_column(source, output % kPanelColumns, inputs_, factor, dst);
  }
  const Word* word = source.words + output % kPanelColumns;
  const size_t pitch = source.columns;
  if (kernels.values_per_word == 1) {
    for (int i = 0; i < inputs_; ++i) dst[i] += factor * std::bit_cast<float>(word[i * pitch]);
    return;
  }
  // Each word is in a line of its own, and a short loop keeps many of them on their way.
  for (int i = 0; i + 1 < inputs_; i += 2, word += pitch) {
    dst[i] += factor * std::bit_cast<float>(*word << 16);
    dst[i + 1] += factor * std::bit_cast<float>(*word & 0xffff0000);
  }
  if (inputs_ % 2) dst[inputs_ - 1] += factor * std::bit_cast<float>(*word << 16);
}

}  // namespace multigraft
