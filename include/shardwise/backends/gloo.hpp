// The Gloo back end.
#pragma once

#include <dlfcn.h>
#include <gloo/barrier.h>
#include <gloo/context.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <gloo/transport/unbound_buffer.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/socket.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "../comm/mesh_state.hpp"
#include "../core/process.hpp"
#include "launcher.hpp"

namespace shardwise {
namespace detail {

/// Gloo writes to sockets with no guard, so a dead peer would kill this process with SIGPIPE.
/// Threads started meanwhile inherit the mask, which covers the I/O thread of a device made here.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_, &previous_);
  }

  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;

  ~SigpipeBlock() {
    if (sigismember(&previous_, SIGPIPE) != 0) return;
    const timespec at_once{};
    sigtimedwait(&pipe_, nullptr, &at_once);
    pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t previous_{};
};

/// Gloo's own file store waits a fixed 30 seconds and trips over files from earlier runs.
class GlooStore final : public gloo::rendezvous::Store {
 public:
  explicit GlooStore(std::shared_ptr<detail::Store> values) : values_(std::move(values)) {}

  void set(const std::string& key, const std::vector<char>& data) override {
    values_->set("gloo." + key, {data.begin(), data.end()});
  }

  std::vector<char> get(const std::string& key) override {
    const std::string value = values_->get("gloo." + key);
    return {value.begin(), value.end()};
  }

  void wait(const std::vector<std::string>& keys) override {
    for (const std::string& key : keys) get(key);
  }

  void wait(const std::vector<std::string>& keys, const std::chrono::milliseconds& /*timeout*/) override { wait(keys); }

 private:
  std::shared_ptr<detail::Store> values_;
};

/// libtorch exports a Gloo of its own. If that comes first in the link, it takes all calls but those whose signature
/// it lacks, and objects of one version reach the code of the other.
inline void require_one_gloo() {
#ifdef GLOO_SHARED_STORE
  constexpr const char* connect =
      "_ZN4gloo10rendezvous7Context15connectFullMeshESt10shared_ptrINS0_5StoreEERS2_INS_9transport6DeviceEE";
#else
  constexpr const char* connect =
      "_ZN4gloo10rendezvous7Context15connectFullMeshERNS0_5StoreERSt10shared_ptrINS_9transport6DeviceEE";
#endif
  Dl_info ours{};
  Dl_info first{};
  if (dladdr(dlsym(RTLD_DEFAULT, connect), &ours) != 0 &&
      dladdr(dlsym(RTLD_DEFAULT, "_ZN4gloo7Context8nextSlotEi"), &first) != 0 && ours.dli_fbase != first.dli_fbase) {
    fail({"this program has two versions of Gloo, in ", first.dli_fname, " and ", ours.dli_fname,
          "; beside libtorch, use sw::TorchGroup and do not link shardwise::gloo"});
  }
}

inline constexpr const char* interface_advice =
    "; across hosts, set GLOO_SOCKET_IFNAME on each to an interface that all the others can reach";

/// Names the kernel and the network namespace. Processes that differ in either have different loopback interfaces.
inline std::string network_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code ignored;
  return boot + std::filesystem::read_symlink("/proc/self/ns/net", ignored).string();
}

/// Collective. Whether all ranks give the same value.
inline bool same_on_all_ranks(Store& store, const char* key, const std::string& value, int rank, int size) {
  store.set(text({key, rank}), value);
  bool same = true;
  for (int other = 0; other < size; ++other) same &= store.get(text({key, other})) == value;
  return same;
}

