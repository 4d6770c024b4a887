// The instruction sets that this processor can run.
#pragma once

#include <vector>

#include "abi.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace octavo {

namespace portable { extern const Kernels kernels; }
namespace neon { extern const Kernels kernels; }
namespace neondot { extern const Kernels kernels; }
namespace neoni8mm { extern const Kernels kernels; }
namespace avx2 { extern const Kernels kernels; }
namespace avxvnni { extern const Kernels kernels; }
namespace avx512 { extern const Kernels kernels; }
namespace avx512vnni { extern const Kernels kernels; }
namespace avx512bf16 { extern const Kernels kernels; }

// Returns the kernels that this processor can run, the fastest first.
inline std::vector<const Kernels*> runnable_kernels() {
  std::vector<const Kernels*> sets;
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C, which not every compiler can ask for.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_vnni && __builtin_cpu_supports("avx512bf16")) sets.push_back(&avx512bf16::kernels);
  if (has_vnni) sets.push_back(&avx512vnni::kernels);
  if (has_avx512) sets.push_back(&avx512::kernels);
#ifdef OCTAVO_BUILT_avxvnni
  unsigned features, unused;
  if (has_avx2 && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features >> 4 & 1) {
    sets.push_back(&avxvnni::kernels);
  }
#endif
  if (has_avx2) sets.push_back(&avx2::kernels);
#elif defined(__aarch64__)
#if defined(__linux__)
#ifdef OCTAVO_BUILT_neoni8mm
  constexpr unsigned long kNeeded = 1 << 13 | 1 << 14;  // I8MM and BF16, which older headers do not name
  if ((getauxval(AT_HWCAP2) & kNeeded) == kNeeded) sets.push_back(&neoni8mm::kernels);
#endif
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back(&neondot::kernels);
#elif defined(__APPLE__)
  sets.push_back(&neondot::kernels);
#endif
  sets.push_back(&neon::kernels);
#endif
  sets.push_back(&portable::kernels);
  return sets;
}

}  // namespace octavo
