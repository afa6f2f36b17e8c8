// Laws of the training step, against the same arithmetic in double. Include it after a `Rig`.
#pragma once

#include <algorithm>
#include <shardwise/train.hpp>

#include "../math/whole.hpp"

namespace {

double norm_of(const Whole& whole) {
  return std::sqrt(std::inner_product(whole.values.begin(), whole.values.end(), whole.values.begin(), 0.0));
}

/// One parameter under torch.optim's documented algorithms.
struct Reference {
  Whole value;
  std::vector<double> first = std::vector<double>(value.values.size());
  std::vector<double> second = first;
  int steps = 0;

  void step(const sw::AdamWOptions& o, const Whole& gradient, double scale) {
    ++steps;
    for (std::size_t i = 0; i < first.size(); ++i) {
      const double g = gradient.values[i] * scale;
      first[i] = o.beta1 * first[i] + (1 - o.beta1) * g;
      second[i] = o.beta2 * second[i] + (1 - o.beta2) * g * g;
      value.values[i] -= o.lr * o.weight_decay * value.values[i];
      value.values[i] -= o.lr * first[i] / (1 - std::pow(o.beta1, steps)) /
                         (std::sqrt(second[i] / (1 - std::pow(o.beta2, steps))) + o.eps);
    }
  }

  void step(const sw::SgdOptions& o, const Whole& gradient, double scale) {
    ++steps;
    for (std::size_t i = 0; i < first.size(); ++i) {
      double g = gradient.values[i] * scale + o.weight_decay * value.values[i];
      first[i] = steps == 1 ? g : o.momentum * first[i] + (1 - o.dampening) * g;
      if (o.momentum != 0) g = o.nesterov ? g + o.momentum * first[i] : first[i];
      value.values[i] -= o.lr * g;
    }
  }
};

template <template <class> class Kind, class Options>
void check_steps(Rig& rig, std::uint64_t seed, const Index& shape, const Options& usual, const Options& other) {
  Reference master{Whole::random(shape, seed)};
  Reference wide{Whole::random(shape, seed + 1)};
  auto w = place<float, 2, Rows, Columns>(rig, master.value);
  auto w16 = place<sw::bf16, 2, Rows, Columns>(rig, master.value);
  auto dw = place<sw::bf16, 2, Rows, Columns>(rig, master.value);
  auto u = place<double, 2>(rig, wide.value);
  auto du_columns = place<double, 2>(rig, Whole::random({shape[1], shape[0]}, 0));
  const auto du = sw::transpose(du_columns);

  Kind<decltype(rig.mesh)> optimizer(rig.mesh, usual);
  optimizer.add("w", w, dw, w16);
  optimizer.add("u", u, du, {.group = optimizer.add_group(other)});
  for (int step = 0; step < 3; ++step) {
    const Whole g = Whole::random(shape, seed + 10 + step);
    sw::assign(dw, place<float, 2>(rig, g) * 64);
    sw::assign(du, place<float, 2>(rig, g) * 64);
    const sw::StepResult result =
        optimizer.step({.max_norm = 0.5, .norm = {.loss_scale = 64}, .zero_grads = step == 1});
    CHECK(result.norm == doctest::Approx(std::sqrt(2) * norm_of(g)));
    CHECK(sw::max(rig.mesh, sw::abs(dw) + sw::abs(du)) ==
          (step == 1 ? 0 : 128 * sw::max(rig.mesh, sw::abs(place<float, 2>(rig, g)))));
    master.step(usual, g, 64 * result.scale);
    wide.step(other, g, 64 * result.scale);
  }
  expect(rig, w, master.value, 8);
  expect(rig, w16, master.value, 1);
  expect(rig, u, wide.value, 64);
}

}  // namespace

TEST_CASE("the fused step is a clip and then AdamW or SGD") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{1 + extent(40), 60 + extent(90)};
    check_steps<sw::AdamW, sw::AdamWOptions>(rig, seed, shape, {.lr = 0.1},
                                             {.lr = 0.3, .beta1 = 0.5, .eps = 1e-3, .weight_decay = 0});
    check_steps<sw::Sgd, sw::SgdOptions>(rig, seed, shape, {.lr = 2, .momentum = 0.9, .nesterov = true},
                                         {.lr = 0.5, .weight_decay = 0.1});
    check_steps<sw::Sgd, sw::SgdOptions>(rig, seed, shape, {.lr = 2}, {.lr = 1, .momentum = 0.8, .dampening = 0.3});
  });
}

