// What the optimizer must not take on trust: which parameters take part, their copies, its stream, and loaded state.
#include <cmath>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

namespace {

using Params = sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>>;

double count_in(const sw::StateDict& state, std::string_view name) {
  return *static_cast<const double*>(state.find(name)->data());
}

}  // namespace

TEST_CASE("a group inherits the options that it does not name") {
  sw::AdamW optimizer(sw::make_mesh<dp>({1}, sw::Solo{}), {.lr = 1e-5});
  const sw::AdamWOptions& group = optimizer.group(optimizer.add_group({.weight_decay = 0}));
  CHECK(group.lr == 1e-5);
  CHECK(group.weight_decay == 0);
  check_error([&] { optimizer.group(5); }, {"no group 5"});
}

TEST_CASE("a parameter that sits out, is frozen or joins late counts its own steps") {
  on_line(2, [](const Line& mesh) {
    Floats a{1}, b{1}, late{1}, alone{1}, da{3}, db{4}, d_late{4}, d_alone{4};
    sw::AdamW optimizer(mesh, {.lr = 0.1});
    optimizer.add("a", a, da);
    optimizer.add("b", b, db);
    optimizer.sit_out("b");
    CHECK(optimizer.step({.zero_grads = false}).norm == 3);
    CHECK(b[0] == 1);
    optimizer.freeze("b");
    optimizer.step();
    optimizer.step();
    CHECK(b[0] == 1);
    optimizer.unfreeze("b");
    optimizer.add("late", late, d_late);
    sw::AdamW fresh(mesh, {.lr = 0.1});
    fresh.add("alone", alone, d_alone);
    for (const float gradient : {4.0F, -1.0F}) {
      db[0] = d_late[0] = d_alone[0] = gradient;
      optimizer.step();
      fresh.step();
      CHECK(b == alone);
      CHECK(late == alone);
    }
    const sw::StateDict saved = sw::gather_state(mesh, optimizer.state());
    CHECK(count_in(saved, "step") == 5);
    CHECK(count_in(saved, "a.step") == 5);
    CHECK(count_in(saved, "b.step") == 2);
    optimizer.sit_out("late");
    optimizer.step();
    sw::load_state(mesh, optimizer.state(), saved);
    optimizer.step();
    fresh.step();
    CHECK(b == alone);
    CHECK(late == alone);

    check_error([&] { optimizer.freeze("c"); }, {"no parameter named \"c\""});
    if (mesh.rank() == 1) optimizer.sit_out("a");
    check_error([&] { optimizer.step(); }, {"must list the same ones"});
    CHECK(b == alone);
  });
}

TEST_CASE("state of version 1, with one count of steps, loads and resumes") {
  on_line(1, [](const Line& mesh) {
    Floats w{0}, g{1}, saved_w{1}, first{0.5}, second{0.25};
    std::vector<double> step{2};
    sw::StateDict old;
    old.add("w", saved_w);
    old.add("w.exp_avg", first);
    old.add("w.exp_avg_sq", second);
    old.add("step", step);
    sw::AdamW optimizer(mesh, {.lr = 0.1, .beta1 = 0.5, .beta2 = 0.5, .eps = 0, .weight_decay = 0});
    optimizer.add("w", w, g);
    for (const double bad : {std::nan(""), -1.0, 2.5}) {
      step[0] = bad;
      check_error([&] { sw::load_state(mesh, optimizer.state(), old); }, {"\"step\" must be a whole number"});
    }
    CHECK(w[0] == 0);
    step[0] = 2;
    sw::load_state(mesh, optimizer.state(), old);
    optimizer.step();
    CHECK(w[0] == doctest::Approx(1 - 0.1 * (0.75 / 0.875) / std::sqrt(0.625 / 0.875)));
    CHECK(count_in(optimizer.state(), "w.step") == 3);
  });
}

