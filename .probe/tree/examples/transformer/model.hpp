// A small byte-level GPT: fully sharded over dp, and tensor-parallel over tp.
#pragma once

#include <cstdint>
#include <deque>
#include <random>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "layers.hpp"

namespace gpt {

/// This rank's sequences of a global batch that depends only on the step.
struct Batch {
  std::vector<unsigned char> inputs;
  std::vector<unsigned char> targets;

  Batch(const Mesh& mesh, const Config& config, const std::string& text, int step) {
    std::mt19937_64 random(step);
    for (int sequence = 0; sequence < config.batch; ++sequence) {
      const auto start = text.begin() + static_cast<std::ptrdiff_t>(random() % (text.size() - config.context));
      if (sequence / (config.batch / mesh.size(dp{})) != mesh.coord(dp{})) continue;
      inputs.insert(inputs.end(), start, start + config.context);
      targets.insert(targets.end(), start + 1, start + config.context + 1);
    }
  }
};

inline void require_fit(const Config& config, int dp_size, int tp_size) {
  const auto require = [](int whole, const char* what, int parts, const char* flag) {
    if (whole % parts == 0) return;
    throw std::runtime_error("the mesh does not fit the model: " + std::string(flag) + " " + std::to_string(parts) +
                             " must divide " + what + ", " + std::to_string(whole));
  };
  require(config.batch, "the batch size", dp_size, "--dp");
  require(config.heads, "the number of heads", tp_size, "--tp");
}

template <class T>
class Model {
 public:
  Context context;

  Model(const Mesh& mesh, const Config& config)
      : context{mesh},
        config_(config),
        words_(context.weight<T, sw::Shard<0, tp>>("words", Config::vocabulary, config.width)),
        places_(context.weight<T>("places", config.context, config.width)),
        norm_(context, "norm", config.width),
        head_(context, "head", config.width, Config::vocabulary) {
    for (int layer = 0; layer < config.layers; ++layer) {
      attentions_.emplace_back(context, "attention" + std::to_string(layer), config);
      perceptrons_.emplace_back(context, "perceptron" + std::to_string(layer), config);
    }
    context.params.attach(context.optimizer);
  }

  /// Returns the mean loss, and leaves its gradient with the optimizer.
  double learn(const Batch& batch) {
    const Mesh& mesh = context.mesh;
    Tape tape;
    const auto normed = forward(batch.inputs, tape);
    const auto logits = head_.forward(context, normed.out);
    const auto entropy = sw::cross_entropy(mesh, logits, batch.targets);
    const auto d_logits =
        sw::cross_entropy_backward(logits, batch.targets, entropy, 1.0 / static_cast<double>(logits.shape()[0]));

    auto d_x = sw::zeros<T, Rows>(mesh, normed.out.shape());
    auto d_normed = head_.backward(context, normed.out, d_logits);
    norm_.backward(context, normed, sw::all_reduce(mesh, d_normed), d_x);
    for (int layer = config_.layers - 1; layer >= 0; --layer) {
      perceptrons_[layer].backward(context, tape.perceptrons[layer], d_x);
      attentions_[layer].backward(context, tape.attentions[layer], d_x);
    }
    context.params.reduce_grad(places_, sw::sum<0>(sequences(d_x)));
    context.params.reduce_grad(words_, sw::embedding_backward(context.params.gather(words_), batch.inputs, d_x));
    return sw::mean<double>(mesh, entropy.loss);
  }

  /// Continues a text of at least one context. Every rank gets the same bytes.
  std::string generate(std::string text, std::size_t more) {
    std::mt19937 random(1);
    for (; more > 0; --more) {
      Tape tape;
      const auto logits = head_.forward(context, forward({text.end() - config_.context, text.end()}, tape).out);
      const auto odds = sw::redistribute<Rows, sw::Replicate<tp>>(context.mesh, sw::softmax<1>(context.mesh, logits));
      const auto last = odds.elements().last(Config::vocabulary);
      text += static_cast<char>(std::discrete_distribution<int>(last.begin(), last.end())(random));
    }
    return text;
  }

 private:
  struct Tape {
    std::vector<typename Attention<T>::Saved> attentions;
    std::vector<typename Perceptron<T>::Saved> perceptrons;
  };

  auto sequences(Activations<T>& x) const { return sw::unflatten<0>(x, x.shape()[0] / config_.context); }

  typename LayerNorm<T>::Saved forward(const std::vector<unsigned char>& inputs, Tape& tape) {
    const Mesh& mesh = context.mesh;
    const auto tokens = static_cast<std::int64_t>(inputs.size()) * mesh.size(dp{});
    auto x = sw::redistribute<Rows, sw::Replicate<tp>>(
        mesh, sw::embedding<Rows>(mesh, context.params.gather(words_), inputs, tokens));
    sequences(x) += context.params.gather(places_);
    for (int layer = 0; layer < config_.layers; ++layer) {
      tape.attentions.push_back(attentions_[layer].forward(context, x));
      tape.perceptrons.push_back(perceptrons_[layer].forward(context, x));
    }
    return norm_.forward(x);
  }

  Config config_;
  Params::Handle<T, 2, sw::Shard<0, tp>> words_;
  Params::Handle<T, 2> places_;
  LayerNorm<T> norm_;
  ColumnLinear<T> head_;
  std::deque<Attention<T>> attentions_;
  std::deque<Perceptron<T>> perceptrons_;
};

}  // namespace gpt
