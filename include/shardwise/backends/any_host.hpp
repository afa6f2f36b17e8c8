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

/// Any host back end behind one type, for programs that choose theirs at run time. Copies share it.
class AnyHostBackend {
 public:
  using device = Cpu;

  template <class B>
    requires(!std::same_as<B, AnyHostBackend> && std::same_as<typename B::device, Cpu>)
  AnyHostBackend(B backend) : channel_(std::make_shared<detail::ChannelOver<B>>(std::move(backend))) {}

  [[nodiscard]] int rank() const { return channel_->rank(); }
  [[nodiscard]] int size() const { return channel_->size(); }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    channel_->exchange(sends, receives, options);
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) { channel_->all_gather(mine, all, bytes); }
  [[nodiscard]] bool offers(const NativeCollective& call) const { return channel_->offers(call); }
  void run(const NativeCollective& call) { channel_->run(call); }
  [[nodiscard]] std::size_t round_bytes() const { return channel_->round_bytes(); }
  [[nodiscard]] bool allows_threads() const { return channel_->allows_threads(); }
  void announce(const char* operation) { channel_->announce(operation); }
  std::shared_ptr<std::byte> shared_memory(std::size_t bytes) { return channel_->shared_memory(bytes); }
  void abort() { channel_->abort(); }

  /// Nothing if the back end that it holds has no subgroups.
  std::optional<AnyHostBackend> subgroup(std::span<const int> members) {
    AnyHostBackend group = *this;
    group.channel_ = channel_->make_subgroup(members, detail::Channel::Purpose::calls);
    return group.channel_ ? std::optional(group) : std::nullopt;
  }

 private:
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace shardwise
