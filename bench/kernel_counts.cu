// Prints what each CUDA kernel executes, as the emulator counts it. It needs no GPU, and it times nothing.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <numeric>
#include <set>
#include <shardwise/cuda.cuh>
#include <shardwise/nccl.hpp>
#include <shardwise/train.hpp>
#include <stdexcept>
#include <string>
#include <vector>

#include "../tests/cuda/emulator/control.hpp"

namespace sw = shardwise;

struct dp {};

namespace {

constexpr std::int64_t length = 1 << 20;
constexpr std::int64_t side = 4096;

constexpr const char* heading = R"(### What the CUDA kernels execute

These are counts of PTX from an interpreter, not timings. They are summed over threads, and are for each element
unless a row says otherwise. Blocks are summed over a call's launches. Tensors have 2^20 elements unless a row gives a
shape. The emulated GPU holds 2 blocks at once, so a kernel that launches just enough blocks to fill a GPU shows 2.

| Use | Kernel | Instructions | FP64 operations | Bytes for each load | Blocks |
|---|---|--:|--:|--:|--:|)";

/// Only rank 0 writes these.
struct Coverage {
  std::set<std::string> kernels_that_ran;  // full names, with their template arguments
  std::set<std::string> kernels_with_rows;
} coverage;

struct Rank {
  sw::Mesh<sw::Axes<dp>, sw::Nccl> mesh;
  cudaStream_t stream;

  template <class T, class... P, class Shape>
  [[nodiscard]] auto noise(const Shape& shape) const {
    auto tensor = sw::zeros<T, P...>(mesh, shape);
    sw::fill_normal(sw::view(mesh, tensor.elements()), 1, 0, 0.01);
    return sw::to_cuda(tensor, stream);
  }

  template <class T, class... P>
  [[nodiscard]] auto noise() const {
    return noise<T, P...>(sw::shape(length));
  }

  /// Runs `call`, and prints what `kernel` executed for each of `elements`.
  void row(const std::string& use, const char* kernel, const std::function<void()>& call,
           std::int64_t elements = length) const {
    print(use, kernel, counts_of(kernel, call), static_cast<double>(elements));
  }

  void launch_row(const std::string& use, const char* kernel, const std::function<void()>& call) const {
    const emulator::KernelCounts counts = counts_of(kernel, call);
    print(use + ", for each launch", kernel, counts, static_cast<double>(counts.launches));
  }

  void finish_kernels() const {
    SHARDWISE_CUDA(cudaDeviceSynchronize);
    if (mesh.rank() != 0) return;
    for (const auto& [name, counts] : emulator::kernel_counts()) coverage.kernels_that_ran.insert(name);
  }

 private:
  emulator::KernelCounts counts_of(const char* kernel, const std::function<void()>& call) const {
    finish_kernels();
    emulator::reset_kernel_counts();
    call();
    finish_kernels();
    const emulator::KernelCounts counts = emulator::kernel_total(kernel);
    if (counts.launches == 0) throw std::runtime_error(std::string("a row's call did not launch ") + kernel);
    return counts;
  }

  void print(const std::string& use, const char* kernel, const emulator::KernelCounts& counts, double divisor) const {
    if (mesh.rank() != 0) return;
    coverage.kernels_with_rows.insert(kernel);
    const auto each = [](std::uint64_t total, double count) { return static_cast<double>(total) / count; };
    std::printf("| %s | `%s` | %.1f | %.3f | %.1f | %s |\n", use.c_str(), kernel, each(counts.instructions, divisor),
                each(counts.fp64_operations, divisor),
                each(counts.loaded_bytes, std::max(1.0, static_cast<double>(counts.global_loads))),
                std::to_string(counts.blocks).c_str());
    std::fflush(stdout);
  }
};

void on_gpus(int ranks, void (*body)(const Rank&)) {
  sw::run_ranks(ranks, [&](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    // With few blocks each thread has many elements, as it has on a real GPU with a real model.
    emulator::limits() = {.multiprocessors = 2, .blocks_per_multiprocessor = 1};
    const auto stream = sw::detail::make_stream();
    const auto nccl = sw::Nccl::through(threads, stream.get(), std::chrono::minutes(5));
    const Rank rank{sw::make_mesh<dp>({ranks}, nccl), stream.get()};
    body(rank);
    rank.finish_kernels();
  });
}

