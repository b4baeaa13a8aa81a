// Emulated AMX rounds as the vector tile does, so attention must have the same bits on both.
#include <cstdio>
#include <numeric>
#include <random>

#include "kernels/amx.h"
#include "kernels/rows.h"

using namespace multigraft;
using namespace multigraft::ISA;

int main() {
  constexpr int kLength = 1101, kGroup = 7, kPages = ceil_div(kLength, kPageTokens);
  std::mt19937 random;
  const auto floats = [&](size_t count) {
    std::vector<float> values(count);
    for (float& value : values) value = std::normal_distribution<float>()(random);
    return values;
  };
  for (const int size : {16, 80, 128}) {
    std::vector<uint32_t> pages(kPages);
    std::iota(pages.rbegin(), pages.rend(), 0);
    const int page_words = kPageTokens * size;
    std::vector<Word> words(kPages * page_words, ~Word{});  // stale NaN
    const CacheView cache = {words.data(), size_t(kSlabPages * page_words), pages.data(), size,
                             page_words};
    for (int position = 0; position < kLength; ++position) {
      write_cache<Bf16>(cache, position, floats(size).data(), floats(size).data());
    }
    std::vector<float> scratch(attention_scratch_floats(size));
    const size_t width = kGroup * size;
    // The tokens from `first_image` on see up to `image_end`.
    for (const auto [position, count, window, first_image, image_end] :
         {std::array{0, 1, 0, 1, 0}, {496, 16, 0, 16, 0}, {512, 3, 40, 3, 0}, {1088, 13, 0, 13, 0},
          {1100, 1, 600, 1, 0}, {496, 16, 40, 7, 531}, {0, 21, 0, 0, kLength}}) {
      std::vector<int> contexts(count, image_end);
      std::iota(contexts.begin(), contexts.begin() + first_image, position + 1);
      std::vector<float> queries = floats(count * width);
      const auto run = [&](void (*kernel)(const AttentionArgs&)) {
        std::vector<Bfloat16> dst(count * width);
        kernel({cache, {(char*)queries.data(), 4 * width}, {(char*)dst.data(), 2 * width}, position,
                count, kGroup, 0.2f, window, 0, nullptr, nullptr, scratch.data(), cache, 0,
                image_end ? contexts.data() : nullptr});
        return dst;
      };
      num_tile_products = 0;
      const std::vector<Bfloat16> found = run(attend<Bf16, true>);
      if (!num_tile_products || !is_finite<Bf16>(found.data(), found.size(), true) ||
          found != run(attend<Bf16, false>)) {
        return std::printf("heads of %d differ at %d\n", size, position);
      }
    }
  }
}
