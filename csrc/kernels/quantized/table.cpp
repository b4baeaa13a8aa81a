// Compiled once for each instruction set, with ISA as its namespace. Those that differ only in
// their integer dot products share the kernels of one FLOAT_ISA.
#include "kernels/quantized/fp8.h"
#include "kernels/quantized/gemm.h"
#include "kernels/quantized/quantize.h"
#ifdef HAS_AMX
#include "kernels/quantized/amx.h"
#endif

namespace multigraft::ISA {

const Kernels& kernels(bool bfloat16) {
  static const Kernels with_quantized = [] {
    Kernels table = FLOAT_ISA::float_kernels(true);
    table.quantized = {kInt8Offset, quantize_panel, quantize_row, integer_gemm, fp8_gemm};
    return table;
  }();
  return bfloat16 ? with_quantized : FLOAT_ISA::float_kernels(false);
}

}  // namespace multigraft::ISA
