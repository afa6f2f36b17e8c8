// Runs the CUDA tests' ranks as the launcher's processes, on real GPUs.
#include <chrono>
#include <cstdio>
#include <thread>

#include "gpu_ranks.hpp"

namespace {

/// Each rank takes a GPU of its own, and ranks share them only when there are too few.
sw::Nccl connect() {
  const sw::Launch launch = sw::current_launch();
  int gpus = 0;
  SHARDWISE_CUDA(cudaGetDeviceCount, &gpus);
  SHARDWISE_CUDA(cudaSetDevice, (launch.local_rank >= 0 ? launch.local_rank : launch.rank) % gpus);
  return sw::Nccl::from_launcher(sw::detail::make_stream().release(), std::chrono::seconds(60));
}

/// A test for another number of ranks passes without running, so the program ends by saying how many did run.
/// tests/gpu.sh reads that line.
struct BodyCounts {
  int ran = 0;
  int skipped = 0;

  ~BodyCounts() { std::printf("Test bodies: %d ran, and %d need another number of ranks.\n", ran, skipped); }
};

}  // namespace

void on_gpus(int ranks, sw::FunctionRef<void(GpuRank&)> body) {
  static const sw::Nccl nccl = connect();
  static BodyCounts bodies;
  if (nccl.size() != ranks) {
    ++bodies.skipped;
    return;
  }
  ++bodies.ran;
  GpuRank rank{nccl, sw::make_mesh<dp>({ranks}, nccl), nccl.stream()};
  body(rank);
}

void stall(cudaStream_t stream) {
  const auto sleep = [](void* /*data*/) { std::this_thread::sleep_for(std::chrono::milliseconds(20)); };
  SHARDWISE_CUDA(cudaLaunchHostFunc, stream, sleep, nullptr);
}

bool is_emulated() { return false; }
