// The dot products of a quantized block on AMX. They are exact, so the bits are those of VNNI.
#pragma once

#include "kernels/quantized/gemm.h"

namespace multigraft::ISA {

template <int kRun>
void amx_block(const BlockProduct& block, const Word* bytes, int num_rows, Prefetcher& ahead) {
  constexpr int kRuns = kGroupValues / kRun;
  const int num_runs = block.num_groups * kRuns;
  for (int row = 0; row < num_rows; row += kAmxRows) {
    const int rows = smaller(kAmxRows, num_rows - row);
    const QuantizedBlock* const x = block.x + row;
    DotStarts<kRun> starts[kAmxRows];
    for (int r = 0; r < rows; ++r) starts[r].set(x[r], block.offset);
    tmm::configure(rows, kRun / 4);
    // Two vectors at a time, so that the dot products stay in the first-level cache.
    for (int column = 0; column < kPanelColumns; column += 2 * kLanes) {
      Words dots[kBlockValues / kRun][kAmxRows][2];
      const auto multiply = [&]<int kFirst>(int run) {
        const Word* weights = bytes + run * (kRun / 4) * kPanelColumns + column;
        tmm::load<tmm::kInputs>(x->levels + run * kRun, sizeof(QuantizedBlock));
        tmm::multiply_bytes<kFirst>(weights, sizeof(Word) * kPanelColumns);
        tmm::multiply_bytes<kFirst + 1>(weights + kLanes, sizeof(Word) * kPanelColumns);
      };
      const auto keep = [&]<int kFirst>(int run) {
        tmm::store<kFirst>(&dots[run][0][0], sizeof dots[0][0]);
        tmm::store<kFirst + 1>(&dots[run][0][1], sizeof dots[0][0]);
      };
      // One pair of registers is stored while the other is being computed.
      multiply.template operator()<0>(0);
      for (int run = 0; run < num_runs; run += 2) {
        if (run + 1 < num_runs) multiply.template operator()<2>(run + 1);
        keep.template operator()<0>(run);
        if (run + 2 < num_runs) multiply.template operator()<0>(run + 2);
        if (run + 1 < num_runs) keep.template operator()<2>(run + 1);
      }
      for (int r = 0; r < rows; ++r) {
        BlockSums<1, 2> tile(block, row + r, column);
        for (int run = 0; run < num_runs; ++run) {
          UNROLL for (int v = 0; v < 2; ++v) {
            tile.add_dots(0, v, (Ints)(dots[run][r][v] + starts[r].each[run]),
                          x[r].origins[run / kRuns],
                          block.scales.scales[run][column / kLanes + v]);
          }
        }
        tile.finish(block, row + r, column);
        // The prefetches were planned for the register tiles' passes.
        for (int g = r % (2 * kQuantizedRows); g < block.num_groups; g += 2 * kQuantizedRows) {
          ahead.step(kGroupQuads);
        }
      }
    }
  }
}

}  // namespace multigraft::ISA
