// Indexing, the newer functions, normalizations, losses and experts, on f32 matrices. One rank times them all, and two
// ranks time those that communicate.
#include <shardwise/cblas.hpp>

#include "harness.hpp"

namespace {

using Rows = sw::Shard<0, dp>;
using Columns = sw::Shard<1, dp>;
constexpr std::int64_t experts = 8;
constexpr std::int64_t chosen = 2;

template <class T, class... P, std::size_t Dims>
auto filled(const sw::Shape<Dims>& shape) {
  auto tensor = sw::zeros<T, P...>(world(), shape);
  sw::fill_normal(tensor, shape[0] + sizeof...(P));
  return tensor;
}

template <std::size_t Dims>
auto random_indices(const sw::Shape<Dims>& shape, std::int64_t limit) {
  auto indices = sw::zeros<std::int64_t, Rows>(world(), shape);
  for (std::size_t i = 0; i < indices.local_size(); ++i)
    indices.data()[i] = static_cast<std::int64_t>(sw::detail::hash_of(world().rank(), i) % limit);
  return indices;
}

template <class T, int Dims, class... P>
using On = sw::TensorOn<BenchMesh, T, Dims, sw::Cpu, P...>;

struct Inputs {
  std::int64_t n, width;
  On<float, 2, Rows> a = filled<float, Rows>(sw::shape(n, width)), b = sw::eval(sw::abs(a) + 1), out = sw::eval(a);
  On<float, 2, Columns> x = filled<float, Columns>(sw::shape(n, width)), d_x = sw::eval(x);
  On<float, 2> table = filled<float>(sw::shape(n, width));
  On<float, 2, sw::Partial<dp>> sums = sw::zeros<float, sw::Partial<dp>>(world(), sw::shape(n, width));
  On<float, 1> gain = filled<float>(sw::shape(width));
  On<bool, 2, Rows> mask = sw::eval(a > 0);
  On<std::int64_t, 1, Rows> indices = random_indices(sw::shape(n), n);
  On<std::int64_t, 2, Rows> choices = random_indices(sw::shape(n, chosen), experts);
  On<float, 2, Rows> gates = filled<float, Rows>(sw::shape(n, chosen));
  std::vector<int> targets = std::vector<int>(n, 1);
  sw::Cblas blas{};
};

class Table {
 public:
  Table(std::int64_t n, std::int64_t width) : inputs(std::make_shared<Inputs>(Inputs{n, width})) {}

  template <class Call>
  void add(const std::string& row, Call call, const char* who = "ours") {
    timings.push_back({name_of(row, who), timed(inputs, std::move(call))});
  }

  /// Adds a bare loop that reads `reads` matrices, and writes a new one if `writes`.
  template <class Call>
  void add_with_limit(const std::string& row, std::size_t reads, bool writes, Call call) {
    add(row, std::move(call));
    if (world().size() > 1 || inputs->n < 1000) return;
    const auto bare = [=](Inputs& in) {
      auto fresh = sw::empty_like(in.a);
      std::vector<Region> regions;
      for (float* data : {in.a.data(), in.b.data()}) regions.push_back({data, in.a.elements().size_bytes()});
      regions.resize(reads);
      if (writes) regions.push_back({fresh.data(), fresh.elements().size_bytes()});
      bare_update(regions, reads);
    };
    add(row, bare, "limit");
  }

  [[nodiscard]] std::string name_of(const std::string& row, const char* who) const {
    return sw::detail::text({"layers/", row, " ", inputs->n, " x ", inputs->width, " over ", backend_name(), "/", who});
  }

