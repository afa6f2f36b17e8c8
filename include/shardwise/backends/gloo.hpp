// The Gloo back end.
#pragma once

#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/transport/unbound_buffer.h>

#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "gloo_connect.hpp"

namespace shardwise {

/// Carries host memory over a Gloo context. Copies share it.
class Gloo {
 public:
  using device = Cpu;

  /// Borrows the trainer's connected context, and leaves the context's own time-out as it is.
  /// Ranks must wrap a context in the same order, since each wrapper takes the context's next slot.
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

  [[nodiscard]] int rank() const { return context_->rank; }
  [[nodiscard]] int size() const { return context_->size; }
  /// For the trainer's own collectives.
  [[nodiscard]] const std::shared_ptr<gloo::Context>& context() const { return context_; }

  /// Each message costs a handshake and two wake-ups of the I/O thread.
  [[nodiscard]] static std::size_t round_bytes() { return std::size_t{16} << 20; }

  /// Gloo ends the process if a message is longer than its receiver expects. So each plan's data has a slot of its own,
  /// and only the plans' numbers can meet.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    require_own_process();
    const detail::SigpipeBlock no_sigpipe;
    const detail::Deadline deadline(timeout_);
    try {
      std::size_t numbers = 0;
      if (options.plan != 0) {
        numbered_->lead(sends, receives, options.plan);
        post(numbered_->sends, numbered_->receives, slot_);
        numbers = numbered_->receives.size();
      }
      post(sends, receives, slot_ ^ (options.plan % (1U << 24) << 32));
      if (options.meanwhile) options.meanwhile();
      for (std::size_t i = 0; i < numbers; ++i) await(posted_[i], deadline);
      if (numbers > 0) numbered_->check(options.plan);
      for (std::size_t i = numbers; i < posted_.size(); ++i) await(posted_[i], deadline);
    } catch (const std::exception& error) {
      posted_.clear();  // waits until the I/O thread has let go of the caller's memory
      if (deadline.passed()) deadline.expire(detail::text({"rank ", peer_}));
      if (dynamic_cast<const MeshFailure*>(&error) != nullptr) throw;
      detail::fail<MeshFailure>({"lost rank ", peer_, ": ", detail::reason_of(error)});
    }
    posted_.clear();
  }

  /// Gloo has no reduce-scatter, and its all-to-all is an exchange. Its all-gather is a ring, which takes a step for
  /// each rank and so suits only large messages.
  [[nodiscard]] bool offers(const NativeCollective& call) const {
    using Kind = NativeCollective::Kind;
    return call.kind == Kind::all_reduce || (call.kind == Kind::all_gather && size() > 2 && call.bytes >= (1U << 20));
  }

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

  /// A new context on the same device.
  Gloo subgroup(std::span<const int> members) {
    detail::ChannelOver<Gloo> all(*this);
    const auto store = std::make_shared<detail::ChannelStore>(
        std::make_unique<detail::ChannelOver<detail::Subset>>(detail::Subset(all, members)));
    return Gloo(detail::connect_gloo(store, detail::index_among(members, rank()), static_cast<int>(members.size()),
                                     timeout_, context_->getDevice()),
                timeout_);
  }

  [[nodiscard]] static bool allows_threads() { return true; }

 private:
  // Gloo's collectives put 1 to 8 in a slot's top byte.
  static constexpr std::uint64_t slot_prefix = std::uint64_t{'S'} << 56;

  struct Posted {
    std::shared_ptr<gloo::transport::UnboundBuffer> buffer;
    int peer;
    bool receives;
  };

  void require_own_process() const {
    if (!owner_.is_this_one()) detail::fail<MeshFailure>({"a forked child cannot use its parent's Gloo back end"});
  }

  void post(std::span<const Send> sends, std::span<const Receive> receives, std::uint64_t slot) {
    const auto buffer_for = [&](int peer, const void* data, std::size_t bytes, bool is_receive) {
      posted_.push_back({context_->createUnboundBuffer(const_cast<void*>(data), bytes), peer_ = peer, is_receive});
      return posted_.back().buffer.get();
    };
    for (const Receive& receive : receives)
      buffer_for(receive.peer, receive.data, receive.bytes, true)->recv(receive.peer, slot);
    for (const Send& send : sends) buffer_for(send.peer, send.data, send.bytes, false)->send(send.peer, slot);
  }

  void await(const Posted& message, const detail::Deadline& deadline) {
    peer_ = message.peer;
    const Timeout left = deadline.remaining();
    if (!(message.receives ? message.buffer->waitRecv(left) : message.buffer->waitSend(left)))
      detail::fail({"aborted"});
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
  std::vector<Posted> posted_;  // empty between calls
  int peer_ = -1;               // the last one that was called or awaited
  std::shared_ptr<detail::NumberedMessages> numbered_ = std::make_shared<detail::NumberedMessages>();
};

}  // namespace shardwise
