// What the training step promises about skipping, errors, threads, state and memory.
#include <algorithm>
#include <shardwise/train.hpp>

#include "../math/host_rig.hpp"

#ifdef _OPENMP
#include <omp.h>
#endif

TEST_CASE("all ranks skip a step together, and the loss scale follows") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, dw{0};
    sw::AdamW optimizer(mesh, {.lr = 0.25, .weight_decay = 0});
    optimizer.add("w", sw::view<Rows>(mesh, w, sw::shape(2)), sw::view<Rows>(mesh, dw, sw::shape(2)));
    sw::LossScaler scaler{.scale = 8, .growth_interval = 2};
    const auto step = [&](float on_rank_1, double skip_above) {
      dw[0] = static_cast<float>(scaler.scale) * by_rank(mesh.rank(), {3.0F, on_rank_1});
      const auto result =
          optimizer.step({.norm = {.loss_scale = scaler.scale}, .skip_above = skip_above, .zero_grads = true});
      scaler.update(result);
      CHECK(dw[0] == 0);
      return result;
    };
    const auto overflowed = step(std::nanf(""), 100);
    CHECK(overflowed.skipped);
    CHECK(!overflowed.finite);
    CHECK(scaler.scale == 4);
    const auto spiked = step(4, 4.9);
    CHECK(spiked.skipped);
    CHECK(spiked.finite);
    CHECK(spiked.norm == 5);
    CHECK(w[0] == 1);
    CHECK_FALSE(step(4, 5).skipped);
    CHECK(w[0] == doctest::Approx(0.75));  // a first step moves by lr, so the skipped ones left no trace
    CHECK(scaler.scale == 8);
  });
}

TEST_CASE("clip groups are clipped by their own norms, and 16-bit parameters work") {
  on_line(2, [](const Line& mesh) {
    Floats a{0, 0}, da{3, 4};
    std::vector b(40, sw::f16{1}), db(40, sw::f16{0});
    db[39] = sw::f16{8};
    sw::Sgd optimizer(mesh, {.lr = 1, .momentum = 0.5});
    optimizer.add("a", a, da);
    optimizer.add("b", b, db, {.clip_group = optimizer.add_clip_group(2)});
    const auto result = optimizer.step({.max_norm = 2.5, .norm = {.eps = 0}});
    CHECK(result.norm == 5);
    CHECK(result.clip_groups[1].norm == 8);
    CHECK(a == Floats{-1.5, -2});
    CHECK(b[39] == -1);
    CHECK(b[38] == 1);
    CHECK(da[0] == 3);
    CHECK(optimizer.state().find("b.momentum_buffer")->dtype() == sw::DType::f32);
  });
}

TEST_CASE("a step takes a streamed norm, also on a rounding tie") {
  on_line(2, [](const Line& mesh) {
    Floats w(2), dw{0x1p24, 0.5}, b(1), db{0.5};
    sw::Sgd optimizer(mesh, {.lr = 1});
    optimizer.add("w", w, dw);
    optimizer.add("b", b, db);
    sw::NormStream stream(mesh, {.p = 1, .eps = 0});
    stream.feed(db);
    check_error([&] { optimizer.step({}, stream); }, {"fed other elements than the optimizer's gradients"});
    stream.feed(db);
    stream.feed(dw);
    CHECK(optimizer.step({.max_norm = 1}, stream).norm == 0x1p24);
    CHECK(w[0] == -1);
    dw[0] = static_cast<float>(mesh.rank());
    stream.feed(dw);
    check_error([&] { stream.clip_grad_norm(1); }, {"replicated tensors differ"});
    stream.feed(std::span<float>());
    CHECK(stream.grad_norm() == 0);
  });
}

TEST_CASE("a first streamed step compares copies one by one, and Ragged state has no whole") {
  on_ranks(2, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<dp>({2}, backend);
    Floats w{1}, dw{1};
    sw::Sgd optimizer(mesh);
    optimizer.add("w", w, dw);
    sw::NormStream stream(mesh);
    for (const bool first : {true, false}) {
      stream.feed(dw);
      optimizer.step({}, stream);
      CHECK((backend.take_traffic().exchanges > 0) == first);
    }
    sw::StateDict experts;
    experts.add("experts", sw::view<sw::Ragged<dp>>(mesh, w));
    check_error([&] { std::ignore = sw::gather_state(mesh, experts); }, {"\"experts\" is Ragged"});
  });
}

