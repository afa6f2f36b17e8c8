// The data-parallel step, from full gradients to fresh weights and zeroed gradients, and how much of it overlap hides.
#include <malloc.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <fstream>
#include <numeric>
#include <shardwise/train.hpp>
#include <thread>

#include "c_handles.hpp"
#include "harness.hpp"

namespace {

using Clock = std::chrono::steady_clock;

/// The trainer's memory, which all contenders use. Each tensor is a slice of one flat buffer.
template <class T>
struct Buffers {
  std::vector<std::int64_t> sizes;
  std::int64_t count = std::reduce(sizes.begin(), sizes.end());
  std::int64_t share = (count / world().size() + 255) / 256 * 256;
  std::vector<T> weights = noise<T>(share * world().size() + 64);
  std::vector<T> grads = weights;
  std::vector<T> fresh = noise<T>(65521);

  /// A step leaves zeros, on which the next would have nothing to clip.
  void refill() {
    for (std::size_t at = 0; at < grads.size(); at += fresh.size())
      std::copy_n(fresh.begin(), std::min(fresh.size(), grads.size() - at), grads.begin() + at);
  }

  /// Calls `add(name, weights, gradient)` for each tensor.
  void for_each(const auto& add) {
    std::int64_t first = 0;
    for (std::size_t i = 0; i < sizes.size(); first += sizes[i++])
      add(std::to_string(i), std::span(weights).subspan(first, sizes[i]), std::span(grads).subspan(first, sizes[i]));
  }
};

template <class T, class M = BenchMesh>
struct Trainer {
  sw::AdamW<M> optimizer;
  sw::DataParallel<M, sw::AdamWOptions, sw::Partial<dp>> parallel{optimizer, {}};
  std::vector<sw::ParameterHandle> handles;

