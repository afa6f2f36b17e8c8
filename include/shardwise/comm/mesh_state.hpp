// What a mesh and its reshapes share: channels, scratch, this rank's cores, and whether it has ended.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "../core/grid.hpp"
#include "../core/openmp.hpp"
#include "../core/process.hpp"
#include "channel.hpp"
#include "report.hpp"
#include "scratch.hpp"

namespace shardwise::detail {

/// The cores that a rank may run on, and enough to tell which other ranks compete for them.
struct CoreClaim {
  std::uint64_t host = 0;
  std::uint64_t mask = 0;
  std::int64_t allowed = 1;
  std::int64_t online = 1;
  CpuQuota quota{};

  static CoreClaim of_this_thread() {
    char name[256] = {};
    gethostname(name, sizeof name - 1);
    CoreClaim claim{.host = hash_of_text(name), .online = larger(1L, sysconf(_SC_NPROCESSORS_ONLN))};
    claim.allowed = claim.online;
    claim.quota = cpu_quota();
#if defined(__linux__)
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
      // OpenMP narrows this thread's mask to one place when it binds threads.
      if (openmp != nullptr) openmp->list_cores([&cores](int core) { CPU_SET(core, &cores); });
      claim.mask = hash_of_text({reinterpret_cast<const char*>(&cores), sizeof cores});
      claim.allowed = CPU_COUNT(&cores);
    }
#endif
    return claim;
  }
};

/// This rank's cores divided among the ranks bound to the same ones, and no more than its part of the host or of a
/// quota.
inline int share_of_cores(const CoreClaim& mine, std::span<const CoreClaim> all) {
  std::int64_t on_host = 0;
  std::int64_t on_cores = 0;
  std::int64_t in_cgroup = 0;
  for (const CoreClaim& claim : all) {
    on_host += claim.host == mine.host ? 1 : 0;
    on_cores += claim.host == mine.host && claim.mask == mine.mask ? 1 : 0;
    in_cgroup += claim.host == mine.host && claim.quota.cgroup == mine.quota.cgroup ? 1 : 0;
  }
  constexpr std::int64_t one = 1;
  const std::int64_t cores = smaller(mine.allowed / larger(one, on_cores), mine.online / larger(one, on_host));
  return static_cast<int>(larger(one, smaller(cores, mine.quota.cores / larger(one, in_cgroup))));
}

/// Makes a mesh's GPU, if it has one, current for a scope.
class OnMeshGpu {
 public:
  explicit OnMeshGpu(CudaChannel* channel)
      : channel_(channel), previous_(channel != nullptr ? channel->select(channel->gpu()) : 0) {}
  OnMeshGpu(const OnMeshGpu&) = delete;
  OnMeshGpu& operator=(const OnMeshGpu&) = delete;

  ~OnMeshGpu() {
    try {
      if (channel_ != nullptr && previous_ != channel_->gpu()) channel_->select(previous_);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): only after a device fault, which the call reports
    }
  }

 private:
  CudaChannel* channel_;
  int previous_;
};

/// Keeps other threads out of a mesh for a scope, since all calls share its scratch. The same thread may enter again.
class SoleCaller {
 public:
  SoleCaller(std::atomic<pthread_t>& caller, const char* operation) : caller_(caller) {
    if (caller.compare_exchange_strong(previous_, pthread_self()) || previous_ == pthread_self()) return;
    fail({operation, ": another thread is in a call on this mesh; give each thread a mesh and a back end of its own"});
  }
  SoleCaller(const SoleCaller&) = delete;
  SoleCaller& operator=(const SoleCaller&) = delete;
  ~SoleCaller() { caller_.store(previous_, std::memory_order_release); }

 private:
  std::atomic<pthread_t>& caller_;
  pthread_t previous_{};
};

struct MeshState {
  // Freeing the scratch waits for the GPU with no time-out, so this comes first.
  ~MeshState() {
    if (cuda) cuda->drain();
  }

