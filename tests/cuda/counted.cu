// What only the emulator can show: how often the runtime is called, and what happens when it or NCCL fails.
#include <shardwise/train.hpp>

#include "emulator/control.hpp"
#include "gpu.cuh"

namespace {

using namespace std::chrono_literals;

emulator::Counts counted(sw::FunctionRef<void()> calls) {
  emulator::counts() = {};
  calls();
  return emulator::counts();
}

}  // namespace

TEST_CASE("launches do not grow with the tensors, and no gradient is copied") {
  on_gpus(2, [](GpuRank& rank) {
    const OnDevice<float> device(Floats(40000, 1), rank.stream);
    Floats host(100000, 0);
    for (const std::size_t count : {1, 400}) {
      sw::GradSet grads{rank.mesh};
      grads.add("host", host);
      for (std::size_t i = 0; i < count; ++i)
        grads.add("part", sw::cuda_span(device.data() + i * 100, 100, rank.stream));
      std::ignore = sw::grad_norm(rank.mesh, grads);
      const emulator::Counts counts = counted([&] { sw::clip_grad_norm(rank.mesh, 1.0F, grads); });
      CHECK(counts.launches == 2);
      CHECK(counts.allocations == 0);
      CHECK(counts.copied_bytes == 3 * sizeof(sw::detail::Record));
      CHECK(counts.ranges == 1);
      CHECK(counts.open_ranges == 0);
    }
  });
}

TEST_CASE("the asynchronous clip neither waits nor allocates, and its scratch is under 1 MB") {
  on_gpus(2, [](GpuRank& rank) {
    emulator::limits().multiprocessors = 132;
    const OnDevice<float> device(Floats(1100000, 1), rank.stream);
    sw::GradSet grads{rank.mesh};
    grads.add("all", device.span());
    sw::DeviceClipResult out;
    const emulator::Counts first = counted([&] { sw::clip_grad_norm_async(rank.mesh, out, 1.0F, grads); });
    CHECK(first.waits == 0);
    CHECK(first.device_bytes < 1000000);
    const emulator::Counts next = counted([&] { sw::clip_grad_norm_async(rank.mesh, out, 0.5F, grads); });
    CHECK(next.waits == 0);
    CHECK(next.allocations == 0);
    CHECK(next.copied_bytes == 0);
    CHECK(next.launches == 5);
    CHECK(out.get().norm == doctest::Approx(1));
  });
}

TEST_CASE("the record takes the route that the types name, and host calls on a host mesh touch no CUDA") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto stream = sw::detail::make_stream();
    const auto backend = TestBackend::over(threads);
    const auto host_only = sw::make_mesh<dp>({2}, backend);
    const auto both = sw::make_mesh<dp>({2}, backend, sw::Nccl::through(threads, stream.get()));
    const OnDevice<float> device({5}, stream.get());
    const auto host_collectives = [&](const auto& mesh, const auto& gradient) {
      std::ignore = backend.take_traffic();
      CHECK(sw::grad_norm(mesh, gradient) == 5);
      return backend.take_traffic().collectives;
    };
    CHECK(host_collectives(both, Floats{5}) == 1);
    CHECK(host_collectives(both, device.span()) == 0);
    CHECK(host_collectives(host_only, device.span()) == 1);
    CHECK(counted([&] { host_collectives(sw::make_mesh<dp>({2}, backend), Floats{5}); }).calls == 0);
  });
}

TEST_CASE("memory of another GPU, and a missing driver, are errors on all ranks") {
  on_line(2, [](const Line& mesh) {
    SHARDWISE_CUDA(cudaSetDevice, 5 * mesh.rank());
    const OnDevice<float> device({5}, nullptr);
    SHARDWISE_CUDA(cudaSetDevice, 0);
    if (mesh.rank() == 1) emulator::break_runtime(cudaErrorInsufficientDriver);
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, device.span()); }, {"rank 1", "no usable CUDA driver"});
    emulator::break_runtime(cudaSuccess);
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, device.span()); },
                {"rank 1: gradient 0", "is on GPU 5, but this rank works on GPU 0"});
  });
}

