// One parameter of a `DataParallel`: the trainer's whole tensors, and the shard of them that this rank updates.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "../kernels/cpu/messages.hpp"
#include "parameter_list.hpp"
#include "state_dict.hpp"

namespace shardwise::detail {

/// The data-parallel axes.
struct ParallelAxes {
  AxisMask reduced = 0;  // the gradient buffers are Partial along these
  Reduction op = Reduction::sum;
  /// A shard for each axis that the state is split along. Each parameter picks its own dimension.
  std::vector<PlacementInfo> shards;
};

using PackKernel = void (*)(const Packing&, const ExecContext&);
using SumKernel = void (*)(const Summation&, const ExecContext&);

/// What a step needs of one device, apart from the kernels for each element type.
struct ParallelDevice {
  const DeviceOperations* operations;
  void (*total_squares)(const double*, int, Measurement*, CudaStream);
  void (*copy_with_host)(void*, const void*, std::size_t, CudaStream);
  /// Memory that both the host and the device can use.
  Storage (*allocate_pinned)(std::size_t, CudaStream);

  template <class Device>
  static constexpr ParallelDevice of() {
    return {&operations_of<Device>, MessageKernels<Device>::total_squares, Local<Device>::copy_with_host,
            Local<Device>::allocate_pinned};
  }
};

template <class Device>
inline constexpr ParallelDevice parallel_device = ParallelDevice::of<Device>();

struct ParameterKernels {
  PackKernel pack_weights, pack_gradient, pack_sums;
  SumKernel sum_gradient, sum_sums;
  void (*add_hash)(void*, const Strides&, std::uint32_t*, CudaStream);

  template <class Device, class Weight, class Grad>
  static ParameterKernels of() {
    using K = MessageKernels<Device>;
    using Sum = ComputeType<Grad>;
    return {K::template pack<Weight>, K::template pack<Grad>, K::template pack<Sum>,
            K::template sum<Grad>,    K::template sum<Sum>,   K::template add_hash<Grad>};
  }
};

/// The outermost dimension that gives the ranks nearly equal shards, which keeps them dense where it can. If none does,
/// the one that comes nearest. All ranks go by the first one's block, and so choose alike.
inline int dimension_to_shard(const ViewData& weights, int ranks) {
  const Box block = weights.block_at({});
  int best = 0;
  double least_spread = ranks + 1;
  for (int dim = 0; dim < block.dims && least_spread > 0.05; ++dim) {
    const std::int64_t extent = larger<std::int64_t>(block.extent[dim], 1);
    const std::int64_t first = ceil_div(extent, ranks);
    const std::int64_t last = larger<std::int64_t>(0, extent - first * (ranks - 1));
    const double spread = static_cast<double>((first - last) * ranks) / static_cast<double>(extent);
    if (spread >= least_spread) continue;
    least_spread = spread;
    best = dim;
  }
  return best;
}

/// The state dict's hooks share it, so it lasts as long as the optimizer.
class ParallelParameter {
 public:
  ViewData weights;
  /// The gradient buffer, described with the weights' shape and placements.
  ViewData gradient;
  /// This rank's part of `weights`. The sums, the masters and the state are placed as it is.
  ViewData shard;
  ViewData sums;
  /// The axes that the gradient is summed over, and those of them that the state is split along. Both leave out axes of
  /// one rank.
  AxisMask reduced = 0;
  AxisMask sharded = 0;
  double divisor = 1;
  /// Whether the norm takes the squares of its sums from the kernel that forms them.
  bool is_measured = false;
  ParameterKernels kernels;
  TrainedParameter* trained = nullptr;

  /// Throws if the two tensors do not fit their buffers, each other or the mesh.
  SHARDWISE_COLD ParallelParameter(std::string_view name, const ViewData& given_weights, const ViewData& given_gradient,
                                   const Grid& grid, const ParallelAxes& axes, const ParameterKernels& chosen)
      : weights(on_mesh(given_weights, text({name}), grid)),
        gradient(like_weights(on_mesh(given_gradient, text({name, ".grad"}), grid))),
        shard(own_shard(axes)),
        sums(shard),
        kernels(chosen) {
    reduced = with_several_ranks(axes.reduced | given_gradient.partial);
    sharded = with_several_ranks(shard.sharded & axes.reduced);
    if (axes.op == Reduction::avg) divisor *= ranks_along(grid, axes.reduced);
    if (given_gradient.pending_op == Reduction::avg)
      divisor *= ranks_along(grid, given_gradient.partial & ~axes.reduced);
    // Peers expect this rank's part in a round even if the trainer has destroyed a tensor, which is then reported.
    weights.owner.hold();
    gradient.owner.hold();
  }

  ParallelParameter(const ParallelParameter&) = delete;
  ParallelParameter& operator=(const ParallelParameter&) = delete;

  ~ParallelParameter() {
    weights.owner.let_go();
    gradient.owner.let_go();
  }

