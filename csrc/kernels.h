// The kernels that each instruction set provides. Kernels check nothing, allocate nothing and never
// throw. Strides are in bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "format.h"

namespace multigraft {

// Weights, adapters and the KV cache are stored as words: one float32, or two bfloat16 that are
// neighbours along the axis that a GEMM sums over.
using Word = uint32_t;

inline constexpr int kLineBytes = 64;
inline constexpr int kPageTokens = 16;
inline constexpr int kSlabPages = 16;
inline constexpr int kTileRows = 6;
inline constexpr int kAmxRows = 16, kAmxDepth = 16;  // the shape of an AMX tile register
// This much of a panel stays in the second-level cache while all rows pass over it.
inline constexpr int kBlockDepth = 768;
// For two tiles of rows, a compressed panel passes through the first-level cache instead.
constexpr int decompressed_depth(int num_rows) {
  return ceil_div(num_rows, kTileRows) == 2 ? 64 : kBlockDepth;
}
// This many rows of attention pass over a block of this many positions before the next block.
inline constexpr int kAttentionRows = 96, kAttentionBlock = 512;
inline constexpr int kScoresPitch = kAttentionBlock + 16;  // off a power of two, for the cache

enum class Activation { kSilu, kGelu, kGeluTanh, kRelu, kRelu2, kSigmoid, kIdentity };

struct Span {
  const char* data = nullptr;
  size_t bytes = 0;
};

// Rows of activations. "Narrow" rows are GEMM inputs, with `Kernels::narrow_bytes` for each value;
// all other rows are float32.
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
  int depth;  // in inputs, if quantized
  int columns;
  const Format* format = nullptr;  // if quantized
  size_t compressed_bytes = 0;     // if it is stored as kernels/compressed.h says

  Span span() const {
    const auto* data = reinterpret_cast<const char*>(words);
    if (compressed_bytes) return {data, compressed_bytes};
    return {data, format ? format->panel_bytes(depth) : sizeof(Word) * depth * columns};
  }
};

// sums[num_rows][kPanelColumns] = or += x * panel. Each sum runs over the depth in order.
struct GemmArgs {
  Rows x;  // narrow, or each row's first QuantizedBlock if the panel holds integers
  int num_rows;
  Panel panel;
  float* sums;
  bool resume = false;               // never if quantized
  std::span<const Span> ahead = {};  // memory to prefetch meanwhile
  // Where the caller will write each row's result. Other cores must give those lines up first.
  Rows results = {};
  int result_bytes = 0;
  size_t block_pitch = 0;  // from a row's QuantizedBlock to its next, in blocks
  Word* scratch = nullptr;  // for a compressed panel's words, `decompressed_depth` at a time
};

// The LoRA expand (times B) of one adapter and one module, for a range of rows.
struct Expansion {
  int begin, end;
  Rows shrunk;  // narrow, from row `begin` on
  const Word* words;
  int depth, outputs;
  const float* gain;  // or null; for whole panels

  Panel panel(int index) const {
    const int left = outputs - index * kPanelColumns;
    if (left <= 0) return {nullptr, 0, 0};
    return {words + size_t(index) * kPanelColumns * depth, depth,
            left < kPanelColumns ? left : kPanelColumns};
  }
};

// What happens to a GEMM's sums after the bias is added. A zero turns a limit off.
struct Epilogue {
  bool accumulate = false;
  float scale = 1, clip = 0, soft_cap = 0;

  bool keeps_sums() const { return scale == 1 && !clip && !soft_cap; }
};

struct NormArgs {
  const float* src;
  int width;
  const float *weight, *bias;
  float eps;
  bool centred, narrow, accumulate;
  void* dst;  // may be src
};

// dst = or += src * function(gate), where each value of the gate covers `run` columns.
struct GateArgs {
  const void* src;
  const float* gate;
  void* dst;
  int width, run;
  Activation function;
  bool narrow_src, narrow_dst, accumulate;
};

struct ClampedSwiglu {
  float alpha, limit;
};

