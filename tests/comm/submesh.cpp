// Submeshes, barriers, and reductions of one number from each rank.
#include <cmath>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

namespace {

using Row = sw::SubmeshOf<Square, tp>;
template <class... P>
using On = sw::LayoutOn<Square, 2, P...>;

static_assert(sw::MovesWithin<Row, On<sw::Shard<0, dp>, sw::Partial<tp>>, On<sw::Shard<0, dp>, sw::Shard<0, tp>>>);
static_assert(!sw::MovesWithin<Row, On<sw::Shard<0, dp>, sw::Partial<tp>>, On<sw::Shard<0, tp>, sw::Shard<0, dp>>>);
static_assert(!sw::MovesWithin<Row, On<sw::Partial<dp>>, On<>>);
static_assert(!sw::MovesWithin<Row, On<>, On<sw::Partial<dp>>>);

template <class Backend>
void check_rows_work_alone(const Backend& backend) {
  const auto mesh = sw::make_mesh<dp, tp>({2, 2}, backend);
  const auto row = sw::submesh<tp>(mesh);
  const auto column = sw::submesh<dp>(mesh);
  const int replica = mesh.coord(dp{});
  // The second row makes no call at all.
  for (int turn = 0; replica == 0 && turn < 3; ++turn) {
    Floats values{1, static_cast<float>(row.rank())};
    sw::all_reduce(row, sw::view<sw::Partial<tp>>(mesh, values));
    CHECK(values == Floats{2, 1});
  }
  CHECK(sw::over_ranks<sw::Sum>(row, mesh.rank()) == 1 + 4 * replica);
  CHECK(sw::over_ranks<sw::Sum>(column, mesh.rank()) == 2 + 2 * row.rank());

  // An error in one row leaves the other row, and the mesh, as they were.
  Floats copies{3, replica == 0 && row.rank() == 1 ? 9.0F : 4.0F};
  if (replica == 0) check_error([&] { std::ignore = sw::grad_norm(row, copies); }, {"rank 1: gradient 0"});
  if (replica == 1) CHECK(sw::grad_norm(row, copies) == 5);
  if (replica == 1) copies[1] = static_cast<float>(mesh.rank());
  if (replica == 1) check_error([&] { sw::check_replicas(row, copies); }, {"rank 3: ", "the copy on rank 2"});
  sw::barrier(mesh);
}

}  // namespace

TEST_CASE("a call on a submesh involves no rank outside it") {
  on_ranks(4, [](const TestBackend& backend) { check_rows_work_alone(backend); });
  on_ranks(4, [](const TestBackend& backend) { check_rows_work_alone(ExchangeOnly{backend}); });
}

TEST_CASE("a submesh has a communicator of its own, and making a mesh builds none") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<dp, tp>({2, 2}, backend);
    const Traffic making = backend.take_traffic();
    CHECK(making.collectives == 2);
    CHECK(making.exchanges == 0);
    const auto row = sw::submesh<tp>(mesh);
    std::ignore = backend.take_traffic();
    sw::barrier(row);
    CHECK(backend.take_traffic().bytes_received == 0);
  });
}

TEST_CASE("a submesh refuses what is split along another axis, or lies on another mesh") {
  on_square(2, 2, [](const Square& mesh) {
    const auto row = sw::submesh<tp>(mesh);
    Floats values{3, 4}, weights{1, 1};
    const auto rows = sw::view<sw::Shard<0, dp>>(mesh, values, sw::shape(4));
    const auto any =
        sw::any_view(mesh, {.data = values.data(), .count = 2}, {.placements = {{sw::AnyPlacement::ragged, "dp"}}});
    check_error([&] { std::ignore = sw::grad_norm(row, any); }, {"does not span"});
    sw::StateDict state;
    state.add("w", rows);
    check_error([&] { std::ignore = sw::gather_state(row, state); }, {"does not span"});
    const auto flat = sw::reshape<ep>(mesh, {4});
    check_error([&] { std::ignore = sw::grad_norm(row, sw::view(flat, values)); }, {"another mesh"});
    check_error([&] { mesh.rank() == 0 ? void(sw::submesh<dp>(mesh)) : void(sw::submesh<tp>(mesh)); },
                {"the same call"});

    // The mesh knows what its submesh has reduced.
    const auto pending = sw::view<sw::Partial<tp>>(mesh, values);
    sw::all_reduce(row, pending);
    check_error([&] { std::ignore = sw::grad_norm(mesh, pending); }, {"still holds the result"});

    sw::Sgd optimizer{row, {.lr = 1}};
    Floats grads(2, static_cast<float>(mesh.coord(dp{})));
    optimizer.add("w", weights, grads);
    optimizer.step();
    CHECK(weights[0] == 1 - grads[0]);
  });
}

