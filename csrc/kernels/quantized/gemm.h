// The GEMM of integer weights and 8-bit activations. Dot products are exact however they are made,
// and the float steps have one order, so a row has the same bits in any tile and on AMX.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/quantized/unpack.h"

namespace multigraft::ISA {

inline constexpr int kGroupQuads = kGroupValues / 4;  // each is a step of the prefetcher

// Stops the compiler from loading a vector again at each use, or from reordering a sum's terms.
INLINE auto held(auto vector) {
#ifdef __x86_64__
  asm("" : "+v"(vector));
#endif
  return vector;
}

#ifdef PAIRED_PRODUCTS
constexpr int dot_bits(int bits) { return bits; }

// Without VNNI, products come in pairs of 16 bits. Small weights let many of them add up there.
template <int kBits>
INLINE void add_quad(Ints& sums, Shorts& pairs, int quad, Words weights, Words x) {
  constexpr int kQuads = kBits == 8 ? 1 : 128 >> kBits;
  const Shorts more = kBits == 8 ? multiply_signed_pairs(weights, x) : multiply_pairs(weights, x);
  pairs = held(quad % kQuads ? pairs + more : more);
  if ((quad + 1) % kQuads == 0) sums = held(sums + add_pairs(pairs));
}
#else
constexpr int dot_bits(int) { return 8; }

template <int kBits>
INLINE void add_quad(Ints& sums, Shorts&, int, Words weights, Words x) {
  sums = dot_quads(sums, weights, x);
}
#endif

// One block of a panel, and its rows of activations.
struct BlockProduct {
  const QuantizedBlock* x;
  const BlockScales& scales;
  int num_groups;
  int offset;  // that the weights' bytes have over their levels
  float* sums;
};

// What each of a row's dot products starts from: the origin, less the share of the offset.
template <int kRun>
struct DotStarts {
  uint32_t each[kBlockValues / kRun];

  INLINE void set(const QuantizedBlock& x, int offset) {
    const auto* origins = reinterpret_cast<const uint32_t*>(x.origins);
    const int16_t* sums = kRun == kGroupValues ? x.sums : x.half_sums;
    for (int run = 0; run < kBlockValues / kRun; ++run) {
      each[run] = origins[run * kRun / kGroupValues] - offset * sums[run];
    }
  }
};

// A tile's sums over one block, before the rows' scales.
template <int kRows, int kVectors>
struct BlockSums : Tile<Widened, kRows, kVectors> {
  INLINE BlockSums(const BlockProduct& block, int row, int column) {
    this->clear();
    Inputs x = Rows{(char*)block.x[row].scaled_sums, sizeof(QuantizedBlock)};
    const Word* words = block.scales.middles[0] + column;
    this->add(x, block.scales.middles_depth, [&](int v) { return words + v * kLanes; },
              [&] { words += kPanelColumns; });
  }

  INLINE void add_dots(int r, int v, Ints dots, float origin, Floats scale) {
    this->sums[r][v] = fma((Floats)dots - origin, scale, this->sums[r][v]);
  }

