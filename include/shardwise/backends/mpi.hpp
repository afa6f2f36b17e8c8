// The MPI back end.
#pragma once

#include <atomic>
#include <climits>
#include <cstddef>
#include <cstdio>
#include <cstring>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "../core/bits.hpp"
#include "launcher.hpp"
#include "mpi_windows.hpp"

namespace shardwise {
namespace detail {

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
    complete(false, [&] { check_mpi(MPI_Comm_idup(parent, &own_->comm, next_request(everyone)), "MPI_Comm_idup"); });
    describe();
  }

  /// Collective over `members` alone. MPI has no form of this that could be timed out, but they have just agreed on it.
  MpiLink(MpiLink& parent, std::span<const int> members) : timeout_(parent.timeout_), is_subgroup_(true) {
    parent.run(false, [&] {
      FinalizeGuard::install();
      MPI_Group all = MPI_GROUP_NULL;
      MPI_Group some = MPI_GROUP_NULL;
      check_mpi(MPI_Comm_group(parent.own_->comm, &all), "MPI_Comm_group");
      check_mpi(MPI_Group_incl(all, static_cast<int>(members.size()), members.data(), &some), "MPI_Group_incl");
      check_mpi(MPI_Comm_create_group(parent.own_->comm, some, subgroup_tag, &own_->comm), "MPI_Comm_create_group");
      MPI_Group_free(&some);
      MPI_Group_free(&all);
      describe();
    });
  }

  MpiLink(const MpiLink&) = delete;
  MpiLink& operator=(const MpiLink&) = delete;

  ~MpiLink() {
    if (!owner_.is_this_one()) return;
    const MpiAccess access;
    // After an abort a peer's message may still come, which a later communicator must not get.
    if (own_ && access.granted() && !is_aborted_) MPI_Comm_free(&own_->comm);
  }

  const char* operation = "an exchange";

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// Ends a wait for small messages on a subgroup, from any thread. MPI cannot call off a large one.
  void abort() { is_aborted_ = is_subgroup_; }

