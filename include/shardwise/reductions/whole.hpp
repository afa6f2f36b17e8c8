// Reductions of a whole tensor to a number. Each is collective over the ranks of one stage, counts each element
// once, and gives all of them the same result. Sums are taken in double.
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
using AccumulatorOf = std::conditional_t<std::is_same_v<Op, op::Add>, double, ComputeType<typename E::element_type>>;

/// `Real`, or if that is void, the type that the tensor is computed in.
template <class Real, class X>
using NumberFor = std::conditional_t<std::is_void_v<Real>, ComputeType<typename ExpressionOf<X>::element_type>, Real>;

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
  require_kernels<typename E::device>();
  return collectively(mesh, operation, [&](CollectiveCall& call) {
    const Binding bound{expression};
    const auto prepare = [&] {
      Outline outline;
      bound.include_in(outline);
      for (std::size_t i = 0; i != bound.operands.size(); ++i) {
        call.add(*bound.operands[i], static_cast<int>(i));
      }
      const Grid& grid = outline.on_mesh != nullptr ? outline.grid() : call.grid;
      ViewData frame(grid, L::placements, {outline.shape.data(), outline.shape.data() + E::dims}, DType::f32,
                     no_options);
      const std::int64_t count = std::exchange(frame.count, 0);  // it has no memory to check
      call.add_copy(frame, static_cast<int>(bound.operands.size()));
      call.check();
      if (!call.sound()) return;
      call.share("operations or numbers in its expression", hash_of_formula(expression.formula),
                 frame.ragged | frame.partial, grid);
      const double terms = ranks_along(grid, frame.partial);
      const double part = reduce_locally<Op, std::conditional_t<std::is_void_v<C>, AccumulatorOf<Op, E>, C>>(
          bound, frame, {call.state.cores, outline.context().stream}, call.state);
      const std::int64_t counted =
          index_along(grid, frame.partial, grid.coord) != 0 ? 0 : (options.count < 0 ? count : options.count);
      CopyTotals<Op>::fill(
          call.numbers(), frame.pending_op == Reduction::avg ? part / terms : part, static_cast<double>(counted),
          call.ranks_with_same(frame.sharded | frame.ragged | frame.partial, grid), count == 0, options);
    };
    call.agree({{"correction", options.correction}}, prepare, CopyTotals<Op>::add);
    return CopyTotals<Op>::conclude(call.numbers(), operation);
  });
}

template <class Op, class Real, class M, class X>
auto extreme(const M& mesh, const char* operation, X&& x) {
  const Total total = reduce_whole<Op>(mesh, operation, std::forward<X>(x));
  if (total.count == 0) fail({operation, ": the tensor has no elements"});
  return static_cast<NumberFor<Real, X>>(total.value);
}

// An expression of 16-bit elements is computed in float, but its value is what `eval` would round that to.

template <class X, class T = Number<dtype_of<typename ExpressionOf<X&>::element_type>>>
auto mark_zeros(X& x) {
  constexpr double limit = std::is_same_v<T, ComputeType<T>> ? 0 : FormatOf<T>::underflow;
  return combine(op::IsZero{limit}, x);
}

template <class X, class T = Number<dtype_of<typename ExpressionOf<X&>::element_type>>>
auto mark_non_finite(X& x) {
  constexpr double limit = std::is_same_v<T, ComputeType<T>> ? inf : FormatOf<T>::overflow;
  return combine(op::IsNonFinite{limit}, x);
}

template <class X>
concept Reducible = TensorLike<X> || PlainBuffer<X>;

}  // namespace detail

/// The result is a float, or a double for f64, unless `Real` names one. An expression is reduced in the same pass.
template <class Real = void, AnyMesh M, detail::Reducible X>
[[nodiscard]] auto sum(const M& mesh, X&& x) {
  return static_cast<detail::NumberFor<Real, X&>>(detail::reduce_whole<detail::op::Add>(mesh, "sum", x).value);
}

/// NaN if there are no elements.
template <class Real = void, AnyMesh M, detail::Reducible X>
[[nodiscard]] auto mean(const M& mesh, X&& x) {
  const detail::Total total = detail::reduce_whole<detail::op::Add>(mesh, "mean", x);
  return static_cast<detail::NumberFor<Real, X&>>(total.value / total.count);
}

