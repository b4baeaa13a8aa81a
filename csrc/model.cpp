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

Matrix Model::pack(const Tensor& tensor, Format format) {
  require(format == Format::kPlain || kernels.values_per_word == 2, "float32 is never quantized");
  require(!sealed_, "the model is in use");
  Matrix matrix(kernels, arena_, tensor.outputs, tensor.inputs, format);
  std::atomic<bool> failed = false;
  packers_->run(matrix.num_panels(), [&](int index, int) {
    try {
      matrix.fill_panel(kernels, tensor, index);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
  matrices_.insert(matrix);
  return matrix;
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