  std::shared_ptr<Inputs> inputs;
  std::vector<Timing> timings;
};

std::vector<Timing> local(std::int64_t n, std::int64_t width) {
  Table table(n, width);
  table.add_with_limit("compare", 2, false, [](Inputs& in) { return sw::eval(in.a < in.b); });
  table.add_with_limit("where", 2, true, [](Inputs& in) { return sw::eval(sw::where(in.mask, in.a, in.b)); });
  table.add_with_limit("causal mask", 1, true, [](Inputs& in) {
    const auto rows = sw::iota<0>(in.a);
    return sw::eval(sw::where(sw::unsqueeze<1>(rows) >= sw::iota<1>(in.a), in.a, -sw::inf));
  });
  table.add("sin", [](Inputs& in) { return sw::eval(sw::sin(in.a)); });
  table.add("cos", [](Inputs& in) { return sw::eval(sw::cos(in.a)); });
  table.add_with_limit("rsqrt", 1, true, [](Inputs& in) { return sw::eval(sw::rsqrt(in.b)); });
  table.add("pow", [](Inputs& in) { return sw::eval(sw::pow(in.b, in.a)); });
  table.add("erf", [](Inputs& in) { return sw::eval(sw::erf(in.a)); });
  table.add("cat", [](Inputs& in) { return sw::cat<1>(in.a, in.b); });
  table.add_with_limit("index_select", 1, true, [](Inputs& in) { return sw::index_select<0>(in.table, in.indices); });
  table.add("index_add", [](Inputs& in) { sw::index_add<0>(in.sums, in.indices, in.a); });
  return table.timings;
}

template <class X>
auto share(X x) {
  return std::make_shared<X>(std::move(x));
}

template <class Matrix>
void add_normalizations(Table& table, Matrix Inputs::* x, Matrix Inputs::* d_out) {
  const auto rms = [=](Inputs& in) { return sw::rms_norm(world(), in.*x, in.gain); };
  const auto layer = [=](Inputs& in) { return sw::layer_norm(world(), in.*x, in.gain, in.gain); };
  table.add_with_limit("rms_norm", 1, true, rms);
  table.add_with_limit("rms_norm_backward", 2, true, [=, forward = share(rms(*table.inputs))](Inputs& in) {
    return sw::rms_norm_backward(world(), in.*x, in.gain, *forward, in.*d_out);
  });
  table.add_with_limit("layer_norm", 1, true, layer);
  table.add_with_limit("layer_norm_backward", 2, true, [=, forward = share(layer(*table.inputs))](Inputs& in) {
    return sw::layer_norm_backward(world(), in.*x, in.gain, *forward, in.*d_out);
  });
}

/// Several ranks shard the columns.
std::vector<Timing> along_rows(std::int64_t n, std::int64_t width) {
  Table table(n, width);
  world().size() == 1 ? add_normalizations(table, &Inputs::a, &Inputs::b)
                      : add_normalizations(table, &Inputs::x, &Inputs::d_x);
  table.add_with_limit("argmax", 1, false, [](Inputs& in) { return sw::argmax<1>(world(), in.x); });
  table.add("top_k", [](Inputs& in) { return sw::top_k<1>(world(), in.x, 8); });
  table.add("logsumexp", [](Inputs& in) { return sw::logsumexp<1>(world(), in.x); });
  table.add("smoothed loss and gradient", [](Inputs& in) {
    const auto loss = sw::cross_entropy(world(), in.x, in.targets, {.label_smoothing = 0.1});
    return sw::cross_entropy_backward(in.x, in.targets, loss, 1 / loss.total_weight);
  });
  table.add("route, dispatch and combine", [](Inputs& in) {
    const auto routing = sw::route_to_experts<dp>(world(), in.choices, experts);
    return sw::combine_rows(world(), routing, sw::dispatch_rows(world(), routing, in.a), in.gates);
  });
  return table.timings;
}

std::vector<Timing> gradients(std::int64_t n, std::int64_t width) {
  Table table(n, width);
  const Inputs& made = *table.inputs;
  table.add("softmax_backward", [y = share(sw::softmax<1>(world(), made.x))](Inputs& in) {
    return sw::softmax_backward<1>(world(), *y, in.d_x);
  });
  if (world().size() == 1)
    table.add("embedding_backward", [](Inputs& in) { return sw::embedding_backward(in.table, in.indices, in.a); });
  const auto routing = sw::route_to_experts<dp>(world(), made.choices, experts);
  const auto rows = share(sw::dispatch_rows(world(), routing, made.a));
  table.add("dispatch_rows_backward",
            [=](Inputs& /*in*/) { return sw::dispatch_rows_backward(world(), routing, *rows); });
  table.add("combine_rows_backward",
            [=](Inputs& in) { return sw::combine_rows_backward(world(), routing, *rows, in.gates, in.b); });
  return table.timings;
}

std::vector<Timing> products(std::int64_t n, std::int64_t width, std::int64_t vocabulary) {
  Table table(n, width);
  const Inputs& made = *table.inputs;
  // Each product is timed on OpenMP's threads, as the manual advises, and on OpenBLAS's own.
  const auto on_openmp = [cores = openblas_get_num_threads()](const auto& call) {
    return [=](Inputs& in) {
      in.blas.threads = cores;
      openblas_set_num_threads(1);
      call(in);
      openblas_set_num_threads(std::exchange(in.blas.threads, 1));
    };
  };
  const auto add_both = [&](const char* row, const auto& call) {
    table.add(row, on_openmp(call));
    table.add(row, call, "ours, on OpenBLAS's threads");
  };
  const auto routing = sw::route_to_experts<dp>(world(), made.choices, experts);
  const auto rows = share(sw::dispatch_rows(world(), routing, made.a));
  const auto weights = share(filled<float, Rows>(sw::shape(experts, width, width)));
  add_both("grouped product", [=](Inputs& in) { return sw::grouped_matmul(in.blas, routing, *rows, *weights); });
  add_both("grouped product's weight gradient",
           [=, d_out = share(sw::dispatch_rows(world(), routing, made.b)), d_weights = share(sw::eval(*weights))](
               Inputs& in) { sw::grouped_matmul_backward_into(in.blas, *d_weights, routing, *rows, *d_out); });
  add_both("bf16 product onto f32",
           [x = share(sw::cast<sw::bf16>(made.a)), w = share(filled<sw::bf16>(sw::shape(width, width)))](Inputs& in) {
             sw::matmul_into(in.blas, in.out, *x, *w, {.accumulate = true});
           });

  const auto weight = share(sw::eval(filled<float>(sw::shape(vocabulary, width)) * 0.02));
  const auto d_weight = share(sw::zeros<float, sw::Partial<dp>>(world(), weight->shape()));
  const auto fused = [=](Inputs& in) {
    return sw::linear_cross_entropy(world(), in.blas, in.a, *weight, in.targets, *d_weight);
  };
  const auto unfused = [=](Inputs& in) {
    const auto logits = sw::matmul(in.blas, in.a, sw::transpose(*weight));
    const auto loss = sw::cross_entropy(world(), logits, in.targets);
    const auto d_logits = sw::cross_entropy_backward(logits, in.targets, loss, 1 / loss.total_weight);
    sw::matmul_into(in.blas, *d_weight, sw::transpose(d_logits), in.a, {.accumulate = true});
    return sw::matmul(in.blas, d_logits, *weight);
  };
  add_both("fused loss", fused);
  table.add("fused loss", on_openmp(unfused), "ours, unfused");
  const auto add_peak = [&](const char* who, const std::function<void()>& call) {
    if (n >= 1000)
      table.timings.push_back({table.name_of("fused loss", who), {}, {}, [call] { return peak_bytes_during(call); }});
  };
  add_peak("peak bytes", timed(table.inputs, fused));
  add_peak("peak bytes, unfused", timed(table.inputs, unfused));
  return table.timings;
}

[[maybe_unused]] const bool layers_registered = [] {
  if (backend_name() == "solo" || backend_name() == "gloo") {
    add_group("layers/rows small", [] { return along_rows(48, 224); });
    add_group("layers/rows large", [] { return along_rows(6000, 2560); });
    add_group("layers/gradients small", [] { return gradients(40, 176); });
    add_group("layers/gradients large", [] { return gradients(5000, 2816); });
  }
  if (backend_name() != "solo") return false;
  add_group("layers/local small", [] { return local(48, 224); });
  add_group("layers/local large", [] { return local(6000, 2560); });
  add_group("layers/products small", [] { return products(48, 224, 1000); });
  add_group("layers/products large", [] { return products(1536, 576, 24000); });
  return true;
}();

}  // namespace
