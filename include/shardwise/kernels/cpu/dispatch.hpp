// Picks an instruction set, once for the process.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <string_view>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "../../core/error.hpp"

// nvcc passes the unroll pragma on to the host compiler, but warns that it does not know it.
#if defined(__NVCC__)
#pragma nv_diagnostic push
#pragma nv_diag_suppress 1675
#endif
#include "avx2.hpp"
#include "avx512.hpp"
#include "baseline.hpp"
#include "neon.hpp"
#if defined(__NVCC__)
#pragma nv_diagnostic pop
#endif

namespace shardwise {
namespace detail {

enum class Isa : std::uint8_t { baseline, neon, avx2, avx512 };
inline constexpr std::string_view isa_names[] = {"baseline", "neon", "avx2", "avx512"};

inline bool processor_has(Isa isa) {
#if defined(__x86_64__)
  // Older compilers do not know F16C by name.
  unsigned registers[4] = {};
  __get_cpuid(1, &registers[0], &registers[1], &registers[2], &registers[3]);
  __builtin_cpu_init();
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (registers[2] & bit_F16C) != 0;
  if (isa == Isa::avx2) return avx2;
  if (isa == Isa::avx512) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#elif defined(__aarch64__)
  if (isa == Isa::neon) return true;
#endif
  return isa == Isa::baseline;
}

SHARDWISE_COLD inline Isa choose_isa() {
  const char* variable = std::getenv("SHARDWISE_ISA");
  std::string_view forced = variable != nullptr ? variable : "";
#if defined(SHARDWISE_ONLY_ISA)
  const std::string_view built = isa_names[static_cast<int>(Isa::SHARDWISE_ONLY_ISA)];
  if (!processor_has(Isa::SHARDWISE_ONLY_ISA))
    fail({"this program was built for ", built, " alone, which this processor lacks; undefine SHARDWISE_ONLY_ISA"});
  if (!forced.empty() && forced != built)
    fail({"SHARDWISE_ISA is \"", forced, "\", but this program was built for ", built, " alone"});
  forced = built;
#endif
  for (const Isa isa : {Isa::avx512, Isa::avx2, Isa::neon, Isa::baseline}) {
    if ((forced.empty() || forced == isa_names[static_cast<int>(isa)]) && processor_has(isa)) return isa;
  }
  fail({"SHARDWISE_ISA is \"", forced,
        "\", but it must be one of avx512, avx2, neon and baseline that this processor has"});
}

inline Isa active_isa() {
  static const Isa isa = choose_isa();
  return isa;
}

}  // namespace detail

/// Returns the name of the instruction set that the host kernels use. That is the widest that the processor has, or the
/// one that the environment variable SHARDWISE_ISA names. The exact norm does not depend on it.
inline std::string_view instruction_set() { return detail::isa_names[static_cast<int>(detail::active_isa())]; }

}  // namespace shardwise

/// The active instruction set's version of a name from the kernel source.
#if defined(SHARDWISE_ONLY_ISA)
#define SHARDWISE_DISPATCH(...)                                                      \
  (::shardwise::detail::active_isa() == ::shardwise::detail::Isa::SHARDWISE_ONLY_ISA \
       ? ::shardwise::detail::SHARDWISE_ONLY_ISA::__VA_ARGS__                        \
       : ::shardwise::detail::SHARDWISE_ONLY_ISA::__VA_ARGS__)
#elif defined(__x86_64__)
#define SHARDWISE_DISPATCH(...)                                                                                     \
  (::shardwise::detail::active_isa() == ::shardwise::detail::Isa::avx512 ? ::shardwise::detail::avx512::__VA_ARGS__ \
   : ::shardwise::detail::active_isa() == ::shardwise::detail::Isa::avx2 ? ::shardwise::detail::avx2::__VA_ARGS__   \
                                                                         : ::shardwise::detail::baseline::__VA_ARGS__)
#elif defined(__aarch64__)
#define SHARDWISE_DISPATCH(...)                                                                                 \
  (::shardwise::detail::active_isa() == ::shardwise::detail::Isa::neon ? ::shardwise::detail::neon::__VA_ARGS__ \
                                                                       : ::shardwise::detail::baseline::__VA_ARGS__)
#else
#define SHARDWISE_DISPATCH(...) (::shardwise::detail::baseline::__VA_ARGS__)
#endif
