// A Llama, as transformers computes it. It is data-parallel over dp and tensor-parallel over tp.
#pragma once

#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "attention.hpp"
#include "batch.hpp"
#include "experts.hpp"

namespace llama {

template <class T>
class Model {
 public:
  /// Adds its parameters to `context`, which must outlive it.
  explicit Model(Context& context)
      : rank_(context.rank),
        config_(context.config),
        positions_(rank_, config_),
        embedding_(context, "model.embed_tokens", sw::shape(config_.vocabulary, config_.width)),
        norm_(context, "model.norm") {
    for (int layer = 0; layer < config_.layers; ++layer) {
      const std::string name = "model.layers." + std::to_string(layer);
      attentions_.emplace_back(context, name + ".input_layernorm", name + ".self_attn", positions_);
      const std::string norm_name = name + ".post_attention_layernorm";
      if (layer + 1 == config_.layers && config_.experts > 0) {
        experts_ = std::make_unique<Residual<T, Experts<T>>>(context, norm_name, name + ".experts");
      } else {
        perceptrons_.emplace_back(context, norm_name, name + ".mlp");
      }
    }
    if (config_.tied) {
      context.weights.add("lm_head.weight", embedding_.value);
    } else {
      own_head_ = std::make_unique<Table>(context, "lm_head", embedding_.value.shape());
    }
  }

  /// Returns the mean loss, and leaves its gradient for the next step.
  double learn(const Batch& batch) {
    const Mesh& mesh = rank_.mesh;
    auto head = sw::linear_cross_entropy(mesh, rank_.blas, forward(batch.inputs), head_table().value,
                                         sw::flatten(batch.targets), head_table().grad, {.chunk_rows = rows_at_once});
    auto d_x = norm_.backward(sw::all_reduce(mesh, head.d_x));
    if (experts_) experts_->backward(d_x);
    for (std::size_t layer = attentions_.size(); layer-- > 0;) {
      if (layer < perceptrons_.size()) perceptrons_[layer].backward(d_x);
      attentions_[layer].backward(d_x);
    }
    const auto tokens = sw::flatten(batch.inputs);
    sw::assign(d_x, sw::where(sw::unsqueeze<1>(tokens) == config_.padding_token, 0, d_x));
    sw::index_add<0>(embedding_.grad, tokens, d_x);
    return head.mean_loss;
  }

  /// Returns the mean loss alone.
  double loss(const Batch& batch) {
    const Activations<T>& x = forward(batch.inputs);
    const auto head = sw::linear_cross_entropy(rank_.mesh, rank_.blas, x, head_table().value,
                                               sw::flatten(batch.targets), {.chunk_rows = rows_at_once});
    return head.mean_loss;
  }

  /// Returns [tokens, vocabulary] scores for the token after each.
  SplitActivations<T> logits(const Sequences& inputs) {
    return sw::matmul(rank_.blas, forward(inputs), sw::transpose(head_table().value));
  }

 private:
  /// [vocabulary, width]
  using Table = Parameter<T, 2, sw::Shard<0, tp>>;

  /// Each chunk of logits passes over the whole table and its gradient, so small chunks are slow.
  static constexpr int rows_at_once = 512;

  Table& head_table() { return own_head_ ? *own_head_ : embedding_; }

  const Activations<T>& forward(const Sequences& inputs) {
    auto x = sw::redistribute<Rows, sw::Replicate<tp>>(
        rank_.mesh, sw::embedding(rank_.mesh, embedding_.value, sw::flatten(inputs)));
    for (std::size_t layer = 0; layer < attentions_.size(); ++layer) {
      x = attentions_[layer].forward(std::move(x));
      x = layer < perceptrons_.size() ? perceptrons_[layer].forward(std::move(x)) : experts_->forward(std::move(x));
    }
    return norm_.forward(std::move(x));
  }

  Rank& rank_;
  const Config& config_;
  Positions<T> positions_;
  Table embedding_;
  RmsNorm<T> norm_;
  std::deque<Residual<T, Attention<T>>> attentions_;
  std::deque<Residual<T, Perceptron<T>>> perceptrons_;
  std::unique_ptr<Residual<T, Experts<T>>> experts_;
  std::unique_ptr<Table> own_head_;
};

}  // namespace llama