  INLINE void finish(const BlockProduct& block, int row, int column) {
    float* const dst = block.sums + row * kPanelColumns + column;
    const QuantizedBlock* const x = block.x + row;
    this->each([&](Floats& sum, int r, int v) {
      float* at = dst + r * kPanelColumns + v * kLanes;
      store(at, fma(sum, splat(x[r].scale), load(at)));
    });
  }
};

// `kBits` bounds the weights' bytes, and `kRun` inputs make one dot product.
template <class Source, int kBits, int kRun, int kRows>
__attribute__((noinline)) void integer_tiles(const BlockProduct& block, const Source& source,
                                             int first_row, int end_row, Prefetcher& shared) {
  constexpr int kVectors = tile_vectors(kRows), kRuns = kGroupValues / kRun;
  // A lone tile waits for memory, and so prefetches evenly. Others have no time for that.
  constexpr bool kTrickles = kRows < kQuantizedRows;
  Prefetcher ahead = shared;
  // A tile prepares the next one's starts and activations, which would otherwise keep it waiting.
  DotStarts<kRun> both[2][kRows], *starts = both[0], *next_starts = both[1];
  UNROLL for (int r = 0; r < kRows; ++r) starts[r].set(block.x[first_row + r], block.offset);
  for (int row = first_row; row < end_row; row += kRows) {
    const QuantizedBlock* const x = block.x + row;
    const float* const sums = block.sums + row * kPanelColumns;
    if (row + kRows < end_row) {
      UNROLL for (int r = 0; r < kRows; ++r) next_starts[r].set(x[kRows + r], block.offset);
    }
    for (int column = 0; column < kPanelColumns; column += kVectors * kLanes) {
      BlockSums<kRows, kVectors> tile(block, row, column);
      Source codes = source;
      codes.next_column(column);
      const Floats* scales = block.scales.scales[0] + column / kLanes;
      const char* levels = reinterpret_cast<const char*>(x->levels);
      ROLLED for (int g = 0, end = block.num_groups; g < end; ++g) {
        if constexpr (!kTrickles) ahead.step(kGroupQuads);
        if constexpr (kRows == kQuantizedRows) {
          UNROLL for (int r = 0; r < kRows; ++r) {
            __builtin_prefetch(levels + (kRows + r) * sizeof(QuantizedBlock));
            __builtin_prefetch(sums + r * kPanelColumns + g * kPanelColumns / kBlockGroups);
          }
        }
        // Or the compiler keeps an address for each load, and spills them.
        asm("" : "+r"(levels), "+r"(scales));
        UNROLL for (int run = 0; run < kRuns; ++run, scales += kPanelVectors) {
          Ints dots[kRows][kVectors];
          Shorts pairs[kRows][kVectors] = {};
          UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints start = (Ints)(starts[r].each[g * kRuns + run] + Words{});
            UNROLL for (int v = 0; v < kVectors; ++v) dots[r][v] = start;
          }
          UNROLL for (int quad = run * kRun / 4; quad < (run + 1) * kRun / 4; ++quad) {
            if constexpr (kTrickles) ahead.step();
            Words weights[kVectors];
            UNROLL for (int v = 0; v < kVectors; ++v) weights[v] = held(codes.quad(quad, v));
            UNROLL for (int r = 0; r < kRows; ++r) {
              const auto* own = reinterpret_cast<const Word*>(levels + r * sizeof(QuantizedBlock));
              const Words four = own[quad] + Words{};
              UNROLL for (int v = 0; v < kVectors; ++v) {
                add_quad<kBits>(dots[r][v], pairs[r][v], quad, weights[v], four);
              }
            }
          }
          UNROLL for (int r = 0; r < kRows; ++r) {
            UNROLL for (int v = 0; v < kVectors; ++v) {
              tile.add_dots(r, v, dots[r][v], x[r].origins[g], scales[v]);
            }
          }
        }
        codes.next_group();
        levels += kGroupValues;
      }
      tile.finish(block, row, column);
    }
    std::swap(starts, next_starts);
  }
  shared = ahead;
}

template <class Source, int kBits, int kRun>
INLINE void multiply_block(const BlockProduct& block, const Source& codes, int first_row,
                           int num_rows, Prefetcher& ahead) {
  const int whole = num_rows / kQuantizedRows * kQuantizedRows;
  if (whole > first_row) {
    integer_tiles<Source, kBits, kRun, kQuantizedRows>(block, codes, first_row, whole, ahead);
  }
  if (whole == num_rows) return;
  with_constant<kQuantizedRows - 1>(num_rows - whole, [&]<int kRows>() {
    integer_tiles<Source, kBits, kRun, kRows>(block, codes, whole, num_rows, ahead);
  });
}

INLINE void unpack(auto codes, int num_groups) {
  for (int g = 0; g < num_groups; ++g, codes.next_group()) {
    UNROLL for (int quad = 0; quad < kGroupQuads; ++quad) {
      UNROLL for (int v = 0; v < kPanelVectors; ++v) codes.quad(quad, v);
    }
  }
}

