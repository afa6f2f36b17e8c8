// Laws of redistribution, and of Partial gradients. Include it after a `Rig`.
#pragma once

#include "whole.hpp"

namespace {

template <class... P>
struct As {};

/// At once, and by a plan.
template <class T, class Target = T, class... From, class... To>
void check_move(Rig& rig, const Whole& whole, As<From...> /*from*/, As<To...> /*to*/) {
  const auto source = place<T, 3, From...>(rig, whole);
  auto target = place<Target, 3, To...>(rig, Whole::random(whole.shape, 0));
  sw::redistribute_into(rig.mesh, target, source);
  expect(rig, target, whole);
  target = place<Target, 3, To...>(rig, Whole::random(whole.shape, 0));
  auto planned = sw::plan(rig.mesh, target, source);
  planned.start();
  planned.wait();
  expect(rig, target, whole);
}

/// Each tensor of a list has a whole of its own. One is empty, and on the host one is long enough for a message of its
/// own.
template <class T, class... P>
struct List {
  std::vector<Whole> wholes;
  std::vector<decltype(place<T, 2, P...>(std::declval<Rig&>(), wholes[0]))> tensors;

  List(Rig& rig, const std::vector<Index>& shapes, std::uint64_t seed) {
    for (const Index& shape : shapes) {
      wholes.push_back(Whole::random(shape, seed++));
      tensors.push_back(place<T, 2, P...>(rig, wholes.back()));
    }
  }

  template <class Tensors>
  void expect_in(Rig& rig, const Tensors& results) const {
    REQUIRE(results.size() == wholes.size());
    for (std::size_t i = 0; i < wholes.size(); ++i) expect(rig, results[i], wholes[i]);
  }
};

inline std::vector<Index> list_shapes(const Extent& extent) {
  return {{extent(40), extent(12)}, {0, 3}, {12, extent(5)}, {Rig::long_extent, 240}, {1, 1}, {extent(9), 2}};
}

template <class T, class... Layouts>
void check_all_pairs(Rig& rig, const Whole& whole, Layouts... layouts) {
  const auto from = [&](auto source) { (check_move<T>(rig, whole, source, layouts), ...); };
  (from(layouts), ...);
}

}  // namespace

TEST_CASE("redistribution between any two layouts keeps the value") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    // A low limit makes messages travel in many rounds.
    rig.mesh.set_scratch_limit(seed < 1000 ? 1000 : 1 << 20);
    const Whole whole = Whole::random({extent(9), extent(7), extent(5)}, seed);
    check_all_pairs<float>(rig, whole, As<>{}, As<Rows, Columns>{}, As<sw::Shard<2, dp>>{},
                           As<sw::Shard<0, tp>, Rows>{}, As<Rows, sw::Shard<0, tp>>{},
                           As<sw::Partial<dp>, sw::Partial<tp>>{}, As<sw::Shard<1, dp>, sw::Partial<tp, sw::Avg>>{},
                           As<sw::Partial<dp, sw::Max>, Columns>{});
    check_move<sw::bf16>(rig, whole, As<sw::Partial<dp>, Columns>{}, As<sw::Shard<2, dp>>{});
    check_move<sw::f16>(rig, whole, As<sw::Partial<tp, sw::Min>>{}, As<Rows>{});
    check_move<double>(rig, whole, As<sw::Partial<dp>>{}, As<sw::Partial<dp>, Columns>{});
  });
}

TEST_CASE("a move may change the element type, and its sums may be the back end's") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    rig.mesh.set_scratch_limit(seed < 1000 ? 1000 : 1 << 20);
    const Whole whole = Whole::random({extent(9), extent(7), extent(5)}, seed);
    check_move<float, sw::bf16>(rig, whole, As<Rows, Columns>{}, As<>{});
    check_move<sw::bf16, float>(rig, whole, As<Rows>{}, As<sw::Shard<2, dp>, Columns>{});
    for (const auto reductions : {sw::Reductions::ordered, sw::Reductions::native}) {
      rig.mesh.set_reductions(reductions);
      check_move<sw::bf16, float>(rig, whole, As<sw::Partial<dp>, Columns>{}, As<sw::Shard<2, dp>, Columns>{});
      check_move<float, sw::bf16>(rig, whole, As<sw::Partial<dp>, sw::Partial<tp>>{}, As<>{});
      check_move<float>(rig, whole, As<sw::Partial<dp>, sw::Partial<tp>>{}, As<Columns>{});
      check_move<sw::bf16>(rig, whole, As<sw::Partial<tp, sw::Avg>>{}, As<Rows>{});
      check_move<double>(rig, whole, As<sw::Partial<dp, sw::Avg>>{}, As<Rows>{});
      check_move<float>(rig, whole, As<sw::Partial<dp, sw::Max>>{}, As<>{});
    }
    rig.mesh.set_reductions(sw::Reductions::ordered);
  });
}

