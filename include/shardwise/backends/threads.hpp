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

namespace shardwise {
namespace detail {

/// Senders post their buffers and receivers copy straight out of them, so nothing is copied twice.
class PostOffice {
 public:
  PostOffice(int size, Timeout timeout) : timeout_(checked_timeout(timeout)), desks_(size) {}

  [[nodiscard]] int size() const { return static_cast<int>(desks_.size()); }

  void exchange(int rank, std::span<const Send> sends, std::span<const Receive> receives) {
    const Deadline deadline(timeout_);
    Desk& desk = desks_[rank];
    std::unique_lock lock(mutex_);
    if (desk.gone) fail<MeshFailure>({"an earlier failure ended this group of threads"});
    if (std::exchange(desk.busy, true)) fail<MeshFailure>({"two threads used one rank's sw::Threads at once"});
    desk.taken.assign(sends.size(), 0);
    desk.received.assign(receives.size(), 0);
    desk.sends = sends;
    desk.undelivered = sends.size();
    for (const Send& send : sends) wake(send.peer);
    try {
      for (std::size_t missing = receives.size(); missing > 0 || desk.undelivered > 0;) {
        const unsigned seen = desk.news.load();
        missing -= collect(lock, rank, receives);
        if (missing > 0 || desk.undelivered > 0) await_news(lock, rank, receives, seen, deadline);
      }
    } catch (...) {
      // A peer may be copying from this rank's buffers, which are about to go away.
      desk.sends = {};
      while (desk.readers > 0) desk.changed.wait(lock);
      desk.busy = false;
      throw;
    }
    desk.sends = {};
    desk.busy = false;
  }

  /// Peers that wait for this rank fail at once.
  void leave(int rank) {
    const std::lock_guard lock(mutex_);
    desks_[rank].gone = true;
    for (int peer = 0; peer < size(); ++peer) wake(peer);
  }

 private:
  struct Desk {
    std::span<const Send> sends;
    Array<char> taken;
    Array<char> received;
    std::size_t undelivered = 0;
    int readers = 0;
    bool gone = false;
    bool busy = false;
    std::atomic<unsigned> news{0};
    std::condition_variable changed;
  };

  void wake(int rank) {
    ++desks_[rank].news;
    desks_[rank].changed.notify_one();
  }

  /// Copies what has been posted for this rank, and returns how many messages that was.
  std::size_t collect(std::unique_lock<std::mutex>& lock, int rank, std::span<const Receive> receives) {
    std::size_t collected = 0;
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (desks_[rank].received[i] != 0) continue;
      Desk& sender = desks_[receives[i].peer];
      std::size_t at = 0;
      while (at < sender.sends.size() && (sender.sends[at].peer != rank || sender.taken[at] != 0)) ++at;
      if (at == sender.sends.size() || awaits_earlier(rank, receives, i)) continue;
      const Send send = sender.sends[at];
      if (send.bytes != receives[i].bytes) {
        fail<MeshFailure>({"rank ", receives[i].peer, " sent ", send.bytes, " bytes, not ", receives[i].bytes});
      }
      sender.taken[at] = desks_[rank].received[i] = 1;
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
      if (receives[i].peer == receives[index].peer && desks_[rank].received[i] == 0) return true;
    }
    return false;
  }

  void await_news(std::unique_lock<std::mutex>& lock, int rank, std::span<const Receive> receives, unsigned seen,
                  const Deadline& deadline) {
    Desk& desk = desks_[rank];
    if (desk.news.load() != seen) return;
    int awaited = -1;
    const auto note = [&](int peer) {
      if (desks_[peer].gone) fail<MeshFailure>({"rank ", peer, " has left"});
      awaited = peer;
    };
    for (std::size_t i = 0; i < desk.sends.size(); ++i) {
      if (desk.taken[i] == 0) note(desk.sends[i].peer);
    }
    for (std::size_t i = 0; i < receives.size(); ++i) {
      if (desk.received[i] == 0) note(receives[i].peer);
    }
    if (awaited >= 0 && deadline.passed()) deadline.expire(text({"rank ", awaited}));
    // Peers are usually microseconds away, and waking a sleeping thread takes longer than that.
    lock.unlock();
    for (int spin = 0; spin < 200 && desk.news.load() == seen; ++spin) std::this_thread::yield();
    lock.lock();
    if (desk.news.load() == seen) desk.changed.wait_until(lock, deadline.end());
  }

  Timeout timeout_;
  std::mutex mutex_;
  std::vector<Desk> desks_;
};

}  // namespace detail

/// One rank's end of a group of threads. `run_ranks` hands these out.
class Threads {
 public:
  using device = Cpu;

  Threads(std::shared_ptr<detail::PostOffice> office, int rank) : office_(std::move(office)), rank_(rank) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return office_->size(); }

  void exchange(std::span<const Send> sends, std::span<const Receive> receives) {
    office_->exchange(rank_, sends, receives);
  }

  void abort() { office_->leave(rank_); }

 private:
  std::shared_ptr<detail::PostOffice> office_;
  int rank_;
};

/// Calls `body(Threads)` once for each of `ranks` ranks, each on its own thread, and waits for all.
/// If any throws, the ranks that wait for it fail too, and the exception that started it is rethrown.
template <class Body>
void run_ranks(int ranks, Body&& body, Timeout timeout = default_timeout) {
  if (ranks < 1) detail::fail({"run_ranks needs at least one rank, but got ", ranks});
  const auto office = std::make_shared<detail::PostOffice>(ranks, timeout);
  std::exception_ptr first;
  std::atomic_flag failed;
  const auto keep_first = [&] {
    if (!failed.test_and_set()) first = std::current_exception();
  };
  const auto run_rank = [&](int rank) {
    try {
      body(Threads(office, rank));
    } catch (...) {
      keep_first();
    }
    office->leave(rank);
  };
  std::vector<std::thread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    try {
      threads[rank] = std::thread(run_rank, rank);
    } catch (...) {
      keep_first();
      office->leave(rank);
    }
  }
  for (std::thread& thread : threads) {
    if (thread.joinable()) thread.join();
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace shardwise