TEST_CASE("an optimizer's bad input is an error on all ranks, with nothing changed") {
  on_line(2, [](const Line& mesh) {
    Floats w{1, 2}, dw{1, 1}, other(1 + mesh.rank()), more(2);
    const auto refuses = [&](const std::function<void(sw::AdamW<Line>&)>& misuse, std::string_view why) {
      sw::AdamW optimizer(mesh);
      optimizer.add("w", w, dw);
      misuse(optimizer);
      check_error([&] { optimizer.step({.skip_above = why == "skip_above" ? 1.0 + mesh.rank() : 9}); }, {why});
      CHECK(w == Floats{1, 2});
    };
    refuses([&](auto& o) { o.add("v", more, other); }, "rank 0: the parameter \"v\"");
    refuses([&](auto& o) { o.add("again", w, more); }, "add each parameter once");
    refuses([&](auto& o) { o.add("w", more, more); }, "already has a tensor named \"w\"");
    refuses([&](auto& o) { o.add("v", more, more, {.group = 3}); }, "no group 3");
    refuses([&](auto& o) { o.group().beta2 = mesh.rank(); }, "rank 1: beta2 must be in [0, 1)");
    refuses([&](auto& /*o*/) {}, "skip_above");
    sw::GradStats stats;
    check_error(
        [&] {
          sw::clip_grad_norm(mesh, 1.0F, {.statistics = &stats},
                             sw::view(mesh, w, {.name = std::to_string(mesh.rank())}));
        },
        {"same names"});
  });
}

TEST_CASE("loading lists every fault, and is all or nothing") {
  on_square(2, 2, [](const Square& mesh) {
    HostRig rig{mesh};
    const Whole values = Whole::random({7, 5}, 1);
    auto w = sw::zeros<float, Rows, Columns>(mesh, sw::shape(7, 5));
    std::vector<Floats> small(40, Floats(2));
    sw::StateDict model;
    model.add("w", w);
    for (int i = 0; i < 40; ++i) model.add("small" + std::to_string(i), small[i]);

    const auto flat_mesh = sw::reshape<ep>(mesh, {4});
    auto resharded = sw::zeros<float, sw::Shard<1, ep>>(flat_mesh, sw::shape(7, 5));
    fill_from(data_of(resharded), values);
    const Floats three(3);
    const std::vector<double> doubles(2);
    sw::StateDict saved;
    saved.add("w", resharded);
    saved.add("small0", three);
    saved.add("small1", doubles);
    if (mesh.rank() == 3) saved.add("stray", three);
    check_error([&] { sw::load_state(mesh, model, saved); },
                {"\"small0\" has the shape [3], but should have [2]", "\"small1\" is f64", "\"small2\" is missing",
                 "\"small9\" is missing", "rank 3: \"stray\" is unexpected"});
    CHECK(sw::norm(mesh, w) == 0);

    sw::StateDict just_w;
    just_w.add("w", w);
    for (const char* name : {"small0", "small1", "stray"}) saved.erase(name);
    sw::load_state(mesh, just_w, saved);
    expect(rig, w, values);
    sw::load_state(mesh, just_w, just_w);
    const sw::StateDict whole = sw::gather_state(mesh, just_w);
    const std::span flat(static_cast<const float*>(whole.find("w")->data()), 35);
    CHECK(std::ranges::equal(flat, values.values));
    sw::zero(w);
    sw::StateDict from_flat;
    from_flat.add("w", flat);
    sw::load_state(mesh, just_w, from_flat);
    expect(rig, w, values);
  });
}

TEST_CASE("the offloaded step uses the rank's cores though OpenMP was told one, and allocates nothing") {
  sw::run_ranks(1, [](const sw::Threads& backend) {
    const auto threads_now = [] { return std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}); };
    const auto mesh = sw::make_mesh<dp>({1}, backend);
    std::ptrdiff_t more_threads = 0;
#ifdef _OPENMP
    omp_set_num_threads(1);
    more_threads = std::min(mesh.core_share(), 2) - 1;
#endif
    sw::ShardedParams<std::remove_const_t<decltype(mesh)>, dp, sw::Offloaded> params(mesh);
    const auto w = params.add<sw::bf16>("w", sw::shape(300001));
    sw::AdamW optimizer(mesh, {.lr = 1});
    params.attach(optimizer);
    sw::assign(w.grad, 1);
    sw::GradStats stats;
    const auto before = threads_now();
    optimizer.step({.norm = {.statistics = &stats}});
#ifndef __clang__  // its OpenMP shares one pool among all threads, so that may have started already
    CHECK(threads_now() >= before + more_threads);
#endif
    std::ignore = before + more_threads;
    sw::assign(w.grad, 1);
    const std::size_t allocations = allocation_count();
    optimizer.step({.norm = {.statistics = &stats}});
    const std::size_t after = allocation_count();
    CHECK(after == allocations);
    CHECK(sw::max(mesh, w.working) == sw::min(mesh, w.working));
    CHECK(sw::max(mesh, w.value) == doctest::Approx(-1.99));
    CHECK(stats["w"].norm == std::sqrt(300001));
  });
}
