// A user's rule and Muon against versions in double, with the same bits under any layout. The including file defines
// `Rig`, and `muon_on(rig, options)`.
#pragma once

#include <deque>

#include "../math/whole.hpp"
#include "lion.hpp"

namespace rule_laws {

using Doubles = std::vector<double>;

/// A parameter whose gradient can be set anew.
template <class T, int Dims, class... P>
struct Trained {
  using Placed = decltype(place<T, Dims, P...>(std::declval<const Rig&>(), std::declval<const Whole&>()));
  Placed weights, gradient;

  Trained(const Rig& rig, const Whole& start)
      : weights(place<T, Dims, P...>(rig, start)), gradient(place<T, Dims, P...>(rig, start)) {}

  void set_gradient(const Rig& rig, const Whole& whole) { sw::assign(gradient, place<T, Dims, P...>(rig, whole)); }
};

/// The whole of a tensor in a state dict.
inline Doubles values_in(const Rig& rig, const sw::StateDict& state, const std::string& name) {
  sw::StateDict one;
  one.add(*state.find(name));
  const sw::StateDict gathered = sw::gather_state(rig.mesh, one);
  const sw::detail::StateData& entry = data_of(*gathered.find(name));
  return with_element(entry.view.memory.type, [&](auto number) {
    sw::detail::Array<decltype(number)> values;
    entry.copy_with_host(values.resize(entry.view.count), entry.view.memory.data, entry.view.count * sizeof number,
                         entry.view.memory.stream);
    return Doubles(values.begin(), values.end());
  });
}

inline double relative_distance(const Doubles& found, const Doubles& expected, const Doubles& origin = {}) {
  double error = 0, size = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(found.at(i) - expected[i], 2);
    size += std::pow(expected[i] - (origin.empty() ? 0 : origin[i]), 2);
  }
  return error == 0 ? 0 : std::sqrt(error / size);
}

inline double clip_scale_of(const std::vector<const Whole*>& gradients, double max_norm) {
  double squares = 0;
  for (const Whole* gradient : gradients)
    squares += std::inner_product(gradient->values.begin(), gradient->values.end(), gradient->values.begin(), 0.0);
  return std::min(1.0, max_norm / (std::sqrt(squares) + 1e-6));
}

/// Takes three clipped steps of `rule`. Returns the weights, and has `reference(weight, gradient, state, step)` follow.
template <class T, class... P, class Rule, class Reference>
Doubles run_rule(Rig& rig, const Rule& rule, const Index& shape, double tolerance, Reference reference) {
  Whole expected = Whole::random(shape, 1);
  std::vector<std::array<double, 4>> states(expected.values.size());
  Trained<T, 2, P...> parameter(rig, expected);
  sw::Optimizer optimizer{rig.mesh, rule};
  optimizer.add("w", parameter.weights, parameter.gradient);
  for (int step = 1; step <= 3; ++step) {
    const Whole gradient = Whole::random(shape, 1 + step);
    parameter.set_gradient(rig, gradient);
    optimizer.step({.max_norm = 3});
    const double scale = clip_scale_of({&gradient}, 3);
    for (std::size_t i = 0; i < states.size(); ++i)
      reference(expected.values[i], scale * gradient.values[i], states[i], step);
  }
  const Doubles found = values_in(rig, optimizer.state(), "w");
  CHECK(relative_distance(found, expected.values) < tolerance);
  return found;
}

TEST_CASE("a user's rule matches its version in double, with the same bits under any layout") {
  const auto lion = [](double& w, double g, std::array<double, 4>& state, int /*step*/) {
    const double mixed = 0.9 * state[0] + 0.1 * g;
    w = w * (1 - 0.25 * 0.5) - 0.25 * (mixed > 0 ? 1 : mixed < 0 ? -1 : 0);
    state[0] = 0.99 * state[0] + 0.01 * g;
  };
  const auto every = [](double& w, double g, std::array<double, 4>& state, int step) {
    state[0] += std::clamp(g, -0.5, 0.5);
    state[3] = (state[3] + g) / std::sqrt((g > state[0] ? std::abs(g) : 2) + 1);
    w = w * (state[0] < 0 ? 1 : 0.5) + 0.125 / step * state[3];
  };
  const Lion options{.lr = 0.25, .weight_decay = 0.5};
  const Index shape{7, 45};
  Rig::run(2, 2, [&](Rig& rig) {
    CHECK((run_rule<float, Rows, Columns>(rig, options, shape, 1e-6, lion) ==
           run_rule<float>(rig, options, shape, 1e-6, lion)));
    run_rule<float, Rows>(rig, EveryOperation{}, shape, 1e-6, every);
    // A sign may flip where rounding moves a small average past zero.
    const auto narrow = sw::with_state<sw::bf16>(options);
    CHECK((run_rule<float, Rows, Columns>(rig, narrow, shape, 0.05, lion) ==
           run_rule<float>(rig, narrow, shape, 0.05, lion)));
    if constexpr (Rig::long_extent > 100) {
      run_rule<double, Rows>(rig, EveryOperation{}, shape, 1e-6, every);
      CHECK((run_rule<sw::bf16, Rows, Columns>(rig, options, shape, 0.05, lion) ==
             run_rule<sw::bf16>(rig, options, shape, 0.05, lion)));
    }
  });
}

