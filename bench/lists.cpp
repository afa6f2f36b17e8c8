// Moves of a model's tensors as a list, beside the same moves of one flat buffer of their size.
#include <numeric>

#include "harness.hpp"

namespace {

using Rows = sw::Shard<0, dp>;
template <class... P>
using Views = std::vector<sw::ViewOn<BenchMesh, float, 1, sw::Cpu, P...>>;

/// Weights that are gathered in place, and gradients that are reduce-scattered into their blocks.
struct Listed {
  std::vector<std::vector<float>> memory;
  Views<> weights;
  Views<Rows> blocks;
  Views<sw::Partial<dp>> gradients;

  explicit Listed(const std::vector<std::int64_t>& sizes) {
    for (const std::int64_t size : sizes) {
      weights.push_back(sw::view(world(), memory.emplace_back(noise<float>(size))));
      blocks.push_back(sw::local_block<Rows>(weights.back()));
      gradients.push_back(sw::view<sw::Partial<dp>>(world(), memory.emplace_back(noise<float>(size))));
    }
  }
};

std::vector<Timing> list_timings(const std::string& name) {
  const std::vector<std::int64_t> sizes = model_sizes(name);
  const auto list = std::make_shared<Listed>(sizes);
  const auto flat = std::make_shared<Listed>(std::vector{std::reduce(sizes.begin(), sizes.end())});
  std::vector<Timing> timings;
  const auto add = [&](const std::string& move, auto targets, auto sources) {
    const std::string row = "lists/" + move + " " + name + " over " + backend_name() + "/";
    const auto planned = [&](const std::shared_ptr<Listed>& model) {
      const auto plan = std::make_shared<sw::PlannedMove>(sw::plan(world(), *model.*targets, *model.*sources));
      return timed(model, [plan](Listed& /*model*/) {
        plan->start();
        plan->wait();
      });
    };
    timings.push_back(
        {row + "at once", timed(list, [=](Listed& m) { sw::redistribute_into(world(), m.*targets, m.*sources); })});
    timings.push_back({row + "planned", planned(list)});
    timings.push_back({row + "one flat buffer, planned", planned(flat)});
  };
  add("all-gather", &Listed::weights, &Listed::blocks);
  add("reduce-scatter", &Listed::blocks, &Listed::gradients);
  return timings;
}

[[maybe_unused]] const bool lists_registered = [] {
  if (backend_name() == "solo") return false;
  for (const std::string name : {"gpt2", "adapters"}) add_group("lists/" + name, [name] { return list_timings(name); });
  return true;
}();

}  // namespace