 private:
  static ViewData frame_of(const ViewData& like, const Grid& grid, std::span<const PlacementInfo> placements,
                           DType type) {
    ViewData frame(grid, placements, like.global_shape(), type, ties_of(like, placements));
    frame.placements_owner = like.placements_owner;
    frame.name = like.name;
    frame.slice = like.slice;
    return frame;
  }

  static ViewData on_mesh(ViewData view, std::string name, const Grid& grid) {
    view.name = std::move(name);
    if (const char* defect = view.defect()) fail({label_of(view), " ", defect});
    if (!view.divisions.empty()) fail({label_of(view), " ", has_given_extents});
    if (view.grid.axes > 0 && !(view.grid == grid))
      fail({label_of(view), " is on a mesh with other extents than the optimizer's"});
    ViewData placed = frame_of(view, grid, view.placements, view.memory.type);
    placed.adopt(view, view.memory.data, view.local.stride);
    return placed;
  }

  /// A plain, dense gradient may be flat where the weights are not, or the other way round.
  [[nodiscard]] ViewData like_weights(const ViewData& given) const {
    ViewData frame = frame_of(weights, weights.grid, weights.placements, given.memory.type);
    frame.name = given.name;
    const bool same =
        given.local.dims == weights.local.dims && given.shape == weights.shape && given.stages == weights.stages;
    const bool flat = weights.placements.empty() && !given.strided && given.count == weights.count &&
                      (given.local.dims == 1 || weights.local.dims == 1);
    if (!same && !flat) fail({label_of(given), " should have the shape and block of ", label_of(weights)});
    frame.adopt(given, given.memory.data, same ? given.local.stride : frame.local.stride);
    return frame;
  }

  /// A tensor with no dimensions cannot be split, so all ranks update it.
  [[nodiscard]] ViewData own_shard(const ParallelAxes& axes) const {
    const auto placements =
        std::make_shared<std::vector<PlacementInfo>>(weights.placements.begin(), weights.placements.end());
    int ranks = 1;
    for (const PlacementInfo& placement : axes.shards) ranks *= weights.grid.extent[placement.axis];
    const int dim = dimension_to_shard(weights, ranks);
    for (const PlacementInfo& placement : axes.shards) {
      if (weights.local.dims > 0) placements->emplace_back(placement).dim = dim;
    }
    ViewData view = local_view_under(weights, *placements);
    view.placements_owner = placements;
    return view;
  }

  [[nodiscard]] AxisMask with_several_ranks(AxisMask axes) const {
    for (int axis = 0; axis < weights.grid.axes; ++axis) axes &= weights.grid.extent[axis] > 1 ? ~0U : ~(1U << axis);
    return axes;
  }
};

/// For each element: either the master takes what the trainer has written to the 16-bit weights, or those weights are
/// rounded from the master.
template <class T>
struct MasterAndCopy {
  float* master;
  T* copy;
  Strides strides;  // of the copy
  bool writes_copy;

  SHARDWISE_HD void operator()(std::int64_t index) const {
    T* at = copy + strides.offset_of(index);
    const auto value = scalar::load_as<IeeeFloat>(master + index);
    if (writes_copy) return scalar::store_as(at, value);
    scalar::store_as(master + index, scalar::master_unless_rewritten<T>(value, scalar::load_as<IeeeFloat>(at)));
  }
};

template <class Device, class T>
void match_master_and_copy(float* master, const ViewData& copy, bool writes_copy) {
  MasterAndCopy<T> work{master, static_cast<T*>(copy.memory.data), copy.local.merged(), writes_copy};
  std::int64_t done = 0;
  if constexpr (std::is_same_v<Device, Cpu>) {
    const std::int64_t step = SHARDWISE_DISPATCH(formula_step);
    done = copy.strided ? 0 : copy.count / step * step;
    split_among(workers_for(copy.grid.cores, done * 6), done, step,
                [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
                  SHARDWISE_DISPATCH(match_master_and_copy<T>)(work.master + begin, work.copy + begin, end - begin,
                                                               writes_copy);
                });
    work.master += done;
    work.copy += done;
  }
  Local<Device>::for_each(copy.count - done, 64, work, {copy.grid.cores, copy.memory.stream});
}

/// Collective over the ranks that its state is split among. Gives each of them the others' shards of the weights.
inline void gather_weights(MeshState& mesh, const ParallelParameter& parameter, const MoveKernels& kernels) {
  if (parameter.sharded == 0 || parameter.weights.absent) return;
  const Move move{&parameter.shard, &parameter.weights};
  mesh.run("load_state", [&] {
    with_mover({mesh, parameter.weights.grid, kernels, {}, {}}, {&move, 1},
               [&](Mover& mover) { mover.run({&move, 1}, {.peers = parameter.sharded}); });
  });
}

}  // namespace shardwise::detail
