// Stands in for simd/amx.h, with the tile registers in memory and the rules of Intel's manual.
#pragma once

#include <cstdlib>
#include <cstring>

#include "simd/avx512.h"

#define HAS_AMX 1

inline long num_tile_products = 0;

namespace multigraft::ISA::tmm {

inline constexpr int kInputs = 4, kColumns = 5;

struct Register {
  size_t rows, bytes;
  uint8_t data[16][64];
};
inline Register registers[6];

inline void configure(uint64_t rows, uint64_t depth) {
  if (rows < 1 || rows > 16 || depth < 1 || depth > 16) std::abort();
  for (int i = 0; i < 4; ++i) registers[i] = {rows, 64, {}};
  registers[kInputs] = {rows, 4 * depth, {}};
  registers[kColumns] = {depth, 64, {}};
}

template <int kRegister>
void load(const void* src, size_t stride) {
  Register& tile = registers[kRegister];
  for (size_t r = 0; r < tile.rows; ++r) {
    std::memcpy(tile.data[r], static_cast<const char*>(src) + r * stride, tile.bytes);
  }
}

template <int kRegister>
void store(void* dst, size_t stride) {
  const Register& tile = registers[kRegister];
  for (size_t r = 0; r < tile.rows; ++r) {
    std::memcpy(static_cast<char*>(dst) + r * stride, tile.data[r], tile.bytes);
  }
}

template <int kRegister>
void clear() {
  std::memset(registers[kRegister].data, 0, sizeof(Register::data));
}

// TDPBF16PS, but for its rounding.
template <int kSums>
void multiply_add() {
  const Register &a = registers[kInputs], &b = registers[kColumns];
  for (size_t m = 0; m < a.rows; ++m) {
    Floats sums;
    std::memcpy(&sums, registers[kSums].data[m], sizeof sums);
    for (size_t k = 0; k < b.rows; ++k) {
      Words columns;
      uint32_t pair;
      std::memcpy(&columns, b.data[k], sizeof columns);
      std::memcpy(&pair, &a.data[m][4 * k], sizeof pair);
      sums = dot_pairs(columns, pair + Words{}, sums);
    }
    std::memcpy(registers[kSums].data[m], &sums, sizeof sums);
  }
  ++num_tile_products;
}

// TILEZERO, TILELOADD and TDPBSUD.
template <int kSums>
void multiply_bytes(const void* columns, size_t stride) {
  load<kColumns>(columns, stride);
  const Register &a = registers[kInputs], &b = registers[kColumns];
  for (size_t m = 0; m < a.rows; ++m) {
    int32_t sums[16] = {};
    for (size_t i = 0; i < a.bytes; ++i) {
      for (int n = 0; n < 16; ++n) sums[n] += int8_t(a.data[m][i]) * b.data[i / 4][4 * n + i % 4];
    }
    std::memcpy(registers[kSums].data[m], sums, sizeof sums);
  }
  ++num_tile_products;
}

}  // namespace multigraft::ISA::tmm
