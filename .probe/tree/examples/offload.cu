// Clips GPU gradients together with ones that were offloaded to the host, with only an NCCL communicator.
// Run it with one process for each GPU: torchrun --no-python --nproc-per-node N offload
#include <cstdio>
#include <shardwise/cuda.cuh>
#include <shardwise/nccl.hpp>
#include <vector>

namespace sw = shardwise;
struct dp {};

int main() try {
  const sw::Launch launch = sw::current_launch();
  cudaStream_t stream = nullptr;
  if (cudaSetDevice(launch.local_rank > 0 ? launch.local_rank : 0) == cudaSuccess)
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  auto mesh = sw::make_mesh<dp>({launch.size}, sw::Nccl::from_launcher(stream));  // or sw::Nccl{comm, stream}

  auto on_gpu = sw::cuda_zeros<__nv_bfloat16, sw::Shard<0, dp>>(mesh, sw::shape(144), stream);
  sw::assign(on_gpu, 1);
  std::vector<float> offloaded{3, 4};

  sw::GradSet grads{mesh};
  grads.add("on the GPU", on_gpu);  // or a view of sw::cuda_span(pointer, count, stream)
  grads.add("offloaded", offloaded);
  const sw::ClipResult first = sw::clip_grad_norm(mesh, 6.5F, grads);

  // This form never waits. Later kernels can read the scale at out.device_data().
  sw::DeviceClipResult out;
  sw::clip_grad_norm_async(mesh, out, 1.0F, grads);
  const sw::ClipResult second = out.get();
  if (mesh.rank() == 0) std::printf("norm %g, then %.2f\n", first.norm, second.norm);
} catch (const sw::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
