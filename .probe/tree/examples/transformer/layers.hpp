// The parts of a GPT, forward and backward. Batches are sharded over dp, and heads and hidden units over tp.
// No placement is tracked by hand: each result's is in its type.
#pragma once

#include <cmath>
#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>
#include <string>
#include <utility>
#include <vector>

namespace gpt {

namespace sw = shardwise;

struct dp {};
struct tp {};
using Mesh = sw::Mesh<sw::Axes<dp, tp>, sw::AnyHostBackend>;
using Params = sw::ShardedParams<Mesh, dp, sw::Offloaded>;
using Rows = sw::Shard<0, dp>;

struct Config {
  static constexpr int vocabulary = 256;
  int width = 64;
  int heads = 4;
  int layers = 2;
  int context = 32;
  int batch = 16;
};

/// What layers need while they are built and run.
struct Context {
  Mesh mesh;
  Params params{mesh};
  sw::AdamW<Mesh> optimizer{mesh, {.lr = 1e-3, .eps = 1e-6}};
  sw::Cblas blas{};
  std::uint64_t seed = 0;

  template <class T, class... P>
  auto weight(const std::string& name, int rows, int columns) {
    auto parameter = params.add<T, P...>(name, sw::shape(rows, columns));
    sw::fill_normal(parameter.value, ++seed, 0, 0.04);
    return parameter;
  }
};

/// [tokens, width]
template <class T, class... P>
using Activations = sw::TensorOn<Mesh, T, 2, sw::Cpu, Rows, P...>;
template <class T>
using SplitActivations = Activations<T, sw::Shard<1, tp>>;

/// Sums over tp in place, and adds the result to `total`.
template <class Total, class Pending>
void add_reduced(Context& context, Total& total, Pending pending) {
  total += sw::all_reduce(context.mesh, pending);
}

/// Its parameters are plain vectors: replicated, with no annotation.
template <class T>
class LayerNorm {
 public:
  struct Saved {
    Activations<T> out;
    Activations<T> unit;
    sw::TensorOn<Mesh, T, 1, sw::Cpu, Rows> inverse_spread;
  };

  LayerNorm(Context& context, const std::string& name, int width)
      : gain_(width, 1), bias_(width), d_gain_(width), d_bias_(width) {
    context.optimizer.add(name + ".gain", gain_, d_gain_);
    context.optimizer.add(name + ".bias", bias_, d_bias_);
  }

  [[nodiscard]] Saved forward(const Activations<T>& x) const {
    const auto mean = sw::mean<1>(x);
    auto inverse_spread = sw::eval(1 / sw::sqrt(sw::variance<1>(x, 0) + 1e-5));
    auto unit = sw::eval((x - sw::unsqueeze<1>(mean)) * sw::unsqueeze<1>(inverse_spread));
    return {sw::eval(unit * gain_ + bias_), std::move(unit), std::move(inverse_spread)};
  }

  /// Adds the input's gradient to `d_x`.
  template <class D>
  void backward(Context& context, const Saved& saved, const D& d_out, Activations<T>& d_x) {
    sw::redistribute_into(context.mesh, sw::view(context.mesh, d_gain_), sw::dot<0>(d_out, saved.unit));
    sw::redistribute_into(context.mesh, sw::view(context.mesh, d_bias_), sw::sum<0>(d_out));
    const auto d_unit = sw::eval(d_out * gain_);
    const auto shift = sw::mean<1>(d_unit);
    const auto stretch = sw::mean<1>(d_unit * saved.unit);
    d_x += (d_unit - sw::unsqueeze<1>(shift) - saved.unit * sw::unsqueeze<1>(stretch)) *
           sw::unsqueeze<1>(saved.inverse_spread);
  }

 private:
  std::vector<T> gain_, bias_, d_gain_, d_bias_;
};

/// `Shard<1, tp>` makes it column-parallel, and `Shard<0, tp>` row-parallel. The weight is gathered for each use.
template <class T, class Split>
class Linear {
 public:
  Linear(Context& context, const std::string& name, int in, int out)
      : weight_(context.weight<T, Split>(name, in, out)) {}

  template <class X>
  [[nodiscard]] auto forward(Context& context, const X& x) const {
    return sw::matmul(context.blas, x, context.params.gather(weight_));
  }

  /// Returns the input's gradient.
  template <class X, class D>
  auto backward(Context& context, const X& x, const D& d_out) const {
    context.params.reduce_grad(weight_, sw::matmul(context.blas, sw::transpose(x), d_out));
    const auto weight = context.params.gather(weight_);
    return sw::matmul(context.blas, d_out, sw::transpose(weight));
  }

