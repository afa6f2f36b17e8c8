// The norm, clip and step on one GPU, in wall time with a sync, beside a kernel that only reads.
#include <shardwise/cuda.cuh>
#include <shardwise/train.hpp>

#include "harness.hpp"

namespace {

namespace gpu = sw::detail::gpu;
using Packet = gpu::Packet<std::uint32_t>;

const auto& one_gpu() {
  static const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  return mesh;
}
using GpuMesh = std::remove_cvref_t<decltype(one_gpu())>;

struct ReadOnly : gpu::SimpleKernel {
  const Packet* data;
  std::size_t count;
  unsigned* sink;

  SHARDWISE_HD void step(int /*phase*/, gpu::Place place, Shared& /*shared*/) const {
    unsigned seen = 0;
    const std::size_t threads = std::size_t{gpu::block_threads} * place.blocks;
    for (std::size_t i = std::size_t{gpu::block_threads} * place.block + place.thread; i < count; i += threads) {
      const Packet packet = data[i];
      seen |= packet.word[0] | packet.word[1] | packet.word[2] | packet.word[3];
    }
    if (seen == 0x12345678) *sink = seen;
  }
};

void synchronise() { SHARDWISE_CUDA(cudaStreamSynchronize, nullptr); }

template <class T>
struct Inputs {
  using Flat = sw::TensorOn<GpuMesh, T, 1, sw::Cuda>;
  std::vector<std::int64_t> sizes;
  Flat grads = flat(), values = flat();
  sw::GradSet<GpuMesh> set{one_gpu()};
  sw::AdamW<GpuMesh> optimizer{one_gpu()};
  sw::DeviceClipResult out;
  double limit = 1e30;

  explicit Inputs(const std::string& model) : sizes(model_sizes(model)) {
    std::int64_t at = 0;
    for (const std::int64_t size : sizes) {
      set.add("gradient", sw::cuda_span(grads.data() + at, size));
      optimizer.add(std::to_string(at), sw::cuda_span(values.data() + at, size),
                    sw::cuda_span(grads.data() + at, size));
      at += size;
    }
  }

 private:
  [[nodiscard]] Flat flat() const {
    std::int64_t total = 0;
    for (const std::int64_t size : sizes) total += size;
    auto tensor = sw::cuda_zeros<T>(one_gpu(), sw::shape(total), nullptr);
    sw::fill_normal(tensor, 1, 0, 0.01);
    return tensor;
  }
};

template <class T>
std::vector<Timing> timings_of(const std::string& model) {
  const auto inputs = std::make_shared<Inputs<T>>(model);
  const std::string row = "gpu/" + model + " " + sw::name_of(sw::dtype_of<T>) + " (GradSet) ";
  return {{row + "norm/ours", timed(inputs, [](auto& in) { return sw::grad_norm(one_gpu(), in.set); })},
          {row + "norm/limit", timed(inputs,
                                     [](auto& in) {
                                       const ReadOnly kernel{{},
                                                             reinterpret_cast<const Packet*>(in.grads.data()),
                                                             in.grads.local_size() * sizeof(T) / 16,
                                                             reinterpret_cast<unsigned*>(in.values.data())};
                                       gpu::launch(kernel, 16384, nullptr);
                                       synchronise();
                                     })},
          {row + "idle clip/ours", timed(inputs, [](auto& in) { return sw::clip_grad_norm(one_gpu(), 1e30, in.set); })},
          {row + "scaling clip/ours", timed(inputs,
                                            [](auto& in) {
                                              const auto result = sw::clip_grad_norm(one_gpu(), in.limit, in.set);
                                              in.limit = result.norm * result.scale * 0.9999;
                                            })},
          {row + "host time of an asynchronous clip/ours",
           timed(inputs, [](auto& in) { sw::clip_grad_norm_async(one_gpu(), in.out, 1e30, in.set); }), synchronise},
          {row + "step/ours",
           timed(inputs,
                 [](auto& in) {
                   in.optimizer.step({.max_norm = 1});
                   synchronise();
                 }),
           synchronise}};
}

[[maybe_unused]] const bool registered = [] {
  for (const char* model : {"gpt2", "small", "4GB"}) {
    add_group(std::string("gpu/f32 ") + model, [model] { return timings_of<float>(model); });
    add_group(std::string("gpu/bf16 ") + model, [model] { return timings_of<sw::bf16>(model); });
  }
  return true;
}();

}  // namespace
