// A DataParallel whose calls are skipped, repeated or swapped, whose ranks differ, or whose objects are stale.
#include <atomic>
#include <thread>

#include "../train/parallel_trainer.hpp"

namespace parallel_trainer {

TEST_CASE("a data-parallel step refuses options that differ or are invalid, and keeps its gradients") {
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    t.refuses({"max_norm = 2"}, {.max_norm = odd ? 2.0 : 1.0});
    t.refuses({"p = 1"}, {.norm = {.p = odd ? 1.0 : 2.0}});
    t.refuses({"loss_scale = 2"}, {.norm = {.loss_scale = odd ? 2.0 : 1.0}});
    t.refuses({"max_norm"}, {.max_norm = -1});
    t.refuses({"zero_grads"}, {.zero_grads = odd});
    t.refuses({"skip_above must be 0 or more"}, {.skip_above = -1});
    sw::GradStats statistics;
    t.refuses({"statistics"}, {.norm = {.statistics = odd ? &statistics : nullptr}});
    t.optimizer.group().lr = odd ? 1 : adam.lr;
    t.refuses({"other options for its parameter groups"});
    t.optimizer.group().lr = adam.lr;
    t.check_state();
  });
}

TEST_CASE("ranks that end different rounds are refused, and may then go on or discard") {
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    check_error([&] { odd ? t.parallel.accumulate() : void(t.parallel.step()); }, {"accumulate", "step"});
    check_error([&] { odd ? t.parallel.discard() : t.parallel.accumulate(); }, {"accumulate", "discard"});
    check_error([&] { odd ? sw::barrier(t.mesh) : t.parallel.accumulate(); }, {"accumulate", "barrier"});
    t.parallel.accumulate();
    t.backward();
  });
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    t.refuses({"max_norm"}, {.max_norm = odd ? 2.0 : 1.0});
    t.backward();
    t.discard(), t.discard();
    t.backward();
    t.ready();
  });
}

TEST_CASE("what is added to a gradient after a refused round is not lost") {
  on_line(2, [](const Line& mesh) {
    LineTrainer t(mesh);
    t.train(), t.backward();
    if (mesh.rank() == 0) t.ready();
    t.refuses({"max_norm"}, {.max_norm = -1});
    t.backward(), t.ready();
    t.step();
  });
}

TEST_CASE("lists and frozen sets that differ are refused until either side is corrected") {
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    Parameter& late = t.declare("late", 9);
    if (odd) t.attach(late);
    t.refuses({"late"});
    if (!odd) t.attach(late);
  });
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    if (odd) t.optimizer.freeze("a");
    t.refuses({"rank 1", "a (frozen)"});
    if (odd) t.optimizer.unfreeze("a");
  });
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    if (odd) t.optimizer.freeze("a");
    check_error([&] { t.parallel.accumulate(); }, {"a (frozen)"});
    t.optimizer.freeze("a"), t.plain.freeze("a");
    t.parallel.accumulate();
    t.optimizer.unfreeze("a");
    t.refuses({"\"a\" was unfrozen between two rounds"});
    t.optimizer.freeze("a");
  });
}

TEST_CASE("ranks must wrap their optimizers alike") {
  on_line(2, [](const Line& mesh) {
    const auto refuses = [&](std::string_view cause, const sw::DataParallelOptions& options) {
      LineTrainer(mesh, mesh.rank() == 1 ? options : sw::DataParallelOptions{}).refuses({cause});
    };
    refuses("bucket_bytes", {.bucket_bytes = 8});
    refuses("offload", {.offload = true});
    refuses("master_weights", {.master_weights = false});
    refuses("native sums", {.reductions = sw::Reductions::native});
  });
}

