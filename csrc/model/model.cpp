#include "model/model.h"

#include <cstring>
#include <utility>

#include "require.h"

namespace multigraft {

Model::Model(const std::string& isa, bool bfloat16, int num_threads, bool is_tower)
    : kernels(find_kernels(isa, bfloat16)), is_tower(is_tower) {
  packers_.emplace(num_threads);
}

Buffer Model::add_buffer(int width, bool narrow) {
  require(!sealed_ && width > 0 && width < 1 << 24, "bad buffer");
  return buffers.emplace_back(Buffer{static_cast<int>(buffers.size()), width, narrow});
}

Matrix Model::add_matrix(int outputs, int inputs, std::optional<Format> format,
                         std::vector<int> order) {
  require(!format || kernels.values_per_word == 2, "float32 is never quantized");
  require(!format || !is_tower, "a tower is never quantized");
  require(!format || format->is_supported(), "no kernel has this format");
  require(!sealed_, "the model is in use");
  require(std::min(outputs, inputs) > 0 && std::max(outputs, inputs) < 1 << 24,
          "a matrix is empty or too large");
  require(order.empty() ||
              (format && !format->is_fp8 && std::ssize(order) == inputs &&
               std::ranges::all_of(order, [&](int input) { return input >= 0 && input < inputs; })),
          "bad order of inputs");
  if (!format && kernels.compress_panel) {
    return *matrices_.insert(Matrix::compressed(kernels, arena_, outputs, inputs)).first;
  }
  const Format* kept = format ? &formats_.emplace_back(*format) : nullptr;
  const int* listed = order.empty() ? nullptr : orders_.insert(std::move(order)).first->data();
  return *matrices_.emplace(kernels, arena_, outputs, inputs, kept, listed).first;
}

void Model::pack(Matrix matrix, int first_output, const Tensor& tensor) {
  expect_own(matrix);
  require(tensor.inputs == matrix.inputs(), "a tensor does not fit its matrix");
  require(!matrix.format() || (matrix.format()->is_made_at_load() && !matrix.order()),
          "floats cannot be rounded to this format");
  if (matrix.is_compressed()) return compress(matrix, first_output, tensor);
  fill(matrix, first_output, tensor.outputs, [&](int row, int panel) {
    matrix.fill_panel(kernels, tensor.slice(row, tensor.outputs - row), panel);
  });
}

// Panels are placed in order, since prefetching runs on from one into the next.
void Model::compress(Matrix matrix, int first_output, const Tensor& tensor) {
  std::vector<std::vector<Word>> words(ceil_div(tensor.outputs, kPanelColumns));
  std::vector<Panel> panels(words.size());
  fill(matrix, first_output, tensor.outputs, [&](int row, int) {
    const Tensor rest = tensor.slice(row, tensor.outputs - row);
    panels[row / kPanelColumns] = matrix.compress_panel(kernels, rest, words[row / kPanelColumns]);
  });
  for (Panel& panel : panels) panel.words = (Word*)arena_.take(panel.span().bytes);
  fill(matrix, first_output, tensor.outputs, [&](int row, int index) {
    const Panel& panel = panels[row / kPanelColumns];
    std::memcpy(const_cast<Word*>(panel.words), words[row / kPanelColumns].data(),
                panel.span().bytes);
    matrix.place_panel(index, panel);
  });
}

void Model::pack(Matrix matrix, int first_output, const QuantizedTensor& tensor) {
  fill(matrix, first_output, tensor.outputs,
       [&](int row, int panel) { matrix.fill_panel(kernels, tensor, row, panel); });
}

void Model::fill(const Matrix& matrix, int first_output, int outputs, const auto& fill_panel) {
  require(!sealed_, "the model is in use");
  const int64_t end = int64_t{first_output} + outputs;
  require(first_output >= 0 && end <= matrix.outputs() && first_output % kPanelColumns == 0 &&
              (end % kPanelColumns == 0 || end == matrix.outputs()),
          "a tensor does not fit whole panels of its matrix");
  std::atomic<bool> failed = false;
  packers_->run(ceil_div(outputs, kPanelColumns), [&](int index, int) {
    try {
      fill_panel(index * kPanelColumns, first_output / kPanelColumns + index);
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
  const auto take = [&]<class Kind>(Kind& each) {
    require(is_tower ? kIsTowerOp<Kind> : kIsDecoderOp<Kind>, "an op is for another kind of model");
    bind(each);
  };
  std::visit(take, ops.emplace_back(std::move(op)));
  broken_ = false;
  return std::exchange(new_sites_, {});
}

const Model& Model::seal() {
  if (sealed_) return *this;
  if (is_tower) {
    require(!broken_ && !linears.empty(), "a tower needs a Linear, and no bad op");
  } else {
    grow_head();
    lay_out_tables();
    share_out_kv();
  }
  packers_.reset();
  sealed_ = true;
  return *this;
}

// Gives the LM head slices for the tokens that adapters add.
void Model::grow_head() {
  Linear* last = selected_ && !broken_ ? std::get_if<Linear>(&ops.back()) : nullptr;
  require(last && !last->epilogue.accumulate,
          "a program needs a Select, and ends with a Linear that does not accumulate");
  if ((last->grows = last->parts.size() == 1)) {
    last->slices.clear();
    for (int column = 0; column < max_vocab_size(); column += kPanelColumns) {
      const int panel = column / kPanelColumns;
      const Panel weights = last->parts[0].weight.panel(panel);
      last->slices.push_back({0, panel, column, kPanelColumns, weights});
    }
    std::vector<float>& bias = last->parts[0].bias;
    if (!bias.empty()) bias.resize(last->slices.size() * kPanelColumns);
  }
}

// The linear ops before an attention prefetch its KV, each in proportion to its arithmetic.
void Model::share_out_kv() {
  constexpr size_t kMostOps = 4;  // one layer's, or the KV would leave the cache again
  std::vector<Linear*> before;
  const auto size_of = [](const Linear* op) { return float(op->src.width) * op->dst.width; };
  for (Op& op : ops) {
    if (Linear* linear = std::get_if<Linear>(&op)) before.push_back(linear);
    const Attend* attend = std::get_if<Attend>(&op);
    if (!attend) continue;
    if (before.size() > kMostOps) before.erase(before.begin(), before.end() - kMostOps);
    float total = 0, done = 0;
    for (const Linear* linear : before) total += size_of(linear);
    for (Linear* linear : std::exchange(before, {})) {
      linear->attend = attend;
      linear->first_share = done / total;
      linear->last_share = (done += size_of(linear)) / total;
    }
  }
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
