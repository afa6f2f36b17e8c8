// A byte-level language model in plain C++, with its own buffers and backward pass. It knows nothing of shardwise.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <random>
#include <string_view>
#include <utility>
#include <vector>

struct Parameter {
  std::vector<float> value;
  std::vector<float> grad;

  Parameter(std::size_t count, float spread, std::mt19937& random) : value(count), grad(count) {
    for (float& weight : value) weight = spread * std::uniform_real_distribution<float>(-1, 1)(random);
  }
};

/// Embeds the last few bytes, and predicts the next through one hidden layer.
class Model {
  std::mt19937 random_{1};

 public:
  static constexpr std::size_t vocabulary = 256;
  static constexpr std::size_t context = 6;
  static constexpr std::size_t width = 12;
  static constexpr std::size_t hidden = 96;

  Parameter embedding{vocabulary * width, 1, random_};
  Parameter hidden_weight{context * width * hidden, 0.2F, random_};
  Parameter hidden_bias{hidden, 0, random_};
  Parameter output_weight{hidden * vocabulary, 0.05F, random_};
  Parameter output_bias{vocabulary, 0, random_};

  /// In the order of the forward pass.
  std::array<std::pair<const char*, Parameter*>, 5> parameters() {
    return {{{"embedding", &embedding},
             {"hidden.weight", &hidden_weight},
             {"hidden.bias", &hidden_bias},
             {"output.weight", &output_weight},
             {"output.bias", &output_bias}}};
  }

  /// The next byte's probabilities.
  const std::array<float, vocabulary>& predict(std::string_view bytes) {
    for (std::size_t i = 0; i < input_.size(); ++i) input_[i] = embedding.value[slot(bytes, i)];
    affine(input_, hidden_weight, hidden_bias, activation_);
    for (float& x : activation_) x = std::tanh(x);
    affine(activation_, output_weight, output_bias, odds_);
    const float top = std::ranges::max(odds_);
    float total = 0;
    for (float& x : odds_) total += x = std::exp(x - top);
    for (float& x : odds_) x /= total;
    return odds_;
  }

  /// Adds `weight` times the gradient of one example, whose last byte is the target, and returns its weighted loss.
  float learn(std::string_view example, float weight) {
    const auto target = static_cast<unsigned char>(example[context]);
    const float loss = -std::log(predict(example)[target]);
    odds_[target] -= 1;
    for (float& x : odds_) x *= weight;
    auto d_hidden = affine_backward(activation_, output_weight, output_bias, odds_);
    for (std::size_t i = 0; i < hidden; ++i) d_hidden[i] *= 1 - activation_[i] * activation_[i];
    const auto d_input = affine_backward(input_, hidden_weight, hidden_bias, d_hidden);
    for (std::size_t i = 0; i < d_input.size(); ++i) embedding.grad[slot(example, i)] += d_input[i];
    return loss * weight;
  }

 private:
  static std::size_t slot(std::string_view bytes, std::size_t input) {
    return static_cast<unsigned char>(bytes[input / width]) * width + input % width;
  }

  template <std::size_t In, std::size_t Out>
  static void affine(const std::array<float, In>& x, const Parameter& w, const Parameter& b,
                     std::array<float, Out>& y) {
    std::ranges::copy(b.value, y.begin());
    for (std::size_t i = 0; i < In; ++i) {
      for (std::size_t j = 0; j < Out; ++j) y[j] += x[i] * w.value[i * Out + j];
    }
  }

  template <std::size_t In, std::size_t Out>
  static std::array<float, In> affine_backward(const std::array<float, In>& x, Parameter& w, Parameter& b,
                                               const std::array<float, Out>& dy) {
    std::array<float, In> dx{};
    for (std::size_t j = 0; j < Out; ++j) b.grad[j] += dy[j];
    for (std::size_t i = 0; i < In; ++i) {
      for (std::size_t j = 0; j < Out; ++j) {
        w.grad[i * Out + j] += x[i] * dy[j];
        dx[i] += w.value[i * Out + j] * dy[j];
      }
    }
    return dx;
  }

  std::array<float, context * width> input_{};
  std::array<float, hidden> activation_{};
  std::array<float, vocabulary> odds_{};
};