// One layer's KV cache for one KV head and one sequence. A page holds keys as
// words[head_size][kPageTokens], then values as words[kPageTokens][head_size], with the first
// axis halved in bfloat16. A head's pages lie side by side in runs of kSlabPages: at the stride of
// a whole model's page they would fall into the same few sets of the processor's cache.
struct CacheView {
  Word* first_page;
  size_t slab_stride_words;
  const uint32_t* pages;
  int head_size;
  int page_words;

  Word* page_of(int position) const {
    const size_t page = pages[unsigned(position) / kPageTokens];
    return first_page + page / kSlabPages * slab_stride_words + page % kSlabPages * page_words;
  }
  Span span_of(int position) const {
    return {reinterpret_cast<const char*>(page_of(position)), sizeof(Word) * page_words};
  }
};

// The start of the first page that the token at this position sees.
constexpr int first_seen(int position, int window) {
  return window && position >= window ? (position + 1 - window) / kPageTokens * kPageTokens : 0;
}

struct AttentionArgs {
  CacheView cache;
  Rows queries;  // a row a token, with `group` heads side by side
  Rows dst;      // narrow, in the same shape
  int position;  // of the first token
  int num_tokens;  // all on one page, if there is a window
  int group;
  float scale;
  int window;
  float soft_cap;
  const float* slopes;  // ALiBi: one for each head of the group, or null
  const float* sinks;   // likewise
  float* scratch;
  CacheView next_cache;  // the next task's cache, whose first block is prefetched
  int next_context;
  // For each token, how many positions it sees. They never fall. Null for causal attention.
  const int* contexts = nullptr;

  int context(int token) const { return contexts ? contexts[token] : position + token + 1; }
};

constexpr size_t attention_scratch_floats(size_t head_size) {
  return 2 * (kAmxRows * kScoresPitch + kAttentionRows * round_up(head_size, 16));
}

// dst = function(bias + the sum of weights * inputs), for one token and some columns.
struct ConvolveArgs {
  Rows weights;       // a row for each tap
  Rows past, recent;  // the inputs, oldest first: rows from a slot, then rows of this step
  int num_past, taps, width;
  const float* bias;
  Activation function;
  float* dst;

  const float* input(int tap) const {
    return tap < num_past ? past.row(tap) : recent.row(tap - num_past);
  }
};

// The scalars of one token for one head of a recurrence. Only the delta rule has the factors,
// which normalize the key and the query.
struct HeadStep {
  float decay, gain, key_factor, query_factor;
};

inline constexpr int kStateAlignment = 16;  // to which a head's columns are padded in a slot

// One sequence's tokens, run over one strip: some columns of one head's state, as
// floats[depth][columns rounded up to kStateAlignment]. No column depends on another.
struct RecurrenceArgs {
  Rows keys, queries;  // `depth` wide: Mamba-2's B and C
  Rows values, dst;    // `columns` wide
  Rows steps;          // a HeadStep
  int num_tokens, depth, columns;
  float skip;
  const float* state;  // before the first token; the strip after it is prefetched
  const int* writes;   // for each token, the slot that takes the state after it, or -1
  Rows slots;          // the strip's place in each
  float* scratch;      // for a strip
};

struct QuantizedKernels {
  int int8_offset;  // what is added to an 8-bit level to store it
  void (*quantize_panel)(Panel bfloat16, const Format& format, int inputs, char* dst);
  // `order`, if any, lists the inputs to take. A row's blocks are `pitch` blocks apart.
  void (*quantize_row)(const void* narrow, int width, const int* order, QuantizedBlock* dst,
                       size_t pitch);
  void (*integer_gemm)(const GemmArgs&);
  void (*fp8_gemm)(const GemmArgs&);
};

struct Kernels {
  int values_per_word;
  int narrow_bytes;
  int tile_rows;  // the rows that an unquantized GEMM takes at once
  int strip_columns;  // the most in a strip of recurrent state

