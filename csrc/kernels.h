// What the runner asks of an instruction set. Kernels check nothing, allocate nothing and never
// throw. Strides are in bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace multigraft {

// Weights, adapters and the cache are stored as words: one float32, or two bfloat16 that are
// neighbours along the axis that a product sums over.
using Word = uint32_t;

inline constexpr int kLineBytes = 64;
inline constexpr int kPanelColumns = 64;
inline constexpr int kPageTokens = 16;
inline constexpr int kTileRows = 6;

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

enum class Dtype { kFloat32, kFloat16, kBfloat16 };
enum class Activation { kSilu, kGelu, kGeluTanh, kRelu };

struct Span {
  const char* data = nullptr;
  size_t bytes = 0;
};

// Activations. "Narrow" ones feed products, and have `Kernels::narrow_bytes` a value.
struct Rows {
  char* data;
  size_t stride;

  template <class T = float>
  T* row(size_t index) const { return reinterpret_cast<T*>(data + index * stride); }
  Rows from(size_t index, size_t offset_bytes = 0) const {
    return {data + index * stride + offset_bytes, stride};
  }
};

// Some columns of a matrix, as words[depth][columns]. Kernels may read a line past the end.
struct Panel {
  const Word* words;
  int depth;
  int columns;

  Span span() const {
    return {reinterpret_cast<const char*>(words), sizeof(Word) * depth * columns};
  }
};

// sums[num_rows][kPanelColumns] = or += x * panel. Each sum runs over the depth in order.
struct Product {
  Rows x;  // narrow
  int num_rows;
  Panel panel;
  float* sums;
  bool resume = false;
  Span ahead = {};  // memory to prefetch meanwhile
};

// How a product's sums, with their bias, become a result. A zero turns a limit off.
struct Ending {
  bool accumulate = false;
  float scale = 1, clip = 0, soft_cap = 0;
};

struct Normalizing {
  const float* src;
  int width;
  const float *weight, *bias;
  float eps;
  bool centred, narrow, accumulate;
  void* dst;  // may be src
};

// One layer's cache for one key head and one sequence. A page holds keys as
// words[head_size][kPageTokens], then values as words[kPageTokens][head_size], with the first
// axis halved in bfloat16.
struct CacheView {
  Word* first_page;
  size_t page_stride_words;
  const uint32_t* pages;
  int head_size;
};

struct Attention {
  CacheView cache;
  Rows queries;  // a row a token, with `group` heads side by side
  Rows dst;      // narrow, in the same shape
  int position;  // of the first token
  int num_tokens;
  int group;
  float scale;
  int window;
  float soft_cap;
  const float* slopes;  // one for each of the group, or null
  float* scratch;
};

constexpr size_t attention_scratch_floats(size_t context, size_t head_size) {
  return kTileRows * (2 * (round_up(context, 64) + 16) + round_up(head_size, 16));
}

struct Kernels {
  int values_per_word;
  int narrow_bytes;

  void (*to_words)(const void* src, Dtype dtype, int count, Word* dst);
  void (*product)(const Product&);
  // sums = sums * gain + strength * extra, over whole panels. Either may be null.
  void (*adjust)(float* sums, int num_rows, const float* gain, Rows extra, float strength);
  void (*finish)(const float* sums, int num_rows, int columns, const float* bias, Ending ending,
                 Rows dst);
  // narrow dst = sums * scales * strength
  void (*finish_narrow)(const float* sums, int num_rows, int columns, const float* scales,
                        float strength, Rows dst);

  void (*norm)(const Normalizing&);
  void (*scale_narrow)(void* row, int width, const float* gain);
  void (*rope)(float* heads, int num_heads, int head_size, const float* angles, int num_pairs);
  void (*activate)(const float* src, int width, Activation function, bool gated, void* narrow_dst);
  bool (*is_finite)(const void* row, int width, bool narrow);

  void (*write_cache)(const CacheView&, int position, const float* key, const float* value);
  void (*attend)(const Attention&);

  // These may read a line past the end of a row, and `weigh` may write one.
  float (*max)(const float* values, int count);
  int (*find)(const float* values, int count, float wanted);
  void (*divide)(float* values, int count, float divisor);
  // weights = exp(values - max). Returns their sum.
  float (*weigh)(const float* values, int count, float max, float* weights);
  // The total weight of the values from `cut` up. Without weights, their number.
  float (*weight_from)(const float* values, const float* weights, int count, float cut);
  // The first index with a weight at which the running sum passes `goal`, else the last.
  int (*pass_goal)(const float* weights, int count, double goal);
  void (*drop_below)(float* values, int count, float cut);
};

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets();
const Kernels& find_kernels(const std::string& isa, bool bfloat16);

}  // namespace multigraft
