// AVX-512 with BF16 and VNNI, and AMX. The AMX instructions are in assembly, because GCC's
// intrinsics do not tell the compiler which memory they touch.
#pragma once

#include <cstddef>

#include "simd/avx512.h"

#define HAS_AMX 1

namespace multigraft::ISA::tmm {

// Registers 0 to 3 hold sums. Loading into the last two as well measures slower, not faster.
inline constexpr int kInputs = 4, kColumns = 5;

// `depth` is in words. Setting the registers' shapes is slow, and reading them is not.
INLINE void configure(uint64_t rows, uint64_t depth) {
  constexpr uint64_t kPalette = 1, kLine = 64;
  // From byte 16, each register has two bytes for its width. From byte 48, it has one for its rows.
  const __m512i wanted =
      _mm512_setr_epi64(kPalette, 0, kLine * 0x1000100010001, 4 * depth | kLine << 16, 0, 0,
                        rows * 0x101010101 | depth << 40, 0);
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

template <int kSums>
INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kColumns));
}

// Sets the sums to the inputs' signed bytes times these unsigned ones. Every processor with AMX
// supports AMX-INT8.
template <int kSums>
INLINE void multiply_bytes(const void* columns, size_t stride) {
  clear<kSums>();
  load<kColumns>(columns, stride);
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kInputs), "i"(kColumns));
}

}  // namespace multigraft::ISA::tmm
