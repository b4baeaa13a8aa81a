// Compiled once for each instruction set's float arithmetic, with ISA as its namespace.
#include "kernels/activation.h"
#include "kernels/attention.h"
#include "kernels/gemm.h"
#include "kernels/recurrent.h"
#include "kernels/rows.h"
#include "kernels/softmax.h"
#ifdef HAS_AMX
#include "kernels/amx.h"
#endif

namespace multigraft::ISA {

template <class Precision>
constexpr Kernels kTable = {
    .values_per_word = Precision::kPerWord,
    .narrow_bytes = sizeof(typename Precision::Narrow),
    .tile_rows = kUsesAmx<Precision> ? kAmxRows : kTileRows,
    .strip_columns = kStripVectors * kLanes,
    .to_words = to_words<Precision>,
    .compress_panel = kCompresses<Precision> ? compress_panel : nullptr,
    .add_compressed_column = add_compressed_column,
    .gemm = gemm<Precision>,
    .expand = expand<Precision>,
    .adjust = adjust,
    .finish = finish,
    .finish_narrow = finish_narrow<Precision>,
    .scatter = scatter,
    .norm = norm<Precision>,
    .scale_narrow = scale_narrow<Precision>,
    .rope = rope,
    .activate = activate<Precision>,
    .clamped_swiglu = clamped_swiglu<Precision>,
    .gate = gate<Precision>,
    .copy = copy<Precision>,
    .clamp = clamp<Precision>,
    .is_finite = is_finite<Precision>,
    .write_cache = write_cache<Precision>,
    .attend = attend<Precision>,
    .convolve = convolve,
    .sum_squares = sum_squares,
    .delta_rule = recur<true>,
    .selective_scan = recur<false>,
    .max = max,
    .find = find,
    .divide = divide,
    .weigh = weigh,
    .weight_from = weight_from,
    .pass_goal = pass_goal,
    .list_from = list_from,
    .drop_below = drop_below,
};

const Kernels& float_kernels(bool bfloat16) {
#ifdef HAS_AMX
  return bfloat16 ? kTable<Bf16> : avx512::float_kernels(false);  // AMX has no float32 GEMM
#else
  return bfloat16 ? kTable<Bf16> : kTable<Fp32>;
#endif
}

}  // namespace multigraft::ISA