TEST_CASE("a load cannot swap the target's own tensors") {
  on_line(1, [](const Line& mesh) {
    Floats a{1}, b{2};
    sw::StateDict target, swapped;
    target.add("a", a), target.add("b", b);
    swapped.add("a", b), swapped.add("b", a);
    check_error([&] { sw::load_state(mesh, target, swapped); }, {"overlaps its target or another"});
    sw::load_state(mesh, target, target);
    CHECK(a[0] == 1);
    CHECK(b[0] == 2);
  });
}

TEST_CASE("copies of a parameter and of its state must start equal, and be loaded equal") {
  on_line(2, [](const Line& mesh) {
    Floats w{by_rank(mesh.rank(), {1.0F, 7.0F})}, g{1};
    sw::AdamW optimizer(mesh);
    optimizer.add("w", w, g);
    check_error([&] { optimizer.step(); }, {"equal copies", "rank 1: \"w\""});
    w[0] = 1;
    optimizer.step();
    sw::StateDict saved = sw::gather_state(mesh, optimizer.state());
    Floats moment{static_cast<float>(mesh.rank())};
    saved.erase("w.exp_avg");
    saved.add("w.exp_avg", moment);
    sw::load_state(mesh, optimizer.state(), saved);
    const float before = w[0];
    check_error([&] { optimizer.step(); }, {"\"w.exp_avg\""});
    CHECK(w[0] == before);
  });
}

TEST_CASE("noise in a replicated gradient does not part the copies, and equal copies cost nothing more") {
  on_ranks(4, [](const TestBackend& backend) {
    const Square mesh = sw::make_mesh<dp, tp>({2, 2}, backend);
    const int rank = mesh.rank();
    Floats w{1}, dw{1}, bias{0}, d_bias{0}, first_bias{0}, d_first{0};
    // These are replicated over dp alone, and the gradient is strided.
    std::vector<sw::bf16> rows(1500, sw::bf16{0.0F}), d_rows(3000, sw::bf16{0x1p-20F});
    std::vector<double> wide(3), d_wide(3, 1e-7);
    sw::AdamW optimizer(mesh);
    optimizer.add("w", w, dw);
    optimizer.add("bias", bias, d_bias);
    optimizer.add("rows", sw::view<sw::Shard<0, tp>>(mesh, rows, sw::shape(3000)),
                  sw::view<sw::Shard<0, tp>>(mesh, d_rows, sw::shape(3000), {.strides = {2}}));
    optimizer.add("wide", wide, d_wide);
    sw::AdamW alone(sw::make_mesh<dp>({1}, sw::Solo{}));
    alone.add("bias", first_bias, d_first);
    sw::NormStream stream(mesh);
    for (int step = 0; step < 100; ++step) {
      const bool differs = rank == 3 - step % 3;
      d_first[0] = 1e-7F;
      d_bias[0] = differs && step % 4 == 0 ? -1e-7F : 1e-7F;
      d_rows[2 * (step + 1024)] = sw::bf16{rank == 3 && step % 4 == 1 ? -0x1p-20F : 0x1p-20F};
      d_wide[2] = differs && step % 4 == 2 ? std::nextafter(1e-7, 1) : 1e-7;
      const bool streams = step % 5 == 4;
      if (streams)
        stream.feed(dw, d_bias, sw::view<sw::Shard<0, tp>>(mesh, d_rows, sw::shape(3000), {.strides = {2}}), d_wide);
      std::ignore = backend.take_traffic();
      streams ? optimizer.step({}, stream) : optimizer.step();
      const Traffic traffic = backend.take_traffic();
      if (step > 0) CHECK((traffic.collectives == 1 && traffic.exchanges == 0) == (step % 4 == 3));
      alone.step();
    }
    CHECK(bias == first_bias);
    sw::check_replicas(mesh, sw::view<sw::Shard<0, tp>>(mesh, rows, sw::shape(3000)), wide);
  });
}

