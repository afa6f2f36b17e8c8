// The law of the data-parallel step: on any ranks, it gives the bits of one plain loop. Include it after a `Rig`.
#pragma once

#include <algorithm>
#include <cstring>
#include <shardwise/train.hpp>

#include "../math/whole.hpp"

namespace parallel_laws {

/// Bell-shaped numbers over several orders of magnitude, so that the order of a sum shows in its bits.
template <class T>
std::vector<T> noise(std::size_t count, std::uint64_t seed) {
  std::vector<T> values(count);
  for (std::size_t i = 0; i < count; ++i) {
    const std::uint64_t bits = sw::detail::hash_of(seed, i);
    values[i] = static_cast<T>(std::ldexp(static_cast<double>(bits % 200001) / 1e5 - 1, -static_cast<int>(bits >> 61)));
  }
  return values;
}

template <class T>
bool same_bits(const T* a, const T* b, std::size_t count) {
  return count == 0 || std::memcmp(static_cast<const void*>(a), static_cast<const void*>(b), count * sizeof(T)) == 0;
}

/// One flat buffer on the rig's device.
template <class T>
class Flat {
 public:
  Flat(const Rig& rig, std::size_t count)
      : rig_(rig), tensor_(rig.to_device(sw::zeros<T>(rig.mesh, sw::shape(count)))) {}

  void write(const std::vector<T>& values) {
    sw::assign(tensor_, rig_.to_device(sw::eval(sw::view(rig_.mesh, values))));
  }

  [[nodiscard]] std::vector<T> read() const {
    const auto on_host = sw::to_host(tensor_);
    return {on_host.data(), on_host.data() + on_host.local_size()};
  }

  [[nodiscard]] auto part(std::size_t first, std::size_t count) {
    if constexpr (std::is_same_v<typename decltype(tensor_)::device, sw::Cuda>) {
      return sw::cuda_span(tensor_.data() + first, count, data_of(tensor_).memory.stream);
    } else {
      return std::span(tensor_.data() + first, count);
    }
  }

 private:
  const Rig& rig_;
  decltype(std::declval<const Rig&>().to_device(sw::zeros<T>(std::declval<const Rig&>().mesh, sw::shape(0)))) tensor_;
};

struct Matrix {
  std::string name;
  std::size_t first;  // in the flat buffers
  std::int64_t rows, columns;
  bool is_plain;  // it is added as a range
  bool has_transposed_gradient;
  sw::ParamOptions options;

  [[nodiscard]] std::size_t count() const { return rows * columns; }
};

/// A model and a run that are drawn from a seed, the same on all ranks.
struct Scenario {
  std::vector<Matrix> matrices;
  std::size_t count = 0;
  int micro_batches;
  std::uint64_t seed;

  Scenario(std::uint64_t from, int longest) : seed(from) {
    std::mt19937_64 bits(seed);
    const auto extent = [&] { return static_cast<std::int64_t>(bits() % (bits() % 3 == 0 ? 4 : longest)); };
    for (auto left = 1 + bits() % 7; left > 0; --left) {
      const bool is_plain = bits() % 3 == 0;
      const sw::ParamOptions options{.group = bits() % 3 == 0 ? 1 : 0, .clip_group = bits() % 5 == 0 ? 1 : 0};
      matrices.push_back(
          {"p" + std::to_string(left), count, extent(), extent(), is_plain, !is_plain && bits() % 4 == 0, options});
      count += matrices.back().count();
    }
    micro_batches = 1 + static_cast<int>(bits() % 6);
  }

