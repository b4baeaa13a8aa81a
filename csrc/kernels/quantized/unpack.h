// Reads a block of a quantized panel: its scales as floats, and its codes as bytes.
#pragma once

#include "kernels/tile.h"

namespace multigraft::ISA {

inline constexpr int kPanelVectors = kPanelColumns / kLanes;

// Calls body(block, first input, inputs, layout) for each block of a quantized panel.
INLINE void across_panel(const Panel& panel, auto&& body) {
  auto layout = panel.format->layout(kBlockValues);
  const char* block = reinterpret_cast<const char*>(panel.words);
  for (int first = 0; first < panel.depth; first += kBlockValues, block += layout[Format::kEnd]) {
    const int count = smaller(kBlockValues, panel.depth - first);
    if (count < kBlockValues) layout = panel.format->layout(count);
    body(block, first, count, layout);
  }
}

// Calls body(read), where read(field, item, vector) gives floats that are stored in `dtype`.
INLINE void with_reader(Dtype dtype, auto&& body) {
  const auto at = []<class T>(const char* field, int item, int v) {
    return reinterpret_cast<const T*>(field) + item * kPanelColumns + v * kLanes;
  };
  if (dtype == Dtype::kFloat32) {
    body([&](auto... place) { return load(at.template operator()<float>(place...)); });
  } else if (dtype == Dtype::kBfloat16) {
    body([&](auto... place) { return load(at.template operator()<Bfloat16>(place...)); });
  } else {
    body([&](auto... place) {
      return from_float16(load_as<Halves>(at.template operator()<uint16_t>(place...)));
    });
  }
}

template <class Signedness>
INLINE Floats read_bytes(const char* field, int item, int v) {
  const int place = byte_place(v * kLanes);
  const Words words = load_as<Words>(field + item * kPanelColumns + place / 4 * 4);
  return __builtin_convertvector((Ints)((Signedness)(words << (24 - place % 4 * 8)) >> 24), Floats);
}

// Stores neighbouring inputs' weights as a panel of `Widened` holds them, from `dst` on.
INLINE void store_widened(Word* dst, Floats even, Floats odd) {
#ifdef NATIVE_BFLOAT16
  store_as(dst, to_pairs(even, odd));
#else
  store_as(dst, even);
  store_as(dst + kPanelColumns, odd);
#endif
}

// A block's weights are `scale * level + middle`, where the levels lie around zero. The middles
// are then small, so their own GEMM, with each group's sum of activations, needs little precision.
struct BlockScales {
  Floats scales[2 * kBlockGroups][kPanelVectors];  // for each run of inputs in one dot product
  Word middles[kBlockGroups][kPanelColumns];       // a panel of `Widened`, with an input a group
  int middles_depth;

  template <int kRun>
  __attribute__((noinline, flatten)) void read(const Format& format, const char* block, int inputs,
                                      const std::array<size_t, Format::kEnd + 1>& layout) {
    const int num_groups = ceil_div(inputs, kGroupValues);
    const int shift = __builtin_ctz(format.group / kRun);
    const int num_runs = num_groups * (kGroupValues / kRun);
    const char *own = block + layout[Format::kScales], *offsets = block + layout[Format::kOffsets];
    const float unit = format.unit, middle = 1 << (format.bits - 1);
    const auto read_scales = [&](auto each) {
      for (int run = 0; run < num_runs; ++run) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) scales[run][v] = each(run >> shift, v);
      }
    };
    const auto read_middles = [&](auto each) {
      for (int g = 0; g < num_groups; g += 2) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const auto of = [&](int run) { return each(run >> shift, v, scales[run][v]); };
          store_widened(middles[g / Widened::kPerWord] + v * kLanes, of(g),
                        g + 1 < num_groups ? of(g + 1) : Floats{});
        }
      }
      middles_depth = ceil_div(num_groups, Widened::kPerWord);
    };
    middles_depth = 0;
    with_reader(format.scale_dtype, [&](auto read) {
      Floats factors[kPanelVectors];
      if (format.has_superblocks) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) factors[v] = read(block, 0, v) * unit;
        read_scales([&](int i, int v) { return read_bytes<Ints>(own, i, v) * factors[v]; });
      } else {
        read_scales([&](int i, int v) { return read(own, i, v) * unit; });
      }
      if (kRun < kGroupValues || format.offsets == Offsets::kNone) return;
      if (format.offsets == Offsets::kZeroPoints) {
        read_middles([&](int i, int v, Floats scale) {
          return scale * (middle - read_bytes<Words>(offsets, i, v));
        });
      } else if (format.has_superblocks) {
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          factors[v] = read(block + layout[Format::kSuperMinimums], 0, v);
        }
        read_middles([&](int i, int v, Floats scale) {
          return fma(read_bytes<Ints>(offsets, i, v), factors[v], scale * middle);
        });
      } else {
        read_middles([&](int i, int v, Floats scale) {
          return fma(scale, splat(middle), read(offsets, i, v));
        });
      }
    });
  }
};

// The codes of one group after another, from some column on.
template <int kStoredBits, bool kHasTable = false>
struct Codes {
  static constexpr int kBits = kHasTable ? 8 : kStoredBits;  // of the bytes that `quad` gives
  static constexpr int kOffset = kBits == 8 ? kInt8Offset : 1 << (kBits - 1);  // of those bytes

  const Word* words;
  Words table;

  INLINE void next_column(int count) { words += count; }
  INLINE void next_group() { words += kStoredBits * kPanelColumns; }

  INLINE Words quad(int index, int v) const {
    const auto word = [&](int k) { return load_as<Words>(words + k * kPanelColumns + v * kLanes); };
    if constexpr (kStoredBits == 8) return word(index);
    const Words low = word(index / 2) >> index % 2 * 4 & 0x0f0f0f0f;
    if constexpr (kHasTable) return look_up(table, low);
    if constexpr (kStoredBits == 4) return low;
    constexpr int kMore = kStoredBits - 4;
    constexpr Word kMask = 0x10101010u * ((1 << kMore) - 1);
    const int at = index * kMore % 8;
    const Words high = word(4 + index * kMore / 8);
    return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & kMask);
  }
};

// Gives the same bytes as its source, and keeps them as 8-bit codes for the tiles that follow.
template <class Source>
struct Unpacking {
  Source source;
  Word* bytes;

  INLINE void next_column(int count) { source.next_column(count), bytes += count; }
  INLINE void next_group() { source.next_group(), bytes += kGroupValues / 4 * kPanelColumns; }

  INLINE Words quad(int index, int v) const {
    const Words each = source.quad(index, v);
    store_as(bytes + index * kPanelColumns + v * kLanes, each);
    return each;
  }
};

}  // namespace multigraft::ISA
