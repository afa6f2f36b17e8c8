// Cross-entropy over a vocabulary that may be sharded, and its gradient. The logits are never gathered.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "row_losses.hpp"

namespace shardwise {

/// This is what `cross_entropy` returns. Keep it for `cross_entropy_backward`. Each tensor has one number for each row,
/// and is sharded as the logits' rows are.
template <class Rows>
struct CrossEntropy {
  /// This holds each row's loss, times its weight.
  Rows loss;
  /// This holds each row's largest logit.
  Rows peak;
  /// This holds each row's sum of exp(logit - peak).
  Rows sum;
  /// This holds each row's weight, which is 0 for a row with the ignored target.
  Rows weight;
  /// This counts the rows of the whole batch that do not have the ignored target, including those of weight 0.
  std::int64_t kept_rows = 0;
  /// This is the sum of the kept rows' weights over the whole batch. Without weights, it equals `kept_rows`.
  double total_weight = 0;
  /// This is the sum of the whole batch's losses divided by `total_weight`, or NaN if no row has any weight.
  double mean_loss = 0;
  /// The backward call uses these options of the forward call.
  CrossEntropyOptions options{};
  /// The backward call compares its targets with this hash.
  std::uint64_t targets_hash = 0;
  /// The backward call compares its logits with this sample.
  detail::InputSample logits{};
};

/// Returns a `CrossEntropy` with the loss -log softmax(logits)[target] of each row, and their mean. `logits` is
/// [rows, vocabulary], and both dimensions may be sharded. `targets` is a range with an index for each of this rank's
/// rows, a tensor of indices on either device, or `weighted` of one of those. It is collective over the ranks of one
/// stage, and throws `Error` on all of them for bad input, such as an index out of range.
template <AnyMesh M, AnyTensor X, LossTargets R>
[[nodiscard]] auto cross_entropy(const M& mesh, const X& logits, const R& targets,
                                 const CrossEntropyOptions& options = {}) {
  if constexpr (detail::require_matrices<X>()) {
    using Rows = detail::RowValues<X>;
    constexpr const char* operation = "cross_entropy";
    const detail::ViewData& data = data_of(logits);
    auto result = detail::collectively(mesh, operation, [&](detail::CollectiveCall& call) {
      std::optional<detail::CheckedTargets<Rows>> found;
      detail::agree_on_operands(call,
                                {{"ignores an index", options.ignore_index.has_value()},
                                 {"ignore_index", options.ignore_index.value_or(0)},
                                 {"label_smoothing", options.label_smoothing}},
                                {&data, detail::weights_of(targets)}, [&] {
                                  detail::require_in_order(data, 1);
                                  found.emplace(call, targets, data, data.shape[1], options);
                                });
      auto& checked = *found;  // NOLINT(bugprone-unchecked-optional-access)
      auto loss = detail::allocate_for_rows<Rows>(data);
      auto totals = detail::write_row_losses(mesh, logits, checked.on_device.data(), checked.weights,
                                             options.label_smoothing, loss);
      return CrossEntropy<Rows>{.loss = std::move(loss),
                                .peak = std::move(totals.peak),
                                .sum = std::move(totals.sum),
                                .weight = std::move(checked.weights),
                                .kept_rows = checked.indices.kept,
                                .options = options,
                                .targets_hash = checked.indices.hash,
                                .logits = detail::InputSample(logits)};
    });
    const auto total = detail::reduce_whole<detail::op::Add>(mesh, operation, result.loss, {.count = result.kept_rows});
    result.kept_rows = static_cast<std::int64_t>(total.count);
    result.total_weight = total.count;
    if constexpr (detail::is_weighted<R>)
      result.total_weight = detail::reduce_whole<detail::op::Add>(mesh, operation, result.weight).value;
    result.mean_loss = total.value / result.total_weight;
    return result;
  }
}

/// Returns the gradient of `scale` times the sum of the losses, in the logits' layout. `forward` is what
/// `cross_entropy` returned for these `logits` and `targets`; its options and weights still hold, so leave them out. It
/// does not communicate. Throws `Error` if the targets, the options or the logits' shape are not those of `forward`, or
/// on the host, if a sample of the logits has changed.
template <AnyTensor X, LossTargets R, class Rows>
[[nodiscard]] auto cross_entropy_backward(const X& logits, const R& targets, const CrossEntropy<Rows>& forward,
                                          double scale, const CrossEntropyOptions& options = {}) {
  static_assert(!detail::is_weighted<R>, "shardwise: the forward result holds the weights; pass the targets alone.");
  if constexpr (detail::require_matrices<X>() && detail::require_indices_for<R, typename X::layout, 0>()) {
    const detail::ViewData& data = data_of(logits);
    detail::require_sound(data);
    if (options.ignore_index && options.ignore_index != forward.options.ignore_index)
      detail::fail({"cross_entropy_backward: this ignore_index is not the forward call's; leave it out"});
    if (options.label_smoothing != 0 && options.label_smoothing != forward.options.label_smoothing)
      detail::fail({"cross_entropy_backward: this label_smoothing is not the forward call's; leave it out"});
    const detail::CheckedIndices checked(detail::indices_for(targets, data, 0), data.shape[1],
                                         forward.options.ignore_index);
    if (!forward.logits.matches(detail::InputSample(logits)) || forward.targets_hash != checked.hash)
      detail::fail({"this forward result is not that of ", detail::label_of(data), " and these targets"});
    const detail::ListOn<typename X::device> on_device(checked.list, data.memory.stream);
    auto gradient = detail::allocate_like(logits);
    const detail::ViewData* saved[] = {&data_of(forward.peak)};
    detail::in_stream_order<typename X::device>(saved, data.memory.stream, [&] {
      detail::write_logit_gradients(gradient, logits, on_device.data(), forward.peak, forward.sum, forward.weight,
                                    forward.options.label_smoothing, scale);
    });
    return gradient;
  }
}

}  // namespace shardwise
