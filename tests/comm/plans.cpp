// Plans on the host: their progress, their costs and their misuse. Their values are checked by the laws of moving.
#include <cmath>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

using namespace std::chrono_literals;

namespace {

using Rows = sw::Shard<0, dp>;

/// A vector that is gathered in place. Each rank's block holds its number, from 1.
template <class M>
struct Gathered {
  Floats values;
  sw::ViewOn<M, float, 1, sw::Cpu> whole;
  sw::ViewOn<M, float, 1, sw::Cpu, Rows> mine = sw::local_block<Rows>(whole);
  sw::PlannedMove plan;

  Gathered(const M& mesh, std::size_t each)
      : values(each * mesh.size()), whole(sw::view(mesh, values)), plan(sw::plan(mesh, whole, mine)) {
    sw::assign(mine, mesh.rank() + 1.0F);
  }

  [[nodiscard]] bool is_complete() const {
    for (std::size_t i = 0; i < values.size(); ++i) {
      const std::size_t owner = i / mine.local_size();
      if (values[i] != static_cast<float>(owner + 1)) return false;
    }
    return true;
  }
};

constexpr std::size_t lengths[] = {3, 1 << 20};

}  // namespace

TEST_CASE("a plan makes progress between its start and its wait") {
  for (const std::size_t length : lengths) {
    on_line(2, [=](const Line& mesh) {
      Gathered data(mesh, length);
      // Rank 1 starts only once rank 0 has, and rank 0 waits only once rank 1 has finished.
      if (mesh.rank() == 0) data.plan.start();
      sw::barrier(mesh);
      if (mesh.rank() == 1) data.plan.start();
      if (mesh.rank() == 1) data.plan.wait();
      sw::barrier(mesh);
      if (mesh.rank() == 0) data.plan.wait();
      CHECK(data.is_complete());
    });
  }
}

TEST_CASE("with only an exchange, a plan advances inside our calls, and its number goes with its data") {
  on_ranks(3, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<dp>({3}, ExchangeOnly{backend});
    Gathered first(mesh, 3), second(mesh, 1 << 18);
    std::ignore = backend.take_traffic();
    first.plan.start();
    CHECK(backend.take_traffic().exchanges == 0);
    first.plan.wait();
    CHECK(backend.take_traffic().exchanges == 1);
    CHECK(first.is_complete());
    second.plan.start();
    if (mesh.rank() == 0) second.plan.wait();
    CHECK(sw::over_ranks<sw::Sum>(mesh, 1) == 3);
    if (mesh.rank() != 0) second.plan.wait();
    CHECK(second.is_complete());
  });
}

TEST_CASE("a run allocates nothing, and a list of small tensors takes one exchange") {
  sw::run_ranks(2, [](const sw::Threads& threads) {
    const auto backend = TestBackend::over(threads);
    const auto mesh = sw::make_mesh<dp>({2}, ExchangeOnly{backend});
    Floats values(std::size_t{148} * 5, static_cast<float>(mesh.rank()));
    std::vector<decltype(sw::view(mesh, values))> wholes;
    std::vector<decltype(sw::local_block<Rows>(wholes[0]))> blocks;
    blocks.reserve(148);
    for (std::size_t i = 0; i < 148; ++i)
      blocks.push_back(sw::local_block<Rows>(wholes.emplace_back(sw::view(mesh, std::span(values).subspan(i * 5, 5)))));
    auto gather = sw::plan(mesh, wholes, blocks);
    gather.start();
    gather.wait();
    std::ignore = backend.take_traffic();
    const std::size_t before = allocation_count();
    gather.start();
    gather.wait();
    CHECK(allocation_count() == before);
    CHECK(backend.take_traffic().exchanges == 1);
    CHECK(std::ranges::count(values, 1.0F) == 148 * 2);
  });
}

TEST_CASE("a plan refuses calls out of turn, and stays usable") {
  on_line(2, [](const Line& mesh) {
    Gathered data(mesh, 100);
    check_error([&] { data.plan.wait(); }, {"not in flight"});
    data.plan.start();
    check_error([&] { data.plan.start(); }, {"already in flight"});
    check_error([&] { std::ignore = sw::grad_norm(mesh, data.whole); }, {"still being moved"});
    check_error([&] { std::ignore = sw::sum(mesh, data.whole); }, {"still being moved"});
    check_error([&] { sw::redistribute_into(mesh, data.whole, data.mine); }, {"still being moved"});
    Floats grads(200, 1);
    sw::Sgd optimizer{mesh};
    optimizer.add("w", data.values, grads);
    check_error([&] { optimizer.step(); }, {"still being moved"});
    sw::PlannedMove moved = std::move(data.plan);
    check_error([&] { data.plan.wait(); }, {"moved from"});  // NOLINT(bugprone-use-after-move)
    moved.wait();
    check_error([&] { moved.wait(); }, {"not in flight"});
    CHECK(data.is_complete());
  });
}