inline bool is_loopback(const sockaddr_storage& address) {
  if (address.ss_family == AF_INET6)
    return IN6_IS_ADDR_LOOPBACK(&reinterpret_cast<const sockaddr_in6&>(address).sin6_addr);
  return ntohl(reinterpret_cast<const sockaddr_in&>(address).sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
}

/// Why other hosts could not connect to this address, or nothing.
inline std::string address_problem(const gloo::transport::tcp::attr& attributes, bool loopback_allowed) {
  try {
    const bool usable = !is_loopback(gloo::transport::tcp::CreateDeviceAttr(attributes).ai_addr) || loopback_allowed;
    return usable ? "" : "has only a loopback address, which other hosts cannot reach";
  } catch (const std::exception& error) {
    return text({"has no address: ", error.what()});
  }
}

/// Loopback if all ranks share a host; else GLOO_SOCKET_IFNAME if it is set; else what the host's name resolves to.
/// Collective. Throws on all ranks if that gives one of them no address that the others could use.
inline gloo::transport::tcp::attr choose_interface(Store& store, int rank, int size) {
  const bool one_network = same_on_all_ranks(store, "network.", network_identity(), rank, size);
  const bool one_name = same_on_all_ranks(store, "host.", text({CoreClaim::of_this_thread().host}), rank, size);
  gloo::transport::tcp::attr attributes;
  if (one_network && one_name) {
    attributes.hostname = "127.0.0.1";
    attributes.ai_family = AF_INET;
  } else {
    const std::string_view names = variable("GLOO_SOCKET_IFNAME");
    attributes.iface = names.substr(0, names.find(','));
  }
  store.set(text({"problem.", rank}), address_problem(attributes, one_network));
  for (int other = 0; other < size; ++other) {
    const std::string problem = store.get(text({"problem.", other}));
    if (!problem.empty()) fail({"rank ", other, " ", problem, interface_advice});
  }
  return attributes;
}

inline std::shared_ptr<gloo::Context> connect_gloo(const std::shared_ptr<Store>& values, int rank, int size,
                                                   Timeout timeout) {
  require_one_gloo();
  const auto store = std::make_shared<GlooStore>(values);
  const SigpipeBlock no_sigpipe;
  const char* advice = "";
  try {
    const gloo::transport::tcp::attr attributes = choose_interface(*values, rank, size);
    if (attributes.hostname.empty()) advice = interface_advice;
    const Deadline deadline(checked_timeout(timeout));
    auto device = gloo::transport::tcp::CreateDevice(attributes);
    // The deleter holds the store, which must outlive the context.
    const std::shared_ptr<gloo::rendezvous::Context> context(
        new gloo::rendezvous::Context(rank, size), [store, owner = OwningProcess()](gloo::rendezvous::Context* done) {
          if (owner.is_this_one()) delete done;
        });
    // Gloo waits five times its time-out for a connection. All ranks are here by now, so none needs that long.
    context->setTimeout(larger(deadline.remaining() / 6, Timeout(1)));
#ifdef GLOO_SHARED_STORE
    context->connectFullMesh(store, device);
#else
    context->connectFullMesh(*store, device);
#endif
    context->setTimeout(checked_timeout(timeout));
    gloo::BarrierOptions everyone_has_read(context);
    everyone_has_read.setTimeout(deadline.remaining());
    gloo::barrier(everyone_has_read);
    values->finish();
    return context;
  } catch (const std::exception& error) {
    fail<MeshFailure>({"Gloo could not connect rank ", rank, ": ", reason_of(error), advice});
  }
}

}  // namespace detail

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

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    if (!owner_.is_this_one()) detail::fail<MeshFailure>({"a forked child cannot use its parent's Gloo back end"});
    const detail::SigpipeBlock no_sigpipe;
    const detail::Deadline deadline(timeout_);
    buffers_.clear();
    int peer = -1;
    try {
      for (const Receive& receive : receives) wrap(receive.data, receive.bytes).recv(peer = receive.peer, slot_);
      for (const Send& send : sends) wrap(const_cast<void*>(send.data), send.bytes).send(peer = send.peer, slot_);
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

 private:
  // Gloo's collectives put 1 to 8 in a slot's top byte.
  static constexpr std::uint64_t slot_prefix = std::uint64_t{'S'} << 56;

  gloo::transport::UnboundBuffer& wrap(void* data, std::size_t bytes) {
    return *buffers_.emplace_back(context_->createUnboundBuffer(data, bytes));
  }

  std::shared_ptr<gloo::Context> context_;
  detail::OwningProcess owner_;
  Timeout timeout_;
  std::uint64_t slot_ = 0;
  std::vector<std::shared_ptr<gloo::transport::UnboundBuffer>> buffers_;  // empty between calls
};

}  // namespace shardwise
