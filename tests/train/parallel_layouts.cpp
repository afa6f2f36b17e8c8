// A DataParallel beside the optimizer's other features and under other layouts, against one plain process.
#include "parallel_trainer.hpp"

namespace parallel_trainer {

TEST_CASE("a data-parallel step skips, scales and measures as a plain one does") {
  on_line(3, [](const Line& mesh) {
    LineTrainer t(mesh);
    t.optimizer.add_clip_group(0.1), t.plain.add_clip_group(0.1);
    t.add("d", 20, {.clip_group = 1});
    for (const float bad : {NAN, INFINITY}) {
      for (const int index : {2, 3}) {
        t.backward();
        t.all[index].plain_g[5] = bad;
        if (mesh.rank() == 2) t.all[index].g[5] = bad;
        t.ready(), t.parallel.accumulate(), t.backward();
        CHECK(t.step().skipped);
        t.train();
      }
    }
    t.backward();
    CHECK(t.step({.skip_above = 0.01}).skipped);
    for (const double p : {1.0, 3.0, sw::inf}) t.backward(), t.step({.max_norm = 0.1, .norm = {.p = p}});
    t.backward(), t.step({.max_norm = 0.1, .norm = {.loss_scale = 3}, .zero_grads = true});

    sw::GradStats statistics;
    t.backward(), t.step({.norm = {.statistics = &statistics}});
    for (const char* name : {"a", "b", "c"}) CHECK(statistics[name].norm == t.plain_statistics[name].norm);

    t.optimizer.set_loss_scale(sw::LossScaler{.scale = 8}), t.plain.set_loss_scale(sw::LossScaler{.scale = 8});
    t.train();
    t.all[1].g[0] = t.all[1].plain_g[0] = INFINITY;
    t.train(), t.train();
    CHECK(t.optimizer.loss_scaler().scale == 4);
  });
}

TEST_CASE("a parameter sits a data-parallel step out only on all ranks in all rounds") {
  on_line(3, [](const Line& mesh) {
    LineTrainer t(mesh);
    for (const bool by_name : {false, true}) {
      for (const auto& [first, second] : {std::pair{7U, 7U}, {7U, 0U}, {0U, 7U}, {7U, 5U}, {2U, 2U}, {7U, 7U}}) {
        const auto round = [&](unsigned idle) {
          t.backward(idle);
          if (((idle >> mesh.rank()) & 1) != 0)
            by_name ? t.optimizer.sit_out("a") : t.parallel.sit_out(t.all[0].handle);
          t.ready();
        };
        round(first), t.parallel.accumulate(), round(second);
        if ((first & second) == 7) t.plain.sit_out("a");
        if (by_name) t.refuses({"skip_above"}, {.skip_above = -1});
        t.step();
      }
    }
    t.optimizer.sit_out("a");
    t.discard(), t.step();
  });
}

TEST_CASE("parameters join, freeze and thaw between steps and between rounds") {
  in_each_kind_of_round([](LineTrainer& t, bool /*odd*/) {
    t.add("late", 11);
    t.parallel.accumulate();
    t.add("later", 1), t.add("empty", 0);
    t.optimizer.freeze("c"), t.plain.freeze("c");
    t.backward(), t.ready(), t.step();
    t.backward(), t.ready(), t.step();
    t.backward(), t.ready();
    t.optimizer.unfreeze("c"), t.plain.unfreeze("c");
  });
}

TEST_CASE("an optimizer's own parameters, a ShardedParams and a plan run beside a DataParallel") {
  on_line(2, [](const Line& mesh) {
    LineTrainer t(mesh);
    Floats w(5, 1), g(5), plain_w = w, plain_g(5), plain_x(6), plain_x_grad(6);
    t.optimizer.add("own", w, g), t.plain.add("own", plain_w, plain_g), t.plain.add("x", plain_x, plain_x_grad);
    sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>> params(mesh);
    const auto x = params.add<float>("x", sw::shape(6));
    params.set(x, sw::view(mesh, plain_x));
    params.attach(t.optimizer);
    Floats mine{static_cast<float>(mesh.rank())}, both(2);
    auto plan = sw::plan(mesh, sw::view(mesh, both), sw::view<sw::Shard<0, dp>>(mesh, mine, sw::shape(2)));
    for (int step = 0; step < 3; ++step) {
      std::ranges::copy(noise(5, step), g.begin()), add_to(plain_g, g);
      Floats terms = noise(6, step);
      add_to(plain_x_grad, terms), add_to(plain_x_grad, terms);
      params.reduce_grad(x, sw::view<sw::Partial<dp>>(mesh, terms));
      std::ranges::fill(both, -1);
      t.backward(), plan.start(), t.ready(), t.parallel.accumulate(), t.backward(), t.step();
      plan.wait();
      CHECK(both == Floats{0, 1});
    }
  });
}

TEST_CASE("scalars, empty tensors and strided weights take a data-parallel step") {
  on_line(4, [](const Line& mesh) {
    LineTrainer t(mesh);
    Parameter& scalar = t.declare("scalar", 1);
    t.parallel.add("scalar", sw::view(mesh, scalar.w, sw::shape()), sw::view(mesh, scalar.g, sw::shape()));
    t.add("empty", 0);
    t.train(), t.backward(), t.parallel.accumulate(), t.train();

    // Every other element is a weight, and those between them are not the library's to write.
    Floats w = noise(14, 1), g(7), plain_w = w, plain_g(7);
    t.parallel.add("strided", sw::view(mesh, w, sw::shape(7), {.strides = {2}}), g);
    Floats dense(7);
    for (std::size_t i = 0; i < 7; ++i) dense[i] = w[2 * i];
    t.plain.add("strided", dense, plain_g);
    for (int step = 0; step < 2; ++step) {
      add_to(plain_g, noise(7, step));
      if (mesh.rank() == 3) add_to(g, noise(7, step));
      t.train();
    }
    for (std::size_t i = 0; i < 7; ++i) plain_w[2 * i] = dense[i];
    CHECK(w == plain_w);

    sw::AdamW optimizer(mesh);
    sw::DataParallel nothing{optimizer, sw::Partial<dp>{}};
    nothing.accumulate(), nothing.discard();
    CHECK(nothing.step().norm == 0);
  });
}

template <class T>
void check_rewritten_weights(const Line& mesh) {
  std::vector<T> w(3, T{1}), g(3);
  // Each step takes away too little to change a 16-bit weight.
  sw::AdamW optimizer(mesh, {.lr = 0x1p-14, .eps = 0, .weight_decay = 0});
  sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
  parallel.add("w", w, g);
  const auto step = [&] { std::ranges::fill(g, T{1}), parallel.step(); };
  step();
  if (mesh.rank() == 1) w[2] = T{4};
  check_error(step, {"\"w\"", "equal copies"});
  parallel.discard();
  w[2] = T{4};
  step();
  const sw::StateDict saved = sw::gather_state(mesh, parallel.state());
  const auto* masters = static_cast<const float*>(saved.find("w")->data());
  CHECK(Floats(masters, masters + 3) == Floats{1 - 0x1p-13F, 1 - 0x1p-13F, 4 - 0x1p-14F});
  CHECK(static_cast<float>(w[2]) == 4);
}

TEST_CASE("a 16-bit weight that all ranks write replaces its master, and no other") {
  on_line(2, [](const Line& mesh) {
    check_rewritten_weights<sw::bf16>(mesh);
    check_rewritten_weights<sw::f16>(mesh);
  });
}

TEST_CASE("a DataParallel runs beside tensor parallelism and experts") {
  on_square(2, 2, [](const Square& mesh) {
    const int row = mesh.rank() / 2, column = mesh.rank() % 2;
    const auto alone = sw::make_mesh<dp>({1}, sw::Solo{});
    sw::AdamW plain(alone, adam);
    Floats plain_w = noise(40, 0), plain_g(40), w = plain_w, g(40);
    plain.add("all", plain_w, plain_g);
    sw::AdamW optimizer(mesh, adam);
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}, {.bucket_bytes = 1}};
    // The sharded weight is elements [0, 14), the bias [14, 19), the gain [19, 26), and column 1's expert the rest.
    const auto part = [](Floats& values, int first, int count) { return std::span(values).subspan(first, count); };
    const auto rows = [&](Floats& of) {
      return sw::view<sw::Shard<0, tp>>(mesh, part(of, 7 * column, 7), sw::shape(14));
    };
    std::vector<sw::ParameterHandle> handles{parallel.add("sharded", rows(w), rows(g))};
    const auto expert = [&](Floats& of) { return sw::view<sw::Ragged<tp>>(mesh, part(of, 26, 14)); };
    if (column == 1) handles.push_back(parallel.add("expert", expert(w), expert(g)));
    handles.push_back(parallel.add("bias", part(w, 14, 5), part(g, 14, 5)));
    handles.push_back(
        parallel.add("gain", sw::view(mesh, part(w, 19, 7)), sw::view<sw::Partial<tp>>(mesh, part(g, 19, 7))));
    const auto is_mine = [&](int i) { return i < 14 ? i / 7 == column : i < 26 || column == 1; };
    for (int step = 0; step < 3; ++step) {
      // In the last step, one column has no gradients. That is not every rank, so none of the shared ones sits out.
      const bool has_none[] = {step == 2, false};
      for (int rank = 0; rank < 4; ++rank) {
        const Floats terms = noise(40, 4 * step + rank);
        for (int i = 0; i < 40; ++i) {
          const bool is_gain = i >= 19 && i < 26;
          if (has_none[0] && (is_gain ? rank % 2 == 0 : i < 7 || (i >= 14 && i < 19))) continue;
          if (is_gain || rank % 2 == 0) plain_g[i] += terms[i];
          if (is_mine(i) && rank == (is_gain ? mesh.rank() : 2 * row)) g[i] = terms[i];
        }
      }
      for (const sw::ParameterHandle handle : handles)
        has_none[column] ? parallel.sit_out(handle) : parallel.ready(handle);
      CHECK(parallel.step(clipped).norm == plain.step({.max_norm = clipped.max_norm, .zero_grads = true}).norm);
      for (int i = 0; i < 40; ++i) CHECK((!is_mine(i) || w[i] == plain_w[i]));
    }
  });
}