  /// A plan's number travels as the tag.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options) {
    std::size_t total = 0;
    for (const Receive& receive : receives) total += receive.bytes;
    for (const Send& send : sends) total += send.bytes;
    const bool direct = total > most_copied_bytes;
    run(direct, [&] {
      tag_ = options.plan == 0 ? 0 : 1 + static_cast<int>(options.plan % (subgroup_tag - 1));
      std::byte* slot = direct ? nullptr : own_bytes(total);
      for (const Receive& receive : receives) {
        auto* to = static_cast<std::byte*>(direct ? receive.data : std::exchange(slot, slot + receive.bytes));
        for_each_piece(receive.bytes, [&](std::size_t at, int count) {
          check_mpi(MPI_Irecv(to + at, count, MPI_BYTE, receive.peer, tag_ == 0 ? 0 : MPI_ANY_TAG, own_->comm,
                              next_request(receive.peer)),
                    "MPI_Irecv");
        });
      }
      numbered_receives_ = tag_ == 0 ? 0 : requests_.size();
      for (const Send& send : sends) {
        const auto* from = static_cast<const std::byte*>(
            direct ? send.data : std::memcpy(std::exchange(slot, slot + send.bytes), send.data, send.bytes));
        for_each_piece(send.bytes, [&](std::size_t at, int count) {
          check_mpi(MPI_Isend(from + at, count, MPI_BYTE, send.peer, tag_, own_->comm, next_request(send.peer)),
                    "MPI_Isend");
        });
      }
      if (options.meanwhile) options.meanwhile();
    });
    if (direct) return;
    const std::byte* slot = own_->bytes.data();
    for (const Receive& receive : receives)
      std::memcpy(receive.data, std::exchange(slot, slot + receive.bytes), receive.bytes);
  }

  void run(const NativeCollective& call) {
    const std::size_t in_bytes =
        call.bytes * (call.kind == Kind::all_gather || call.kind == Kind::all_reduce ? 1 : size_);
    const std::size_t out_bytes = call.bytes * (call.sums() ? 1 : size_);
    if (in_bytes + out_bytes > most_copied_bytes) return run(true, [&] { start(call); });
    run_on_copies(call, in_bytes, out_bytes);
  }

  void all_gather(const void* mine, void* all, std::size_t bytes) {
    run_on_copies({.kind = Kind::all_gather, .bytes = bytes, .in = mine, .out = all}, bytes, bytes * size_);
  }

  /// MPI has no form of this that could be timed out, but the ranks have just agreed on it.
  SHARDWISE_COLD std::shared_ptr<std::byte> shared_memory(std::size_t bytes) {
    std::shared_ptr<std::byte> memory;
    const auto hash_of_all = [this](std::uint64_t mine) {
      std::vector<std::uint64_t> all(size_);
      check_mpi(MPI_Allgather(&mine, 1, MPI_UINT64_T, all.data(), 1, MPI_UINT64_T, own_->comm), "MPI_Allgather");
      std::uint64_t hash = 0;
      for (const std::uint64_t number : all) hash = mix(hash, number);
      return hash;
    };
    run(false, [&] { memory = MpiWindows::take(own_->comm, bytes, hash_of_all); });
    return memory;
  }

 private:
  using Kind = NativeCollective::Kind;
  static constexpr int subgroup_tag = 32767;  // the largest that every MPI allows
  static constexpr int everyone = -1;
  static constexpr std::size_t most_copied_bytes = std::size_t{128} * 1024;

  /// Memory that MPI may touch while a request is pending. A collective cannot be cancelled and a send may not
  /// be, so small messages pass through here, and after a failure it is abandoned where a late peer can do no harm.
  struct OwnMemory {
    MPI_Comm comm = MPI_COMM_NULL;
    std::vector<std::byte> bytes;
  };

  void describe() {
    check_mpi(MPI_Comm_set_errhandler(own_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check_mpi(MPI_Comm_rank(own_->comm, &rank_), "MPI_Comm_rank");
    check_mpi(MPI_Comm_size(own_->comm, &size_), "MPI_Comm_size");
  }

  void run_on_copies(const NativeCollective& call, std::size_t in_bytes, std::size_t out_bytes) {
    run(false, [&] {
      std::byte* out = own_bytes(out_bytes + in_bytes);
      std::byte* in = out + (call.kind == Kind::all_gather ? call.bytes * rank_ : out_bytes);
      start({call.kind, call.bytes, call.type, std::memcpy(in, call.in, in_bytes), out});
    });
    std::memcpy(call.out, own_->bytes.data(), out_bytes);
  }

  void start(const NativeCollective& call) {
    const int count = count_of(call.sums() ? call.bytes / size_of(call.type) : call.bytes);
    const auto type = call.type == DType::f64 ? MPI_DOUBLE : MPI_FLOAT;
    const bool in_place = call.in == static_cast<std::byte*>(call.out) + call.bytes * rank_;
    MPI_Request* request = next_request(everyone);
    switch (call.kind) {
      case Kind::all_gather:
        return check_mpi(MPI_Iallgather(in_place ? MPI_IN_PLACE : call.in, count, MPI_BYTE, call.out, count, MPI_BYTE,
                                        own_->comm, request),
                         "MPI_Iallgather");
      case Kind::all_to_all:
        return check_mpi(MPI_Ialltoall(call.in, count, MPI_BYTE, call.out, count, MPI_BYTE, own_->comm, request),
                         "MPI_Ialltoall");
      case Kind::reduce_scatter:
        return check_mpi(MPI_Ireduce_scatter_block(call.in, call.out, count, type, MPI_SUM, own_->comm, request),
                         "MPI_Ireduce_scatter_block");
      case Kind::all_reduce:
        return check_mpi(MPI_Iallreduce(call.in, call.out, count, type, MPI_SUM, own_->comm, request),
                         "MPI_Iallreduce");
    }
  }

  static int count_of(std::size_t bytes) {
    if (bytes > INT_MAX) fail({"one MPI message holds at most ", INT_MAX, " bytes, but this one has ", bytes});
    return static_cast<int>(bytes);
  }

  /// MPIs send up to about 4 kB at once, and anything longer only after a handshake. A few short pieces are quicker
  /// than that. Calls `post(offset, length)` for each piece of a message.
  template <class Post>
  static void for_each_piece(std::size_t bytes, Post post) {
    constexpr std::size_t eager_bytes = 3968;
    const std::size_t piece = bytes <= 5 * eager_bytes ? eager_bytes : bytes;
    for (std::size_t at = 0; at < bytes; at += piece) post(at, count_of(smaller(piece, bytes - at)));
  }

  std::byte* own_bytes(std::size_t bytes) {
    if (own_->bytes.size() < bytes) own_->bytes.resize(bytes);
    return own_->bytes.data();
  }

  MPI_Request* next_request(int peer) {
    peers_.push_back(peer);
    return &requests_.emplace_back(MPI_REQUEST_NULL);
  }

  template <class Start>
  void run(bool direct, Start start) {
    if (!owner_.is_this_one()) fail<MeshFailure>({"a forked child cannot use its parent's MPI back end"});
    if (!own_) fail<MeshFailure>({"an earlier failure ended this MPI back end"});
    const MpiAccess access;
    access.require();
    complete(direct, start);
  }

  template <class Start>
  void complete(bool direct, Start start) {
    requests_.clear();
    peers_.clear();
    numbered_receives_ = 0;
    try {
      start();
      wait(!direct);
    } catch (const std::exception& error) {
      if (direct) end_job(error);
      if (!is_aborted_) mpi_has_failed = true;
      [[maybe_unused]] const OwnMemory* abandoned = own_.release();
      throw;
    }
  }

  /// MPI may still write to the caller's memory, so there is no safe way to return.
  void end_job(const std::exception& error) const {
    std::fprintf(stderr, "%s\n", Error(text({operation, " failed on rank ", rank_, ": ", reason_of(error)})).what());
    MPI_Abort(own_->comm, 1);
  }

  // MPI has no time-outs, so poll. Yielding lets an oversubscribed host run the rank that is awaited.
  void wait(bool may_be_aborted) {
    const Deadline deadline(timeout_);
    for (std::size_t i = 0, polls = 0; i < requests_.size();) {
      int done = 0;
      MPI_Status status;
      status.MPI_TAG = tag_;
      const int code = MPI_Test(&requests_[i], &done, &status);
      // This comes first, since another plan's message may also be too long.
      if (i < numbered_receives_ && (done != 0 || code != MPI_SUCCESS) && status.MPI_TAG != tag_)
        fail_on_other_plan(peers_[i]);
      check_mpi(code, "MPI_Test");
      if (done != 0) {
        ++i;
      } else if (++polls > 64) {
        if (FinalizeGuard::is_finalizing) fail<MeshFailure>({"MPI has been finalized; wait for all plans before that"});
        if (may_be_aborted && is_aborted_) fail<MeshFailure>({"this MPI communicator was aborted"});
        if (deadline.passed()) deadline.expire(peers_[i] == everyone ? "the other ranks" : text({"rank ", peers_[i]}));
        std::this_thread::yield();
      }
    }
  }

  OwningProcess owner_;
  Timeout timeout_;
  bool is_subgroup_ = false;
  std::atomic<bool> is_aborted_ = false;
  std::unique_ptr<OwnMemory> own_ = std::make_unique<OwnMemory>();
  std::vector<MPI_Request> requests_;
  std::vector<int> peers_;
  int tag_ = 0;
  std::size_t numbered_receives_ = 0;  // the first of the requests
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace detail

/// A back end that carries host memory over the trainer's MPI communicator. The trainer initialises and finalises MPI;
/// a mesh may outlive that.
class Mpi {
 public:
  /// It carries host memory.
  using device = Cpu;

  /// Borrows `communicator`. `timeout` bounds each wait for a peer. Collective over `communicator`.
  explicit Mpi(MPI_Comm communicator, Timeout timeout = default_timeout)
      : link_(std::make_shared<detail::MpiLink>(communicator, timeout)) {}

  /// Returns a back end over all ranks that the launcher started. If MPI is not running, this starts it, and ends it
  /// when the program exits. Collective. Throws `Error` as `current_launch` does, or if MPI sees another number of
  /// ranks than the launcher started.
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

  /// Returns this rank's number, from 0.
  [[nodiscard]] int rank() const { return link_->rank(); }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return link_->size(); }

  /// Starts all these messages at once, and returns when they are done. Throws `MeshFailure` if a peer is lost or the
  /// time-out passes.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    link_->exchange(sends, receives, options);
  }

  /// Gathers the `bytes` bytes at each rank's `mine` into `all`, in rank order. Collective.
  void all_gather(const void* mine, void* all, std::size_t bytes) { link_->all_gather(mine, all, bytes); }

  /// Returns whether `run` takes `call`: any sum and, among three or more ranks, an all-gather or an all-to-all of
  /// parts up to 64 KiB. Between two ranks, an exchange is the same one message with less around it. An all-to-all pads
  /// its parts to one length, which pays only while they are short.
  [[nodiscard]] bool offers(const NativeCollective& call) const {
    return call.sums() || (size() > 2 && (call.kind == NativeCollective::Kind::all_gather || call.bytes <= 1 << 16));
  }

  /// Runs `call`, which `offers` must have accepted, with MPI's own collective. Collective.
  void run(const NativeCollective& call) { link_->run(call); }

  /// Returns a back end over the ranks `members`, with a new communicator. Collective over those ranks, which must be
  /// in ascending order.
  Mpi subgroup(std::span<const int> members) { return Mpi(std::make_shared<detail::MpiLink>(*link_, members)); }

  /// Returns a block of `bytes` bytes that all ranks can address, or null on all of them if they cannot share memory.
  /// Collective.
  std::shared_ptr<std::byte> shared_memory(std::size_t bytes) { return link_->shared_memory(bytes); }

  /// Returns whether MPI runs with `MPI_THREAD_MULTIPLE`, so that a thread of the library's may use a subgroup.
  [[nodiscard]] static bool allows_threads() {
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    return level == MPI_THREAD_MULTIPLE;
  }

  /// Makes a subgroup stop waiting for its peers. It has no effect on a back end that is not a subgroup.
  void abort() { link_->abort(); }
  /// Records the name of the call that follows, for error messages.
  void announce(const char* operation) { link_->operation = operation; }

 private:
  explicit Mpi(std::shared_ptr<detail::MpiLink> link) : link_(std::move(link)) {}

  std::shared_ptr<detail::MpiLink> link_;
};

}  // namespace shardwise
