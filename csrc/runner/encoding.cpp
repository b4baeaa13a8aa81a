#include "runner/encoding.h"

#include <cstring>
#include <numeric>

#include "require.h"

namespace multigraft {

namespace {

int patches_per_token(const Model& model) { return model.merge ? model.merge->count : 1; }

// Returns the number of patches.
int check(const Crop& crop, const Model& model) {
  require(model.is_tower, "only a tower encodes");
  require(!crop.inputs.empty(), "a crop has no inputs");
  const int count = crop.inputs[0].second.outputs;
  require(count % patches_per_token(model) == 0, "a crop's patches do not make whole tokens");
  for (const auto& [buffer, tensor] : crop.inputs) {
    require(tensor.dtype == Dtype::kFloat32 && tensor.outputs == count,
            "a crop's inputs must be float32, with a row for each patch");
    model.expect(buffer, false, tensor.inputs);
  }
  for (const Buffer& buffer : crop.carried) model.expect(buffer, buffer.narrow, buffer.width);
  model.expect(crop.output, false, crop.output.width);
  check_adapters(crop.adapters, model);
  return count;
}

}  // namespace

Encoding::Encoding(const Model& model, const Crop& crop)
    : OpRunner(model, std::max(kChunkRows, patches_per_token(model)), {}),
      num_patches_(check(crop, model)),
      patches_per_token_(patches_per_token(model)),
      max_rows_(std::min(std::max(kChunkRows, patches_per_token_), num_patches_)),
      output_(crop.output),
      pages_(ceil_div(num_patches_, kPageTokens)),
      contexts_(max_rows_, num_patches_),
      result_(size_t(num_patches_ / patches_per_token_) * output_.width) {
  input_.adapters = crop.adapters;
  sequence_.input = &input_;
  std::iota(pages_.begin(), pages_.end(), 0);

  std::vector<bool> is_whole(model.buffers.size());
  for (const Buffer& buffer : crop.carried) is_whole[buffer.index] = true;
  for (const auto& [buffer, _] : crop.inputs) is_whole[buffer.index] = true;
  for (const Buffer& buffer : model.buffers) {
    const int count = is_whole[buffer.index] ? num_patches_ : max_rows_;
    buffers_.push_back(take_rows(count, buffer.width * value_bytes(buffer)));
    if (is_whole[buffer.index]) whole_.emplace_back(buffer.index, buffers_.back());
  }
  for (const auto& [buffer, tensor] : crop.inputs) {
    for (int row = 0; row < num_patches_; ++row) {
      std::memcpy(rows(buffer).row(row), tensor.slice(row, 1).data, sizeof(float) * buffer.width);
    }
  }

  size_t query_width = 0, page_words = 0;
  for (const AttendAll* op : model.attentions) {
    query_width = std::max(query_width, size_t(op->num_heads) * op->padded_size);
    page_words = std::max(page_words, op->num_kv_heads * model.head_words(op->padded_size));
  }
  queries_ = take_rows(num_patches_, sizeof(float) * query_width);
  attended_ = take_rows(max_rows_, kernels_.narrow_bytes * query_width);
  for (Word*& kv : kv_) kv = (Word*)arena_.take(sizeof(Word) * page_words * pages_.size());
}

void Encoding::run(Pool& pool, int stage, int begin, int end) {
  const std::lock_guard lock(running_);
  require(!broken_, "an encoding has failed");
  require(stage == stage_ && stage <= std::ssize(model_.attentions) && begin == next_row_,
          "a piece is out of order");
  require(end > begin && end <= num_patches_ && end % patches_per_token_ == 0,
          "a piece is out of range, or ends within a token");
  use(pool);
  broken_ = true;
  for (int left = (end - begin) / patches_per_token_, tokens; left > 0; left -= tokens) {
    tokens = ceil_div(left, ceil_div(left, max_rows_ / patches_per_token_));
    run_chunk(stage, next_row_, next_row_ + tokens * patches_per_token_);
    next_row_ += tokens * patches_per_token_;
  }
  if (end == num_patches_) ++stage_, next_row_ = 0;
  broken_ = false;
}

std::span<const float> Encoding::result() {
  const std::lock_guard lock(running_);
  require(stage_ > std::ssize(model_.attentions), "an encoding has pieces left");
  return result_;
}

void Encoding::run_chunk(int stage, int begin, int end) {
  for (const auto& [index, all] : whole_) buffers_[index] = all.from(begin);
  set_rows(end - begin);
  const std::vector<const AttendAll*>& attentions = model_.attentions;
  const bool is_last = stage == std::ssize(attentions);
  const size_t stop = is_last ? model_.ops.size() : attentions[stage]->place;
  for (size_t i = stage ? attentions[stage - 1]->place : 0; i < stop; ++i) {
    std::visit(
        [&]<class Kind>(const Kind& op) {
          if constexpr (kIsTowerOp<Kind>) apply(op, row_set_);
        },
        model_.ops[i]);
  }
  if (!is_last) return store(*attentions[stage]);
  float* dst = &result_[size_t(begin / patches_per_token_) * output_.width];
  for (size_t row = 0; row < row_set_.rows.size(); ++row, dst += output_.width) {
    std::copy_n(rows(output_).row(row), output_.width, dst);
  }
}

void Encoding::set_rows(int count) {
  row_set_.rows.assign(count, {&sequence_, 0, 1});
  const int bounds[] = {0, count};
  row_set_.make_segments(kernels_, bounds);
}

CacheView Encoding::cache_of(const AttendAll& op, int kv_head) const {
  const size_t words = model_.head_words(op.padded_size);
  return {kv_[op.index % 2] + kv_head * words * pages_.size(), kSlabPages * words, pages_.data(),
          op.padded_size, static_cast<int>(words)};
}

void Encoding::store(const AttendAll& op) {
  const int size = op.head_size, padded = op.padded_size, group = op.num_heads / op.num_kv_heads;
  const int begin = next_row_, end = begin + row_set_.rows.size();
  const int first_page = begin / kPageTokens, num_pages = ceil_div(end, kPageTokens) - first_page;
  // Two patches share each word of values, so one task writes all of a page's.
  for_each(num_pages * op.num_kv_heads, 16 * size * kPageTokens, [&](int task, int thread) {
    const int page = first_page + task / op.num_kv_heads, head = task % op.num_kv_heads;
    const int stop = std::min(end, (page + 1) * kPageTokens);
    const CacheView cache = cache_of(op, head);
    float *key = scratch_[thread].row.data(), *value = key + padded;
    for (int row = std::max(begin, page * kPageTokens); row < stop; ++row) {
      const auto pad = [&](int index, float* dst) {
        std::fill_n(std::copy_n(rows(op.qkv).row(row - begin) + index * size, size, dst),
                    padded - size, 0.f);
      };
      for (int i = head * group; i < (head + 1) * group; ++i) {
        pad(i, queries_.row(row) + i * padded);
      }
      pad(op.num_heads + head, key);
      pad(op.num_heads + op.num_kv_heads + head, value);
      kernels_.write_cache(cache, row, key, value);
    }
  });
}

// Tasks are ordered by head, so that a thread's next task reads the same keys as its last.
void Encoding::apply(const AttendAll& op, const RowSet& row_set) {
  constexpr int kTasksPerThread = 4;
  const int num_rows = row_set.rows.size(), group = op.num_heads / op.num_kv_heads;
  const int wanted = std::max(ceil_div(num_rows, kAttentionRows),
                              ceil_div(kTasksPerThread * pool_->num_threads(), op.num_heads));
  const int band_rows = round_up(ceil_div(num_rows, wanted), kernels_.tile_rows);
  const int num_bands = ceil_div(num_rows, band_rows);
  const bool is_direct = op.dst.narrow && op.padded_size == op.head_size;
  const Rows narrow = is_direct ? rows(op.dst) : attended_;
  pool_->run(op.num_heads * num_bands, [&](int task, int thread) {
    const int head = task / num_bands, column = head * op.padded_size;
    const int first = task % num_bands * band_rows, count = std::min(band_rows, num_rows - first);
    const Rows dst = narrow.from(first, kernels_.narrow_bytes * column);
    const int next_head = (task + 1) / num_bands % op.num_heads;
    kernels_.attend({.cache = cache_of(op, head / group),
                     .queries = queries_.from(next_row_ + first, sizeof(float) * column),
                     .dst = dst,
                     .position = 0,
                     .num_tokens = count,
                     .group = 1,
                     .scale = op.scale,
                     .window = 0,
                     .soft_cap = 0,
                     .slopes = nullptr,
                     .sinks = nullptr,
                     .scratch = scratch_[thread].attention.data<float>(),
                     .next_cache = cache_of(op, next_head / group),
                     .next_context = num_patches_,
                     .contexts = contexts_.data()});
    const size_t head_bytes = op.head_size * value_bytes(op.dst);
    for (int row = 0; !is_direct && row < count; ++row) {
      char* own = rows(op.dst).row<char>(first + row) + head * head_bytes;
      if (op.dst.narrow) {
        std::memcpy(own, dst.row(row), head_bytes);
      } else {
        widen(dst.row(row), op.head_size, reinterpret_cast<float*>(own));
      }
    }
  });
}

void Encoding::apply(const Merge& op, const RowSet& row_set) {
  const int num_tokens = row_set.rows.size() / op.count, width = op.src.width;
  for_each(num_tokens, size_t(op.count) * width, [&](int token, int thread) {
    const Rows src = rows(op.src).from(token * op.count);
    char* dst = rows(op.dst).row<char>(token);
    if (op.dst.width != width) {
      for (int row = 0; row < op.count; ++row, dst += width * value_bytes(op.dst)) {
        kernels_.copy(src.row(row), width, op.dst.narrow, dst);
      }
      return;
    }
    float* mean = scratch_[thread].row.data();
    std::fill_n(mean, width, 0.f);
    for (int row = 0; row < op.count; ++row) {
      for (int i = 0; i < width; ++i) mean[i] += src.row(row)[i];
    }
    for (int i = 0; i < width; ++i) mean[i] /= op.count;
    kernels_.copy(mean, width, op.dst.narrow, dst);
  });
  set_rows(num_tokens);
}

}  // namespace multigraft
