// A mixture of experts, in place of a perceptron. Each token goes to the experts that the router scores highest, and
// gets their outputs weighted by the softmax of those scores.
#pragma once

#include <memory>
#include <string>
#include <utility>

#include "layers.hpp"

namespace llama {

/// One matrix for each expert, as [experts, in, out]. An expert's tokens all come to the one dp rank that has it, so
/// its gradient is complete there, and the optimizer takes it directly.
template <class T, class Split>
class GroupedLinear {
 public:
  GroupedLinear(Context& context, const std::string& name, int in, int out)
      : rank_(context.rank),
        weight_(rank_.zeros<T, sw::Shard<0, dp>, Split>(sw::shape(context.config.experts, in, out))),
        d_weight_(sw::zeros_like(weight_)) {
    context.add_weight(name + ".weight", weight_);
    context.optimizer.add(name + ".weight", weight_, d_weight_);
  }

  template <class Routing, class X>
  [[nodiscard]] auto forward(const Routing& routing, const X& rows) const {
    return sw::grouped_matmul(rank_.blas, routing, rows, weight_);
  }

  /// Returns the input's gradient. It overwrites the weight's, which no step clears.
  template <class Routing, class X, class D>
  [[nodiscard]] auto backward(const Routing& routing, const X& rows, const D& d_out) {
    sw::grouped_matmul_backward_into(rank_.blas, d_weight_, routing, rows, d_out);
    return sw::grouped_matmul(rank_.blas, routing, d_out, sw::transpose(weight_));
  }

 private:
  Rank& rank_;
  Tensor<T, 3, sw::Shard<0, dp>, Split> weight_, d_weight_;
};

template <class T>
class Experts {
 public:
  Experts(Context& context, const std::string& name)
      : mesh_(context.rank.mesh),
        router_(context, name + ".router", context.config.width, context.config.experts),
        gate_(context, name + ".gate_proj", context.config.width, context.config.hidden),
        up_(context, name + ".up_proj", context.config.width, context.config.hidden),
        down_(context, name + ".down_proj", context.config.hidden, context.config.width) {}

  Activations<T> forward(const Activations<T>& x) {
    saved_.reset();
    auto scores = router_.forward(x);
    auto [best, chosen] = sw::top_k<1>(scores, experts_per_token);
    auto shares = sw::softmax<1>(best);
    auto routing = sw::route_to_experts<dp>(mesh_, chosen, scores.shape()[1]);
    auto rows = sw::dispatch_rows(mesh_, routing, x);
    SwiGlu hidden(gate_.forward(routing, rows), up_.forward(routing, rows));
    auto outputs = sw::redistribute<Rows, sw::Replicate<tp>>(mesh_, down_.forward(routing, hidden.out));
    auto out = sw::combine_rows(mesh_, routing, outputs, shares);
    saved_ = std::make_unique<Saved>(Saved{std::move(scores), std::move(chosen), std::move(shares), std::move(routing),
                                           std::move(rows), std::move(hidden), std::move(outputs)});
    return out;
  }

  Activations<T> backward(const Activations<T>& x, const Activations<T>& d_out) {
    const auto& [scores, chosen, shares, routing, rows, hidden, outputs] = *saved_;
    const auto [d_outputs, d_shares] = sw::combine_rows_backward(mesh_, routing, outputs, shares, d_out);
    const auto [d_gate, d_up] = hidden.backward(down_.backward(routing, hidden.out, d_outputs));
    auto d_rows = gate_.backward(routing, rows, d_gate);
    d_rows += up_.backward(routing, rows, d_up);
    auto d_x = sw::dispatch_rows_backward(mesh_, routing, sw::all_reduce(mesh_, d_rows));

    // Only the chosen experts' scores have a gradient.
    const auto d_best = sw::softmax_backward<1>(shares, d_shares);
    const auto is_chosen = sw::unsqueeze<2>(chosen) == sw::iota<1>(scores);
    router_.backward(x, sw::sum<1>(sw::where(is_chosen, sw::unsqueeze<2>(d_best), 0)), d_x);
    return d_x;
  }

 private:
  using Choices = Tensor<std::int64_t, 2, Rows>;

  struct Saved {
    Activations<T> scores;
    Choices chosen;
    Activations<T> shares;
    decltype(sw::route_to_experts<dp>(std::declval<const Mesh&>(), std::declval<Choices&>(), 0)) routing;
    Activations<T> rows;
    SwiGlu<SplitActivations<T>> hidden;
    Activations<T> outputs;
  };

  const Mesh& mesh_;
  Linear<T> router_;
  GroupedLinear<T, sw::Shard<2, tp>> gate_, up_;
  GroupedLinear<T, sw::Shard<1, tp>> down_;
  std::unique_ptr<Saved> saved_;
};

}  // namespace llama
