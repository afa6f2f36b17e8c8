// Mesh axes as types, and the part of a mesh that answers questions about them.
#pragma once

#include <string_view>
#include <type_traits>

#include "factory.hpp"
#include "grid.hpp"

namespace shardwise {

/// Marks a pipeline axis: its stages hold different tensors.
template <class Axis>
struct Stages {};

namespace detail {

template <class A>
struct AxisTraits {
  using tag = A;
  static constexpr bool is_stages = false;
};

template <class A>
struct AxisTraits<Stages<A>> {
  using tag = A;
  static constexpr bool is_stages = true;
};

template <class A>
using AxisTag = typename AxisTraits<A>::tag;

template <class T, class... Others>
inline constexpr int occurrences = (0 + ... + (std::is_same_v<T, Others> ? 1 : 0));

constexpr int first_true(std::initializer_list<bool> flags) {
  int index = 0;
  for (const bool flag : flags) {
    if (flag) return index;
    ++index;
  }
  return -1;
}

/// A type's name without its namespaces, read from the compiler's spelling of this function.
template <class T>
constexpr std::string_view short_name() {
  std::string_view name = __PRETTY_FUNCTION__;
  name.remove_prefix(name.find("T = ") + 4);
  name = name.substr(0, name.find_first_of(";]"));
  const auto scope = name.ends_with('>') ? std::string_view::npos : name.rfind("::");
  return scope == std::string_view::npos ? name : name.substr(scope + 2);
}

}  // namespace detail

/// The axes of a mesh, slowest first. Each is a tag type of the user's, or `Stages` of one.
template <class... A>
struct Axes {
  /// The number of axes.
  static constexpr int count = sizeof...(A);
  /// The index of the `Stages` axis, or -1 if there is none.
  static constexpr int stage_axis = detail::first_true({detail::AxisTraits<A>::is_stages...});
  /// How many of the axes are `Stages`.
  static constexpr int stage_axis_count = (0 + ... + (detail::AxisTraits<A>::is_stages ? 1 : 0));
  /// Whether each axis has a tag type of its own.
  static constexpr bool distinct = ((detail::occurrences<detail::AxisTag<A>, detail::AxisTag<A>...> == 1) && ...);

  /// The index of `Axis` among these axes, or -1 if it is not one of them.
  template <class Axis>
  static constexpr int index_of = detail::first_true({std::is_same_v<detail::AxisTag<Axis>, detail::AxisTag<A>>...});
};

/// `Axis` is one of `MeshAxes`.
template <class Axis, class MeshAxes>
concept AxisOf = (MeshAxes::template index_of<Axis> >= 0);

/// No tag type appears twice in `MeshAxes`.
template <class MeshAxes>
concept DistinctAxes = MeshAxes::distinct;

/// At most one of `MeshAxes` is a `Stages` axis.
template <class MeshAxes>
concept AtMostOneStagesAxis = (MeshAxes::stage_axis_count <= 1);

/// There are at most `max_axes` axes in `MeshAxes`.
template <class MeshAxes>
concept FewEnoughAxes = (MeshAxes::count <= max_axes);

namespace detail {

template <class MeshAxes, class... Axis>
constexpr bool require_axes_of() {
  static_assert((AxisOf<Axis, MeshAxes> && ...),
                "shardwise: this axis is not in the mesh; name one of the mesh's axes, or add it in make_mesh.");
  return (AxisOf<Axis, MeshAxes> && ...);
}

}  // namespace detail

/// The arrangement of a mesh's ranks, without its back ends. It is the base of `Mesh`, and all that `view` needs.
template <class MeshAxes>
class Topology {
  static_assert(DistinctAxes<MeshAxes>, "shardwise: a mesh axis is used twice; give each axis its own tag type.");
  static_assert(AtMostOneStagesAxis<MeshAxes>, "shardwise: a mesh has one Stages axis at most; merge them into one.");
  static_assert(FewEnoughAxes<MeshAxes>, "shardwise: a mesh has 8 axes at most; merge some and use reshape.");

 public:
  /// The mesh's `Axes`.
  using axes = MeshAxes;

  /// Returns this rank's number in the whole mesh, from 0.
  [[nodiscard]] int rank() const { return grid_.rank; }
  /// Returns the number of ranks in the whole mesh.
  [[nodiscard]] int size() const { return grid_.size; }

  /// Returns this rank's position along `Axis`, from 0, as in `mesh.coord(dp{})`.
  template <class Axis>
  [[nodiscard]] auto coord(Axis /*axis*/) const {
    return along<Axis>(grid_.coord);
  }

  /// Returns the number of ranks along `Axis`, as in `mesh.size(dp{})`.
  template <class Axis>
  [[nodiscard]] auto size(Axis /*axis*/) const {
    return along<Axis>(grid_.extent);
  }

  friend const detail::Grid& grid_of(const Topology& topology) { return topology.grid_; }

 protected:
  friend detail::Factory;

  /// Copies an arrangement that the library has checked.
  explicit Topology(const detail::Grid& grid) : grid_(grid) {}
  /// Records the number from `Mesh::set_threads`, for views that are made later.
  void choose_threads(int threads) { grid_.cores.chosen = threads; }

 private:
  template <class Axis>
  static auto along(const std::array<int, max_axes>& values) {
    return values[detail::require_axes_of<MeshAxes, Axis>() ? MeshAxes::template index_of<Axis> : 0];
  }

  detail::Grid grid_;
};

}  // namespace shardwise
