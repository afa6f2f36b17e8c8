// All that a view knows, without its types: this rank's block, and whether the buffer fits it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device.hpp"
#include "division.hpp"
#include "element.hpp"
#include "error.hpp"
#include "integer_list.hpp"
#include "lifetime.hpp"
#include "placement.hpp"
#include "rank_group.hpp"
#include "strides.hpp"

namespace shardwise {

/// The options of `view`, and of other calls that describe or make a tensor.
struct ViewOptions {
  /// For `Tied`: the stages that hold a copy.
  std::vector<int> stages{};
  /// The local block's strides in elements, one for each dimension. Row-major and dense if empty.
  Int64List strides{};
  /// The buffer may be longer than the local block. What follows the block is never read or written.
  bool padded = false;
  /// The tensor's name, for error messages and statistics. Ranks that share a tensor must give it the same name.
  std::string name{};
  /// For `Ragged`: this rank's part starts at `offset` along the first dimension of a tensor whose extent there is
  /// `total`, as a slice of a flat ZeRO buffer does. Checkpoints then hold that whole tensor.
  std::optional<std::int64_t> offset{};
  /// For `Ragged`: the extent of the whole tensor's first dimension. Give it together with `offset`.
  std::optional<std::int64_t> total{};
  /// For `Shard`: the extent of each rank's block along the first sharded dimension, in place of pieces of ceil(n / k).
  /// All ranks pass the same list. If several axes shard that dimension, it has an entry for each block of the
  /// outermost ones, and the remaining axes cut those blocks evenly.
  Int64List extents{};
};

namespace detail {

/// A buffer as the user passed it.
struct Memory {
  void* data = nullptr;
  std::int64_t size = 0;
  CudaStream stream = nullptr;
  DType type = DType::f32;
  bool on_cuda = false;
  bool read_only = false;  // as only run time knew

  bool operator==(const Memory&) const = default;
};

/// The count of elements past which byte offsets could overflow.
inline constexpr std::int64_t max_elements = std::int64_t{1} << 59;

/// Why the memory cannot hold elements, or null.
inline const char* defect_of(const Memory& memory) {
  if (memory.size < 0 || memory.size > max_elements) return "has a negative or impossibly large length";
  if (memory.size == 0) return nullptr;
  if (memory.data == nullptr) return "is a null pointer with a nonzero length";
  const auto address = reinterpret_cast<std::uintptr_t>(memory.data);
  return (address & (size_of(memory.type) - 1)) != 0 ? "is not aligned to its element type" : nullptr;
}

/// A block of a whole tensor.
struct Box {
  int dims = 0;
  std::array<std::int64_t, max_dims> offset{};
  std::array<std::int64_t, max_dims> extent{};

  [[nodiscard]] std::int64_t count() const {
    std::int64_t product = 1;
    for (int dim = 0; dim < dims; ++dim) product *= extent[dim];
    return product;
  }

  /// Keeps one of `parts` pieces of ceil(n / parts) along a dimension.
  void split(int dim, int part, int parts) {
    const std::int64_t piece = ceil_div(extent[dim], parts);
    const std::int64_t first = smaller(extent[dim], piece * part);
    offset[dim] += first;
    extent[dim] = smaller(piece, extent[dim] - first);
  }
};

/// Where a `Ragged` part lies along the first dimension of a whole tensor.
struct RaggedSlice {
  std::int64_t offset = 0;
  std::int64_t total = -1;  // if the view does not say
};

inline constexpr const char* has_interleaved_rows =
    "was flattened over a sharded inner dimension, so its ranks' rows interleave, and this call needs their order; "
    "first undo that with sw::unflatten<dim, axis>";

inline constexpr const char* has_given_extents =
    "has blocks with given extents, which parameters and their state cannot have; move it to even shards first";

struct ViewData {
  Memory memory;
  std::int64_t count = 0;       // local elements
  std::uint64_t signature = 0;  // equal on all ranks that describe the tensor alike
  AxisMask sharded = 0;
  AxisMask ragged = 0;
  AxisMask partial = 0;
  Reduction pending_op = Reduction::sum;
  bool strided = false;
  bool absent = false;  // tied between other stages than this one
  bool only_wrong_length = false;
  /// A view never throws, since only one rank might. The next call that uses it reports this on all ranks.
  std::string problem;
  Grid grid;
  StageSet stages;
  std::span<const PlacementInfo> placements;
  std::shared_ptr<const void> placements_owner;  // for a layout made at run time
  std::array<std::int64_t, max_dims> shape{};
  std::array<std::int64_t, max_dims> offset{};  // of the local block in the whole tensor
  Strides local;
  RaggedSlice slice;
  Divisions divisions;
  std::string name;
  OwnerWatch owner;
  /// Not null for master weights whose 16-bit copy a `ShardedParams` gathers. It lives as long as their memory.
  bool* copy_is_stale = nullptr;
  /// In that copy, the same flag.
  const bool* is_stale = nullptr;

