// Connects a Gloo context: the interface that it uses, and the store in which its ranks meet.
#pragma once

#include <dlfcn.h>
#include <gloo/barrier.h>
#include <gloo/context.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/store.h>
#include <gloo/transport/tcp/device.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sched.h>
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

#include "../comm/core_share.hpp"
#include "../core/process.hpp"
#include "launcher.hpp"

namespace shardwise::detail {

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

/// Gloo's I/O thread spins while the caller holds a connection's lock. If waking that thread preempts the caller, it
/// spins for a whole time slice. Threads started in this scope have the batch policy, which does not preempt on waking.
class BatchScheduling {
 public:
  BatchScheduling() : changed_(sched_getscheduler(0) == SCHED_OTHER && use(SCHED_BATCH)) {}
  BatchScheduling(const BatchScheduling&) = delete;
  BatchScheduling& operator=(const BatchScheduling&) = delete;

  ~BatchScheduling() {
    if (changed_) use(SCHED_OTHER);
  }

 private:
  static bool use(int policy) {
    const sched_param no_priority{};
    return pthread_setschedparam(pthread_self(), policy, &no_priority) == 0;
  }

  bool changed_;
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

/// Collective. It chooses an interface unless it is given a `device`.
inline std::shared_ptr<gloo::Context> connect_gloo(const std::shared_ptr<Store>& values, int rank, int size,
                                                   Timeout timeout,
                                                   std::shared_ptr<gloo::transport::Device> device = {}) {
  require_one_gloo();
  const auto store = std::make_shared<GlooStore>(values);
  const SigpipeBlock no_sigpipe;
  const char* advice = "";
  try {
    if (!device) {
      const gloo::transport::tcp::attr attributes = choose_interface(*values, rank, size);
      if (attributes.hostname.empty()) advice = interface_advice;
      const BatchScheduling for_io_thread;
      device = gloo::transport::tcp::CreateDevice(attributes);
    }
    const Deadline deadline(checked_timeout(timeout));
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

}  // namespace shardwise::detail