  /// In row-major order, or as the trainer's buffer has it.
  template <class G>
  [[nodiscard]] std::vector<G> gradient(int step, int micro_batch, bool as_stored) const {
    if (micro_batch >= micro_batches) return std::vector<G>(count);
    const std::vector<G> values = noise<G>(count, sw::detail::hash_of(seed, step, micro_batch));
    std::vector<G> stored = values;
    for (const Matrix& m : matrices) {
      for (std::int64_t i = 0; as_stored && m.has_transposed_gradient && i < m.rows * m.columns; ++i)
        stored[m.first + i % m.columns * m.rows + i / m.columns] = values[m.first + i];
    }
    return stored;
  }
};

constexpr int steps = 3;
const sw::StepOptions step_options{.max_norm = 0.7};

template <class Optimizer>
void add_groups(Optimizer& optimizer) {
  optimizer.add_group({.lr = 0.05, .weight_decay = 0});
  optimizer.add_clip_group(0.1);
}

/// One process that adds the micro-batches in order. Returns the weights, and appends each step's norm.
template <template <class> class Kind, class W, class G, class Options>
std::vector<W> plain_loop(const Scenario& scenario, const Options& options, bool has_masters,
                          std::vector<float>& norms) {
  using Sum = sw::detail::ComputeType<G>;
  const auto alone = sw::make_mesh<dp>({1}, sw::Solo{});
  std::vector<W> weights = noise<W>(scenario.count, scenario.seed);
  std::vector<float> masters(weights.begin(), weights.end());
  std::vector<Sum> sums(scenario.count);
  Kind<std::remove_const_t<decltype(alone)>> optimizer(alone, options);
  add_groups(optimizer);
  for (const Matrix& m : scenario.matrices) {
    const auto part = [&](auto& all) { return std::span(all).subspan(m.first, m.count()); };
    if constexpr (sizeof(W) == 2) {
      if (has_masters) {
        optimizer.add(m.name, part(masters), part(sums), part(weights), m.options);
        continue;
      }
    }
    optimizer.add(m.name, part(weights), part(sums), m.options);
  }
  for (int step = 0; step < steps; ++step) {
    std::ranges::fill(sums, 0);
    for (int batch = 0; batch < scenario.micro_batches; ++batch) {
      const std::vector<G> gradient = scenario.gradient<G>(step, batch, false);
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += static_cast<Sum>(gradient[i]);
    }
    norms.push_back(optimizer.step(step_options).norm);
  }
  return weights;
}

/// Both of the rig's axes are data-parallel. `take_step(parallel)` returns a step's result.
template <template <class> class Kind, class W, class G, class Options, class TakeStep>
void check_against_plain_loop(Rig& rig, std::uint64_t seed, const Options& options, TakeStep take_step) {
  const Scenario scenario(seed, Rig::long_extent / 2 + 20);
  std::mt19937_64 shared_bits(seed + 1);
  std::mt19937_64 own_bits(seed + 2 + rig.mesh.rank());
  const sw::DataParallelOptions chosen{.bucket_bytes = std::size_t{1} << shared_bits() % 18,
                                       .offload = shared_bits() % 3 == 0,
                                       .master_weights = shared_bits() % 3 != 0};
  rig.mesh.set_scratch_limit(std::size_t{64} << (shared_bits() % 3 == 0 ? 10 : 20));
  std::vector<float> norms;
  const std::vector<W> expected = plain_loop<Kind, W, G>(scenario, options, chosen.master_weights, norms);

  Flat<W> weights(rig, scenario.count);
  Flat<G> gradients(rig, scenario.count);
  Kind<decltype(rig.mesh)> optimizer(rig.mesh, options);
  add_groups(optimizer);
  const auto wrap = [&](auto... state_axes) {
    return sw::DataParallel{optimizer, sw::Partial<dp>{}, sw::Partial<tp>{}, state_axes..., chosen};
  };
  const auto split = shared_bits() % 4;
  auto parallel = split == 0 ? wrap(sw::ShardStateOver<dp>{}) : (split == 1 ? wrap(sw::ShardStateOver<tp>{}) : wrap());
  std::vector<sw::ParameterHandle> handles;
  for (const Matrix& m : scenario.matrices) {
    const auto shape = sw::shape(m.rows, m.columns);
    const auto w = weights.part(m.first, m.count());
    const auto g = gradients.part(m.first, m.count());
    sw::ViewOptions strides;
    if (m.has_transposed_gradient) strides.strides = {1, m.rows};
    handles.push_back(m.is_plain ? parallel.add(m.name, w, g, m.options)
                                 : parallel.add(m.name, sw::view(rig.mesh, w, shape),
                                                sw::view(rig.mesh, g, shape, strides), m.options));
  }
  weights.write(noise<W>(scenario.count, seed));

  for (int step = 0; step < steps; ++step) {
    for (int first = 0; first < scenario.micro_batches; first += rig.mesh.size()) {
      if (first > 0) parallel.accumulate();
      CHECK(same_bits(gradients.read().data(), std::vector<G>(scenario.count).data(), scenario.count));
      gradients.write(scenario.gradient<G>(step, first + rig.mesh.rank(), true));
      std::ranges::shuffle(handles, own_bits);
      const std::size_t ready = own_bits() % 2 == 0 ? handles.size() : own_bits() % handles.size();
      for (std::size_t i = 0; i < ready; ++i) parallel.ready(handles[i]);
    }
    CHECK(take_step(parallel).norm == norms[step]);
  }
  CHECK(same_bits(weights.read().data(), expected.data(), scenario.count));
}

template <class TakeStep>
void check_each_type(Rig& rig, std::uint64_t seed, TakeStep take_step) {
  CAPTURE(seed);
  check_against_plain_loop<sw::AdamW, float, float>(rig, seed, sw::AdamWOptions{.lr = 0.01}, take_step);
  check_against_plain_loop<sw::AdamW, sw::bf16, sw::bf16>(rig, seed + 100, sw::AdamWOptions{.lr = 0.01}, take_step);
  check_against_plain_loop<sw::AdamW, sw::f16, sw::f16>(rig, seed + 200, sw::AdamWOptions{.lr = 0.01}, take_step);
  check_against_plain_loop<sw::Sgd, double, double>(rig, seed + 300, sw::SgdOptions{.lr = 0.1, .momentum = 0.9},
                                                    take_step);
}

inline const auto blocking_step = [](auto& parallel) { return parallel.step(step_options); };

TEST_CASE("a data-parallel step has the bits of one plain loop") {
  on_meshes<Rig>(
      2, [](Rig& rig, std::uint64_t seed, const Extent& /*extent*/) { check_each_type(rig, seed, blocking_step); });
}

TEST_CASE("averaged and native sums are those of the ranks' gradients") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(40), extent(40)};
    const Whole start = Whole::random(shape, seed);
    const Whole gradient = Whole::random(shape, seed + 1);
    TestBackend::features.shared_memory = false;
    for (const sw::Reductions reductions : {sw::Reductions::ordered, sw::Reductions::native}) {
      auto w = place<float, 2, Columns>(rig, start);
      auto g = place<sw::bf16, 2, Columns, sw::Partial<dp, sw::Avg>>(rig, gradient);
      sw::AdamW optimizer(rig.mesh, {.lr = 0});
      sw::DataParallel parallel{optimizer, sw::Partial<dp, sw::Avg>{}, {.reductions = reductions}};
      parallel.add("w", w, g);
      parallel.accumulate();
      sw::assign(g, place<sw::bf16, 2, Columns, sw::Partial<dp, sw::Avg>>(rig, gradient));
      sw::GradStats stats;
      const double norm =
          std::sqrt(std::inner_product(gradient.values.begin(), gradient.values.end(), gradient.values.begin(), 0.0));
      CHECK(parallel.step({.norm = {.statistics = &stats}}).norm == doctest::Approx(2 * norm));
      CHECK(stats["w"].norm == doctest::Approx(2 * norm));
    }
    TestBackend::features = {};
  });
}

