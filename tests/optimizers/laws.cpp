// The laws of users' rules and of Muon, on the host.
#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>

#include "../math/host_rig.hpp"

inline auto muon_on(const Rig& rig, const sw::MuonOptions& options) { return sw::Muon{rig.mesh, options}; }

#include "rule_laws.hpp"

namespace rule_laws {

TEST_CASE("Muon keeps its accuracy on matrices of several bands, and of low rank") {
  constexpr std::int64_t rows = 260, columns = 340;
  const Whole noise = Whole::random({rows, columns}, 1);
  const auto of_rank_two = [&](const Index& at) {
    return noise({at[0], 0}) * noise({0, at[1]}) + noise({at[0], 1}) * noise({1, at[1]}) / 64 + noise(at) / 4096;
  };
  const Whole gradient{{rows, columns}, of_rank_two};
  const sw::MuonOptions options{.lr = 1, .weight_decay = 0};
  // The definition would take seconds in a test's unoptimised loops, so Muon in double, which matches it, stands in.
  Rig::run(1, 1, [&](Rig& rig) {
    const auto step_as = [&]<class T>(T /*type*/) {
      Trained<T, 2> parameter(rig, gradient);
      sw::assign(parameter.weights, 0);
      auto muon = muon_on(rig, options);
      muon.add("w", parameter.weights, parameter.gradient);
      muon.step();
      return parameter;
    };
    const auto wide = step_as(0.0);
    const auto narrow = step_as(0.0F);
    const Doubles expected(wide.weights.data(), wide.weights.data() + rows * columns);
    CHECK(relative_distance({narrow.weights.data(), narrow.weights.data() + rows * columns}, expected) < 1e-4);
    // The same iteration through whole products, which shares no code with the bands.
    auto x = sw::eval(wide.gradient / sw::norm<double>(rig.mesh, wide.gradient));
    for (int step = 0; step < 5; ++step) {
      const auto gram = sw::matmul(x, sw::transpose<0, 1>(x));
      x = sw::eval(3.4445 * x + sw::matmul(sw::eval(-4.775 * gram + 2.0315 * sw::matmul(gram, gram)), x));
    }
    x *= -1;
    CHECK(relative_distance({x.data(), x.data() + rows * columns}, expected) < 1e-10);
  });
}

TEST_CASE("a step is skipped above the largest gradient of any group") {
  Floats weights{1}, gradient{3};
  sw::Optimizer optimizer{sw::make_mesh<dp>({1}, sw::Solo{}), EveryOperation{}};
  optimizer.add("w", weights, gradient, {.group = optimizer.add_group(EveryOperation{.largest_gradient = 2})});
  CHECK((optimizer.step().skipped && weights[0] == 1));
  CHECK(!optimizer.step({.max_norm = 1}).skipped);
}

TEST_CASE("replicated matrices are spread over the ranks, and travel in slices") {
  // Each rank owns one in a round, and two make the most that a rank holds at once.
  constexpr std::int64_t rows = 8, columns = 1 << 17;
  const auto run = [](const auto& mesh, const std::function<void()>& between_steps) {
    std::deque<Floats> weights, gradients;
    sw::Muon muon{mesh};
    for (int i = 0; i < 4; ++i) {
      Floats& gradient = gradients.emplace_back(rows * columns);
      for (std::size_t k = 0; k < gradient.size(); k += 997) gradient[k] = static_cast<float>(k % (7 + i));
      muon.add(std::to_string(i), sw::view(mesh, weights.emplace_back(gradient.size()), sw::shape(rows, columns)),
               sw::view(mesh, gradient, sw::shape(rows, columns)));
    }
    muon.step();
    between_steps();
    muon.step();
    return weights;
  };
  const auto expected = run(sw::make_mesh<dp>({1}, sw::Solo{}), [] {});
  on_ranks(4, [&](const TestBackend& backend) {
    CHECK((run(sw::make_mesh<dp>({4}, backend), [&] { std::ignore = backend.take_traffic(); }) == expected));
    const Traffic traffic = backend.take_traffic();
    // A rank receives the three that it does not own, and nothing else of any size.
    CHECK(traffic.bytes_received / (rows * columns * sizeof(float)) == 3);
    CHECK(traffic.largest_message == rows * columns * sizeof(float) / 2);
  });
}

}  // namespace rule_laws
