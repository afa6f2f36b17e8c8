// Spreads a pass over OpenMP's threads, where the program has them.
#pragma once

#include <cstdint>
#include <cstdlib>

#include "../../core/bits.hpp"
#include "../../core/grid.hpp"
#include "../../core/openmp.hpp"
#include "../../core/process.hpp"
#include "float_mode.hpp"

namespace shardwise::detail {

inline int openmp_limit() { return openmp != nullptr ? openmp->max_threads() : 1; }

/// The most threads that a pass takes unless the user chose a number. Calls with no mesh have no share to bound them.
inline int default_threads(int share) {
  return static_cast<int>(smaller<std::int64_t>(smaller(share, openmp_limit()), cpu_quota().cores));
}

/// How many threads a pass over this many bytes should use.
inline int workers_for(const Cores& cores, std::int64_t bytes) {
  // Waking a thread costs about as much as reading this many bytes from cache.
  constexpr std::int64_t bytes_per_thread = std::int64_t{192} * 1024;
  const std::int64_t useful = bytes / bytes_per_thread;
  if (useful < 2) return 1;
  return static_cast<int>(
      smaller<std::int64_t>(useful, cores.chosen > 0 ? cores.chosen : default_threads(cores.share)));
}

/// libgomp ends the threads that a smaller team leaves out, and starts new ones for the next larger team. So a pass
/// takes a team of the trainer's size, in which some threads may have no work.
inline int team_for(int workers) {
  static const int processors = openmp->processors();
  static const bool limit_is_from_environment = std::getenv("OMP_NUM_THREADS") != nullptr;
  const int limit = openmp_limit();
  // A trainer that is limited to one thread has no team, so only the library's own must keep its size.
  thread_local int largest = 0;
  if (limit == 1) return largest = larger(largest, workers);
  if (limit_is_from_environment || limit != processors) return larger(workers, limit);
  // Nobody chose this limit, and a team of the whole host on each rank would crowd out the others.
  return larger(workers, default_threads(__atomic_load_n(&latest_core_share, __ATOMIC_RELAXED)));
}

/// Calls `work(w)`, which must not throw, for each w below `workers`, in IEEE mode. With fewer threads than that,
/// the same calls are made in turn, so results never depend on what OpenMP grants.
[[gnu::noinline]] inline void run_workers(int workers, FunctionRef<void(int)> work) {
  const auto in_ieee_mode = [=](int worker) {
    const IeeeMode ieee;
    work(worker);
  };
  // A forked child lacks its parent's threads, and OpenMP would wait for them for ever.
  if (workers < 2 || openmp == nullptr || threads_lost_in_fork) {
    for (int worker = 0; worker < workers; ++worker) in_ieee_mode(worker);
    return;
  }
  openmp->run(team_for(workers), workers, in_ieee_mode);
}

}  // namespace shardwise::detail
