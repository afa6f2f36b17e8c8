// Sending tokens' rows to their experts' ranks and combining the results, with the gradients of both.
//
// Each call is collective over the ranks of one stage. It throws `Error` on all of them, before any row moves, if their
// routings differ or if a tensor does not fit the routing. Placements of the columns pass through.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "../math/indexing.hpp"
#include "routing.hpp"

namespace shardwise {

/// This is what `combine_rows_backward` returns.
template <class Rows, class Gates>
struct CombineGradients {
  /// The gradient of the routed rows has the element type and placements of `d_out`.
  Rows d_rows;
  /// The gradient of the gates is float (double for f64), and is `Partial` along each axis that splits the rows'
  /// columns or on which the rows are `Partial`.
  Gates d_gates;
};

namespace detail {

/// Moves rows along a routing. `T` is their element type.
template <class Device, class T>
class RowExchange {
 public:
  /// It allocates, so it is made before the ranks agree.
  RowExchange(MeshState& state, const RoutingPlan& plan, std::int64_t width, CudaStream stream)
      : state_(state), plan_(plan), width_(width), context_{state.cores, stream} {
    const std::size_t bytes = plan.leaving.size() * width * sizeof(T);
    // On the host, touching fresh memory would take longer than the exchange.
    if (std::is_same_v<Device, Cpu> && bytes <= state.scratch_limit) {
      buffer_ = {state.root().scratch.get<Scratch>().bytes.resize(bytes), width};
    } else {
      buffer_ = {(storage_ = Local<Device>::allocate(bytes, stream)).get(), width};
    }
  }

  /// Fills the dense `routed` rows. `from` has one row for every `choices_per_row` choices.
  void send(const RowBlock& from, std::int64_t choices_per_row, void* routed) const {
    const auto copy = [&](IndexList choices, const RowBlock& to, const std::int64_t* targets) {
      for (std::int64_t& choice : choices) choice /= choices_per_row;
      const ListOn<Device> sources(choices, context_.stream);
      const auto count = static_cast<std::int64_t>(choices.size());
      RowKernels<Device>::template copy<T>(
          {.to = to, .from = from, .count = count, .width = width_, .targets = targets, .sources = sources.data()},
          context_);
    };
    copy(plan_.leaving, buffer_, nullptr);
    copy(plan_.staying, {routed, width_}, ListOn<Device>(plan_.rows_of_staying, context_.stream).data());
    exchange(plan_.in_buffer, buffer_.data, plan_.in_rows, routed);
  }

  /// Fills the dense rows `to` with the sums of the dense `routed` rows of every `choices_per_row` choices, in order.
  /// `factors` has a number for each choice, or is null.
  void collect(void* routed, std::int64_t choices_per_row, const ComputeType<T>* factors, void* to,
               std::int64_t rows) const {
    exchange(plan_.in_rows, routed, plan_.in_buffer, buffer_.data);
    const ListOn<Device> places(plan_.places, context_.stream);
    RowKernels<Device>::template sum<T, T>({.to = {to, width_},
                                            .from = {routed, width_},
                                            .count = rows,
                                            .width = width_,
                                            .sources = places.data(),
                                            .other = buffer_,
                                            .terms = choices_per_row,
                                            .factors = factors},
                                           context_);
  }

 private:
  struct Scratch {
    Array<std::byte> bytes;
  };

  template <class Message>
  std::vector<Message> messages(const Channel& channel, const std::vector<RowMessage>& list, void* rows) const {
    std::vector<Message> result;
    for (const RowMessage& message : list) {
      auto* start = reinterpret_cast<std::byte*>(static_cast<T*>(rows) + message.first * width_);
      const std::size_t bytes = message.count * width_ * sizeof(T);
      for (std::size_t at = 0; at < bytes; at += channel.round_bytes())
        result.push_back({channel.member(message.peer), start + at, smaller(bytes - at, channel.round_bytes())});
    }
    return result;
  }

  void exchange(const std::vector<RowMessage>& sent, void* from, const std::vector<RowMessage>& received,
                void* to) const {
    CudaChannel* cuda = std::is_same_v<Device, Cuda> ? state_.cuda.get() : nullptr;
    Channel& channel = cuda != nullptr ? *cuda : state_.for_host_bytes();
    if (sent.empty() && received.empty()) return;
    if (cuda != nullptr) Local<Device>::order(context_.stream, cuda->stream());
    channel.exchange(messages<Send>(channel, sent, from), messages<Receive>(channel, received, to));
    if (cuda != nullptr) Local<Device>::order(cuda->stream(), context_.stream);
  }