/// NaN if any element is. Throws `Error` if there are none.
template <class Real = void, AnyMesh M, detail::Reducible X>
[[nodiscard]] auto max(const M& mesh, X&& x) {
  return detail::extreme<detail::op::Maximum, Real>(mesh, "max", x);
}

template <class Real = void, AnyMesh M, detail::Reducible X>
[[nodiscard]] auto min(const M& mesh, X&& x) {
  return detail::extreme<detail::op::Minimum, Real>(mesh, "min", x);
}

/// The sum of the elementwise products.
template <class Real = void, AnyMesh M, detail::Reducible A, detail::Reducible B>
[[nodiscard]] auto dot(const M& mesh, A&& a, B&& b) {
  const auto products = detail::combine(detail::op::Multiply{}, a, b);
  return static_cast<detail::NumberFor<Real, decltype((products))>>(
      detail::reduce_whole<detail::op::Add>(mesh, "dot", products).value);
}

/// Divides by n - correction. It takes two passes, so a large mean costs no accuracy.
template <class Real = void, AnyMesh M, detail::Reducible X>
[[nodiscard]] auto variance(const M& mesh, X&& x, int correction = 1) {
  const detail::Total total = detail::reduce_whole<detail::op::Add>(mesh, "variance", x, {.correction = correction});
  if (correction < 0) detail::fail({"variance: the correction must be 0 or more, but is ", correction});
  const auto deviations = square(detail::combine(detail::op::Subtract{}, x, total.value / total.count));
  const double squares = detail::reduce_whole<detail::op::Add>(mesh, "variance", deviations).value;
  return static_cast<detail::NumberFor<Real, X&>>(squares / detail::larger(0.0, total.count - correction));
}

template <AnyMesh M, detail::Reducible X>
[[nodiscard]] std::int64_t count_zeros(const M& mesh, X&& x) {
  using C = detail::NumberFor<void, X&>;
  return static_cast<std::int64_t>(
      detail::reduce_whole<detail::op::Add, C>(mesh, "count_zeros", detail::mark_zeros(x)).value);
}

template <AnyMesh M, detail::Reducible X>
[[nodiscard]] std::int64_t count_non_finite(const M& mesh, X&& x) {
  using C = detail::NumberFor<void, X&>;
  return static_cast<std::int64_t>(detail::reduce_whole<detail::op::Add, C>(mesh, "count_non_finite",
                                                                            detail::mark_non_finite(x),
                                                                            {.counts_non_finite = true})
                                       .value);
}

/// The p-norm of one tensor, as exact as `grad_norm`, but within a stage.
template <class Real = void, AnyMesh M, class X>
  requires(AnyTensor<X> || detail::PlainBuffer<X>)
[[nodiscard]] auto norm(const M& mesh, X&& x, const double& p = 2) {
  using Result = detail::NumberFor<Real, X&>;
  detail::require_routes<M, X&>();
  detail::Call call = detail::norm_call<Result>({.p = p});
  call.operation = "norm";
  return detail::collectively(mesh, call.operation, [&](detail::CollectiveCall& ranks) {
    detail::GradTable& table = ranks.state.scratch.get<detail::GradTable>();
    table.build({&ranks.grid, &ranks.state, true},
                [&](detail::GradList& list) { detail::Collector{list, {.is_gradient = false}}.add(x); });
    return detail::result_of<Result>(detail::take_norm({call, table, &ranks.channel(), &ranks.state})).norm;
  });
}

/// Every rank holds its whole value.
template <class X>
concept Readable = (detail::LayoutSpec::of<typename X::layout>().count == 0);

/// The value of a tensor with one element. It does not communicate; on CUDA it waits for the tensor's stream.
template <AnyTensor X>
[[nodiscard]] auto item(const X& x) {
  static_assert(Readable<X>,
                "shardwise: a pending or sharded value cannot be read as a number; call sw::all_reduce or "
                "sw::redistribute first.");
  using T = detail::Number<dtype_of<typename X::element_type>>;
  const detail::ViewData& data = data_of(x);
  detail::require_sound(data);
  if (data.count != 1) detail::fail({"item: ", detail::label_of(data), " should have one element"});
  T value;
  detail::Local<typename X::device>::copy_with_host(&value, data.memory.data, sizeof value, data.memory.stream);
  return static_cast<detail::ComputeType<T>>(value);
}

}  // namespace shardwise
