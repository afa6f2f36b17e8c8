// Which collective takes a tensor from one layout to another.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "../core/layout_spec.hpp"
#include "mover.hpp"

namespace shardwise {

/// What `redistribute` does along one axis. `Plan` gives it at compile time.
enum class Step : std::uint8_t {
  none,           ///< No data moves between ranks.
  slice,          ///< Each rank keeps its part of a replicated tensor.
  all_gather,     ///< Each rank gets the shards of all.
  all_to_all,     ///< The ranks trade parts, to shard the tensor in another way.
  all_reduce,     ///< Each rank gets the whole result of a pending reduction.
  reduce_scatter  ///< Each rank gets one shard of that result.
};

namespace detail {

constexpr Step step_between(const LayoutSpec& from, const LayoutSpec& to, int axis) {
  using Kind = PlacementKind;
  const PlacementInfo a = from.on(axis);
  const PlacementInfo b = to.on(axis);
  if (a.kind == Kind::partial) {
    if (b.kind == Kind::partial && b.op == a.op) return Step::none;
    return b.kind == Kind::shard ? Step::reduce_scatter : Step::all_reduce;
  }
  if (a.kind != Kind::shard) return b.kind == Kind::shard ? Step::slice : Step::none;
  // A shard is one term of a sum whose other terms are zeros.
  if (b.kind != Kind::shard) return b.kind == Kind::partial && b.op == Reduction::sum ? Step::none : Step::all_gather;
  return a.dim == b.dim && from.nest(a.dim, axis) == to.nest(b.dim, axis) ? Step::none : Step::all_to_all;
}

template <class From, class To>
constexpr AxisMask axes_that_change() {
  const LayoutSpec from = LayoutSpec::of<From>();
  const LayoutSpec to = LayoutSpec::of<To>();
  AxisMask axes = 0;
  for (int axis = 0; axis < To::axes::count; ++axis) {
    if (step_between(from, to, axis) != Step::none || from.on(axis).kind != to.on(axis).kind) axes |= 1U << axis;
  }
  return axes;
}

/// The steps along all axes, as the mover needs them.
struct Route {
  AxisMask crossing = 0;  // blocks pass between ranks along these
  AxisMask reduced = 0;
  AxisMask replicated = 0;  // reduced, and then held by all
  AxisMask padded = 0;      // a shard becomes a term of a sum
  AxisMask first_only = 0;  // a whole value becomes a sum, so all but the first rank hold zeros

  static constexpr Route between(const LayoutSpec& from, const LayoutSpec& to, int axes) {
    Route route;
    for (int axis = 0; axis < axes; ++axis) {
      const Step step = step_between(from, to, axis);
      const PlacementKind source = from.on(axis).kind;
      const bool to_sum = to.on(axis).kind == PlacementKind::partial && to.on(axis).op == Reduction::sum;
      const AxisMask bit = 1U << axis;
      if (step == Step::all_gather || step == Step::all_to_all) route.crossing |= bit;
      if (step == Step::all_reduce || step == Step::reduce_scatter) route.reduced |= bit;
      if (step == Step::all_reduce) route.replicated |= bit;
      if (to_sum && source == PlacementKind::shard) route.padded |= bit;
      if (to_sum && (source == PlacementKind::replicate || step == Step::all_reduce)) route.first_only |= bit;
    }
    return route;
  }

  bool operator==(const Route&) const = default;
};

/// `root`, if not -1, is the one rank that is to get anything.
[[gnu::noinline]] inline void move_along(const Route& route, Mover& mover, std::span<Move> moves, int root = -1) {
  if (moves.empty()) return;
  const Grid& grid = moves[0].from->grid;
  for (const Move& move : moves) {
    if (route.padded != 0) mover.clear(*move.to);
  }
  // Past two ranks, an all-reduce moves less as a reduce-scatter and an all-gather. A native reduce-scatter must not
  // sum one element for two ranks, whose copies could then differ.
  const Method native = mover.native_sum(moves[0], {route.crossing, route.reduced, {}, {root}});
  const bool in_two_phases = native.native != nullptr ? !native.same_for_all : ranks_along(grid, route.replicated) > 2;
  const AxisMask shared = root < 0 && in_two_phases ? route.replicated : 0;
  mover.run(moves, {route.crossing, route.reduced, {}, {root, shared}});
  for (Move& move : moves) move.from = move.to;
  if (shared != 0) mover.run(moves, {.peers = shared, .from = {.split_axes = shared}});
  for (const Move& move : moves) {
    if (index_along(grid, route.first_only, grid.coord) != 0) mover.clear(*move.to);
  }
}

}  // namespace detail

/// What `redistribute` does along each axis to take the layout `From` to `To`. It is known at compile time, and
/// has nothing to do with `plan`, which returns a `PlannedMove`.
template <class From, class To>
struct Plan {
  /// The step along `Axis`.
  template <class Axis>
  static constexpr Step along = detail::step_between(detail::LayoutSpec::of<From>(), detail::LayoutSpec::of<To>(),
                                                     To::axes::template index_of<Axis>);

  /// Returns the steps as text, such as "dp: all-gather, tp: none".
  friend std::string to_string(Plan /*plan*/) {
    return []<class... A>(Axes<A...> /*axes*/) {
      constexpr const char* names[] = {"none", "slice", "all-gather", "all-to-all", "all-reduce", "reduce-scatter"};
      std::string out;
      (detail::append(out, {out.empty() ? "" : ", ", detail::short_name<detail::AxisTag<A>>(), ": ",
                            names[static_cast<int>(along<A>)]}),
       ...);
      return out;
    }(typename To::axes{});
  }

  /// Writes `to_string(plan)` to `stream`, and returns `stream`.
  template <class Stream>
  friend Stream& operator<<(Stream& stream, Plan plan) {
    stream << to_string(plan);
    return stream;
  }
};

/// The plan of `redistribute<P...>` for a tensor of type `X`.
template <class X, class... P>
using PlanFor = Plan<typename X::layout, LayoutOn<typename X::layout, X::dims, P...>>;

}  // namespace shardwise