TEST_CASE("a silent peer, a network error and a device fault each end the mesh") {
  for (const std::string why : {"timed out after 1000 ms", "remote error", "illegal memory access"}) {
    const TemporaryDirectory directory;
    sw::run_ranks(2, [&](const sw::Threads& threads) {
      SHARDWISE_CUDA(cudaSetDevice, threads.rank());
      const sw::Nccl nccl(sw::Rendezvous{directory.path, threads.rank(), 2, 1s}, nullptr);
      const auto mesh = sw::make_mesh<dp>({2}, nccl);
      if (mesh.rank() == 1) return;
      const OnDevice<float> device({5}, nullptr);
      if (why == "remote error") emulator::break_communicator(nccl.communicator());
      if (why == "illegal memory access") emulator::break_runtime(cudaErrorIllegalAddress);
      check_error([&] { sw::clip_grad_norm(mesh, 1.0F, device.span()); }, {"clip_grad_norm", why});
      emulator::break_runtime(cudaSuccess);
      CHECK(nccl.communicator() == nullptr);
      CHECK(device.read()[0] == 5);
      CHECK_THROWS_AS(std::ignore = sw::grad_norm(mesh, device.span()), sw::MeshFailure);
    });
  }
}

TEST_CASE("an aborted asynchronous clip writes nothing") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto mesh = sw::make_mesh<dp>({2}, sw::Nccl::through(threads, nullptr, 1s));
    OnDevice<float> device({5}, nullptr);
    sw::DeviceClipResult out;
    sw::clip_grad_norm_async(mesh, out, 1.0F, device.span());
    CHECK(out.get().scale < 1);
    if (mesh.rank() == 1) return;
    device.write({5});
    sw::clip_grad_norm_async(mesh, out, 1.0F, device.span());
    check_error([&] { std::ignore = out.get(); }, {"clip_grad_norm_async", "timed out"});
    CHECK(device.read()[0] == 5);
  });
}

TEST_CASE("asynchronous steps whose transfers do not match end the mesh, and say why") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto mesh = sw::make_mesh<dp>({2}, sw::Nccl::through(threads, nullptr, 5s));
    const OnDevice<float> w({5}, nullptr), g({1}, nullptr);
    sw::Sgd optimizer(mesh);
    optimizer.add("w", w.span(), g.span());
    sw::DeviceStepResult out;
    optimizer.step_async(out);
    std::ignore = out.get();
    const Floats before = w.read();
    optimizer.step_async(out, {.norm = {.check_replicas = mesh.rank() == 1}});
    check_error([&] { std::ignore = out.get(); }, {"or in check_replicas", "cannot finish"});
    CHECK(w.read() == before);
    CHECK_THROWS_AS(sw::clip_grad_norm(mesh, 1.0F, g.span()), sw::MeshFailure);
  });
}

TEST_CASE("a borrowed communicator and its mesh may end in either order") {
  ncclComm_t comm = lone_communicator();
  CHECK(sw::grad_norm(sw::make_mesh<dp>({1}, sw::Nccl{comm, nullptr}), Floats{3, 4}) == 5);
  const OnDevice<float> device({5}, nullptr);
  const auto mesh = sw::make_mesh<dp>({1}, sw::Nccl{comm, nullptr});
  sw::DeviceClipResult out;
  sw::clip_grad_norm_async(mesh, out, 1.0F, device.span());
  CHECK(out.get().norm == 5);
  CHECK(ncclCommDestroy(comm) == ncclSuccess);  // the emulator reports any later use
}

TEST_CASE("a communicator of the library's own is finalized, and refuses the per-thread stream") {
  ncclComm_t comm = sw::Nccl::through(sw::Solo{}, nullptr).communicator();
  CHECK(emulator::status_of(comm).finalized);
  check_error([] { sw::Nccl::through(sw::Solo{}, cudaStreamPerThread); }, {"cudaStreamPerThread"});
}

