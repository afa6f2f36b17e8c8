// Wraps a back end as a channel, and stands in for the optional members that it lacks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <span>
#include <utility>

#include "channel.hpp"

namespace shardwise::detail {

/// Some ranks of a channel, as a back end.
class Subset {
 public:
  Subset(Channel& all, std::span<const int> members) : all_(&all), rank_(index_among(members, all.rank())) {
    for (const int member : members) members_.push_back(member);
  }

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return members_.size(); }
  [[nodiscard]] std::size_t round_bytes() const { return all_->round_bytes(); }
  void announce(const char* operation) { all_->announce(operation); }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    sends_.clear();
    receives_.clear();
    for (const Send& send : sends) sends_.push_back(send).peer = members_[send.peer];
    for (const Receive& receive : receives) receives_.push_back(receive).peer = members_[receive.peer];
    all_->exchange(sends_, receives_, options);
  }

 private:
  Channel* all_;
  int rank_;
  Array<int> members_;
  Array<Send> sends_;
  Array<Receive> receives_;
};

/// An exchange's messages, led by one to each peer that holds the plan's number.
class NumberedMessages {
 public:
  Array<Send> sends;
  Array<Receive> receives;

  /// Replaces the lists with one message for each peer, which holds the plan's number.
  void make_headers(std::span<const Send> outgoing, std::span<const Receive> incoming, const std::uint64_t& plan) {
    sends.clear();
    receives.clear();
    theirs_.clear();
    theirs_.reserve(incoming.size());
    for (const Send& send : outgoing) {
      if (sends.empty() || sends.back().peer != send.peer) sends.push_back({send.peer, &plan, sizeof plan});
    }
    for (const Receive& receive : incoming) {
      if (receives.empty() || receives.back().peer != receive.peer)
        receives.push_back({receive.peer, &theirs_.push_back(0), sizeof plan});
    }
  }

  void check(std::uint64_t plan) const {
    for (int i = 0; i < theirs_.size(); ++i) {
      if (theirs_[i] != plan) fail_on_other_plan(receives[i].peer);
    }
  }

 private:
  Array<std::uint64_t> theirs_;
};

template <class B>
concept HasSubgroups = requires(B backend, std::span<const int> members) {
  { backend.subgroup(members) } -> std::convertible_to<std::optional<B>>;
};

template <class B, class Base = Channel>
class ChannelOver : public Base {
 public:
  SHARDWISE_COLD explicit ChannelOver(B backend) : Base(backend.rank(), backend.size()), backend_(std::move(backend)) {}

  SHARDWISE_COLD ~ChannelOver() override = default;

  B& backend() { return backend_; }

  /// By default a round fits the cache, so that it is packed, sent and reduced without a trip to memory.
  [[nodiscard]] std::size_t round_bytes() const override {
    if constexpr (requires { backend_.round_bytes(); })
      return smaller<std::size_t>(backend_.round_bytes(), std::size_t{1} << 30);
    return std::size_t{2} << 20;
  }

  [[nodiscard]] bool offers([[maybe_unused]] const NativeCollective& call) const override {
    if constexpr (requires { backend_.offers(call); }) return backend_.offers(call);
    return false;
  }

  [[nodiscard]] bool overlaps() const override { return takes_options; }

  [[nodiscard]] bool allows_threads() const override {
    if constexpr (requires { backend_.allows_threads(); }) return backend_.allows_threads();
    return false;
  }

  void announce([[maybe_unused]] const char* operation) override {
    if constexpr (requires { backend_.announce(operation); }) backend_.announce(operation);
  }

  SHARDWISE_COLD std::shared_ptr<std::byte> shared_memory([[maybe_unused]] std::size_t bytes) override {
    if constexpr (requires { backend_.shared_memory(bytes); }) return backend_.shared_memory(bytes);
    return nullptr;
  }

  SHARDWISE_COLD std::shared_ptr<Channel> make_subgroup([[maybe_unused]] std::span<const int> members,
                                                        Channel::Purpose /*purpose*/) override {
    if constexpr (std::is_same_v<Base, Channel> && HasSubgroups<B>) {
      if (std::optional<B> group = backend_.subgroup(members)) return std::make_shared<ChannelOver>(std::move(*group));
    }
    return nullptr;
  }

