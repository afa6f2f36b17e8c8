// The NCCL back end.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <utility>

#include "../core/array.hpp"
#include "launcher.hpp"
#include "nccl_link.hpp"

namespace shardwise {
namespace detail {

/// Carries small host messages over NCCL, through pinned and device memory.
class NcclStaging {
 public:
  using device = Cpu;

  explicit NcclStaging(std::shared_ptr<NcclLink> link) : link_(std::move(link)) {}

  [[nodiscard]] int rank() const { return link_->rank(); }
  [[nodiscard]] int size() const { return link_->size(); }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    std::size_t total = 0;
    for (const Send& send : sends) total += send.bytes;
    const std::size_t outgoing = total;
    for (const Receive& receive : receives) total += receive.bytes;
    const OnGpu on(link_->gpu());
    reserve(total);
    sends_.clear();
    receives_.clear();
    std::size_t at = 0;
    for (const Send& send : sends) {
      std::memcpy(pinned_.get() + at, send.data, send.bytes);
      sends_.push_back({send.peer, device_.get() + std::exchange(at, at + send.bytes), send.bytes});
    }
    for (const Receive& receive : receives) {
      receives_.push_back({receive.peer, device_.get() + std::exchange(at, at + receive.bytes), receive.bytes});
    }
    round_trip(outgoing, total, [&] { link_->exchange(sends_, receives_); });
    at = outgoing;
    for (const Receive& receive : receives) {
      std::memcpy(receive.data, pinned_.get() + std::exchange(at, at + receive.bytes), receive.bytes);
    }
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) {
    if (size() == 1) return static_cast<void>(std::memcpy(all, mine, bytes));
    const OnGpu on(link_->gpu());
    const std::size_t total = bytes * (size() + 1);
    reserve(total);
    std::memcpy(pinned_.get(), mine, bytes);
    round_trip(bytes, total, [&] { link_->all_gather(device_.get(), device_.get() + bytes, bytes); });
    std::memcpy(all, pinned_.get() + bytes, total - bytes);
  }

 private:
  void reserve(std::size_t bytes) {
    if (bytes <= capacity_) return;
    link_->wait();  // freeing waits for the GPU, with no time-out
    capacity_ = 0;
    const std::size_t capacity = larger<std::size_t>(bytes, std::size_t{80} * 1024);
    pinned_ = allocate_pinned<std::byte>(capacity);
    device_ = allocate_on_gpu<std::byte>(capacity);
    capacity_ = capacity;
  }

  /// The first `outgoing` bytes go up before the operation, and the rest of `total` come down after it.
  template <class Operation>
  void round_trip(std::size_t outgoing, std::size_t total, Operation operation) {
    copy_async(device_.get(), pinned_.get(), outgoing, link_->stream());
    operation();
    copy_async(pinned_.get() + outgoing, device_.get() + outgoing, total - outgoing, link_->stream());
    link_->wait();
  }

  std::shared_ptr<NcclLink> link_;
  PinnedMemory<std::byte> pinned_;
  DeviceMemory<std::byte> device_;
  std::size_t capacity_ = 0;
  Array<Send> sends_;
  Array<Receive> receives_;
};

/// Rank 0's id travels through the store. An empty one tells the others that rank 0 could not make it.
inline std::shared_ptr<NcclLink> connect_nccl(Store&& store, int rank, int size, cudaStream_t stream, Timeout timeout) {
  current_gpu();  // gives the clearest error where there is no driver
  // A helper thread would enqueue on its own stream.
  if (stream == cudaStreamPerThread)
    fail({"a communicator that sw::Nccl makes cannot use cudaStreamPerThread; create a stream"});
  ncclUniqueId id{};
  const bool made = rank == 0 && ncclGetUniqueId(&id) == ncclSuccess;
  store.set(text({"nccl.", rank}), made ? std::string(id.internal, sizeof id.internal) : "");
  const std::string first = store.get("nccl.0");
  if (first.size() != sizeof id.internal)
    fail<MeshFailure>({"ncclGetUniqueId failed on rank 0; set NCCL_DEBUG=WARN to see why"});
  first.copy(id.internal, sizeof id.internal);
  auto link = std::make_shared<NcclLink>(id, rank, size, stream, timeout);
  store.finish();
  return link;
}

}  // namespace detail

/// A back end that carries device memory over an NCCL communicator. When its mesh fails, the communicator is aborted,
/// even a borrowed one: nothing else stops NCCL's kernels. After a `MeshFailure` the trainer must neither use nor
/// destroy it.
class Nccl {
 public:
  /// It carries device memory.
  using device = Cuda;

  /// Borrows the trainer's communicator and stream. `timeout` bounds each wait for a peer.
  Nccl(ncclComm_t communicator, cudaStream_t stream, Timeout timeout = default_timeout)
      : link_(std::make_shared<detail::NcclLink>(communicator, stream, timeout)) {}

