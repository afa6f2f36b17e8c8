// The libtorch adapter beside libtorch's own clip, on the same parameters.
#include <torch/torch.h>

#include <shardwise/torch.hpp>

#include "harness.hpp"

namespace {

struct Module {
  std::vector<torch::Tensor> parameters;
  sw::GradSet<BenchMesh> set{world()};
};

std::vector<Timing> timings_of(const std::string& model) {
  const auto module = std::make_shared<Module>();
  for (const std::int64_t size : model_sizes(model)) {
    const torch::Tensor& parameter = module->parameters.emplace_back(torch::empty({size}, torch::requires_grad()));
    parameter.mutable_grad() = torch::randn({size}) * 0.01;
    module->set.add("parameter", sw::torch_grad(world(), parameter));
  }
  const std::string row = "adapter/" + model + " f32 (libtorch) idle clip/";
  return {{row + "ours", timed(module, [](Module& m) { return sw::clip_grad_norm(world(), 1e30, m.set); })},
          {row + "libtorch",
           timed(module, [](Module& m) { return torch::nn::utils::clip_grad_norm_(m.parameters, 1e30); })}};
}

[[maybe_unused]] const bool registered = [] {
  for (const char* model : {"vit", "small"})
    add_group(std::string("adapter/") + model, [model] { return timings_of(model); });
  return true;
}();

}  // namespace
