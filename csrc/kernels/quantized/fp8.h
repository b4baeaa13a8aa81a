// The GEMM of FP8 weights, which are widened a few inputs at a time for the 16-bit GEMM.
#pragma once

#include "kernels/prefetch.h"
#include "kernels/quantized/unpack.h"

namespace multigraft::ISA {

// Moved down one bit, E4M3 in a high byte is the float16 of 2^-8 times its value.
INLINE Floats from_high_bytes(Halves pairs) {
  typedef int16_t Signed __attribute__((vector_size(sizeof(Halves))));
  return from_float16((Halves)((Signed)pairs >> 1) & 0xbf80);
}

inline void fp8_gemm(const GemmArgs& args) {
  constexpr int kDepth = 64, kInputs = kDepth * Widened::kPerWord;  // fits the first-level cache
  const Format& format = *args.panel.format;
  Prefetcher ahead(args.ahead, ceil_div(args.panel.depth, 2));
  const auto gemm = FLOAT_ISA::float_kernels(Widened::kPerWord == 2).gemm;
  BlockScales scales;
  alignas(kLineBytes) Word widened[kDepth + 1][kPanelColumns];
  across_panel(args.panel, [&](const char* block, int start, int inputs, const auto& layout) {
    scales.read<16>(format, block, inputs, layout);
    const auto* pairs = reinterpret_cast<const uint16_t*>(block + layout[Format::kCodes]);
    for (int first = 0; first < inputs; first += kInputs) {
      const int count = smaller(kInputs, inputs - first);
      for (int i = 0; i < count; i += 2, pairs += kPanelColumns) {
        ahead.step();
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          const Halves both = load_as<Halves>(pairs + v * kLanes);
          const Floats scale = scales.scales[(first + i) / 16][v];
          store_widened(widened[i / Widened::kPerWord] + v * kLanes,
                        from_high_bytes(both << 8) * scale, from_high_bytes(both) * scale);
        }
      }
      const Panel panel = {widened[0], int(ceil_div(count, Widened::kPerWord)), kPanelColumns};
      gemm({args.x.from(0, (start + first) * sizeof(Bf16::Narrow)), args.num_rows, panel,
            args.sums, start + first > 0});
    }
  });
}

}  // namespace multigraft::ISA