  /// Connects the ranks that meet in a directory, each on its current GPU. Collective.
  Nccl(const Rendezvous& meeting, cudaStream_t stream)
      : link_(detail::connect_nccl(detail::DirectoryStore(meeting), meeting.rank, meeting.size, stream,
                                   meeting.timeout)) {}

  /// Connects the ranks of a host back end, each on its current GPU. Collective.
  template <HostBackend Host>
  static Nccl through(Host host, cudaStream_t stream, Timeout timeout = default_timeout) {
    const int rank = host.rank();
    const int size = host.size();
    return Nccl(detail::connect_nccl(detail::ChannelStore(std::make_unique<detail::ChannelOver<Host>>(std::move(host))),
                                     rank, size, stream, timeout));
  }

  /// Connects the ranks that mpirun, torchrun or srun started, each on its current GPU. Collective.
  static Nccl from_launcher(cudaStream_t stream, Timeout timeout = default_timeout) {
    return {launcher_rendezvous(timeout), stream};
  }

  /// Returns this rank's number, from 0.
  [[nodiscard]] int rank() const { return link_->rank(); }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return link_->size(); }
  /// Returns the CUDA device number of this rank's GPU.
  [[nodiscard]] int gpu() const { return link_->gpu(); }
  /// Returns the stream on which messages are enqueued.
  [[nodiscard]] cudaStream_t stream() const { return link_->stream(); }
  /// Returns the communicator, or null once it has been aborted.
  [[nodiscard]] ncclComm_t communicator() const { return link_->communicator(); }

  /// Enqueues all these messages, which are in device memory, on `stream()`.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives) { link_->exchange(sends, receives); }
  /// Enqueues a gather of the `bytes` bytes at each rank's `mine` into `all`, in rank order. Collective.
  void all_gather(const void* mine, void* all, std::size_t bytes) { link_->all_gather(mine, all, bytes); }
  /// Returns whether `run` takes `call`. It takes all but an all-to-all, which in NCCL is a group of sends and
  /// receives.
  [[nodiscard]] static bool offers(const NativeCollective& call) {
    return call.kind != NativeCollective::Kind::all_to_all;
  }
  /// Enqueues `call`, which `offers` must have accepted, as NCCL's own collective. Collective.
  void run(const NativeCollective& call) { link_->run(call); }
  /// Returns a back end over the ranks `members`, with a new communicator on the same stream. Collective over those
  /// ranks, which must be in ascending order.
  Nccl subgroup(std::span<const int> members) { return connect_among(members, nullptr); }
  /// Returns what `subgroup` does, but on a new stream that the result owns.
  Nccl subgroup_on_new_stream(std::span<const int> members) { return connect_among(members, detail::make_stream()); }
  /// Returns the length into which bulk data is cut, 1 GiB.
  [[nodiscard]] static std::size_t round_bytes() { return std::size_t{1} << 30; }
  /// Waits until the work on `stream()` is done. Throws `MeshFailure` if a peer is lost or the time-out passes.
  void wait() { link_->wait(); }
  /// Waits until `event` has happened. Throws `MeshFailure` if a peer is lost or the time-out passes.
  void wait_for(cudaEvent_t event) { link_->wait_for(event); }
  /// Waits for pending messages, if there are any. If that fails, it calls `abort` and does not throw.
  void drain() { link_->drain(); }
  /// Stops pending messages and frees the communicator, even a borrowed one.
  void abort() { link_->abort(); }

  /// Makes a GPU current, and returns the one that was.
  static int select(int gpu) {
    const int previous = detail::current_gpu();
    if (previous != gpu) SHARDWISE_CUDA(cudaSetDevice, gpu);
    return previous;
  }

  /// Returns what kind of memory `pointer` points to, and on which GPU.
  [[nodiscard]] static MemoryLocation locate(const void* pointer) { return detail::locate_memory(pointer); }
  /// Returns a host back end that carries small host messages over this communicator.
  [[nodiscard]] auto staged() const { return detail::NcclStaging(link_); }

 private:
  explicit Nccl(std::shared_ptr<detail::NcclLink> link) : link_(std::move(link)) {}

  /// `ncclCommSplit` would need all ranks of this communicator, but one stage or submesh must manage alone.
  Nccl connect_among(std::span<const int> members, detail::OwnedStream own_stream) {
    ncclUniqueId id{};
    if (rank() == members[0] && ncclGetUniqueId(&id) != ncclSuccess)
      detail::fail<MeshFailure>({"ncclGetUniqueId failed; set NCCL_DEBUG=WARN to see why"});
    if (!staging_) staging_ = std::make_shared<detail::NcclStaging>(link_);
    detail::broadcast_among(*staging_, members, &id, sizeof id);
    cudaStream_t on = own_stream ? own_stream.get() : stream();
    return Nccl(std::make_shared<detail::NcclLink>(id, detail::index_among(members, rank()), members.size(), on,
                                                   link_->timeout(), std::move(own_stream)));
  }

  std::shared_ptr<detail::NcclLink> link_;
  std::shared_ptr<detail::NcclStaging> staging_;  // kept, since freeing its memory waits for the GPU
};

}  // namespace shardwise
