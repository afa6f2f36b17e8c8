// Divides a host's cores among the ranks that run on it.
#pragma once

#include <sched.h>
#include <unistd.h>

#include <cstdint>
#include <span>

#include "../core/openmp.hpp"
#include "../core/process.hpp"
#include "report.hpp"

namespace shardwise::detail {

/// The cores that a rank may run on, and enough to tell which other ranks compete for them.
struct CoreClaim {
  std::uint64_t host = 0;
  std::uint64_t mask = 0;
  std::int64_t allowed = 1;
  std::int64_t online = 1;
  CpuQuota quota{};

  static CoreClaim of_this_thread() {
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    CoreClaim claim{.host = hash_of_text(name), .online = larger(1L, sysconf(_SC_NPROCESSORS_ONLN))};
    claim.allowed = claim.online;
    claim.quota = cpu_quota();
#if defined(__linux__)
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
      // OpenMP narrows this thread's mask to one place when it binds threads.
      if (openmp != nullptr) openmp->list_cores([&cores](int core) { CPU_SET(core, &cores); });
      claim.mask = hash_of_text({reinterpret_cast<const char*>(&cores), sizeof cores});
      claim.allowed = CPU_COUNT(&cores);
    }
#endif
    return claim;
  }
};

/// This rank's cores divided among the ranks bound to the same ones, and no more than its part of the host or of a
/// quota.
inline int share_of_cores(const CoreClaim& mine, std::span<const CoreClaim> all) {
  std::int64_t on_host = 0;
  std::int64_t on_cores = 0;
  std::int64_t in_cgroup = 0;
  for (const CoreClaim& claim : all) {
    on_host += claim.host == mine.host ? 1 : 0;
    on_cores += claim.host == mine.host && claim.mask == mine.mask ? 1 : 0;
    in_cgroup += claim.host == mine.host && claim.quota.cgroup == mine.quota.cgroup ? 1 : 0;
  }
  constexpr std::int64_t one = 1;
  const std::int64_t cores = smaller(mine.allowed / larger(one, on_cores), mine.online / larger(one, on_host));
  return static_cast<int>(larger(one, smaller(cores, mine.quota.cores / larger(one, in_cgroup))));
}

}  // namespace shardwise::detail
