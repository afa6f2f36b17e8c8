// The example's GPT in double: its gradients, its repeatability, and resuming it under another layout.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <functional>

#include "../../examples/transformer/model.hpp"

namespace {

namespace sw = shardwise;
using Model = gpt::Model<double>;
constexpr gpt::Config tiny{.width = 12, .heads = 2, .layers = 2, .context = 5, .batch = 4};
const std::string text = "the quick brown fox jumps over the lazy dog, and then it does so again";

void with_model(int dp_size, int tp_size, const std::function<void(Model&, const gpt::Mesh&)>& body) {
  sw::run_ranks(dp_size * tp_size, [&](const sw::AnyHostBackend& backend) {
    const auto mesh = sw::make_mesh<gpt::dp, gpt::tp>({dp_size, tp_size}, backend);
    Model model(mesh, tiny);
    body(model, mesh);
  });
}

std::pair<double, float> train(Model& model, const gpt::Mesh& mesh, int first, int last) {
  std::pair<double, float> result;
  for (int step = first; step <= last; ++step) {
    result.first = model.learn({mesh, tiny, text, step});
    result.second = model.context.optimizer.step({.max_norm = 1}).norm;
  }
  return result;
}

}  // namespace

TEST_CASE("every parameter's gradient passes a finite-difference check") {
  with_model(2, 2, [](Model& model, const gpt::Mesh& mesh) {
    // With no learning rate and no memory, a step copies the gradients into exp_avg.
    model.context.optimizer.group() = {.lr = 0, .beta1 = 0};
    const gpt::Batch batch(mesh, tiny, text, 1);
    model.learn(batch);
    model.context.optimizer.step();
    const sw::StateDict& live = model.context.optimizer.state();
    const sw::StateDict whole = sw::gather_state(mesh, live);
    int checked = 0;
    for (const auto& [name, entry] : whole) {
      const sw::StateEntry* gradient = whole.find(name + ".exp_avg");
      if (gradient == nullptr) continue;
      const auto* slopes = static_cast<const double*>(gradient->data());
      auto* values = static_cast<double*>(const_cast<void*>(entry.data()));
      const auto direction = [](std::int64_t i) { return std::sin(static_cast<double>(i * i + 1)); };
      const std::int64_t count = data_of(entry).view.count;
      const auto loss_after = [&](double nudge) {
        for (std::int64_t i = 0; i < count; ++i) values[i] += nudge * direction(i);
        sw::load_state(mesh, live, whole);
        return model.learn(batch);
      };
      const double ahead = loss_after(1e-6);
      const double behind = loss_after(-2e-6);
      for (std::int64_t i = 0; i < count; ++i) values[i] += 1e-6 * direction(i);
      double slope = 0;
      for (std::int64_t i = 0; i < count; ++i) slope += slopes[i] * direction(i);
      CHECK_MESSAGE(std::fabs((ahead - behind) / 2e-6 - slope) < 1e-4 * std::fabs(slope) + 2e-9, name);
      ++checked;
    }
    CHECK(checked == 25);
  });
}

TEST_CASE("with plain tensors among sharded ones, all ranks and all runs get the same bits") {
  std::array<std::pair<double, float>, 8> results;
  for (const int run : {0, 4}) {
    with_model(2, 2,
               [&](Model& model, const gpt::Mesh& mesh) { results[run + mesh.rank()] = train(model, mesh, 1, 4); });
  }
  CHECK(std::ranges::count(results, results[0]) == 8);
}

TEST_CASE("state exported at one layout continues the run at another") {
  sw::StateDict saved;
  double uninterrupted = 0;
  with_model(2, 2, [&](Model& model, const gpt::Mesh& mesh) {
    train(model, mesh, 1, 3);
    sw::StateDict whole = sw::gather_state(mesh, model.context.optimizer.state());
    const double loss = train(model, mesh, 4, 6).first;
    if (mesh.rank() != 0) return;
    saved = std::move(whole);
    uninterrupted = loss;
  });
  with_model(4, 1, [&](Model& model, const gpt::Mesh& mesh) {
    sw::load_state(mesh, model.context.optimizer.state(), saved);
    CHECK(train(model, mesh, 4, 6).first == doctest::Approx(uninterrupted).epsilon(1e-9));
  });
}