TEST_CASE("a submesh may lie in one stage, or span the stages") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<dp, sw::Stages<pp>>({2, 2}, backend);
    const auto pipeline = sw::submesh<pp>(mesh);
    Floats own{by_rank(mesh.rank(), {3.0F, 4.0F, 6.0F, 8.0F})}, tied{12};
    const auto tie = sw::view<sw::Tied<pp>>(mesh, tied, {.stages = {0, 1}});
    CHECK(sw::grad_norm(pipeline, {.p = 1}, own, tie) == 19 + 7 * mesh.coord(dp{}));
    CHECK(sw::sum(pipeline, own) == own[0]);
    CHECK(sw::over_ranks<sw::Max>(mesh, own[0]) == 8);

    if (mesh.coord(pp{}) == 1) {
      const auto replicas = sw::submesh<dp>(mesh);
      CHECK(sw::grad_norm(replicas, tie) == 12);
      check_error([&] { std::ignore = sw::grad_norm(replicas, own); }, {"replicated tensors differ"});
    }
    check_error([&] { sw::barrier(pipeline); }, {"an earlier call failed on this stage"});

    // A plan's refusal is one rank's own, and skips nothing.
    const auto whole = sw::view(mesh, own);
    auto gather = sw::plan(sw::submesh<dp>(mesh), whole, sw::local_block<sw::Shard<0, dp>>(whole));
    if (mesh.rank() == 0) check_error([&] { gather.wait(); }, {"not in flight"});
    sw::barrier(mesh);
  });
}

TEST_CASE("one number from each rank is reduced exactly") {
  on_line(3, [](const Line& mesh) {
    const int rank = mesh.rank();
    CHECK(sw::over_ranks<sw::Avg>(mesh, by_rank(rank, {1.0, 2.0, 6.0})) == 3);
    CHECK(sw::over_ranks<sw::Sum>(mesh, by_rank(rank, {0x1p24F, 1.0F, 1.0F})) == 0x1p24F + 2);
    CHECK(sw::over_ranks<sw::Min>(mesh, sw::bf16(rank - 1)) == -1);
    for (int with_nan = 0; with_nan < 3; ++with_nan) {
      CHECK(std::isnan(sw::over_ranks<sw::Max>(mesh, rank == with_nan ? NAN : 1.0F)));
      CHECK(std::isnan(sw::over_ranks<sw::Min>(mesh, rank == with_nan ? NAN : 1.0F)));
    }
    CHECK(sw::over_ranks<sw::Sum>(mesh, by_rank<std::int64_t>(rank, {INT64_MAX, 5, -6})) == INT64_MAX - 1);
    CHECK(sw::over_ranks<sw::Min>(mesh, by_rank<std::int64_t>(rank, {INT64_MIN + 1, INT64_MIN, 3})) == INT64_MIN);
    CHECK(sw::over_ranks<sw::Max>(mesh, by_rank<std::uint64_t>(rank, {UINT32_MAX, UINT64_MAX - 9, 0})) ==
          UINT64_MAX - 9);
    CHECK(sw::over_ranks<sw::Sum>(mesh, -rank) == -3);
    CHECK(sw::over_ranks<sw::Max>(mesh, -rank - 1) == -1);
    CHECK(sw::over_ranks<sw::Avg>(mesh, by_rank(rank, {-1, 0, 0})) == -1.0 / 3);
    CHECK(sw::over_ranks<sw::Sum>(mesh, rank > 0) == 2);
    check_error([&] { std::ignore = sw::over_ranks<sw::Sum>(mesh, INT32_MAX); }, {"does not fit"});
    check_error([&] { std::ignore = sw::over_ranks<sw::Sum>(mesh, INT32_MIN); }, {"does not fit"});
    check_error([&] { rank == 0 ? void(sw::over_ranks<sw::Sum>(mesh, 1)) : void(sw::over_ranks<sw::Sum>(mesh, 1.0)); },
                {"the same call"});
    check_error([&] { rank == 0 ? sw::barrier(mesh) : void(sw::over_ranks<sw::Max>(mesh, 1)); },
                {"barrier", "over_ranks"});
  });
}

TEST_CASE("no rank passes a barrier before all have come") {
  std::atomic<int> arrived = 0;
  sw::run_ranks(4, [&](const sw::Threads& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({2, 2}, backend);
    if (mesh.rank() == 3) std::this_thread::sleep_for(std::chrono::milliseconds(20));
    ++arrived;
    sw::barrier(mesh);
    CHECK(arrived == 4);
  });
}
