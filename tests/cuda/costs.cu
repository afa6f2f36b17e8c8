// What the kernels execute and what calls ask of the runtime, as the emulator counts them.
#include <shardwise/train.hpp>

#include "emulator/control.hpp"
#include "rig.cuh"

namespace {

constexpr std::int64_t length = 1 << 19;

template <class T, class... P>
auto noise(const GpuRank& rank) {
  auto tensor = sw::cuda_zeros<T, P...>(rank.mesh, sw::shape(length), rank.stream);
  sw::fill_normal(sw::view(rank.mesh, tensor.elements()), 1, 0, 0.01);
  return tensor;
}

/// What one kernel executes for each element.
struct Cost {
  double instructions;
  double fp64_operations;
  double bytes_per_load;
};

Cost cost_of(const GpuRank& rank, const char* kernel, sw::FunctionRef<void()> call, double elements = length) {
  SHARDWISE_CUDA(cudaStreamSynchronize, rank.stream);
  emulator::reset_kernel_counts();
  call();
  SHARDWISE_CUDA(cudaStreamSynchronize, rank.stream);
  const emulator::KernelCounts counts = emulator::kernel_total(kernel);
  REQUIRE(counts.launches > 0);
  CHECK(emulator::kernel_total().inexact_instructions == 0);
  const Cost cost{static_cast<double>(counts.instructions) / elements,
                  static_cast<double>(counts.fp64_operations) / elements,
                  static_cast<double>(counts.loaded_bytes) / static_cast<double>(counts.global_loads)};
  if (std::getenv("SHOW") != nullptr)
    std::printf("%s %.2f %.3f %.1f\n", kernel, cost.instructions, cost.fp64_operations, cost.bytes_per_load);
  return cost;
}

}  // namespace

TEST_CASE("kernels load 16 bytes at a time, the norm needs next to no FP64, and nothing is flushed or approximated") {
  on_gpus(2, [](GpuRank& rank) {
    emulator::limits().multiprocessors = emulator::limits().blocks_per_multiprocessor = 1;
    auto a = noise<sw::bf16>(rank);
    auto b = noise<sw::bf16>(rank);
    for (const bool check_replicas : {false, true}) {
      const Cost norm = cost_of(rank, "measure_kernel",
                                [&] { std::ignore = sw::grad_norm(rank.mesh, {.check_replicas = check_replicas}, a); });
      CHECK(norm.fp64_operations < 0.25);
      CHECK(norm.bytes_per_load > 12);
    }
    const Cost add = cost_of(rank, "map_kernel", [&] { a += b; });
    CHECK(add.instructions < 10);
    CHECK(add.bytes_per_load == 16);
    auto pending = noise<sw::bf16, sw::Partial<dp>>(rank);
    const Cost sum = cost_of(rank, "reduce_kernel", [&] { std::ignore = sw::sum(rank.mesh, pending); });
    CHECK(sum.instructions < 12);
    CHECK(sum.bytes_per_load > 15.9);
    const Cost combine = cost_of(rank, "combine_kernel", [&] { std::ignore = sw::all_reduce(rank.mesh, pending); });
    CHECK(combine.instructions < 12);
    CHECK(combine.bytes_per_load == 16);
    auto master = noise<float>(rank);
    sw::AdamW optimizer(rank.mesh);
    optimizer.add("w", master, a, b);
    CHECK(cost_of(rank, "update_kernel", [&] { optimizer.step(); }).bytes_per_load > 15);
    cost_of(rank, "map_kernel",
            [&] { sw::assign(master, sw::log(sw::gelu(master) / 3) + sw::sqrt(sw::tanh(master))); });
  });
}

TEST_CASE("a reduction fills the GPU at any shape") {
  for (const std::int64_t rows : {std::int64_t{1}, std::int64_t{64}, std::int64_t{4096}, std::int64_t{1} << 21}) {
    for (const bool by_columns : {false, true}) {
      const std::int64_t columns = (std::int64_t{1} << 24) / rows;
      sw::detail::gpu::ReductionPlan plan{.by_columns = by_columns, .width = by_columns ? columns : 1};
      plan.divide(by_columns ? 1 : rows, by_columns ? rows : columns, 8, 8);
      CHECK(plan.blocks() >= 1024);
    }
  }
}

TEST_CASE("a list is spread over as many blocks as the GPU holds at once") {
  for (const std::size_t kilobytes : {50, 100}) {
    on_gpus(1, [&](GpuRank& rank) {
      emulator::limits() = {.multiprocessors = 3, .shared_bytes_per_multiprocessor = kilobytes * 1024};
      const auto values = noise<sw::bf16>(rank);
      emulator::reset_kernel_counts();
      std::ignore = sw::grad_norm(values);
      CHECK(emulator::kernel_total("measure_kernel").blocks == 3 * kilobytes / 50);
      emulator::limits() = {};
    });
  }
}

TEST_CASE("an all-gather of even shards is one call of NCCL's with no scratch, and a sum sends aligned buffers") {
  on_gpus(8, [](GpuRank& rank) {
    rank.mesh.set_scratch_limit(50000);
    const std::vector mine(4096, sw::bf16{rank.mesh.rank()});
    const OnDevice<sw::bf16> shard(mine, rank.stream);
    auto whole = sw::cuda_zeros<sw::bf16>(rank.mesh, sw::shape(8 * 4096), rank.stream);
    const auto status = [&] { return emulator::status_of(rank.nccl.communicator()); };
    const int groups = status().groups;
    emulator::counts() = {};
    sw::redistribute_into(rank.mesh, whole, sw::view<sw::Shard<0, dp>>(rank.mesh, shard.span(), sw::shape(8 * 4096)));
    CHECK(status().groups == groups + 2);  // the record, and the data
    CHECK(status().sends == 0);
    CHECK(emulator::counts().allocations == 0);
    const auto gathered = OnDevice<sw::bf16>::download(whole.data(), 8 * 4096, rank.stream);
    for (std::size_t i = 0; i < gathered.size(); i += 257) CHECK(static_cast<float>(gathered[i]) == i / 4096);

    sw::reduce_scatter<sw::Shard<0, dp>>(rank.mesh, sw::view<sw::Partial<dp>>(rank.mesh, whole.elements()));
    CHECK(status().sends > 7);
    CHECK(status().misaligned_sends == 0);
  });
}

