// Options, placements and precision that must not be lost between one call and the next.
#include <cmath>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

namespace {

using Rows = sw::Shard<0, dp>;
using Indices = std::vector<int>;

}  // namespace

TEST_CASE("reduce_scatter zeroes the rest of the buffer, so that it can accumulate again") {
  on_square(2, 2, [](const Square& mesh) {
    Floats buffer(15);
    const auto pending = sw::view<sw::Partial<dp>, sw::Partial<tp>>(mesh, buffer, sw::shape(5, 3));
    for (int step = 0; step < 3; ++step) {
      for (float& value : buffer) value += 1;
      const auto part = sw::reduce_scatter<Rows, sw::Shard<1, tp>>(mesh, pending);
      CHECK(sw::grad_norm(mesh, {.p = 1}, part) == 60);
      sw::zero(part);
      CHECK(buffer == Floats(15));
    }
  });
}

TEST_CASE("the loss's gradient ignores the rows that the loss did, and the loss gives their count and mean") {
  on_line(2, [](const Line& mesh) {
    const auto logits = sw::zeros<float, Rows>(mesh, sw::shape(4, 3));
    const Indices targets{mesh.rank(), 2};
    const auto forward = sw::cross_entropy(mesh, logits, targets, {.ignore_index = 0});
    CHECK(forward.kept_rows == 3);
    CHECK(forward.mean_loss == doctest::Approx(std::log(3)));
    const auto gradient = sw::cross_entropy_backward(logits, targets, forward, 1);
    CHECK((gradient.data()[0] == 0) == (mesh.rank() == 0));
    CHECK(sw::count_zeros(mesh, gradient) == 3);
    check_error([&] { std::ignore = sw::cross_entropy_backward(logits, targets, forward, 1, {.ignore_index = 2}); },
                {"ignore_index"});
    check_error([&] { std::ignore = sw::cross_entropy_backward(logits, Indices{2, 1}, forward, 1); },
                {"these targets"});
  });
}

TEST_CASE("reduce_grad sums in the gradient's own precision") {
  on_square(2, 2, [](const Square& mesh) {
    sw::ShardedParams<Square, dp, sw::Resident<sw::Cpu>> params(mesh);
    const auto w = params.add<sw::bf16>("w", sw::shape(41));
    std::vector values(41, sw::bf16{mesh.coord(dp{}) == 0 ? 256 : 1});
    const auto check_all = [&](float expected) {
      CHECK(sw::min(mesh, w.grad) == expected);
      CHECK(sw::max(mesh, w.grad) == expected);
    };
    params.reduce_grad(w, sw::view<sw::Partial<dp>>(mesh, values));
    check_all(257);
    params.reduce_grad(w, sw::view<sw::Partial<dp>>(mesh, values), true);
    check_all(514);
    params.reduce_grad(w, sw::view<sw::Partial<dp>, sw::Partial<tp>>(mesh, values));
    check_all(514);
  });
}

TEST_CASE("f16 gradients are not unscaled in place") {
  std::vector gradients{sw::f16{2e-8 * 65536}};
  check_error([&] { sw::clip_grad_norm(1, {.loss_scale = 65536}, gradients); }, {"is f16", "clip_scale", "fused step"});
  CHECK(sw::clip_scale(1, {.loss_scale = 65536}, gradients).norm == doctest::Approx(2e-8).scale(0).epsilon(1e-3));
}

TEST_CASE("counts see an expression as eval does") {
  on_line(1, [](const Line& mesh) {
    for (const std::int64_t columns : {1, 40}) {
      auto x = sw::zeros<float>(mesh, sw::shape(1, columns));
      sw::assign(x, 100);
      CHECK(sw::count_non_finite<0>(sw::exp(x)).data()[0] == 1);
      CHECK(sw::count_zeros<0>(sw::exp(-2 * x)).data()[0] == 1);
      const auto narrow = sw::cast<sw::f16>(x);
      CHECK(sw::count_non_finite(mesh, narrow * 700) == columns);
      CHECK(sw::count_non_finite(mesh, narrow * 655.1) == 0);
      CHECK(sw::count_zeros(mesh, narrow * 1e-10) == columns);
      CHECK(sw::count_zeros(mesh, narrow * 1e-9) == 0);
    }
  });
}

