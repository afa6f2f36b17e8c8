// Gradients whose element type, device and layout only run time knows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "../norm/run_call.hpp"

namespace shardwise {

/// Borrowed memory whose element type and device are known only at run time. `any_view` takes one.
struct AnyBuffer {
  void* data = nullptr;         ///< The first element.
  std::size_t count = 0;        ///< The number of elements.
  DType dtype = DType::f32;     ///< Their type.
  bool on_cuda = false;         ///< Whether a GPU works on them.
  CudaStream stream = nullptr;  ///< On CUDA, the stream on which the trainer uses them.
  bool read_only = false;       ///< Whether calls that write, such as a clip, must refuse them.
};

/// A placement that is known only at run time, as when a configuration file gives it.
struct AnyPlacement {
  /// The kinds of placement.
  enum Kind : std::uint8_t {
    shard = 1,  ///< As `Shard`.
    replicate,  ///< As `Replicate`.
    partial,    ///< As `Partial`.
    ragged,     ///< As `Ragged`.
    tied        ///< As `Tied`.
  };
  /// The reductions of a `partial` placement.
  enum Op : std::uint8_t {
    sum,  ///< As `Sum`.
    avg,  ///< As `Avg`.
    max,  ///< As `Max`.
    min   ///< As `Min`.
  };

  Kind kind;         ///< Which placement this is.
  std::string axis;  ///< The name of the axis's tag type, such as "dp".
  int dim = 0;       ///< For `shard`: the dimension that is split.
  Op op = sum;       ///< For `partial`: the reduction that is pending.
};

/// A whole tensor's shape and placements, for when they are known only at run time.
struct AnyLayout {
  /// The extents of the whole tensor. If it is empty, the local block is the whole.
  Int64List shape{};
  /// At most one placement for each axis. An axis that has none is replicated.
  std::vector<AnyPlacement> placements{};
  /// For `tied`: the stages that hold a copy.
  std::vector<int> stages{};
};

namespace detail {

/// Another library's memory, and the extents of the local block if that library knows them.
struct ForeignBlock {
  AnyBuffer buffer;
  std::span<const std::int64_t> extents{};
  bool has_extents = false;
  std::string problem{};
};

/// What a run-time view needs to know of its mesh.
struct AnyMeshInfo {
  const Grid& grid;
  std::span<const std::string_view> axes;
  bool serves_host;
  bool serves_cuda;
};

}  // namespace detail

/// A gradient whose element type, device and placements are known only at run time. `any_view` and `from_dlpack` make
/// one. The call that uses it checks, on all ranks, the rules that types would otherwise enforce.
class AnyView {
  friend detail::Factory;
  friend const detail::ViewData& data_of(const AnyView& view) { return view.data_; }
  friend void enable_for(const AnyView& view, detail::GradList& list) { view.enable_(list); }

  AnyView(detail::ViewData data, void (*enable)(detail::GradList&)) : data_(std::move(data)), enable_(enable) {}