TEST_CASE("a step clears sharded gradients, and a parameter with none sits out") {
  on_line(2, [](const Line& mesh) {
    Params params(mesh);
    sw::Sgd optimizer(mesh, {.lr = 1, .momentum = 0.5});
    const auto w = params.add<float>("w", sw::shape(2));
    params.attach(optimizer);
    const auto late = params.add<sw::bf16>("late", sw::shape(2));
    Floats half{0.5, 0.5};
    params.reduce_grad(w, sw::view<sw::Partial<dp>>(mesh, half));
    for (int step = 0; step < 10; ++step) optimizer.step();
    CHECK(sw::sum(mesh, w.value) == -2);
    CHECK(count_in(optimizer.state(), "w.step") == 1);
    if (mesh.rank() == 1) late.grad.data()[0] = 4;  // written directly, on one rank alone
    optimizer.step();
    CHECK(sw::sum(mesh, params.gather(late)) == -4);
    half[0] = std::nanf("");
    params.reduce_grad(w, sw::view<sw::Partial<dp>>(mesh, half));
    CHECK(optimizer.step().skipped);
    CHECK(sw::count_zeros(mesh, w.grad) == 2);

    sw::Sgd other(mesh);
    other.add("late", late.value, late.grad);
    check_error([&] { other.step(); }, {"would go stale", "attach"});
    check_error([&] { Params(mesh).reduce_grad(w, sw::view<sw::Partial<dp>>(mesh, half)); }, {"another set"});
  });
}

TEST_CASE("a list of small sharded parameters takes no more messages than one, and a prefetched list only agrees") {
  on_ranks(2, [](const TestBackend& backend) {
    const Line mesh = sw::make_mesh<dp>({2}, backend);
    Params params(mesh);
    Floats terms{1, 2, 3, 4};
    std::vector<Params::Handle<float, 1>> handles;
    for (const char* name : {"a", "b", "c"}) handles.push_back(params.add<float>(name, sw::shape(4)));
    const auto matrix = params.add<float>("m", sw::shape(2, 2));
    const std::vector gradients(3, sw::view<sw::Partial<dp>>(mesh, terms));
    const auto square = sw::view<sw::Partial<dp>>(mesh, terms, sw::shape(2, 2));
    const auto calls_in = [&](const std::function<void()>& call) {
      std::ignore = backend.take_traffic();
      call();
      const Traffic traffic = backend.take_traffic();
      return traffic.collectives + traffic.exchanges + traffic.native_calls;
    };
    const int one = calls_in([&] { std::ignore = params.gather(matrix); });
    CHECK(calls_in([&] { std::ignore = params.gather(handles, matrix); }) == one);
    CHECK(calls_in([&] { params.reduce_grads(std::tie(handles, matrix), std::tie(gradients, square)); }) == one);
    params.prefetch(handles, matrix);
    if (backend.allows_threads()) CHECK(calls_in([&] { std::ignore = params.gather(matrix, handles); }) == one - 1);

    const std::span<const Params::Handle<float, 1>> all = handles;
    check_error([&] { params.reduce_grads(all.first(2 + mesh.rank()), gradients); }, {"differ in length"});
    check_error([&] { params.reduce_grads(std::tie(matrix, matrix), std::tie(square, square), true); }, {"twice"});
    CHECK(sw::sum(mesh, matrix.grad) == 20);
  });
}

