// Cross-entropy over a vocabulary that may be sharded, and its gradient. The logits are never gathered.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>

#include "softmax.hpp"
#include "tokens.hpp"

namespace shardwise {

struct CrossEntropyOptions {
  /// Rows with this target have no loss and no gradient.
  std::optional<std::int64_t> ignore_index{};
};

/// What `cross_entropy` returns. Each tensor has one number for each row, and is sharded as the logits' rows are.
template <class Rows>
struct CrossEntropy {
  Rows loss;
  /// For the gradient: each row's largest logit, and its sum of exp(logit - largest).
  Rows peak;
  Rows sum;
  /// Over the whole batch: how many rows are not ignored, and their mean loss, which is NaN if there are none.
  std::int64_t kept_rows = 0;
  double mean_loss = 0;
  /// The backward call compares its options, targets and logits with these.
  CrossEntropyOptions options{};
  std::uint64_t targets_hash = 0;
  std::int64_t vocabulary = 0;
  double some_logits = 0;
};

namespace detail {

/// Writes each row's target logit to `picked`, or zero if another rank holds it. `counts` gets 0 for an ignored row and
/// 1 for any other.
template <class T, class Real>
struct PickTargets {
  LocalMatrix<T> logits;
  const std::int64_t* targets;
  Real* picked;
  Real* counts;

  SHARDWISE_HD void operator()(std::int64_t row) const {
    const std::int64_t column = logits.local(1, targets[row]);
    picked[row] = column < 0 ? 0 : scalar::load_as<Real>(logits.at(row, column));
    counts[row] = targets[row] < 0 ? 0 : 1;
  }
};

struct KeptOrZero {
  template <class Real>
  SHARDWISE_HD Real operator()(Real value, Real kept) const {
    return bit_cast<BitsOf<Real>>(kept) != 0 ? value : 0;
  }
};

/// Writes the target's element anew, so that a 16-bit probability is not rounded before 1 is taken from it.
template <class T, class Real>
struct MarkTargets {
  LocalMatrix<T> logits;
  LocalMatrix<T> gradient;
  const std::int64_t* targets;
  const Real* peak;
  const Real* sum;
  Real scale;

