// AVX-512 with BF16 and VNNI, and Intel's matrix unit. In assembly, because GCC's intrinsics do
// not tell the compiler which memory they touch.
#pragma once

#include <cstddef>

#include "simd/avx512.h"

#define MATRIX_UNIT 1

namespace multigraft::ISA::unit {

// Registers 0 to 3 hold sums. The upper rows feed the first two, and the lower rows the others.
inline constexpr int kUpper = 4, kLower = 5, kWeights = 6;

// Setting the shapes is slow, and reading them is not. Another library may have changed them.
INLINE void configure(int upper_rows, int lower_rows, int depth) {
  constexpr uint64_t kLine = 64, kTwice = 0x101, kPalette = 1;
  const uint64_t bytes = 4 * depth, upper = upper_rows, lower = lower_rows;
  const __m512i wanted = _mm512_setr_epi64(
      kPalette, 0, kLine * 0x1000100010001, bytes * 0x10001 | kLine * 0x10001 << 32, 0, 0,
      upper * kTwice | lower * kTwice << 16 | upper << 32 | lower << 40 | depth * kTwice << 48, 0);
  __m512i current;
  asm volatile("sttilecfg %0" : "=m"(current));
  if (_mm512_cmpneq_epi64_mask(current, wanted)) asm volatile("ldtilecfg %0" ::"m"(wanted));
}

template <int kRegister>
INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(kRegister));
}

template <int kRegister>
INLINE void load(const void* src, size_t stride) {
  asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(src), "r"(stride), "i"(kRegister) : "memory");
}

template <int kRegister>
INLINE void store(void* dst, size_t stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(dst), "r"(stride), "i"(kRegister) : "memory");
}

template <int kSums, int kInputs, int kColumns>
INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kColumns));
}

}  // namespace multigraft::ISA::unit
