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
  const size_t row_bytes = size_t(tensor.inputs) * (tensor.dtype == Dtype::kFloat32 ? 4 : 2);
  const size_t stride = depth_ + kBatch;  // off a power of two, which would thrash the cache
  std::vector<Word> rows(kBatch * stride);
  for (int row = 0, count; row < tensor.outputs; row += count) {
    const int output = first_output + row;
    count = std::min(kBatch - output % kBatch, tensor.outputs - row);
    for (int r = 0; r < count; ++r) {
      kernels.to_words(static_cast<const char*>(tensor.data) + (row + r) * row_bytes, tensor.dtype,
                       inputs_, &rows[r * stride]);
    }
    const Panel target = panel(output / kPanelColumns);
    Word* dst = words_ + (target.words - words_) + output % kPanelColumns;
    for (int k = 0; k < target.depth; ++k, dst += target.columns) {
      for (int r = 0; r < count; ++r) dst[r] = rows[r * stride + k];
    }
  }
}

void Matrix::add_output(const Kernels& kernels, int output, float* dst) const {
  const Panel source = panel(output / kPanelColumns);
  const Word* words = source.words + output % kPanelColumns;
  const bool paired = kernels.values_per_word == 2;
  for (int i = 0; i < inputs_; ++i) {
    const Word word = words[size_t(paired ? i / 2 : i) * source.columns];
    dst[i] += std::bit_cast<float>(!paired ? word : i % 2 ? word & 0xffff0000 : word << 16);
  }
}

}  // namespace multigraft