TEST_CASE("a streamed norm has the ordinary bits, and statistics describe each tensor") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Whole a = Whole::random({extent(50), 200 + extent(300)}, seed);
    Whole b = Whole::random({1 + extent(9), 3}, seed + 1);
    auto x = place<sw::bf16, 2, Rows>(rig, a);
    auto y = place<float, 2>(rig, b);
    auto z = place<float, 2, Columns>(rig, b);
    sw::NormStream stream(rig.mesh);
    for (const double p : {2.0, 1.0}) {
      stream.options().p = p;
      stream.feed(x);
      stream.feed(y, z);
      if (p == 1) stream.feed(y);
      CHECK(stream.grad_norm() == sw::grad_norm(rig.mesh, {.p = p}, x, y, z));
    }

    sw::GradSet grads{rig.mesh};
    grads.add("x", x);
    grads.add("group", std::tie(y, z));
    sw::GradStats stats;
    CHECK(sw::grad_norm(rig.mesh, {.loss_scale = 2, .statistics = &stats}, grads) ==
          sw::grad_norm(rig.mesh, grads) / 2);
    CHECK(stats["x"].norm == doctest::Approx(norm_of(a) / 2).epsilon(1e-13));
    CHECK(stats["group"].norm == doctest::Approx(std::sqrt(2) * norm_of(b) / 2).epsilon(1e-13));
    CHECK(stats["x"].zeros == std::ranges::count(a.values, 0));
    CHECK(stats["group"].zeros == 2 * std::ranges::count(b.values, 0));
    CHECK(stats["x"].max_magnitude == sw::max(rig.mesh, sw::abs(x)) / 2);
    CHECK(stats["group"].finite);
    if (rig.mesh.rank() + 1 == rig.mesh.size()) b.values[2] = std::nan("");
    sw::assign(y, place<float, 2>(rig, b));
    CHECK_FALSE(sw::clip_grad_norm(rig.mesh, 1.0F, {.statistics = &stats}, grads).finite);
    CHECK(stats.tensors()[0].finite);
    CHECK(!stats.tensors()[1].finite);
  });
}

TEST_CASE("offloaded parameters gather, reduce and step as resident ones do") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    using M = decltype(rig.mesh);
    using Device = typename decltype(place<float, 1>(rig, Whole::random({1}, 0)))::device;
    const Index shape{extent(30), extent(30)};
    const auto train = [&]<class Policy>(Policy /*policy*/) {
      sw::ShardedParams<M, dp, Policy> params(rig.mesh);
      sw::AdamW optimizer(rig.mesh, {.lr = 0.1});
      Reference expected{Whole::random(shape, seed)};
      const auto w = params.template add<sw::bf16, sw::Shard<0, tp>>("w", sw::shape(shape[0], shape[1]));
      const auto start = place<float, 2>(rig, expected.value);
      if constexpr (std::same_as<Policy, sw::Offloaded>) {
        static_assert(std::same_as<typename decltype(w.value)::device, sw::Cpu>);
        params.set(w, sw::to_host(start));
      } else {
        params.set(w, start);
      }
      params.attach(optimizer);
      for (int step = 0; step < 2; ++step) {
        const auto whole = params.gather(w);
        static_assert(std::same_as<decltype(whole), const sw::TensorOn<M, sw::bf16, 2, Device, sw::Shard<0, tp>>>);
        expect(rig, whole, expected.value, 1);
        const Whole g = Whole::random(shape, seed + step + 1);
        const auto pending = place<sw::bf16, 2, sw::Shard<0, tp>, sw::Partial<dp>>(rig, g);
        params.reduce_grad(w, pending);
        params.reduce_grad(w, pending, true);
        CHECK(optimizer.step().norm == doctest::Approx(2 * norm_of(g)));
        expected.step(optimizer.group(), g, 2);
      }
      expect(rig, w.value, expected.value, 8);
    };
    train(sw::Offloaded{});
    train(sw::Resident<Device>{});
  });
}

