// What a mesh and its reshapes share: channels, settings, scratch, and whether it has ended.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>

#include "../core/grid.hpp"
#include "channel_over.hpp"
#include "core_share.hpp"
#include "report.hpp"
#include "scratch.hpp"

namespace shardwise {

/// Who adds up the terms of a `Partial` sum or average when a tensor is moved.
enum class Reductions : std::uint8_t {
  /// The library, in double and in rank order, so that the bits are the same on any back end.
  ordered,
  /// The back end's own reduce-scatter or all-reduce, in f32 or f64 and in an order of its choice. Between many
  /// hosts it sends far fewer messages and bytes.
  native,
};

}  // namespace shardwise

namespace shardwise::detail {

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

/// A submesh has a state of its own, and shares with the others what `root()` holds.
struct MeshState {
  // Freeing the scratch waits for the GPU with no time-out, so this comes first.
  SHARDWISE_COLD ~MeshState() {
    if (cuda) cuda->drain();
  }

  std::shared_ptr<MeshState> whole_mesh;  // null unless this is a submesh's
  AxisMask outer_axes = 0;                // those that a submesh does not span
  bool is_within_one_stage = false;       // of several

  std::shared_ptr<Channel> host;
  std::shared_ptr<CudaChannel> cuda;
  std::shared_ptr<Channel> host_over_cuda;  // carries small host messages
  std::shared_ptr<Channel> within_stage;    // for host messages; null if the mesh has no other stage

  Cores cores;
  std::size_t scratch_limit = std::size_t{64} << 20;
  Reductions reductions = Reductions::ordered;

  /// What each subsystem keeps between calls.
  Scratch scratch;

  // Only the root's are used.
  /// A call within this rank's stage has thrown since the last call over all stages. The other stages did not see it.
  bool stage_failed = false;
  /// If set, it finishes the started plans that no thread advances.
  void (*finish_plans)(MeshState& root) = nullptr;

  [[nodiscard]] MeshState& root() { return whole_mesh ? *whole_mesh : *this; }
  [[nodiscard]] Channel& for_host_bytes() const { return host ? *host : *host_over_cuda; }

  /// The ranks of this mesh or submesh that are in this rank's stage, and have its coordinates on the axes `fixed`.
  [[nodiscard]] RankGroup ranks_in_stage(const Grid& grid, AxisMask fixed = 0) const {
    return RankGroup::in_own_stage(grid, fixed | outer_axes);
  }

  /// `stream` brings gradients to the host beside the mesh's own. `order` makes one stream wait for another.
  void add_offload_stream(CudaStream stream, void (*order)(CudaStream leader, CudaStream follower)) {
    root().offload_streams_.push_back(stream);
    root().order_streams_ = order;
  }

  void forget_offload_stream(CudaStream stream) {
    Array<CudaStream>& streams = root().offload_streams_;
    int kept = 0;
    for (CudaStream other : streams) {
      if (other != stream) streams[kept++] = other;
    }
    streams.resize(kept);
  }

  void follow_offloads() {
    for (CudaStream stream : root().offload_streams_) root().order_streams_(stream, cuda->stream());
  }

  /// Waits for the mesh's stream and for offload copies, if it has any.
  void await_cuda() {
    if (!cuda) return;
    follow_offloads();
    cuda->wait();
  }

  /// Runs one operation. An `Error` passes through, as all ranks agreed on it. Anything else leaves
  /// the ranks out of step, so it ends the mesh.
  template <class Body>
  auto run(const char* operation, Body body) {
    return run_beside_plans(operation, [&] {
      if (root().finish_plans != nullptr) root().finish_plans(root());
      try {
        return body();
      } catch (const Error&) {
        root().stage_failed |= is_within_one_stage;
        throw;
      }
    });
  }

  /// The same for a plan's own calls, which leave the other plans in flight.
  template <class Body>
  auto run_beside_plans(const char* operation, Body body) {
    const SoleCaller sole(root().caller_, operation);
    if (has_ended()) fail<MeshFailure>({operation, ": the mesh has ended, since ", root().why_ended_});
    if (host) host->announce(operation);
    try {
      const OnMeshGpu selected(cuda.get());
      return body();
    } catch (const std::exception& error) {
      rethrow_or_end(operation, error);
    }
  }

  [[nodiscard]] bool has_ended() { return !root().why_ended_.empty(); }

  void choose_threads(int threads) {
    if (threads < 0) fail({"set_threads needs 0 or more threads, but got ", threads});
    cores.chosen = threads;
  }

  /// Collective. Checks that all ranks build the same mesh, and divides the cores. `more` describes the axes further.
  SHARDWISE_COLD void agree_on_mesh(std::span<const std::int64_t> extents, int stage_axis, std::string_view more = {}) {
    Channel& channel = for_host_bytes();
    if (channel.size() < 1 || channel.size() > max_ranks || channel.rank() < 0 || channel.rank() >= channel.size()) {
      fail({"a mesh has 1 to ", max_ranks, " ranks, but the back end says that this is rank ", channel.rank(), " of ",
            channel.size()});
    }
    const bool aligned = !host || !cuda || (host->rank() == cuda->rank() && host->size() == cuda->size());
    std::string description = text({"extents ", extents, more});
    if (stage_axis >= 0) append(description, {" with stages on axis ", stage_axis});
    run("make_mesh", [&] {
      const Array<std::uint64_t> hashes = channel.all_gather<std::uint64_t>(aligned ? hash_of_text(description) : 0);
      bool all_aligned = true;
      bool all_alike = true;
      for (const std::uint64_t other : hashes) {
        all_aligned &= other != 0;
        all_alike &= other == hashes[0];
      }
      if (!all_aligned) fail_together(channel, "make_mesh: the back ends must number the ranks alike:", misalignment());
      if (!all_alike) fail_with_differences(channel, "make_mesh: ranks asked for different meshes:", description);
      const CoreClaim mine = CoreClaim::of_this_thread();
      cores.share = share_of_cores(mine, channel.all_gather(mine));
      __atomic_store_n(&latest_core_share, cores.share, __ATOMIC_RELAXED);
    });
  }

  /// Returns the grid of a new mesh, once its ranks have agreed on it.
  SHARDWISE_COLD Grid arrange_ranks(std::span<const std::int64_t> extents, int stage_axis) {
    Channel& channel = for_host_bytes();
    Grid grid = make_grid(channel.rank(), channel.size(), extents, stage_axis);
    grid.cores = cores;
    if (stage_axis >= 0) within_stage = channel.restricted_to(ranks_in_stage(grid));
    return grid;
  }

 private:
  [[nodiscard]] SHARDWISE_COLD std::string misalignment() const {
    if (!host || !cuda) return {};
    return text({"is ", host->rank(), " of ", host->size(), " on the host back end, and ", cuda->rank(), " of ",
                 cuda->size(), " on the CUDA one"});
  }

  [[noreturn]] SHARDWISE_COLD void rethrow_or_end(std::string_view operation, const std::exception& error) {
    if (dynamic_cast<const Error*>(&error) != nullptr && dynamic_cast<const MeshFailure*>(&error) == nullptr) throw;
    MeshState& all = root();
    if (all.host) all.host->abort();
    if (all.cuda) all.cuda->abort();
    all.why_ended_ = text({operation, " failed on rank ", all.for_host_bytes().rank(), ": ", reason_of(error)});
    throw MeshFailure(all.why_ended_);
  }

  std::string why_ended_;
  Array<CudaStream> offload_streams_;
  void (*order_streams_)(CudaStream, CudaStream) = nullptr;
  std::atomic<pthread_t> caller_{};
};

}  // namespace shardwise::detail
