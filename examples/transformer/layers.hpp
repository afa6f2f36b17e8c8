// The simple layers, forward and backward. A layer keeps what its backward pass needs until its next forward pass,
// which can then reuse that memory.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "context.hpp"

namespace llama {

/// Its weight is [out, in]. `Shard<0, tp>` makes it column-parallel, and `Shard<1, tp>` row-parallel.
template <class T, class... Split>
class Linear {
 public:
  Linear(Context& context, const std::string& name, std::int64_t in, std::int64_t out)
      : rank_(context.rank), weight_(context, name, sw::shape(out, in)) {}

  template <class X>
  [[nodiscard]] auto forward(const X& x) const {
    return sw::matmul(rank_.blas, x, sw::transpose(weight_.value));
  }

  /// Returns the input's gradient.
  template <class X, class D>
  [[nodiscard]] auto backward(const X& x, const D& d_out) {
    sw::matmul_into(rank_.blas, weight_.grad, sw::transpose(d_out), x, {.accumulate = true});
    return sw::matmul(rank_.blas, d_out, weight_.value);
  }

  /// Adds the input's gradient to `d_x`, for an input that several layers share.
  template <class X, class D, class Total>
  void backward(const X& x, const D& d_out, Total& d_x) {
    sw::matmul_into(rank_.blas, weight_.grad, sw::transpose(d_out), x, {.accumulate = true});
    sw::matmul_into(rank_.blas, d_x, d_out, weight_.value, {.accumulate = true});
  }

 private:
  Rank& rank_;
  Parameter<T, 2, Split...> weight_;
};

template <class T>
using ColumnLinear = Linear<T, sw::Shard<0, tp>>;
template <class T>
using RowLinear = Linear<T, sw::Shard<1, tp>>;

template <class T>
class RmsNorm {
 public:
  RmsNorm(Context& context, const std::string& name)
      : eps_(context.config.norm_eps), gain_(context, name, sw::shape(context.config.width)) {}

  const Activations<T>& forward(Activations<T> x) {
    saved_.reset();
    auto normed = sw::rms_norm(x, gain_.value, {.eps = eps_});
    saved_ = std::make_unique<Saved>(Saved{std::move(x), std::move(normed)});
    return output();
  }

  /// Returns the input's gradient.
  template <class D>
  Activations<T> backward(const D& d_out) {
    auto [d_x, d_gain] = sw::rms_norm_backward(input(), gain_.value, saved_->normed, d_out);
    gain_.grad += d_gain;
    return std::move(d_x);
  }

  [[nodiscard]] const Activations<T>& input() const { return saved_->x; }
  [[nodiscard]] const Activations<T>& output() const { return saved_->normed.out; }

 private:
  struct Saved {
    Activations<T> x;
    decltype(sw::rms_norm(std::declval<Activations<T>&>(), std::declval<Tensor<T, 1>&>())) normed;
  };

  double eps_;
  Parameter<T, 1> gain_;
  std::unique_ptr<Saved> saved_;
};

/// x + inner(norm(x))
template <class T, class Inner>
class Residual {
 public:
  template <class... Arguments>
  Residual(Context& context, const std::string& norm_name, const Arguments&... inner_arguments)
      : mesh_(context.rank.mesh), norm_(context, norm_name), inner_(context, inner_arguments...) {}

  Activations<T> forward(Activations<T> x) {
    auto out = inner_.forward(norm_.forward(std::move(x)));
    return sw::eval(norm_.input() + summed(mesh_, out));
  }

  /// Turns the output's gradient into the input's.
  void backward(Activations<T>& d_x) {
    auto d_normed = inner_.backward(norm_.output(), d_x);
    d_x += norm_.backward(summed(mesh_, d_normed));
  }

 private:
  const Mesh& mesh_;
  RmsNorm<T> norm_;
  Inner inner_;
};

/// silu(gate) * up, with its inputs.
template <class X>
struct SwiGlu {
  SwiGlu(X gate_values, X up_values)
      : gate(std::move(gate_values)), up(std::move(up_values)), out(sw::eval(sw::silu(gate) * up)) {}

  /// Returns the gradients of `gate` and `up`.
  [[nodiscard]] std::pair<X, X> backward(X d_out) const {
    const auto open = sw::sigmoid(gate);
    X d_gate = sw::eval(d_out * up * open * (1 + gate * (1 - open)));
    d_out *= sw::silu(gate);
    return {std::move(d_gate), std::move(d_out)};
  }

  X gate, up, out;
};

template <class T>
class Perceptron {
 public:
  Perceptron(Context& context, const std::string& name)
      : gate_(context, name + ".gate_proj", context.config.width, context.config.hidden),
        up_(context, name + ".up_proj", context.config.width, context.config.hidden),
        down_(context, name + ".down_proj", context.config.hidden, context.config.width) {}

  PendingActivations<T> forward(const Activations<T>& x) {
    hidden_.reset();
    hidden_ = std::make_unique<Hidden>(gate_.forward(x), up_.forward(x));
    return down_.forward(hidden_->out);
  }

  PendingActivations<T> backward(const Activations<T>& x, const Activations<T>& d_out) {
    const auto [d_gate, d_up] = hidden_->backward(down_.backward(hidden_->out, d_out));
    auto d_x = gate_.backward(x, d_gate);
    up_.backward(x, d_up, d_x);
    return d_x;
  }

 private:
  using Hidden = SwiGlu<SplitActivations<T>>;

  ColumnLinear<T> gate_, up_;
  RowLinear<T> down_;
  std::unique_ptr<Hidden> hidden_;
};

}  // namespace llama
