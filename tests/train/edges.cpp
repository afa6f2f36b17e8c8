// The step's rules at the edges of their ranges, and in combination.
#include <cmath>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

namespace {

auto alone() { return sw::make_mesh<dp>({1}, sw::Solo{}); }

}  // namespace

TEST_CASE("Nesterov needs momentum") {
  Floats w{1}, g{1};
  sw::Sgd optimizer(alone(), {.nesterov = true});
  optimizer.add("w", w, g);
  check_error([&] { optimizer.step(); }, {"nesterov needs momentum"});
}

TEST_CASE("a step is skipped for the size of its unscaled gradients, and only where the norm bounds them") {
  Floats w(100, 1), g(100, 1);
  sw::AdamW optimizer(alone());
  optimizer.add("w", w, g);
  CHECK_FALSE(optimizer.step({.norm = {.p = 0.1}}).skipped);  // the norm is 1e20
  g[0] = 0x1p70F;
  CHECK(optimizer.step({.norm = {.loss_scale = 64}}).skipped);
  CHECK_FALSE(optimizer.step({.norm = {.loss_scale = 256}}).skipped);
}

TEST_CASE("a loss scaler counts anew after an overflow, and never reaches zero") {
  sw::LossScaler scaler{.scale = 8, .growth_interval = 2};
  for (const bool finite : {true, false, true}) scaler.update({.finite = finite});
  CHECK(scaler.scale == 4);
  for (int step = 0; step < 2000; ++step) scaler.update({.finite = false});
  CHECK(scaler.scale == 0x1p-24);
}

TEST_CASE("an optimizer that keeps the loss scale refuses a second one") {
  Floats w{1}, g{8};
  sw::Sgd optimizer(alone(), {.lr = 1});
  optimizer.add("w", w, g);
  optimizer.set_loss_scale(8);
  check_error([&] { optimizer.step({.norm = {.loss_scale = 4}}); }, {"leave loss_scale out"});
  CHECK(optimizer.step().norm == 1);
  CHECK(w[0] == 0);
}

TEST_CASE("a step's statistics are those of its first clip group") {
  Floats a{1}, b{1}, da{3}, db{4};
  sw::Sgd optimizer(alone());
  optimizer.add("a", a, da);
  optimizer.add("b", b, db, {.clip_group = optimizer.add_clip_group(1)});
  sw::GradStats stats;
  optimizer.step({.norm = {.statistics = &stats}});
  CHECK(stats.tensors().size() == 1);
  CHECK(stats["a"].norm == 3);
}

TEST_CASE("stages round a tied weight alike, whatever they call it") {
  on_ranks(2, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>>({2}, backend);
    std::vector<sw::bf16> w(200, sw::bf16{1.0F}), g = w;
    const auto tied = [&](auto& values) { return sw::view<sw::Tied<pp>>(mesh, values, {.stages = {0, 1}}); };
    sw::Sgd optimizer(mesh, {.lr = 0x1p-9});
    optimizer.add(mesh.rank() == 0 ? "embedding" : "head", tied(w), tied(g));
    optimizer.step();
    CHECK(sw::min(mesh, w) < 1);
    CHECK_NOTHROW(sw::check_replicas(mesh, tied(w)));
  });
}

TEST_CASE("ranks must have the same count of steps for a parameter that they share") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, g{1};
    sw::AdamW optimizer(mesh);
    optimizer.add("w", w, g);
    optimizer.step();
    std::vector<double> count{static_cast<double>(mesh.rank())};
    sw::StateDict saved = sw::gather_state(mesh, optimizer.state());
    saved.erase("w.step");
    saved.add("w.step", count);
    sw::load_state(mesh, optimizer.state(), saved);
    check_error([&] { optimizer.step(); }, {"counts of steps"});
  });
}

TEST_CASE("a stream may be fed the buffer that strided gradients fill between them") {
  const auto mesh = alone();
  Floats a(2), b(2), grads{1, 1, 1, 1};
  const auto columns = sw::view(mesh, grads, sw::shape(2, 2));
  sw::Sgd optimizer(mesh, {.lr = 1});
  optimizer.add("a", sw::view(mesh, a, sw::shape(2, 1)), sw::slice<1>(columns, 0, 1));
  optimizer.add("b", sw::view(mesh, b, sw::shape(2, 1)), sw::slice<1>(columns, 1, 2));
  sw::NormStream stream(mesh);
  stream.feed(grads);
  CHECK(optimizer.step({}, stream).norm == 2);
  CHECK(b == Floats{-1, -1});
}

TEST_CASE("a stream checks replicas if it is asked to after its buckets were fed") {
  on_line(2, [](const Line& mesh) {
    Floats g{by_rank(mesh.rank(), {1.0F, 7.0F})};
    sw::NormStream stream(mesh, {.check_replicas = false});
    stream.feed(g);
    stream.options().check_replicas = true;
    check_error([&] { std::ignore = stream.grad_norm(); }, {"replicated tensors differ"});
  });
}

TEST_CASE("the first copy of a gradient travels in several rounds") {
  on_line(2, [](const Line& mesh) {
    constexpr std::size_t count = (std::size_t{1} << 21) + 5;
    std::vector<double> small(3), d_small(3, 1), w(count), g(count);
    g[0] = 0x1p-20;
    g[count - 1] = mesh.rank() == 0 ? 0x1p-30 : 0;
    sw::Sgd optimizer(mesh, {.lr = 1});
    optimizer.add("small", small, d_small);
    optimizer.add("w", w, g);
    optimizer.step();
    CHECK(w[0] == -0x1p-20);
    CHECK(w[count - 1] == -0x1p-30);
    CHECK(small[2] == -1);
  });
}

TEST_CASE_TEMPLATE("statistics count each element once, in strips, blocks and tails, on any threads", T, float,
                   sw::bf16, sw::f16, double) {
  auto mesh = alone();
  sw::GradStats stats;
  // The small unit makes bf16 subnormal, which its quicker kernel leaves to the plain one.
  for (const double unit : {1.0, std::is_same_v<T, sw::bf16> ? 0x1p-130 : 0x1p-20}) {
    mesh.set_threads(unit == 1 ? 3 : 1);
    const std::size_t counts[] = {1, 37, 1029, 16384, 300'007, 20'000};
    std::vector<std::vector<T>> tensors;
    tensors.reserve(std::size(counts));
    sw::GradSet grads{mesh};
    for (const std::size_t count : counts) {
      std::vector<T>& values = tensors.emplace_back(count, static_cast<T>(unit));
      for (std::size_t i = 2; i < count; i += 3) values[i] = static_cast<T>(i % 2 == 0 ? 0.0 : -0.0);
      values[(count - 1) / 4 * 3] = static_cast<T>(-4 * unit);
      grads.add(std::to_string(count), values);
    }
    std::ignore = sw::grad_norm(mesh, {.statistics = &stats}, grads);
    for (const std::size_t count : counts) {
      const sw::TensorStats& found = stats[std::to_string(count)];
      const std::size_t zeros = count / 3;
      CHECK(std::cmp_equal(found.zeros, zeros));
      CHECK(found.max_magnitude == 4 * unit);
      CHECK(found.norm / unit == doctest::Approx(std::sqrt(static_cast<double>(count - zeros + 15))).epsilon(1e-13));
    }
  }
}
