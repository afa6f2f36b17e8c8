// What a test may ask of the emulator, beyond the calls of CUDA, NCCL and cuBLAS that it implements.
//
// The emulator runs a program's PTX on the CPU. Its streams run as late as they may, so a missing wait reads stale
// memory. It says nothing about the speed of a real GPU.
#pragma once

#include <driver_types.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

struct ncclComm;       // NOLINT(readability-identifier-naming)
struct cublasContext;  // NOLINT(readability-identifier-naming)

namespace emulator {

/// What one host thread has asked of the runtime.
struct Counts {
  int calls = 0;  // including those of NCCL
  int launches = 0;
  int graph_launches = 0;
  int waits = 0;  // calls that synchronise, and stream queries
  int event_queries = 0;
  int allocations = 0;
  int pool_reservations = 0;  // allocations for which a pool had to ask the system
  int pageable_copies = 0;
  int nccl_calls = 0;
  int ranges = 0;
  int open_ranges = 0;
  std::size_t device_bytes = 0;
  std::size_t copied_bytes = 0;
};

/// The calling thread's counts. Assign `{}` to reset them.
Counts& counts();

/// What a kernel has executed, summed over its threads. A vector access is one load or store.
struct KernelCounts {
  std::uint64_t launches = 0;
  std::uint64_t blocks = 0;
  std::uint64_t instructions = 0;  // including those that a predicate turned off
  std::uint64_t fp64_operations = 0;
  std::uint64_t inexact_instructions = 0;  // those with .ftz, .approx or .full
  std::uint64_t global_loads = 0;
  std::uint64_t loaded_bytes = 0;
  std::uint64_t global_stores = 0;
  std::uint64_t stored_bytes = 0;

  KernelCounts& operator+=(const KernelCounts& other);
};

/// The counts of the kernels that have run on the current GPU, by demangled name. Synchronise first.
std::map<std::string, KernelCounts> kernel_counts();
/// The sum over those kernels whose name contains `part`.
KernelCounts kernel_total(const std::string& part = "");
void reset_kernel_counts();

/// The GPU's size, as the calling thread sees it.
struct Limits {
  int multiprocessors = 2;
  int blocks_per_multiprocessor = 32;
  int threads_per_multiprocessor = 2048;
  std::size_t shared_bytes_per_multiprocessor = std::size_t{228} * 1024;
};
Limits& limits();

/// Seeds the order of blocks and threads. The first seed is $SHARDWISE_EMULATOR_SEED, or else 1.
void set_seed(std::uint64_t seed);

/// The calling thread's later calls fail with `error`, until it is set back to success.
void break_runtime(cudaError_t error);

/// A fault is printed and passed to `handler`. Later calls on its GPU fail until `clear_faults`.
void set_fault_handler(void (*handler)(const std::string& message));
void clear_faults();
/// Runs `calls`, which are expected to cause a fault, and clears it. Returns its message, or "" if there was none.
std::string fault_of(const std::function<void()>& calls);

/// What has happened to a communicator. A test may ask even after it was destroyed.
struct CommunicatorStatus {
  bool blocking = true;
  bool finalized = false;
  bool destroyed = false;  // ncclCommDestroy has returned
  bool aborted = false;    // ncclCommAbort has been called
  bool releasing = false;  // a thread is still inside ncclCommDestroy or ncclCommAbort
  int threads_inside = 0;
  int threads_started = 0;  // real NCCL starts one for each group on a non-blocking communicator
  int groups = 0;
  int sends = 0;
  int misaligned_sends = 0;
  int aborts_during_calls = 0;
};
CommunicatorStatus status_of(ncclComm* comm);

/// Acts as a network error: pending work never ends, and calls return `ncclRemoteError`.
void break_communicator(ncclComm* comm);

/// The workspace that a cuBLAS handle has been given, or null.
void* workspace_of(cublasContext* handle);

}  // namespace emulator