TEST_CASE("a bad parameter on one rank is named on all") {
  on_line(2, [](const Line& mesh) {
    Floats w(4), g(4), empty;
    const auto refuses = [&](std::initializer_list<std::string_view> parts,
                             const std::function<void(LineTrainer&)>& add) {
      for (const bool has_started : {false, true}) {
        if (has_started && backend_name() == "gloo") continue;  // each new communicator is slow to connect
        LineTrainer t(mesh);
        if (has_started) t.train(), t.backward(), t.ready();
        mesh.rank() == 1 ? add(t) : void(t.parallel.add("x", w, g));
        t.refuses(parts);
        t.refuses(parts);
      }
    };
    const auto part = [](Floats& values, int first, int count = 4) { return std::span(values).subspan(first, count); };
    refuses({"x.grad", "shape"}, [&](LineTrainer& t) { t.parallel.add("x", part(w, 0), part(g, 0, 3)); });
    refuses({"f32[3]", "f32[4]"}, [&](LineTrainer& t) { t.parallel.add("x", part(w, 0, 3), part(g, 0, 3)); });
    refuses({"\"x\"", "\"y\""}, [&](LineTrainer& t) { t.parallel.add("y", w, g); });
    refuses({"empty vector"}, [&](LineTrainer& t) { t.parallel.ready(t.parallel.add("x", empty, empty)); });
    refuses({"already has", "\"a\""}, [&](LineTrainer& t) { t.parallel.sit_out(t.parallel.add("a", w, g)); });
    refuses({"no group 7"}, [&](LineTrainer& t) { t.parallel.add("x", w, g, {.group = 7}); });
    refuses({"x.grad", "same elements"}, [&](LineTrainer& t) { t.parallel.add("x", w, w); });
    refuses({"\"c\"", "overlap"}, [&](LineTrainer& t) { t.parallel.add("x", part(t.all[2].w, 290), part(g, 0)); });
    refuses({"c.grad", "overlap"}, [&](LineTrainer& t) { t.parallel.add("x", part(w, 0), part(t.all[2].g, 1)); });
    refuses({"\"c\"", "overlap"}, [&](LineTrainer& t) { t.optimizer.add("x", part(t.all[2].w, 1), part(g, 0)); });
  });
}

TEST_CASE("weights that differ between ranks are refused, at the start and later") {
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    if (odd) t.all[2].w.back() += 1;
    t.refuses({"\"c\"", "equal copies"});
    t.refuses({"\"c\"", "equal copies"});
    t.all[2].w.back() = t.all[2].plain_w.back() = 3;
  });
}

TEST_CASE("two DataParallels must step in one order") {
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    LineTrainer other(t.mesh);
    other.train(), other.backward(), other.ready();
    (odd ? other : t).refuses({"number of the DataParallel"});
    other.step();
  });
  // Before their first steps, nothing but the order in which they were made tells these two apart.
  on_line(2, [](const Line& mesh) {
    LineTrainer first(mesh), second(mesh);
    second.seed += 1000;
    first.backward(), second.backward();
    (mesh.rank() == 1 ? second : first).refuses({"older unused DataParallels"});
    second.step(), first.step();
  });
}

TEST_CASE("a wrapped optimizer cannot step or be wrapped again, and a DataParallel outlives it and its mesh") {
  on_ranks(2, [](const TestBackend& backend) {
    Floats w{1, 1}, g{1, 1};
    auto parallel = [&] {
      sw::AdamW optimizer(sw::make_mesh<dp>({2}, backend), {.lr = 0.5, .eps = 0, .weight_decay = 0});
      sw::DataParallel first{optimizer, sw::Partial<dp>{}};
      const sw::ParameterHandle handle = first.add("w", w, g);
      check_error([&] { optimizer.step(); }, {"a DataParallel has wrapped this optimizer"});
      check_error([&] { sw::DataParallel{optimizer, sw::Partial<dp>{}}; }, {"already"});
      // NOLINTBEGIN(bugprone-use-after-move, clang-analyzer-cplusplus.Move): the misuse
      auto second = std::move(first);
      const auto taken = std::move(optimizer);
      check_error([&] { sw::DataParallel{optimizer, sw::Partial<dp>{}}; }, {"moved from"});
      check_error([&] { first.step(); }, {"moved from"});
      check_error([&] { first.add("x", w, g); }, {"moved from"});
      check_error([&] { first.ready(handle); }, {"moved from"});
      // NOLINTEND(bugprone-use-after-move, clang-analyzer-cplusplus.Move)
      second.ready(handle);
      return second;
    }();
    parallel.step();
    for (const float weight : w) CHECK(weight == doctest::Approx(0.5));
  });
}

