// What a back end is: something that moves bytes between ranks.
#pragma once

#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <span>

#include "../core/device.hpp"
#include "../core/element.hpp"
#include "../core/error.hpp"
#include "../core/function_ref.hpp"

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

struct ExchangeOptions {
  static constexpr std::size_t most_numbered_bytes = std::size_t{64} * 1024;

  /// If not 0, the number of the plan that is running. The exchange must throw if a sender gave another number.
  /// It then has at most `most_numbered_bytes` for each peer, and one peer's messages are neighbours in the lists.
  std::uint64_t plan = 0;
  /// If set, it must be called once, after the messages have been started and before they are awaited.
  FunctionRef<void()> meanwhile{};
};

/// A call of one of the back end's own collectives, over all its ranks.
struct NativeCollective {
  enum class Kind : std::uint8_t { all_gather, all_to_all, reduce_scatter, all_reduce };

  /// NCCL picks an algorithm by size, and connects each on its first use. Calls of one kind and one size class are
  /// taken to use the same one. A class is a power of two of all ranks' bytes, up to this.
  static constexpr std::size_t largest_size_class = std::size_t{32} << 20;

  Kind kind = Kind::all_gather;
  /// The length of one rank's part. For an all-reduce, that is the whole buffer.
  std::size_t bytes = 0;
  /// What the two reductions sum: f32 or f64.
  DType type = DType::f32;
  /// An all-gather's input may be this rank's part of its output. Otherwise the two do not overlap.
  const void* in = nullptr;
  void* out = nullptr;

  [[nodiscard]] std::uint64_t size_class(int ranks) const {
    return std::uint64_t{1} << detail::top_bit(detail::smaller(bytes * ranks, largest_size_class) | 1);
  }

  [[nodiscard]] bool sums() const { return kind == Kind::reduce_scatter || kind == Kind::all_reduce; }
};

/// `exchange` starts all its messages at once and returns when they are done; only the ranks at their other ends
/// take part. Messages between two ranks match in order and agree in size. None is empty or goes to the sender.
/// It throws if a peer is lost or time runs out. docs/backends.md lists the optional members.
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
/// `wait_for(cudaEvent_t)` waits for an event within the time-out. Submeshes and plans need `subgroup(members)` and
/// `subgroup_on_new_stream(members)`.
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
                        { backend.locate(mine) } -> std::same_as<MemoryLocation>;
                        { backend.staged() } -> HostBackend;
                      };

namespace detail {

/// Refuses a time-out that is not positive, and shortens one so long that adding it to a clock would overflow.
inline Timeout checked_timeout(Timeout timeout) {
  if (timeout.count() <= 0) fail({"a time-out must be positive, but it is ", timeout.count(), " ms"});
  constexpr Timeout year = std::chrono::hours(24 * 365);
  return timeout < year ? timeout : year;
}

[[noreturn]] inline void fail_on_other_plan(int peer) {
  fail<MeshFailure>({"rank ", peer, " is running another plan; all ranks must start their plans in the same order"});
}

/// Gives the first member's bytes to the others, down a binary tree. `members` are ranks of the back end, ascending.
template <class B>
void broadcast_among(B& backend, std::span<const int> members, void* data, std::size_t bytes) {
  std::size_t own = 0;
  while (members[own] != backend.rank()) ++own;
  if (own > 0) {
    const Receive receive{members[(own - 1) / 2], data, bytes};
    backend.exchange({}, {&receive, 1});
  }
  for (std::size_t child = 2 * own + 1; child <= 2 * own + 2 && child < members.size(); ++child) {
    const Send send{members[child], data, bytes};
    backend.exchange({&send, 1}, {});
  }
}

/// A rank's place among ascending ranks.
inline int index_among(std::span<const int> ranks, int rank) {
  std::size_t low = 0;
  for (std::size_t high = ranks.size(); high - low > 1;)
    (ranks[(low + high) / 2] <= rank ? low : high) = (low + high) / 2;
  return static_cast<int>(low);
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
