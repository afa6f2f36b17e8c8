// What the library must know of the trainer's process, and keeps once for all its source files.
#pragma once

#include <pthread.h>
#include <sys/stat.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

#include "bits.hpp"

namespace shardwise::detail {

/// These need no lock, because only a newly forked child writes them, while it has one thread.
inline int fork_depth = 0;
inline bool threads_lost_in_fork = false;

inline void note_fork() {
  ++fork_depth;
#if __has_include(<sys/single_threaded.h>)
  threads_lost_in_fork |= __libc_single_threaded == 0;
#else
  threads_lost_in_fork = true;
#endif
}

inline const bool forks_are_noted = pthread_atfork(nullptr, nullptr, note_fork) == 0;

/// Remembers the process that made a connection. A forked child must neither use nor close its parent's.
class OwningProcess {
 public:
  [[nodiscard]] bool is_this_one() const { return depth_ == fork_depth; }

 private:
  int depth_ = fork_depth;
};

/// The processor time that cgroups allow, in whole cores, and which cgroup sets that limit.
struct CpuQuota {
  std::int64_t cores = INT32_MAX;
  std::uint64_t cgroup = 0;
};

/// A number in one of a cgroup's files, counting from 0. It is not positive if there is no limit.
SHARDWISE_COLD inline std::int64_t cgroup_number(const char* directory, const char* name, int position) {
  char path[4096];
  if (std::snprintf(path, sizeof path, "%s/%s", directory, name) < 0) return 0;
  std::FILE* file = std::fopen(path, "re");
  if (file == nullptr) return 0;
  char line[64] = {};
  char* rest = std::fgets(line, sizeof line, file);
  std::fclose(file);
  std::int64_t number = 0;
  for (int i = 0; rest != nullptr && i <= position; ++i) number = std::strtoll(rest, &rest, 10);
  return number;
}

/// The tightest quota of the cgroups in `list` and their ancestors, under either version of cgroups.
SHARDWISE_COLD inline CpuQuota read_cpu_quota(const char* list, const char* mount) {
  CpuQuota tightest;
  std::FILE* file = std::fopen(list, "re");
  if (file == nullptr) return tightest;
  for (char line[1024]; std::fgets(line, sizeof line, file) != nullptr;) {
    line[std::strcspn(line, "\n")] = '\0';
    const bool unified = std::strncmp(line, "0::", 3) == 0;
    const char* path = std::strchr(line, '/');
    if (path == nullptr || !(unified || std::strstr(line, ":cpu,") != nullptr || std::strstr(line, "cpu:/") != nullptr))
      continue;
    char directory[2048];
    if (std::snprintf(directory, sizeof directory, "%s%s%s", mount, unified ? "" : "/cpu", path) < 0) continue;
    for (char* end = directory + std::strlen(directory); end != nullptr && end >= directory + std::strlen(mount);
         end = std::strrchr(directory, '/')) {
      *end = '\0';
      const std::int64_t time = cgroup_number(directory, unified ? "cpu.max" : "cpu.cfs_quota_us", 0);
      const std::int64_t period = cgroup_number(directory, unified ? "cpu.max" : "cpu.cfs_period_us", unified ? 1 : 0);
      struct stat status{};
      if (time <= 0 || period <= 0 || time / period > tightest.cores || stat(directory, &status) != 0) continue;
      tightest = {larger<std::int64_t>(1, time / period), status.st_ino};
    }
  }
  std::fclose(file);
  return tightest;
}

inline const CpuQuota& cpu_quota() {
  static const CpuQuota quota = read_cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup");
  return quota;
}

/// The share of the cores that the latest mesh found for this rank. Use atomic built-ins, as ranks may be threads.
inline int latest_core_share = INT32_MAX;

}  // namespace shardwise::detail