TEST_CASE("every move takes a list") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    rig.mesh.set_scratch_limit(seed < 1000 ? 50000 : 64 << 20);
    const std::vector<Index> shapes = list_shapes(extent);
    const List<float, Rows, Columns> sharded(rig, shapes, seed);
    sharded.expect_in(rig, sw::redistribute<sw::Shard<1, dp>, sw::Replicate<tp>>(rig.mesh, sharded.tensors));
    const List<float, sw::Partial<dp>> pending(rig, shapes, seed);
    List<float, Rows> parts(rig, shapes, 0);
    sw::redistribute_into(rig.mesh, parts.tensors, pending.tensors);
    pending.expect_in(rig, parts.tensors);

    const auto gathered = sw::gather(rig.mesh, rig.mesh.size() - 1, sharded.tensors);
    std::vector<decltype(gathered->front().elements())> buffers;
    for (std::size_t i = 0; gathered && i < gathered->size(); ++i) buffers.push_back((*gathered)[i].elements());
    List<float, Columns> scattered(rig, shapes, 0);
    sw::scatter_into(rig.mesh, rig.mesh.size() - 1, scattered.tensors, buffers);
    sharded.expect_in(rig, scattered.tensors);
  });
}

TEST_CASE("plans run again and again, several at a time, and gather in place") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    rig.mesh.set_scratch_limit(seed < 1000 ? 50000 : 64 << 20);
    const std::vector<Index> shapes = list_shapes(extent);
    List<float, sw::Partial<dp>> pending(rig, shapes, 0);
    List<float> wholes(rig, shapes, 0);
    std::vector<decltype(sw::local_block<Rows>(wholes.tensors[0]))> blocks;
    blocks.reserve(shapes.size());
    for (auto& whole : wholes.tensors) blocks.push_back(sw::local_block<Rows>(whole));
    auto reduce = sw::plan(rig.mesh, blocks, pending.tensors);
    auto gather = sw::plan(rig.mesh, wholes.tensors, blocks);
    for (int step = 1; step <= 2; ++step) {
      const List<float, sw::Partial<dp>> fresh(rig, shapes, seed + step);
      sw::redistribute_into(rig.mesh, pending.tensors, fresh.tensors);
      reduce.start();
      step == 1 ? gather.start() : sw::barrier(rig.mesh);
      step == 1 ? gather.wait() : void();
      reduce.wait();
      if (step == 2) sw::redistribute_into(rig.mesh, wholes.tensors, blocks);
      fresh.expect_in(rig, wholes.tensors);
    }
  });
}

TEST_CASE("a submesh moves and reduces along its own axis") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const auto row = sw::submesh<tp>(rig.mesh);
    CHECK(row.size() == rig.mesh.size(tp{}));
    CHECK(row.rank() == rig.mesh.coord(tp{}));
    const Whole whole = Whole::random({extent(9), extent(7)}, seed);
    auto pending = place<float, 2, Rows, sw::Partial<tp>>(rig, whole);
    expect(rig, sw::all_reduce(row, pending), whole);
    const auto blocks = place<float, 2, Rows, Columns>(rig, whole);
    auto rows = place<float, 2, Rows>(rig, Whole::random(whole.shape, 0));
    auto gather = sw::plan(row, rows, blocks);
    gather.start();
    gather.wait();
    expect(rig, rows, whole);

    // Each row has values of its own, and takes another number of turns.
    for (int turn = 0; turn <= rig.mesh.coord(dp{}); ++turn) {
      const Whole own = Whole::random({3, 5}, seed + rig.mesh.coord(dp{}));
      const auto columns = place<float, 2, Columns>(rig, own);
      const double squares = std::inner_product(own.values.begin(), own.values.end(), own.values.begin(), 0.0);
      CHECK(sw::grad_norm(row, columns) == static_cast<float>(std::sqrt(squares)));
      CHECK(sw::sum(row, columns) == total_of(own.values));
      const auto gathered = sw::gather(row, row.size() - 1, columns);
      CHECK(gathered.has_value() == (row.rank() == row.size() - 1));
      if (gathered) expect(rig, *gathered, own);
    }
  });
}

