// Muon beside the BLAS calls that it makes, and a user's rule beside a bare loop.
#include <deque>
#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>

#include "harness.hpp"

namespace {

/// The four matrices of each layer of a transformer, as bench/peers.py has them.
std::vector<sw::Shape<2>> matrix_shapes(int layers, std::int64_t width) {
  std::vector<sw::Shape<2>> shapes;
  for (int layer = 0; layer < layers; ++layer)
    shapes.insert(shapes.end(), {{3 * width, width}, {width, width}, {4 * width, width}, {width, 4 * width}});
  return shapes;
}

/// On several ranks the matrices are sharded by rows, or else replicated.
template <class Placement>
struct MuonModel {
  std::deque<sw::TensorOn<BenchMesh, float, 2, sw::Cpu, Placement>> tensors;
  sw::Muon<BenchMesh> muon{world()};

  explicit MuonModel(const std::vector<sw::Shape<2>>& shapes) {
    for (const sw::Shape<2>& shape : shapes) {
      for (int i = 0; i < 2; ++i) {
        tensors.push_back(sw::zeros<float, Placement>(world(), shape));
        sw::fill_normal(tensors.back(), tensors.size(), 0, 0.01);
      }
      muon.add(std::to_string(tensors.size()), tensors.end()[-2], tensors.back());
    }
  }
};

/// This rank's share of the products that Muon asks of the BLAS, with nothing between them.
struct BareProducts {
  std::vector<sw::detail::Gemm> calls;
  std::vector<float> operands, results;
  sw::detail::MatrixProducts blas = sw::detail::MatrixProducts::of(std::make_shared<sw::Cblas>());

  explicit BareProducts(const std::vector<sw::Shape<2>>& shapes) {
    const auto note = [](void* list, sw::DType /*type*/, const sw::detail::Gemm& gemm, sw::CudaStream /*stream*/) {
      static_cast<std::vector<sw::detail::Gemm>*>(list)->push_back(gemm);
    };
    const sw::detail::MatrixProducts recorder{std::shared_ptr<void>(std::shared_ptr<void>(), &calls), false, note};
    const std::int64_t width = shapes[0][1];
    operands = noise<float>(5 * width * width);
    std::vector<float> scratch[3] = {operands, operands, operands};
    for (std::size_t i = 0; i < shapes.size(); ++i) {
      if (static_cast<int>(i / 4) % world().size() != world().rank()) continue;
      const auto rows = static_cast<int>(shapes[i][0]), columns = static_cast<int>(shapes[i][1]);
      sw::detail::NewtonSchulz<sw::Cpu, float>::run({scratch[0].data(), scratch[1].data(), scratch[2].data(), 1,
                                                     shapes[i][0] * columns, 0, rows, columns, columns, 1},
                                                    {}, recorder, nullptr);
    }
    results = operands;
    for (sw::detail::Gemm& call : calls) {
      call.a.data = operands.data();
      call.b.data = operands.data() + width * width;
      call.c.data = results.data();
    }
  }

  void run() const {
    for (const sw::detail::Gemm& call : calls) blas.multiply(blas.blas.get(), sw::DType::f32, call, nullptr);
    sw::barrier(world());
  }
};

template <class Placement>
void add_muon(const std::string& model, int layers, std::int64_t width, const std::string& layout) {
  const std::string row = "muon/" + model + layout;
  add_group(row, [=] {
    const auto shapes = matrix_shapes(layers, width);
    return std::vector<Timing>{
        {row + "/ours", timed(std::make_shared<MuonModel<Placement>>(shapes), [](auto& m) { return m.muon.step(); })},
        {row + "/limit",
         timed(std::make_shared<BareProducts>(shapes), [](BareProducts& products) { products.run(); })}};
  });
}

struct Lion {
  double lr = 1e-4, beta1 = 0.9, beta2 = 0.99, weight_decay = 0.1;

  static constexpr const char* name = "lion";
  static constexpr const char* state[] = {"exp_avg"};

  SHARDWISE_RULE void update(auto& weight, const auto& gradient, auto& average) const {
    weight -= lr * (sign(beta1 * average + (1 - beta1) * gradient) + weight_decay * weight);
    average = beta2 * average + (1 - beta2) * gradient;
  }
};

template <class T>
struct LionModel {
  std::vector<std::vector<T>> values, grads;
  std::vector<T> flat;
  sw::Optimizer<BenchMesh, Lion> optimizer{world()};
  sw::NormStream<BenchMesh> norm{world()};

  explicit LionModel(const std::string& name) {
    std::int64_t total = 0;
    for (const std::int64_t size : model_sizes(name)) {
      const std::string label = std::to_string(values.size());
      optimizer.add(label, values.emplace_back(noise<T>(size)), grads.emplace_back(noise<T>(size)));
      total += size + 100;  // so that the regions do not meet in one set of the cache
    }
    flat = noise<T>(3 * total);
  }

  void run_bare_loop() {
    const std::size_t each = flat.size() / 3;
    Region regions[3];
    for (std::size_t i = 0; i < 3; ++i) regions[i] = {flat.data() + i * each, each * sizeof(T)};
    bare_update(regions, 1);
  }
};

/// The norm is streamed off the clock, which leaves the rule's own pass.
template <class T>
void add_lion(const std::string& name) {
  const std::string row = "rule/" + name + " " + sw::name_of(sw::dtype_of<T>);
  add_group(row, [=] {
    const auto model = std::make_shared<LionModel<T>>(name);
    return std::vector<Timing>{
        {row + "/ours", timed(model, [](auto& m) { return m.optimizer.step({.max_norm = 1}, m.norm); }),
         [model] { model->norm.feed(model->grads); }},
        {row + "/limit", timed(model, [](auto& m) { m.run_bare_loop(); })}};
  });
}

[[maybe_unused]] const bool optimizers_registered = [] {
  for (const auto& [model, layers, width] : {std::tuple("gpt2", 12, 768), std::tuple("tiny", 24, 64)}) {
    if (backend_name() == "solo") add_muon<sw::Replicate<dp>>(model, layers, width, " on 1 rank");
    if (backend_name() != "mpi") continue;
    add_muon<sw::Replicate<dp>>(model, layers, width, " replicated on 2 ranks");
    add_muon<sw::Shard<0, dp>>(model, layers, width, " sharded on 2 ranks");
  }
  if (backend_name() != "solo") return false;
  add_lion<float>("gpt2");
  add_lion<sw::bf16>("gpt2");
  add_lion<float>("vit");
  return true;
}();

}  // namespace