  SHARDWISE_HD void operator()(std::int64_t row) const {
    for (std::int64_t column = 0; targets[row] < 0 && column < gradient.extent[1]; ++column)
      scalar::store_as(gradient.at(row, column), Real{0});
    const std::int64_t column = logits.local(1, targets[row]);
    if (column < 0) return;
    using V = scalar::VectorOf<Real>;
    const V odds = scalar::compute(op::Exp{}, scalar::load_as<V>(logits.at(row, column)) - V{peak[row]}) / V{sum[row]};
    scalar::store_as(gradient.at(row, column), (odds - V{1}) * V{scale});
  }
};

/// The sum of a few finite logits' magnitudes. It is 0 on a GPU, where looking would take a wait.
template <class X>
double some_logits_of(const X& logits) {
  const ViewData& data = data_of(logits);
  double sum = 0;
  for (int i = 0; !data.memory.on_cuda && data.count > 0 && i < 16; ++i) {
    const std::int64_t offset = data.local.offset_of((data.count - 1) * i / 15);
    const auto value = scalar::load_as<double>(static_cast<const NumberOf<X>*>(data.memory.data) + offset);
    if (is_finite(value)) sum += __builtin_fabs(value);
  }
  return sum;
}

template <class X, class R>
Tokens<typename X::device> targets_for(const X& logits, const R& targets, const CrossEntropyOptions& options) {
  const ViewData& data = data_of(logits);
  require_sound(data);
  return {targets, data.local.extent[0], data.shape[1], data.memory.stream, options.ignore_index};
}

/// Collective, once the ranks have agreed. Each row's loss is log(sum) + peak - the target's logit.
template <class M, class X>
auto row_losses(const M& mesh, const X& logits, const std::int64_t* targets) {
  using Real = RealOf<X>;
  using T = NumberOf<X>;
  const ViewData& data = data_of(logits);
  auto local_peaks = reduce_along<1, op::Maximum, Real>(logits);
  const auto peaks = all_reduced(mesh, local_peaks);
  auto local_sums = sum_exponentials<1>(logits, peaks);
  const auto sums = all_reduced(mesh, local_sums);

  // One rank holds each target's logit and the others give zero, so a sum over the ranks finds it.
  using Terms = decltype(local_sums);
  auto picked = allocate<Terms>(frame_like(data_of(peaks), Terms::layout::placements), data.memory.stream);
  auto loss = eval(peaks);  // until the last line, it holds whether each row is kept
  const PickTargets<T, Real> pick{
      .logits = LocalMatrix<T>(data), .targets = targets, .picked = picked.data(), .counts = loss.data()};
  Local<typename X::device>::for_each(data.local.extent[0], 64, pick, {data.grid.cores, data.memory.stream});
  assign(loss, map(KeptOrZero{}, log(sums) + (peaks - all_reduced(mesh, picked)), loss));
  return CrossEntropy<decltype(loss)>{std::move(loss), eval(peaks), eval(sums)};
}

}  // namespace detail

/// Returns the loss -log softmax(logits)[target] of each row, their mean, and what the backward call needs. `logits` is
/// [rows, vocabulary], and `targets` has one index for each of this rank's rows. Collective over the ranks of one
/// stage. Throws `Error` on all of them for bad input, such as an index out of range.
template <AnyMesh M, AnyTensor X, TokenRange R>
[[nodiscard]] auto cross_entropy(const M& mesh, const X& logits, const R& targets,
                                 const CrossEntropyOptions& options = {}) {
  if constexpr (detail::require_matrices<X>()) {
    const detail::ViewData& data = data_of(logits);
    std::optional<detail::Tokens<typename X::device>> tokens;
    const std::int64_t* indices = nullptr;
    std::int64_t kept_here = 0;
    std::uint64_t hash = 0;
    auto result = detail::collectively(mesh, "cross_entropy", [&](detail::CollectiveCall& call) {
      const auto check_targets = [&] {
        const auto& checked = tokens.emplace(detail::targets_for(logits, targets, options));
        indices = checked.data();
        kept_here = checked.kept();
        hash = checked.hash();
        call.share("targets", hash, detail::axes_splitting_rows(data), data.grid);
      };
      detail::agree_on_operands(
          call,
          {{"ignores an index", options.ignore_index.has_value()}, {"ignore_index", options.ignore_index.value_or(0)}},
          {&data}, check_targets);
      return detail::row_losses(mesh, logits, indices);
    });
    const detail::Total total =
        detail::reduce_whole<detail::op::Add>(mesh, "cross_entropy", result.loss, {.count = kept_here});
    result.kept_rows = static_cast<std::int64_t>(total.count);
    result.mean_loss = total.value / total.count;
    result.options = options;
    result.targets_hash = hash;
    result.vocabulary = data.shape[1];
    result.some_logits = detail::some_logits_of(logits);
    return result;
  }
}

/// Returns the gradient of `scale` times the sum of the losses, in the logits' layout. `forward` is what
/// `cross_entropy` returned for these `logits` and `targets`; its options still hold, so `options` may be left out. It
/// does not communicate. Throws `Error` if the targets, the options or the logits' shape are not those of `forward`, or
/// on the host, if a sample of the logits has changed.
template <AnyTensor X, TokenRange R, class Rows>
[[nodiscard]] auto cross_entropy_backward(const X& logits, const R& targets, const CrossEntropy<Rows>& forward,
                                          double scale, const CrossEntropyOptions& options = {}) {
  if constexpr (detail::require_matrices<X>()) {
    using T = std::remove_const_t<typename X::element_type>;
    using Matrix = detail::LocalMatrix<detail::NumberOf<X>>;
    const detail::ViewData& data = data_of(logits);
    if (options.ignore_index && options.ignore_index != forward.options.ignore_index)
      detail::fail({"cross_entropy_backward: this ignore_index is not the forward call's; leave it out"});
    const auto tokens = detail::targets_for(logits, targets, forward.options);
    // Logits that were computed again, or stored in 16 bits, may differ a little.
    const bool same_logits =
        forward.sum.local_shape()[0] == data.local.extent[0] && forward.vocabulary == data.shape[1] &&
        __builtin_fabs(detail::some_logits_of(logits) - forward.some_logits) <= 0.01 * forward.some_logits + 1e-4;
    if (!same_logits || forward.targets_hash != tokens.hash())
      detail::fail({"this forward result is not that of ", detail::label_of(data), " and these targets"});
    const auto factors = eval(scale / forward.sum);
    auto gradient = cast<T>(exp(logits - unsqueeze<1>(forward.peak)) * unsqueeze<1>(factors));
    const detail::MarkTargets<detail::NumberOf<X>, detail::RealOf<X>> mark{
        .logits = Matrix(data),
        .gradient = Matrix(data_of(gradient)),
        .targets = tokens.data(),
        .peak = forward.peak.data(),
        .sum = forward.sum.data(),
        .scale = static_cast<detail::RealOf<X>>(scale)};
    detail::Local<typename X::device>::for_each(data.local.extent[0], 64, mark, {data.grid.cores, data.memory.stream});
    return gradient;
  }
}

}  // namespace shardwise
