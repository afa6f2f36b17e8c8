// A group's own communicator, and the buffers through which a long series of messages passes.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "../comm/mesh_state.hpp"
#include "../core/faster_of_two.hpp"
#include "../kernels/arguments/message.hpp"
#include "move_kernels.hpp"

namespace shardwise::detail {

/// The caller fills `outboxes`, calls `send`, and reads the inboxes during the next `send` or after `wait`. So each
/// message is packed, and the one before it is used, while another is in transfer.
///
/// Where the ranks share memory, a rank's inboxes are its peers' outboxes, and the back end carries only a byte that
/// says when they are full.
class Mailboxes {
 public:
  using Kind = NativeCollective::Kind;

  /// Collective over `ranks`. It allocates at most `limit` bytes. On CUDA the caller's kernels run on `work`.
  SHARDWISE_COLD Mailboxes(MeshState& mesh, const RankGroup& ranks, const DeviceOperations& device, CudaStream work,
                           std::size_t limit)
      : device_(device), work_(work), own_(ranks.index()), size_(ranks.size()) {
    if (size_ == 1) return;
    Channel& all = device.on_cuda ? *mesh.root().cuda : *mesh.root().host;
    channel_ = all.new_subgroup(ranks, Channel::Purpose::plans);
    allows_threads_ = channel_ && channel_->allows_threads();
    if (channel_) channel_->announce("a data-parallel step");
    if (!channel_) channel_ = all.restricted_to(ranks);
    const std::size_t fitting = limit / (4 * size_);
    if (device.on_cuda) {
      event_ = device.make_event();
    } else {
      capacity_ = rounded(smaller(fitting, cached_bytes(mesh.cores)));
      shared_ = channel_->shared_memory(size_ * shared_slots * slot_bytes());
    }
    if (!shared_) {
      capacity_ = rounded(smaller(fitting, channel_->round_bytes()));
      memory_ = device.allocate_lasting(4 * slot_bytes());
    }
    signals_.assign(size_, {});
    sends_.reserve(size_);
    receives_.reserve(size_);
  }

  Mailboxes(const Mailboxes&) = delete;
  Mailboxes& operator=(const Mailboxes&) = delete;

  // Freeing the memory waits for the GPU with no time-out, so this comes first.
  ~Mailboxes() {
    if (channel_ && device_.on_cuda) cuda().drain();
  }

  [[nodiscard]] int own() const { return own_; }
  [[nodiscard]] int size() const { return size_; }
  /// The most bytes that one message can have.
  [[nodiscard]] std::size_t capacity() const { return capacity_; }
  [[nodiscard]] bool allows_threads() const { return size_ == 1 || allows_threads_; }
  [[nodiscard]] bool offers_native_sums() const {
    return channel_ && !shared_ && channel_->offers({Kind::reduce_scatter});
  }

  /// Where the ranks' cores share a cache, messages travel best through it. Between sockets or dies, it is quicker to
  /// write them straight to memory. Threads move, so this is measured as they go.
  [[nodiscard]] bool fills_past_cache(Kind kind) const {
    return shared_ && past_cache_[kind == Kind::all_gather].takes_second();
  }

  void abort() const {
    if (channel_) channel_->abort();
  }

  /// For an all-gather, they are all one buffer. One rank alone has none.
  [[nodiscard]] PeerBuffers outboxes(Kind kind, std::size_t bytes) const {
    if (size_ == 1) return {};
    if (kind == Kind::all_gather) return {shared_ ? shared_slot(own_) : private_slot(true) + own_ * bytes, 0};
    return {shared_ ? shared_slot(own_) : private_slot(false), bytes};
  }

  /// Collective. Returns the inboxes. `meanwhile` may read those of the call before. A reduce-scatter sums `type`.
  PeerBuffers send(Kind kind, std::size_t bytes, DType type, FunctionRef<void()> meanwhile) {
    if (size_ == 1) return meanwhile(), PeerBuffers{};
    const PeerBuffers out = outboxes(kind, bytes);
    const PeerBuffers in = shared_ ? PeerBuffers{shared_slot(0) + own_ * out.pitch, shared_slots * slot_bytes()}
                                   : PeerBuffers{private_slot(true), bytes};
    ++sent_;
    if (device_.on_cuda) {
      wait();
      order(work_, cuda().stream());
      is_pending_ = true;
    }
    const NativeCollective call{kind, bytes, type, out.first, in.first};
    // On the host, the back end's own collective could not run beside `meanwhile`.
    if (call.sums() || (device_.on_cuda && channel_->offers(call))) {
      channel_->run(call);
      meanwhile();
    } else if (shared_) {
      std::atomic_thread_fence(std::memory_order_release);
      exchange({&signals_[own_], 0}, {signals_.data(), 1}, 1, meanwhile);
      std::atomic_thread_fence(std::memory_order_acquire);
      if (bytes == capacity_) past_cache_[kind == Kind::all_gather].finished();
    } else {
      exchange(out, in, bytes, meanwhile);
    }
    return in;
  }

