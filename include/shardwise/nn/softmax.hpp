// Softmax along a dimension that may be sharded, and its gradient. Only two numbers for each row cross between ranks.
#pragma once

#include <type_traits>
#include <utility>

#include "../collectives/redistribute.hpp"
#include "../reductions/along.hpp"

namespace shardwise {
namespace detail {

/// Stands for the mesh where no rank is needed.
struct NoRanks {};

/// Runs `body(settled)` once the ranks agree on the values and the operands. `check(CollectiveCall*)` runs before that,
/// and gets null where no rank is needed. `settled(tensor)` takes a new tensor's pending reduction.
template <class M, class Check, class Body, class... X>
auto over_ranks(const M& mesh, const char* operation, std::initializer_list<NamedValue> values, Check check, Body body,
                const X&... operands) {
  const auto settle_with = [](auto reduce) {
    return [reduce]<class T>(T& tensor) {
      RetypedView<T, ReducedLayout<T>> view(retyped(data_of(tensor), ReducedLayout<T>::placements));
      if constexpr (!Reduced<T&>) reduce(tensor, view);
      return view;
    };
  };
  if constexpr (std::is_same_v<M, NoRanks>) {
    check(nullptr);
    return body(settle_with([](const auto& /*tensor*/, const auto& /*view*/) {}));
  } else {
    return collectively(mesh, operation, [&](CollectiveCall& call) {
      call.agree(values, [&] {
        int argument = 0;
        ((require_present(data_of(operands), call.grid), call.add(data_of(operands), argument++)), ...);
        call.check();
        check(&call);
      });
      return body(settle_with([&mesh]<class T, class V>(T& tensor, V& view) {
        require_on_mesh<M, T>();
        Move move{&data_of(tensor), &data_of(view)};
        run_moves(move_context<T, typename V::layout>(mesh), {&move, 1});
      }));
    });
  }
}

inline void require_same_shape(const ViewData& a, const ViewData& b) {
  if (a.shape != b.shape) fail({label_of(b), " should have the shape of ", label_of(a)});
}

template <class X>
using RealOf = ComputeType<std::remove_const_t<typename X::element_type>>;

/// Each row's largest element, and its sum of exp(x - largest). Calls `use(largest, sums)` with views of them.
template <int Dim, class Settle, class X, class Use>
auto with_row_statistics(Settle settled, const X& x, Use use) {
  auto local_peaks = reduce_along<Dim, op::Maximum, RealOf<X>>(x);
  const auto peaks = settled(local_peaks);
  auto local_sums = reduce_along<Dim, op::Add, RealOf<X>, RealOf<X>>(exp(x - unsqueeze<Dim>(peaks)));
  return use(peaks, settled(local_sums));
}

template <int Dim, class M, class X>
auto softmax(const M& mesh, const X& x) {
  const auto body = [&](auto settled) {
    return with_row_statistics<Dim>(settled, x, [&](const auto& peaks, const auto& sums) {
      assign(sums, 1 / sums);
      return cast<std::remove_const_t<typename X::element_type>>(exp(x - unsqueeze<Dim>(peaks)) * unsqueeze<Dim>(sums));
    });
  };
  return over_ranks(mesh, "softmax", {{"dimension", Dim}}, [](CollectiveCall* /*call*/) {}, body, x);
}

template <int Dim, class M, class Y, class D>
auto softmax_backward(const M& mesh, const Y& y, const D& d_y) {
  const auto body = [&](auto settled) {
    auto local_dots = reduce_along<Dim, op::Add, RealOf<Y>, RealOf<Y>>(y * d_y);
    return cast<std::remove_const_t<typename D::element_type>>(y * (d_y - unsqueeze<Dim>(settled(local_dots))));
  };
  return over_ranks(
      mesh, "softmax_backward", {{"dimension", Dim}},
      [&](CollectiveCall* /*call*/) { require_same_shape(data_of(y), data_of(d_y)); }, body, y, d_y);
}

}  // namespace detail

/// In the input's layout. Collective over the ranks of one stage.
template <int Dim, AnyMesh M, AnyTensor X>
[[nodiscard]] auto softmax(const M& mesh, const X& x) {
  return detail::softmax<Dim>(mesh, x);
}

/// The gradient of softmax's input, from its output `y` and that output's gradient. Collective.
template <int Dim, AnyMesh M, AnyTensor Y, AnyTensor D>
[[nodiscard]] auto softmax_backward(const M& mesh, const Y& y, const D& d_y) {
  return detail::softmax_backward<Dim>(mesh, y, d_y);
}

/// The same two along a dimension that is not sharded. They do not communicate.
template <int Dim, AnyTensor X>
[[nodiscard]] auto softmax(const X& x) {
  if constexpr (detail::require_whole<WholeAlong<X, Dim>>()) return detail::softmax<Dim>(detail::NoRanks{}, x);
}

template <int Dim, AnyTensor Y, AnyTensor D>
[[nodiscard]] auto softmax_backward(const Y& y, const D& d_y) {
  if constexpr (detail::require_whole<WholeAlong<Y, Dim> && WholeAlong<D, Dim>>()) {
    return detail::softmax_backward<Dim>(detail::NoRanks{}, y, d_y);
  }
}

}  // namespace shardwise
