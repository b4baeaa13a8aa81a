// The block of sums that bfloat16 products keep in the matrix unit. A sum there depends on its own
// row and column alone, but rounds unlike a tile's. So even one row takes the unit.
#pragma once

#include "kernels/tile.h"

namespace multigraft::ISA {

// One or two registers' rows, by up to four or two vectors of columns.
template <int kHalves, int kVectors>
struct Block {
  int upper_rows;

  INLINE Block(int num_rows, int depth) : upper_rows(ceil_div(num_rows, kHalves)) {
    unit::configure(upper_rows, num_rows / kHalves, depth);
  }

  INLINE void clear() {
    each([]<int kSums>(int, int) { unit::clear<kSums>(); });
  }
  INLINE void load(Rows sums) {
    each([&]<int kSums>(int row, int c) { unit::load<kSums>(sums.row(row) + c, sums.stride); });
  }
  INLINE void store(Rows sums) {
    each([&]<int kSums>(int row, int c) { unit::store<kSums>(sums.row(row) + c, sums.stride); });
  }

  // Adds the block's depth of x times the vectors from `words(v)` on, which are `pitch` apart.
  INLINE void add(Rows x, size_t pitch, auto words) {
    unit::load<unit::kUpper>(x.data, x.stride);
    count_to<kVectors>([&]<int kV>() {
      constexpr int kColumns = unit::kWeights + kV % 2;
      unit::load<kColumns>(words(kV), sizeof(Word) * pitch);
      unit::add_product<kV, unit::kUpper, kColumns>();
      if constexpr (kHalves == 2) {
        if (kV == 0) unit::load<unit::kLower>(x.row(upper_rows), x.stride);
        unit::add_product<2 + kV, unit::kLower, kColumns>();
      }
    });
  }

 private:
  template <int kCount>
  INLINE static void count_to(auto body) {
    if constexpr (kCount > 1) count_to<kCount - 1>(body);
    body.template operator()<kCount - 1>();
  }

  INLINE void each(auto visit) {
    count_to<kVectors>([&]<int kV>() {
      visit.template operator()<kV>(0, kV * kLanes);
      if constexpr (kHalves == 2) visit.template operator()<2 + kV>(upper_rows, kV * kLanes);
    });
  }
};

// Covers `columns` with blocks of `rows` rows: calls body<halves, vectors>(first column) for each.
template <int kMostHalves>
INLINE void across_blocks(int rows, int columns, auto&& body) {
  with_constant<kMostHalves>(ceil_div(rows, kUnitRows), [&]<int kHalves>() {
    for (int column = 0; column < columns; column += 4 / kHalves * kLanes) {
      with_constant<4 / kHalves>(ceil_div(columns - column, kLanes), [&]<int kVectors>() {
        body.template operator()<kHalves, kVectors>(column);
      });
    }
  });
}

}  // namespace multigraft::ISA