  /// Whether large, dense tensors had better travel from their own memory, by `send_separately`.
  [[nodiscard]] bool prefers_separate_messages() const { return channel_ && !shared_ && !device_.on_cuda; }

  /// Collective. Each peer's share of each range is a message of its own, which is sent from where it lies. For an
  /// all-gather, it also arrives there. Other messages arrive in the inboxes that are returned. They may have twice
  /// the capacity, since no outboxes are needed. `size` is that of an element.
  PeerBuffers send_separately(Kind kind, const Message& message, int size, FunctionRef<void()> meanwhile) {
    const PeerBuffers in{private_slot(false), static_cast<std::size_t>(message.length * size)};
    const bool gathers = kind == Kind::all_gather;
    ++sent_;
    sends_.clear();
    receives_.clear();
    for (int step = 1; step < size_; ++step) {
      const int peer = (own_ + step) % size_;
      for (const MessageRange& range : std::span(message.ranges, message.range_count)) {
        const auto bytes_of = [&](int owner) {
          const PeerShare& share = message.shares[range.shares + owner];
          const std::int64_t count = smaller(range.count, share.count - range.first);
          if (count <= 0) return std::span<std::byte>();
          return std::span(static_cast<std::byte*>(share.block) + (share.first + range.first) * size, count * size);
        };
        const std::span out = bytes_of(gathers ? own_ : peer);
        const std::span expected = bytes_of(gathers ? peer : own_);
        if (!out.empty()) sends_.push_back({peer, out.data(), out.size()});
        if (!expected.empty())
          receives_.push_back({peer, gathers ? expected.data() : in.of(peer) + range.start * size, expected.size()});
      }
    }
    channel_->exchange(sends_, receives_, {.meanwhile = meanwhile});
    return in;
  }

  /// On CUDA, makes the work stream wait for the latest `send`.
  void wait() {
    if (std::exchange(is_pending_, false)) order(cuda().stream(), work_);
  }

 private:
  /// A peer may still be reading the messages of two calls before.
  static constexpr std::size_t shared_slots = 3;

  static std::size_t rounded(std::size_t bytes) {
    constexpr std::size_t unit = MessageRange::alignment * sizeof(double);
    return larger(unit, bytes / unit * unit);
  }

  /// Collective. The length at which all the messages that a rank has in transfer stay in its threads' caches.
  [[nodiscard]] std::size_t cached_bytes(const Cores& cores) const {
    constexpr std::size_t for_each_thread = std::size_t{256} << 10;
    int threads = INT32_MAX;
    for (const int other : channel_->all_gather(workers_for(cores, INT64_MAX))) threads = smaller(threads, other);
    return larger(for_each_thread * threads / (size_ - 1), for_each_thread / 8);
  }

  [[nodiscard]] std::size_t slot_bytes() const { return size_ * capacity_; }

  [[nodiscard]] std::byte* shared_slot(int rank) const {
    return shared_.get() + (rank * shared_slots + sent_ % shared_slots) * slot_bytes();
  }

  [[nodiscard]] std::byte* private_slot(bool incoming) const {
    return static_cast<std::byte*>(memory_.get()) + (sent_ % 2 * 2 + (incoming ? 1 : 0)) * slot_bytes();
  }

  [[nodiscard]] CudaChannel& cuda() const { return static_cast<CudaChannel&>(*channel_); }

  void order(CudaStream leader, CudaStream follower) const {
    device_.record(event_.get(), leader, false);
    device_.await(event_.get(), follower, false);
  }

  void exchange(PeerBuffers out, PeerBuffers in, std::size_t bytes, FunctionRef<void()> meanwhile) {
    sends_.clear();
    receives_.clear();
    for (int step = 1; step < size_; ++step) {
      const int peer = (own_ + step) % size_;
      sends_.push_back({peer, out.of(peer), bytes});
      receives_.push_back({peer, in.of(peer), bytes});
    }
    channel_->exchange(sends_, receives_, {.meanwhile = meanwhile});
  }

  const DeviceOperations& device_;
  CudaStream work_;
  int own_;
  int size_;
  std::size_t capacity_ = std::size_t{1} << 30;
  std::shared_ptr<std::byte> shared_;
  Storage memory_;
  Storage event_;
  std::shared_ptr<Channel> channel_;  // null for one rank alone
  bool allows_threads_ = false;
  bool is_pending_ = false;
  std::size_t sent_ = 0;
  FasterOfTwo past_cache_[2];  // for reductions, and for gathers
  Array<std::byte> signals_;
  Array<Send> sends_;
  Array<Receive> receives_;
};

}  // namespace shardwise::detail
