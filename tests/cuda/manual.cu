// The snippets of docs/cuda.md.
#include <shardwise/train.hpp>

#include "gpu.cuh"

namespace cuda_manual {

// [kernel]
__global__ void descend(float* weights, const float* gradients, const float* scale, const bool* skipped) {
  if (!*skipped) weights[threadIdx.x] -= 0.5F * *scale * gradients[threadIdx.x];
}
// [/kernel]

TEST_CASE("the manual's blocking and asynchronous clips") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [](GpuRank& rank) {
      ncclComm_t comm = rank.nccl.communicator();
      cudaStream_t stream = rank.stream;
      const std::size_t w_count = 4 / rank.mesh.size();
      OnDevice<float> w_memory(Floats(w_count, 2), stream);
      OnDevice<float> bias_memory({3}, stream);
      float* w_grad = w_memory.data();
      float* bias_grad = bias_memory.data();
      // [clip]
      const sw::Nccl nccl{comm, stream};  // or sw::Nccl::from_launcher(stream)
      auto mesh = sw::make_mesh<dp>({nccl.size()}, nccl);

      sw::GradSet grads{mesh};  // w_grad and bias_grad are float* to device memory
      grads.add("w", sw::view<sw::Shard<0, dp>>(mesh, sw::cuda_span(w_grad, w_count, stream), sw::shape(4)));
      grads.add("bias", sw::cuda_span(bias_grad, 1, stream));  // the same on all ranks

      // In each step, once the gradients are reduced:
      const sw::ClipResult result = sw::clip_grad_norm(mesh, 1.0, grads);
      // [/clip]
      CHECK(result.norm == 5);
      CHECK(bias_memory.read()[0] == doctest::Approx(0.6));

      const auto refill = [&] { w_memory.write(Floats(w_count, 2)), bias_memory.write({3}); };
      refill();
      // [async]
      sw::DeviceClipResult out;  // make it once, with this rank's GPU selected

      // In each step:
      sw::clip_grad_norm_async(mesh, out, 1.0, grads);
      // Work that is enqueued on `stream` here sees the clipped gradients.
      const sw::ClipResult later = out.get();  // waits, and throws if the clip failed
      // [/async]
      CHECK(later.norm == 5);
      CHECK(bias_memory.read()[0] == doctest::Approx(0.6));

      refill();
      const OnDevice<float> weights({1}, stream);
      float* bias = weights.data();
      // [scale]
      sw::clip_scale_async(mesh, out, 1.0, grads);
      descend<<<1, 1, 0, stream>>>(bias, bias_grad, out.device_scale(), out.device_skipped());
      // [/scale]
      CHECK(out.get().norm == 5);
      CHECK(bias_memory.read()[0] == 3);
      CHECK(weights.read()[0] == doctest::Approx(0.7));
    });
  }
}

TEST_CASE("the manual's data-parallel step on the GPU") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [](GpuRank& rank) {
      const GpuLine& mesh = rank.mesh;
      cudaStream_t stream = rank.stream;
      const std::size_t count = 2;
      const OnDevice<float> w_memory({1, 1}, stream);
      OnDevice<float> grad_memory({0, 0}, stream);
      float* w = w_memory.data();
      float* w_grad = grad_memory.data();
      const auto forward_and_backward = [&] { grad_memory.write({3, 4}); };
      // [parallel]
      sw::AdamW optimizer{mesh, {.lr = 0.01, .weight_decay = 0}};
      sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
      parallel.add("w", sw::cuda_span(w, count, stream), sw::cuda_span(w_grad, count, stream));

      forward_and_backward();  // enqueues kernels on `stream`, which write this rank's own w_grad
      const sw::StepResult result = parallel.step({.max_norm = 1});
      // [/parallel]
      CHECK(result.norm == 5 * mesh.size());
      CHECK(w_memory.read()[1] == doctest::Approx(0.99));

      // [step_async]
      sw::DeviceStepResult out;  // make it once, with this rank's GPU selected
      for (int step = 0; step < 2; ++step) {
        forward_and_backward();
        parallel.step_async(out, {.max_norm = 1});  // a plain optimizer has the same call
      }
      const sw::StepResult last = out.get();  // waits, and throws if either step failed
      // [/step_async]
      CHECK(last.norm == 5 * mesh.size());
      CHECK(w_memory.read()[1] == doctest::Approx(0.97));
    });
  }
}

}  // namespace cuda_manual