  /// Works out this rank's block, under those `inherited` divisions whose axes still shard. `bind` then gives it
  /// memory.
  ViewData(const Grid& on, std::span<const PlacementInfo> layout, std::span<const std::int64_t> extents, DType type,
           const ViewOptions& options, const Divisions& inherited = {})
      : grid(on), placements(layout), name(options.name) {
    memory.type = type;
    local.dims = static_cast<int>(extents.size());
    set_shape(extents);
    set_stages(options.stages);
    if (!problem.empty()) return;
    for (const PlacementInfo& placement : placements) note(placement);
    signature += hash_of(type);
    if (options.offset || options.total) set_slice(options);
    if (!inherited.empty()) inherit(inherited);
    if (!options.extents.empty()) set_extents(options.extents);
    if (!problem.empty()) return;
    for (const Division& division : divisions) signature += division.hash();
    const Box block = block_at(grid.coord);
    offset = block.offset;
    for (int dim = 0; dim < local.dims; ++dim) local.extent[dim] = absent ? 0 : block.extent[dim];
    make_dense();
    count = absent ? 0 : local.count();
  }

  void bind(const Memory& buffer, const ViewOptions& options) {
    memory = buffer;
    if (const char* defect = defect_of(buffer)) refuse({defect});
    if (!problem.empty()) return;
    const bool has_strides = !options.strides.empty();
    const std::int64_t needed = has_strides ? set_strides(options.strides) : count;
    const bool may_be_longer = (options.padded || has_strides) && !absent;
    if (buffer.size == needed || (buffer.size > needed && may_be_longer)) return;
    only_wrong_length = problem.empty();
    if (absent) refuse({"is tied between stages ", stage_list(), ", but stage ", grid.stage, " holds elements of it"});
    refuse({"should have ", may_be_longer ? "at least " : "", needed, " elements for its local block ", local_shape(),
            ", but the buffer has ", buffer.size});
  }

  /// The block of the rank with these coordinates.
  [[nodiscard]] Box block_at(const Coords& at) const {
    Box box{.dims = local.dims, .extent = shape};
    for (const PlacementInfo& p : placements) {
      if (p.kind == PlacementKind::shard) box.split(p.dim, at[p.axis], grid.extent[p.axis]);
    }
    for (const Division& division : divisions) {
      const std::size_t block = division.block_at(grid, at);
      box.offset[dim_of(division)] = division.bounds[block];
      box.extent[dim_of(division)] = division.extent_of(block);
    }
    return box;
  }

  /// Extents that no rank's block exceeds.
  [[nodiscard]] Box largest_block() const {
    Box box = block_at({});
    for (const Division& division : divisions) box.extent[dim_of(division)] = division.longest();
    return box;
  }

  [[nodiscard]] int dim_of(const Division& division) const { return dim_sharded_by(placements, division.axes[0]); }

  /// Null unless the dimension has given extents.
  [[nodiscard]] const Division* given_division(int dim) const {
    for (const Division& division : divisions) {
      if (dim_of(division) == dim) return &division;
    }
    return nullptr;
  }

  /// How any dimension is divided. One that is whole has no axes and one block.
  [[nodiscard]] SHARDWISE_COLD Division division_of(int dim) const {
    const Division* given = given_division(dim);
    return given != nullptr ? *given : Division::even(grid, axes_sharding(placements, dim), shape[dim]);
  }

  [[nodiscard]] bool is_interleaved(int dim) const {
    const Division* given = given_division(dim);
    return given != nullptr && given->is_interleaved();
  }

