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

TEST_CASE("a tensor that is too large for the cache is summed and gathered whole, on several threads") {
  on_line(2, [](const Line& given) {
    Line mesh = given;
    // The odd start leaves no vector aligned.
    constexpr std::size_t count = 4'200'001;
    mesh.set_threads(2);
    Floats weights(count + 1);
    Floats gradients(count + 1);
    sw::Sgd optimizer(mesh, {.lr = 1});
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
    parallel.add("w", std::span(weights).subspan(1), std::span(gradients).subspan(1));
    const auto term = [](std::size_t index, int rank) { return static_cast<float>(index % (rank == 0 ? 251 : 7)); };
    float* gradient = gradients.data();
    for (std::size_t i = 1; i <= count; ++i) gradient[i] = term(i, mesh.rank());
    const float norm = parallel.step().norm;
    const float* weight = weights.data();
    std::size_t wrong = 0;
    for (std::size_t i = 0; i <= count; ++i) wrong += weight[i] != -term(i, 0) - term(i, 1) || gradient[i] != 0 ? 1 : 0;
    CHECK(wrong == 0);
    CHECK(norm == sw::grad_norm(weights));
  });
}
