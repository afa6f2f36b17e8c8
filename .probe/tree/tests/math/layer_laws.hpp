// Laws of the matrix products, and of the layers over a sharded dimension. Include it after a `Rig`.
#pragma once

#include <algorithm>

#include "whole.hpp"

namespace {

Whole product_of(const Whole& a, const Whole& b, const Index& shape) {
  return {shape, [&](const Index& at) {
            Index left = at;
            Index right = at;
            double sum = 0;
            for (std::int64_t k = 0; k < a.shape.back(); ++k) {
              left[at.size() - 1] = right[at.size() - 2] = k;
              sum += a(left) * b(right);
            }
            return sum;
          }};
}

Whole transposed(const Whole& a) {
  return {{a.shape[1], a.shape[0]}, [&](const Index& at) { return a({at[1], at[0]}); }};
}

Whole softmax_of(const Whole& logits) {
  const Whole sums = Whole(logits.shape, [&](const Index& at) { return std::exp(logits(at)); }).along(1, total_of);
  return {logits.shape, [&](const Index& at) { return std::exp(logits(at)) / sums({at[0]}); }};
}

/// Each rank's part of the same tokens, sharded over dp.
struct Batch {
  std::vector<int> all;
  std::span<const int> own;

  Batch(const Rig& rig, std::int64_t count, std::int64_t vocabulary, std::uint64_t seed) {
    std::mt19937_64 bits(seed);
    for (std::int64_t i = 0; i < count; ++i) all.push_back(static_cast<int>(bits() % vocabulary));
    const auto rows = sw::zeros<float, Rows>(rig.mesh, sw::shape(count));
    own = std::span(all).subspan(rows.local_offset()[0], rows.local_size());
  }
};

}  // namespace

TEST_CASE("column-parallel products are sharded, and row-parallel ones Partial") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    blas.scratch_limit = seed < 1000 ? 800 : 1 << 20;
    const std::int64_t m = extent(20), n = extent(20), k = extent(20);
    const Whole a = Whole::random({m, k}, seed);
    const Whole b = Whole::random({k, n}, seed + 1);
    const Whole ab = product_of(a, b, {m, n});
    const auto x = place<float, 2, Rows>(rig, a);
    const auto columns = sw::matmul(blas, x, place<float, 2, Columns>(rig, b));
    static_assert(std::same_as<typename decltype(columns)::layout, sw::LayoutOn<decltype(rig.mesh), 2, Rows, Columns>>);
    expect(rig, columns, ab);
    const auto weight = place<float, 2, Columns>(rig, transposed(b));
    auto rows = sw::matmul(blas, x, sw::transpose(weight));
    static_assert(
        std::same_as<typename decltype(rows)::layout, sw::LayoutOn<decltype(rig.mesh), 2, Rows, sw::Partial<tp>>>);
    expect(rig, rows, ab);
    expect(rig, sw::matmul(blas, place<double, 2, sw::Partial<dp>>(rig, a), place<double, 2>(rig, b)), ab);

    const Whole start = Whole::random({n, m}, seed + 2);
    const Whole after({n, m}, [&](const Index& at) { return start(at) + ab({at[1], at[0]}); });
    auto target = place<float, 2, sw::Shard<1, dp>>(rig, start);
    sw::matmul_into(blas, sw::transpose(target), x, place<float, 2>(rig, b), {.accumulate = true});
    expect(rig, target, after);
    auto narrow = place<sw::bf16, 2, sw::Shard<1, dp>>(rig, start);
    const auto narrow_weight = place<sw::bf16, 2>(rig, transposed(b));
    sw::matmul_into(blas, sw::transpose(narrow), sw::cast<sw::bf16>(x), sw::transpose(narrow_weight),
                    {.accumulate = true});
    expect(rig, narrow, after, 1);
  });
}