TEST_CASE("lists of sharded parameters, prefetched or not, have the bits of one call for each") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    using M = decltype(rig.mesh);
    using Device = typename decltype(place<float, 1>(rig, Whole::random({1}, 0)))::device;
    const Index shape{extent(30), extent(30)};
    const Index length{extent(30)};
    const auto bytes = [](const auto& tensor) {
      const auto copy = sw::to_host(tensor);
      return std::string(reinterpret_cast<const char*>(copy.data()), copy.local_size() * sizeof(*copy.data()));
    };
    const auto check = [&]<class Policy>(Policy /*policy*/) {
      sw::ShardedParams<M, dp, Policy> params(rig.mesh);
      const auto w = params.template add<sw::bf16, sw::Shard<0, tp>>("w", sw::shape(shape[0], shape[1]));
      const auto gain = params.template add<sw::bf16>("gain", sw::shape(length[0]));
      const std::vector biases{params.template add<float>("b0", sw::shape(length[0])),
                               params.template add<float>("b1", sw::shape(length[0]))};
      const auto randomize = [&](const auto& handle, std::uint64_t salt) {
        sw::fill_normal(handle.value, seed + salt);
      };
      randomize(w, 0), randomize(gain, 1), randomize(biases[0], 2), randomize(biases[1], 3);
      const auto one_by_one = [&] {
        return std::vector{bytes(params.gather(w)), bytes(params.gather(biases[0])), bytes(params.gather(biases[1])),
                           bytes(params.gather(gain))};
      };
      const auto together = [&] {
        const auto [whole_w, whole_biases, whole_gain] = params.gather(w, biases, gain);
        return std::vector{bytes(whole_w), bytes(whole_biases[0]), bytes(whole_biases[1]), bytes(whole_gain)};
      };
      const auto first = one_by_one();
      CHECK(together() == first);
      params.prefetch(gain, biases[1], w);
      CHECK(together() == first);
      params.prefetch(w, biases, gain);
      CHECK(one_by_one() == first);
      for (const bool has_copy : {false, true}) {
        params.prefetch(w, biases, gain);
        has_copy ? randomize(gain, 4) : randomize(biases[1], 5);
        const auto changed = together();
        CHECK(changed != first);
        CHECK(changed == one_by_one());
      }

      const auto dw = place<sw::bf16, 2, sw::Shard<0, tp>, sw::Partial<dp>>(rig, Whole::random(shape, seed + 6));
      auto d_gain = place<float, 1, sw::Partial<dp>>(rig, Whole::random(length, 0));
      auto d0 = sw::eval(d_gain), d1 = sw::eval(d_gain);
      // These terms differ between ranks, and their sums must be rounded.
      std::uint64_t salt = seed + 10 * rig.mesh.coord(dp{});
      for (auto* terms : {&d_gain, &d0, &d1}) sw::fill_normal(sw::detail::as_view(terms->elements()), ++salt);
      const std::vector d_biases{d0.view(), d1.view()};
      const auto take_grads = [&] {
        sw::barrier(rig.mesh);
        auto grads = std::vector{bytes(w.grad), bytes(biases[0].grad), bytes(biases[1].grad), bytes(gain.grad)};
        sw::zero(w.grad), sw::zero(biases[0].grad), sw::zero(biases[1].grad), sw::zero(gain.grad);
        return grads;
      };
      for (const bool accumulate : {false, true}) {
        params.reduce_grad(w, dw, accumulate);
        params.reduce_grad(gain, d_gain, accumulate);
        for (const int i : {0, 1}) params.reduce_grad(biases[i], d_biases[i], accumulate);
      }
      const auto expected = take_grads();
      for (const bool accumulate : {false, true})
        params.reduce_grads(std::tie(gain, w, biases), std::tie(d_gain, dw, d_biases), accumulate);
      CHECK(take_grads() == expected);
      params.prefetch(w, biases);  // the set is destroyed with this in flight
    };
    check(sw::Offloaded{});
    check(sw::Resident<Device>{});
    sw::barrier(rig.mesh);
  });
}

TEST_CASE("16-bit weights learn without masters, and round alike under any layout and on any device") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& /*extent*/) {
    const Whole start = Whole::random({7, 45}, seed);
    const auto train = [&]<class T>(T /*type*/) {
      auto whole = sw::to_host(place<T, 2>(rig, start));
      auto split = place<T, 2, Rows, Columns>(rig, start);
      auto whole_gradient = sw::eval(whole);
      auto split_gradient = sw::eval(split);
      const auto alone = sw::make_mesh<dp>({1}, sw::Solo{});
      sw::AdamW on_host(alone, {.lr = 1e-4});
      sw::AdamW sharded(rig.mesh, {.lr = 1e-4});
      on_host.add("w", whole.elements(), whole_gradient.elements());
      sharded.add("w", split, split_gradient);
      for (int step = 0; step < 8; ++step) on_host.step(), sharded.step();
      const Whole expected(start.shape,
                           [&](const Index& at) { return static_cast<float>(whole.data()[at[0] * 45 + at[1]]); });
      CHECK(expected.values != start.values);
      expect(rig, split, expected);
    };
    train(sw::bf16{});
    train(sw::f16{});
  });
}
