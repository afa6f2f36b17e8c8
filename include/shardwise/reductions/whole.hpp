// Reductions of a whole tensor to a number.
//
// Each is collective over the ranks of one stage of `mesh`, counts each element once, and gives all of them the same
// result. That is a float, or a double for f64, integers and bools, unless the template argument `Real` names a type.
// Sums are taken in double, and an expression is computed in the same pass. Each throws `Error` on all ranks if an
// operand is invalid, if the ranks' calls differ, or if replicas do, and `MeshFailure` if a peer is lost.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "../agreement/collective_call.hpp"
#include "../math/pointwise.hpp"
#include "../norm/grad_norm.hpp"

namespace shardwise {
namespace detail {

template <class Op>
inline constexpr Reduction reduction_for =
    std::is_same_v<Op, op::Add> ? Reduction::sum : (std::is_same_v<Op, op::Maximum> ? Reduction::max : Reduction::min);

template <class Op, class L>
constexpr bool commutes_with_pending() {
  const LayoutSpec spec = LayoutSpec::of<L>();
  return spec.partial_axes() == 0 ||
         (std::is_same_v<Op, op::Add> ? spec.pends_linearly() : spec.pending_op() == reduction_for<Op>);
}

/// Sums are taken in double. Maxima and minima are exact in the type that the expression is computed in.
template <class Op, class E>
using AccumulatorOf =
    std::conditional_t<std::is_same_v<Op, op::Add>, double, ComputeType<TotalType<typename E::element_type>>>;

/// `Real`, or if that is void, the type that the tensor is computed in.
template <class Real, class X>
using NumberFor =
    std::conditional_t<std::is_void_v<Real>, ComputeType<TotalType<typename ExpressionOf<X>::element_type>>, Real>;

struct Total {
  double value;
  double count;
};

template <class Op, class C, class E>
double reduce_locally(const Binding<E>& bound, const ViewData& frame, const ExecContext& context, MeshState& state) {
  using Device = typename E::device;
  auto space = bound.space_over(frame);
  double total = 0;
  Storage on_device;
  if constexpr (!std::is_same_v<Device, Cpu>) on_device = Local<Device>::allocate(sizeof total, context.stream);
  in_stream_order<Device>(bound.operands, context.stream, [&] {
    Local<Device>::template reduce<C, Op>(bound.expression.formula, space, context,
                                          on_device ? static_cast<double*>(on_device.get()) : &total);
  });
  if (!on_device) return total;
  if (state.cuda) state.cuda->wait();  // the tensor's stream may wait for NCCL, and only this wait has a time-out
  Local<Device>::copy_with_host(&total, on_device.get(), sizeof total, context.stream);
  return total;
}

struct TotalOptions {
  /// How many elements this rank's block counts as. If negative, it counts as its true number.
  std::int64_t count = -1;
  /// The total counts non-finite elements. Copies are then not compared, and those in any copy show in the result.
  bool counts_non_finite = false;
  int correction = 0;  // only for the ranks to agree on
};

/// Every copy of a block is reduced. The first counts towards the total, and the others are compared with it.
template <class Op>
struct CopyTotals {
  enum Number : std::uint8_t { total, count, difference, largest, of_later_copies };

  static void fill(double* numbers, const double& part, double counted, const RankGroup& copies, bool is_empty,
                   const TotalOptions& options) {
    const bool first = copies.index() == 0;
    numbers[total] = first ? part : scalar::identity_of<double>(Op{});
    numbers[count] = first ? counted : 0;
    if (copies.size() == 1 || is_empty) return;
    if (options.counts_non_finite || !is_finite(part)) numbers[of_later_copies] = first ? 0 : part;
    if (options.counts_non_finite) return;
    // The factors of a block's copies sum to zero.
    const auto weight = [&](int copy) {
      return copy < 0 || copy + 1 >= copies.size() ? 0
                                                   : 1 + static_cast<double>(hash_of(copies.id(), copy) % 1024) / 1024;
    };
    numbers[difference] = part * (weight(copies.index()) - weight(copies.index() - 1));
    numbers[largest] = __builtin_fabs(part);
  }

  static void add(double* all, const double* next) {
    all[total] = opaque(scalar::compute(Op{}, all[total], next[total]));
    all[count] += next[count];
    all[difference] = opaque(all[difference] + next[difference]);
    all[largest] = scalar::compute(op::Maximum{}, all[largest], next[largest]);
    // As integers, NaN sorts above infinity.
    if (magnitude_bits(next[of_later_copies]) > magnitude_bits(all[of_later_copies]))
      all[of_later_copies] = next[of_later_copies];
  }