  /// For new memory: the same block, row-major.
  void make_dense() {
    strided = false;
    std::int64_t stride = 1;
    for (int dim = local.dims - 1; dim >= 0; stride *= local.extent[dim--]) local.stride[dim] = stride;
  }

  /// For new memory: the same block, of other elements.
  void retype(DType type) {
    signature += hash_of(type) - hash_of(memory.type);
    memory.type = type;
  }

  /// Points at some of another view's elements, starting at `first` and with these strides.
  void adopt(const ViewData& from, void* first, const std::int64_t* strides) {
    memory = from.memory;
    memory.data = first;
    owner = from.owner;
    copy_is_stale = from.copy_is_stale;
    is_stale = from.is_stale;
    if (count == 0) return;
    for (int dim = 0; dim < local.dims; ++dim) {
      strided |= local.extent[dim] > 1 && local.stride[dim] != strides[dim];
      local.stride[dim] = strides[dim];
    }
  }

  /// Operations call this on their target, so that a `ShardedParams` rewrites its 16-bit copy before the next gather.
  void note_write() const {
    if (copy_is_stale != nullptr) *copy_is_stale = true;
  }

  /// Why the view cannot be used, or null.
  [[nodiscard]] const char* defect() const {
    if (owner.expired()) return owner_is_gone;
    return problem.empty() ? nullptr : problem.c_str();
  }

  [[nodiscard]] bool is_tied() const {
    bool tied = false;
    for (const PlacementInfo& placement : placements) tied |= placement.kind == PlacementKind::tied;
    return tied;
  }

  [[nodiscard]] std::span<const std::int64_t> global_shape() const { return {shape.data(), shape.data() + local.dims}; }
  [[nodiscard]] std::span<const std::int64_t> local_shape() const { return {local.extent, local.extent + local.dims}; }

  /// For example "f32[4096, 1024] {Shard<0, dp>}".
  [[nodiscard]] SHARDWISE_COLD std::string description() const {
    std::string out = text({name_of(memory.type), global_shape(), " ", describe(placements)});
    for (const Division& division : divisions) {
      std::vector<std::int64_t> extents(division.bounds.size() - 1);
      for (std::size_t block = 0; block < extents.size(); ++block) extents[block] = division.extent_of(block);
      append(out, {" in blocks of ", std::span<const std::int64_t>(extents)});
    }
    return out;
  }

  SHARDWISE_COLD void refuse(std::initializer_list<MessagePart> parts) {
    if (problem.empty()) problem = text(parts);
    count = 0;
  }

 private:
  [[nodiscard]] SHARDWISE_COLD std::string stage_list() const {
    std::string list;
    for (int stage = 0; stage < grid.stages; ++stage) {
      if (stages.contains(stage)) append(list, {list.empty() ? "" : ", ", stage});
    }
    return list;
  }

  void set_shape(std::span<const std::int64_t> extents) {
    std::int64_t product = 1;
    for (int dim = 0; dim < local.dims; ++dim) {
      const std::int64_t extent = shape[dim] = local.extent[dim] = extents[dim];
      signature = mix(signature, extent);
      if (extent < 0) refuse({"has a negative extent"});
      if (extent > max_elements / product) refuse({"has more than 2^59 elements"});
      if (problem.empty() && extent > 0) product *= extent;
    }
  }

  void set_stages(const std::vector<int>& listed) {
    const bool tied = is_tied();
    if (tied && listed.empty()) refuse({"is Tied, so it needs its stages, as in {.stages = {0, 2}}"});
    if (!tied && !listed.empty()) refuse({"lists stages, but it is not Tied"});
    if (!tied) stages.insert(grid.stage);
    for (const int stage : listed) {
      if (stage < 0 || stage >= grid.stages) return refuse({"lists stage ", stage, ", but the mesh has ", grid.stages});
      stages.insert(stage);
    }
    absent = !stages.contains(grid.stage);
  }

