// What a back end is: something that moves bytes between ranks.
#pragma once

#include <chrono>
#include <concepts>
#include <cstddef>
#include <span>

#include "../core/device.hpp"
#include "../core/error.hpp"

namespace shardwise {

using Timeout = std::chrono::milliseconds;
inline constexpr Timeout default_timeout = std::chrono::minutes(10);

struct Send {
  int peer;
  const void* data;
  std::size_t bytes;
};

struct Receive {
  int peer;
  void* data;
  std::size_t bytes;
};

/// `exchange` starts all its messages at once and returns when they are done; only the ranks at their other ends
/// take part. Messages between two ranks match in order and agree in size. None is empty or goes to the sender.
/// It throws if a peer is lost or time runs out. Optional members:
///  - `all_gather(const void* mine, void* all, size_t bytes)`: a native collective, `bytes` from each rank;
///  - `round_bytes()`: the longest message that bulk data should be cut into, the same on all ranks;
///  - `announce(const char* operation)`: told the name of each call, for messages of its own;
///  - `abort()`: called when the mesh ends, so that peers need not wait for their time-out.
template <class B>
concept Backend =
    std::move_constructible<B> && requires(B backend, std::span<const Send> sends, std::span<const Receive> receives) {
      typename B::device;
      { backend.rank() } -> std::convertible_to<int>;
      { backend.size() } -> std::convertible_to<int>;
      backend.exchange(sends, receives);
    };

template <class B>
concept HostBackend = Backend<B> && std::same_as<typename B::device, Cpu>;

/// Its messages are in device memory and are only enqueued on `stream()`. `wait()` blocks until that stream is
/// done, `drain()` does so only if messages are pending, `select(gpu)` swaps the current GPU, and `staged()` gives a
/// host back end that carries small host messages over the same communicator. An optional
/// `wait_for(cudaEvent_t)` waits for an event within the time-out.
template <class B>
concept CudaBackend = Backend<B> && std::same_as<typename B::device, Cuda> &&
                      requires(B backend, const void* mine, void* all, std::size_t bytes) {
                        backend.all_gather(mine, all, bytes);
                        backend.wait();
                        backend.drain();
                        { backend.select(0) } -> std::convertible_to<int>;
                        backend.abort();
                        { backend.stream() } -> std::convertible_to<CudaStream>;
                        { backend.gpu() } -> std::convertible_to<int>;
                        { backend.locate(mine) } -> std::same_as<detail::MemoryLocation>;
                        { backend.staged() } -> HostBackend;
                      };

namespace detail {

/// Refuses a time-out that is not positive, and shortens one so long that adding it to a clock would overflow.
inline Timeout checked_timeout(Timeout timeout) {
  if (timeout.count() <= 0) fail({"a time-out must be positive, but it is ", timeout.count(), " ms"});
  constexpr Timeout year = std::chrono::hours(24 * 365);
  return timeout < year ? timeout : year;
}

class Deadline {
 public:
  explicit Deadline(Timeout timeout) : timeout_(timeout), end_(std::chrono::steady_clock::now() + timeout) {}

  [[nodiscard]] bool passed() const { return std::chrono::steady_clock::now() >= end_; }
  [[nodiscard]] std::chrono::steady_clock::time_point end() const { return end_; }

  /// At least a millisecond, since libraries give zero a meaning of their own.
  [[nodiscard]] Timeout remaining() const {
    const auto left = std::chrono::ceil<Timeout>(end_ - std::chrono::steady_clock::now());
    return left.count() > 0 ? left : Timeout(1);
  }

  [[noreturn]] void expire(std::string_view awaited) const {
    fail<MeshFailure>({"timed out after ", timeout_.count(), " ms waiting for ", awaited});
  }

 private:
  Timeout timeout_;
  std::chrono::steady_clock::time_point end_;
};

}  // namespace detail
}  // namespace shardwise