  void (*to_words)(const void* src, Dtype dtype, int count, Word* dst);
  // Null where compression does not pay. `dst` has room for the plain panel and a line. Returns the
  // compressed size, or 0 for a panel that should stay plain.
  size_t (*compress_panel)(Panel plain, Word* dst);
  void (*add_compressed_column)(Panel panel, int column, int inputs, float factor, float* dst);
  void (*gemm)(const GemmArgs&);
  // sums = (sums + shrunk * one panel) * gain, for each in turn, on the rows from `begin` to `end`
  void (*expand)(std::span<const Expansion>, int panel, int begin, int end, float* sums);
  // sums = sums * gain + strength * extra, over whole panels. `gain` and `extra` may be null.
  void (*adjust)(float* sums, int num_rows, const float* gain, Rows extra, float strength);
  void (*finish)(const float* sums, int num_rows, int columns, const float* bias, Epilogue epilogue,
                 Rows dst);
  // narrow dst = sums * scales * strength
  void (*finish_narrow)(const float* sums, int num_rows, int columns, const float* scales,
                        float strength, Rows dst);
  // dst[places[row]] += shares[row] * sums[row]
  void (*scatter)(const float* sums, int num_rows, int columns, const int* places,
                  const float* shares, Rows dst);

  void (*norm)(const NormArgs&);
  void (*scale_narrow)(void* row, int width, const float* gain);
  void (*rope)(float* heads, int num_heads, int head_size, const float* cosines, const float* sines,
               int num_pairs);
  // dst = function(src) * up, where `up` is null unless the activation is gated
  void (*activate)(Rows src, Rows up, int num_rows, int width, Activation function,
                   Rows narrow_dst);
  void (*clamped_swiglu)(Rows gate, Rows up, int num_rows, int width, ClampedSwiglu,
                         Rows narrow_dst);
  void (*gate)(const GateArgs&);
  void (*copy)(const float* src, int width, bool narrow, void* dst);
  void (*clamp)(const float* src, int width, float low, float high, bool narrow, void* dst);
  bool (*is_finite)(const void* row, int width, bool narrow);

  void (*write_cache)(const CacheView&, int position, const float* key, const float* value);
  void (*attend)(const AttentionArgs&);

  void (*convolve)(const ConvolveArgs&);
  float (*sum_squares)(const float* values, int count);
  void (*delta_rule)(const RecurrenceArgs&);
  void (*selective_scan)(const RecurrenceArgs&);

  // The sampling kernels below may read a line past the end of a row, and `weigh` may write one.
  float (*max)(const float* values, int count);
  int (*find)(const float* values, int count, float wanted);
  void (*divide)(float* values, int count, float divisor);
  // weights = exp(values - max). Returns the sum of the weights.
  float (*weigh)(const float* values, int count, float max, float* weights);
  // The total weight of the values from `cut` up. Without weights, their number.
  float (*weight_from)(const float* values, const float* weights, int count, float cut);
  // The first index with a weight at which the running sum passes `goal`, else the last.
  int (*pass_goal)(const float* weights, int count, double goal);
  // Lists the indices of the values from `cut` up, and returns their number.
  int (*list_from)(const float* values, int count, float cut, int* indices);
  void (*drop_below)(float* values, int count, float cut);

  QuantizedKernels quantized = {};  // none in float32
};

namespace portable { const Kernels& kernels(bool bfloat16), &float_kernels(bool bfloat16); }
namespace dotprod { const Kernels& kernels(bool bfloat16); }
namespace avx2 { const Kernels& kernels(bool bfloat16), &float_kernels(bool bfloat16); }
namespace avxvnni { const Kernels& kernels(bool bfloat16); }
namespace avx512f { const Kernels& kernels(bool bfloat16), &float_kernels(bool bfloat16); }
namespace avx512vnni { const Kernels& kernels(bool bfloat16); }
namespace avx512 { const Kernels& kernels(bool bfloat16), &float_kernels(bool bfloat16); }
namespace amx { const Kernels& kernels(bool bfloat16), &float_kernels(bool bfloat16); }

// The instruction sets that this processor runs, fastest first.
std::vector<std::string> instruction_sets();
const Kernels& find_kernels(const std::string& isa, bool bfloat16);

}  // namespace multigraft
