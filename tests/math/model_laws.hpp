// Laws of the normalizations, the losses and the experts. Include it after a `Rig`.
#pragma once

#include "uneven_laws.hpp"

namespace {

/// A normalization's output and gradients, from their definitions.
struct Normalized {
  Whole unit, out, d_x, d_gain;

  static Whole unit_of(const Whole& x, bool centres, double eps, Whole* inverse) {
    const auto width = static_cast<double>(x.shape[1]);
    const Whole sums = x.along(1, total_of);
    const Whole centred(x.shape, [&](const Index& at) { return x(at) - (centres ? sums({at[0]}) / width : 0); });
    *inverse = centred.along(1, [&](const std::vector<double>& row) {
      return 1 / std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0) / width + eps);
    });
    return {x.shape, [&](const Index& at) { return centred(at) * (*inverse)({at[0]}); }};
  }

  Normalized(const Whole& x, const Whole& gain, const Whole& up, bool centres, double eps)
      : unit(x), out(x), d_x(x), d_gain(gain) {
    Whole inverse = gain;
    unit = unit_of(x, centres, eps, &inverse);
    out = {x.shape, [&](const Index& at) { return (unit(at) + (centres ? 1 : 0)) * gain(at); }};
    d_gain = Whole(x.shape, [&](const Index& at) { return up(at) * unit(at); }).along(0, total_of);
    // This sums the Jacobian term by term, which is not how the library arranges it.
    d_x = {x.shape, [&](const Index& at) {
             double sum = 0;
             for (Index other{at[0], 0}; other[1] < x.shape[1]; ++other[1]) {
               const double coupling = ((centres ? 1 : 0) + unit(at) * unit(other)) / static_cast<double>(x.shape[1]);
               sum += up(other) * gain(other) * inverse({at[0]}) * ((other == at ? 1 : 0) - coupling);
             }
             return sum;
           }};
  }
};

inline Whole scaled(const Whole& whole, double factor) {
  return {whole.shape, [&](const Index& at) { return whole(at) * factor; }};
}

}  // namespace

TEST_CASE("RMSNorm and LayerNorm over sharded columns, with their gradients") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(12), extent(40)};
    const Whole a = Whole::random(shape, seed);
    const Whole up = Whole::random(shape, seed + 1);
    const Whole g = Whole::random({shape[1]}, seed + 2);
    const sw::ViewOptions packed{.extents = random_extents(shape[0], rig.mesh.size(dp{}), seed)};
    const auto x = place<float, 2, Rows, Columns>(rig, a, packed);
    const auto d_out = place<float, 2, Rows, Columns>(rig, up, packed);
    const auto gain = place<float, 1>(rig, g);

    const Normalized rms(a, g, up, false, 0.5);
    const auto by_rms = sw::rms_norm(rig.mesh, x, gain, {.eps = 0.5});
    expect(rig, by_rms.out, rms.out, 8);
    const auto of_rms = sw::rms_norm_backward(rig.mesh, x, gain, by_rms, d_out);
    expect(rig, of_rms.d_x, rms.d_x, 64);
    expect(rig, of_rms.d_gain, rms.d_gain, 64);

    const Normalized layer(a, g, up, true, 0.5);
    const auto by_layer = sw::layer_norm(rig.mesh, x, gain, place<float, 1, sw::Shard<0, tp>>(rig, g), {.eps = 0.5});
    expect(rig, by_layer.out, layer.out, 32);
    const auto of_layer = sw::layer_norm_backward(rig.mesh, x, gain, by_layer, d_out);
    expect(rig, of_layer.d_x, layer.d_x, 64);
    expect(rig, of_layer.d_gain, layer.d_gain, 64);
    expect(rig, of_layer.d_bias, up.along(0, total_of));
  });
}

