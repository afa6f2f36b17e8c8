// Laws of shards with given extents, of indexing, and of products in mixed precision. Include it after a `Rig`.
#pragma once

#include "layer_laws.hpp"

namespace {

/// Extents for `parts` blocks that add up to `total`. Many are empty.
inline Index random_extents(std::int64_t total, int parts, std::uint64_t seed) {
  std::mt19937_64 bits(seed);
  Index extents(parts);
  for (int part = 0; part + 1 < parts; ++part) {
    extents[part] = bits() % 3 == 0 ? 0 : static_cast<std::int64_t>(bits() % (total + 1));
    total -= extents[part];
  }
  extents.back() = total;
  std::shuffle(extents.begin(), extents.end(), bits);
  return extents;
}

/// A tensor of indices below `limit`, with its rows sharded over dp in `extents`.
template <int Dims>
auto place_indices(const Rig& rig, const Index& all, const sw::Shape<Dims>& shape, const Index& extents) {
  auto indices = sw::zeros<std::int32_t, Rows>(rig.mesh, shape, {.extents = extents});
  const std::int64_t first = indices.local_offset()[0] * (Dims == 1 ? 1 : shape.back());
  std::copy_n(all.begin() + first, indices.local_size(), indices.data());
  return rig.to_device(std::move(indices));
}

inline Index random_indices(std::int64_t count, std::int64_t limit, std::uint64_t seed) {
  std::mt19937_64 bits(seed);
  Index all(count);
  for (std::int64_t& index : all) index = static_cast<std::int64_t>(bits() % limit);
  return all;
}

}  // namespace

TEST_CASE("rows with given extents pass through moves, reductions and products") {
  on_meshes<Rig>(3, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    const std::int64_t n = extent(30), width = extent(20);
    const Index extents = random_extents(n, rig.mesh.size(dp{}), seed);
    const Whole a = Whole::random({n, width}, seed);
    const auto x = place<float, 2, Rows>(rig, a, {.extents = extents});
    CHECK(x.local_shape()[0] == extents[rig.mesh.coord(dp{})]);
    CHECK(sw::gather_extents<dp>(rig.mesh, x.local_shape()[0]).extents == extents);
    expect(rig, sw::redistribute<sw::Replicate<dp>>(rig.mesh, x), a);
    expect(rig, sw::redistribute<sw::Shard<1, dp>>(rig.mesh, x), a);

    const Whole zeros(a.shape, [](const Index& /*at*/) { return 0; });
    auto recut =
        place<float, 2, Rows, sw::Shard<0, tp>>(rig, zeros, {.extents = random_extents(n, rig.mesh.size(), seed + 1)});
    sw::redistribute_into(rig.mesh, recut, x);
    expect(rig, recut, a);
    auto pending = place<float, 2, Rows, sw::Partial<tp>>(rig, a, {.extents = extents});
    expect(rig, sw::redistribute<Rows, sw::Replicate<tp>>(rig.mesh, pending), a);
    const auto finer = sw::reduce_scatter<sw::Shard<0, tp>>(rig.mesh, pending);
    expect(rig, sw::eval(x + finer - place<float, 2>(rig, a)), a);

    CHECK(sw::sum<double>(rig.mesh, x) == total_of(a.values));
    expect(rig, sw::redistribute<sw::Replicate<dp>>(rig.mesh, sw::sum<0>(x)), a.along(0, total_of));
    const auto gram = sw::matmul(blas, sw::transpose(x), x);
    static_assert(std::same_as<typename decltype(gram)::layout, sw::LayoutOn<decltype(rig.mesh), 2, sw::Partial<dp>>>);
    expect(rig, gram, product_of(transposed(a), a, {width, width}));
    expect(rig, sw::eval(sw::unflatten<0>(sw::flatten(x), n)), a);
  });
}