template <class T>
std::string named(const std::string& use) {
  return use + ", " + sw::name_of(sw::dtype_of<T>);
}

template <class T>
void norms(const Rank& rank) {
  const auto a = rank.noise<T>();
  const auto norm = [&](const char* use, const sw::NormOptions& options) {
    rank.row(named<T>(use), "measure_kernel", [&] { std::ignore = sw::grad_norm(rank.mesh, options, a); });
  };
  sw::GradStats statistics;
  norm("Norm", {});
  norm("Norm with p = 1", {.p = 1});
  norm("Norm with p = inf", {.p = sw::inf});
  norm("Norm with p = 3", {.p = 3});
  norm("Norm with statistics", {.statistics = &statistics});
  rank.row(named<T>("Norm as a double"), "measure_kernel", [&] { std::ignore = sw::grad_norm<double>(rank.mesh, a); });
}

template <class T>
void replicas(const Rank& rank) {
  const auto a = rank.noise<T>();
  rank.row(named<T>("Norm that checks replicas on 2 ranks"), "measure_kernel",
           [&] { std::ignore = sw::grad_norm(rank.mesh, a); });
}

/// The last elements are chosen to bring the norm next to a tie between two floats, which only the exact pass settles.
void exact_pass(const Rank& rank) {
  auto values = sw::zeros<sw::bf16>(rank.mesh, sw::shape(length));
  const auto noise = values.elements().first(length - 16);
  sw::fill_normal(sw::view(rank.mesh, noise), 1, 0, 0.01);
  const auto square = [](sw::bf16 x) { return std::pow(static_cast<long double>(static_cast<float>(x)), 2); };
  long double sum = 0;
  for (const sw::bf16 x : noise) sum += square(x);
  const auto norm = static_cast<float>(std::sqrt(sum));
  const long double tie = (static_cast<long double>(norm) + std::nextafter(norm, 2 * norm)) / 2;
  long double missing = tie * tie - sum;
  for (sw::bf16& x : values.elements().last(16)) {
    x = static_cast<sw::bf16>(static_cast<float>(0.99L * std::sqrt(missing)));
    missing -= square(x);
  }
  const auto a = sw::to_cuda(values, rank.stream);
  rank.row("Exact pass, bf16", "exact_kernel", [&] { std::ignore = sw::grad_norm(rank.mesh, a); });
}

template <class T, class Other>
void pointwise(const Rank& rank) {
  auto a = rank.noise<T>();
  const auto b = rank.noise<T>();
  rank.row(named<T>("A clip's scaling"), "edit_kernel", [&] { sw::clip_grad_norm(1, a); });
  rank.row(named<T>("Scaling by a double"), "edit_kernel", [&] { sw::scale_grads(0.9, a); });
  rank.row(named<T>("Clamp"), "edit_kernel", [&] { sw::clip_grad_value(0.01, a); });
  rank.row(named<T>("`a += b`"), "map_kernel", [&] { a += b; });
  rank.row(named<T>("`gelu`"), "map_kernel", [&] { sw::assign(a, sw::gelu(b)); });
  rank.row(named<T>("Cast") + " to " + sw::name_of(sw::dtype_of<Other>), "map_kernel",
           [&] { std::ignore = sw::cast<Other>(a); });
  rank.row(named<T>("`sum`"), "reduce_kernel", [&] { std::ignore = sw::sum(rank.mesh, a); });
  rank.row(named<T>("`max`"), "reduce_kernel", [&] { std::ignore = sw::max(rank.mesh, a); });
}

void matrices(const Rank& rank) {
  const auto a = rank.noise<sw::bf16>(sw::shape(side, side));
  rank.row("`sum<0>` of 4096 x 4096, bf16", "reduce_kernel", [&] { std::ignore = sw::sum<0>(a); }, side * side);
  rank.row("`sum<1>` of 4096 x 4096, bf16", "reduce_kernel", [&] { std::ignore = sw::sum<1>(a); }, side * side);
  std::vector<int> tokens(length / side);
  std::iota(tokens.begin(), tokens.end(), 0);
  rank.row("`embedding` of 256 rows of 4096, bf16", "each_kernel",
           [&] { std::ignore = sw::embedding(rank.mesh, a, tokens, length / side); });
}

void combining(const Rank& rank) {
  const auto pending = rank.noise<sw::bf16, sw::Partial<dp>>();
  const int ranks = rank.mesh.size();
  rank.row(
      "Combining " + std::to_string(ranks) + " ranks, bf16, for each output element", "combine_kernel",
      [&] { std::ignore = sw::redistribute<sw::Shard<0, dp>>(rank.mesh, pending); }, length / ranks);
}

