// The five placements: what the ranks along one mesh axis hold of a tensor.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "axes.hpp"
#include "error.hpp"

namespace shardwise {

/// The reduction that adds the ranks' values, for `Partial` and `over_ranks`.
struct Sum {};
/// The reduction that averages the ranks' values, for `Partial` and `over_ranks`.
struct Avg {};
/// The reduction that takes the largest of the ranks' values, for `Partial` and `over_ranks`.
struct Max {};
/// The reduction that takes the smallest of the ranks' values, for `Partial` and `over_ranks`.
struct Min {};

/// Each of the k ranks along `Axis` holds up to ceil(n / k) of the n indices of dimension `Dim`. Two shards of one
/// dimension nest in the order written.
template <int Dim, class Axis>
struct Shard {};

/// Every rank along `Axis` holds the same values. An axis that is not named is replicated.
template <class Axis>
struct Replicate {};

/// The tensor's value is the reduction `Op` of the local values along `Axis`, which has not been taken yet.
template <class Axis, class Op = Sum>
struct Partial {};

/// The ranks along `Axis` hold different elements, in any amounts.
template <class Axis>
struct Ragged {};

/// The pipeline stages that `ViewOptions::stages` lists hold the same values. `Axis` must be the `Stages` axis.
template <class Axis>
struct Tied {};

namespace detail {

enum class PlacementKind : std::uint8_t { none, shard, replicate, partial, ragged, tied };

/// `Sum`, `Avg`, `Max` and `Min`, in that order.
enum class Reduction : std::uint8_t { sum, avg, max, min };

/// A placement as a value.
struct PlacementInfo {
  PlacementKind kind = PlacementKind::none;
  int dim = 0;
  Reduction op = Reduction::sum;
  int axis = -1;
  std::string_view axis_name{};
};

template <class Op>
inline constexpr auto reduction_of = static_cast<Reduction>(
    first_true({std::is_same_v<Op, Sum>, std::is_same_v<Op, Avg>, std::is_same_v<Op, Max>, std::is_same_v<Op, Min>}));

template <class Axis, PlacementKind Kind, int Dim = 0, class Op = Sum>
struct PlacementOn {
  using axis = Axis;

  template <class MeshAxes>
  static constexpr PlacementInfo info{Kind, Dim, reduction_of<Op>, MeshAxes::template index_of<Axis>,
                                      short_name<AxisTag<Axis>>()};
};

template <class P>
struct PlacementTraits {};
template <int Dim, class Axis>
struct PlacementTraits<Shard<Dim, Axis>> : PlacementOn<Axis, PlacementKind::shard, Dim> {};
template <class Axis>
struct PlacementTraits<Replicate<Axis>> : PlacementOn<Axis, PlacementKind::replicate> {};
template <class Axis, class Op>
  requires(occurrences<Op, Sum, Avg, Max, Min> == 1)
struct PlacementTraits<Partial<Axis, Op>> : PlacementOn<Axis, PlacementKind::partial, 0, Op> {};
template <class Axis>
struct PlacementTraits<Ragged<Axis>> : PlacementOn<Axis, PlacementKind::ragged> {};
template <class Axis>
struct PlacementTraits<Tied<Axis>> : PlacementOn<Axis, PlacementKind::tied> {};

/// For example "{Shard<0, dp>, Ragged<ep>}".
SHARDWISE_COLD inline std::string describe(std::span<const PlacementInfo> placements) {
  constexpr const char* kinds[] = {"", "Shard", "Replicate", "Partial", "Ragged", "Tied"};
  constexpr const char* ops[] = {"Sum", "Avg", "Max", "Min"};
  std::string out = "{";
  for (const PlacementInfo& placement : placements) {
    append(out, {out.size() > 1 ? ", " : "", kinds[static_cast<int>(placement.kind)], "<"});
    if (placement.kind == PlacementKind::shard) append(out, {placement.dim, ", "});
    out += placement.axis_name;
    if (placement.kind == PlacementKind::partial) append(out, {", ", ops[static_cast<int>(placement.op)]});
    out += '>';
  }
  return out += '}';
}

}  // namespace detail

/// A `Shard`, `Replicate`, `Partial`, `Ragged` or `Tied`.
template <class P>
concept Placement = requires { typename detail::PlacementTraits<P>::axis; };

}  // namespace shardwise