TEST_CASE("a batch of sharded sequences is flattened, multiplied and restored") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    const std::int64_t batch = extent(5), length = extent(7), width = extent(6);
    const Whole a = Whole::random({batch, length, width}, seed);
    const Whole w = Whole::random({width, 3}, seed + 1);
    const auto x = place<float, 3, Rows, Columns>(rig, a);
    const auto rows = sw::flatten<0, 1>(x);
    const auto product = sw::matmul(blas, rows, place<float, 2>(rig, w));
    expect(rig, sw::eval(sw::unflatten<0, tp>(product, batch)), product_of(a, w, {batch, length, 3}));
    const Whole flat({batch * length, width}, [&](const Index& at) { return a.values[at[0] * width + at[1]]; });
    expect(rig, sw::matmul(blas, sw::transpose(rows), rows), product_of(transposed(flat), flat, {width, width}));
  });
}

TEST_CASE("16-bit operands are multiplied onto a float target, and pending sums along two axes multiply") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    blas.scratch_limit = seed < 1000 ? 800 : 1 << 20;
    const std::int64_t m = extent(20), n = extent(20), k = extent(40);
    const Whole a = Whole::random({m, k}, seed);
    const Whole b = Whole::random({k, n}, seed + 1);
    const Whole ab = product_of(a, b, {m, n});
    const auto x = place<sw::bf16, 2, Rows>(rig, a);
    const auto y = place<sw::bf16, 2>(rig, b);
    expect(rig, sw::matmul<float>(blas, x, y), ab);
    // No 16-bit type holds these sums.
    const Whole start({n, m}, [](const Index& at) { return 4096.0625 + static_cast<double>(at[0]); });
    auto target = place<float, 2, sw::Shard<1, dp>>(rig, start);
    sw::matmul_into(blas, sw::transpose(target), x, y, {.accumulate = true});
    expect(rig, target, {{n, m}, [&](const Index& at) { return start(at) + ab({at[1], at[0]}); }});
    expect(rig, sw::matmul(blas, place<float, 2, sw::Partial<dp>>(rig, a), place<float, 2, sw::Partial<tp>>(rig, b)),
           ab);
  });
}

TEST_CASE("index_select and index_add work along any dimension, and so does the embedding of packed tokens") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const std::int64_t count = extent(60), words = extent(9), width = extent(70);
    const Index all = random_indices(count, words, seed);
    const Index extents = random_extents(count, rig.mesh.size(dp{}), seed);
    const auto indices = place_indices<1>(rig, all, {count}, extents);
    const auto added_to = [&](const Whole& start, const Whole& slices, int dim, std::int64_t skipped) {
      return Whole(start.shape, [&](const Index& at) {
        double sum = start(at);
        Index from = at;
        for (std::int64_t i = 0; i < count; ++i) {
          from[dim] = i;
          sum += all[i] == at[dim] && all[i] != skipped ? slices(from) : 0;
        }
        return sum;
      });
    };

    const Whole stack = Whole::random({2, words, width}, seed);
    const Whole picked({2, count, width}, [&](const Index& at) { return stack({at[0], all[at[1]], at[2]}); });
    expect(rig, sw::index_select<1>(place<float, 3, Columns>(rig, stack), indices), picked);
    auto target = place<float, 3, Columns, sw::Partial<dp>>(rig, stack);
    sw::index_add<1>(target, indices, place<sw::bf16, 3, sw::Shard<1, dp>>(rig, picked, {.extents = extents}));
    expect(rig, target, added_to(stack, picked, 1, -1));

    const Whole table = Whole::random({words, width}, seed + 1);
    const Whole rows({count, width}, [&](const Index& at) { return table({all[at[0]], at[1]}); });
    const auto by_columns = place<float, 2>(rig, transposed(table));
    expect(rig, sw::index_select<1>(by_columns, all), transposed(rows));
    const auto by_words = place<float, 2, sw::Shard<0, tp>>(rig, table);
    expect(rig, sw::embedding(rig.mesh, by_words, indices), rows);
    const auto d_rows = place<sw::bf16, 2, Rows>(rig, rows, {.extents = extents});
    expect(rig, sw::embedding_backward(by_words, indices, d_rows, {.padding_idx = -1}),
           added_to({table.shape, [](const Index& /*at*/) { return 0; }}, rows, 0, words - 1));
  });
}