/// ab', where each has `inner` columns.
inline Doubles times_transposed(const Doubles& a, const Doubles& b, std::size_t inner) {
  Doubles product;
  for (std::size_t i = 0; i < a.size(); i += inner) {
    for (std::size_t j = 0; j < b.size(); j += inner)
      product.push_back(std::inner_product(&a[i], &a[i] + inner, &b[j], 0.0));
  }
  return product;
}

/// Muon's iteration as its definition has it. `x` is the transpose of the matrix, which has `rows` rows.
inline void orthogonalise(Doubles& x, std::size_t rows, const sw::MuonOptions& options) {
  const double norm = std::max(options.eps, std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0)));
  for (double& value : x) value /= norm;
  const auto [a, b, c] = options.ns_coefficients;
  for (int step = 0; step < options.ns_steps; ++step) {
    Doubles matrix(x.size());
    for (std::size_t i = 0; i < x.size(); ++i) matrix[i % rows * (x.size() / rows) + i / rows] = x[i];
    const Doubles gram = times_transposed(matrix, matrix, x.size() / rows);
    Doubles polynomial = times_transposed(gram, gram, rows);
    for (std::size_t i = 0; i < gram.size(); ++i) polynomial[i] = b * gram[i] + c * polynomial[i];
    const Doubles change = times_transposed(x, polynomial, rows);
    for (std::size_t i = 0; i < x.size(); ++i) x[i] = a * x[i] + change[i];
  }
}

struct ReferenceMuon {
  Whole weights;
  sw::ParamOptions seen;
  Doubles start = weights.values;
  Doubles momentum = Doubles(start.size());

  void step(const Whole& gradient, double scale, const sw::MuonOptions& o) {
    const std::int64_t rows = weights.shape.end()[-2], columns = weights.shape.back();
    const std::int64_t outputs = seen.transposed ? columns : rows, inputs = rows * columns / outputs;
    for (std::int64_t base = 0; base < std::ssize(start); base += rows * columns) {
      std::int64_t first = 0;
      for (const std::int64_t part : seen.split.empty() ? Index{outputs} : seen.split) {
        const auto index_of = [&](std::int64_t i) {
          const std::int64_t output = first + i % part, input = i / part;
          return base + (seen.transposed ? input * columns + output : output * columns + input);
        };
        Doubles x(part * inputs);
        for (std::int64_t i = 0; i < std::ssize(x); ++i) {
          const double added = (1 - o.momentum) * scale * gradient.values[index_of(i)];
          const double kept = momentum[index_of(i)] = o.momentum * momentum[index_of(i)] + added;
          x[i] = o.nesterov ? added + o.momentum * kept : kept;
        }
        orthogonalise(x, part, o);
        const double size = o.scale == sw::MuonScale::original
                                ? std::sqrt(std::max(1.0, static_cast<double>(part) / static_cast<double>(inputs)))
                                : 0.2 * std::sqrt(std::max(part, inputs));
        for (std::int64_t i = 0; i < std::ssize(x); ++i)
          weights.values[index_of(i)] = weights.values[index_of(i)] * (1 - o.lr * o.weight_decay) - o.lr * size * x[i];
        first += part;
      }
    }
  }
};