TEST_CASE("a plan's operands are checked on all ranks when it is made") {
  on_line(2, [](const Line& mesh) {
    Floats a(8), b(8);
    const auto whole = sw::view(mesh, a);
    const auto other = sw::view(mesh, b);
    const auto make = [&](const auto& target, const auto& source, sw::PlanOptions options = {}) {
      return [&, options] { std::ignore = sw::plan(mesh, target, source, options); };
    };
    const auto mine = sw::local_block<Rows>(whole);
    const auto shifted = sw::view<Rows>(mesh, std::span(a).subspan(1, 4), sw::shape(8));
    check_error(make(whole, shifted), {"overlaps"});
    check_error(make(std::vector{whole, whole}, std::vector{mine, mine}), {"overlaps"});
    check_error(make(std::vector{whole, other}, std::vector{mine, mine}), {"overlaps"});
    check_error(make(std::vector{whole, other}, std::vector{mine}), {"2 targets for 1 sources"});
    check_error(make(std::vector(mesh.rank(), whole), std::vector(mesh.rank(), mine)), {"the same ones"});
    check_error(make(whole, mine, {by_rank(mesh.rank(), {sw::Reductions::ordered, sw::Reductions::native})}),
                {"native sums"});
    check_error(make(whole, sw::local_block<Rows>(sw::view(mesh, b, sw::shape(8 + mesh.rank())))),
                {"rank 1", "buffer has 8"});

    Floats c(4, static_cast<float>(mesh.rank()));
    const auto shared = sw::view<Rows>(mesh, c, sw::shape(8));
    sw::redistribute_into(mesh, std::vector{whole, other}, std::vector{shared, shared});
    CHECK(a == Floats{0, 0, 0, 0, 1, 1, 1, 1});
    CHECK(b == a);
  });
}

TEST_CASE("plans of two groups may not race for one tensor") {
  on_square(2, 2, [](const Square& mesh) {
    Floats values(4);
    const auto whole = sw::view(mesh, values);
    auto over_dp = sw::plan(sw::submesh<dp>(mesh), whole, sw::local_block<Rows>(whole));
    auto over_tp = sw::plan(sw::submesh<tp>(mesh), whole, sw::local_block<sw::Shard<0, tp>>(whole));
    over_dp.start();
    check_error([&] { over_tp.start(); }, {"still being moved"});
    over_dp.wait();
    over_tp.start();
    over_tp.wait();
  });
}

TEST_CASE("a tensor that is destroyed in flight is freed only afterwards") {
  on_line(2, [](const Line& mesh) {
    const auto source = sw::zeros<float, Rows>(mesh, sw::shape(1 << 20));
    auto target = sw::zeros<float>(mesh, sw::shape(1 << 20));
    auto gather = sw::plan(mesh, target, source);
    if (mesh.rank() == 0) gather.start();
    if (mesh.rank() == 0) target = sw::zeros<float>(mesh, sw::shape(1));
    sw::barrier(mesh);
    if (mesh.rank() == 1) gather.start();
    if (mesh.rank() == 1) return gather.wait();
    check_error([&] { gather.wait(); }, {"has been destroyed"});
    check_error([&] { gather.start(); }, {"has been destroyed"});
  });
}

TEST_CASE("a plan that is destroyed in flight finishes, and ends the mesh") {
  on_line(2, [](const Line& mesh) {
    Gathered data(mesh, 1 << 18);
    const auto throw_in_flight = [&] {
      auto other = sw::plan(mesh, data.whole, data.mine);
      other.start();
      throw std::logic_error("the trainer's own");
    };
    CHECK_THROWS_AS(throw_in_flight(), std::logic_error);
    CHECK(data.is_complete());
    sw::plan(mesh, data.whole, data.mine).start();
    check_error([&] { sw::barrier(mesh); }, {"the mesh has ended", "destroyed in flight"});
    CHECK_THROWS_AS(data.plan.start(), sw::MeshFailure);
  });
}

TEST_CASE("native sums widen 16-bit terms, and leave maxima to the library") {
  on_ranks(3, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({3}, backend);
    mesh.set_reductions(sw::Reductions::native);
    std::vector terms(100, sw::bf16(mesh.rank() == 0 ? 256 : 1));
    sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, terms));
    CHECK(terms[99] == 258);
    CHECK(backend.take_traffic().native_calls == (backend_name() == "threads" ? 0 : 1));
    Floats peaks(100, mesh.rank() == 1 ? NAN : 1);
    sw::all_reduce(mesh, sw::view<sw::Partial<dp, sw::Max>>(mesh, peaks));
    CHECK(std::ranges::all_of(peaks, [](float peak) { return std::isnan(peak); }));
    if (mesh.rank() == 0) mesh.set_reductions(sw::Reductions::ordered);
    check_error([&] { sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, peaks)); }, {"native reductions"});
  });
}

TEST_CASE("a large gather is the back end's own, unless one rank's target is strided") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<dp>({4}, backend);
    Gathered data(mesh, 1 << 18);
    sw::redistribute_into(mesh, data.whole, data.mine);
    CHECK(data.is_complete());
    CHECK(backend.take_traffic().native_calls == (backend_name() == "threads" ? 0 : 1));
    Floats wide(2 << 20);
    const int stride = mesh.rank() == 2 ? 2 : 1;
    sw::redistribute_into(mesh, sw::view(mesh, wide, sw::shape(1 << 20), {.strides = {stride}}), data.mine);
    CHECK(backend.take_traffic().native_calls == 0);
    CHECK(wide[std::size_t{stride * (3U << 18)}] == 4);
  });
}