TEST_CASE("pipeline stages take a data-parallel step with a tied weight, or with no parameters") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({2, 2}, backend);
    const int stage = mesh.rank() / 2;
    for (const bool is_tied : {true, false}) {
      // Elements [0, 9) are the tied weight, and the rest are the last stage's own.
      Floats plain_w = noise(20, 0), plain_g(20), w = plain_w, g(20);
      sw::AdamW plain(sw::make_mesh<dp>({1}, sw::Solo{}), adam);
      plain.add("all", plain_w, plain_g);
      sw::AdamW optimizer(mesh, adam);
      sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
      const auto tied = [&](Floats& of) {
        return sw::view<sw::Tied<pp>>(mesh, std::span(of).first(9), {.stages = {0, 1}});
      };
      const int first_own = is_tied ? 9 : 0;
      if (is_tied) parallel.add(stage == 0 ? "embedding" : "head", tied(w), tied(g));
      if (stage == 1) parallel.add("own", std::span(w).subspan(first_own), std::span(g).subspan(first_own));
      for (int step = 0; step < 3; ++step) {
        add_to(plain_g, noise(20, 2 * step)), add_to(plain_g, noise(20, 2 * step + 1));
        std::ranges::copy(noise(20, 2 * step + mesh.rank() % 2), g.begin());
        CHECK(parallel.step(clipped).norm == plain.step({.max_norm = clipped.max_norm, .zero_grads = true}).norm);
        CHECK(std::equal(w.begin(), w.begin() + (stage == 0 ? first_own : 20), plain_w.begin()));
      }
    }
  });
}