/// Matrices of several shapes under `First` and `Second`, and a stack. Returns all their weights after two steps.
template <class T, class First, class Second, class OfStack>
Doubles run_muon(Rig& rig, const sw::MuonOptions& options, std::int64_t n, std::int64_t m, double tolerance) {
  std::deque<ReferenceMuon> references;
  const auto add = [&](const Index& shape, const sw::ParamOptions& seen) {
    references.push_back({Whole::random(shape, references.size()), seen});
  };
  for (int repeat = 0; repeat < 3; ++repeat) add({n, m}, {});
  add({m, n}, {});
  add({m, n}, {.transposed = true});
  add({2 * n + 1, m}, {.split = {n, n, 1}});
  add({m, 2 * n + 1}, {.transposed = true, .split = {1, n, n}});
  add({3, n, m}, {.stacked = true});
  auto muon = muon_on(rig, options);
  std::deque<Trained<T, 2, First, Second>> matrices;
  Trained<T, 3, OfStack, Second> stack(rig, references.back().weights);
  for (std::size_t i = 0; i + 1 < references.size(); ++i) {
    auto& matrix = matrices.emplace_back(rig, references[i].weights);
    muon.add(std::to_string(i), matrix.weights, matrix.gradient, references[i].seen);
  }
  muon.add(std::to_string(matrices.size()), stack.weights, stack.gradient, references.back().seen);
  for (int step = 0; step < 2; ++step) {
    std::deque<Whole> gradients;
    std::vector<const Whole*> all;
    for (std::size_t i = 0; i < references.size(); ++i) {
      all.push_back(&gradients.emplace_back(Whole::random(references[i].weights.shape, 100 * step + i + 10)));
      if (i == 1) std::ranges::fill(gradients.back().values, 0);
      i < matrices.size() ? matrices[i].set_gradient(rig, gradients[i]) : stack.set_gradient(rig, gradients[i]);
    }
    const double scale = muon.step({.max_norm = 2}).scale;
    CHECK(scale == doctest::Approx(clip_scale_of(all, 2)).epsilon(1e-6));
    for (std::size_t i = 0; i < references.size(); ++i) references[i].step(gradients[i], scale, options);
  }
  Doubles all;
  for (std::size_t i = 0; i < references.size(); ++i) {
    CAPTURE(i);
    const Doubles found = values_in(rig, muon.state(), std::to_string(i));
    CHECK(relative_distance(found, references[i].weights.values, references[i].start) < tolerance);
    all.insert(all.end(), found.begin(), found.end());
  }
  return all;
}

TEST_CASE("Muon matches its definition in double, with the same bits under any layout") {
  constexpr bool is_quick = Rig::long_extent > 100;
  for (const auto& [dp_size, tp_size] : {std::pair(2, 2), std::pair(1, 1), std::pair(3, 1)}) {
    if (!is_quick && dp_size == 3) continue;
    Rig::run(dp_size, tp_size, [&](Rig& rig) {
      using Everywhere = sw::Replicate<dp>;
      const sw::MuonOptions usual{.lr = 0.5};
      const Doubles sharded = run_muon<float, Rows, Columns, Rows>(rig, usual, 5, 9, 1e-4);
      CHECK((sharded == run_muon<float, Everywhere, sw::Replicate<tp>, Everywhere>(rig, usual, 5, 9, 1e-4)));
      if constexpr (is_quick) {
        CHECK((sharded ==
               run_muon<float, sw::Shard<1, dp>, sw::Replicate<tp>, sw::Shard<2, dp>>(rig, usual, 5, 9, 1e-4)));
        const sw::MuonOptions other{.lr = 0.5,
                                    .weight_decay = 0.3,
                                    .momentum = 0.5,
                                    .nesterov = false,
                                    .ns_steps = 6,
                                    .scale = sw::MuonScale::match_adamw};
        run_muon<double, Rows, Columns, Rows>(rig, other, 2, 7, 1e-12);
        CHECK((run_muon<sw::bf16, Rows, Columns, Rows>(rig, usual, 6, 7, 0.1) ==
               run_muon<sw::bf16, Everywhere, sw::Replicate<tp>, Everywhere>(rig, usual, 6, 7, 0.1)));
      }
    });
  }
}

TEST_CASE("a step of several optimizers has one norm, one clip and one skip") {
  Rig::run(2, 1, [](Rig& rig) {
    const Whole matrix_gradient = Whole::random({4, 6}, 1), vector_gradient = Whole::random({3, 5}, 2);
    Trained<float, 2, Rows> matrix(rig, matrix_gradient), other(rig, vector_gradient);
    const sw::MuonOptions options{.lr = 0.5};
    auto muon = muon_on(rig, options);
    sw::Optimizer lion{rig.mesh, Lion{.lr = 0.25, .beta2 = 0}};
    muon.add("matrix", matrix.weights, matrix.gradient);
    lion.add("other", other.weights, other.gradient);
    const double scale = clip_scale_of({&matrix_gradient, &vector_gradient}, 1);
    const float norm = sw::grad_norm(rig.mesh, matrix.gradient, other.gradient);
    CHECK(sw::step({.max_norm = 1}, muon, lion).norm == norm);
    ReferenceMuon expected{matrix_gradient, {}};
    expected.step(matrix_gradient, scale, options);
    const Doubles weights = values_in(rig, muon.state(), "matrix");
    CHECK(relative_distance(weights, expected.weights.values, expected.start) < 1e-4);
    Doubles clipped = vector_gradient.values;
    for (double& value : clipped) value *= scale;
    CHECK(relative_distance(values_in(rig, lion.state(), "other.exp_avg"), clipped) < 1e-6);

    other.set_gradient(rig, {{3, 5}, [](const Index& at) { return at == Index{2, 4} ? NAN : 1; }});
    CHECK(sw::step({.zero_grads = true}, muon, lion).skipped);
    CHECK((values_in(rig, muon.state(), "matrix") == weights));
    CHECK(sw::grad_norm(rig.mesh, matrix.gradient, other.gradient) == 0);
  });
}

}  // namespace rule_laws