TEST_CASE("lists are reduced in place, a repeated tensor once") {
  on_meshes<Rig>(3, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    rig.mesh.set_scratch_limit(seed < 1000 ? 4000 : 1 << 20);
    std::vector<Whole> wholes;
    std::vector<decltype(place<float, 2, sw::Partial<dp>, Columns>(rig, wholes[0]))> tensors;
    for (int i = 0; i < 9; ++i) {
      wholes.push_back(Whole::random({i == 4 ? 0 : extent(40), extent(12)}, seed + i));
      tensors.push_back(place<float, 2, sw::Partial<dp>, Columns>(rig, wholes.back()));
    }
    const std::vector first{tensors[0].view(), tensors[1].view(), tensors[0].view(), tensors[2].view()};
    const auto reduced = sw::all_reduce(rig.mesh, first);
    for (const int i : {0, 1, 2, 3}) expect(rig, reduced[i], wholes[by_rank(i, {0, 1, 0, 2})]);
    CHECK(reduced[1].data() == tensors[1].data());
    const auto parts = sw::reduce_scatter<Rows>(rig.mesh, std::span(tensors).subspan(3, 5));
    for (std::size_t i = 0; i < parts.size(); ++i) expect(rig, parts[i], wholes[3 + i]);
    expect(rig, sw::reduce_scatter<sw::Shard<1, dp>>(rig.mesh, tensors[8]), wholes[8]);
  });
}

TEST_CASE("gathering to one rank and scattering from it restores the blocks") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Whole whole = Whole::random({extent(20), extent(9)}, seed);
    const int root = static_cast<int>(seed / 1000 + 1) % rig.mesh.size();
    const auto gathered = sw::gather(rig.mesh, root, place<float, 2, sw::Partial<dp>, Columns>(rig, whole));
    REQUIRE(gathered.has_value() == (rig.mesh.rank() == root));
    if (gathered) expect(rig, *gathered, whole);
    auto target = place<float, 2, sw::Shard<1, dp>, sw::Partial<tp>>(rig, Whole::random(whole.shape, 0));
    sw::scatter_into(rig.mesh, root, target, gathered ? gathered->elements() : decltype(gathered->elements()){});
    expect(rig, target, whole);
  });
}

TEST_CASE("the norm of Partial gradients is that of their reductions, and the clip scales each term") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    rig.mesh.set_scratch_limit(seed < 1000 ? 2000 : 1 << 20);
    const Whole whole = Whole::random({extent(30), extent(30)}, seed);
    auto summed = place<float, 2, sw::Partial<dp>, Columns>(rig, whole);
    auto averaged = place<sw::bf16, 2, sw::Partial<dp, sw::Avg>>(rig, whole);
    auto peaked = place<float, 2, sw::Partial<dp, sw::Max>, sw::Partial<tp, sw::Max>>(rig, whole);
    auto sharded = place<float, 2, Rows>(rig, whole);
    const double squares = std::inner_product(whole.values.begin(), whole.values.end(), whole.values.begin(), 0.0);
    const auto norm = static_cast<float>(std::sqrt(4 * squares));
    CHECK(sw::clip_grad_norm(rig.mesh, norm / 2, {.eps = 0}, summed, sw::transpose(averaged), peaked, sharded, summed)
              .norm == norm);
    expect(rig, summed, {whole.shape, [&](const Index& at) { return whole(at) / (norm > 0 ? 2 : 1); }});
  });
}
