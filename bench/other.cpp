// The calls around a training run: checking replicas, copying a state dict, and moving a tensor from and to one rank.
#include <numeric>
#include <shardwise/train.hpp>

#include "harness.hpp"

namespace {

auto zero_shards(std::int64_t size) { return sw::zeros<float, sw::Shard<0, dp>>(world(), sw::shape(size)); }

/// A model's tensors, whole and in a state dict of shards.
struct Copies {
  std::vector<std::vector<float>> wholes;
  std::vector<decltype(zero_shards(0))> shards;
  sw::StateDict state;

  explicit Copies(const std::vector<std::int64_t>& sizes) {
    for (const std::int64_t size : sizes) {
      wholes.push_back(noise<float>(size));
      shards.push_back(zero_shards(size));
    }
    for (std::size_t i = 0; i < shards.size(); ++i) {
      sw::scatter_into(world(), 0, shards[i], wholes[i]);
      state.add(std::to_string(i), shards[i]);
    }
  }
};

std::vector<Timing> other_timings(const std::string& model) {
  const std::vector<std::int64_t> sizes = model_sizes(model);
  std::vector<Timing> timings;
  const auto add = [&](const std::string& row, const std::shared_ptr<Copies>& inputs, const auto& call) {
    timings.push_back({"other/" + row + " " + model + " over " + backend_name() + "/ours", timed(inputs, call)});
  };
  const auto list = std::make_shared<Copies>(sizes);
  add("load_state", std::make_shared<Copies>(sizes),
      [list](Copies& c) { sw::load_state(world(), c.state, list->state); });
  if (world().size() == 1) return timings;
  add("check_replicas", list, [](Copies& c) { sw::check_replicas(world(), c.wholes); });
  const auto flat = std::make_shared<Copies>(std::vector{std::reduce(sizes.begin(), sizes.end())});
  add("flat scatter", flat, [](Copies& c) { sw::scatter_into(world(), 0, c.shards[0], c.wholes[0]); });
  add("flat gather", flat, [](Copies& c) { return sw::gather(world(), 0, c.shards[0]); });
  return timings;
}

[[maybe_unused]] const bool other_registered = [] {
  if (backend_name() != "solo" && backend_name() != "gloo") return false;
  for (const std::string model : {"few", "wide"}) add_group("other/" + model, [=] { return other_timings(model); });
  return true;
}();

}  // namespace