  static Total conclude(const double* all, const char* operation) {
    if (is_finite(all[difference]) && __builtin_fabs(all[difference]) > global_tolerance * all[largest]) {
      fail({operation,
            ": replicated tensors differ between ranks; say what they are with a Shard, Ragged or Partial view"});
    }
    const double& later = all[of_later_copies];
    if (!is_finite(later)) return {scalar::compute(Op{}, all[total], later), all[count]};
    return {later > 0 && later > all[total] ? later : all[total], all[count]};
  }
};

template <class Op, class C = void, class M, class X>
Total reduce_whole(const M& mesh, const char* operation, X&& x, const TotalOptions& options = {}) {
  const auto expression = as_expression(std::forward<X>(x));
  using E = std::remove_const_t<decltype(expression)>;
  using L = LayoutFrom<typename E::layout::axes, Broadcast<E>>;
  require_linear<commutes_with_pending<Op, L>()>();
  require_spanned<(split_axes_of<L> & M::outer_axes) == 0>();
  require_kernels<typename E::device>();
  return collectively(mesh, operation, [&](CollectiveCall& call) {
    const Binding bound{expression};
    const auto prepare = [&] {
      ResultShape result_shape;
      bound.include_in(result_shape);
      for (std::size_t i = 0; i != bound.operands.size(); ++i) {
        call.add(*bound.operands[i], static_cast<int>(i));
      }
      const Grid& grid = result_shape.on_mesh != nullptr ? result_shape.grid() : call.grid;
      ViewData frame = result_shape.frame_on(grid, L::placements, E::dims, DType::f32);
      const std::int64_t count = std::exchange(frame.count, 0);  // it has no memory to check
      call.add_copy(frame, static_cast<int>(bound.operands.size()));
      call.check();
      if (!call.sound()) return;
      call.share("operations or numbers in its expression", hash_of_formula(expression.formula),
                 frame.ragged | frame.partial, grid);
      const double terms = ranks_along(grid, frame.partial);
      const double part = reduce_locally<Op, std::conditional_t<std::is_void_v<C>, AccumulatorOf<Op, E>, C>>(
          bound, frame, {call.state.cores, result_shape.context().stream}, call.state);
      const std::int64_t counted =
          index_along(grid, frame.partial, grid.coord) != 0 ? 0 : (options.count < 0 ? count : options.count);
      CopyTotals<Op>::fill(
          call.payload(), frame.pending_op == Reduction::avg ? part / terms : part, static_cast<double>(counted),
          call.ranks_with_same(frame.sharded | frame.ragged | frame.partial, grid), count == 0, options);
    };
    call.agree({{"correction", options.correction}}, prepare, CopyTotals<Op>::add);
    return CopyTotals<Op>::conclude(call.payload(), operation);
  });
}

template <class Op, class Real, class M, class X>
auto extreme(const M& mesh, const char* operation, X&& x) {
  const Total total = reduce_whole<Op>(mesh, operation, std::forward<X>(x));
  if (total.count == 0) fail({operation, ": the tensor has no elements"});
  return static_cast<NumberFor<Real, X>>(total.value);
}

// An expression of 16-bit elements is computed in float, but its value is what `eval` would round that to.

template <class X, class T = Number<dtype_of<TotalType<typename ExpressionOf<X&>::element_type>>>>
auto mark_zeros(X& x) {
  constexpr double limit = std::is_same_v<T, ComputeType<T>> ? 0 : FormatOf<T>::underflow;
  return combine(op::IsZero{limit}, x);
}

template <class X, class T = Number<dtype_of<TotalType<typename ExpressionOf<X&>::element_type>>>>
auto mark_non_finite(X& x) {
  constexpr double limit = std::is_same_v<T, ComputeType<T>> ? inf : FormatOf<T>::overflow;
  return combine(op::IsNonFinite{limit}, x);
}

}  // namespace detail

/// A view, a tensor, an expression, or a plain buffer, which counts as replicated.
template <class X>
concept Reducible = TensorLike<X> || PlainBuffer<X>;

/// Returns the sum of all elements of `x`, each counted once, and the same on all ranks. It is taken in double. The
/// result is a float, or a double for f64, integers and bools, unless `Real` names a type.
/// Collective over the ranks of one stage. Throws `Error` on all of them if an operand is invalid, if their calls
/// differ, or if replicas do.
template <class Real = void, AnyMesh M, Reducible X>
[[nodiscard]] auto sum(const M& mesh, X&& x) {
  return static_cast<detail::NumberFor<Real, X&>>(detail::reduce_whole<detail::op::Add>(mesh, "sum", x).value);
}

/// Returns the mean of the elements of `x`, or NaN if there are none. It communicates and throws as `sum` does.
template <class Real = void, AnyMesh M, Reducible X>
[[nodiscard]] auto mean(const M& mesh, X&& x) {
  const detail::Total total = detail::reduce_whole<detail::op::Add>(mesh, "mean", x);
  return static_cast<detail::NumberFor<Real, X&>>(total.value / total.count);
}

/// Returns the largest element of `x`, or NaN if any is NaN. It communicates and throws as `sum` does, and also throws
/// `Error` if there are no elements.
template <class Real = void, AnyMesh M, Reducible X>
[[nodiscard]] auto max(const M& mesh, X&& x) {
  return detail::extreme<detail::op::Maximum, Real>(mesh, "max", x);
}

/// Returns the smallest element of `x`, and is otherwise like `max`.
template <class Real = void, AnyMesh M, Reducible X>
[[nodiscard]] auto min(const M& mesh, X&& x) {
  return detail::extreme<detail::op::Minimum, Real>(mesh, "min", x);
}

/// Returns the sum of the elementwise products of `a` and `b`. It communicates and throws as `sum` does.
template <class Real = void, AnyMesh M, Reducible A, Reducible B>
[[nodiscard]] auto dot(const M& mesh, A&& a, B&& b) {
  const auto products = detail::combine(detail::op::Multiply{}, a, b);
  return static_cast<detail::NumberFor<Real, decltype((products))>>(
      detail::reduce_whole<detail::op::Add>(mesh, "dot", products).value);
}

/// Returns the sum of squared deviations from the mean, divided by the number of elements minus `correction`. It takes
/// two collective sums, so a large mean costs no accuracy. It throws as `sum` does, and for a negative `correction`.
template <class Real = void, AnyMesh M, Reducible X>
[[nodiscard]] auto variance(const M& mesh, X&& x, int correction = 1) {
  const detail::Total total = detail::reduce_whole<detail::op::Add>(mesh, "variance", x, {.correction = correction});
  if (correction < 0) detail::fail({"variance: the correction must be 0 or more, but is ", correction});
  const auto deviations = square(detail::combine(detail::op::Subtract{}, x, total.value / total.count));
  const double squares = detail::reduce_whole<detail::op::Add>(mesh, "variance", deviations).value;
  return static_cast<detail::NumberFor<Real, X&>>(squares / detail::larger(0.0, total.count - correction));
}

/// Returns how many elements are zero, after rounding as `eval` would. It communicates and throws as `sum` does.
template <AnyMesh M, Reducible X>
[[nodiscard]] std::int64_t count_zeros(const M& mesh, X&& x) {
  using C = detail::NumberFor<void, X&>;
  return static_cast<std::int64_t>(
      detail::reduce_whole<detail::op::Add, C>(mesh, "count_zeros", detail::mark_zeros(x)).value);
}

/// Returns how many elements are infinite or NaN, after rounding as `eval` would. It communicates and throws as `sum`
/// does, but replicas may differ: one such element in any copy makes the result positive.
template <AnyMesh M, Reducible X>
[[nodiscard]] std::int64_t count_non_finite(const M& mesh, X&& x) {
  using C = detail::NumberFor<void, X&>;
  const auto marks = detail::mark_non_finite(x);
  return static_cast<std::int64_t>(
      detail::reduce_whole<detail::op::Add, C>(mesh, "count_non_finite", marks, {.counts_non_finite = true}).value);
}

/// Returns the p-norm of `x`, for p > 0 or `inf`. It is as exact as `grad_norm` and throws as that does, but is
/// collective only within a stage.
template <class Real = void, AnyMesh M, class X>
  requires(AnyTensor<X> || PlainBuffer<X>)
[[nodiscard]] auto norm(const M& mesh, X&& x, const double& p = 2) {
  using Result = detail::NumberFor<Real, X&>;
  detail::require_elements<Element<typename detail::ExpressionOf<X&>::element_type>>();
  detail::require_reachable<M, X&>();
  detail::NormCall call = detail::norm_call<Result>({.p = p});
  call.operation = "norm";
  return detail::collectively(mesh, call.operation, [&](detail::CollectiveCall& ranks) {
    detail::GradTable& table = ranks.state.scratch.get<detail::GradTable>();
    table.build({&ranks.grid, &ranks.state, true},
                [&](detail::GradList& list) { detail::GradListBuilder{list, {.is_gradient = false}}.add(x); });
    return detail::result_of<Result>(detail::take_norm({call, table, &ranks.channel(), &ranks.state})).norm;
  });
}

}  // namespace shardwise
