// The MPI back end.
#pragma once

// Without these, mpi.h pulls in the old C++ bindings, which need another library. The CMake target links that library
// unless the project skips the bindings itself, so it leaves them in.
#if !defined(SHARDWISE_KEEP_MPICXX) && !defined(OMPI_SKIP_MPICXX)
#define OMPI_SKIP_MPICXX
#endif
#if !defined(SHARDWISE_KEEP_MPICXX) && !defined(MPICH_SKIP_MPICXX)
#define MPICH_SKIP_MPICXX
#endif
#include <mpi.h>

#include <atomic>
#include <climits>
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "../core/bits.hpp"
#include "../core/process.hpp"
#include "launcher.hpp"

namespace shardwise {
namespace detail {

inline void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, reason, &length);
  fail<MeshFailure>({call, " failed: ", reason});
}

inline bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

/// Like MPI itself, this is the whole process's.
inline std::atomic<bool> mpi_has_failed = false;

inline void start_mpi() {
  static std::mutex starting;
  const std::lock_guard lock(starting);
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) return;
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "MPI_Init_thread");
  static const OwningProcess owner;
  // Finalising waits for all ranks. A rank that fails skips it, which makes the launcher end the job.
  on_exit(
      [](int status, void* /*unused*/) {
        if (status == 0 && owner.is_this_one() && !mpi_has_failed && mpi_is_running()) MPI_Finalize();
      },
      nullptr);
}

/// Claims MPI for the calling thread during a scope, as far as the thread level that MPI granted asks for
/// that.
class MpiAccess {
 public:
  MpiAccess() {
    if (!mpi_is_running()) {
      refusal_ = "MPI has been finalized";
      return;
    }
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    if (level == MPI_THREAD_SERIALIZED) {
      claimed_ = !in_use.exchange(true);
      if (!claimed_)
        refusal_ = "two threads called MPI at once; start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE";
    } else if (level != MPI_THREAD_MULTIPLE) {
      int is_main = 0;
      MPI_Is_thread_main(&is_main);
      if (is_main == 0)
        refusal_ =
            "only the thread that started MPI may call it; start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE";
    }
  }

  MpiAccess(const MpiAccess&) = delete;
  MpiAccess& operator=(const MpiAccess&) = delete;

  ~MpiAccess() {
    if (claimed_) in_use = false;
  }

  [[nodiscard]] bool granted() const { return refusal_ == nullptr; }

  /// The other ranks may have gone ahead, so a refusal ends the mesh.
  void require() const {
    if (!granted()) fail<MeshFailure>({refusal_});
  }

 private:
  static inline std::atomic<bool> in_use = false;
  const char* refusal_ = nullptr;
  bool claimed_ = false;
};

