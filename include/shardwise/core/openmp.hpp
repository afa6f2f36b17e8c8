// The one place that uses OpenMP. Files of one program may be built with and without it, and the linker keeps only one
// copy of an inline function. So no shared function depends on the flag: files that have it fill in a table instead.
#pragma once

#if defined(_OPENMP)
#include <omp.h>
#endif

namespace shardwise::detail {

struct OpenMp {
  int (*max_threads)();
  /// Calls `work(context, w)` for each w below `workers`, on a team of `threads`.
  void (*run)(int threads, int workers, void (*work)(const void*, int), const void* context);
};

/// Null if no file of the program was built with OpenMP.
inline const OpenMp* openmp = nullptr;

#if defined(_OPENMP)
inline void run_on_openmp(int threads, int workers, void (*work)(const void*, int), const void* context) {
#pragma omp parallel for num_threads(threads) schedule(static, 1)
  for (int worker = 0; worker < workers; ++worker) work(context, worker);
}

inline constexpr OpenMp openmp_functions{omp_get_max_threads, run_on_openmp};
inline const bool openmp_is_registered = (openmp = &openmp_functions, true);
#endif

}  // namespace shardwise::detail
