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

/// How long a back end waits for a peer before it throws `MeshFailure`.
using Timeout = std::chrono::milliseconds;
/// The time-out of a back end that is given none.
inline constexpr Timeout default_timeout = std::chrono::minutes(10);

/// One outgoing message of a back end's `exchange`.
struct Send {
  int peer;           ///< The rank that receives it.
  const void* data;   ///< Its first byte.
  std::size_t bytes;  ///< Its length.
};

/// One incoming message of a back end's `exchange`.
struct Receive {
  int peer;           ///< The rank that sends it.
  void* data;         ///< Where to write it.
  std::size_t bytes;  ///< Its length, which is the sender's too.
};

/// The optional last argument of a back end's `exchange`.
struct ExchangeOptions {
  /// The most bytes for one peer in an exchange whose `plan` is not 0.
  static constexpr std::size_t most_numbered_bytes = std::size_t{64} * 1024;

  /// If not 0, the number of the plan that is running. The exchange must throw if a sender gave another number.
  /// It then has at most `most_numbered_bytes` for each peer, and one peer's messages are neighbours in the lists.
  std::uint64_t plan = 0;
  /// Local work to overlap with the transfer. If it is set, the exchange must call it once, after the messages have
  /// been started and before they are awaited.
  FunctionRef<void()> meanwhile{};
};

/// A call of one of the back end's own collectives, over all its ranks.
struct NativeCollective {
  /// The collectives that a back end may offer.
  enum class Kind : std::uint8_t {
    all_gather,      ///< Each rank gets the parts of all ranks.
    all_to_all,      ///< Each rank sends another part to each rank.
    reduce_scatter,  ///< Each rank gets one part of the sum.
    all_reduce       ///< Each rank gets the whole sum.
  };

  /// The limit of `size_class`, in bytes.
  static constexpr std::size_t largest_size_class = std::size_t{32} << 20;

  /// Which collective to run.
  Kind kind = Kind::all_gather;
  /// The length of one rank's part. For an all-reduce, that is the whole buffer.
  std::size_t bytes = 0;
  /// The element type that a reduce-scatter or an all-reduce sums: f32 or f64.
  DType type = DType::f32;
  /// This rank's input. An all-gather's may be this rank's part of its output. Otherwise the two do not overlap.
  const void* in = nullptr;
  /// This rank's output.
  void* out = nullptr;

  /// Returns `bytes * ranks` rounded down to a power of two, and at most `largest_size_class`. NCCL picks an algorithm
  /// by size, and connects each on its first use. Calls of one kind and one size class are taken to use the same one.
  [[nodiscard]] std::uint64_t size_class(int ranks) const {
    return std::uint64_t{1} << detail::top_bit(detail::smaller(bytes * ranks, largest_size_class) | 1);
  }

  /// Returns whether this is a reduce-scatter or an all-reduce.
  [[nodiscard]] bool sums() const { return kind == Kind::reduce_scatter || kind == Kind::all_reduce; }
};

/// `B` can carry a mesh's messages. Its `exchange` starts all its messages at once and returns when they are done; only
/// the ranks at their other ends take part. Messages between two ranks match in order and agree in size. None is empty
/// or goes to the sender. It throws if a peer is lost or time runs out. docs/backends.md lists the optional members.
template <class B>
concept Backend =
    std::move_constructible<B> && requires(B backend, std::span<const Send> sends, std::span<const Receive> receives) {
      typename B::device;
      { backend.rank() } -> std::convertible_to<int>;
      { backend.size() } -> std::convertible_to<int>;
      backend.exchange(sends, receives);
    };

/// `B` is a `Backend` whose messages are in host memory.
template <class B>
concept HostBackend = Backend<B> && std::same_as<typename B::device, Cpu>;

/// `B` is a `Backend` whose messages are in device memory and are only enqueued on `stream()`. `wait()` blocks until
/// that stream is done, `drain()` does so only if messages are pending, `select(gpu)` swaps the current GPU, and
/// `staged()` gives a host back end that carries small host messages over the same communicator. An optional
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
