// Compiled once for each instruction set, with ISA as its namespace.
#include "kernels/attention.h"
#include "kernels/product.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#ifdef MATRIX_UNIT
#include "kernels/unit.h"
#endif

namespace multigraft::ISA {

template <class Precision>
constexpr Kernels kTable = {
    .values_per_word = Precision::kPerWord,
    .narrow_bytes = sizeof(typename Precision::Narrow),
    .int8_offset = kInt8Offset,
    .tile_rows = kInUnit<Precision> ? kUnitRows : kTileRows,
    .to_words = to_words<Precision>,
    .quantize_panel = quantize_panel,
    .quantize_row = quantize_row<Precision>,
    .product = product<Precision>,
    .expand = expand<Precision>,
    .adjust = adjust,
    .finish = finish,
    .finish_narrow = finish_narrow<Precision>,
    .norm = norm<Precision>,
    .scale_narrow = scale_narrow<Precision>,
    .rope = rope,
    .activate = activate<Precision>,
    .is_finite = is_finite<Precision>,
    .write_cache = write_cache<Precision>,
    .attend = attend<Precision>,
    .max = max,
    .find = find,
    .divide = divide,
    .weigh = weigh<float>,
    .weight_from = weight_from,
    .pass_goal = pass_goal,
    .list_from = list_from,
    .drop_below = drop_below,
};

const Kernels& kernels(bool bfloat16) {
#ifdef MATRIX_UNIT
  return bfloat16 ? kTable<Half> : avx512::kernels(false);  // which it would only repeat
#else
  return bfloat16 ? kTable<Half> : kTable<Full>;
#endif
}

}  // namespace multigraft::ISA