TEST_CASE("a call selects the mesh's GPU, and ranks agree on a moving tensor's device") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, 3 + threads.rank());
    const auto mesh = sw::make_mesh<dp>({2}, threads, sw::Nccl::through(threads, nullptr));
    const OnDevice<float> device({5}, nullptr);
    Floats host{5};
    const auto gathered = [&](auto&& block) {
      return sw::redistribute<sw::Replicate<dp>>(mesh, sw::view<sw::Shard<0, dp>>(mesh, block, sw::shape(2)));
    };
    SHARDWISE_CUDA(cudaSetDevice, 0);
    CHECK(sw::Nccl::locate(gathered(device.span()).data()).gpu == 3 + threads.rank());
    CHECK(sw::detail::current_gpu() == 0);
    check_error([&] { mesh.rank() == 0 ? void(gathered(host)) : void(gathered(device.span())); },
                {"rank 1: lists", "on cuda"});
  });
}

TEST_CASE("a captured all-reduce outlasts larger moves, captured or not") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto stream = sw::detail::make_stream();
    const auto mesh = sw::make_mesh<dp>({2}, threads, sw::Nccl::through(threads, stream.get()));
    const auto reduce = [&](const OnDevice<float>& values) {
      std::ignore = sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, values.span()));
    };
    const OnDevice<float> small(Floats(10, 1), stream.get());
    const OnDevice<float> large(Floats(5000, 1), stream.get());
    reduce(small);
    const Graph of_small(stream.get(), [&] { reduce(small); });
    reduce(large);
    const Graph of_large(stream.get(), [&] { reduce(large); });
    of_small.replay();
    of_large.replay();
    of_small.replay();
    CHECK(small.read() == Floats(10, 8));
    CHECK(large.read() == Floats(5000, 4));
  });
}

TEST_CASE("a plan neither waits nor allocates, and leaves the mesh's stream and communicator free") {
  std::atomic<bool> has_started = false;
  on_gpus(2, [&](GpuRank& rank) {
    const auto trainers = sw::detail::make_stream();
    const OnDevice<float> values(Floats(1000, static_cast<float>(rank.mesh.rank())), trainers.get());
    const auto whole = sw::view(rank.mesh, values.span());
    auto gather = sw::plan(rank.mesh, whole, sw::local_block<sw::Shard<0, dp>>(whole));
    // Rank 0 returns from both calls, and passes a barrier, before rank 1 starts.
    if (rank.mesh.rank() == 1) has_started.wait(false);
    if (rank.mesh.rank() == 1) sw::barrier(rank.mesh);
    const int groups = emulator::status_of(rank.nccl.communicator()).groups;
    const emulator::Counts counts = counted([&] {
      gather.start();
      gather.wait();
    });
    CHECK(counts.waits == 0);
    CHECK(counts.allocations == 0);
    CHECK(counts.copied_bytes == 0);
    CHECK(emulator::status_of(rank.nccl.communicator()).groups == groups);
    has_started = true;
    has_started.notify_all();
    if (rank.mesh.rank() == 0) sw::barrier(rank.mesh);
    CHECK(std::ranges::count(values.read(), 1.0F) == 500);
  });
}

TEST_CASE("a plan that a peer never starts is a failure of the next call that waits") {
  std::atomic<bool> given_up = false;
  sw::run_ranks(2, [&](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    const auto stream = sw::detail::make_stream();
    const OnDevice<float> values(Floats(1000), stream.get());
    const auto mesh = sw::make_mesh<dp>({2}, sw::Nccl::through(threads, stream.get(), 1s));
    const auto whole = sw::view(mesh, values.span());
    auto gather = sw::plan(mesh, whole, sw::local_block<sw::Shard<0, dp>>(whole));
    sw::barrier(mesh);
    if (mesh.rank() == 1) return given_up.wait(false);
    gather.start();
    gather.wait();
    check_error([&] { sw::barrier(mesh); }, {"timed out after 1000 ms"});
    // The plan's communicator was aborted too, or this would hang.
    SHARDWISE_CUDA(cudaStreamSynchronize, stream.get());
    given_up = true;
    given_up.notify_all();
  });
}
