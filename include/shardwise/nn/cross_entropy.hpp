// Cross-entropy over a vocabulary that may be sharded, and its gradient. The logits are never gathered.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "row_losses.hpp"

namespace shardwise {

/// What `cross_entropy` returns. Each tensor has one number for each row, and is sharded as the logits' rows are.
template <class Rows>
struct CrossEntropy {
  /// Each row's loss, times its weight.
  Rows loss;
  /// For the gradient: each row's largest logit, its sum of exp(logit - largest), and its weight, or 0 if it is
  /// ignored.
  Rows peak;
  Rows sum;
  Rows weight;
  /// Over the whole batch: how many rows do not have the ignored target, the sum of their weights, and the sum of their
  /// losses divided by that, which is NaN if there are none.
  std::int64_t kept_rows = 0;
  double total_weight = 0;
  double mean_loss = 0;
  /// The backward call compares its options, targets and logits with these.
  CrossEntropyOptions options{};
  std::uint64_t targets_hash = 0;
  detail::InputSample logits{};
};

/// Returns the loss -log softmax(logits)[target] of each row, their mean, and what the backward call needs. `logits` is
/// [rows, vocabulary]. `targets` is a range with an index for each of this rank's rows, a tensor of indices on either
/// device, or `weighted` of one of those. Collective over the ranks of one stage. Throws `Error` on all of them for bad
/// input, such as an index out of range.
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
