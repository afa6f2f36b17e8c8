// The cross-entropy of rows of logits and its gradient, which the plain loss and the fused one share.
#pragma once

#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>

#include "../math/indices.hpp"
#include "softmax.hpp"

namespace shardwise {

/// These are the options of `cross_entropy`.
struct CrossEntropyOptions {
  /// Rows with this target have no loss and no gradient.
  std::optional<std::int64_t> ignore_index{};
  /// This share of each target's probability, from 0 to 1, is spread evenly over the vocabulary.
  double label_smoothing = 0;
};

namespace detail {

/// How an argument is held beyond its statement. A named tensor is held as a view, which notices if its owner goes.
template <class X>
struct Held {
  using type = std::conditional_t<std::is_lvalue_reference_v<X>, X, std::remove_const_t<X>>;
  static X&& from(X&& x) { return static_cast<X&&>(x); }
};

template <AnyTensor X>
struct Held<X&> {
  using type = View<const typename X::element_type, X::dims, typename X::device, typename X::layout>;
  static type from(X& x) { return Factory::make<type>(data_of(x)); }
};

}  // namespace detail

/// This pairs the targets of a loss with a weight for each row. `weighted` makes it.
template <class R, class W>
struct WeightedTargets {
  /// This holds the index of the correct class for each row.
  R targets;
  /// Each row's loss is multiplied by its element of this vector.
  W weights;
};

/// Pairs `targets` with `weights`, a vector with one element for each row, to pass to a loss in place of the targets.
/// Each row's loss is multiplied by its weight, and a row of weight 0 has no loss and no gradient. The result owns an
/// argument that is a temporary, and refers to one that is named, which must outlive it. It neither communicates nor
/// checks anything; the loss does both.
template <class R, AnyTensor W>
  requires Indices<std::remove_cvref_t<R>>
[[nodiscard]] auto weighted(R&& targets, W&& weights) {
  static_assert(detail::dims_of<W> == 1,
                "shardwise: the weights have one element for each row; join their dimensions with sw::flatten.");
  return WeightedTargets<typename detail::Held<R>::type, typename detail::Held<W>::type>{
      detail::Held<R>::from(std::forward<R>(targets)), detail::Held<W>::from(std::forward<W>(weights))};
}

namespace detail {

template <class T>
inline constexpr bool is_weighted = false;
template <class R, class W>
inline constexpr bool is_weighted<WeightedTargets<R, W>> = true;

}  // namespace detail

/// A loss takes its targets as a range of this rank's indices, as a tensor of indices, or as what `weighted` returns.
template <class T>
concept LossTargets = Indices<T> || detail::is_weighted<T>;

namespace detail {

template <class T>
const auto& indices_of(const T& targets) {
  if constexpr (is_weighted<T>) {
    return targets.targets;
  } else {
    return targets;
  }
}

template <class T>
const ViewData* weights_of([[maybe_unused]] const T& targets) {
  if constexpr (is_weighted<T>) return &data_of(targets.weights);
  return nullptr;
}

/// Sets the weight of each ignored row to zero, and that of each other row to one unless weights were given.
template <class Real>
struct MaskIgnored {
  const std::int64_t* targets;
  Real* weights;
  bool are_given;

  SHARDWISE_HD void operator()(std::int64_t row) const {
    if (targets[row] < 0 || !are_given) weights[row] = targets[row] < 0 ? 0 : 1;
  }
};

/// A batch's targets once they have been checked: where the device can read them, and with each row's weight.
template <class Rows>
struct CheckedTargets {
  using Device = typename Rows::device;

  CheckedIndices indices;
  ListOn<Device> on_device;
  Rows weights;

  /// It runs before the ranks agree. The rows of `matrix` are the batch's.
  template <class T>
  CheckedTargets(CollectiveCall& call, const T& targets, const ViewData& matrix, std::int64_t vocabulary,
                 const CrossEntropyOptions& options)
      : indices(read(call, indices_of(targets), matrix), vocabulary, options.ignore_index),
        on_device(indices.list, matrix.memory.stream),
        weights(allocate_for_rows<Rows>(matrix)) {
    const double& smoothing = options.label_smoothing;
    if (is_nan(smoothing) || smoothing < 0 || smoothing > 1)
      fail({"label_smoothing must be from 0 to 1, but is ", smoothing});
    if constexpr (is_weighted<T>) {
      require_same_shape(data_of(weights), data_of(targets.weights));
      assign(weights, targets.weights);
    }
    const MaskIgnored<typename Rows::element_type> mask{on_device.data(), weights.data(), is_weighted<T>};
    Local<Device>::for_each(matrix.local.extent[0], 16, mask, {matrix.grid.cores, matrix.memory.stream});
    call.share(is_weighted<T> ? "targets or weights" : "targets",
               indices.hash + (is_weighted<T> ? hash_weights(call) : 0), axes_splitting_rows(matrix), matrix.grid);
  }

 private:
  std::uint64_t hash_weights(CollectiveCall& call) const {
    await_mesh_before_reading<Rows>(call);
    const auto& on_host = readable(weights);
    std::uint64_t hash = 0;
    for (const double weight : on_host.elements()) hash = mix(hash, is_zero(weight) ? 0 : bits_of(weight));
    return hash;
  }