  SHARDWISE_COLD void set_slice(const ViewOptions& options) {
    if (ragged == 0 || local.dims == 0)
      return refuse({"has an offset or a total, which need Ragged and at least one dimension"});
    if (!options.offset || !options.total) return refuse({"needs both an offset and a total, or neither"});
    slice = {*options.offset, *options.total};
    if (slice.offset < 0 || slice.total < shape[0] || slice.offset > slice.total - shape[0])
      refuse({"has the extent ", shape[0], " at offset ", slice.offset, ", which lies outside its total of ",
              slice.total});
    std::int64_t most = max_elements;
    for (int dim = 1; dim < local.dims; ++dim) most /= larger<std::int64_t>(shape[dim], 1);
    if (slice.total > most) refuse({"is part of a tensor with more than 2^59 elements"});
  }

  SHARDWISE_COLD void inherit(const Divisions& inherited) {
    // In the usual case nothing changes, and the list is shared without allocating.
    bool unchanged = true;
    for (const Division& division : inherited) {
      const int dim = dim_of(division);
      std::size_t shards = 0;
      for (const PlacementInfo& p : placements) {
        if (p.kind != PlacementKind::shard || p.dim != dim) continue;
        unchanged &= shards < division.axes.size() && division.axes[shards] == p.axis;
        ++shards;
      }
      unchanged &= shards == division.axes.size() && division.bounds.back() == shape[dim];
    }
    if (unchanged) return static_cast<void>(divisions = inherited);
    for (const Division& division : inherited) {
      const int dim = dim_of(division);
      if (dim < 0) continue;
      std::vector<int> axes = axes_sharding(placements, dim);
      if (division.bounds.back() != shape[dim])
        return refuse({"has the extent ", shape[dim], " where its blocks add up to ", division.bounds.back()});
      if (axes != division.axes && division.is_interleaved()) return refuse({has_interleaved_rows});
      divisions =
          divisions.with(axes == division.axes ? division : Division{axes, division.bounds_under(grid, axes)}, grid);
    }
  }

  SHARDWISE_COLD void set_extents(std::span<const std::int64_t> extents) {
    if (sharded == 0) return refuse({"has extents, which need a Shard"});
    const int dim = placements[0].dim;  // shards come first
    const std::vector<int> axes = axes_sharding(placements, dim);
    Division given{{}, {0}};
    std::size_t blocks = 1;
    for (std::size_t i = 0; i < axes.size() && (i == 0 || blocks < extents.size()); ++i)
      blocks *= grid.extent[given.axes.emplace_back(axes[i])];
    if (blocks != extents.size()) return refuse({"has the extents ", extents, " for ", blocks, " blocks"});
    for (const std::int64_t extent : extents) {
      if (extent < 0 || extent > shape[dim] - given.bounds.back()) break;
      given.bounds.push_back(given.bounds.back() + extent);
    }
    if (given.bounds.size() != blocks + 1 || given.bounds.back() != shape[dim])
      return refuse({"has the extents ", extents, ", which must be 0 or more and add up to ", shape[dim]});
    divisions = divisions.with({axes, given.bounds_under(grid, axes)}, grid);
  }

  void note(const PlacementInfo& placement) {
    const int axis = placement.axis;
    if (placement.kind == PlacementKind::ragged) ragged |= 1U << axis;
    if (placement.kind == PlacementKind::shard) sharded |= 1U << axis;
    if (placement.kind == PlacementKind::partial) {
      partial |= 1U << axis;
      pending_op = placement.op;
    }
    std::int64_t inner_ranks = 1;
    for (int inner = axis + 1; inner < grid.axes; ++inner) inner_ranks *= grid.extent[inner];
    const int code = (static_cast<int>(placement.kind) * 4 + static_cast<int>(placement.op)) * max_dims + placement.dim;
    if (((sharded | partial) >> axis & 1) != 0)
      signature = mix(signature + code, inner_ranks << 32 | grid.extent[axis]);
  }

  /// Returns how long the buffer must be.
  SHARDWISE_COLD std::int64_t set_strides(std::span<const std::int64_t> strides) {
    if (static_cast<int>(strides.size()) != local.dims) {
      refuse({"has ", local.dims, " dimensions, but the strides ", strides});
    }
    if (count == 0) return 0;
    adopt(*this, memory.data, strides.data());
    const std::int64_t reach = local.in_memory_order().reach();
    if (reach < 0) {
      refuse({"has the strides ", strides, " for its local block ", local_shape(),
              "; each must be positive and step past the dimensions with smaller strides"});
    }
    return reach;
  }
};

}  // namespace detail
}  // namespace shardwise
