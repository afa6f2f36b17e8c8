// Ranks as threads of one process: the back end that needs nothing installed.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "../comm/backend.hpp"
#include "../core/array.hpp"
#include "../core/factory.hpp"
#include "../core/storage.hpp"

namespace shardwise {
namespace detail {

/// Senders post their buffers and receivers copy straight out of them, so nothing is copied twice.
class ThreadGroup {
 public:
  SHARDWISE_COLD ThreadGroup(int size, Timeout timeout) : timeout_(checked_timeout(timeout)), ranks_(size) {}

  [[nodiscard]] int size() const { return static_cast<int>(ranks_.size()); }

  void exchange(int rank, std::span<const Send> sends, std::span<const Receive> receives,
                const ExchangeOptions& options) {
    const Deadline deadline(timeout_);
    RankState& mine = ranks_[rank];
    std::unique_lock lock(mutex_);
    if (mine.gone) fail<MeshFailure>({"an earlier failure ended this group of threads"});
    if (std::exchange(mine.busy, true)) fail<MeshFailure>({"two threads used one rank's sw::Threads at once"});
    mine.taken.assign(sends.size(), 0);
    mine.received.assign(receives.size(), 0);
    mine.sends = sends;
    mine.plan = options.plan;
    mine.undelivered = sends.size();
    for (const Send& send : sends) wake(send.peer);
    try {
      if (options.meanwhile) {
        lock.unlock();
        options.meanwhile();
        lock.lock();
      }
      for (std::size_t missing = receives.size(); missing > 0 || mine.undelivered > 0;) {
        const unsigned seen = mine.changes.load();
        missing -= collect(lock, rank, receives);
        if (missing > 0 || mine.undelivered > 0) await_change(lock, rank, receives, seen, deadline);
      }
    } catch (...) {
      if (!lock.owns_lock()) lock.lock();
      // A peer may be copying from this rank's buffers, which are about to go away.
      mine.sends = {};
      while (mine.readers > 0) mine.changed.wait(lock);
      mine.busy = false;
      throw;
    }
    mine.sends = {};
    mine.busy = false;
  }

  /// Peers that wait for this rank fail at once.
  SHARDWISE_COLD void leave(int rank) {
    const std::lock_guard lock(mutex_);
    ranks_[rank].gone = true;
    for (int peer = 0; peer < size(); ++peer) wake(peer);
    for (const Subgroup& subgroup : subgroups_) subgroup.leave(rank);
  }

  /// One member calls this, and tells the others the index that it returns.
  SHARDWISE_COLD std::size_t add_subgroup(std::span<const int> members) {
    const std::lock_guard lock(mutex_);
    const Subgroup& added = subgroups_.emplace_back(
        Subgroup{std::make_shared<ThreadGroup>(members.size(), timeout_), {members.begin(), members.end()}});
    for (const int member : members) {
      if (ranks_[member].gone) added.leave(member);
    }
    return subgroups_.size() - 1;
  }

  std::shared_ptr<ThreadGroup> subgroup(std::size_t index) {
    const std::lock_guard lock(mutex_);
    return subgroups_[index].group;
  }

  /// Each rank's n-th call returns the same block. The first rank to ask allocates it.
  SHARDWISE_COLD std::shared_ptr<std::byte> shared_memory(int rank, std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    const std::size_t number = ranks_[rank].shared_blocks++;
    if (number == shared_blocks_.size()) shared_blocks_.push_back({allocate_on_host(bytes), size()});
    SharedBlock& block = shared_blocks_[number];
    return std::static_pointer_cast<std::byte>(--block.ranks_left > 0 ? block.memory : std::exchange(block.memory, {}));
  }

 private:
  struct SharedBlock {
    std::shared_ptr<void> memory;
    int ranks_left;  // that have not asked for it yet
  };

  struct Subgroup {
    std::shared_ptr<ThreadGroup> group;
    std::vector<int> members;

    void leave(int rank) const {
      const int index = index_among(members, rank);
      if (members[index] == rank) group->leave(index);
    }
  };

  struct RankState {
    std::span<const Send> sends;
    std::uint64_t plan = 0;
    Array<char> taken;
    Array<char> received;
    std::size_t undelivered = 0;
    std::size_t shared_blocks = 0;
    int readers = 0;
    bool gone = false;
    bool busy = false;
    std::atomic<unsigned> changes{0};
    std::condition_variable changed;
  };

  void wake(int rank) {
    ++ranks_[rank].changes;
    ranks_[rank].changed.notify_one();
  }

  /// Copies what has been posted for this rank, and returns how many messages that was.
  std::size_t collect(std::unique_lock<std::mutex>& lock, int rank, std::span<const Receive> receives) {
    std::size_t collected = 0;
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (ranks_[rank].received[i] != 0) continue;
      RankState& sender = ranks_[receives[i].peer];
      std::size_t at = 0;
      while (at < sender.sends.size() && (sender.sends[at].peer != rank || sender.taken[at] != 0)) ++at;
      if (at == sender.sends.size() || awaits_earlier(rank, receives, i)) continue;
      const Send send = sender.sends[at];
      if (sender.plan != ranks_[rank].plan) fail_on_other_plan(receives[i].peer);
      if (send.bytes != receives[i].bytes) {
        fail<MeshFailure>({"rank ", receives[i].peer, " sent ", send.bytes, " bytes, not ", receives[i].bytes});
      }
      sender.taken[at] = ranks_[rank].received[i] = 1;
      ++sender.readers;
      const bool long_copy = send.bytes > 4096;
      if (long_copy) lock.unlock();
      std::memcpy(receives[i].data, send.data, send.bytes);
      if (long_copy) lock.lock();
      --sender.readers;
      --sender.undelivered;
      wake(receives[i].peer);
      ++collected;
    }
    return collected;
  }