  Trainer(const M& mesh, Buffers<T>& buffers) : optimizer(mesh) {
    buffers.for_each([&](const std::string& name, std::span<T> weights, std::span<T> grads) {
      handles.push_back(parallel.add(name, weights, grads));
    });
  }
};

std::shared_ptr<shardwise_parallel> c_trainer(Buffers<float>& buffers) {
  const char* const axis = "dp";
  shardwise_parallel_options options{};
  options.axes = &axis;
  options.axis_count = 1;
  auto parallel = owned(shardwise_parallel_destroy, shardwise_parallel_create, c_world().get(),
                        shardwise_adamw_defaults(), options);
  buffers.for_each([&](const std::string& name, std::span<float> weights, std::span<float> grads) {
    check(shardwise_parallel_add(parallel.get(), name.c_str(), c_tensor(weights), c_tensor(grads), 0, nullptr));
  });
  return parallel;
}

void c_step(shardwise_parallel& parallel) {
  shardwise_step_options options{};
  options.max_norm = 1;
  check(shardwise_parallel_step(&parallel, &options, nullptr));
}

/// The contenders that are written here have their own weights, beside one rank's share of the sums and of the state.
template <class T>
struct Shards {
  std::int64_t share;
  std::vector<T> weights = noise<T>(2 * share + 64);
  std::vector<float> sums = std::vector<float>(share + 64);
  std::vector<float> masters = std::vector<float>(sizeof(T) == 2 ? share + 128 : 0);
  std::vector<float> first = std::vector<float>(share + 192);
  std::vector<float> second = std::vector<float>(share + 256);
};

/// The same bytes as a step reads and writes, in two passes over this rank's own memory.
template <class T>
void bare_passes(Buffers<T>& buffers, Shards<T>& shards, bool zeroes) {
  const auto region = [&]<class E>(std::vector<E>& all, std::int64_t skipped = 0) {
    void* data = all.data() + skipped;
    std::size_t room = SIZE_MAX;
    return Region{std::align(64, 1, data, room), buffers.share * sizeof(E)};
  };
  const std::int64_t share = buffers.share;
  bare_stream(std::array{region(buffers.grads), region(buffers.grads, share), region(shards.sums)}, zeroes ? 0 : 2);
  std::vector regions{region(shards.sums), region(shards.first), region(shards.second), region(shards.weights)};
  if (sizeof(T) == 2) regions.push_back(region(shards.masters));
  regions.push_back(region(shards.weights, share));
  bare_stream(regions, 1);
}

/// Gloo's part of a step: each half of the gradients crosses to its owner, and each half of the weights comes back.
template <class T>
void bare_transfers(Buffers<T>& buffers, Shards<T>& shards) {
  const int rank = world().rank();
  const std::size_t bytes = buffers.share * sizeof(T);
  for (std::vector<T>* all : {&buffers.grads, &shards.weights}) {
    const sw::Send send{1 - rank, all->data() + rank * buffers.share, bytes};
    const sw::Receive receive{1 - rank, all->data() + (1 - rank) * buffers.share, bytes};
    state_of(world())->host->exchange({&send, 1}, {&receive, 1});
  }
}

/// What a trainer would write by hand: MPI's own collectives around plain loops.
__attribute__((target_clones("avx2", "default"))) void hand_written_step(Buffers<float>& buffers,
                                                                         Shards<float>& shards) {
  const auto share = static_cast<int>(buffers.share);
  float* sums = shards.sums.data();
  MPI_Reduce_scatter_block(buffers.grads.data(), sums, share, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
  double squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < share; ++i) squares += static_cast<double>(sums[i]) * sums[i];
  MPI_Allreduce(MPI_IN_PLACE, &squares, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  const auto scale = static_cast<float>(std::min(1.0, 1 / (std::sqrt(squares) + 1e-6)));
  float* weights = shards.weights.data() + world().rank() * buffers.share;
  float* first = shards.first.data();
  float* second = shards.second.data();
#pragma omp simd
  for (int i = 0; i < share; ++i) {
    const float grad = sums[i] * scale;
    first[i] = 0.9F * first[i] + 0.1F * grad;
    second[i] = 0.999F * second[i] + 0.001F * grad * grad;
    weights[i] = 0.99999F * weights[i] - 1e-3F * first[i] / (__builtin_sqrtf(second[i]) + 1e-8F);
  }
  MPI_Allgather(MPI_IN_PLACE, 0, MPI_FLOAT, shards.weights.data(), share, MPI_FLOAT, MPI_COMM_WORLD);
  // With std::fill here, clang 22 leaves an iterator's constructor undefined in each clone.
  std::memset(buffers.grads.data(), 0, buffers.grads.size() * sizeof(float));
}

/// `beside` names a peer that needs too much memory to share a run with the others.
template <class T>
std::vector<Timing> step_timings(const std::string& row, const std::string& model, const std::string& beside) {
  const auto buffers = std::make_shared<Buffers<T>>(model_sizes(model));
  std::vector<Timing> timings;
  const auto add = [&](const char* who, const auto& inputs, const auto& call) {
    timings.push_back({row + "/" + who, timed(inputs, call), [buffers] { buffers->refill(); }});
  };
  add("ours", std::make_shared<Trainer<T>>(world(), *buffers),
      [](auto& t) { return t.parallel.step({.max_norm = 1}); });
  if (!beside.empty() || world().size() != 2) return timings;
  const auto shards = std::make_shared<Shards<T>>(buffers->share);
  const bool transfers = backend_name() == "gloo";
  add("limit", shards, [=](Shards<T>& s) {
    bare_passes(*buffers, s, true);
    if (transfers) bare_transfers(*buffers, s);
  });
  if (!transfers) add("limit without zeroing", shards, [=](Shards<T>& s) { bare_passes(*buffers, s, false); });
  if constexpr (sizeof(T) == 4) {
    if (backend_name() == "mpi") add("hand-written MPI", shards, [=](Shards<T>& s) { hand_written_step(*buffers, s); });
    if (backend_name() == "mpi" && (model == "gpt2" || model == "small")) add("ours, C", c_trainer(*buffers), &c_step);
  }
  return timings;
}

/// An offloading trainer's work on the host. Ours takes the norm and clips too, which CPUAdam does not.
std::vector<Timing> update_timings(const std::string& row) {
  struct Shard {
    std::int64_t count = std::ranges::fold_left(model_sizes("gpt2"), std::int64_t{0}, std::plus{}) / world().size();
    std::vector<float> weights = noise<float>(count), grads = weights;
    sw::AdamW<BenchMesh> optimizer{world()};
  };
  const auto shard = std::make_shared<Shard>();
  shard->optimizer.add("w", sw::view<sw::Ragged<dp>>(world(), shard->weights),
                       sw::view<sw::Ragged<dp>>(world(), shard->grads));
  return {{row + "/ours", timed(shard, [](Shard& s) { return s.optimizer.step({.max_norm = 1}); })}};
}

/// Threads whose messages take as long as they would at 4 Gbit/s.
struct SlowLink {
  using device = sw::Cpu;
  sw::AnyHostBackend inner;

  [[nodiscard]] int rank() const { return inner.rank(); }
  [[nodiscard]] int size() const { return inner.size(); }
  [[nodiscard]] static bool allows_threads() { return true; }
  std::optional<SlowLink> subgroup(std::span<const int> members) {
    return inner.subgroup(members).transform([](const sw::AnyHostBackend& group) { return SlowLink{group}; });
  }

  void exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives,
                const sw::ExchangeOptions& options = {}) {
    Clock::time_point end = Clock::now();
    for (const sw::Send& send : sends) end += std::chrono::nanoseconds(2 * send.bytes);
    inner.exchange(sends, receives, options);
    std::this_thread::sleep_until(end);
  }
};

/// The backward pass sleeps for 6 ns a parameter, and the link needs 4 ns for each.
std::vector<Timing> overlap_timings(const std::string& row, const std::vector<std::int64_t>& sizes) {
  using SlowMesh = sw::Mesh<sw::Axes<dp>, SlowLink>;
  const SlowLink link{static_cast<sw::detail::ChannelOver<sw::AnyHostBackend>&>(*state_of(world())->host).backend()};
  const auto buffers = std::make_shared<Buffers<float>>(sizes);
  const auto trainer = std::make_shared<Trainer<float, SlowMesh>>(sw::make_mesh<dp>({link.size()}, link), *buffers);
  trainer->parallel.step();
  const auto round = [=](bool calls_ready, bool reduces) {
    return timed(trainer, [=](auto& t) {
      Clock::time_point now = Clock::now();
      for (std::size_t i = t.handles.size(); i-- > 0;) {
        std::this_thread::sleep_until(now += std::chrono::nanoseconds(6 * buffers->sizes[i]));
        if (calls_ready) t.parallel.ready(t.handles[i]);
      }
      if (reduces) t.parallel.accumulate();
    });
  };
  return {{row + "/backward alone", round(false, false)},
          {row + "/without ready", round(false, true)},
          {row + "/with ready", round(true, true)}};
}

double resident_bytes() {
  malloc_trim(0);  // or what earlier groups have freed would count
  double pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * static_cast<double>(sysconf(_SC_PAGESIZE));
}

/// What a process grows by, less its shards of the sums and of AdamW's two moments.
std::vector<Timing> memory_figures(const std::string& row) {
  Buffers<float> buffers{model_sizes("gpt2")};
  const double before = resident_bytes();
  Trainer<float> trainer(world(), buffers);
  for (int step = 0; step < 3; ++step) trainer.parallel.step();
  const double extra =
      resident_bytes() - before - 3.0 * sizeof(float) * static_cast<double>(buffers.count) / world().size();
  return {{.name = row + "/extra bytes", .call = {}, .figure = [extra] { return extra; }}};
}

template <class T>
void add_step(const std::string& model, const std::string& beside = "") {
  const std::string row = "parallel/" + model + " " + sw::name_of(sw::dtype_of<T>) + " over " + backend_name() + beside;
  add_group(row, [=] { return step_timings<T>(row, model, beside); });
}

[[maybe_unused]] const bool registered = [] {
  if (backend_name() == "solo") return false;
  if (const std::string row = "memory/gpt2 f32 over " + backend_name(); backend_name() != "threads")
    add_group(row, [row] { return memory_figures(row); });
  add_step<float>("gpt2");
  add_step<sw::bf16>("gpt2");
  for (const std::string model : {"small", "vit", "odd"}) add_step<float>(model);
  if (backend_name() == "gloo") {
    for (const std::string peer : {"DDP", "FSDP2"}) add_step<float>("gpt2", " beside " + peer);
    const std::string row = "update/gpt2 f32 over gloo beside CPUAdam";
    add_group(row, [row] { return update_timings(row); });
  }
  if (backend_name() != "threads") return true;
  add_group("overlap/gpt2", [] { return overlap_timings("overlap/gpt2", model_sizes("gpt2")); });
  add_group("overlap/moe", [] { return overlap_timings("overlap/moe", model_sizes("moe")); });
  return true;
}();

}  // namespace