TEST_CASE("each submesh takes its own data-parallel steps") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<tp, dp>({2, 2}, backend);
    Trainer t(sw::submesh<dp>(mesh));
    const int own = mesh.rank() / 2;
    t.seed += 1000 * static_cast<std::uint64_t>(own);
    for (int step = 0; step < 2 + own; ++step) t.backward(), t.ready(), t.step();
    t.backward(3), t.optimizer.sit_out("a"), t.plain.sit_out("a"), t.step();
  });
}

TEST_CASE("state from four ranks resumes on three, and on a plain optimizer") {
  // Each MPI process keeps its own copy.
  std::vector<sw::StateDict> saved(4);
  on_line(4, [&](const Line& mesh) {
    LineTrainer t(mesh);
    t.train(), t.train();
    saved[mesh.rank()] = sw::gather_state(mesh, t.parallel.state());
  });
  on_line(3, [&](const Line& mesh) {
    LineTrainer t(mesh);
    Trainer<Line> loaded_plainly(mesh);
    // The plain process runs without a break, on the gradients that the four ranks had.
    for (int step = 0; step < 2; ++step) {
      for (Parameter& p : t.all) {
        for (int rank = 0; rank < 4; ++rank) add_to(p.plain_g, noise(p.g.size(), ++t.seed));
      }
      t.plain.step({.max_norm = clipped.max_norm, .zero_grads = true});
    }
    loaded_plainly.seed = t.seed;
    for (LineTrainer* resumed : {&t, &loaded_plainly}) {
      sw::load_state(mesh, resumed->parallel.state(), saved[mesh.rank()]);
      if (resumed != &t) sw::load_state(sw::make_mesh<dp>({1}, sw::Solo{}), resumed->plain.state(), saved[mesh.rank()]);
      for (const Parameter& p : resumed->all) CHECK(p.w == p.plain_w);
      resumed->train(), resumed->train();
    }
    check_same_state(loaded_plainly.plain.state(), t.plain.state());
  });
}

