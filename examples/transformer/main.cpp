// Trains a Llama on the CPU. docs/llama.md describes it, and --help lists its flags.
#include <algorithm>

#include "../common/job.hpp"
#include "train.hpp"

namespace {

/// OpenBLAS would give every rank all of the host's cores.
void share_cores([[maybe_unused]] const llama::Mesh& mesh) {
#ifdef OPENBLAS_VERSION
  openblas_set_num_threads(std::min(openblas_get_num_threads(), mesh.core_share()));
#endif
}

}  // namespace

int main(int argc, char** argv) {
  return report_errors([&] {
    const llama::Settings settings = llama::read_settings(argc, argv);
    start_ranks(settings.backend, settings.dp_size * settings.tp_size, [&](const shardwise::AnyHostBackend& backend) {
      llama::Rank rank(backend, settings.dp_size, settings.tp_size);
      share_cores(rank.mesh);
      llama::train(rank, settings);
    });
  });
}
