// The norm and clip, through each way of calling them.
#include <cblas.h>
#include <dlpack/dlpack.h>

#include <cmath>
#include <fstream>
#include <mdspan>
#include <shardwise/dlpack.hpp>
#include <shardwise/mdspan.hpp>

#include "c_handles.hpp"
#include "harness.hpp"

namespace {

enum class Way : std::uint8_t { list, set, found_anew, any_view, dlpack, mdspan, c, shards, replicas };

struct Case {
  std::string model;
  std::string variant{};  // how the row differs from dense noise with p = 2
  Way way = Way::list;
};

template <class T>
struct Inputs {
  std::vector<std::vector<T>> buffers;
  std::vector<std::span<T>> list;
  std::vector<Region> regions;
  sw::GradSet<BenchMesh> set{world()};
  double limit = 0;

  explicit Inputs(const Case& row) {
    for (const std::int64_t size : model_sizes(row.model)) add(row, size);
    if (row.model != "distilgpt2") return;
    std::ifstream real("build/bench/distilgpt2.f32", std::ios::binary);
    for (const std::span<T> span : list)
      real.read(reinterpret_cast<char*>(span.data()), static_cast<std::streamsize>(span.size_bytes()));
  }

 private:
  void add(const Case& row, std::int64_t size) {
    const std::int64_t local = row.way == Way::shards ? size / world().size() : size;
    const std::size_t offset = row.variant == "unaligned" ? 1 : 0;
    const std::int64_t spread = row.variant == "strided" ? 2 : 1;
    std::vector<T>& buffer =
        buffers.emplace_back(noise<T>(local * spread + offset, row.variant == "subnormal" ? 1e-39F : 0.01F));
    if (row.variant == "constant") std::ranges::fill(buffer, T{1.0F});
    for (std::size_t i = 0; row.variant == "sparse" && i < buffer.size(); ++i) {
      if (i % 97 != 0) buffer[i] = T{0.0F};
    }
    const std::span<T> span = list.emplace_back(std::span(buffer).subspan(offset));
    regions.push_back({span.data(), span.size_bytes() / spread});
    if (row.way == Way::shards) {
      set.add("shard", sw::view<sw::Shard<0, dp>>(world(), span, sw::shape(size)));
    } else if (row.way == Way::found_anew) {
      set.add("found", [span] { return span; });
    } else if (row.way == Way::any_view) {
      set.add("any", sw::any_view(world(), {span.data(), span.size(), sw::dtype_of<T>}));
    } else if (row.way == Way::dlpack) {
      set.add("dlpack",
              sw::from_dlpack(world(), DLTensor{span.data(), {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &size, nullptr, 0}));
    } else if (row.way == Way::mdspan) {
      set.add("mdspan", sw::from_mdspan(world(), std::mdspan(span.data(), span.size())));
    } else if (spread == 2) {
      set.add("columns", sw::view(world(), span, sw::shape(size / 512, 512), {.strides = {1024, 1}}));
    } else {
      set.add("plain", span);
    }
  }
};

template <class T>
void add_blas(std::vector<Timing>& timings, const std::string& row, const std::shared_ptr<Inputs<T>>& inputs) {
  const auto norm = [](Inputs<float>& in) {
    float sum = 0;
    for (const auto span : in.list) sum += cblas_sdot(static_cast<int>(span.size()), span.data(), 1, span.data(), 1);
    return std::sqrt(sum);
  };
  if (row.find("distilgpt2") != std::string::npos) {
    // Taken now, before any clip has changed the gradients.
    timings.insert(timings.begin(),
                   {{"value/distilgpt2/OpenBLAS", {}, {}, [value = norm(*inputs)] { return value; }},
                    {"value/distilgpt2/ours", {}, {}, [value = sw::grad_norm(inputs->list)] { return value; }}});
  }
  for (const char* call : {"norm", "idle clip"}) timings.push_back({row + call + "/OpenBLAS", timed(inputs, norm)});
  timings.push_back({row + "scaling clip/OpenBLAS", timed(inputs, [norm](Inputs<float>& in) {
                       const float scale = norm(in) > 0 ? 0.9999F : 1.0F;
                       in.limit *= scale;
                       for (const auto span : in.list)
                         cblas_sscal(static_cast<int>(span.size()), scale, span.data(), 1);
                     })});
}

/// `norm` takes the inputs, and `clip` takes them and a limit.
template <class T>
std::vector<Timing> call_timings(const std::string& row, const std::shared_ptr<Inputs<T>>& inputs, const auto& norm,
                                 const auto& clip) {
  const auto scaling_clip = [clip](Inputs<T>& in) {
    const auto result = clip(in, in.limit > 0 ? in.limit : 1e30);
    if (in.limit > 0 && result.scale == 1) throw std::logic_error("the scaling clip did not scale");
    // So slight a scale leaves 16-bit values as they were.
    in.limit = result.norm * (sizeof(T) == 2 ? 1 : result.scale) * 0.9999;
  };
  return {{row + "norm/ours", timed(inputs, norm)},
          {row + "norm/limit", timed(inputs, [](Inputs<T>& in) { bare_read(in.regions); })},
          {row + "idle clip/ours", timed(inputs, [clip](Inputs<T>& in) { return clip(in, 1e30); })},
          {row + "scaling clip/ours", timed(inputs, scaling_clip)}};
}

std::vector<Timing> c_timings(const std::string& row, const std::shared_ptr<Inputs<float>>& inputs) {
  const auto grads = owned(shardwise_grads_destroy, shardwise_grads_create, c_world().get());
  for (const auto span : inputs->list) check(shardwise_grads_add(grads.get(), "plain", c_tensor(span)));
  shardwise_norm_options options = shardwise_norm_defaults();
  options.eps = 0;
  const auto norm = [grads](Inputs<float>& /*in*/) {
    float result = 0;
    check(shardwise_grad_norm(grads.get(), nullptr, &result));
    return result;
  };
  return call_timings(row, inputs, norm, [grads, options](Inputs<float>& /*in*/, double limit) {
    shardwise_clip_result result{};
    check(shardwise_clip_grad_norm(grads.get(), limit, &options, &result));
    return result;
  });
}

template <class T>
std::vector<Timing> norm_timings(const Case& spec, const std::string& row) {
  const auto inputs = std::make_shared<Inputs<T>>(spec);
  if constexpr (std::is_same_v<T, float>) {
    if (spec.way == Way::c) return c_timings(row, inputs);
  }
  const double p = spec.variant == "p=inf"          ? sw::inf
                   : spec.variant.starts_with("p=") ? std::stod(spec.variant.substr(2))
                                                    : 2;
  const auto clip = [way = spec.way, options = sw::NormOptions{.p = p, .eps = 0}](Inputs<T>& in, double limit) {
    return way == Way::list ? sw::clip_grad_norm(limit, options, in.list)
                            : sw::clip_grad_norm(world(), limit, options, in.set);
  };
  const auto norm = [way = spec.way, p](Inputs<T>& in) {
    return way == Way::list ? sw::grad_norm({.p = p}, in.list) : sw::grad_norm(world(), {.p = p}, in.set);
  };
  std::vector<Timing> timings = call_timings(row, inputs, norm, clip);
  if constexpr (std::is_same_v<T, float>) {
    if (spec.variant.empty() && (spec.way == Way::list || spec.way == Way::set)) add_blas(timings, row, inputs);
  }
  return timings;
}

template <class T>
void add(const std::string& table, const Case& spec) {
  constexpr const char* ways[] = {"list",   "GradSet", "callables", "run-time layouts", "DLPack",
                                  "mdspan", "C",       "shards",    "replicas"};
  const std::string name =
      spec.model + " " + sw::name_of(sw::dtype_of<T>) + (spec.variant.empty() ? "" : " " + spec.variant);
  std::string way = ways[static_cast<int>(spec.way)];
  if (backend_name() != "solo") way += " over " + backend_name();
  const std::string row = table + "/" + name + " (" + way + ") ";
  add_group(row, [=] { return norm_timings<T>(spec, row); });
}

/// Two element types, as a pack of arguments.
std::vector<Timing> mixed_timings() {
  const auto inputs = std::make_shared<std::pair<Inputs<float>, Inputs<sw::bf16>>>(Case{"vit"}, Case{"vit"});
  const std::string row = "norm/vit f32+bf16 (pack) norm/";
  return {{row + "ours", timed(inputs, [](auto& in) { return sw::grad_norm(world(), in.first.list, in.second.list); })},
          {row + "limit", timed(inputs, [](auto& in) {
             bare_read(in.first.regions);
             bare_read(in.second.regions);
           })}};
}

/// The calls that change gradients without taking a norm.
std::vector<Timing> write_timings(const std::string& model) {
  const auto inputs = std::make_shared<Inputs<float>>(Case{model});
  const std::string row = "write/" + model + " f32 (list) ";
  return {{row + "scale/ours", timed(inputs, [](auto& in) { sw::scale_grads(0.9999F, in.list); })},
          {row + "clip by value/ours", timed(inputs, [](auto& in) { sw::clip_grad_value(0.01F, in.list); })}};
}

/// Ones whose 1-norm lies exactly between two floats, beside ones whose norm is clear.
template <class T>
std::vector<Timing> exact_pass_timings(const std::string& row) {
  const auto ones = std::make_shared<std::vector<T>>((1 << 24) + 1, T{1.0F});
  return {
      {row + "ours", timed(ones, [](auto& in) { return sw::grad_norm({.p = 1}, in); })},
      {row + "ordinary pass", timed(ones, [](auto& in) { return sw::grad_norm({.p = 1}, std::span(in).subspan(1)); })}};
}

/// No natural data is sure to tie, so this times the exact pass itself.
template <class T>
std::vector<Timing> exact_noise_timings(const std::string& row) {
  const auto inputs = std::make_shared<Inputs<T>>(Case{"adapters"});
  return {{row + "ours", timed(inputs, [](auto& in) { return state_of(in.set).current().sum_exactly(true); })},
          {row + "ordinary pass", timed(inputs, [](auto& in) { return sw::grad_norm(world(), in.set); })}};
}

[[maybe_unused]] const bool norm_registered = [] {
  if (backend_name() != "solo") {
    for (const Way way : {Way::shards, Way::replicas}) {
      for (const char* model : {"gpt2", "adapters"}) add<float>("norm", {model, "", way});
    }
    add<sw::bf16>("norm", {"gpt2", "", Way::replicas});
    return true;
  }
  for (const char* model : {"gpt2", "adapters", "small", "vit", "moe", "one", "thousand", "million"})
    add<float>("norm", {model});
  for (const char* model : {"gpt2", "llama", "moe", "cached"}) add<sw::bf16>("norm", {model});
  for (const char* model : {"gpt2", "cached"}) add<sw::f16>("norm", {model});
  add<double>("norm", {"vit"});
  for (const Way way : {Way::set, Way::found_anew, Way::any_view, Way::dlpack}) add<float>("norm", {"small", "", way});
  for (const Way way : {Way::mdspan, Way::c}) {
    for (const char* model : {"gpt2", "small"}) add<float>("norm", {model, "", way});
  }
  add<float>("norm", {"odd", "unaligned"});
  add<float>("norm", {"moe", "strided", Way::set});
  for (const char* variant : {"p=1", "p=3", "p=1.5", "p=inf", "constant", "sparse", "subnormal"})
    add<float>("norm", {"vit", variant});
  add<float>("norm", {"4GB"});
  add<float>("norm", {"distilgpt2"});
  add_group("norm/mixed", mixed_timings);
  for (const std::string model : {"gpt2", "small"}) add_group("write/" + model, [=] { return write_timings(model); });
  add_group("exact/tie f32", [] { return exact_pass_timings<float>("exact/a tie in 2^24 + 1 ones, f32/"); });
  add_group("exact/noise f32", [] { return exact_noise_timings<float>("exact/adapters f32/"); });
  add_group("exact/noise bf16", [] { return exact_noise_timings<sw::bf16>("exact/adapters bf16/"); });
  return true;
}();

}  // namespace