TEST_CASE("each rank keeps an equal share of a real model's state") {
  using Shape = std::array<std::int64_t, 3>;
  for (const int ranks : {3, 4}) {
    on_line(ranks, [&](const Line& mesh) {
      sw::AdamW optimizer(mesh);
      sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
      std::deque<Floats> buffers;
      for (const auto [i, j, k] : {Shape{1, 197, 384}, {3, 4096, 64}, {1, 1, 384}, {50257, 1, 2}, {5, 7, 768}}) {
        const auto tensor = [&] { return sw::view(mesh, buffers.emplace_back(i * j * k), sw::shape(i, j, k)); };
        const std::string name = std::to_string(buffers.size());
        parallel.add(name, tensor(), tensor());
        const auto block = parallel.state().find(name + ".exp_avg")->local_shape();
        const double share = static_cast<double>(block[0] * block[1] * block[2]) / static_cast<double>(i * j * k);
        CHECK(std::abs(share * ranks - 1) < 0.05);
      }
    });
  }
}

TEST_CASE("a steady data-parallel step allocates nothing") {
  if (backend_name() != "threads") return;
  on_line(3, [](const Line& mesh) {
    LineTrainer t(mesh);
    std::size_t before = 0;
    for (int step = 0; step < 5; ++step) {
      if (step == 2) before = allocation_count();
      t.ready(), t.parallel.accumulate();
      t.parallel.ready(t.all[2].handle), t.parallel.step(clipped);
    }
    CHECK(allocation_count() == before);
  });
}

}  // namespace parallel_trainer
