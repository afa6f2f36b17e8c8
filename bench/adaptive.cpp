// The adaptive clips beside the fixed one, in a clip, in a step and under DataParallel.
#include <optional>
#include <shardwise/train.hpp>

#include "harness.hpp"

namespace {

struct ClippedModel {
  std::vector<std::vector<float>> values, grads, fresh;
  sw::GradSet<BenchMesh> set{world()};
  sw::AdamW<BenchMesh> optimizer{world()};
  std::optional<sw::DataParallel<BenchMesh, sw::AdamWOptions, sw::Partial<dp>>> parallel;
  sw::ZClip zclip{{.warmup_steps = 2}};
  sw::AdaGC adagc{{.warmup_steps = 1}};

  explicit ClippedModel(bool is_parallel) {
    if (is_parallel) parallel.emplace(optimizer, sw::Partial<dp>{});
    for (const std::int64_t size : model_sizes("gpt2")) {
      const std::string name = std::to_string(values.size());
      values.push_back(noise<float>(size));
      grads.push_back(fresh.emplace_back(noise<float>(size)));
      set.add(name, grads.back());
      if (parallel) {
        parallel->add(name, values.back(), grads.back());
      } else {
        optimizer.add(name, values.back(), grads.back());
      }
    }
  }

  /// The warm-up sees gradients that `max_norm` has cut down, so afterwards AdaGC clips every tensor.
  void refill() {
    for (std::size_t i = 0; i < grads.size(); ++i) std::ranges::copy(fresh[i], grads[i].begin());
  }
};

template <class Call>
void add_adaptive_row(const std::string& row, bool is_parallel, Call call) {
  add_group("adaptive/" + row, [=] {
    const auto model = std::make_shared<ClippedModel>(is_parallel);
    const auto timing = [&](const char* who, sw::AdaptiveClip* adaptive) {
      const sw::StepOptions options{.max_norm = 1, .norm = {.adaptive = adaptive}};
      return Timing{"adaptive/" + row + "/" + who, timed(model, [=](ClippedModel& m) { return call(m, options); }),
                    [model] { model->refill(); }};
    };
    return std::vector{timing("fixed", nullptr), timing("ZClip", &model->zclip), timing("AdaGC", &model->adagc)};
  });
}

[[maybe_unused]] const bool adaptive_registered = [] {
  const auto step = [](ClippedModel& m, const sw::StepOptions& options) {
    return m.parallel ? m.parallel->step(options) : m.optimizer.step(options);
  };
  if (backend_name() == "mpi") add_adaptive_row("DataParallel, gpt2 f32 over mpi", true, step);
  if (backend_name() != "solo") return false;
  add_adaptive_row("step, gpt2 f32", false, step);
  add_adaptive_row("clip_grad_norm, gpt2 f32", false, [](ClippedModel& m, const sw::StepOptions& options) {
    return sw::clip_grad_norm(world(), options.max_norm, options.norm, m.set);
  });
  return true;
}();

}  // namespace