void packing(const Rank& rank) {
  const auto rows = rank.noise<sw::bf16, sw::Shard<0, dp>>(sw::shape(2 * length / side, side));
  rank.row("Strided packing of a 256 x 4096 shard for an all-to-all on 2 ranks, bf16", "transfer_kernel",
           [&] { std::ignore = sw::redistribute<sw::Shard<1, dp>>(rank.mesh, rows); });
}

void steps(const Rank& rank) {
  auto weights = rank.noise<float>();
  auto gradient = rank.noise<float>();
  auto narrow_weights = rank.noise<sw::bf16>();
  auto narrow_gradient = rank.noise<sw::bf16>();
  const auto step = [&](const char* use, auto optimizer, auto&... tensors) {
    optimizer.add("w", tensors...);
    rank.row(use, "update_kernel", [&] { optimizer.step({.max_norm = 1}); });
  };
  step("AdamW, f32 master with bf16 gradient and copy", sw::AdamW(rank.mesh), weights, narrow_gradient, narrow_weights);
  step("AdamW, f32", sw::AdamW(rank.mesh), weights, gradient);
  step("SGD, f32", sw::Sgd(rank.mesh), weights, gradient);
  step("SGD with momentum, f32", sw::Sgd(rank.mesh, {.momentum = 0.9}), weights, gradient);
}

void data_parallel_step(const Rank& rank) {
  auto weights = rank.noise<sw::bf16>();
  auto gradient = rank.noise<sw::bf16>();
  sw::AdamW optimizer(rank.mesh);
  sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
  parallel.add("w", weights, gradient);
  parallel.step();
  rank.row("A data-parallel round on 2 ranks: packing, bf16", "pack_kernel", [&] { parallel.accumulate(); });
  rank.row("A data-parallel round on 2 ranks: summing, bf16", "sum_kernel", [&] { parallel.accumulate(); });
  rank.launch_row("Adding up a data-parallel step's squares", "total_squares_kernel", [&] { parallel.step(); });
}

void one_block_kernels(const Rank& rank) {
  auto gradient = rank.noise<float>(sw::shape(side));
  std::vector<float> offloaded(side, 1);
  sw::DeviceClipResult clipped;
  rank.launch_row("Deciding an asynchronous clip", "decide_kernel",
                  [&] { sw::clip_grad_norm_async(rank.mesh, clipped, 1.0, gradient); });
  rank.launch_row("Merging offloaded gradients' sums", "merge_kernel",
                  [&] { sw::clip_grad_norm_async(rank.mesh, clipped, 1.0, gradient, offloaded); });
  auto weights = rank.noise<float>(sw::shape(side));
  sw::DeviceStepResult stepped;
  sw::AdamW optimizer(rank.mesh);
  optimizer.add("w", weights, gradient);
  rank.launch_row("Planning an asynchronous step", "plan_kernel", [&] { optimizer.step_async(stepped); });
  rank.launch_row("Publishing options", "publish_kernel", [&] { optimizer.publish_options(); });
}

bool all_kernels_have_rows() {
  bool complete = true;
  for (const std::string& name : coverage.kernels_that_ran) {
    const auto matches = [&](const std::string& kernel) { return name.find("::" + kernel + "<") != std::string::npos; };
    if (std::ranges::any_of(coverage.kernels_with_rows, matches)) continue;
    std::fprintf(stderr, "This kernel ran, but has no row: %s\n", name.c_str());
    complete = false;
  }
  return complete;
}

}  // namespace

int main() {
  std::puts(heading);
  on_gpus(1, norms<sw::bf16>);
  on_gpus(2, replicas<sw::bf16>);
  on_gpus(1, norms<float>);
  on_gpus(2, replicas<float>);
  on_gpus(1, exact_pass);
  on_gpus(1, pointwise<sw::bf16, float>);
  on_gpus(1, pointwise<float, sw::bf16>);
  on_gpus(1, matrices);
  on_gpus(2, combining);
  on_gpus(4, combining);
  on_gpus(2, packing);
  on_gpus(1, steps);
  on_gpus(2, data_parallel_step);
  on_gpus(1, one_block_kernels);
  return all_kernels_have_rows() ? 0 : 1;
}