  template <class R>
  static IndexList read(CollectiveCall& call, const R& targets, const ViewData& matrix) {
    require_indices_for<R, typename Rows::layout, 0>();
    await_mesh_before_reading<R>(call);
    return indices_for(targets, matrix, 0);
  }
};

/// The elements of a matrix of logits that its rows' targets name.
template <class T>
struct TargetElements {
  T* data;
  std::int64_t first_column, columns, row_stride, column_stride;
  const std::int64_t* targets;

  TargetElements(const ViewData& matrix, const std::int64_t* of_rows)
      : data(static_cast<T*>(matrix.memory.data)),
        first_column(matrix.offset[1]),
        columns(matrix.local.extent[1]),
        row_stride(matrix.local.stride[0]),
        column_stride(matrix.local.stride[1]),
        targets(of_rows) {}

  /// Null if the row is ignored, or if another rank holds its target's column.
  [[nodiscard]] SHARDWISE_HD T* of(std::int64_t row) const {
    const std::int64_t column = targets[row] - first_column;
    return column < 0 || column >= columns ? nullptr : data + row * row_stride + column * column_stride;
  }
};

template <class T, class Real>
struct PickTargets {
  TargetElements<T> logits;
  const Real* peaks;
  Real* picked;

  SHARDWISE_HD void operator()(std::int64_t row) const {
    using V = scalar::VectorOf<Real>;
    const T* logit = logits.of(row);
    scalar::store_as(picked + row, logit != nullptr ? scalar::load_as<V>(logit) - V{peaks[row]} : V{});
  }
};

/// Returns each row's target logit minus its peak. One rank holds that logit and the others give zero, so the result is
/// `Partial` if the vocabulary is sharded.
template <class X>
auto pick_targets(const X& logits, const std::int64_t* targets, const RealOf<X>* peaks) {
  using L = LayoutFrom<typename X::layout::axes, ReducedAlong<typename X::layout, 1, Reduction::sum>>;
  const ViewData& data = data_of(logits);
  auto picked = allocate_for_rows<Tensor<RealOf<X>, 1, typename X::device, L>>(data);
  const PickTargets<NumberOf<X>, RealOf<X>> pick{{data, targets}, peaks, picked.data()};
  Local<typename X::device>::for_each(data.local.extent[0], 64, pick, {data.grid.cores, data.memory.stream});
  return picked;
}

/// Each row's largest logit, and its sum of exp(logit - largest).
template <class Rows>
struct RowTotals {
  Rows peak;
  Rows sum;
};

/// Collective, once the ranks have agreed. Writes each row's weighted loss.
template <class M, class X, class Weights, class Loss>
auto write_row_losses(const M& mesh, const X& logits, const std::int64_t* targets, const Weights& weights,
                      double smoothing, Loss&& loss) {
  using Real = RealOf<X>;
  auto local_peaks = reduce_along<1, op::Maximum, Real>(logits);
  const auto peaks = all_reduced(mesh, local_peaks);
  auto local_sums = sum_exponentials<1>(logits, peaks);
  const auto sums = all_reduced(mesh, local_sums);
  auto picked = pick_targets(logits, targets, peaks.data());
  if (smoothing > 0) {
    const auto means = reduce_along<1, op::Add, Real, Real>(logits - unsqueeze<1>(peaks), 0);
    assign(picked, picked * (1 - smoothing) + means * smoothing);
  }
  assign(loss, where(weights != 0, (log(sums) - all_reduced(mesh, picked)) * weights, 0));
  return RowTotals<RowValues<X>>{eval(peaks), eval(sums)};
}

/// Writes the target's element anew, so that a 16-bit probability is not rounded before its share is taken from it.
template <class T, class Real>
struct MarkTargets {
  TargetElements<T> gradient;
  const Real* picked;
  const Real* sums;
  const Real* factors;
  Real share;

  SHARDWISE_HD void operator()(std::int64_t row) const {
    using V = scalar::VectorOf<Real>;
    T* element = gradient.of(row);
    if (element == nullptr || scalar::abs_bits(V{factors[row]}) == 0) return;
    const V value = (scalar::compute(op::Exp{}, V{picked[row]}) / V{sums[row]} - V{share}) * V{factors[row]};
    scalar::store_as(element, value);
  }
};

/// Writes the gradient of `scale` times the sum of the rows' losses. `gradient` may be `logits`.
template <class Gradient, class X, class Rows, class Weights>
void write_logit_gradients(Gradient& gradient, const X& logits, const std::int64_t* targets, const Rows& peak,
                           const Rows& sum, const Weights& weights, double smoothing, double scale) {
  using Real = RealOf<X>;
  const ViewData& data = data_of(logits);
  const double spread = smoothing / static_cast<double>(larger<std::int64_t>(data.shape[1], 1));
  const auto picked = pick_targets(logits, targets, peak.data());
  const auto factors = eval(weights * scale);
  const auto inverses = eval(1 / sum);
  const auto factor = unsqueeze<1>(factors);
  assign(gradient,
         where(factor != 0, (exp(logits - unsqueeze<1>(peak)) * unsqueeze<1>(inverses) - spread) * factor, 0));
  const MarkTargets<NumberOf<Gradient>, Real> mark{{data_of(gradient), targets},
                                                   picked.data(),
                                                   sum.data(),
                                                   factors.data(),
                                                   static_cast<Real>(1 - smoothing + spread)};
  Local<typename X::device>::for_each(data.local.extent[0], 64, mark, {data.grid.cores, data.memory.stream});
}

}  // namespace detail
}  // namespace shardwise
