// Runs the CUDA tests' ranks as threads, each on its own emulated GPU.
#include <chrono>

#include "gpu_ranks.hpp"

void on_gpus(int ranks, sw::FunctionRef<void(GpuRank&)> body) {
  sw::run_ranks(ranks, [&](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto nccl = sw::Nccl::through(threads, sw::detail::make_stream().release(), std::chrono::seconds(120));
    GpuRank rank{nccl, sw::make_mesh<dp>({ranks}, nccl), nccl.stream()};
    body(rank);
  });
}

// The emulator's streams already run as late as they may.
void stall(cudaStream_t /*stream*/) {}

bool is_emulated() { return true; }
