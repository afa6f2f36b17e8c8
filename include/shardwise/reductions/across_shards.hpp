// What reductions over a sharded dimension share: their rule, agreeing on the call, and moving their small results.
#pragma once

#include <initializer_list>
#include <type_traits>

#include "../collectives/move_rules.hpp"
#include "../core/function_ref.hpp"
#include "../math/views.hpp"

namespace shardwise::detail {

/// The rule for an operation that is not linear, along the dimension `Dim`.
template <int Dim, class X>
constexpr bool require_rows() {
  return require_dim<HasDim<X, Dim>>() && require_linear<LayoutSpec::of<typename X::layout>().partial_axes() == 0>();
}

/// Collective. Returns if all ranks pass the same `values` and sound `operands`, and otherwise throws on all of them.
/// `prepare` runs before the ranks compare, so that what it throws reaches them all too. Operands after the first may
/// be plain buffers, and null ones are left out.
inline void agree_on_operands(CollectiveCall& call, std::initializer_list<NamedValue> values,
                              std::initializer_list<const ViewData*> operands, FunctionRef<void()> prepare = {}) {
  call.allows_outer_splits = true;
  call.agree(values, [&] {
    int argument = 0;
    for (const ViewData* operand : operands) {
      if (operand == nullptr) continue;
      argument > 0 && operand->grid.axes == 0 ? require_sound(*operand) : require_present(*operand, call.grid);
      call.add(*operand, argument++);
    }
    call.check();
    if (prepare && call.sound()) prepare();
  });
}

/// Writes the value of `source` to `target`, whose memory it may share. The ranks must have agreed on the call already.
template <class M, class Target, class Source>
void move_agreed(const M& mesh, const Target& target, const Source& source) {
  Move move{&data_of(source), &data_of(target)};
  run_moves(move_context<Source, typename Target::layout>(mesh), {&move, 1});
}

/// All-reduces a tensor in place if it is `Partial`, and returns a view of it that is not. The ranks must have agreed
/// on the call already. `mesh` is a null pointer in a call that does not communicate.
template <class M, class T>
auto all_reduced(const M& mesh, T& tensor) {
  using Result = ViewUnder<T, ReducedLayout<T>>;
  auto view = Factory::make<Result>(local_view_under(data_of(tensor), ReducedLayout<T>::placements));
  if constexpr (AnyMesh<M> && !std::is_same_v<typename T::layout, ReducedLayout<T>>) {
    require_on_mesh<M, T>();
    move_agreed(mesh, view, tensor);
  }
  return view;
}

}  // namespace shardwise::detail
