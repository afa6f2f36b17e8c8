// What the benchmarks share: ranks, data, and a way to register a timing that is safe across processes.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <shardwise/shardwise.hpp>
#include <string>
#include <vector>

#ifdef WITH_GLOO
#include <shardwise/gloo.hpp>
#endif
#ifdef WITH_MPI
#include <shardwise/mpi.hpp>
#endif

namespace sw = shardwise;

struct dp {};

using BenchMesh = sw::Mesh<sw::Axes<dp>, sw::AnyHostBackend>;
/// Over the back end that the launcher and SHARDWISE_BENCH_BACKEND chose.
const BenchMesh& world();
/// Another mesh of the same processes, which has kept nothing from earlier calls.
BenchMesh new_world();
#ifdef WITH_GLOO
/// For timing Gloo's own collectives.
const std::shared_ptr<gloo::Context>& gloo_context();
#endif
/// "solo", "threads", "gloo" or "mpi".
std::string backend_name();

/// Timings that share their inputs. Each is named `table/row/who`, and bench/report.py lays them out by that.
struct Timing {
  std::string name;
  std::function<void()> call;
  /// Runs before each call, off the clock.
  std::function<void()> prepare{};
  /// If set, this is reported in place of a time.
  std::function<double()> figure{};
};

/// `make` runs when the group's turn comes, so that only one group's inputs are in memory.
/// Its timings take turns, so that they all meet the same noise.
void add_group(const std::string& name, std::function<std::vector<Timing>()> make);

/// Keeps a timing's inputs alive, and the compiler from dropping its result.
template <class Inputs, class Call>
std::function<void()> timed(std::shared_ptr<Inputs> inputs, Call call) {
  return [inputs = std::move(inputs), call = std::move(call)]() mutable {
    if constexpr (std::is_void_v<decltype(call(*inputs))>) {
      call(*inputs);
    } else {
      benchmark::DoNotOptimize(call(*inputs));
    }
    benchmark::ClobberMemory();
  };
}

/// The most memory that this process adds to what it holds now, while `call` runs.
double peak_bytes_during(const std::function<void()>& call);

/// The element counts of a model in bench/models.txt.
std::vector<std::int64_t> model_sizes(const std::string& model);

/// Bell-shaped values of about this size.
template <class T>
std::vector<T> noise(std::int64_t count, float size = 0.01F) {
  std::vector<T> values(count);
  const std::int64_t period = std::min<std::int64_t>(count, 65521);
  for (std::int64_t i = 0; i < period; ++i) {
    const std::uint64_t r = sw::detail::hash_of(count, i);
    const auto sum = static_cast<float>((r & 0xffff) + (r >> 16 & 0xffff) + (r >> 32 & 0xffff) + (r >> 48));
    values[i] = static_cast<T>((sum / 65536 - 2) * 1.73F * size);
  }
  for (std::int64_t i = period; i < count; ++i) values[i] = values[i - period];
  return values;
}

/// The hardware's limits: loops that only move bytes, on all of this rank's cores.
struct Region {
  void* data;
  std::size_t bytes;
};
void bare_read(std::span<const Region> regions);
/// Reads the first `read_only` regions, and reads and writes the others, all in step.
void bare_update(std::span<const Region> regions, std::size_t read_only);
/// The same on one thread, for regions of any lengths. The last region is only written, and not through the cache.
void bare_stream(std::span<const Region> regions, std::size_t read_only);
