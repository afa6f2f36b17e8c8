// The ranks that a CUDA test runs on. A program links either on_emulator.cpp or on_hardware.cpp, which define them.
#pragma once

#include <shardwise/nccl.hpp>

#include "../support/ranks.hpp"

using GpuLine = sw::Mesh<sw::Axes<dp>, sw::Nccl>;

struct GpuRank {
  sw::Nccl nccl;
  GpuLine mesh;
  cudaStream_t stream;
};

/// On the emulator, ranks are threads. On a GPU they are the launcher's processes, so a test
/// runs only in a launch of its size.
void on_gpus(int ranks, sw::FunctionRef<void(GpuRank&)> body);

/// The trainer's own communicator, of one rank.
inline ncclComm_t lone_communicator() {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  ncclComm_t comm = nullptr;
  ncclCommInitRankConfig(&comm, 1, id, 0, &config);
  return comm;
}

/// Keeps a real stream busy, so that a missing wait shows there too.
void stall(cudaStream_t stream);

bool is_emulated();
