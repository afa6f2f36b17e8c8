// CUDA graphs, and what a trainer's own kernels and host code get from an asynchronous call.
#include <cmath>

#include "rig.cuh"

namespace {

struct OwnStep {
  float* weight;
  const float* gradient;
  const float* scale;
  const bool* skipped;
};

__global__ void own_optimizer(OwnStep step) {
  if (threadIdx.x == 0 && !*step.skipped) *step.weight -= *step.gradient * *step.scale;
}

}  // namespace

TEST_CASE("the result is that of the latest replay, on whichever stream that ran") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [](GpuRank& rank) {
      const auto trainers = sw::detail::make_stream();
      const auto elsewhere = sw::detail::make_stream();
      OnDevice<float> values({3, 4}, trainers.get());
      sw::DeviceClipResult out;
      sw::clip_scale_async(rank.mesh, out, 1.0F, values.span());
      CHECK(out.get().norm == 5);
      const Graph graph(trainers.get(), [&] { sw::clip_grad_norm_async(rank.mesh, out, 1.0F, values.span()); });
      stall(trainers.get());
      values.write({std::nanf(""), 4});
      graph.replay();
      CHECK_FALSE(out.get().finite);
      values.write({6, 8});
      CHECK(values.read()[0] == 6);
      stall(elsewhere.get());
      graph.replay(elsewhere.get());
      CHECK(out.wait_for_norm().norm == 10);
      // A later call uses the same scratch, so it too must follow the replay.
      CHECK(sw::grad_norm(rank.mesh, values.span()) == doctest::Approx(1));
    });
  }
}

TEST_CASE("the trainer's own kernel takes a float scale, and can tell a skipped step") {
  on_gpus(1, [](GpuRank& rank) {
    OnDevice<float> weight({10}, rank.stream);
    OnDevice<float> gradient({4}, rank.stream);
    sw::DeviceClipResult out;
    const auto scale_after_step = [&](float value, double max_norm) {
      gradient.write({value});
      sw::clip_scale_async(rank.mesh, out, max_norm, {.eps = 0}, gradient.span());
      sw::detail::gpu::launch(own_optimizer, {weight.data(), gradient.data(), out.device_scale(), out.device_skipped()},
                              1, rank.stream);
      return OnDevice<float>::download(out.device_scale(), 1, rank.stream)[0];
    };
    CHECK(scale_after_step(4, 2) == 0.5);
    CHECK(scale_after_step(std::nanf(""), 2) == 0);
    CHECK(scale_after_step(4, -1) == 0);
    CHECK(weight.read()[0] == 8);
    check_error([&] { std::ignore = out.wait_for_norm(); }, {"max_norm must be 0 or more"});
  });
}

TEST_CASE("a captured product outlasts larger ones, and host indices cannot be captured") {
  Rig::run(1, 1, [](Rig& rig) {
    // Neither dimension of these views is dense, so the products go through scratch.
    const auto multiply = [&](auto& target, const OnDevice<float>& values, std::int64_t n) {
      const auto a = sw::view(rig.mesh, values.span(), sw::shape(n, n), {.strides = {2 * n, 2}});
      sw::matmul_into(rig.blas, target, a, a);
    };
    const OnDevice<float> ones(Floats(200, 1), rig.stream);
    auto small = sw::cuda_zeros<float>(rig.mesh, sw::shape(2, 2), rig.stream);
    auto large = sw::cuda_zeros<float>(rig.mesh, sw::shape(10, 10), rig.stream);
    const auto alone = sw::make_mesh<dp>({1}, sw::Solo{});
    const auto table = sw::view(alone, ones.span(), sw::shape(20, 10));
    multiply(small, ones, 2);
    const Graph graph(rig.stream, [&] {
      multiply(small, ones, 2);
      check_error([&] { std::ignore = sw::embedding(alone, table, std::vector{1, 2}, 2); },
                  {"checked on the host", "CUDA graph"});
      check_error([&] { std::ignore = sw::to_host(large); }, {"cannot be captured"});
    });
    multiply(large, ones, 10);
    sw::zero(small);
    graph.replay();
    CHECK(OnDevice<float>::download(small.data(), 4, rig.stream) == Floats(4, 2));
  });
}

TEST_CASE("plans can be captured from their first run, with sums of either kind and in many rounds") {
  for (const auto reductions : {sw::Reductions::ordered, sw::Reductions::native}) {
    on_gpus(2, [=](GpuRank& rank) {
      rank.mesh.set_scratch_limit(1000);
      const auto trainers = sw::detail::make_stream();
      OnDevice<float> terms(Floats(200), trainers.get());
      const OnDevice<float> sums(Floats(200), trainers.get());
      const auto whole = sw::view(rank.mesh, sums.span());
      const auto mine = sw::local_block<Rows>(whole);
      auto reduce = sw::plan(rank.mesh, mine, sw::view<sw::Partial<dp>>(rank.mesh, terms.span()), {reductions});
      auto gather = sw::plan(rank.mesh, whole, mine);
      const Graph graph(trainers.get(), [&] {
        reduce.start();
        gather.start();
        reduce.wait();
        gather.wait();
      });
      for (const float term : {1.0F, 5.0F}) {
        stall(trainers.get());
        terms.write(Floats(200, term + static_cast<float>(rank.mesh.rank())));
        graph.replay();
        CHECK(sums.read() == Floats(200, 2 * term + 1));
      }
      rank.mesh.set_scratch_limit(64 << 20);
    });
  }
}

TEST_CASE("a replayed plan and a started one take turns with their scratch") {
  on_gpus(2, [](GpuRank& rank) {
    const sw::detail::OwnedStream streams[] = {sw::detail::make_stream(), sw::detail::make_stream()};
    const OnDevice<float> ones(Floats(64, 1), streams[0].get()), tens(Floats(64, 10), streams[1].get());
    const OnDevice<float> twos(Floats(64), streams[0].get()), twenties(Floats(64), streams[1].get());
    const auto sum = [&](const OnDevice<float>& target, const OnDevice<float>& terms) {
      return sw::plan(rank.mesh, sw::view(rank.mesh, target.span()),
                      sw::view<sw::Partial<dp>>(rank.mesh, terms.span()));
    };
    auto started = sum(twos, ones);
    auto replayed = sum(twenties, tens);
    const Graph graph(streams[1].get(), [&] {
      replayed.start();
      replayed.wait();
    });
    stall(streams[0].get());
    started.start();
    graph.replay();
    started.wait();
    // The ranks wait for the two in opposite orders.
    if (rank.mesh.rank() == 0) CHECK(twenties.read() == Floats(64, 20));
    CHECK(twos.read() == Floats(64, 2));
    CHECK(twenties.read() == Floats(64, 20));
  });
}
