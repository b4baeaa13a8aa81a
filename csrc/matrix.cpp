#include "matrix.h"

#include <bit>

namespace multigraft {

Matrix::Matrix(const Kernels& kernels, Arena& arena, int outputs, int inputs)
    : words_(reinterpret_cast<Word*>(arena.take(bytes(kernels, outputs, inputs)))),
      outputs_(outputs),
      inputs_(inputs),
      depth_(ceil_div(inputs, kernels.values_per_word)) {}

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
      for (int r = 0; r < count; ++r) dst[r] = rows[r * stride + k];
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
  for (int i = 0; i < inputs_; ++i) dst[i] += factor * at(kernels, output, i);
}

}  // namespace multigraft