TEST_CASE("a uniform fill stays within its range after rounding, and an impossible fill is refused") {
  on_line(1, [](const Line& mesh) {
    auto x = sw::zeros<sw::bf16>(mesh, sw::shape(20000));
    for (const auto& [low, high] : {std::pair{0.0, 1.0}, {0.1, 0.3}, {-0.3, -0.1}, {-1.0, 0.0}}) {
      sw::fill_uniform(x, 1, low, high);
      CHECK(sw::min(mesh, x) >= low);
      CHECK(sw::max(mesh, x) < high);
      CHECK(std::fabs(sw::mean(mesh, x) - (low + high) / 2) < 0.01);
    }
    check_error([&] { sw::fill_uniform(x, 1, 2, 1); }, {"fill_uniform", "[2, 1)"});
    check_error([&] { sw::fill_uniform(x, 1, 1.001, 1.002); }, {"bf16"});
    check_error([&] { sw::fill_uniform(x, 1, 0, sw::inf); }, {"finite"});
    check_error([&] { sw::fill_normal(x, 1, 0, -1); }, {"deviation"});
    check_error([&] { sw::fill_normal(x, 1, 0, std::nan("")); }, {"deviation"});
  });
}

TEST_CASE("on average, 16-bit weights and state follow f32 ones through steps too small to round to") {
  on_line(1, [](const Line& mesh) {
    const auto train = [&]<class T>(T start, const sw::AdamWOptions& options) {
      std::vector<T> w(1024, start), g(1024, T{1});
      sw::AdamW optimizer(mesh, options);
      optimizer.add("w", w, g);
      for (int step = 0; step < 1000; ++step) optimizer.step();
      using State = std::conditional_t<std::is_same_v<T, sw::bf16>, T, float>;
      const std::span second(static_cast<const State*>(optimizer.state().find("w.exp_avg_sq")->data()), w.size());
      return std::pair(sw::mean(mesh, w), sw::mean(mesh, second));
    };
    const auto [weight, second] = train(sw::bf16{1}, {});
    CHECK(std::fabs(weight + 0.005) < 0.005);
    CHECK(std::fabs(second - 0.632) < 0.005);
    CHECK(train(sw::bf16{1}, {.rounding_seed = 1}).first != weight);
    CHECK(train(sw::bf16{1}, {.stochastic_rounding = false}).first == 1);
    CHECK(std::fabs(train(sw::f16{1}, {.lr = 1e-4, .weight_decay = 0}).first - 0.9) < 1e-3);
    CHECK(std::fabs(train(sw::f16{0}, {.lr = 1e-8, .weight_decay = 0}).first + 1e-5) < 1e-7);
  });
}

TEST_CASE("the gradient of the cross-entropy refuses other logits than the forward call's") {
  on_line(1, [](const Line& mesh) {
    Floats values{1, 2, 3}, doubled{2, 4, 6}, wider{1, 2, 3, 0};
    const Indices targets{1};
    const auto forward = sw::cross_entropy(mesh, sw::view(mesh, values, sw::shape(1, 3)), targets);
    for (Floats* other : {&doubled, &wider}) {
      const auto logits = sw::view(mesh, *other, sw::shape(1, other->size()));
      check_error([&] { std::ignore = sw::cross_entropy_backward(logits, targets, forward, 1); }, {"is not that of"});
    }
  });
}

TEST_CASE("an embedding and its gradient follow the strides of their operands") {
  on_line(1, [](const Line& mesh) {
    Floats values{1, 2, 3, 4};
    const auto transposed = sw::view(mesh, values, sw::shape(2, 2), {.strides = {1, 2}});
    const auto row = sw::embedding(mesh, transposed, Indices{1}, 1);
    CHECK(std::ranges::equal(row.elements(), Floats{2, 4}));
    const auto gradient = sw::embedding_backward(transposed, Indices{0, 0}, transposed);
    CHECK(std::ranges::equal(gradient.elements(), Floats{3, 7, 0, 0}));
    const auto narrow = sw::view(mesh, std::span(values).first(2), sw::shape(2, 1));
    check_error([&] { std::ignore = sw::embedding_backward(transposed, Indices{0, 0}, narrow); }, {"as wide as"});
  });
}

TEST_CASE("a variance with too large a correction is infinite, and a target cannot widen its own memory") {
  on_line(1, [](const Line& mesh) {
    Floats values{1, 3};
    CHECK(std::isinf(sw::item(sw::variance<0>(sw::view(mesh, values), 3))));
    const std::span halves(reinterpret_cast<sw::bf16*>(values.data()), 2);
    check_error([&] { sw::assign(sw::view(mesh, values), sw::view(mesh, halves)); }, {"overlaps the operand"});
  });
}
