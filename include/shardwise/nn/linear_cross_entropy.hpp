// An output layer fused with its cross-entropy. It takes the rows in chunks, so the logits are never stored whole.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "../math/matmul.hpp"
#include "row_losses.hpp"

namespace shardwise {

/// These are the options of `linear_cross_entropy`.
struct LinearCrossEntropyOptions {
  /// Rows with this target have no loss and no gradient.
  std::optional<std::int64_t> ignore_index{};
  /// This share of each target's probability, from 0 to 1, is spread evenly over the vocabulary.
  double label_smoothing = 0;
  /// The gradients are those of this times the sum of the losses. By default they are those of the mean loss.
  std::optional<double> scale{};
  /// This many of a rank's rows have logits at one time. By default it is a third of them, or a sixth for 16-bit
  /// operands, but at least 128 rows and at most 1 GiB.
  std::optional<std::int64_t> chunk_rows{};
};

/// This is what `linear_cross_entropy` returns.
template <class Rows, class Gradient = std::nullptr_t>
struct LinearCrossEntropy {
  /// This holds each row's loss, times its weight.
  Rows loss;
  /// This counts the rows of the whole batch that do not have the ignored target, including those of weight 0.
  std::int64_t kept_rows = 0;
  /// This is the sum of the kept rows' weights over the whole batch. Without weights, it equals `kept_rows`.
  double total_weight = 0;
  /// This is the sum of the whole batch's losses divided by `total_weight`, or NaN if no row has any weight.
  double mean_loss = 0;
  /// The gradient of the input is `Partial` along the axes that shard the vocabulary. It is a null pointer if the call
  /// had no `d_weight`.
  Gradient d_x;
};

namespace detail {

/// Returns a view of up to `count` rows of each rank's block, from its row `first` on.
template <class X>
auto chunk_of_rows(X& x, std::int64_t first, std::int64_t count) {
  return make_view<dims_of<X>, Shifting<0, 0>>(x, [=](Geometry& to, const ViewData& from) {
    const Division whole = from.division_of(0);
    Division chunk{whole.axes, {0}};
    for (std::size_t block = 0; block + 1 < whole.bounds.size(); ++block)
      chunk.bounds.push_back(chunk.bounds.back() +
                             smaller(count, larger<std::int64_t>(0, whole.extent_of(block) - first)));
    to.shape[0] = chunk.bounds.back();
    to.start = first * to.stride[0];
    if (!chunk.axes.empty()) to.divisions = to.divisions.with(std::move(chunk), from.grid);
  });
}

/// The logits of one chunk, and where the operands have 16 bits, their gradient in that type.
template <class X, class W>
class LogitChunks {
 public:
  using T = std::remove_const_t<typename X::element_type>;
  using Transposed = decltype(transpose(std::declval<const W&>()));
  using Logits = ProductTensor<RealOf<X>, X, Transposed>;
  using Gradients = ProductTensor<void, X, Transposed>;
  using GradientsView = decltype(std::declval<Gradients&>().view());

  LogitChunks(const X& x, const W& weight, std::optional<std::int64_t> chunk_rows, bool with_gradients)
      : longest_(data_of(x).largest_block().extent[0]), rows_(chunk_rows ? *chunk_rows : usual_rows(data_of(weight))) {
    if (rows_ < 1) fail({"chunk_rows must be 1 or more, but is ", rows_});
    const auto first_chunk = chunk_of_rows(x, 0, rows_);
    const Transposed columns = transpose(weight);
    const ResultShape shape = product_shape<Product<X, Transposed>>(data_of(first_chunk), data_of(columns));
    const auto frame = [&](DType type) { return shape.frame<typename Logits::layout>(2, type); };
    CudaStream stream = data_of(x).memory.stream;
    logits_.emplace(allocate<Logits>(frame(dtype_of<RealOf<X>>), stream));
    if (with_gradients && !in_place) gradients_.emplace(allocate<Gradients>(frame(dtype_of<T>), stream));
  }

  /// Calls `work(first, take, logits, gradients)` for each chunk, where `first` is the chunk's first local row and
  /// `take(tensor)` gives the chunk's rows of a tensor. All ranks have the same number of chunks.
  template <class Work>
  void for_each(const X& x, const Work& work) {
    for (std::int64_t first = 0; first < longest_; first += rows_) {
      const auto take = [&](auto& tensor) { return chunk_of_rows(tensor, first, rows_); };
      const auto rows = take(x);
      auto logits = resized(*logits_, data_of(rows));  // NOLINT(bugprone-unchecked-optional-access)
      if constexpr (in_place) {
        work(first, take, logits, logits);
      } else {
        auto gradients = gradients_ ? std::optional(resized(*gradients_, data_of(rows))) : std::nullopt;
        work(first, take, logits, gradients);
      }
    }
  }

