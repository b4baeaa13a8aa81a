// Finds the instruction sets that this processor and this system can run.
#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <stdexcept>

#include "kernels.h"

namespace multigraft {

namespace {

struct InstructionSet {
  const char* name;
  const Kernels& (*kernels)(bool bfloat16);
};

#ifdef __x86_64__
// Linux grants the AMX registers only to a process that asks. Every processor with AMX supports
// AMX-BF16. The request is made once, so that all of a process's engines round alike.
bool has_amx_permission() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool granted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
#else
  return false;
#endif
}

// Many compilers' __builtin_cpu_supports do not know this feature.
bool has_avx_vnni() {
  unsigned eax = 0, other;
  return __get_cpuid_count(7, 1, &eax, &other, &other, &other) && eax & 1 << 4;
}
#elif defined(__aarch64__)
bool has_dot_products() {
#ifdef __linux__
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return true;  // Every Apple processor in a Mac has them.
#endif
}
#endif

std::vector<InstructionSet> supported() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vnni")) {
      if (has_amx_permission()) sets.push_back({"amx", amx::kernels});
      sets.push_back({"avx512", avx512::kernels});
    }
    if (__builtin_cpu_supports("avx512vnni")) sets.push_back({"avx512vnni", avx512vnni::kernels});
    sets.push_back({"avx512f", avx512f::kernels});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (has_avx_vnni()) sets.push_back({"avxvnni", avxvnni::kernels});
    sets.push_back({"avx2", avx2::kernels});
  }
#elif defined(__aarch64__)
  if (has_dot_products()) sets.push_back({"dotprod", dotprod::kernels});
#endif
  sets.push_back({"portable", portable::kernels});
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : supported()) names.push_back(set.name);
  return names;
}

const Kernels& find_kernels(const std::string& isa, bool bfloat16) {
  for (const InstructionSet& set : supported()) {
    if (isa == set.name) return set.kernels(bfloat16);
  }
  throw std::invalid_argument("this processor does not run " + isa);
}

}  // namespace multigraft