TEST_CASE("a prefetch never gives old weights, and its misuse is refused on all ranks") {
  const auto check = [](const auto& a, const auto& b, Params& params, const Line& mesh) {
    const bool first_rank = mesh.rank() == 0;
    const auto total = [&](const auto& handle) { return sw::sum(mesh, params.gather(handle)); };
    sw::Sgd optimizer(mesh, {.lr = 1});
    params.attach(optimizer);
    Floats ones{1, 1};

    params.prefetch(a, a);
    if (first_rank) a.value += 1;
    params.prefetch(a, b);
    CHECK(total(a) == 1);
    if (!first_rank) params.set(b, sw::view(mesh, ones));
    CHECK(total(b) == 1);
    params.prefetch(b, a);
    if (first_rank) a.value.data()[0] = 3, params.refresh(a);
    const auto [once, again] = params.gather(a, a);
    CHECK(sw::sum(mesh, once) + sw::sum(mesh, again) == 6);

    const sw::StateDict saved = sw::gather_state(mesh, params.state());
    params.reduce_grad(b, sw::view<sw::Partial<dp>>(mesh, ones));
    check_error([&] { optimizer.step(); }, {"\"b\"", "still being moved"});
    check_error([&] { sw::load_state(mesh, params.state(), saved); }, {"\"b\"", "still being moved"});
    sw::redistribute_into(mesh, a.value, sw::eval(a.value));  // a gather has released this one
    CHECK(total(b) == 1);
    params.prefetch(b);
    if (first_rank) params.drop_prefetches();
    check_error([&] { total(b); }, {"prefetched parameters"});
    params.drop_prefetches();
    optimizer.step();
    CHECK(total(b) == -3);

    check_error([&] { first_rank ? params.prefetch(a) : void(total(a)); }, {"params.prefetch", "params.gather"});
    check_error([&] { params.prefetch(first_rank ? a : b); }, {"must list the same"});
    params.prefetch(a, b);
    check_error([&] { total(first_rank ? a : b); }, {"must list the same"});
    params.drop_prefetches();
    Params others(mesh);
    const auto stranger =
        others.add<typename std::remove_cvref_t<decltype(a.working)>::element_type>("a", sw::shape(2));
    check_error([&] { params.prefetch(first_rank ? a : stranger); }, {"another set"});
    check_error([&] { total(first_rank ? a : stranger); }, {"another set"});
    check_error([&] { params.refresh(stranger); }, {"another set"});
    CHECK(total(a) == 3);
    params.prefetch(a, b);  // the set is destroyed with this in flight
  };
  for (const bool subgroups : {true, false}) {
    on_line(2, [&](const Line& mesh) {
      TestBackend::features.subgroups = subgroups;
      const auto check_with = [&]<class T>(T /*type*/) {
        Params params(mesh);
        const auto a = params.add<T>("a", sw::shape(2)), b = params.add<T>("b", sw::shape(2));
        check(a, b, params, mesh);
      };
      check_with(0.0F), check_with(sw::bf16{});
      TestBackend::features = {};
      sw::barrier(mesh);
    });
  }
}

TEST_CASE("a step whose state could overflow is skipped") {
  on_line(1, [](const Line& mesh) {
    Floats w{1}, g{1e22F};
    sw::AdamW optimizer(mesh);
    optimizer.add("w", w, g);
    const sw::StepResult result = optimizer.step();
    CHECK(result.skipped);
    CHECK(result.finite);
    CHECK(w[0] == 1);
    CHECK_FALSE(optimizer.step({.max_norm = 1}).skipped);
    CHECK_FALSE(optimizer.step({.norm = {.loss_scale = 1e10}}).skipped);
    std::vector<double> wide{1}, d_wide{1e22};
    sw::AdamW of_doubles(mesh);
    of_doubles.add("w", wide, d_wide);
    CHECK_FALSE(of_doubles.step().skipped);
  });
}

TEST_CASE("an option on a step or on its stream applies once, and the stream must have seen the gradients") {
  on_line(1, [](const Line& mesh) {
    Floats w{1, 1}, g{32768, 32768};
    sw::Sgd optimizer(mesh, {.lr = 0.1});
    optimizer.add("w", w, g);
    sw::NormStream stream(mesh);
    stream.feed(std::span(g).first(1));
    stream.feed(std::span(g).last(1));
    CHECK(optimizer.step({.norm = {.p = 1, .loss_scale = 65536}}, stream).norm == 1);
    CHECK(w[0] == doctest::Approx(0.95));
    check_error([&] { optimizer.step({}, stream); }, {"nothing has been fed"});
    stream.options().loss_scale = 2;
    stream.feed(g);
    check_error([&] { optimizer.step({.norm = {.loss_scale = 4}}, stream); }, {"different values of loss_scale"});
    stream.feed(w);
    check_error([&] { optimizer.step({}, stream); }, {"other elements"});
    CHECK(w[0] == doctest::Approx(0.95));
  });
}

