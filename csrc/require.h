// The check on every value that comes from Python, so that kernels need none.
#pragma once

#include <stdexcept>

namespace multigraft {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

}  // namespace multigraft
