// Runs started work in order, a step at a time: on a thread of its own if it has one, and on any thread that waits.
#pragma once

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

#include "../core/grid.hpp"

namespace shardwise::detail {

class WorkQueue {
 public:
  class Work {
   public:
    /// Takes one step, and returns whether that was the last.
    virtual bool advance(const Cores& cores) = 0;

   protected:
    ~Work() = default;

   private:
    friend WorkQueue;
    Work* next_ = nullptr;
    bool queued_ = false;
    bool failed_ = false;
  };

  WorkQueue() = default;
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  ~WorkQueue() {
    if (!thread_.joinable()) return;
    std::unique_lock lock(mutex_);
    stopping_ = true;
    work_arrived_.notify_one();
    lock.unlock();
    thread_.join();
  }

  void start_thread() {
    if (!thread_.joinable()) thread_ = std::thread([this] { serve(); });
  }

  /// Waking the thread takes longer than a small move does. So work that is not `urgent` stays in the queue until
  /// its owner waits for it or the thread next looks, which is within a millisecond.
  void push(Work& work, bool urgent) {
    const std::lock_guard lock(mutex_);
    work.next_ = nullptr;
    work.queued_ = true;
    (first_ == nullptr ? first_ : last_->next_) = &work;
    last_ = &work;
    if (urgent || idle_looks_ >= most_idle_looks) work_arrived_.notify_one();
    idle_looks_ = 0;
  }

  /// Returns once `work` has left the queue. Throws if it, or work before it, has failed.
  void finish(const Work& work, const Cores& cores) {
    std::unique_lock lock(mutex_);
    advance_while(lock, cores, [&] { return work.queued_; });
    if (work.failed_) std::rethrow_exception(failure_);
  }

  void finish_all(const Cores& cores) {
    std::unique_lock lock(mutex_);
    advance_while(lock, cores, [&] { return first_ != nullptr; });
    if (failure_) std::rethrow_exception(failure_);
  }

  /// If `work` is still in the queue, this waits for the step that is under way, and drops all others.
  void withdraw(const Work& work) noexcept {
    std::unique_lock lock(mutex_);
    if (!work.queued_) return;
    if (!failure_) failure_ = std::make_exception_ptr(MeshFailure("an earlier failure cancelled this plan"));
    advance_while(lock, {}, [&] { return first_ != nullptr; });
  }

 private:
  static constexpr int most_idle_looks = 100;

  /// A caller that waits takes over from the thread, since only it may use the trainer's OpenMP team.
  template <class Condition>
  void advance_while(std::unique_lock<std::mutex>& lock, const Cores& cores, Condition condition) {
    caller_waits_ = true;
    while (condition()) busy_ ? step_ended_.wait(lock) : advance_first(lock, cores);
    caller_waits_ = false;
    if (first_ != nullptr) work_arrived_.notify_one();
  }

  void advance_first(std::unique_lock<std::mutex>& lock, const Cores& cores) {
    Work& work = *first_;
    bool done = true;
    if (!failure_) {
      std::exception_ptr thrown;
      busy_ = true;
      lock.unlock();
      try {
        done = work.advance(cores);
      } catch (...) {
        thrown = std::current_exception();
      }
      lock.lock();
      busy_ = false;
      if (thrown) failure_ = thrown;
    }
    if (!done) return;
    first_ = work.next_;
    work.queued_ = false;
    work.failed_ = static_cast<bool>(failure_);
  }

  void serve() {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      if (first_ != nullptr && !caller_waits_) {
        advance_first(lock, {.chosen = 1});
        step_ended_.notify_one();
      } else if (++idle_looks_ < most_idle_looks) {
        work_arrived_.wait_for(lock, std::chrono::milliseconds(1));
      } else {
        work_arrived_.wait(lock);
      }
    }
  }

  std::mutex mutex_;
  std::condition_variable work_arrived_;
  std::condition_variable step_ended_;
  Work* first_ = nullptr;
  Work* last_ = nullptr;
  std::exception_ptr failure_;
  int idle_looks_ = 0;
  bool busy_ = false;  // a step is under way
  bool caller_waits_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardwise::detail
