// The block of sums that bfloat16 products keep in the matrix unit. A sum there depends on its own
// row and column alone, but rounds unlike a tile's. So even one row takes the unit.
#pragma once

#include "kernels/tile.h"

namespace multigraft::ISA {

// Up to a register's rows, by up to four vectors of columns.
template <int kVectors>
struct Block {
  INLINE Block(int num_rows, int depth) { unit::configure(num_rows, depth); }

  INLINE void clear() {
    each([]<int kV>() { unit::clear<kV>(); });
  }
  INLINE void load(Rows sums) {
    each([&]<int kV>() { unit::load<kV>(sums.row(0) + kV * kLanes, sums.stride); });
  }
  INLINE void store(Rows sums) {
    each([&]<int kV>() { unit::store<kV>(sums.row(0) + kV * kLanes, sums.stride); });
  }

  // Adds the block's depth of x times the vectors from `words(v)` on, which are `pitch` apart.
  INLINE void add(Rows x, size_t pitch, auto words) {
    unit::load<unit::kInputs>(x.data, x.stride);
    each([&]<int kV>() {
      unit::load<unit::kColumns>(words(kV), sizeof(Word) * pitch);
      unit::add_product<kV>();
    });
  }

 private:
  template <int kV = 0>
  INLINE static void each(auto visit) {
    visit.template operator()<kV>();
    if constexpr (kV + 1 < kVectors) each<kV + 1>(visit);
  }
};

// Covers `columns` with blocks: calls body<vectors>(first column) for each.
INLINE void across_blocks(int columns, auto&& body) {
  for (int column = 0; column < columns; column += kPanelColumns) {
    with_constant<kPanelColumns / kLanes>(ceil_div(columns - column, kLanes), [&]<int kVectors>() {
      body.template operator()<kVectors>(column);
    });
  }
}

}  // namespace multigraft::ISA
