// On emulated AMX, each row of a quantized GEMM must have the bits that it has alone, on VNNI.
#include <cstdio>
#include <random>

#include "kernels/quantized/amx.h"
#include "kernels/quantized/quantize.h"

using namespace multigraft;
using namespace multigraft::ISA;

int main() {
  constexpr int kRows = 37, kInputs = 600;
  std::mt19937 random;
  static QuantizedBlock blocks[ceil_div(kInputs, kBlockValues)][kRows];
  for (int row = 0; row < kRows; ++row) {
    Bfloat16 values[kInputs];
    for (Bfloat16& value : values) value = (random() & 0x83ff) | 0x3c00;
    quantize_row(values, kInputs, nullptr, &blocks[0][row], kRows);
  }
  const Format formats[] = {
      {4, 32, Dtype::kFloat16, Offsets::kMinimums, true},
      {5, 32, Dtype::kFloat16},
      {6, 16, Dtype::kFloat16, Offsets::kNone, true},
      {8, 128, Dtype::kFloat16, Offsets::kZeroPoints},
      {4, 16, Dtype::kFloat16, Offsets::kNone, false, false, true, {-127, 3, 90, -5, 127}},
  };
  for (const Format& format : formats) {
    std::vector<Word> words(format.panel_bytes(kInputs) / sizeof(Word));
    for (Word& word : words) word = random() & 0xbfffbfff;  // No scale is infinite.
    const auto multiply = [&](int first, int count, float* sums) {
      const Rows x = {reinterpret_cast<char*>(&blocks[0][first]), sizeof(QuantizedBlock)};
      const Panel panel = {words.data(), kInputs, kPanelColumns, &format};
      integer_gemm({x, count, panel, sums, false, {}, {}, 0, kRows});
    };
    static float alone[kRows][kPanelColumns], together[kRows][kPanelColumns];
    num_tile_products = 0;
    for (int row = 0; row < kRows; ++row) multiply(row, 1, alone[row]);
    if (num_tile_products || !alone[0][0]) return std::puts("a lone row was not as expected");
    for (int count : {8, 16, 17, kRows}) {
      num_tile_products = 0;
      multiply(0, count, together[0]);
      if (!num_tile_products || std::memcmp(alone, together, count * sizeof alone[0])) {
        return std::printf("%d rows of %d bits differ\n", count, format.bits);
      }
    }
  }
}