 private:
  Params::Handle<T, 2, Split> weight_;
};

template <class T>
using ColumnLinear = Linear<T, sw::Shard<1, tp>>;
template <class T>
using RowLinear = Linear<T, sw::Shard<0, tp>>;

template <class T>
class Attention {
 public:
  struct Saved {
    typename LayerNorm<T>::Saved normed;
    SplitActivations<T> q, k, v;
    sw::TensorOn<Mesh, T, 4, sw::Cpu, Rows, sw::Shard<1, tp>> odds;
    SplitActivations<T> mixed;
  };

  Attention(Context& context, const std::string& name, const Config& config)
      : config_(config),
        norm_(context, name + ".norm", config.width),
        query_(context, name + ".query", config.width, config.width),
        key_(context, name + ".key", config.width, config.width),
        value_(context, name + ".value", config.width, config.width),
        out_(context, name + ".out", config.width, config.width),
        mask_(sw::zeros<T>(context.mesh, sw::shape(config.context, config.context))) {
    for (int i = 0; i < config.context * config.context; ++i)
      mask_.data()[i] = i % config.context > i / config.context ? -1e30F : 0;
  }

  /// Adds its output to `x`.
  Saved forward(Context& context, Activations<T>& x) const {
    auto normed = norm_.forward(x);
    auto q = query_.forward(context, normed.out);
    auto k = key_.forward(context, normed.out);
    auto v = value_.forward(context, normed.out);
    auto scores = sw::matmul(context.blas, heads(q), sw::transpose(heads(k)));
    sw::assign(scores, scores * temperature() + mask_);
    auto odds = sw::softmax<3>(scores);
    auto mixed = mix(context, odds, v);
    add_reduced(context, x, out_.forward(context, mixed));
    return {std::move(normed), std::move(q), std::move(k), std::move(v), std::move(odds), std::move(mixed)};
  }

  void backward(Context& context, const Saved& saved, Activations<T>& d_x) {
    const auto d_mixed = out_.backward(context, saved.mixed, d_x);
    auto d_scores =
        sw::softmax_backward<3>(saved.odds, sw::matmul(context.blas, heads(d_mixed), sw::transpose(heads(saved.v))));
    d_scores *= temperature();
    auto d_normed = query_.backward(context, saved.normed.out, mix(context, d_scores, saved.k));
    d_normed += key_.backward(context, saved.normed.out, mix(context, sw::transpose(d_scores), saved.q));
    d_normed += value_.backward(context, saved.normed.out, mix(context, sw::transpose(saved.odds), d_mixed));
    norm_.backward(context, saved.normed, sw::all_reduce(context.mesh, d_normed), d_x);
  }

 private:
  [[nodiscard]] double temperature() const { return std::sqrt(static_cast<double>(config_.heads) / config_.width); }

  /// [tokens, width] as [batch, heads, context, width / heads]
  template <class X>
  auto heads(X& x) const {
    return sw::transpose<1, 2>(sw::unflatten<0>(sw::unflatten<1>(x, config_.heads), x.shape()[0] / config_.context));
  }

  template <class Weights>
  SplitActivations<T> mix(Context& context, const Weights& weights, const SplitActivations<T>& values) const {
    auto mixed = sw::zeros<T, Rows, sw::Shard<1, tp>>(context.mesh, values.shape());
    sw::matmul_into(context.blas, heads(mixed), weights, heads(values));
    return mixed;
  }

  Config config_;
  LayerNorm<T> norm_;
  ColumnLinear<T> query_, key_, value_;
  RowLinear<T> out_;
  sw::TensorOn<Mesh, T, 2, sw::Cpu> mask_;
};

template <class T>
class Perceptron {
 public:
  struct Saved {
    typename LayerNorm<T>::Saved normed;
    SplitActivations<T> hidden;
  };

  Perceptron(Context& context, const std::string& name, const Config& config)
      : norm_(context, name + ".norm", config.width),
        up_(context, name + ".up", config.width, 4 * config.width),
        down_(context, name + ".down", 4 * config.width, config.width) {}

  Saved forward(Context& context, Activations<T>& x) const {
    auto normed = norm_.forward(x);
    auto hidden = up_.forward(context, normed.out);
    add_reduced(context, x, down_.forward(context, sw::eval(sw::silu(hidden))));
    return {std::move(normed), std::move(hidden)};
  }

  void backward(Context& context, const Saved& saved, Activations<T>& d_x) {
    auto d_hidden = down_.backward(context, sw::eval(sw::silu(saved.hidden)), d_x);
    const auto gate = sw::sigmoid(saved.hidden);
    d_hidden *= gate * (1 + saved.hidden * (1 - gate));
    auto d_normed = up_.backward(context, saved.normed.out, d_hidden);
    norm_.backward(context, saved.normed, sw::all_reduce(context.mesh, d_normed), d_x);
  }

 private:
  LayerNorm<T> norm_;
  ColumnLinear<T> up_;
  RowLinear<T> down_;
};

}  // namespace gpt
