#include "model.h"

#include <utility>

#include "require.h"

namespace multigraft {

Model::Model(const std::string& isa, bool bfloat16, int num_threads)
    : kernels(find_kernels(isa, bfloat16)) {
  packers_.emplace(num_threads);
}

Buffer Model::add_buffer(int width, bool narrow) {
  require(!sealed_ && width > 0 && width < 1 << 24, "bad buffer");
  return buffers.emplace_back(Buffer{static_cast<int>(buffers.size()), width, narrow});
}

Matrix Model::add_matrix(int outputs, int inputs, Format format) {
  require(format == Format::kPlain || kernels.values_per_word == 2, "float32 is never quantized");
  require(!sealed_, "the model is in use");
  require(std::min(outputs, inputs) > 0 && std::max(outputs, inputs) < 1 << 24,
          "a matrix is empty or too large");
  return *matrices_.emplace(kernels, arena_, outputs, inputs, format).first;
}

void Model::pack(Matrix matrix, int first_output, const Tensor& tensor) {
  require(!sealed_, "the model is in use");
  expect_own(matrix);
  const int64_t end = int64_t{first_output} + tensor.outputs;
  require(tensor.inputs == matrix.inputs() && first_output >= 0 && end <= matrix.outputs() &&
              first_output % kPanelColumns == 0 &&
              (end % kPanelColumns == 0 || end == matrix.outputs()),
          "a tensor does not fit whole panels of its matrix");
  std::atomic<bool> failed = false;
  packers_->run(ceil_div(tensor.outputs, kPanelColumns), [&](int index, int) {
    const int row = index * kPanelColumns;
    try {
      matrix.fill_panel(kernels, tensor.slice(row, tensor.outputs - row),
                        (first_output + row) / kPanelColumns);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

std::vector<Site> Model::add(Op op) {
  require(!sealed_ && !broken_, "the model is in use, or holds a bad op");
  broken_ = true;
  if (!std::holds_alternative<Activate>(op)) just_bound_ = nullptr;
  std::visit([&](auto& each) { bind(each); }, ops.emplace_back(std::move(op)));
  broken_ = false;
  return std::exchange(new_sites_, {});
}

const Model& Model::seal() {
  if (sealed_) return *this;
  Linear* last = selected_ && !broken_ ? std::get_if<Linear>(&ops.back()) : nullptr;
  require(last && !last->epilogue.accumulate,
          "a program needs a Select, and ends with a Linear that does not accumulate");
  if ((last->grows = last->parts.size() == 1)) {
    last->slices.clear();
    for (int column = 0; column < max_vocab_size(); column += kPanelColumns) {
      last->slices.push_back({0, column / kPanelColumns, column, kPanelColumns});
    }
    std::vector<float>& bias = last->parts[0].bias;
    if (!bias.empty()) bias.resize(last->slices.size() * kPanelColumns);
  }
  lay_out_tables();
  packers_.reset();
  sealed_ = true;
  return *this;
}

// Layers with the same window share a table, and tables are in the order of their windows.
void Model::lay_out_tables() {
  for (const auto& [window, words] : window_words_) page_words.push_back(words);
  for (Op& op : ops) {
    if (Attend* attend = std::get_if<Attend>(&op)) {
      attend->table = std::distance(window_words_.begin(), window_words_.find(attend->window));
    }
  }
}

}  // namespace multigraft
