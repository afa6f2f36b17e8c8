// The two collective steps that layers over a sharded dimension share: agreeing on a call, and reducing a row's terms.
#pragma once

#include <initializer_list>

#include "../collectives/redistribute.hpp"
#include "../core/function_ref.hpp"

namespace shardwise::detail {

/// Collective. Returns if all ranks pass the same `values` and sound `operands`, and otherwise throws on all of them.
/// `prepare` runs before the ranks compare, so that what it throws reaches them all too.
inline void agree_on_operands(CollectiveCall& call, std::initializer_list<NamedValue> values,
                              std::initializer_list<const ViewData*> operands, FunctionRef<void()> prepare = {}) {
  call.agree(values, [&] {
    int argument = 0;
    for (const ViewData* operand : operands) {
      require_present(*operand, call.grid);
      call.add(*operand, argument++);
    }
    call.check();
    if (prepare) prepare();
  });
}

/// All-reduces a tensor in place if it is `Partial`, and returns a view of it that is not. The ranks must have agreed
/// on the call already. `mesh` is a null pointer in a call that does not communicate.
template <class M, class T>
auto all_reduced(const M& mesh, T& tensor) {
  using Result = RetypedView<T, ReducedLayout<T>>;
  Result view(retyped(data_of(tensor), ReducedLayout<T>::placements));
  if constexpr (AnyMesh<M> && !Reduced<T&>) {
    require_on_mesh<M, T>();
    Move move{&data_of(tensor), &data_of(view)};
    run_moves(move_context<T, typename Result::layout>(mesh), {&move, 1});
  }
  return view;
}

}  // namespace shardwise::detail
