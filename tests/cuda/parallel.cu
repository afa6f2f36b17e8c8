// The data-parallel step on CUDA: its laws, and its asynchronous form.
#include "rig.cuh"
// After the rig.
#include "../train/parallel_laws.hpp"

namespace parallel_laws {
namespace {

/// Two parameters in buffers on the mesh's stream, whose gradients come from a fixed source.
struct Trainer {
  static constexpr std::size_t count = 700;
  OnDevice<sw::bf16> weights, gradients, source;
  sw::AdamW<GpuLine> optimizer;
  sw::DataParallel<GpuLine, sw::AdamWOptions, sw::Partial<dp>> parallel;
  sw::ParameterHandle first, second;
  cudaStream_t stream;

  explicit Trainer(GpuRank& rank)
      : weights(noise<sw::bf16>(count, 1), rank.stream),
        gradients(std::vector<sw::bf16>(count), rank.stream),
        source(noise<sw::bf16>(count, 2 + rank.mesh.rank()), rank.stream),
        optimizer(rank.mesh, {.lr = 0.01}),
        parallel(optimizer, {}, {.bucket_bytes = 1}),
        first(parallel.add("first", sw::cuda_span(weights.data(), 301, rank.stream),
                           sw::cuda_span(gradients.data(), 301, rank.stream))),
        second(parallel.add("second", weights.span(301), gradients.span(301))),
        stream(rank.stream) {}

  void backward() {
    sw::detail::copy_async(gradients.data(), source.data(), count * sizeof(sw::bf16), stream);
    parallel.ready(second);
  }

  [[nodiscard]] bool has_weights_of(const Trainer& other) const {
    return same_bits(weights.read().data(), other.weights.read().data(), count);
  }
};

}  // namespace

TEST_CASE("an asynchronous data-parallel step has the bits of one plain loop") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& /*extent*/) {
    sw::DeviceStepResult out;
    check_each_type(rig, seed + 50, [&](auto& parallel) {
      parallel.step_async(out, step_options);
      return out.get();
    });
  });
}

TEST_CASE("graphs of a round and of a data-parallel step can be replayed in any pattern") {
  for (const int ranks : {1, 2, 3}) {
    on_gpus(ranks, [](GpuRank& rank) {
      Trainer plain(rank);
      Trainer captured(rank);
      sw::DeviceStepResult out;
      const auto last_round = [&] {
        captured.backward();
        captured.parallel.step_async(out, step_options);
      };
      const Graph refused(rank.stream, [&] { check_error(last_round, {"outside the capture"}); });
      captured.parallel.discard();
      last_round();
      const Graph round(rank.stream, [&] {
        captured.backward();
        captured.parallel.accumulate();
      });
      const Graph step(rank.stream, last_round);
      for (const int earlier_rounds : {0, 2, 0, 1}) {
        if (plain.optimizer.group().lr != 0.01) {
          for (int i = 0; i < earlier_rounds; ++i) round.replay();
          step.replay();
        }
        const float norm = out.get().norm;
        for (int i = 0; i < earlier_rounds; ++i) plain.backward(), plain.parallel.accumulate();
        plain.backward();
        CHECK(plain.parallel.step(step_options).norm == norm);
        CHECK(plain.has_weights_of(captured));
        captured.optimizer.group().lr = plain.optimizer.group().lr /= 2;
        captured.optimizer.publish_options();
      }
    });
  }
}

TEST_CASE("misuse of a data-parallel step on CUDA is an error on all ranks") {
  on_gpus(2, [](GpuRank& rank) {
    const bool is_first = rank.mesh.rank() == 0;
    Trainer trainer(rank);
    Trainer untouched(rank);
    trainer.parallel.ready(trainer.first);
    if (is_first) trainer.backward();
    check_error([&] { trainer.parallel.step(); }, {"\"first\" was written after ready"});
    trainer.parallel.discard();
    for (Trainer* each : {&trainer, &untouched}) each->parallel.step();

    trainer.backward();
    check_error([&] { is_first ? trainer.parallel.accumulate() : void(trainer.parallel.step()); },
                {"accumulate", "step"});
    CHECK(trainer.has_weights_of(untouched));
    untouched.backward();
    CHECK(trainer.parallel.step().norm == untouched.parallel.step().norm);

    sw::DeviceStepResult out;
    trainer.backward();
    if (is_first) trainer.parallel.ready(trainer.second);
    trainer.parallel.step_async(out);
    check_error([&] { std::ignore = out.get(); }, {"rank 0 had bad input", is_first ? "ready was called twice" : ""});
    CHECK(trainer.has_weights_of(untouched));
    check_error([&] { trainer.optimizer.step_async(out); }, {"DataParallel"});
  });
}

}  // namespace parallel_laws