TEST_CASE("a stream refuses a round with no feed, and a buffer that is refilled") {
  on_line(1, [](const Line& mesh) {
    Floats g{300, 400};
    sw::NormStream stream(mesh);
    stream.feed(g);
    CHECK(stream.grad_norm() == 500);
    check_error([&] { stream.clip_grad_norm(1); }, {"nothing has been fed"});
    stream.feed(g);
    g[0] = 3;
    stream.feed(g);
    check_error([&] { std::ignore = stream.grad_norm(); }, {"changed in between"});
    stream.feed(g);
    stream.options().p = 1;
    CHECK(stream.grad_norm() == 403);
  });
}

TEST_CASE("noise in a clip group of its own passes beside a larger norm, and a NaN there skips the step") {
  on_line(2, [](const Line& mesh) {
    for (const int noisy : {0, 1}) {
      Floats w{1}, dw{1}, b{1}, db{mesh.rank() == 0 ? 1e-12F : -1e-12F};
      sw::Sgd optimizer(mesh, {.lr = 0.5});
      optimizer.add_clip_group(10);
      optimizer.add("w", w, dw, {.clip_group = 1 - noisy});
      optimizer.add("b", b, db, {.clip_group = noisy});
      CHECK(!optimizer.step().skipped);
      CHECK(w[0] == 0.5);
      db[0] = mesh.rank() == 0 ? 0.1F : -0.1F;
      check_error([&] { optimizer.step(); }, {"replicated tensors differ", "\"b\""});
      db[0] = std::nanf("");
      CHECK(optimizer.step().skipped);
      CHECK(w[0] == 0.5);
      sw::NormStream stream(mesh);
      stream.feed(dw, db);
      check_error([&] { optimizer.step({}, stream); }, {"2 clip groups"});
    }
  });
}

TEST_CASE("a scale too small for a float still clips a step") {
  on_line(1, [](const Line& mesh) {
    Floats w{0}, g{0x1p120F};
    sw::Sgd optimizer(mesh, {.lr = 1});
    optimizer.add("w", w, g);
    optimizer.step({.max_norm = 0x1p-40});
    CHECK(w[0] == -0x1p-40F);
  });
}

TEST_CASE("momentum needs its state, a load needs a writable target, and refresh rewrites the gathered copy") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, g{1};
    sw::Sgd optimizer(mesh);
    optimizer.add("w", w, g);
    optimizer.group().momentum = 0.9;
    check_error([&] { optimizer.step(); }, {"no state for momentum"});

    sw::StateDict target, source;
    target.add("w", std::as_const(w));
    source.add("w", g);
    check_error([&] { sw::load_state(mesh, target, source); }, {"is const"});

    Params params(mesh);
    const auto p = params.add<sw::bf16>("p", sw::shape(2));
    sw::assign(p.value, 3);
    params.refresh(p);
    CHECK(sw::sum(mesh, params.gather(p)) == 6);
  });
}

TEST_CASE("the update has the bits of each operation rounded by itself, whatever runs it") {
  on_line(1, [](const Line& mesh) {
    Floats w(100), g(100);
    for (std::size_t i = 0; i < w.size(); ++i)
      w[i] = 1 / static_cast<float>(i + 3), g[i] = 7 / static_cast<float>(i + 11);
    const Floats start = w;
    sw::AdamW optimizer(mesh, {.lr = 0.25, .beta1 = 0.75, .beta2 = 0.9375, .eps = 0.125, .weight_decay = 0.3});
    optimizer.add("w", w, g);
    optimizer.step();
    // Each result passes through memory, so that this file's compiler cannot fuse anything either.
    const auto f = [](float value) -> float {
      const volatile float stored = value;
      return stored;
    };
    for (std::size_t i = 0; i < w.size(); ++i) {
      const float divisor = f(f(f(std::sqrt(f(f(0.0625F * g[i]) * g[i]))) * 4) + 0.125F);
      CHECK(w[i] == f(static_cast<float>(1 - 0.25 * 0.3) * start[i]) - f(f(0.25F * g[i]) / divisor));
    }
  });
}