/// A private duplicate of the trainer's communicator, so that neither side's messages or error handler meet the
/// other's.
class MpiLink {
 public:
  MpiLink(MPI_Comm parent, Timeout timeout) : timeout_(checked_timeout(timeout)) {
    if (!mpi_is_running()) fail({"MPI is not running; call MPI_Init before making a sw::Mpi"});
    if (parent == MPI_COMM_NULL) fail({"sw::Mpi needs a communicator, but got MPI_COMM_NULL"});
    const MpiAccess access;
    access.require();
    int is_inter = 0;
    check_mpi(MPI_Comm_test_inter(parent, &is_inter), "MPI_Comm_test_inter");
    if (is_inter != 0) fail({"sw::Mpi needs an intracommunicator, but got an intercommunicator"});
    complete(false, [&] { check_mpi(MPI_Comm_idup(parent, &lent_->comm, next_request(everyone)), "MPI_Comm_idup"); });
    check_mpi(MPI_Comm_set_errhandler(lent_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_rank(lent_->comm, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(lent_->comm, &size_), "MPI_Comm_size");
  }

  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  ~MpiLink() {
    if (!owner_.is_this_one()) return;
    const MpiAccess access;
    if (lent_ && access.granted()) MPI_Comm_free(&lent_->comm);
  }

  const char* operation = "an exchange";

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    std::size_t total = 0;
    for (const Receive& receive : receives) total += receive.bytes;
    for (const Send& send : sends) total += send.bytes;
    const bool direct = total > most_lent_bytes;
    run(direct, [&] {
      std::byte* slot = direct ? nullptr : lend(total);
      for (const Receive& receive : receives) {
        void* to = direct ? receive.data : std::exchange(slot, slot + receive.bytes);
        check_mpi(
            MPI_Irecv(to, count_of(receive.bytes), MPI_BYTE, receive.peer, 0, lent_->comm, next_request(receive.peer)),
            "MPI_Irecv");
      }
      for (const Send& send : sends) {
        const void* from =
            direct ? send.data : std::memcpy(std::exchange(slot, slot + send.bytes), send.data, send.bytes);
        check_mpi(MPI_Isend(from, count_of(send.bytes), MPI_BYTE, send.peer, 0, lent_->comm, next_request(send.peer)),
                  "MPI_Isend");
      }
    });
    if (direct) return;
    const std::byte* slot = lent_->bytes.data();
    for (const Receive& receive : receives)
      std::memcpy(receive.data, std::exchange(slot, slot + receive.bytes), receive.bytes);
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) {
    run(false, [&] {
      std::byte* slots = lend(bytes * size_);
      std::memcpy(slots + bytes * rank_, mine, bytes);
      check_mpi(MPI_Iallgather(MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, slots, count_of(bytes), MPI_BYTE, lent_->comm,
                               next_request(everyone)),
                "MPI_Iallgather");
    });
    std::memcpy(all, lent_->bytes.data(), bytes * size_);
  }

 private:
  static constexpr int everyone = -1;
  static constexpr std::size_t most_lent_bytes = std::size_t{128} * 1024;

  /// Memory that MPI may touch while a request is pending. A collective cannot be cancelled and a send may not
  /// be, so small messages pass through here, and after a failure it is abandoned where a late peer can do no harm.
  struct Lent {
    MPI_Comm comm = MPI_COMM_NULL;
    std::vector<std::byte> bytes;
  };

  static int count_of(std::size_t bytes) {
    if (bytes > INT_MAX) fail({"one MPI message holds at most ", INT_MAX, " bytes, but this one has ", bytes});
    return static_cast<int>(bytes);
  }

  std::byte* lend(std::size_t bytes) {
    if (lent_->bytes.size() < bytes) lent_->bytes.resize(bytes);
    return lent_->bytes.data();
  }

  MPI_Request* next_request(int peer) {
    peers_.push_back(peer);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  template <class Start>
  void run(bool direct, Start start) {
    if (!owner_.is_this_one()) fail<MeshFailure>({"a forked child cannot use its parent's MPI back end"});
    if (!lent_) fail<MeshFailure>({"an earlier failure ended this MPI back end"});
    const MpiAccess access;
    access.require();
    complete(direct, start);
  }

  template <class Start>
  void complete(bool direct, Start start) {
    requests_.clear();
    peers_.clear();
    try {
      start();
      wait();
    } catch (const std::exception& error) {
      if (direct) end_job(error);
      mpi_has_failed = true;
      [[maybe_unused]] const Lent* abandoned = lent_.release();
      throw;
    }
  }

  /// MPI may still write to the caller's memory, so there is no safe way to return.
  void end_job(const std::exception& error) const {
    std::fprintf(stderr, "%s\n", Error(text({operation, " failed on rank ", rank_, ": ", reason_of(error)})).what());
    MPI_Abort(lent_->comm, 1);
  }

  // MPI has no time-outs, so poll. Yielding lets an oversubscribed host run the rank that is awaited.
  void wait() {
    const Deadline deadline(timeout_);
    for (std::size_t i = 0, polls = 0; i < requests_.size();) {
      int done = 0;
      check_mpi(MPI_Test(&requests_[i], &done, MPI_STATUS_IGNORE), "MPI_Test");
      if (done != 0) {
        ++i;
      } else if (++polls > 64) {
        if (deadline.passed()) deadline.expire(peers_[i] == everyone ? "the other ranks" : text({"rank ", peers_[i]}));
        std::this_thread::yield();
      }
    }
  }

  OwningProcess owner_;
  Timeout timeout_;
  std::unique_ptr<Lent> lent_ = std::make_unique<Lent>();
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace detail

/// Borrows the trainer's communicator. The trainer initialises and finalises MPI; a mesh may outlive that.
class Mpi {
 public:
  using device = Cpu;

  /// Collective over `communicator`.
  explicit Mpi(MPI_Comm communicator, Timeout timeout = default_timeout)
      : link_(std::make_shared<detail::MpiLink>(communicator, timeout)) {}

  /// All ranks that the launcher started. If MPI is not running, this starts it, and ends it when the program exits.
  /// Throws `Error` where MPI would silently make each process a group of one. Collective.
  static Mpi from_launcher(Timeout timeout = default_timeout) {
    const Launch launch = current_launch();
    detail::start_mpi();
    Mpi world(MPI_COMM_WORLD, timeout);
    if (world.size() != launch.size) {
      detail::fail({launch.launcher, " started ", launch.size, " ranks, but MPI sees ", world.size(),
                    "; use the mpirun of the MPI that this program was linked with"});
    }
    return world;
  }

  [[nodiscard]] int rank() const { return link_->rank(); }
  [[nodiscard]] int size() const { return link_->size(); }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) { link_->exchange(sends, receives); }
  void all_gather(const void* mine, void* all, std::size_t bytes) { link_->all_gather(mine, all, bytes); }
  void announce(const char* operation) { link_->operation = operation; }

 private:
  std::shared_ptr<detail::MpiLink> link_;
};

}  // namespace shardwise
