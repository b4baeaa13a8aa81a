// Commits the fault that is named, to show that the sanitizers see it.
#include <climits>
#include <string>

#include "kernels.h"
#include "memory.h"

namespace multigraft::portable { const Kernels& kernels(bool bfloat16); }

int main(int, char** arguments) {
  using namespace multigraft;
  constexpr int kCount = 256, kAllowed = kCount + kLineBytes / sizeof(float);
  const std::string fault = arguments[1];
  const Kernels& kernels = portable::kernels(false);
  Arena arena(1 << 20);
  const Mapping mapping(sizeof(float) * kCount);
  float* pieces[3];
  for (float*& piece : pieces) piece = reinterpret_cast<float*>(arena.take(sizeof(float) * kCount));

  const float* first = pieces[1] - (fault == "before-piece");
  kernels.is_finite(first, kAllowed + (fault == "past-piece"), false);
  kernels.divide(mapping.data<float>(), kAllowed + (fault == "past-mapping"), 2);
  volatile int most = INT_MAX;
  most = most + (fault == "overflow");
}