TEST_CASE("the loss with smoothing and weights is the same when it is fused with the output layer") {
  on_meshes<Rig>(2, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    const std::int64_t n = extent(14), words = extent(30), width = extent(6);
    const sw::ViewOptions packed{.extents = random_extents(n, rig.mesh.size(dp{}), seed)};
    const Whole a = scaled(Whole::random({n, width}, seed), 0.25);
    const Whole w = Whole::random({words, width}, seed + 1);
    const Whole logits = product_of(a, transposed(w), {n, words});
    const Whole odds = softmax_of(logits);
    Index all = random_indices(n, words, seed);
    if (n > 1) all[1] = -100;
    const Whole weight({n}, [](const Index& at) { return static_cast<double>((at[0] + 1) % 4) / 2; });
    const Whole kept({n}, [&](const Index& at) { return all[at[0]] < 0 ? 0 : weight(at); });
    const auto wanted = [&](const Index& at) {
      return (at[1] == all[at[0]] ? 0.75 : 0) + 0.25 / static_cast<double>(words);
    };
    const Whole loss = Whole(logits.shape, [&](const Index& at) {
                         return -kept({at[0]}) * wanted(at) * std::log(odds(at));
                       }).along(1, total_of);
    const double total = total_of(kept.values);
    const Whole d_logits(logits.shape,
                         [&](const Index& at) { return kept({at[0]}) * (odds(at) - wanted(at)) / total; });

    const auto targets = place_indices<1>(rig, all, {n}, packed.extents);
    const auto weights = place<float, 1, Rows>(rig, weight, packed);
    const auto whole = place<float, 2, Rows, Columns>(rig, logits, packed);
    const auto plain = sw::cross_entropy(rig.mesh, whole, sw::weighted(targets, weights),
                                         {.ignore_index = -100, .label_smoothing = 0.25});
    expect(rig, plain.loss, loss, 16);
    CHECK(plain.total_weight == total);
    CHECK(plain.mean_loss == doctest::Approx(total_of(loss.values) / total).epsilon(1e-6));
    expect(rig, sw::cross_entropy_backward(whole, targets, plain, 1 / total), d_logits, 8);

    const auto check_fused = [&]<class T>(T /*element*/, double roundings) {
      auto d_w = place<float, 2, sw::Shard<0, tp>, sw::Partial<dp>>(rig, w);
      const sw::LinearCrossEntropyOptions options{
          .ignore_index = -100, .label_smoothing = 0.25, .chunk_rows = seed < 1000 ? std::optional(3) : std::nullopt};
      const auto fused =
          sw::linear_cross_entropy(rig.mesh, blas, place<T, 2, Rows>(rig, a, packed),
                                   place<T, 2, sw::Shard<0, tp>>(rig, w), sw::weighted(targets, weights), d_w, options);
      expect(rig, fused.loss, loss, 16);
      CHECK(fused.kept_rows == plain.kept_rows);
      CHECK(fused.mean_loss == doctest::Approx(plain.mean_loss).epsilon(1e-6));
      expect(rig, fused.d_x, product_of(d_logits, w, a.shape), sizeof(T) == 2 ? 4 : roundings);
      const Whole added = product_of(transposed(d_logits), a, w.shape);
      expect(rig, d_w, {w.shape, [&](const Index& at) { return w(at) + added(at); }}, roundings);
    };
    check_fused(0.0F, 32);
    check_fused(sw::bf16{}, 1 << 16);  // one rounding to bf16, in units of float's precision
  });
}

TEST_CASE("rows reach their experts in a fixed order, and come back with their gradients") {
  on_meshes<Rig>(3, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    auto&& blas = blas_of(rig);
    const std::int64_t n = extent(12), k = extent(3), experts = extent(7), in = extent(40), out = extent(5);
    const sw::ViewOptions packed{.extents = random_extents(n, rig.mesh.size(dp{}), seed)};
    const Index chosen = random_indices(n * k, experts, seed);
    Index order(n * k);  // the choices, by expert
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](std::int64_t choice) { return chosen[choice]; });
    Index row_of(n * k);
    for (std::int64_t row = 0; row < n * k; ++row) row_of[order[row]] = row;

    const auto routing =
        sw::route_to_experts<dp>(rig.mesh, place_indices<2>(rig, chosen, {n, k}, packed.extents), experts);
    for (std::int64_t expert = 0; expert < experts; ++expert)
      CHECK(routing.counts()[expert] == std::ranges::count(chosen, expert));
    const Whole a = Whole::random({n, in}, seed);
    const Whole routed({n * k, in}, [&](const Index& at) { return a({order[at[0]] / k, at[1]}); });
    const auto rows = sw::dispatch_rows(rig.mesh, routing, place<float, 2, Rows, Columns>(rig, a, packed));
    expect(rig, rows, routed);
    expect(rig, sw::dispatch_rows_backward(rig.mesh, routing, rows), scaled(a, static_cast<double>(k)));

    // The matrices are row-parallel, so the products stay Partial along tp.
    const Whole w = Whole::random({experts, in, out}, seed + 1);
    const Whole products({n * k, out}, [&](const Index& at) {
      double sum = 0;
      for (std::int64_t i = 0; i < in; ++i) sum += routed({at[0], i}) * w({chosen[order[at[0]]], i, at[1]});
      return sum;
    });
    const auto hidden = sw::grouped_matmul(blas, routing, rows, place<float, 3, Rows, Columns>(rig, w));
    expect(rig, hidden, products);
    const Whole g = Whole::random({n, k}, seed + 2);
    const auto gates = place<float, 2, Rows>(rig, g, packed);
    const Whole terms(
        {n, k, out}, [&](const Index& at) { return g({at[0], at[1]}) * products({row_of[at[0] * k + at[1]], at[2]}); });
    expect(rig, sw::combine_rows(rig.mesh, routing, hidden, gates), terms.along(1, total_of));

    const Whole up = Whole::random({n, out}, seed + 3);
    const auto back =
        sw::combine_rows_backward(rig.mesh, routing, hidden, gates, place<float, 2, Rows>(rig, up, packed));
    const Whole d_products(products.shape,
                           [&](const Index& at) { return g.values[order[at[0]]] * up({order[at[0]] / k, at[1]}); });
    expect(rig, back.d_rows, d_products);
    expect(rig, back.d_gates, Whole({n, k, out}, [&](const Index& at) {
                                return up({at[0], at[2]}) * products({row_of[at[0] * k + at[1]], at[2]});
                              }).along(2, total_of));
    auto d_w = place<float, 3, Rows, Columns>(rig, w);
    const bool accumulates = seed % 2 == 0;
    sw::grouped_matmul_backward_into(blas, d_w, routing, rows, back.d_rows, {.accumulate = accumulates});
    expect(rig, d_w, {w.shape, [&](const Index& at) {
                        double sum = accumulates ? w(at) : 0;
                        for (std::int64_t row = 0; row < n * k; ++row)
                          sum += chosen[order[row]] == at[0] ? routed({row, at[1]}) * d_products({row, at[2]}) : 0;
                        return sum;
                      }});
  });
}
