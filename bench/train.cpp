// The training step, its update pass alone, and the cost of statistics.
#include <shardwise/train.hpp>

#include "harness.hpp"

namespace {

template <class T, class Rule = sw::AdamWOptions>
struct Model {
  std::vector<std::vector<T>> values, grads;
  std::vector<T> flat;  // as many bytes as the pass moves, for the bare loop
  sw::Optimizer<BenchMesh, Rule> optimizer;
  sw::NormStream<BenchMesh> region{world()};
  sw::GradSet<BenchMesh> set{world()};
  sw::GradStats stats;

  explicit Model(const std::string& name, const Rule& rule = {}) : optimizer(world(), rule) {
    std::size_t total = 0;
    for (const std::int64_t size : model_sizes(name)) {
      const std::string label = std::to_string(values.size());
      optimizer.add(label, values.emplace_back(noise<T>(size)), grads.emplace_back(noise<T>(size)));
      set.add(label, grads.back());
      total += size + 100;  // so that the four regions do not meet in one set of the cache
    }
    flat = noise<T>(static_cast<std::int64_t>(4 * total));
  }
};

template <class T>
std::vector<Timing> timings_of(const std::string& name) {
  const auto model = std::make_shared<Model<T>>(name);
  const std::string row = "/" + name + " " + sw::name_of(sw::dtype_of<T>);
  return {{"step" + row + "/ours", timed(model, [](auto& m) { return m.optimizer.step({.max_norm = 1}); })},
          {"step" + row + " streamed/ours",
           timed(model, [](auto& m) { return m.optimizer.step({.max_norm = 1}, m.region); }),
           [model] { model->region.feed(model->grads); }},
          {"step" + row + " streamed/limit", timed(model,
                                                   [](auto& m) {
                                                     const std::size_t each = m.flat.size() / 4;
                                                     Region regions[4];
                                                     for (std::size_t i = 0; i < 4; ++i)
                                                       regions[i] = {m.flat.data() + i * each, each * sizeof(T)};
                                                     bare_update(regions, 1);
                                                   })},
          {"statistics" + row + "/ours",
           timed(model, [](auto& m) { return sw::grad_norm(world(), {.statistics = &m.stats}, m.set); })},
          {"statistics" + row + "/ordinary pass", timed(model, [](auto& m) { return sw::grad_norm(world(), m.set); })}};
}

template <class T, class Rule = sw::AdamWOptions>
void add_step_alone(const std::string& name, const std::string& variant, const Rule& rule = {}) {
  const std::string row = "step/" + name + " " + sw::name_of(sw::dtype_of<T>) + " " + variant;
  add_group(row, [=] {
    const auto step = [](auto& m) { return m.optimizer.step({.max_norm = 1}); };
    return std::vector<Timing>{{row + "/ours", timed(std::make_shared<Model<T, Rule>>(name, rule), step)}};
  });
}

[[maybe_unused]] const bool train_registered = [] {
  if (backend_name() == "threads") {
    // On several ranks the plain tensors are replicas, which each step hashes to find copies that differ.
    add_step_alone<float>("gpt2", "(replicas over threads)");
    add_step_alone<sw::bf16>("gpt2", "(replicas over threads)");
  }
  if (backend_name() != "solo") return false;
  add_group("step/gpt2 f32", [] { return timings_of<float>("gpt2"); });
  add_group("step/gpt2 bf16", [] { return timings_of<sw::bf16>("gpt2"); });
  add_group("step/small f32", [] { return timings_of<float>("small"); });
  for (const char* name : {"gpt2", "small"})
    add_step_alone<float>(name, "SGD with momentum", sw::SgdOptions{.momentum = 0.9});
  return true;
}();

}  // namespace
