// The Gloo back end.
#pragma once

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/transport/unbound_buffer.h>

#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gloo_connect.hpp"

namespace shardwise {
namespace detail {

/// One message for each peer: a plan's number, and then the data. A second message would double the time. Gloo takes a
/// message that is shorter than expected, but a longer one ends the process, so each receive has room for any plan's.
class NumberedGlooMessages {
 public:
  Array<Send> sends;
  Array<Receive> receives;

  void pack(std::span<const Send> outgoing, std::span<const Receive> incoming, std::uint64_t plan) {
    sends.clear();
    receives.clear();
    for (const Receive& receive : incoming) {
      if (receives.empty() || receives.back().peer != receive.peer) receives.push_back({receive.peer, nullptr, room});
    }
    std::size_t total = receives.size() * room;
    for (const Send& send : outgoing) total += sizeof plan + send.bytes;
    std::byte* next = memory_.resize(total);
    for (Receive& receive : receives) receive.data = std::exchange(next, next + room);
    const auto append = [&](const void* data, std::size_t bytes) {
      std::memcpy(std::exchange(next, next + bytes), data, bytes);
      sends.back().bytes += bytes;
      if (sends.back().bytes > room) fail<MeshFailure>({"a numbered exchange is too long"});
    };
    for (const Send& send : outgoing) {
      if (sends.empty() || sends.back().peer != send.peer) {
        sends.push_back({send.peer, next, 0});
        append(&plan, sizeof plan);
      }
      append(send.data, send.bytes);
    }
  }

  void unpack(std::span<const Receive> incoming, std::uint64_t plan) const {
    auto part = incoming.begin();
    for (const Receive& message : receives) {
      if (std::memcmp(message.data, &plan, sizeof plan) != 0) fail_on_other_plan(message.peer);
      const std::byte* next = static_cast<const std::byte*>(message.data) + sizeof plan;
      for (; part != incoming.end() && part->peer == message.peer; ++part)
        std::memcpy(part->data, std::exchange(next, next + part->bytes), part->bytes);
    }
  }

 private:
  static constexpr std::size_t room = sizeof(std::uint64_t) + ExchangeOptions::most_numbered_bytes;
  Array<std::byte> memory_;
};

}  // namespace detail

/// A back end that carries host memory over a Gloo context. Copies share the context.
class Gloo {
 public:
  /// It carries host memory.
  using device = Cpu;

  /// Borrows the trainer's connected context. `timeout` bounds each wait for a peer; the context's own time-out stays
  /// as it is. Ranks must wrap a context in the same order, since each wrapper takes the context's next slot. Throws
  /// `Error` for a null context or an invalid time-out.
  explicit Gloo(std::shared_ptr<gloo::Context> context, Timeout timeout = default_timeout)
      : context_(std::move(context)), timeout_(detail::checked_timeout(timeout)) {
    if (!context_) detail::fail({"sw::Gloo needs a context, but got a null pointer"});
    detail::require_one_gloo();
    slot_ = slot_prefix | static_cast<std::uint32_t>(context_->nextSlot());
  }

  /// Connects the ranks that meet in a directory. Collective.
  explicit Gloo(const Rendezvous& meeting)
      : Gloo(detail::connect_gloo(std::make_shared<detail::DirectoryStore>(meeting), meeting.rank, meeting.size,
                                  meeting.timeout),
             meeting.timeout) {}

  /// Connects the ranks that mpirun, torchrun or srun started. Collective.
  static Gloo from_launcher(Timeout timeout = default_timeout) { return Gloo(launcher_rendezvous(timeout)); }

  /// Connects the ranks of another host back end, such as MPI, which carries their addresses. Collective.
  template <HostBackend Other>
  static Gloo through(Other other, Timeout timeout = default_timeout) {
    auto channel = std::make_unique<detail::ChannelOver<Other>>(std::move(other));
    const int rank = channel->rank();
    const int size = channel->size();
    return Gloo(detail::connect_gloo(std::make_shared<detail::ChannelStore>(std::move(channel)), rank, size, timeout),
                timeout);
  }

  /// Returns this rank's number, from 0.
  [[nodiscard]] int rank() const { return context_->rank; }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return context_->size; }
  /// Returns the context, which the trainer may use for its own collectives.
  [[nodiscard]] const std::shared_ptr<gloo::Context>& context() const { return context_; }

  /// Returns the length into which bulk data is cut, 16 MiB. It is large because each message costs a handshake and two
  /// wake-ups of the I/O thread.
  [[nodiscard]] static std::size_t round_bytes() { return std::size_t{16} << 20; }