  MeshState& state_;
  const RoutingPlan& plan_;
  std::int64_t width_;
  ExecContext context_;
  RowBlock buffer_;
  Storage storage_;
};

template <class M, class L, class... X>
constexpr bool require_routed() {
  if constexpr (require_matrices<X...>() && (require_on_mesh<M, X>() && ...) && require_together<const X&...>()) {
    return require_aligned<(std::is_same_v<RowLayout<X>, L> && ...)>() &&
           require_spanned<(split_axes_of<L> & M::outer_axes) == 0>() &&
           require_linear<(LayoutSpec::of<typename X::layout>().pends_linearly() && ...)>();
  }
  return false;
}

/// Returns an uninitialised tensor with the rows that `rows` divides. If it is a matrix, it has `columns` columns,
/// which are divided as in `like`.
template <class Result>
Result allocate_rows(const Division& rows, const ViewData& like, std::int64_t columns) {
  const auto extents = shape(rows.bounds.back(), columns);
  return allocate<Result>({like.grid, Result::layout::placements, std::span(extents).first(Result::dims),
                           dtype_of<typename Result::element_type>, no_options, like.divisions.with(rows, like.grid)},
                          like.memory.stream);
}

inline void require_gates_of(const RoutingPlan& plan, const ViewData& gates) {
  require_rows_of(plan, gates, false);
  if (gates.shape[1] != plan.choices_per_token)
    fail({"the gates ", label_of(gates), " should have a column for each of a token's ", plan.choices_per_token,
          " experts"});
}

/// A dense copy of the gates, in the type of the sums, which is ready on the stream of `x`.
template <class X, class G>
auto gate_factors(const G& gates, const X& x) {
  require_linear<Reduced<const G&>>();
  require_whole<WholeAlong<G, 1>>();
  using Result = Tensor<RealOf<X>, 2, typename X::device, RowLayout<G>>;
  ViewData frame = frame_like(data_of(gates), Result::layout::placements);
  frame.retype(dtype_of<RealOf<X>>);
  auto factors = allocate<Result>(std::move(frame), data_of(x).memory.stream);
  assign(factors, gates);
  return factors;
}

// NOLINTBEGIN(bugprone-unchecked-optional-access): each agreement throws unless its optional values were made

/// `gates` is a null pointer for a plain sum.
template <class M, class X, class G>
auto sum_routed_rows(const M& mesh, const char* operation, const RoutingPlan& plan, const X& rows, const G& gates) {
  using Result = TensorLikeOf<X>;
  const ViewData& data = data_of(rows);
  const ViewData* gate_data = nullptr;
  if constexpr (AnyTensor<G>) gate_data = &data_of(gates);
  return collectively(mesh, operation, [&](CollectiveCall& call) {
    std::optional<Result> result;
    std::optional<Result> dense;
    std::optional<Tensor<RealOf<X>, 2, typename X::device, RowLayout<X>>> factors;
    std::optional<RowExchange<typename X::device, NumberOf<X>>> exchange;
    agree_on_operands(call, {{"routing", plan.id}}, {&data, gate_data}, [&] {
      require_rows_of(plan, data, true);
      if constexpr (AnyTensor<G>) {
        require_gates_of(plan, *gate_data);
        factors.emplace(gate_factors(gates, rows));
      }
      if (data.strided) dense.emplace(eval(rows));
      result.emplace(allocate_rows<Result>(plan.tokens, data, data.shape[1]));
      exchange.emplace(call.state, plan, data.local.extent[1], data.memory.stream);
    });
    exchange->collect(dense ? dense->data() : data.memory.data, plan.choices_per_token,
                      factors ? factors->data() : nullptr, result->data(), result->local_shape()[0]);
    return std::move(*result);
  });
}

}  // namespace detail

/// Returns a copy of each row of `x` [tokens, width] for each expert that its token chose, on that expert's rank. There
/// is no padding: the result is sharded with the extents that `routing` gives it. A rank's rows are grouped by expert,
/// and within a group are in the tokens' order. Any matrix with a row for each token may be sent, so it cannot tell if
/// `routing` was made for another batch of the same size. It is collective over the ranks of one stage, and throws
/// `Error` on all of them if their routings differ, or if a tensor does not fit the routing.
template <AnyMesh M, class Axis, class L, AnyTensor X>
[[nodiscard]] auto dispatch_rows(const M& mesh, const Routing<Axis, L>& routing, const X& x) {
  if constexpr (detail::require_routed<M, L, X>()) {
    using Result = detail::TensorLikeOf<X>;
    const detail::RoutingPlan& plan = plan_of(routing);
    const detail::ViewData& data = data_of(x);
    return detail::collectively(mesh, "dispatch_rows", [&](detail::CollectiveCall& call) {
      std::optional<Result> result;
      std::optional<detail::RowExchange<typename X::device, detail::NumberOf<X>>> exchange;
      detail::agree_on_operands(call, {{"routing", plan.id}}, {&data}, [&] {
        detail::require_rows_of(plan, data, false);
        result.emplace(detail::allocate_rows<Result>(plan.rows, data, data.shape[1]));
        exchange.emplace(call.state, plan, data.local.extent[1], data.memory.stream);
      });
      exchange->send(detail::rows_along(data, 0), plan.choices_per_token, result->data());
      return std::move(*result);
    });
  }
}

/// Returns the gradient of the input of `dispatch_rows`, given `d_rows`, the gradient of its result. For each token,
/// that is the sum of its rows of `d_rows`. It is collective over the ranks of one stage, and throws `Error` on all of
/// them if their routings differ, or if a tensor does not fit the routing.
template <AnyMesh M, class Axis, class L, AnyTensor D>
[[nodiscard]] auto dispatch_rows_backward(const M& mesh, const Routing<Axis, L>& routing, const D& d_rows) {
  if constexpr (detail::require_routed<M, L, D>())
    return detail::sum_routed_rows(mesh, "dispatch_rows_backward", plan_of(routing), d_rows, nullptr);
}

/// Returns, for each token, the sum of its experts' `rows` times their `gates`. `rows` is computed from what
/// `dispatch_rows` returned for `routing`, and `gates` has the shape of the choices. The terms are added in the order
/// of the choices, in float (double for f64), so the layout does not change the result. It is collective over the ranks
/// of one stage, and throws `Error` on all of them if their routings differ, or if a tensor does not fit the routing.
template <AnyMesh M, class Axis, class L, AnyTensor X, AnyTensor G>
[[nodiscard]] auto combine_rows(const M& mesh, const Routing<Axis, L>& routing, const X& rows, const G& gates) {
  if constexpr (detail::require_routed<M, L, X, G>())
    return detail::sum_routed_rows(mesh, "combine_rows", plan_of(routing), rows, gates);
}

/// Returns the gradients of the `rows` and the `gates` of `combine_rows`, given `d_out`, the gradient of its result. It
/// takes nothing from the forward call, so it cannot tell if that call had other values in `rows` or `gates`. It is
/// collective over the ranks of one stage, and throws `Error` on all of them if their routings differ, or if a tensor
/// does not fit the routing.
template <AnyMesh M, class Axis, class L, AnyTensor X, AnyTensor G, AnyTensor D>
[[nodiscard]] auto combine_rows_backward(const M& mesh, const Routing<Axis, L>& routing, const X& rows, const G& gates,
                                         const D& d_out) {
  if constexpr (detail::require_routed<M, L, X, G, D>()) {
    using Device = typename D::device;
    using Real = detail::RealOf<D>;
    const detail::RoutingPlan& plan = plan_of(routing);
    const detail::ViewData& data = data_of(d_out);
    return detail::collectively(mesh, "combine_rows_backward", [&](detail::CollectiveCall& call) {
      std::optional<detail::TensorLikeOf<D>> d_rows;
      std::optional<detail::RowExchange<Device, detail::NumberOf<D>>> of_rows;
      detail::agree_on_operands(call, {{"routing", plan.id}}, {&data_of(rows), &data_of(gates), &data}, [&] {
        detail::require_rows_of(plan, data_of(rows), true);
        detail::require_gates_of(plan, data_of(gates));
        detail::require_rows_of(plan, data, false);
        d_rows.emplace(detail::allocate_rows<detail::TensorLikeOf<D>>(plan.rows, data, data.shape[1]));
        detail::require_same_shape(data_of(rows), data_of(*d_rows));
        of_rows.emplace(call.state, plan, data.local.extent[1], data.memory.stream);
      });
      // The gates go to the experts' ranks and their gradients come back, which is less than the rows would be.
      of_rows->send(detail::rows_along(data, 0), plan.choices_per_token, d_rows->data());
      auto dots = detail::reduce_along<1, detail::op::Add, Real, Real>(*d_rows * rows);
      auto factors = detail::gate_factors(gates, d_out);
      auto routed_factors = detail::allocate_for_rows<detail::RowValues<D>>(data_of(*d_rows));
      auto d_gates = detail::allocate_rows<Tensor<Real, 2, Device, typename decltype(dots)::layout>>(
          plan.tokens, data_of(dots), plan.choices_per_token);
      const detail::RowExchange<Device, Real> of_gates(call.state, plan, 1, data.memory.stream);
      of_gates.send({factors.data(), 1}, 1, routed_factors.data());
      of_gates.collect(dots.data(), 1, nullptr, d_gates.data(), static_cast<std::int64_t>(plan.places.size()));
      *d_rows *= unsqueeze<1>(routed_factors);
      return CombineGradients<detail::TensorLikeOf<D>, decltype(d_gates)>{std::move(*d_rows), std::move(d_gates)};
    });
  }
}

// NOLINTEND(bugprone-unchecked-optional-access)

}  // namespace shardwise
