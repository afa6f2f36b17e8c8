// The data-parallel step on the host: its laws, and the layouts and back ends that only the host's tests have.
#include "../math/host_rig.hpp"
// After the rig.
#include "parallel_laws.hpp"

TEST_CASE("the weights are the same on one to eight ranks, whatever the back end offers") {
  for (int ranks = 1; ranks <= (backend_name() == "mpi" ? 4 : 8); ++ranks) {
    Rig::run(ranks, 1, [ranks](Rig& rig) {
      std::uint64_t seed = 7000 * ranks;
      for (const BackendFeatures features : {BackendFeatures{}, {.shared_memory = false}, {.subgroups = false}}) {
        TestBackend::features = features;
        parallel_laws::check_each_type(rig, ++seed, parallel_laws::blocking_step);
      }
      TestBackend::features = {};
    });
  }
}