  detail::ViewData data_;
  void (*enable_)(detail::GradList&);
};

namespace detail {

template <class... A>
std::span<const std::string_view> names_of(Axes<A...> /*axes*/) {
  static constexpr std::string_view names[] = {short_name<AxisTag<A>>()...};
  return names;
}

/// Returns the placements in canonical order. `problem` gets the first rule that they break.
inline std::vector<PlacementInfo> resolve(const std::vector<AnyPlacement>& given,
                                          std::span<const std::string_view> axes, int stage_axis, int dims,
                                          std::string& problem) {
  std::vector<PlacementInfo> placements;
  for (const AnyPlacement& p : given) {
    std::size_t axis = 0;
    while (axis < axes.size() && axes[axis] != p.axis) ++axis;
    if (axis == axes.size()) problem = text({"names the axis \"", p.axis, "\", which is not in the mesh"});
    if (p.kind < p.shard || p.kind > p.tied || p.op > p.min) problem = "has a placement of no known kind";
    if (!problem.empty()) return {};
    placements.push_back({static_cast<PlacementKind>(p.kind), p.kind == p.shard ? p.dim : 0,
                          static_cast<Reduction>(p.kind == p.partial ? p.op : p.sum), static_cast<int>(axis),
                          axes[axis]});
  }
  if (const unsigned faults = faults_of(placements, stage_axis, dims); faults != 0) {
    constexpr const char* rules[] = {"use an axis twice",      "shard a dimension that it lacks",
                                     "mix Partial operations", "replicate over stages; use tied",
                                     "split over stages",      "tie over an axis that is not Stages"};
    problem = text({"has the placements ", describe(placements), ", which ", rules[__builtin_ctz(faults)]});
    return {};
  }
  const Selection order = canonical_order(placements, stage_axis);
  std::vector<PlacementInfo> sorted(order.count);
  for (std::size_t i = 0; i < order.count; ++i) sorted[i] = placements[order.index[i]];
  return sorted;
}

inline ViewData describe_any(const Grid& grid, std::span<const std::string_view> axes, const ForeignBlock& found,
                             const AnyLayout& layout, ViewOptions options) {
  const AnyBuffer& buffer = found.buffer;
  const auto length = static_cast<std::int64_t>(buffer.count);
  std::span<const std::int64_t> shape = layout.shape;
  if (shape.empty()) shape = found.has_extents ? found.extents : std::span(&length, 1);
  std::string problem = found.problem;
  if (shape.size() > max_dims) problem = text({"has ", shape.size(), " dimensions, but the most is ", max_dims});
  const bool has_known_type = static_cast<int>(buffer.dtype) < dtype_count;
  if (!has_known_type && problem.empty()) problem = "has no known element type";
  if (buffer.dtype >= DType::i32 && buffer.dtype <= DType::boolean)
    problem = text({"holds ", name_of(buffer.dtype), ", but must be floating point"});
  const auto placements = std::make_shared<std::vector<PlacementInfo>>();
  if (problem.empty())
    *placements = resolve(layout.placements, axes, grid.stage_axis, static_cast<int>(shape.size()), problem);
  if (options.stages.empty() && problem.empty()) options.stages = layout.stages;
  const DType type = has_known_type ? buffer.dtype : DType::f64;
  ViewData view(grid, *placements, shape.first(smaller<std::size_t>(shape.size(), max_dims)), type, options);
  view.placements_owner = placements;
  if (!problem.empty()) {
    view.problem.clear();
    view.refuse({problem});
  }
  if (layout.shape.empty() && view.sharded != 0) view.refuse({"is sharded, so it needs the whole tensor's shape"});
  bool extents_fit = found.extents.size() == view.local_shape().size();
  for (std::size_t dim = 0; extents_fit && dim < found.extents.size(); ++dim)
    extents_fit = found.extents[dim] == view.local.extent[dim];
  if (found.has_extents && !extents_fit && !view.absent)
    view.refuse({"should have the local block ", view.local_shape(), ", but has ", found.extents});
  view.bind({buffer.data, length, buffer.stream, type, buffer.on_cuda, buffer.read_only}, options);
  return view;
}

template <class Device>
auto enabler_for(DType type, bool pending) {
  return with_number(type, [pending](auto number) {
    return pending ? &enable<decltype(number), Device, true> : &enable<decltype(number), Device, false>;
  });
}

/// `Widest` is `Cuda` if the memory may be there.
template <class Widest>
AnyView make_any_view(const AnyMeshInfo& mesh, const ForeignBlock& found, const AnyLayout& layout,
                      ViewOptions options) {
  ViewData view = describe_any(mesh.grid, mesh.axes, found, layout, std::move(options));
  const bool on_cuda = view.memory.on_cuda;
  if (on_cuda && std::is_same_v<Widest, Cpu>)
    view.refuse({"is on CUDA; pass sw::Cuda as the template argument, in a .cu file"});
  if (on_cuda && view.partial != 0 && !mesh.serves_cuda)
    view.refuse({"is Partial on CUDA, which needs sw::Nccl in the mesh"});
  if (!on_cuda && view.partial != 0 && !mesh.serves_host)
    view.refuse({"is Partial on the host, which needs a host back end in the mesh"});
  const auto enable = (on_cuda ? enabler_for<Widest> : enabler_for<Cpu>)(view.memory.type, view.partial != 0);
  return Factory::make<AnyView>(std::move(view), enable);
}

template <class Widest, AnyMesh M>
AnyView make_any_view(const M& mesh, const ForeignBlock& found, const AnyLayout& layout, ViewOptions options) {
  const AnyMeshInfo info{grid_of(mesh), names_of(typename M::axes{}), Serves<M, Cpu>, Serves<M, Cuda>};
  return make_any_view<Widest>(info, found, layout, std::move(options));
}

/// Returns how many elements a buffer with these strides must have, or 0 if it is empty or the strides are impossible.
inline std::size_t reach_of(std::span<const std::int64_t> extents, std::span<const std::int64_t> strides) {
  Strides block{.dims = static_cast<int>(smaller<std::size_t>(extents.size(), max_dims))};
  std::int64_t dense = 1;
  for (int dim = block.dims - 1; dim >= 0; dense *= extents[dim--]) {
    if (extents[dim] <= 0 || extents[dim] > max_elements / dense) return 0;
    block.extent[dim] = extents[dim];
    block.stride[dim] = strides.empty() ? dense : strides[dim];
  }
  return static_cast<std::size_t>(larger<std::int64_t>(0, block.in_memory_order().reach()));
}

}  // namespace detail

/// Returns a view of `buffer` as this rank's block of the tensor that `layout` describes. `options` are as for `view`.
/// If the buffer may be on CUDA, call `any_view<sw::Cuda>` in a file that includes cuda.cuh.
/// It neither communicates nor throws `Error`: what does not fit is reported on all ranks by the call that uses it.
template <class Widest = Cpu, AnyMesh M>
[[nodiscard]] AnyView any_view(const M& mesh, const AnyBuffer& buffer, const AnyLayout& layout = {},
                               ViewOptions options = {}) {
  return detail::make_any_view<Widest>(mesh, {buffer}, layout, std::move(options));
}

}  // namespace shardwise