TEST_CASE("a tensor that is destroyed while its bucket runs is reported") {
  on_line(2, [](const Line& mesh) {
    LineTrainer t(mesh);
    auto w = sw::zeros<float>(mesh, sw::shape(5000));
    std::optional g = sw::zeros<float>(mesh, sw::shape(5000));
    const sw::ParameterHandle handle = t.parallel.add("x", w, *g);
    t.parallel.step();
    if (mesh.rank() == 1) t.parallel.ready(handle), g.reset();
    t.refuses({"rank 1", "x.grad", "has been destroyed"});
  });
}

TEST_CASE("a DataParallel may be destroyed in the middle of a round") {
  on_line(3, [](const Line& mesh) {
    for (const int ranks_ready : {1, 3, 0}) {
      LineTrainer t(mesh);
      t.train(), t.backward();
      if (mesh.rank() < ranks_ready) t.ready();
    }
  });
}

TEST_CASE("a peer that is lost in a data-parallel round ends the mesh") {
  if (backend_name() == "mpi") return;  // its peers find out only by the time-out
  for (const bool has_started : {false, true}) {
    on_line(3, [&](const Line& mesh) {
      LineTrainer t(mesh);
      t.train(), t.backward();
      if (mesh.rank() == 1) return;
      if (has_started) t.ready();
      CHECK_THROWS_AS(t.parallel.step(), sw::MeshFailure);
      t.ready();
      CHECK_THROWS_AS(t.parallel.discard(), sw::MeshFailure);
    });
  }
}

TEST_CASE("misuse of ready and of handles is reported when the round ends") {
  in_each_kind_of_round([](LineTrainer& t, bool odd) {
    if (odd) t.ready(), t.ready();
    t.refuses({"rank 1", "ready was called twice", "\"a\""});
    if (odd) t.parallel.ready({});
    t.refuses({"rank 1", "ready was given a handle"});
    if (odd) t.parallel.sit_out(LineTrainer(t.mesh).all[0].handle);
    t.refuses({"rank 1", "sit_out was given a handle"});
    t.ready();
  });
}

TEST_CASE("several threads may call ready") {
  on_line(2, [](const Line& mesh) {
    LineTrainer t(mesh);
    for (int step = 0; step < 4; ++step) {
      t.backward();
      std::deque<std::thread> threads;
      for (const Parameter& p : t.all) threads.emplace_back([&] { t.parallel.ready(p.handle); });
      for (std::thread& thread : threads) thread.join();
      t.step();
    }
  });
}

/// Counts the exchanges of its subgroups as they begin, so that a test can tell how far the buckets have come.
struct Watched {
  using device = sw::Cpu;
  TestBackend inner;
  std::atomic<int>* begun;
  bool is_subgroup = false;

  [[nodiscard]] int rank() const { return inner.rank(); }
  [[nodiscard]] int size() const { return inner.size(); }
  [[nodiscard]] bool allows_threads() const { return inner.allows_threads(); }
  void exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives) {
    if (is_subgroup) ++*begun;
    inner.exchange(sends, receives);
  }
  std::optional<Watched> subgroup(std::span<const int> members) {
    const auto group = inner.subgroup(members);
    return group ? std::optional(Watched{*group, begun, true}) : std::nullopt;
  }
};

