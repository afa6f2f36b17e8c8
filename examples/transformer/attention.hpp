// Causal attention with rotary positions, in which a group of query heads shares one head of keys and values.
#pragma once

#include <cmath>
#include <memory>
#include <string>
#include <utility>

#include "layers.hpp"

namespace llama {

/// What depends only on a token's place in its sequence. All layers share it.
template <class T>
struct Positions {
  Positions(const Rank& rank, const Config& config)
      : cos(rank.zeros<T>(sw::shape(config.context, config.head_width / 2))),
        sin(sw::empty_like(cos)),
        mask(rank.zeros<T>(sw::shape(config.context, config.context))) {
    const auto place = sw::iota<0>(cos);
    const auto pair = sw::cast<T>(sw::iota<1>(cos));
    const double decay = -2 * std::log(config.rope_theta) / config.head_width;
    const auto angle = sw::eval(sw::unsqueeze<1>(place) * sw::exp(pair * decay));
    sw::assign(cos, sw::cos(angle));
    sw::assign(sin, sw::sin(angle));
    sw::assign(mask, sw::where(place > sw::unsqueeze<1>(place), -1e30, mask));
  }

  Tensor<T, 2> cos, sin;  // [context, head_width / 2]
  Tensor<T, 2> mask;      // [context, context]
};

template <class T>
class Attention {
 public:
  Attention(Context& context, const std::string& name, const Positions<T>& positions)
      : rank_(context.rank),
        config_(context.config),
        positions_(positions),
        query_(context, name + ".q_proj", config_.width, width_of(config_.heads)),
        key_(context, name + ".k_proj", config_.width, width_of(config_.key_heads)),
        value_(context, name + ".v_proj", config_.width, width_of(config_.key_heads)),
        out_(context, name + ".o_proj", width_of(config_.heads), config_.width) {}

  PendingActivations<T> forward(const Activations<T>& x) {
    saved_.reset();
    Split q = query_.forward(x);
    Split k = key_.forward(x);
    Split v = value_.forward(x);
    q = rotate(heads(q), q, Turn::forwards, query_scale());
    k = rotate(heads(k), k, Turn::forwards, 1);
    auto scores = sw::matmul(rank_.blas, heads(q), sw::transpose(heads(k)));
    scores += positions_.mask;
    auto odds = sw::softmax<4>(scores);
    Split mixed = sw::empty_like(q);
    sw::matmul_into(rank_.blas, heads(mixed), odds, heads(v));
    saved_ =
        std::make_unique<Saved>(Saved{std::move(q), std::move(k), std::move(v), std::move(odds), std::move(mixed)});
    return out_.forward(saved_->mixed);
  }

  PendingActivations<T> backward(const Activations<T>& x, const Activations<T>& d_out) {
    auto& blas = rank_.blas;
    auto& [q, k, v, odds, mixed] = *saved_;
    Split d_mixed = out_.backward(mixed, d_out);
    const auto d_scores = sw::softmax_backward<4>(odds, sw::matmul(blas, heads(d_mixed), sw::transpose(heads(v))));
    auto d_q = sw::matmul(blas, d_scores, heads(k));
    auto d_k = sum_over_group(sw::transpose(d_scores), heads(q), k);
    auto d_v = sum_over_group(sw::transpose(odds), heads(d_mixed), v);

    auto d_x = query_.backward(x, rotate(d_q, q, Turn::backwards, query_scale()));
    key_.backward(x, rotate(heads(d_k), k, Turn::backwards, 1), d_x);
    value_.backward(x, d_v, d_x);
    return d_x;
  }

 private:
  using Split = SplitActivations<T>;
  enum class Turn : std::uint8_t { forwards, backwards };

  struct Saved {
    Split q, k, v;
    Tensor<T, 5, Rows, sw::Shard<1, tp>> odds;
    Split mixed;
  };

  [[nodiscard]] std::int64_t width_of(std::int64_t head_count) const { return head_count * config_.head_width; }
  [[nodiscard]] double query_scale() const { return 1 / std::sqrt(config_.head_width); }

  /// Views [tokens, heads * head_width] as [batch, key heads, group, context, head_width]. Keys and values have a group
  /// of 1, which a product broadcasts.
  [[nodiscard]] auto heads(Split& x) const {
    const auto [tokens, width] = x.shape();
    const auto by_head = sw::unflatten<2>(sw::unflatten<1>(x, config_.key_heads), width / width_of(config_.key_heads));
    return sw::transpose<2, 3>(sw::transpose<1, 2>(sw::unflatten<0>(by_head, tokens / config_.context)));
  }

  /// Turns elements i and i + head_width / 2 of each head by their position's angle, and scales them. The gradient of
  /// that is the opposite turn. The result has the shape of `like`.
  template <class Heads>
  [[nodiscard]] Split rotate(const Heads& x, const Split& like, Turn turn, double scale) const {
    const int half = config_.head_width / 2;
    const auto low = sw::slice<4>(x, 0, half);
    const auto high = sw::slice<4>(x, half, 2 * half);
    const double sin_scale = turn == Turn::forwards ? scale : -scale;
    Split result = sw::empty_like(like);
    const auto write = [&](int begin, const auto& own, const auto& other, double other_scale) {
      sw::assign(sw::slice<4>(heads(result), begin, begin + half),
                 own * positions_.cos * scale + other * positions_.sin * other_scale);
    };
    write(0, low, high, -sin_scale);
    write(half, high, low, sin_scale);
    return result;
  }

  /// The gradient of keys or values: the products of `a` and `b`, summed over the query heads of each group.
  template <class A, class B>
  [[nodiscard]] Split sum_over_group(const A& a, const B& b, const Split& like) const {
    Split total = sw::empty_like(like);
    for (int head = 0; head < config_.heads / config_.key_heads; ++head) {
      sw::matmul_into(rank_.blas, heads(total), sw::slice<2>(a, head, head + 1), sw::slice<2>(b, head, head + 1),
                      {.accumulate = head > 0});
    }
    return total;
  }

  Rank& rank_;
  const Config& config_;
  const Positions<T>& positions_;
  ColumnLinear<T> query_, key_, value_;
  RowLinear<T> out_;
  std::unique_ptr<Saved> saved_;
};

}  // namespace llama
