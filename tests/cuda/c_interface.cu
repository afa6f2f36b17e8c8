// The C interface on CUDA, over the trainer's communicator.
#include "gpu.cuh"
// After the kernels.
#include "../c/support.hpp"

namespace c_tests {
namespace {

struct GpuMesh : Mesh {
  explicit GpuMesh(const GpuRank& rank) {
    Backend nccl;
    const shardwise_axis axis{"dp", rank.mesh.size(), false};
    ok(shardwise_backend_nccl(rank.nccl.communicator(), rank.stream, 0, nccl.out()));
    refused(shardwise_mesh_create(&axis, 1, nccl, nullptr, out()), "NCCL second");
    ok(shardwise_mesh_create(&axis, 1, nullptr, nccl, out()));
  }
};

template <class T>
shardwise_tensor on_gpu(const OnDevice<T>& buffer) {
  shardwise_tensor tensor = flat(buffer.data(), buffer.span().size());
  tensor.on_cuda = true;
  tensor.stream = buffer.span().stream();
  return tensor;
}

}  // namespace

TEST_CASE("C: clips on the GPU, blocking and captured") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [ranks](GpuRank& rank) {
      const GpuMesh mesh(rank);
      OnDevice<float> shard(Floats(4 / ranks, 2), rank.stream);
      Floats on_host{3};
      Grads grads;
      ok(shardwise_grads_create(mesh, grads.out()));
      ok(shardwise_grads_add(grads, "w", placed(on_gpu(shard), {4}, {along("dp", SHARDWISE_SHARD)})));
      refused(shardwise_grads_wait(grads, nullptr), "not been passed to a call");
      shardwise_norm_options exact = shardwise_norm_defaults();
      exact.eps = 0;
      const float* scale = nullptr;
      ok(shardwise_clip_scale_async(grads, 1, &exact, &scale));
      CHECK(OnDevice<float>::download(scale, 1, rank.stream)[0] == 0.25);

      shardwise_clip_result result{};
      ok(shardwise_clip_grad_norm_async(grads, 0, &exact));  // a limit of 0 means none
      ok(shardwise_grads_wait(grads, &result));
      CHECK((result.norm == 4 && shard.read()[0] == 2));
      {
        const Graph clip(rank.stream, [&] { ok(shardwise_clip_grad_norm_async(grads, 2, &exact)); });
        clip.replay();
        ok(shardwise_grads_wait(grads, &result));
        CHECK((result.norm == 4 && shard.read()[0] == 1));
      }

      Grads mixed;
      shard.write(Floats(4 / ranks, 2));
      ok(shardwise_grads_create(mesh, mixed.out()));
      ok(shardwise_grads_add(mixed, "w", placed(on_gpu(shard), {4}, {along("dp", SHARDWISE_SHARD)})));
      ok(shardwise_grads_add(mixed, "offloaded", flat(on_host)));
      ok(shardwise_clip_grad_norm(mixed, 2.5, &exact, &result));
      CHECK((result.norm == 5 && shard.read()[0] == 1 && on_host[0] == 1.5));
      ok(shardwise_grads_add(mixed, "partial", placed(flat(on_host), {}, {along("dp", SHARDWISE_PARTIAL)})));
      refused(shardwise_grad_norm(mixed, nullptr, nullptr), "needs a host back end");
    });
  }
}

TEST_CASE("C: the data-parallel step on the GPU, with a graph and a checkpoint") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [ranks](GpuRank& rank) {
      const checkpoint_tests::SharedFolder folder(rank.mesh);
      const GpuMesh mesh(rank);
      OnDevice<sw::bf16> weights(std::vector(5, sw::bf16(16.0F)), rank.stream);
      OnDevice<sw::bf16> gradient(std::vector<sw::bf16>(5), rank.stream);
      const auto backward = [&] { gradient.write(std::vector(5, sw::bf16(2.0F / static_cast<float>(ranks)))); };
      const auto last_weight = [&] { return static_cast<float>(weights.read()[4]); };
      shardwise_group_options sgd = shardwise_sgd_defaults();
      sgd.lr = 1;
      Parallel parallel;
      State state;
      ok(shardwise_parallel_create(mesh, sgd, over_dp(), parallel.out()));
      ok(shardwise_parallel_add(parallel, "w", on_gpu(weights), on_gpu(gradient), 0, nullptr));
      ok(shardwise_state_create(mesh, state.out()));
      ok(shardwise_state_add_parallel(state, parallel));
      backward();
      ok(shardwise_parallel_step(parallel, nullptr, nullptr));
      backward();
      ok(shardwise_parallel_step_async(parallel, nullptr));
      ok(shardwise_save(state, (folder / "saved").c_str(), nullptr));
      CHECK(last_weight() == 12);

      const Graph step(rank.stream, [&] { ok(shardwise_parallel_step_async(parallel, nullptr)); });
      sgd.lr = 2;
      ok(shardwise_parallel_set_group(parallel, 0, sgd));
      ok(shardwise_parallel_publish_options(parallel));
      backward();
      step.replay();
      shardwise_step_result result{};
      ok(shardwise_parallel_wait(parallel, &result));
      CHECK((result.clip.norm == std::sqrt(20.0F) && !result.skipped && last_weight() == 8));
      ok(shardwise_load(state, (folder / "saved").c_str(), nullptr));
      CHECK(last_weight() == 12);

      Floats host_weights(1), host_gradient(1);
      Parallel on_host;
      ok(shardwise_parallel_create(mesh, sgd, over_dp(), on_host.out()));
      ok(shardwise_parallel_add(on_host, "w", flat(host_weights), flat(host_gradient), 0, nullptr));
      refused(shardwise_parallel_step(on_host, nullptr, nullptr), "needs a host back end");
    });
  }
}

}  // namespace c_tests