TEST_CASE("temporaries reuse their memory after a synchronise") {
  on_gpus(1, [](GpuRank& rank) {
    const OnDevice<float> values(Floats(100, 1), rank.stream);
    for (int round = 0; round < 3; ++round) {
      emulator::counts() = {};
      std::ignore = sw::eval(sw::view(rank.mesh, values.span()));
      SHARDWISE_CUDA(cudaStreamSynchronize, rank.stream);
      CHECK((round == 0 || emulator::counts().pool_reservations == 0));
    }
  });
}

TEST_CASE("a product on another stream leaves the trainer's cuBLAS workspace in place") {
  on_gpus(1, [](GpuRank& rank) {
    cublasHandle_t handle = nullptr;
    REQUIRE(cublasCreate(&handle) == CUBLAS_STATUS_SUCCESS);
    const auto workspace = sw::detail::allocate_on_gpu<char>(1024);
    cublasSetWorkspace(handle, workspace.get(), 1024);
    sw::Cublas blas(handle);
    const OnDevice<float> ones(Floats(4, 1), rank.stream);
    const auto a = sw::view(rank.mesh, ones.span(), sw::shape(2, 2));
    CHECK(sw::to_host(sw::matmul(blas, a, a)).data()[3] == 2);
    CHECK(emulator::workspace_of(handle) == workspace.get());
    cublasDestroy(handle);
  });
}

TEST_CASE("the asynchronous step never waits, and the host can have its norm before later work runs") {
  on_gpus(2, [](GpuRank& rank) {
    const OnDevice<float> w({1, 1}, rank.stream);
    const OnDevice<float> g({3, 4}, rank.stream);
    sw::AdamW optimizer(rank.mesh);
    optimizer.add("w", w.span(), g.span());
    sw::DeviceStepResult out;
    for (int step = 0; step < 2; ++step) {
      emulator::counts() = {};
      optimizer.group().lr /= 2;
      optimizer.step_async(out);
      CHECK(emulator::counts().waits == 0);
      CHECK(emulator::counts().pageable_copies == 0);
      // Rank 1 has one more launch, which unpacks the first copy of the gradient.
      CHECK(
          (step == 0 || (emulator::counts().allocations == 0 && emulator::counts().launches == 7 + rank.mesh.rank())));
    }
    bool later_work_ran = false;
    SHARDWISE_CUDA(
        cudaLaunchHostFunc, rank.stream, [](void* ran) { *static_cast<bool*>(ran) = true; }, &later_work_ran);
    CHECK_FALSE(out.norm_ready());
    if (rank.mesh.rank() == 0) {
      while (!out.norm_ready()) std::this_thread::yield();
    }
    CHECK(out.wait_for_norm().norm == 5);
    CHECK(!later_work_ran);
    CHECK(out.get().norm == 5);
    CHECK(later_work_ran);
  });
}

TEST_CASE("an asynchronous data-parallel step neither waits nor allocates, and its norm reads no gradient") {
  on_gpus(2, [](GpuRank& rank) {
    auto weights = noise<float>(rank);
    auto gradients = noise<float>(rank);
    sw::AdamW optimizer(rank.mesh);
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
    const sw::ParameterHandle w = parallel.add("w", weights, gradients);
    sw::DeviceStepResult out;
    emulator::counts() = {};
    parallel.step_async(out);
    const std::size_t state_and_sums = 3 * sizeof(float) * length / 2;
    CHECK(emulator::counts().device_bytes < state_and_sums + 64000000);
    const Cost sum = cost_of(rank, "sum_kernel", [&] {
      emulator::counts() = {};
      parallel.accumulate();
      parallel.ready(w);
      parallel.step_async(out);
      CHECK(emulator::counts().waits + emulator::counts().allocations + emulator::counts().pageable_copies == 0);
    });
    CHECK(sum.bytes_per_load > 14);
    CHECK(emulator::kernel_total("measure_kernel").loaded_bytes < length / 4);
  });
}

TEST_CASE("asynchronous data-parallel steps with different numbers of rounds end the mesh") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto stream = sw::detail::make_stream();
    const OnDevice<float> weights(Floats(100, 1), stream.get());
    OnDevice<float> gradients(Floats(100), stream.get());
    const auto mesh = sw::make_mesh<dp>({2}, sw::Nccl::through(threads, stream.get(), std::chrono::seconds(2)));
    sw::AdamW optimizer(mesh, {.weight_decay = 0});
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
    parallel.add("w", weights.span(), gradients.span());
    sw::DeviceStepResult out;
    parallel.step_async(out);
    CHECK(out.get().norm == 0);
    gradients.write(Floats(100, 1));
    if (mesh.rank() == 0) parallel.accumulate();
    parallel.step_async(out);
    CHECK_THROWS_AS(std::ignore = out.get(), sw::MeshFailure);
    CHECK(weights.read() == Floats(100, 1));
  });
}