inline constexpr int kMinAmxRows = kAmxRows / 2;

template <int kRun>
void amx_block(const BlockProduct& block, const Word* bytes, int num_rows, Prefetcher& ahead);

template <class Source, int kRun>
void integer_gemm_of(const GemmArgs& args) {
  constexpr int kBits = dot_bits(Source::kBits);
  const Format& format = *args.panel.format;
  const int num_rows = args.num_rows;
  const size_t passes = ceil_div(num_rows, kQuantizedRows) * kPanelVectors /
                        tile_vectors(smaller(num_rows, kQuantizedRows));
  // Reading a block's scales takes about as long as one group of one pass.
  Prefetcher ahead(args.ahead, kGroupQuads * (passes * ceil_div(args.panel.depth, kGroupValues) +
                                              ceil_div(args.panel.depth, kBlockValues)));
  Source codes = {};
  for (size_t i = 0; format.has_table && i < sizeof(Words); ++i) {
    reinterpret_cast<uint8_t*>(&codes.table)[i] = format.table[i % 16] + kInt8Offset;
  }
  BlockScales scales;
  alignas(kLineBytes) Word bytes[kBlockValues / 4 * kPanelColumns];
  std::memset(args.sums, 0, sizeof(float) * num_rows * kPanelColumns);
  const QuantizedBlock* x = args.x.row<QuantizedBlock>(0);
  across_panel(args.panel, [&](const char* at, int first, int inputs, const auto& layout) {
    const BlockProduct block = {x, scales, int(ceil_div(inputs, kGroupValues)), Source::kOffset,
                                args.sums};
    x += args.block_pitch;
    ahead.step(kGroupQuads);
    scales.read<kRun>(format, at, inputs, layout);
    codes.words = reinterpret_cast<const Word*>(at + layout[Format::kCodes]);
    if (first + inputs == args.panel.depth) {
      prefetch_for_write(args.results, num_rows, args.result_bytes);
    }
    Codes<8> unpacked = {codes.words, {}};
    int done = 0;
    if constexpr (!std::is_same_v<Source, Codes<8>>) {
      if (num_rows <= kQuantizedRows) {
        return multiply_block<Source, kBits, kRun>(block, codes, 0, num_rows, ahead);
      }
      unpacked.words = bytes;
      // The stores hide under the first tile's dot products. AMX would rather have those rows too.
      if (kUsesAmx<Bf16> && num_rows >= kMinAmxRows) {
        unpack(Unpacking<Source>{codes, bytes}, block.num_groups);
      } else {
        integer_tiles<Unpacking<Source>, kBits, kRun, kQuantizedRows>(block, {codes, bytes}, 0,
                                                                      done = kQuantizedRows, ahead);
      }
    }
    if constexpr (kUsesAmx<Bf16>) {
      if (num_rows >= kMinAmxRows) return amx_block<kRun>(block, unpacked.words, num_rows, ahead);
    }
    multiply_block<Codes<8>, kBits, kRun>(block, unpacked, done, num_rows, ahead);
  });
}

inline void integer_gemm(const GemmArgs& args) {
  const Format& format = *args.panel.format;
  const bool is_short = format.group < kGroupValues;
  if (format.has_table && is_short) return integer_gemm_of<Codes<4, true>, 16>(args);
  if (format.has_table) return integer_gemm_of<Codes<4, true>, 32>(args);
  if (format.bits == 4) return integer_gemm_of<Codes<4>, 32>(args);
  if (format.bits == 5) return integer_gemm_of<Codes<5>, 32>(args);
  if (format.bits == 6) return integer_gemm_of<Codes<6>, 16>(args);
  if (is_short) return integer_gemm_of<Codes<8>, 16>(args);
  integer_gemm_of<Codes<8>, 32>(args);
}

}  // namespace multigraft::ISA
