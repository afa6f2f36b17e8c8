// Runs the CUDA tests' ranks as the launcher's processes, on real GPUs.
#include <chrono>
#include <thread>

#include "gpu_ranks.hpp"

void on_gpus(int ranks, const std::function<void(GpuRank&)>& body) {
  static const sw::Nccl nccl = sw::Nccl::from_launcher(sw::detail::make_stream().release(), std::chrono::seconds(60));
  if (nccl.size() != ranks) return;
  GpuRank rank{nccl, sw::make_mesh<dp>({ranks}, nccl), nccl.stream()};
  body(rank);
}

void stall(cudaStream_t stream) {
  const auto sleep = [](void* /*data*/) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
  SHARDWISE_CUDA(cudaLaunchHostFunc, stream, sleep, nullptr);
}

bool is_emulated() { return false; }
