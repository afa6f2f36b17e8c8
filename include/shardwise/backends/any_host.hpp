// A host back end that is chosen at run time.
#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "../comm/channel_over.hpp"

namespace shardwise {

/// Holds any host back end behind one type, for programs that choose theirs at run time. Copies share the back end.
class AnyHostBackend {
 public:
  /// It carries host memory.
  using device = Cpu;

  /// Takes over `backend`, such as an `Mpi` or a `Gloo`.
  template <class B>
    requires(!std::same_as<B, AnyHostBackend> && std::same_as<typename B::device, Cpu>)
  AnyHostBackend(B backend) : channel_(std::make_shared<detail::ChannelOver<B>>(std::move(backend))) {}

  /// Returns this rank's number, from 0.
  [[nodiscard]] int rank() const { return channel_->rank(); }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return channel_->size(); }

  /// Starts all these messages at once, and returns when they are done. Throws if the back end does.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    channel_->exchange(sends, receives, options);
  }

  /// Gathers the `bytes` bytes at each rank's `mine` into `all`, in rank order. Collective.
  void all_gather(const void* mine, void* all, std::size_t bytes) { channel_->all_gather(mine, all, bytes); }
  /// Returns whether the back end has a collective of its own for `call`.
  [[nodiscard]] bool offers(const NativeCollective& call) const { return channel_->offers(call); }
  /// Runs `call`, which `offers` must have accepted. Collective.
  void run(const NativeCollective& call) { channel_->run(call); }
  /// Returns the length in bytes into which bulk data is cut.
  [[nodiscard]] std::size_t round_bytes() const { return channel_->round_bytes(); }
  /// Returns whether a thread of the library's may use a subgroup while the caller's thread uses this back end.
  [[nodiscard]] bool allows_threads() const { return channel_->allows_threads(); }
  /// Tells the back end the name of the call that follows, for its error messages.
  void announce(const char* operation) { channel_->announce(operation); }
  /// Returns a block of `bytes` bytes that all ranks can address, or null on all of them. Collective.
  std::shared_ptr<std::byte> shared_memory(std::size_t bytes) { return channel_->shared_memory(bytes); }
  /// Releases the peers that wait for this rank, if the back end can.
  void abort() { channel_->abort(); }

  /// Returns a back end over the ranks `members`, or nothing if the one that it holds has no subgroups. Collective over
  /// those ranks, which must be in ascending order.
  std::optional<AnyHostBackend> subgroup(std::span<const int> members) {
    AnyHostBackend group = *this;
    group.channel_ = channel_->make_subgroup(members, detail::Channel::Purpose::calls);
    return group.channel_ ? std::optional(group) : std::nullopt;
  }

 private:
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace shardwise
