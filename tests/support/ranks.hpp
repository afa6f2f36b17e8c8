// Runs one test body on several ranks, over the back end that SHARDWISE_TEST_BACKEND names.
#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <shardwise/shardwise.hpp>
#include <span>
#include <string>
#include <vector>

namespace sw = shardwise;

struct dp {};
struct tp {};
struct pp {};
struct ep {};

using Floats = std::vector<float>;

struct Traffic {
  int collectives = 0;
  int exchanges = 0;
  int native_calls = 0;
  std::size_t bytes_received = 0;
  std::size_t largest_message = 0;
};

struct BackendFeatures {
  bool shared_memory = true;
  bool subgroups = true;
};

/// A user-written back end that wraps any other and counts its traffic. With it each test is compiled once.
class TestBackend {
 public:
  using device = sw::Cpu;

  /// What it passes on to the calling thread, of the members that a back end may lack.
  static inline thread_local BackendFeatures features;

  static TestBackend over(sw::AnyHostBackend backend) { return TestBackend(std::move(backend)); }

  [[nodiscard]] int rank() const { return inner_.rank(); }
  [[nodiscard]] int size() const { return inner_.size(); }
  void exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives,
                const sw::ExchangeOptions& options = {});
  void all_gather(const void* mine, void* all, std::size_t bytes);
  [[nodiscard]] bool offers(const sw::NativeCollective& call) const { return inner_.offers(call); }
  void run(const sw::NativeCollective& call);
  [[nodiscard]] bool allows_threads() const { return inner_.allows_threads(); }
  void abort() { inner_.abort(); }
  std::shared_ptr<std::byte> shared_memory(std::size_t bytes) {
    return features.shared_memory ? inner_.shared_memory(bytes) : nullptr;
  }

  /// It counts its own traffic.
  std::optional<TestBackend> subgroup(std::span<const int> members) {
    const auto group = features.subgroups ? inner_.subgroup(members) : std::nullopt;
    return group ? std::optional(over(*group)) : std::nullopt;
  }

  /// The traffic since the last call.
  [[nodiscard]] Traffic take_traffic() const { return std::exchange(*traffic_, {}); }

 private:
  explicit TestBackend(sw::AnyHostBackend inner) : inner_(std::move(inner)) {}

  sw::AnyHostBackend inner_;
  std::shared_ptr<Traffic> traffic_ = std::make_shared<Traffic>();
};

/// The least that a user's back end can be.
struct ExchangeOnly {
  using device = sw::Cpu;
  TestBackend inner;

  [[nodiscard]] int rank() const { return inner.rank(); }
  [[nodiscard]] int size() const { return inner.size(); }
  void exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives) {
    inner.exchange(sends, receives);
  }
};

/// "threads", "gloo" or "mpi".
std::string_view backend_name();

// A std::function for each of the tests' many lambdas would make them slower to compile.
using RankBody = sw::FunctionRef<void(const TestBackend&)>;

/// Over MPI, up to four ranks.
void on_ranks(int ranks, const RankBody& body);

using Line = sw::Mesh<sw::Axes<dp>, TestBackend>;
using Square = sw::Mesh<sw::Axes<dp, tp>, TestBackend>;

void on_line(int ranks, sw::FunctionRef<void(const Line&)> body);
void on_square(int dp_size, int tp_size, sw::FunctionRef<void(const Square&)> body);

/// What `call` throws as an `sw::Error`. The test fails if it does not.
std::string error_of(sw::FunctionRef<void()> call);

/// Checks that `call` throws an `sw::Error` that contains every one of `parts`.
void check_error(sw::FunctionRef<void()> call, std::initializer_list<std::string_view> parts);

/// The element for this rank.
template <class T>
T by_rank(int rank, std::initializer_list<T> values) {
  return values.begin()[rank];
}

/// How often this thread has called operator new.
std::size_t allocation_count();

/// Makes this thread's next allocation but `skipped` fail. A negative count cancels that.
void fail_allocation_after(int skipped);

class TemporaryDirectory {
 public:
  TemporaryDirectory();
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory();

  std::filesystem::path path;
};