TEST_CASE("a weight that outgrows its type saturates, and the result says so") {
  const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  const auto check = [&]<class T>(T largest, double lr) {
    for (const std::size_t at : {5, 70, 99}) {
      std::vector<T> w(100), g(100);
      sw::Sgd optimizer(mesh, {.lr = lr});
      optimizer.add("w", w, g);
      w[at] = static_cast<T>(-static_cast<double>(largest));
      CHECK_FALSE(optimizer.step().saturated);
      g[at] = static_cast<T>(1.0F);
      CHECK(optimizer.step().saturated);
      CHECK(static_cast<double>(w[at]) == -static_cast<double>(largest));
      g[at] = static_cast<T>(-1.0F);
      CHECK(!optimizer.step().saturated);
      CHECK(static_cast<double>(w[at]) > -static_cast<double>(largest));
    }
  };
  check(sw::f16{65504.0F}, 64);
  check(sw::bf16{0x1.fep127F}, 1e38);
  check(std::numeric_limits<float>::max(), 1e38);
  check(std::numeric_limits<double>::max(), 1e308);

  Floats master{65504}, g{-1}, still{1}, zero{0};
  std::vector<sw::f16> copy(1);
  sw::Sgd optimizer(mesh, {.lr = 64});
  optimizer.add("w", master, g, copy);
  CHECK(optimizer.step().saturated);
  CHECK(master[0] == 65568);
  CHECK(static_cast<float>(copy[0]) == 65504);
  sw::AdamW without_eps(mesh, {.eps = 0, .weight_decay = 0});
  without_eps.add("w", still, zero);
  without_eps.step();
  CHECK(still[0] == 1);
}

TEST_CASE("a step's result keeps its clip groups' values") {
  for (const int groups : {2, 6}) {
    Floats w{1}, g{3};
    sw::Sgd optimizer(sw::make_mesh<dp>({1}, sw::Solo{}));
    for (int i = 1; i < groups; ++i) optimizer.add_clip_group(1);
    optimizer.add("w", w, g, {.clip_group = groups - 1});
    const sw::StepResult first = optimizer.step();
    g[0] = 7;
    optimizer.add_clip_group(1);
    optimizer.step();
    CHECK(std::span<const sw::ClipResult>(first.clip_groups).back().norm == 3);
    check_error([&] { first.clip_groups[groups]; }, {"no clip group"});
  }
}

TEST_CASE("a parameter that is left out of a load keeps its count of steps") {
  on_line(1, [](const Line& mesh) {
    Floats w{1}, u{1}, g{1}, h{1};
    sw::AdamW optimizer(mesh);
    optimizer.add("w", w, g);
    optimizer.step();
    const sw::StateDict saved = sw::gather_state(mesh, optimizer.state());
    for (int step = 0; step < 5; ++step) optimizer.step();
    optimizer.add("u", u, h);
    optimizer.step();
    sw::StateDict target = optimizer.state();
    for (const char* name : {"u", "u.exp_avg", "u.exp_avg_sq", "u.step"}) target.erase(name);
    sw::load_state(mesh, target, saved);
    optimizer.step();
    CHECK(count_in(optimizer.state(), "u.step") == 2);
    CHECK(count_in(optimizer.state(), "w.step") == 2);
  });
}

TEST_CASE("two optimizers can divide a set of sharded parameters by freezing") {
  on_line(2, [](const Line& mesh) {
    Params params(mesh);
    const auto a = params.add<float>("a", sw::shape(2)), b = params.add<float>("b", sw::shape(2));
    sw::Sgd first(mesh, {.lr = 1}), second(mesh, {.lr = 2});
    params.attach(first), params.attach(second);
    first.freeze("b"), second.freeze("a");
    Floats half{0.5, 0.5};
    for (int step = 0; step < 3; ++step) {
      for (const auto* parameter : {&a, &b})
        params.reduce_grad(*parameter, sw::view<sw::Partial<dp>>(mesh, half), true);
      if (step == 2) second.freeze("b");
      first.step(), second.step();
    }
    CHECK(sw::sum(mesh, a.value) == -6);
    CHECK(sw::sum(mesh, b.value) == -8);
    CHECK(sw::sum(mesh, b.grad) == 0);
  });
}

