// The part of the CUDA tests that the host compiler builds, with no sight of the kernels.
#include "gpu_ranks.hpp"

sw::ClipResult clip_in_host_code(const GpuLine& mesh, float max_norm, sw::GradSet<GpuLine>& grads) {
  return sw::clip_grad_norm(mesh, max_norm, {.eps = 0}, grads);
}

namespace {

using Both = sw::Mesh<sw::Axes<dp>, sw::Threads, sw::Nccl>;
using Staged = sw::Mesh<sw::Axes<sw::Stages<pp>, dp>, sw::Nccl, sw::Threads>;
template <class M, class Device>
using W = sw::ViewOn<M, float, 2, Device, sw::Shard<0, dp>>;

static_assert(sw::CudaBackend<sw::Nccl>);
static_assert(std::same_as<sw::norm_backend_t<GpuLine, W<GpuLine, sw::Cpu>>, sw::Nccl>);
static_assert(std::same_as<sw::norm_backend_t<Line, W<Line, sw::Cuda>>, TestBackend>);
static_assert(std::same_as<sw::norm_backend_t<Both, W<Both, sw::Cpu>, Floats>, sw::Threads>);
static_assert(std::same_as<sw::norm_backend_t<Both, Floats, std::vector<W<Both, sw::Cuda>>>, sw::Nccl>);
static_assert(std::same_as<sw::norm_backend_t<Both, sw::GradSet<Both>>, sw::Nccl>);
static_assert(std::same_as<sw::norm_backend_t<Staged, Floats>, sw::Nccl>);
static_assert(std::same_as<sw::bulk_backend_t<Both, sw::Cpu>, sw::Threads> &&
              std::same_as<sw::bulk_backend_t<Both, sw::Cuda>, sw::Nccl>);

}  // namespace

TEST_CASE("without a driver, the error says so, and host calls still work" * doctest::test_suite("no driver") *
          doctest::skip()) {
  const TemporaryDirectory directory;
  check_error([&] { sw::Nccl(sw::Rendezvous{directory.path, 0, 1}, nullptr); }, {"no usable CUDA driver"});
  CHECK(sw::grad_norm(Floats{3, 4}) == 5);
}
