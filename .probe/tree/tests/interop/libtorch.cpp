// The libtorch adapter and back end against real libtorch, and the optimizers against torch::optim.
#include <torch/torch.h>

#include <shardwise/torch.hpp>
#include <shardwise/train.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

// libtorch has macros of these names too.
#undef CHECK
#undef CHECK_EQ
#undef CHECK_NE
#undef CHECK_LE
#undef CHECK_LT
#undef CHECK_GE
#undef CHECK_GT
#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include <doctest/doctest.h>

namespace {

namespace sw = shardwise;
struct dp {};

template <class Ours, class Theirs>
void check_against(Ours&& ours, Theirs&& theirs, const torch::Tensor& parameter) {
  const torch::Tensor copy = parameter.detach().clone();
  const torch::Tensor gradient = torch::empty_like(copy);
  const auto span_of = [](const torch::Tensor& tensor) { return std::span(tensor.data_ptr<float>(), tensor.numel()); };
  ours.add("w", span_of(copy), span_of(gradient));
  for (int step = 0; step < 20; ++step) {
    parameter.mutable_grad() = gradient.normal_().clone();
    torch::nn::utils::clip_grad_norm_(parameter, 3.0);
    theirs.step();
    ours.step({.max_norm = 3});
  }
  CHECK(torch::allclose(copy, parameter, 2e-6, 2e-6));
}

}  // namespace

TEST_CASE("a module's gradients are found anew, over the trainer's own process group") {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  sw::run_ranks(2, [&](const sw::Threads& thread) {
    const auto options = c10d::ProcessGroupGloo::Options::create();
    options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")};
    const auto group = c10::make_intrusive<c10d::ProcessGroupGloo>(store, thread.rank(), 2, options);
    const auto mesh = sw::make_mesh<dp>({2}, sw::TorchGroup{group});

    torch::nn::Linear layer(2, 2);
    auto grads = sw::torch_grads(mesh, layer->named_parameters());
    const torch::Tensor shard = torch::zeros({1}, torch::dtype(torch::kBFloat16).requires_grad(true));
    grads.add("shard", sw::torch_grad(mesh, shard, {{2}, {{sw::AnyPlacement::shard, "dp"}}}));
    CHECK(sw::grad_norm(mesh, grads) == 0);

    for (int step = 0; step < 2; ++step) {
      layer->zero_grad(true);
      layer->weight.mutable_grad() = torch::tensor({{1.0F, 2.0F}, {2.0F, 4.0F}}).t();
      if (mesh.rank() == 1) shard.mutable_grad() = torch::full_like(shard, 12);
      CHECK(sw::clip_grad_norm(mesh, 6.5F, {.eps = 0}, grads).norm == 13);
      CHECK(layer->weight.grad().sum().item<float>() == 4.5);
      std::vector own{torch::ones({1})};
      group->allreduce(own)->wait();
      CHECK(own[0].item<float>() == 2);
    }
    if (mesh.rank() == 0) layer->bias.mutable_grad() = torch::ones({2}).to_sparse();
    CHECK_THROWS_WITH_AS(sw::clip_grad_norm(mesh, 1.0F, grads),
                         doctest::Contains("\"bias\" (f32[2] {}) has a sparse gradient"), sw::Error);
  });
}

TEST_CASE("two wrappers of one process group work from two threads") {
  const auto store = c10::make_intrusive<c10d::HashStore>();
  std::atomic<int> wrong = 0;
  sw::run_ranks(2, [&](const sw::Threads& thread) {
    const auto options = c10d::ProcessGroupGloo::Options::create();
    options->devices = {c10d::ProcessGroupGloo::createDeviceForHostname("127.0.0.1")};
    const auto group = c10::make_intrusive<c10d::ProcessGroupGloo>(store, thread.rank(), 2, options);
    const auto use = [&](const sw::TorchGroup& backend, float value) {
      const auto mesh = sw::make_mesh<dp>({2}, backend);
      std::vector own{value};
      for (int step = 0; step < 200; ++step)
        wrong += sw::grad_norm(mesh, {.p = 1}, sw::view<sw::Ragged<dp>>(mesh, own)) != 2 * value ? 1 : 0;
    };
    const std::jthread first(use, sw::TorchGroup{group}, 1.0F);
    const std::jthread second(use, sw::TorchGroup{group}, 100.0F);
  });
  CHECK(wrong == 0);
}

TEST_CASE("the fused steps match torch::optim to rounding") {
  const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  const torch::Tensor a = torch::randn({1001}, torch::requires_grad());
  check_against(sw::AdamW(mesh, {.lr = 0.01, .weight_decay = 0.1}),
                torch::optim::AdamW({a}, torch::optim::AdamWOptions(0.01).weight_decay(0.1)), a);
  check_against(sw::Sgd(mesh, {.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.01}),
                torch::optim::SGD({a}, torch::optim::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.01)),
                a);
}
