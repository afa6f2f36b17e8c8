// The one place that uses OpenMP. Files of one program may be built with and without it, and the linker keeps only one
// copy of an inline function. So no shared function depends on the flag: files that have it fill in a table instead.
#pragma once

#if defined(_OPENMP)
#include <omp.h>
#endif

#include "array.hpp"
#include "function_ref.hpp"

namespace shardwise::detail {

struct OpenMp {
  int (*max_threads)();
  int (*processors)();
  /// Calls `work(w)` for each w below `workers`, on a team of `threads`.
  void (*run)(int threads, int workers, FunctionRef<void(int)> work);
  /// Calls `add(core)` for each core to which OpenMP may bind a thread.
  void (*list_cores)(FunctionRef<void(int)> add);
};

/// Null if no file of the program was built with OpenMP.
inline const OpenMp* openmp = nullptr;

#if defined(_OPENMP)
inline void run_on_openmp(int threads, int workers, FunctionRef<void(int)> work) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int worker = 0; worker < workers; ++worker) work(worker);
}

inline void list_openmp_cores(FunctionRef<void(int)> add) {
  // Binding to the primary thread's place, which is 2, adds no core. Its name differs between versions.
  if (omp_get_proc_bind() == omp_proc_bind_false || static_cast<int>(omp_get_proc_bind()) == 2) return;
  for (int place = 0; place < omp_get_num_places(); ++place) {
    Array<int> ids;
    omp_get_place_proc_ids(place, ids.resize(omp_get_place_num_procs(place)));
    for (const int id : ids) add(id);
  }
}

inline constexpr OpenMp openmp_functions{omp_get_max_threads, omp_get_num_procs, run_on_openmp, list_openmp_cores};
inline const bool openmp_is_registered = (openmp = &openmp_functions, true);
#endif

}  // namespace shardwise::detail