TEST_CASE("batches broadcast, whatever their strides") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    const std::int64_t batch = extent(5), heads = extent(4), m = extent(6), n = extent(6), k = extent(6);
    const Whole a = Whole::random({batch, heads, m, k}, seed);
    const Whole b = Whole::random({heads, k, n}, seed + 1);
    const Whole w = Whole::random({k, n}, seed + 2);
    const auto x = place<float, 4, Rows, Columns>(rig, a);
    const auto y = place<float, 3>(rig, b);
    expect(rig, sw::matmul(blas, x, y), product_of(a, b, {batch, heads, m, n}));
    expect(rig, sw::matmul(blas, x, place<float, 2>(rig, w)), product_of(a, w, {batch, heads, m, n}));
    const auto heads_last = sw::eval(sw::transpose<1, 3>(x));  // neither of a matrix's strides is then 1
    expect(rig, sw::matmul(blas, sw::transpose<1, 3>(heads_last), y), product_of(a, b, {batch, heads, m, n}));
  });
}

TEST_CASE("softmax and cross-entropy over a sharded vocabulary, with their gradients") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(12), extent(150)};
    const Whole a = Whole::random(shape, seed);
    const Whole odds = softmax_of(a);
    const auto logits = sw::eval(place<float, 2, Rows, Columns>(rig, a) + 500);
    const auto y = sw::softmax<1>(rig.mesh, logits);
    expect(rig, y, odds, 4);
    expect(rig, sw::softmax<0>(place<sw::f16, 2, Columns>(rig, transposed(a))), transposed(odds), 1);
    const Whole up = Whole::random(shape, seed + 1);
    const Whole dots = Whole(shape, [&](const Index& at) { return odds(at) * up(at); }).along(1, total_of);
    expect(rig, sw::softmax_backward<1>(rig.mesh, y, place<float, 2, Rows, Columns>(rig, up)),
           {shape, [&](const Index& at) { return odds(at) * (up(at) - dots({at[0]})); }}, 16);

    Batch targets(rig, shape[0], shape[1], seed);
    if (shape[0] > 1) targets.all[1] = -100;
    const auto forward = sw::cross_entropy(rig.mesh, logits, targets.own, {.ignore_index = -100});
    const auto target_of = [&](const Index& at) { return targets.all[at[0]]; };
    expect(
        rig, forward.loss,
        {{shape[0]}, [&](const Index& at) { return target_of(at) < 0 ? 0 : -std::log(odds({at[0], target_of(at)})); }},
        8);
    expect(rig, sw::cross_entropy_backward(logits, targets.own, forward, 0.5, {.ignore_index = -100}),
           {shape,
            [&](const Index& at) { return target_of(at) < 0 ? 0 : (odds(at) - (at[1] == target_of(at) ? 1 : 0)) / 2; }},
           4);
  });
}

TEST_CASE("embedding over a sharded vocabulary or width, with its gradient") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const std::int64_t count = extent(30);
    const Whole table = Whole::random({extent(20), extent(40)}, seed);
    const Batch tokens(rig, count, table.shape[0], seed);
    const Whole rows({count, table.shape[1]}, [&](const Index& at) { return table({tokens.all[at[0]], at[1]}); });
    const Whole up = Whole::random(rows.shape, seed + 1);
    const Whole gradient(table.shape, [&](const Index& at) {
      double sum = 0;
      for (std::int64_t i = 0; i < count; ++i) sum += tokens.all[i] == at[0] ? up({i, at[1]}) : 0;
      return sum;
    });
    const auto by_words = place<float, 2, sw::Shard<0, tp>>(rig, table);
    expect(rig, sw::embedding<Rows>(rig.mesh, by_words, tokens.own, count), rows);
    expect(rig, sw::embedding_backward(by_words, tokens.own, place<float, 2, Rows>(rig, up)), gradient);
    const auto by_width = place<sw::bf16, 2, Columns>(rig, table);
    expect(rig, sw::embedding(rig.mesh, by_width, tokens.all, count), rows);
    expect(rig, sw::embedding_backward(by_width, tokens.all, place<sw::bf16, 2, Columns>(rig, up)), gradient);
  });
}
