// Lines operands up with a result at run time: their shapes, their slices and their streams.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include "../core/layout_spec.hpp"
#include "../core/overlap.hpp"
#include "../core/tensor.hpp"
#include "../kernels/cpu/local.hpp"

namespace shardwise::detail {

template <class Device>
concept LocalKernelsIncluded = requires { Local<Device>::zero; };

template <class Device>
constexpr bool require_kernels() {
  static_assert(
      LocalKernelsIncluded<Device>,
      "shardwise: CUDA tensors need the kernels; include <shardwise/cuda.cuh> and compile this file with nvcc.");
  return LocalKernelsIncluded<Device>;
}

/// The type in which kernels see a tensor's elements.
template <class X>
using NumberOf = Number<dtype_of<typename X::element_type>>;

SHARDWISE_COLD inline std::string label_of(const ViewData& view) {
  return view.name.empty() ? view.description() : text({"\"", view.name, "\" (", view.description(), ")"});
}

inline void require_sound(const ViewData& view) {
  if (const char* defect = view.defect()) fail({"the tensor ", label_of(view), " ", defect});
  if (view.absent) fail({"the tensor ", label_of(view), " is tied between other stages than this one"});
}

/// For calls that use an element's index in the whole tensor along a dimension.
inline void require_in_order(const ViewData& view, int dim) {
  if (view.is_interleaved(dim)) fail({label_of(view), " ", has_interleaved_rows});
}

/// Throws unless the ranks hold the same indices of two dimensions, as far as the shorter list of axes cuts them.
SHARDWISE_COLD inline void require_divided_alike(const ViewData& finer, int finer_dim, const ViewData& other, int dim) {
  const Division a = finer.division_of(finer_dim);
  const Division b = other.division_of(dim);
  if (a.interleaving != b.interleaving || (a.is_interleaved() && a.axes != b.axes))
    fail({label_of(a.is_interleaved() ? finer : other), " ", has_interleaved_rows});
  if (a.routing != 0 && b.routing != 0 && a.routing != b.routing)
    fail({label_of(finer), " and ", label_of(other), " were sent to their experts by different routings"});
  if (a.bounds_under(finer.grid, b.axes) != b.bounds) {
    fail({"the ranks hold other parts of ", label_of(finer), " than of ", label_of(other),
          "; give both the same extents, or move one with sw::redistribute_into"});
  }
}

inline const ViewOptions no_options{};

/// The options that give a new layout the source's stages, if that layout is tied.
inline ViewOptions ties_of(const ViewData& source, std::span<const PlacementInfo> placements) {
  ViewOptions options;
  for (const PlacementInfo& placement : placements) {
    for (int stage = 0; placement.kind == PlacementKind::tied && stage < source.grid.stages; ++stage) {
      if (source.stages.contains(stage)) options.stages.push_back(stage);
    }
  }
  return options;
}

/// Whether this is a sound view of a tensor that is tied between other stages. Writing to it is then a no-op.
inline bool is_elsewhere(const ViewData& view) { return view.absent && view.problem.empty(); }

/// A result's shape and grid, gathered from its operands. Extents of 1 broadcast.
struct ResultShape {
  std::array<std::int64_t, max_dims> shape{1, 1, 1, 1, 1, 1, 1, 1};
  const ViewData* first = nullptr;
  const ViewData* on_mesh = nullptr;
  Divisions divisions{};

  [[gnu::noinline]] void include(const ViewData& view, const DimMap& map) {
    require_sound(view);
    if (first == nullptr) first = &view;
    if (view.grid.axes > 0 && on_mesh == nullptr) on_mesh = &view;
    if (view.grid.axes > 0 && !(view.grid == on_mesh->grid))
      fail({label_of(*on_mesh), " and ", label_of(view), " are on different meshes"});
    for (int dim = 0; dim < view.local.dims; ++dim) {
      std::int64_t& extent = shape[map[dim]];
      if (view.shape[dim] != 1 && extent != 1 && extent != view.shape[dim]) {
        fail({"dimension ", dim, " of ", label_of(view), " should have extent ", extent, ", to go with ",
              label_of(*first)});
      }
      if (view.shape[dim] != 1) extent = view.shape[dim];
    }
    for (std::size_t i = 0, end = 0; i < view.placements.size(); i = end) {
      const PlacementInfo& outermost = view.placements[i];
      if (outermost.kind != PlacementKind::shard) break;  // shards come first
      for (end = i; end < view.placements.size() && view.placements[end].kind == PlacementKind::shard &&
                    view.placements[end].dim == outermost.dim;)
        ++end;
      include_shard({&view, outermost.dim, end - i}, finest_[outermost.axis]);
    }
  }

  [[nodiscard]] const ViewData& leader() const {
    if (first == nullptr) fail({"the operation needs a tensor among its operands"});
    return *first;
  }
  [[nodiscard]] const Grid& grid() const { return (on_mesh != nullptr ? *on_mesh : leader()).grid; }
  [[nodiscard]] ExecContext context() const { return {grid().cores, leader().memory.stream}; }

  /// This rank's block of the result, with no memory yet.
  [[nodiscard]] ViewData frame_on(const Grid& on, std::span<const PlacementInfo> placements, int dims,
                                  DType type) const {
    return {on, placements, {shape.data(), shape.data() + dims}, type, no_options, divisions};
  }