  /// Starts all these messages at once, and returns when they are done. Throws `MeshFailure` if a peer is lost or the
  /// time-out passes.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    if (options.plan == 0) return transfer(sends, receives, options.meanwhile);
    numbered_->pack(sends, receives, options.plan);
    transfer(numbered_->sends, numbered_->receives, options.meanwhile);
    numbered_->unpack(receives, options.plan);
  }

  /// Returns whether `run` takes `call`: any all-reduce, or an all-gather of at least 1 MiB from each of three or more
  /// ranks. Gloo has no reduce-scatter, and its all-to-all is an exchange. Its all-gather is a ring, which takes a step
  /// for each rank and so suits only large messages.
  [[nodiscard]] bool offers(const NativeCollective& call) const {
    using Kind = NativeCollective::Kind;
    return call.kind == Kind::all_reduce || (call.kind == Kind::all_gather && size() > 2 && call.bytes >= (1U << 20));
  }

  /// Runs `call`, which `offers` must have accepted, with Gloo's own collective. Collective.
  void run(const NativeCollective& call) {
    require_own_process();
    const detail::SigpipeBlock no_sigpipe;
    if (call.sums()) return call.type == DType::f64 ? all_reduce<double>(call) : all_reduce<float>(call);
    auto options = options_for<gloo::AllgatherOptions>();
    auto* out = static_cast<char*>(call.out);
    if (call.in != out + call.bytes * rank())
      options.setInput(static_cast<char*>(const_cast<void*>(call.in)), call.bytes);
    options.setOutput(out, call.bytes * size());
    gloo::allgather(options);
  }

  /// Returns a back end over the ranks `members`, with a new context on the same Gloo device. Collective over those
  /// ranks, which must be in ascending order.
  Gloo subgroup(std::span<const int> members) {
    detail::ChannelOver<Gloo> all(*this);
    const auto store = std::make_shared<detail::ChannelStore>(
        std::make_unique<detail::ChannelOver<detail::Subset>>(detail::Subset(all, members)));
    return Gloo(detail::connect_gloo(store, detail::index_among(members, rank()), static_cast<int>(members.size()),
                                     timeout_, context_->getDevice()),
                timeout_);
  }

  /// Returns true: a thread of the library's may use a subgroup while the caller's thread uses this back end.
  [[nodiscard]] static bool allows_threads() { return true; }

 private:
  // Gloo's collectives put 1 to 8 in a slot's top byte.
  static constexpr std::uint64_t slot_prefix = std::uint64_t{'S'} << 56;

  void require_own_process() const {
    if (!owner_.is_this_one()) detail::fail<MeshFailure>({"a forked child cannot use its parent's Gloo back end"});
  }

  void transfer(std::span<const Send> sends, std::span<const Receive> receives, FunctionRef<void()> meanwhile) {
    require_own_process();
    const detail::SigpipeBlock no_sigpipe;
    const detail::Deadline deadline(timeout_);
    int peer = -1;
    try {
      for (const Receive& receive : receives) wrap(receive.data, receive.bytes).recv(peer = receive.peer, slot_);
      for (const Send& send : sends) wrap(const_cast<void*>(send.data), send.bytes).send(peer = send.peer, slot_);
      if (meanwhile) meanwhile();
      for (std::size_t i = 0; i < buffers_.size(); ++i) {
        const bool receiving = i < receives.size();
        peer = receiving ? receives[i].peer : sends[i - receives.size()].peer;
        const Timeout left = deadline.remaining();
        if (!(receiving ? buffers_[i]->waitRecv(left) : buffers_[i]->waitSend(left))) detail::fail({"aborted"});
      }
    } catch (const std::exception& error) {
      buffers_.clear();  // waits until the I/O thread has let go of the caller's memory
      if (deadline.passed()) deadline.expire(detail::text({"rank ", peer}));
      detail::fail<MeshFailure>({"lost rank ", peer, ": ", detail::reason_of(error)});
    }
    buffers_.clear();
  }

  gloo::transport::UnboundBuffer& wrap(void* data, std::size_t bytes) {
    return *buffers_.emplace_back(context_->createUnboundBuffer(data, bytes));
  }

  /// The tag keeps a call apart from the trainer's own on a borrowed context.
  template <class Options>
  [[nodiscard]] Options options_for() const {
    Options options(context_);
    options.setTag(static_cast<std::uint32_t>(slot_ | slot_prefix >> 32));
    options.setTimeout(timeout_);
    return options;
  }

  template <class T>
  void all_reduce(const NativeCollective& call) {
    auto options = options_for<gloo::AllreduceOptions>();
    options.setInput(static_cast<T*>(const_cast<void*>(call.in)), call.bytes / sizeof(T));
    options.setOutput(static_cast<T*>(call.out), call.bytes / sizeof(T));
    options.setReduceFunction(static_cast<void (*)(void*, const void*, const void*, std::size_t)>(gloo::sum<T>));
    gloo::allreduce(options);
  }

  std::shared_ptr<gloo::Context> context_;
  detail::OwningProcess owner_;
  Timeout timeout_;
  std::uint64_t slot_ = 0;
  std::vector<std::shared_ptr<gloo::transport::UnboundBuffer>> buffers_;  // empty between calls
  std::shared_ptr<detail::NumberedGlooMessages> numbered_ = std::make_shared<detail::NumberedGlooMessages>();
};

}  // namespace shardwise
