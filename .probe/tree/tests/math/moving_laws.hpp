// Laws of redistribution, and of Partial gradients. Include it after a `Rig`.
#pragma once

#include "whole.hpp"

namespace {

template <class... P>
struct As {};

template <class T, class... From, class... To>
void check_move(Rig& rig, const Whole& whole, As<From...> /*from*/, As<To...> /*to*/) {
  const auto source = place<T, 3, From...>(rig, whole);
  auto target = place<T, 3, To...>(rig, Whole::random(whole.shape, 0));
  sw::redistribute_into(rig.mesh, target, source);
  expect(rig, target, whole);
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
