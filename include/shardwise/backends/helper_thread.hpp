// Gives a time-out to a call that has none, by making it on another thread.
#pragma once

#include <chrono>
#include <cstdlib>
#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "../comm/backend.hpp"

namespace shardwise::detail {

/// The call must own all that it uses, since it may outlive this object.
class HelperThread {
 public:
  explicit HelperThread(std::function<void()> call) {
    std::packaged_task<void()> task(std::move(call));
    finished_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }

  HelperThread(const HelperThread&) = delete;
  HelperThread& operator=(const HelperThread&) = delete;

  /// It never waits for the call.
  ~HelperThread() {
    if (!thread_.joinable()) return;
    Unfinished& unfinished = Unfinished::all();
    const std::lock_guard lock(unfinished.mutex);
    unfinished.calls.emplace_back(std::move(thread_), finished_);
    // Handlers run in reverse order, so this one runs before those of the libraries that the call is inside.
    if (unfinished.calls.size() == 1) std::atexit(Unfinished::join_at_exit);
  }

  /// Returns whether the call ended in time, and throws what it threw.
  bool join(Timeout timeout) {
    if (finished_.wait_for(timeout) != std::future_status::ready) return false;
    thread_.join();
    finished_.get();
    return true;
  }

  [[nodiscard]] std::shared_future<void> finished() const { return finished_; }

 private:
  /// Calls that were given up on. One that is still at work must not meet the program's teardown.
  struct Unfinished {
    std::mutex mutex;
    std::vector<std::pair<std::thread, std::shared_future<void>>> calls;

    static Unfinished& all() {
      static auto& unfinished = *new Unfinished;  // static objects' destructors may still add to it
      return unfinished;
    }

    static void join_at_exit() {
      const std::lock_guard lock(all().mutex);
      const Deadline deadline(std::chrono::seconds(5));
      for (auto& [thread, finished] : std::exchange(all().calls, {}))
        finished.wait_until(deadline.end()) == std::future_status::ready ? thread.join() : thread.detach();
    }
  };

  std::thread thread_;
  std::shared_future<void> finished_;
};

}  // namespace shardwise::detail