  template <class L>
  [[nodiscard]] ViewData frame(int dims, DType type) const {
    return frame_on(grid(), L::placements, dims, type);
  }

 private:
  struct ShardedDim {
    const ViewData* view;
    int dim;
    std::size_t axes;
  };

  /// The result is divided as the operand with the most axes on that dimension is, and the others must agree with it.
  void include_shard(const ShardedDim& next, ShardedDim& finest) {
    const ShardedDim known = finest;
    if (next.axes > known.axes) finest = next;
    const ShardedDim& other = next.axes > known.axes ? known : next;
    if (next.view->divisions.empty() && divisions.empty()) return;
    if (known.view == nullptr && divisions.empty()) return static_cast<void>(divisions = next.view->divisions);
    const Division* given = next.view->given_division(next.dim);
    const Division* so_far = known.view != nullptr ? known.view->given_division(known.dim) : nullptr;
    if (given == so_far) return;
    // A sharded extent of 1 would have to be broadcast, which `align` refuses.
    if (known.view != nullptr && known.view->shape[known.dim] != next.view->shape[next.dim]) return;
    if (known.view != nullptr) require_divided_alike(*finest.view, finest.dim, *other.view, other.dim);
    if (next.axes == known.axes && given != nullptr && given->routing != 0) finest = next;
    if (finest.view == next.view) divisions = divisions.with(next.view->division_of(next.dim), next.view->grid);
  }

  ShardedDim finest_[max_axes] = {};  // by outermost axis
};

/// The part of an operand that meets this rank's block of a result.
[[gnu::noinline]] inline Operand align(const ViewData& view, const DimMap& map, const ViewData& frame) {
  Operand operand{.data = view.memory.data, .size = size_of(view.memory.type)};
  for (const PlacementInfo& placement : view.placements) {
    if (placement.kind == PlacementKind::shard && view.shape[placement.dim] != frame.shape[map[placement.dim]]) {
      fail({label_of(view), " is sharded along dimension ", placement.dim, ", so it cannot be broadcast along it"});
    }
  }
  for (int dim = 0; !frame.divisions.empty() && dim < view.local.dims; ++dim) {
    if (view.shape[dim] != 1 && !view.is_interleaved(dim)) require_in_order(frame, map[dim]);
  }
  if (view.count == 0 || frame.local.count() == 0) return operand;
  std::int64_t offset = 0;
  for (int dim = 0; dim < view.local.dims; ++dim) {
    if (view.shape[dim] == 1) continue;
    operand.stride[map[dim]] = view.local.stride[dim];
    offset += (frame.offset[map[dim]] - view.offset[dim]) * view.local.stride[dim];
  }
  operand.data = static_cast<std::byte*>(operand.data) + offset * operand.size;
  return operand;
}

inline Footprint footprint_of(const ViewData& view) {
  return {reinterpret_cast<std::uintptr_t>(view.memory.data), size_of(view.memory.type), view.count,
          view.local.in_memory_order()};
}

[[gnu::noinline]] inline bool overlap(const ViewData& a, const ViewData& b) {
  const auto start = [](const ViewData& view) { return reinterpret_cast<std::uintptr_t>(view.memory.data); };
  const auto before = [&](const ViewData& x, const ViewData& y) {
    return !x.strided && start(x) + x.count * size_of(x.memory.type) <= start(y);
  };
  if (a.count == 0 || b.count == 0 || before(a, b) || before(b, a)) return false;
  Array<KeyedIndex> scratch;
  return share_bytes(footprint_of(a), footprint_of(b), scratch);
}

/// Gives dense, uninitialised memory to a frame, which is a block's description that has no memory yet.
[[gnu::noinline]] inline Storage allocate_for(ViewData& frame, Storage (*allocate)(std::size_t, CudaStream),
                                              CudaStream stream, bool on_cuda) {
  if (!frame.problem.empty()) fail({"the tensor ", label_of(frame), " ", frame.problem});
  Storage storage = allocate(static_cast<std::size_t>(frame.count) * size_of(frame.memory.type), stream);
  frame.memory = {storage.get(), frame.count, stream, frame.memory.type, on_cuda};
  frame.owner = (storage.get_deleter().lifetime = Lifetime::begin()).watch();
  frame.copy_is_stale = nullptr;
  frame.is_stale = nullptr;
  return storage;
}

template <class Result>
Result allocate(ViewData frame, CudaStream stream) {
  using Device = typename Result::device;
  Storage storage = allocate_for(frame, Local<Device>::allocate, stream, std::is_same_v<Device, Cuda>);
  return Factory::make<Result>(std::move(frame), std::move(storage));
}

/// Work on `stream` waits for the operands' streams, and they for it afterwards.
template <class Device, class Work>
void in_stream_order(std::span<const ViewData* const> operands, CudaStream stream, Work work) {
  for (const ViewData* operand : operands) Local<Device>::order(operand->memory.stream, stream);
  work();
  for (const ViewData* operand : operands) Local<Device>::order(stream, operand->memory.stream);
}

}  // namespace shardwise::detail