TEST_CASE("zero_grads covers parameters that are frozen or sit out, and all ranks must ask for it") {
  on_line(2, [](const Line& mesh) {
    Floats a{0}, b{0, 0}, da{1}, db{1, 7, 1};
    sw::Sgd optimizer(mesh, {.lr = 1});
    optimizer.add("a", a, da);
    optimizer.add("b", sw::view(mesh, b), sw::view(mesh, db, sw::shape(2), {.strides = {2}}));
    optimizer.freeze("a"), optimizer.sit_out("b");
    check_error([&] { optimizer.step({.zero_grads = mesh.rank() == 0}); }, {"zero_grads"});
    optimizer.step();
    CHECK(da[0] == 1);
    CHECK(db[0] == 1);
    optimizer.sit_out("b");
    optimizer.step({.zero_grads = true});
    CHECK(da == Floats{0});
    CHECK(db == Floats{0, 7, 0});
    CHECK(a[0] == 0);
    CHECK(b == Floats{0, 0});
  });
}

TEST_CASE("a gather sees what the library has written to the master weights") {
  on_line(2, [](const Line& mesh) {
    Params params(mesh);
    const auto w = params.add<sw::bf16>("w", sw::shape(2));
    sw::fill_uniform(w.value, 1, 3, 3);
    CHECK(sw::sum(mesh, params.gather(w)) == 6);
    sw::assign(w.value, w.value + 1);
    CHECK(sw::sum(mesh, params.gather(w)) == 8);
    Floats whole{5, 6};
    sw::StateDict target, source;
    target.add("w", w.value), source.add("w", whole);
    sw::load_state(mesh, target, source);
    CHECK(sw::sum(mesh, params.gather(w)) == 11);
    w.value.data()[0] = 1;
    params.refresh(w);
    CHECK(sw::sum(mesh, params.gather(w)) == 2);
  });
}

TEST_CASE("setting a sharded parameter's replicas to different values is refused by the next step") {
  on_square(1, 2, [](const Square& mesh) {
    sw::ShardedParams<Square, dp, sw::Resident<sw::Cpu>> params(mesh);
    const auto w = params.add<float>("w", sw::shape(2));
    sw::Sgd optimizer(mesh);
    params.attach(optimizer);
    optimizer.step();
    params.set(w, w.value + mesh.rank());
    check_error([&] { optimizer.step(); }, {"equal copies"});
  });
}

TEST_CASE("a stream's bucket must be final, and placed as the optimizer's gradient is") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, g{by_rank(mesh.rank(), {3.0F, 4.0F})};
    sw::Sgd optimizer(mesh, {.lr = 1});
    optimizer.add("w", w, g);
    sw::NormStream stream(mesh);
    stream.feed(sw::view<sw::Partial<dp>>(mesh, g));
    check_error([&] { optimizer.step({}, stream); }, {"or other placements"});
    stream.feed(sw::view<sw::Ragged<dp>>(mesh, g));
    check_error([&] { optimizer.step({}, stream); }, {"or other placements"});
    stream.feed(g);
    sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, g));
    check_error([&] { optimizer.step({}, stream); }, {"changed after it was fed"});
    stream.feed(g);
    CHECK(optimizer.step({}, stream).norm == 7);
    CHECK(w[0] == -6);
  });
}

TEST_CASE("a step that looks for unused parameters is not held to an earlier call's lists") {
  on_line(2, [](const Line& mesh) {
    Params params(mesh);
    params.add<float>("w", sw::shape(2));
    sw::Sgd optimizer(mesh);
    params.attach(optimizer);
    Floats values(1 + mesh.rank());
    check_error([&] { sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, values)); }, {"must list the same ones"});
    CHECK_FALSE(optimizer.step().skipped);
  });
}
