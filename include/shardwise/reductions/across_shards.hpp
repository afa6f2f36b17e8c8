// What reductions over a sharded dimension share: their rule, agreeing on the call, and moving their small results.
#pragma once

#include <initializer_list>

#include "../collectives/move_rules.hpp"
#include "../core/function_ref.hpp"
#include "../math/views.hpp"

namespace shardwise::detail {

/// The rule for an operation that is not linear, along the dimension `Dim`.
template <int Dim, class X>
constexpr bool require_rows() {
  return require_dim<HasDim<X, Dim>>() && require_linear<LayoutSpec::of<typename X::layout>().partial_axes() == 0>();
}

/// Collective. Returns if all ranks pass the same `values` and a sound `operand`, and otherwise throws on all of them.
/// `prepare` runs before the ranks compare, so that what it throws reaches them all too.
inline void agree_on_operand(CollectiveCall& call, std::initializer_list<NamedValue> values, const ViewData& operand,
                             FunctionRef<void()> prepare = {}) {
  call.allows_outer_splits = true;
  call.agree(values, [&] {
    require_present(operand, call.grid);
    call.add(operand, 0);
    call.check();
    if (prepare) prepare();
  });
}

/// Writes the value of `source` to `target`, whose memory it may share. The ranks must have agreed on the call already.
template <class M, class Target, class Source>
void move_agreed(const M& mesh, const Target& target, const Source& source) {
  Move move{&data_of(source), &data_of(target)};
  run_moves(move_context<Source, typename Target::layout>(mesh), {&move, 1});
}

}  // namespace shardwise::detail