TEST_CASE("a gradient that is written after ready is an error, and discard drops it") {
  on_ranks(2, [](const TestBackend& backend) {
    std::atomic<int> begun = 0;
    Trainer t(sw::make_mesh<dp>({2}, Watched{backend, &begun}));
    Floats& late = t.all[2].g;
    t.backward(), t.ready();
    const float kept = std::exchange(late[7], backend.rank() == 1 ? 5 : late[7]);
    t.refuses({"rank 1", "\"c\" was written after ready"});
    late[7] = kept;
    t.step();
    if (!backend.allows_threads()) return;  // no bucket starts early

    const auto write_late = [&] {
      const int before = begun;
      t.backward(), t.ready();
      // The bucket of "c" is finished once the next one begins.
      while (begun < before + 2) std::this_thread::yield();
      if (backend.rank() == 1) late[0] = 5;
    };
    write_late();
    t.refuses({"rank 1", "\"c\" was written after ready"});
    t.discard(), t.train();
    write_late();
    t.discard(), t.train();
  });
}

TEST_CASE("a gradient that a plan is still moving is refused, and is left to that plan") {
  on_line(2, [](const Line& mesh) {
    LineTrainer t(mesh);
    t.train(), t.backward();
    Floats source = t.all[0].g;
    auto plan = sw::plan(mesh, sw::view(mesh, t.all[0].g), sw::view(mesh, source));
    t.parallel.ready(t.all[2].handle);
    plan.start();
    t.refuses({"a.grad", "still being moved by a plan"});
    plan.wait();
    // It reads the gradients again, so any that the refused step had taken would count twice.
    plan.start(), plan.wait();
    t.step();
  });
}

TEST_CASE("ranks that share a parameter along another axis must freeze it and sum it alike") {
  on_square(2, 2, [](const Square& mesh) {
    Floats w(8), g(8, 1);
    sw::AdamW optimizer(mesh, adam);
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
    parallel.add("w", sw::view(mesh, w), sw::view<sw::Partial<tp>>(mesh, g));
    if (mesh.rank() % 2 == 1) optimizer.freeze("w");
    check_error([&] { parallel.step(); }, {"w (frozen)"});
    optimizer.unfreeze("w");
    CHECK(parallel.step({.norm = {.p = 1}}).norm == 32);

    Floats bias(2), terms(2);
    const auto whole = sw::view(mesh, bias);
    mesh.rank() % 2 == 1 ? parallel.add("b", whole, sw::view<sw::Partial<tp>>(mesh, terms))
                         : parallel.add("b", whole, sw::view(mesh, terms));
    check_error([&] { parallel.step(); }, {"b.grad (from 2 ranks)", "b.grad (from 4 ranks)"});
  });
}

TEST_CASE("an error within one stage's data-parallel step reaches all stages") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({2, 2}, backend);
    const bool odd = mesh.rank() == 3;
    Trainer t(mesh), other(mesh);
    t.step(), other.step();
    t.backward(), t.ready();
    if (odd) t.parallel.ready({});
    t.refuses({"ready was given a handle"}, {});
    if (odd) t.optimizer.freeze("a");
    t.refuses({"a (frozen)"}, {});
    t.optimizer.unfreeze("a");
    check_error([&] { odd ? t.parallel.accumulate() : void(t.parallel.step()); }, {"accumulate"});
    (odd ? other : t).refuses({"number of the DataParallel"}, {});
    t.parallel.step(), t.plain.step();
    t.check_state();

    sw::ShardedParams<Pipeline, dp, sw::Resident<sw::Cpu>> params(mesh);
    params.add<float>("x", sw::shape(2));
    params.add<float>("y", sw::shape(2));
    params.attach(t.optimizer);
    if (odd) t.optimizer.freeze("x");
    t.refuses({"no reduce_grad reached"}, {});
    // The other stage sees only that the two optimizers differ.
    (odd ? other : t).refuses({mesh.rank() >= 2 ? "number of the DataParallel" : "steps taken"}, {});
  });
}

}  // namespace parallel_trainer
