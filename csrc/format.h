// How quantized weights, and the 8-bit activations that they are multiplied with, lie in memory.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace multigraft {

inline constexpr int kPanelColumns = 64;
inline constexpr int kGroupValues = 32, kBlockValues = 256;
inline constexpr int kBlockGroups = kBlockValues / kGroupValues;

constexpr size_t ceil_div(size_t a, size_t b) { return (a + b - 1) / b; }
constexpr size_t round_up(size_t a, size_t b) { return ceil_div(a, b) * b; }

enum class Dtype { kFloat32, kFloat16, kBfloat16 };
enum class Offsets { kNone, kMinimums, kZeroPoints };

// The native side of `Format` in model/quantized/values.py. A panel is a run of blocks of
// kBlockValues inputs, of which the last may be shorter, and a block is its fields in order.
//
// Each field but the codes is items[count][kPanelColumns]. One-byte items lie at `byte_place`.
// The codes of kGroupValues inputs are words[bits][kPanelColumns], with a byte for each of a quad
// of inputs. Under 8 bits, word q / 2 has the low 4 bits of quad q in its nibble q % 2, and the
// words from the fifth on have the other bits of each quad in turn. FP8 codes are pairs of inputs,
// as uint16[kGroupValues / 2][kPanelColumns].
struct Format {
  enum Field { kSuperScales, kSuperMinimums, kScales, kOffsets, kCodes, kEnd };

  int bits;
  int group;  // the inputs that share a scale: a power of two from 16 to kBlockValues
  Dtype scale_dtype;
  Offsets offsets = Offsets::kNone;
  bool has_superblocks = false, is_fp8 = false, has_table = false;
  std::array<int8_t, 16> table = {};
  float unit = 1;  // what a level of 1 stands for

  bool is_supported() const {
    const bool is_short = group < kGroupValues, has_offsets = offsets != Offsets::kNone;
    if (group < 16 || group > kBlockValues || group & (group - 1)) return false;
    if (is_fp8 || has_table) return bits == (is_fp8 ? 8 : 4) && is_fp8 != has_table && !has_offsets;
    if (bits == 4 || bits == 5) return !is_short;
    return (bits == 6 && !has_offsets) || (bits == 8 && !(is_short && has_offsets));
  }
  bool is_made_at_load() const {
    return (bits == 4 || bits == 8) && group == kGroupValues && scale_dtype == Dtype::kBfloat16 &&
           offsets == Offsets::kNone && !has_superblocks && !is_fp8 && !has_table;
  }

  bool is_zero_points(Field field) const {
    return field == kOffsets && offsets == Offsets::kZeroPoints;
  }
  int item_bytes(Field field) const {
    if (is_zero_points(field) || (has_superblocks && field >= kScales)) return 1;
    return scale_dtype == Dtype::kFloat32 ? 4 : 2;
  }
  // The items that one output has for this many inputs.
  int num_items(Field field, int inputs) const {
    if (field == kOffsets && offsets == Offsets::kNone) return 0;
    if (field >= kScales) return (inputs + group - 1) >> __builtin_ctz(group);
    const bool exists = has_superblocks && (field == kSuperScales || offsets == Offsets::kMinimums);
    return exists ? ceil_div(inputs, kBlockValues) : 0;
  }
  // Where each field starts, in a block of this many inputs.
  std::array<size_t, kEnd + 1> layout(int inputs) const {
    const size_t padded = round_up(inputs, kGroupValues);
    std::array<size_t, kEnd + 1> starts = {};
    for (int field = 0; field < kCodes; ++field) {
      const size_t bytes = num_items(Field(field), padded) * item_bytes(Field(field));
      starts[field + 1] = starts[field] + kPanelColumns * bytes;
    }
    starts[kEnd] = starts[kCodes] + kPanelColumns * padded * bits / 8;
    return starts;
  }
  size_t panel_bytes(int inputs) const {
    return inputs / kBlockValues * layout(kBlockValues)[kEnd] + layout(inputs % kBlockValues)[kEnd];
  }
};

// In this order, a shift takes neighbouring columns' bytes out of neighbouring words.
constexpr int byte_place(int column) { return column % 16 * 4 + column / 16; }

// kBlockValues inputs of one row, each `scale * 2^-exponent * level` with an exponent for each
// group. A scale of a group's own would cost a multiplication for each dot product, and one scale
// alone lets an outlier take the precision of the whole block.
struct alignas(64) QuantizedBlock {
  int8_t levels[kBlockValues];
  // 1.5 * 2^(23 - exponent). Adding an integer to its bits adds integer * 2^-exponent to its value.
  float origins[kBlockGroups];
  int16_t sums[kBlockGroups], half_sums[2 * kBlockGroups];  // of levels
  uint32_t scaled_sums[kBlockGroups];  // narrow: each sum * 2^-exponent
  float scale;
};

}  // namespace multigraft
