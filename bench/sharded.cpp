// A `ShardedParams`: one call for each tensor beside one for all, and how much of a gather a prefetch hides.
#include <chrono>
#include <shardwise/train.hpp>
#include <thread>

#include "harness.hpp"

namespace {

using Params = sw::ShardedParams<BenchMesh, dp, sw::Resident<sw::Cpu>>;

struct Layer {
  Params params{world()};
  std::vector<Params::Handle<sw::bf16, 1>> handles;
  std::vector<std::vector<sw::bf16>> memory;
  std::vector<sw::ViewOn<BenchMesh, sw::bf16, 1, sw::Cpu, sw::Partial<dp>>> gradients;

  explicit Layer(const std::vector<std::int64_t>& sizes) {
    for (const std::int64_t size : sizes) {
      handles.push_back(params.add<sw::bf16>(std::to_string(handles.size()), sw::shape(size)));
      gradients.push_back(sw::view<sw::Partial<dp>>(world(), memory.emplace_back(noise<sw::bf16>(size))));
    }
  }
};

std::vector<Timing> bucket_timings(const std::string& name) {
  const auto layer = std::make_shared<Layer>(model_sizes("small"));
  const auto gather_each = [](Layer& l) {
    for (const auto& handle : l.handles) benchmark::DoNotOptimize(l.params.gather(handle));
  };
  const auto reduce_each = [](Layer& l) {
    for (std::size_t i = 0; i < l.handles.size(); ++i) l.params.reduce_grad(l.handles[i], l.gradients[i]);
  };
  return {{name + ", gather/one by one", timed(layer, gather_each)},
          {name + ", gather/as a list", timed(layer, [](Layer& l) { return l.params.gather(l.handles); })},
          {name + ", reduce/one by one", timed(layer, reduce_each)},
          {name + ", reduce/as a list", timed(layer, [](Layer& l) { l.params.reduce_grads(l.handles, l.gradients); })}};
}

/// The previous layer's work is a sleep, which leaves the cores free as work on a GPU does.
std::vector<Timing> prefetch_timings(const std::string& row) {
  const auto layer = std::make_shared<Layer>(std::vector<std::int64_t>(4, 1 << 22));
  const auto round = [&](bool prefetches, bool gathers) {
    return timed(layer, [=](Layer& l) {
      if (prefetches) l.params.prefetch(l.handles);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      if (gathers) benchmark::DoNotOptimize(l.params.gather(l.handles));
    });
  };
  return {{row + "/work alone", round(false, false)},
          {row + "/without prefetch", round(false, true)},
          {row + "/with prefetch", round(true, true)}};
}

[[maybe_unused]] const bool sharded_registered = [] {
  if (backend_name() == "solo") return false;
  const std::string small = "sharded/small bf16 over " + backend_name();
  add_group(small, [=] { return bucket_timings(small); });
  const std::string large = "prefetch/4 x 8 MiB over " + backend_name();
  add_group(large, [=] { return prefetch_timings(large); });
  return true;
}();

}  // namespace