TEST_CASE("the trainer's weights are the truth, and a load refreshes them under another layout") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(30), extent(30)};
    const Whole start = Whole::random(shape, seed);
    const Whole rewritten = Whole::random(shape, seed + 1);
    const Whole ones(shape, [](const Index& /*at*/) { return 1; });
    // Each step takes away too little to change a bf16 weight of 1/4 or more.
    const sw::AdamWOptions options{.lr = 0x1p-13, .eps = 0, .weight_decay = 0};
    const auto after = [&](const Whole& from, int count) {
      return Whole(shape, [&](const Index& at) { return from(at) - count * options.lr; });
    };
    for (const bool offload : {false, true}) {
      auto w = place<sw::bf16, 2, Columns>(rig, start);
      auto g = place<sw::bf16, 2, Columns>(rig, ones);
      sw::AdamW optimizer(rig.mesh, options);
      sw::DataParallel parallel{optimizer, sw::Partial<dp>{}, {.offload = offload}};
      parallel.add("w", w, g);
      const auto masters = [&] {
        auto whole = place<float, 2>(rig, ones);
        sw::StateDict target = sw::gather_state(rig.mesh, parallel.state());
        target.erase("w");
        target.add("w", whole);
        sw::load_state(rig.mesh, target, parallel.state(), {.move_between_devices = true});
        return whole;
      };
      const auto step = [&] {
        sw::assign(g, 1);
        parallel.step();
      };
      expect(rig, masters(), start);
      step(), step();
      expect(rig, masters(), after(start, 2), 4);
      const sw::StateDict saved = sw::gather_state(rig.mesh, parallel.state());
      CHECK(!(offload && saved.find("w.exp_avg")->on_cuda()));

      sw::assign(w, place<sw::bf16, 2, Columns>(rig, rewritten) + 8);
      step();
      expect(rig, sw::eval(masters() - 8), after(rewritten, 1), 32);
      sw::load_state(rig.mesh, parallel.state(), saved);
      expect(rig, w, after(start, 2), 1);
      step();
      expect(rig, masters(), after(start, 3), 4);
    }
  });
}

}  // namespace parallel_laws