  static constexpr bool in_place = std::is_same_v<T, RealOf<X>>;

 private:
  [[nodiscard]] std::int64_t usual_rows(const ViewData& weight) const {
    constexpr std::int64_t fewest_worth_a_product = 128;  // each chunk reads the whole weight three times
    constexpr std::int64_t bytes_per_logit = sizeof(RealOf<X>) + (in_place ? 0 : sizeof(T));
    const std::int64_t fitting =
        (std::int64_t{1} << 30) / bytes_per_logit / larger<std::int64_t>(1, weight.largest_block().extent[0]);
    return larger<std::int64_t>(1,
                                smaller(larger(ceil_div(longest_, in_place ? 3 : 6), fewest_worth_a_product), fitting));
  }

  /// A view of a buffer's first rows, as many as each rank has of `rows`.
  template <class Buffer>
  static auto resized(Buffer& buffer, const ViewData& rows) {
    return make_view<2, Shifting<0, 0>>(buffer, [&](Geometry& to, const ViewData& from) {
      to.shape[0] = rows.shape[0];
      if (Division division = rows.division_of(0); !division.axes.empty())
        to.divisions = to.divisions.with(std::move(division), from.grid);
    });
  }

  std::int64_t longest_;
  std::int64_t rows_;
  std::optional<Logits> logits_;
  std::optional<Gradients> gradients_;
};

template <class G>
auto& unwrapped(G& gradients) {
  if constexpr (AnyTensor<G>) {
    return gradients;
  } else {
    return *gradients;  // NOLINT(bugprone-unchecked-optional-access): a call that learns has made them
  }
}

/// Returns the mean of the finished losses. This is also where replicas that differ are found, so if it throws, it
/// first gives `d_weight` the values of `saved`.
template <class M, class Rows, class D, class Saved>
double mean_or_restore(const M& mesh, const char* operation, const Rows& loss, double total_weight,
                       [[maybe_unused]] D& d_weight, [[maybe_unused]] const std::optional<Saved>& saved) {
  try {
    return reduce_whole<op::Add>(mesh, operation, loss).value / total_weight;
  } catch (const Error&) {
    if constexpr (AnyTensor<D>) {
      if (saved) assign(d_weight, *saved);
    }
    throw;
  }
}

/// `d_weight` is a null pointer if only the loss is wanted.
template <class M, class Blas, class X, class W, class R, class D>
auto fused_loss(const M& mesh, Blas& blas, const X& x, const W& weight, const R& targets, D&& d_weight,
                const LinearCrossEntropyOptions& options) {
  using Chunks = LogitChunks<X, W>;
  using Rows = RowValues<X>;
  using InputGradient = ProductTensor<void, typename Chunks::GradientsView, W>;
  constexpr bool learns = AnyTensor<D>;
  constexpr const char* operation = "linear_cross_entropy";
  const ViewData& data = data_of(x);
  const ViewData* target = nullptr;
  if constexpr (learns) target = &data_of(d_weight);

  // NOLINTBEGIN(bugprone-unchecked-optional-access): the agreement throws unless all of these were made
  std::optional<CheckedTargets<Rows>> checked;
  std::optional<Chunks> chunks;
  std::optional<Rows> loss;
  std::optional<InputGradient> d_x;
  std::optional<TensorLikeOf<std::conditional_t<learns, std::remove_cvref_t<D>, W>>> saved;
  collectively(mesh, operation, [&](CollectiveCall& call) {
    const auto prepare = [&] {
      require_in_order(data_of(weight), 0);
      chunks.emplace(x, weight, options.chunk_rows, learns);
      checked.emplace(call, targets, data, weight.shape()[0],
                      CrossEntropyOptions{options.ignore_index, options.label_smoothing});
      loss.emplace(allocate_for_rows<Rows>(data));
      if (target == nullptr) return;
      require_same_shape(data_of(weight), *target);
      require_apart_from_operands(*target, data, data_of(weight));
      call.add_target(*target, 3);
      call.check();
      d_x.emplace(allocate<InputGradient>(frame_like(data, InputGradient::layout::placements), data.memory.stream));
      if constexpr (learns) {
        // Only ranks that repeat each other's whole work can end with different losses, so only they pay for a copy.
        if (call.ranks_with_same(data.sharded | data.ragged | target->sharded, call.grid).size() > 1)
          saved.emplace(eval(d_weight));
      }
    };
    agree_on_operands(call,
                      {{"ignores an index", options.ignore_index.has_value()},
                       {"ignore_index", options.ignore_index.value_or(0)},
                       {"label_smoothing", options.label_smoothing},
                       {"has a scale", options.scale.has_value()},
                       {"scale", options.scale.value_or(0)},
                       {"chunk_rows", options.chunk_rows.value_or(0)}},
                      {&data, &data_of(weight), weights_of(targets)}, prepare);
  });

  const Total weights = reduce_whole<op::Add>(mesh, operation, checked->weights, {.count = checked->indices.kept});
  const double scale = options.scale.value_or(is_zero(weights.value) ? 0 : 1 / weights.value);
  state_of(mesh)->run(operation, [&] {
    chunks->for_each(x, [&](std::int64_t first, const auto& take, auto& logits, [[maybe_unused]] auto& spare) {
      const std::int64_t* indices = checked->on_device.data() + smaller(first, data.local.extent[0]);
      const auto rows = take(x);
      const auto row_weights = take(checked->weights);
      matmul_into(blas, logits, rows, transpose(weight));
      const auto totals = write_row_losses(mesh, logits, indices, row_weights, options.label_smoothing, take(*loss));
      if constexpr (learns) {
        auto& d_logits = unwrapped(spare);
        write_logit_gradients(d_logits, logits, indices, totals.peak, totals.sum, row_weights, options.label_smoothing,
                              scale);
        matmul_into(blas, take(*d_x), d_logits, weight);
        matmul_into(blas, d_weight, transpose(d_logits), rows, {.accumulate = true});
      }
    });
  });
  const double mean = mean_or_restore(mesh, operation, *loss, weights.value, d_weight, saved);
  const auto kept = static_cast<std::int64_t>(weights.count);
  if constexpr (learns) {
    return LinearCrossEntropy<Rows, InputGradient>{std::move(*loss), kept, weights.value, mean, std::move(*d_x)};
  } else {
    return LinearCrossEntropy<Rows>{std::move(*loss), kept, weights.value, mean, nullptr};
  }
  // NOLINTEND(bugprone-unchecked-optional-access)
}

template <class X, class W>
constexpr bool require_output_layer() {
  if constexpr (require_matrices<X, W>()) {
    return require_linear<Reduced<const X&> && Reduced<const W&>>() &&
           require_whole<WholeAlong<X, 1> && WholeAlong<W, 1>>();
  }
  return false;
}

}  // namespace detail

/// Returns a `LinearCrossEntropy` with the loss of an output layer and the gradient of `x`, and adds the gradient of
/// `weight` to `d_weight`. The logits are `x` [rows, width] times the transpose of `weight` [vocabulary, width], and
/// are formed a chunk of rows at a time. `blas` is a `Cblas` or a `Cublas`. `targets` is a range with an index for each
/// of this rank's rows, a tensor of indices on either device, or `weighted` of one of those. `d_weight` has the
/// weight's placements, is `Partial` along the axes that shard the rows, and may be float for 16-bit operands. If a
/// mesh axis shards neither the rows nor the vocabulary, the call holds a copy of `d_weight` while it runs. It is
/// collective over the ranks of one stage, and throws `Error` on all of them for bad input, such as an index out of
/// range. `d_weight` is then unchanged.
template <AnyMesh M, class Blas, AnyTensor X, AnyTensor W, LossTargets R, AnyTensor D>
[[nodiscard]] auto linear_cross_entropy(const M& mesh, Blas&& blas, const X& x, const W& weight, const R& targets,
                                        D&& d_weight, const LinearCrossEntropyOptions& options = {}) {
  if constexpr (detail::require_output_layer<X, W>() && detail::require_writable<D>())
    return detail::fused_loss(mesh, blas, x, weight, targets, d_weight, options);
}

/// Returns a `LinearCrossEntropy` with the loss of an output layer and no gradients, for evaluation. The logits are `x`
/// [rows, width] times the transpose of `weight` [vocabulary, width], and are formed a chunk of rows at a time. `blas`
/// is a `Cblas` or a `Cublas`. `targets` is a range with an index for each of this rank's rows, a tensor of indices on
/// either device, or `weighted` of one of those. It is collective over the ranks of one stage, and throws `Error` on
/// all of them for bad input, such as an index out of range.
template <AnyMesh M, class Blas, AnyTensor X, AnyTensor W, LossTargets R>
[[nodiscard]] auto linear_cross_entropy(const M& mesh, Blas&& blas, const X& x, const W& weight, const R& targets,
                                        const LinearCrossEntropyOptions& options = {}) {
  if constexpr (detail::require_output_layer<X, W>())
    return detail::fused_loss(mesh, blas, x, weight, targets, nullptr, options);
}

}  // namespace shardwise
