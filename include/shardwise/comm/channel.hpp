// Back ends without their types, so that operations can be plain functions.
#pragma once

#include <cstddef>
#include <cstring>
#include <exception>
#include <memory>
#include <span>
#include <utility>

#include "../core/array.hpp"
#include "../core/grid.hpp"
#include "backend.hpp"

namespace shardwise::detail {

/// Moves bytes of one device. Whatever the back end throws comes out as a `MeshFailure`.
class Channel {
 public:
  Channel(int rank, int size) : rank_(rank), size_(size) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  [[gnu::noinline]] void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    if (sends.empty() && receives.empty()) return;
    try {
      do_exchange(sends, receives);
    } catch (const std::exception& error) {
      throw MeshFailure(reason_of(error));
    }
  }

  [[gnu::noinline]] void all_gather(const void* mine, void* all, std::size_t bytes) {
    try {
      do_all_gather(mine, all, bytes);
    } catch (const std::exception& error) {
      throw MeshFailure(reason_of(error));
    }
  }

  template <class T>
  Array<T> all_gather(const T& mine) {
    Array<T> all;
    all_gather(&mine, all.resize(size_), sizeof(T));
    return all;
  }

  /// Host memory for incoming records, kept between calls.
  std::byte* inbox(std::size_t bytes) { return inbox_.resize(bytes); }

  [[nodiscard]] virtual std::size_t round_bytes() const = 0;
  virtual void announce(const char* operation) = 0;
  virtual void abort() noexcept = 0;

  /// A channel may span only some of the mesh's ranks, and number them its own way.
  [[nodiscard]] virtual int mesh_rank(int member) const { return member; }
  [[nodiscard]] virtual int member(int mesh_rank) const { return mesh_rank; }

 private:
  virtual void do_exchange(std::span<const Send> sends, std::span<const Receive> receives) = 0;
  virtual void do_all_gather(const void* mine, void* all, std::size_t bytes) = 0;

  int rank_;
  int size_;
  Array<std::byte> inbox_;
};

template <class B, class Base = Channel>
class ChannelOver : public Base {
 public:
  explicit ChannelOver(B backend) : Base(backend.rank(), backend.size()), backend_(std::move(backend)) {}

  B& backend() { return backend_; }

  /// By default a round fits the cache, so that it is packed, sent and reduced without a trip to memory.
  [[nodiscard]] std::size_t round_bytes() const override {
    if constexpr (requires { backend_.round_bytes(); })
      return smaller<std::size_t>(backend_.round_bytes(), std::size_t{1} << 30);
    return std::size_t{2} << 20;
  }

  void announce([[maybe_unused]] const char* operation) override {
    if constexpr (requires { backend_.announce(operation); }) backend_.announce(operation);
  }

  void abort() noexcept override {
    if constexpr (requires { backend_.abort(); }) backend_.abort();
  }

 private:
  void do_exchange(std::span<const Send> sends, std::span<const Receive> receives) override {
    backend_.exchange(sends, receives);
  }

  void do_all_gather(const void* mine, void* all, std::size_t bytes) override {
    const int rank = this->rank();
    const int size = this->size();
    if constexpr (requires { backend_.all_gather(mine, all, bytes); }) {
      backend_.all_gather(mine, all, bytes);
    } else {
      auto* slots = static_cast<std::byte*>(all);
      std::memcpy(slots + rank * bytes, mine, bytes);
      sends_.resize(size - 1);
      receives_.resize(size - 1);
      for (int step = 1; step < size; ++step) {
        const int peer = (rank + step) % size;
        sends_[step - 1] = {peer, mine, bytes};
        receives_[step - 1] = {peer, slots + peer * bytes, bytes};
      }
      if (size > 1) backend_.exchange(sends_, receives_);
    }
  }

  B backend_;
  Array<Send> sends_;
  Array<Receive> receives_;
};

/// The ranks of this rank's stage, by seat, as a back end.
class StageMembers {
 public:
  StageMembers(Channel& all, const Grid& grid) : all_(&all), grid_(grid) {}

  [[nodiscard]] int rank() const { return grid_.rank_in_stage(); }
  [[nodiscard]] int size() const { return grid_.size / grid_.stages; }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    sends_.clear();
    receives_.clear();
    for (const Send& send : sends) sends_.push_back(send).peer = grid_.rank_at(grid_.stage, send.peer);
    for (const Receive& receive : receives)
      receives_.push_back(receive).peer = grid_.rank_at(grid_.stage, receive.peer);
    all_->exchange(sends_, receives_);
  }

 private:
  Channel* all_;
  Grid grid_;
  Array<Send> sends_;
  Array<Receive> receives_;
};

class StageChannel final : public ChannelOver<StageMembers> {
 public:
  StageChannel(Channel& all, const Grid& grid) : ChannelOver(StageMembers(all, grid)), grid_(grid) {}

  [[nodiscard]] int mesh_rank(int member) const override { return grid_.rank_at(grid_.stage, member); }
  [[nodiscard]] int member(int mesh_rank) const override { return grid_.rank_in_stage_of(mesh_rank); }

 private:
  Grid grid_;
};

/// A channel for device memory, which only enqueues.
class CudaChannel : public Channel, public WorkStream {
 public:
  using Channel::Channel;

  virtual void drain() = 0;
  virtual int select(int gpu) = 0;
  virtual MemoryLocation locate(const void* pointer) = 0;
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
  void drain() override { this->backend().drain(); }
  int select(int gpu) override { return this->backend().select(gpu); }
  MemoryLocation locate(const void* pointer) override { return this->backend().locate(pointer); }
};

}  // namespace shardwise::detail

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
  void exchange(std::span<const Send> sends, std::span<const Receive> receives) { channel_->exchange(sends, receives); }
  void all_gather(const void* mine, void* all, std::size_t bytes) { channel_->all_gather(mine, all, bytes); }
  [[nodiscard]] std::size_t round_bytes() const { return channel_->round_bytes(); }
  void announce(const char* operation) { channel_->announce(operation); }
  void abort() { channel_->abort(); }

 private:
  std::shared_ptr<detail::Channel> channel_;
};

}  // namespace shardwise