  std::unique_ptr<Channel> host;
  std::unique_ptr<CudaChannel> cuda;
  std::unique_ptr<Channel> staged;  // host bytes over `cuda`
  std::unique_ptr<Channel> stage;   // host bytes within this rank's stage; null if there are no stages
  Cores cores;
  std::size_t scratch_limit = std::size_t{64} << 20;
  std::string why_ended;
  /// A call within this rank's stage has thrown since the last call over all stages. The other stages did not see it.
  bool stage_failed = false;
  /// Streams that bring gradients to the host beside the mesh's own, and how to make that one wait for them.
  Array<CudaStream> offload_streams;
  void (*order_streams)(CudaStream leader, CudaStream follower) = nullptr;

  void follow_offloads() const {
    for (CudaStream stream : offload_streams) order_streams(stream, cuda->stream());
  }

  /// Waits for the mesh's stream and for offload copies, if it has any.
  void await_cuda() const {
    if (!cuda) return;
    follow_offloads();
    cuda->wait();
  }

  void forget_offload_stream(CudaStream stream) {
    int kept = 0;
    for (CudaStream other : offload_streams) {
      if (other != stream) offload_streams[kept++] = other;
    }
    offload_streams.resize(kept);
  }

  /// What each subsystem keeps between calls.
  Scratch scratch;

  [[nodiscard]] Channel& for_host_bytes() const { return host ? *host : *staged; }

  /// Runs one operation. An `Error` passes through, as all ranks agreed on it. Anything else leaves
  /// the ranks out of step, so it ends the mesh.
  template <class Body>
  auto run(const char* operation, Body body) {
    const SoleCaller sole(caller_, operation);
    if (!why_ended.empty()) fail<MeshFailure>({operation, ": the mesh has ended, since ", why_ended});
    if (host) host->announce(operation);
    try {
      const OnMeshGpu selected(cuda.get());
      return body();
    } catch (const std::exception& error) {
      rethrow_or_end(operation, error);
    }
  }

  /// CollectiveCall. Checks that all ranks build the same mesh, and divides the cores.
  SHARDWISE_COLD void join(std::span<const std::int64_t> extents, int stage_axis) {
    Channel& channel = for_host_bytes();
    if (channel.size() < 1 || channel.size() > max_ranks || channel.rank() < 0 || channel.rank() >= channel.size()) {
      fail({"a mesh has 1 to ", max_ranks, " ranks, but the back end says that this is rank ", channel.rank(), " of ",
            channel.size()});
    }
    const bool aligned = !host || !cuda || (host->rank() == cuda->rank() && host->size() == cuda->size());
    std::string plan = text({"extents ", extents});
    if (stage_axis >= 0) append(plan, {" with stages on axis ", stage_axis});
    run("make_mesh", [&] {
      const Array<std::uint64_t> plans = channel.all_gather<std::uint64_t>(aligned ? hash_of_text(plan) : 0);
      bool all_aligned = true;
      bool all_alike = true;
      for (const std::uint64_t other : plans) {
        all_aligned &= other != 0;
        all_alike &= other == plans[0];
      }
      if (!all_aligned) fail_together(channel, "make_mesh: the back ends must number the ranks alike:", misalignment());
      if (!all_alike) fail_with_differences(channel, "make_mesh: ranks asked for different meshes:", plan);
      const CoreClaim mine = CoreClaim::of_this_thread();
      cores.share = share_of_cores(mine, channel.all_gather(mine));
      __atomic_store_n(&latest_core_share, cores.share, __ATOMIC_RELAXED);
    });
  }

 private:
  [[nodiscard]] SHARDWISE_COLD std::string misalignment() const {
    if (!host || !cuda) return {};
    return text({"is ", host->rank(), " of ", host->size(), " on the host back end, and ", cuda->rank(), " of ",
                 cuda->size(), " on the CUDA one"});
  }

  [[noreturn]] SHARDWISE_COLD void rethrow_or_end(std::string_view operation, const std::exception& error) {
    if (dynamic_cast<const Error*>(&error) != nullptr && dynamic_cast<const MeshFailure*>(&error) == nullptr) throw;
    if (host) host->abort();
    if (cuda) cuda->abort();
    why_ended = text({operation, " failed on rank ", for_host_bytes().rank(), ": ", reason_of(error)});
    throw MeshFailure(why_ended);
  }

  std::atomic<pthread_t> caller_{};
};

}  // namespace shardwise::detail
