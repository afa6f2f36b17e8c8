// Trains a Llama on the CPU. docs/llama.md describes it, and --help lists its flags.
#include <algorithm>

#include "../common/job.hpp"
#include "train.hpp"

#ifdef __GLIBC__
#include <malloc.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif

namespace {

/// OpenBLAS's own threads would take all cores for each rank, and spin against OpenMP's. So OpenMP runs the products
/// too.
void share_cores([[maybe_unused]] llama::Rank& rank) {
#if defined(OPENBLAS_VERSION) && defined(_OPENMP)
  openblas_set_num_threads(1);
  rank.blas.threads = std::min(rank.mesh.core_share(), omp_get_max_threads());
#elif defined(OPENBLAS_VERSION)
  openblas_set_num_threads(rank.mesh.core_share());
#endif
}

/// glibc would return each step's temporaries to the kernel, and the next step would fault them in again.
void keep_freed_memory() {
#ifdef __GLIBC__
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TOP_PAD, 256 << 20);
#endif
}

}  // namespace

int main(int argc, char** argv) {
  keep_freed_memory();
  return report_errors([&] {
    const llama::Settings settings = llama::read_settings(argc, argv);
    start_ranks(settings.backend, settings.dp_size * settings.tp_size, [&](const shardwise::AnyHostBackend& backend) {
      llama::Rank rank(backend, settings.dp_size, settings.tp_size);
      share_cores(rank);
      llama::train(rank, settings);
    });
  });
}