 private:
  static constexpr bool takes_options =
      requires(B backend, std::span<const Send> sends, std::span<const Receive> receives, ExchangeOptions options) {
        backend.exchange(sends, receives, options);
      };

  void do_exchange(std::span<const Send> sends, std::span<const Receive> receives,
                   const ExchangeOptions& options) override {
    if constexpr (takes_options) {
      backend_.exchange(sends, receives, options);
    } else {
      if (options.meanwhile) options.meanwhile();
      if (options.plan == 0) return static_cast<void>(backend_.exchange(sends, receives));
      messages_.make_headers(sends, receives, options.plan);
      for (const Send& send : sends) messages_.sends.push_back(send);
      for (const Receive& receive : receives) messages_.receives.push_back(receive);
      backend_.exchange(messages_.sends, messages_.receives);
      messages_.check(options.plan);
    }
  }

  void do_all_gather(const void* mine, void* all, std::size_t bytes) override {
    const int rank = this->rank();
    const int size = this->size();
    if constexpr (requires { backend_.all_gather(mine, all, bytes); }) {
      backend_.all_gather(mine, all, bytes);
    } else {
      auto* slots = static_cast<std::byte*>(all);
      std::memcpy(slots + rank * bytes, mine, bytes);
      Send* sends = messages_.sends.resize(size - 1);
      Receive* receives = messages_.receives.resize(size - 1);
      for (int step = 1; step < size; ++step) {
        const int peer = (rank + step) % size;
        sends[step - 1] = {peer, mine, bytes};
        receives[step - 1] = {peer, slots + peer * bytes, bytes};
      }
      if (size > 1) backend_.exchange(messages_.sends, messages_.receives);
    }
  }

  void do_run([[maybe_unused]] const NativeCollective& call) override {
    if constexpr (requires { backend_.offers(call); }) backend_.run(call);
  }

  void do_abort() noexcept override {
    if constexpr (requires { backend_.abort(); }) backend_.abort();
  }

  SHARDWISE_COLD std::shared_ptr<Channel> make_subset(std::span<const int> members) override {
    return std::make_shared<ChannelOver<Subset>>(Subset(*this, members));
  }

  B backend_;
  NumberedMessages messages_;
};

template <class B>
concept HasCudaSubgroups = requires(B backend, std::span<const int> members) {
  { backend.subgroup(members) } -> std::same_as<B>;
  { backend.subgroup_on_new_stream(members) } -> std::same_as<B>;
};

template <class B>
class CudaChannelOver final : public ChannelOver<B, CudaChannel> {
 public:
  using ChannelOver<B, CudaChannel>::ChannelOver;

  CudaStream stream() override { return this->backend().stream(); }
  int gpu() override { return this->backend().gpu(); }
  void wait() override { this->backend().wait(); }
  void wait_for([[maybe_unused]] CUevent_st* event) override {
    if constexpr (requires { this->backend().wait_for(event); }) {
      this->backend().wait_for(event);
    } else {
      wait();
    }
  }
  int select(int gpu) override { return this->backend().select(gpu); }
  MemoryLocation locate(const void* pointer) override { return this->backend().locate(pointer); }

  /// A second stream reduces the previous round while this one is transferred.
  [[nodiscard]] bool overlaps() const override { return true; }

  SHARDWISE_COLD std::shared_ptr<Channel> make_staged() override {
    auto staged = std::make_shared<ChannelOver<decltype(this->backend().staged())>>(this->backend().staged());
    staged->number_like(*this);
    return staged;
  }

  SHARDWISE_COLD std::shared_ptr<Channel> make_subgroup([[maybe_unused]] std::span<const int> members,
                                                        [[maybe_unused]] Channel::Purpose purpose) override {
    if constexpr (HasCudaSubgroups<B>) {
      return std::make_shared<CudaChannelOver>(purpose == Channel::Purpose::plans
                                                   ? this->backend().subgroup_on_new_stream(members)
                                                   : this->backend().subgroup(members));
    }
    return nullptr;
  }

 private:
  void do_drain() override { this->backend().drain(); }
};

}  // namespace shardwise::detail
