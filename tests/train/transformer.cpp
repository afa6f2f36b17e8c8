// The example's Llama in double: its gradients, its repeatability, and resuming it under another layout.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include "../../examples/transformer/model.hpp"

namespace {

namespace sw = shardwise;
using Llama = llama::Model<double>;

// On a 2 x 2 mesh, the vocabulary, the hidden units, the experts and the batch all divide unevenly.
constexpr llama::Config tiny_llama{.vocabulary = 11,
                                   .width = 10,
                                   .hidden = 7,
                                   .heads = 4,
                                   .key_heads = 2,
                                   .head_width = 4,
                                   .rope_theta = 10,
                                   .experts = 3,
                                   .batch = 5,
                                   .context = 4};
const std::vector<std::int32_t> llama_tokens{3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8, 9, 7, 9, 3, 2, 3, 8, 4, 10, 0, 6, 2};

void with_llama(int dp_size, int tp_size, const std::function<void(Llama&, llama::Context&)>& body,
                const llama::Config& config = tiny_llama) {
  sw::run_ranks(dp_size * tp_size, [&](const sw::AnyHostBackend& backend) {
    llama::Rank rank(backend, dp_size, tp_size);
    llama::Context context{rank, config};
    Llama model(context);
    body(model, context);
  });
}

std::pair<double, float> train(Llama& model, llama::Context& context, int first, int last) {
  std::pair<double, float> result;
  for (int step = first; step <= last; ++step) {
    result.first = model.learn(llama::batch_at(context, llama_tokens, step));
    result.second = context.parallel.step({.max_norm = 1}).norm;
  }
  return result;
}

}  // namespace

TEST_CASE("every parameter's gradient passes a finite-difference check") {
  const auto check = [](Llama& model, llama::Context& context) {
    const llama::Mesh& mesh = context.rank.mesh;
    // With no learning rate and no memory, a step copies the gradients into exp_avg. The second step shows that the
    // first left nothing behind in them.
    context.optimizer.group() = {.lr = 0, .beta1 = 0};
    train(model, context, 2, 2);
    const llama::Batch batch = llama::batch_at(context, llama_tokens, 1);
    model.learn(batch);
    context.parallel.step();
    const sw::StateDict& live = context.parallel.state();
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
        return model.loss(batch);
      };
      const double ahead = loss_after(1e-6);
      const double behind = loss_after(-2e-6);
      for (std::int64_t i = 0; i < count; ++i) values[i] += 1e-6 * direction(i);
      double slope = 0;
      for (std::int64_t i = 0; i < count; ++i) slope += slopes[i] * direction(i);
      CHECK_MESSAGE(std::fabs((ahead - behind) / 2e-6 - slope) < 1e-4 * std::fabs(slope) + 2e-9, name);
      CHECK_MESSAGE(std::fabs(slope) > 1e-7, name);
      ++checked;
    }
    CHECK(checked == (context.config.tied ? 21 : 22));
  };
  llama::Config config = tiny_llama;
  for (const bool tied : {false, true}) {
    config.tied = tied;
    with_llama(2, 2, check, config);
  }
}

TEST_CASE("with plain tensors among sharded ones, all ranks and all runs get the same bits") {
  std::array<std::pair<double, float>, 8> results;
  for (const int run : {0, 4}) {
    with_llama(2, 2, [&](Llama& model, llama::Context& context) {
      results[run + context.rank.mesh.rank()] = train(model, context, 1, 4);
    });
  }
  CHECK(std::ranges::count(results, results[0]) == 8);
}

TEST_CASE("state exported at one layout continues the run at another") {
  sw::StateDict saved;
  double uninterrupted = 0;
  with_llama(2, 2, [&](Llama& model, llama::Context& context) {
    train(model, context, 1, 3);
    sw::StateDict whole = sw::gather_state(context.rank.mesh, context.parallel.state());
    const double loss = train(model, context, 4, 6).first;
    if (context.rank.mesh.rank() != 0) return;
    saved = std::move(whole);
    uninterrupted = loss;
  });
  with_llama(4, 1, [&](Llama& model, llama::Context& context) {
    sw::load_state(context.rank.mesh, context.parallel.state(), saved);
    CHECK(train(model, context, 4, 6).first == doctest::Approx(uninterrupted).epsilon(1e-9));
  });
}