TEST_CASE("plans that are started in another order are a failure of the mesh") {
  const auto start_another = [](const auto& backend, std::size_t first_length, std::size_t second_length) {
    const auto mesh = sw::make_mesh<dp>({2}, backend);
    Gathered first(mesh, first_length), second(mesh, second_length);
    sw::PlannedMove& plan = mesh.rank() == 0 ? first.plan : second.plan;
    plan.start();
    CHECK_THROWS_AS(plan.wait(), sw::MeshFailure);
    // The peer's failure may reach this rank before its number does.
    const std::string message = error_of([&] { sw::barrier(mesh); });
    return message.contains("is running another plan");
  };
  // A failure keeps MPI from finalising, so the fault tests do this over MPI.
  if (backend_name() == "mpi") return;
  std::atomic<int> named = 0;
  for (const std::size_t second : {3, 5000, 1 << 20}) {
    on_ranks(2, [&](const TestBackend& backend) { named += start_another(backend, 3, second) ? 1 : 0; });
    CHECK(named.exchange(0) > 0);
  }
  on_ranks(2, [&](const TestBackend& backend) { CHECK(start_another(ExchangeOnly{backend}, 3, 3)); });
  on_ranks(2, [&](const TestBackend& backend) {
    const auto new_mesh = [&] { return sw::make_mesh<dp>({2}, ExchangeOnly{backend}); };
    Gathered first(new_mesh(), 3), second(new_mesh(), 3);
    first.plan.start();
    second.plan.start();
    check_error([&] { (backend.rank() == 0 ? first : second).plan.wait(); }, {"is running another plan"});
    check_error([&] { (backend.rank() == 0 ? second : first).plan.wait(); }, {"is running another plan"});
  });
}

TEST_CASE("a plan whose peer leaves, or never starts it, fails within the time-out") {
  sw::run_ranks(2, [](const sw::Threads& backend) {
    const auto mesh = sw::make_mesh<dp>({2}, backend);
    Gathered data(mesh, 1 << 18);
    if (mesh.rank() == 1) return;
    data.plan.start();
    check_error([&] { data.plan.wait(); }, {"wait", "rank 1 has left"});
  });
  std::atomic<bool> given_up = false;
  const auto body = [&](const sw::Threads& backend) {
    const auto mesh = sw::make_mesh<dp>({2}, backend);
    Gathered first(mesh, 3), second(mesh, 3);
    if (mesh.rank() == 1) return given_up.wait(false);
    first.plan.start();
    second.plan.start();
    check_error([&] { second.plan.wait(); }, {"timed out after 1000 ms"});
    CHECK_THROWS_AS(first.plan.wait(), sw::MeshFailure);
    given_up = true;
    given_up.notify_all();
  };
  sw::run_ranks(2, body, 1s);
}

TEST_CASE("a plan whose second phase is its longest runs over any back end") {
  // Seven terms of which each is zero outside its shard, and three replicas, as threads or over Gloo.
  if (backend_name() == "mpi") return;
  on_square(3, 7, [](const Square& mesh) {
    auto source = sw::zeros<float, sw::Partial<dp>, sw::Shard<0, tp>>(mesh, sw::shape(57344));
    auto target = sw::zeros<float, sw::Partial<tp>>(mesh, source.shape());
    std::ranges::fill(source.elements(), 1);
    auto reduce = sw::plan(mesh, target, source);
    reduce.start();
    reduce.wait();
    CHECK(std::ranges::count(target.elements(), 3.0F) == 8192);
  });
}

TEST_CASE("state dicts and sharded parameters refuse what a plan is moving, and a plan refuses a stale copy") {
  on_line(2, [](const Line& mesh) {
    Gathered data(mesh, 2);
    sw::StateDict state, saved;
    state.add("w", data.whole);
    Floats older(4);
    saved.add("w", older);
    data.plan.start();
    check_error([&] { sw::load_state(mesh, state, saved); }, {"still being moved"});
    check_error([&] { std::ignore = sw::gather_state(mesh, state); }, {"still being moved"});
    data.plan.wait();

    sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>> params(mesh);
    const auto w = params.add<sw::bf16>("w", sw::shape(4));
    Floats gathered(4);
    auto prefetch = sw::plan(mesh, sw::view(mesh, gathered), w.working);
    auto fill = sw::plan(mesh, std::vector{w.value, w.grad}, std::vector{data.whole, data.whole});
    fill.start();
    check_error([&] { std::ignore = params.gather(w); }, {"still being moved"});
    check_error([&] { params.reduce_grad(w, sw::view<sw::Partial<dp>>(mesh, older), true); }, {"still being moved"});
    fill.wait();
    check_error([&] { prefetch.start(); }, {"call params.refresh first"});
    params.refresh(w);
    prefetch.start();
    prefetch.wait();
    CHECK(gathered == data.values);
  });
}