  // A peer may post while the lock is released, and its messages must still match in order.
  [[nodiscard]] bool awaits_earlier(int rank, std::span<const Receive> receives, std::size_t index) const {
    for (std::size_t i = 0; i < index; ++i) {
      if (receives[i].peer == receives[index].peer && ranks_[rank].received[i] == 0) return true;
    }
    return false;
  }

  void await_change(std::unique_lock<std::mutex>& lock, int rank, std::span<const Receive> receives, unsigned seen,
                    const Deadline& deadline) {
    RankState& mine = ranks_[rank];
    if (mine.changes.load() != seen) return;
    if (mine.gone) fail<MeshFailure>({"an earlier failure ended this group of threads"});
    int awaited = -1;
    const auto note = [&](int peer) {
      if (ranks_[peer].gone) fail<MeshFailure>({"rank ", peer, " has left"});
      awaited = peer;
    };
    for (std::size_t i = 0; i < mine.sends.size(); ++i) {
      if (mine.taken[i] == 0) note(mine.sends[i].peer);
    }
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (mine.received[i] == 0) note(receives[i].peer);
    }
    if (awaited >= 0 && deadline.passed()) deadline.expire(text({"rank ", awaited}));
    // Peers are usually microseconds away, and waking a sleeping thread takes longer than that.
    lock.unlock();
    for (int spin = 0; spin < 200 && mine.changes.load() == seen; ++spin) std::this_thread::yield();
    lock.lock();
    if (mine.changes.load() == seen) mine.changed.wait_until(lock, deadline.end());
  }

  Timeout timeout_;
  std::mutex mutex_;
  std::vector<RankState> ranks_;
  std::vector<Subgroup> subgroups_;
  std::vector<SharedBlock> shared_blocks_;
};

}  // namespace detail

/// A back end whose ranks are threads of one process. `run_ranks` gives one to each thread.
class Threads {
 public:
  /// It carries host memory.
  using device = Cpu;

  /// Returns this rank's number, from 0.
  [[nodiscard]] int rank() const { return rank_; }
  /// Returns the number of ranks.
  [[nodiscard]] int size() const { return group_->size(); }

  /// Starts all these messages at once, and returns when they are done. Throws `MeshFailure` if a peer has left or the
  /// time-out passes.
  void exchange(std::span<const Send> sends, std::span<const Receive> receives, const ExchangeOptions& options = {}) {
    group_->exchange(rank_, sends, receives, options);
  }

  /// Returns a back end over the ranks `members`. Collective over those ranks, which must be in ascending order.
  Threads subgroup(std::span<const int> members) {
    std::size_t index = rank_ == members[0] ? group_->add_subgroup(members) : 0;
    detail::broadcast_among(*this, members, &index, sizeof index);
    return {group_->subgroup(index), detail::index_among(members, rank_)};
  }

  /// Returns a block of `bytes` bytes that all ranks can address. Collective.
  std::shared_ptr<std::byte> shared_memory(std::size_t bytes) { return group_->shared_memory(rank_, bytes); }

  /// Returns true: a thread of the library's may use a subgroup while the caller's thread uses this back end.
  [[nodiscard]] static bool allows_threads() { return true; }

  /// Leaves the group, so that ranks which wait for this one fail at once.
  void abort() { group_->leave(rank_); }

 private:
  friend detail::Factory;

  Threads(std::shared_ptr<detail::ThreadGroup> group, int rank) : group_(std::move(group)), rank_(rank) {}

  std::shared_ptr<detail::ThreadGroup> group_;
  int rank_;
};

/// Calls `body(Threads)` once for each of `ranks` ranks, each on its own thread, and waits for all.
/// If any throws, the ranks that wait for it fail too, and the exception that started it is rethrown.
template <class Body>
void run_ranks(int ranks, Body&& body, Timeout timeout = default_timeout) {
  if (ranks < 1) detail::fail({"run_ranks needs at least one rank, but got ", ranks});
  const auto group = std::make_shared<detail::ThreadGroup>(ranks, timeout);
  std::exception_ptr first;
  std::atomic_flag failed;
  const auto keep_first = [&] {
    if (!failed.test_and_set()) first = std::current_exception();
  };
  const auto run_rank = [&](int rank) {
    try {
      body(detail::Factory::make<Threads>(group, rank));
    } catch (...) {
      keep_first();
    }
    group->leave(rank);
  };
  std::vector<std::thread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    try {
      threads[rank] = std::thread(run_rank, rank);
    } catch (...) {
      keep_first();
      group->leave(rank);
    }
  }
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace shardwise
