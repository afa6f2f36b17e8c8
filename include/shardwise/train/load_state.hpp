// Loading one state dict into another, all or nothing, and collecting one whole.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "../agreement/some_elements.hpp"
#include "state_dict.hpp"

namespace shardwise {

/// The options of `load_state`.
struct LoadOptions {
  /// Copy tensors that are on the other device. Without this they are an error.
  bool move_between_devices = false;
};

namespace detail {

inline const char* device_name(const ViewData& view) { return view.memory.on_cuda ? Cuda::name : Cpu::name; }

/// Puts a plain tensor on the same ranks as the mesh, so that the mover can place it.
inline void put_on_grid(ViewData& view, const Grid& grid) {
  if (view.grid.axes > 0) return;
  view.grid = grid;
  view.stages = {};
  view.stages.insert(grid.stage);
}

/// A dense copy of this rank's block, with the kernels and on the device of `like`.
inline StateData moved_like(const StateData& entry, const StateData& like) {
  const ViewData& from = entry.view;
  const MoveKernels& kernels = entry.kernels;
  const std::size_t bytes = from.count * size_of(from.memory.type);
  const Storage packed = kernels.device->allocate(from.strided ? bytes : 0, from.memory.stream);
  if (from.strided)
    kernels.transfer_source({Direction::pack, from.memory.data, from.local, 0, from.count, packed.get()},
                            from.memory.stream);
  StateData moved = like;
  moved.view = from;
  moved.view.make_dense();
  Storage storage =
      allocate_for(moved.view, like.kernels.device->allocate, like.view.memory.stream, like.view.memory.on_cuda);
  const StateData& cuda_side = entry.view.memory.on_cuda ? entry : like;
  cuda_side.copy_with_host(storage.get(), from.strided ? packed.get() : from.memory.data, bytes,
                           cuda_side.view.memory.stream);
  moved.storage = std::move(storage);
  return moved;
}

/// From `source`'s layout to `target`'s, both on one device.
inline void copy_entry(MeshState& state, const StateData& target, const StateData& source) {
  const Move move{&source.view, &target.view};
  with_mover({state, source.view.grid, target.kernels, {}, {}}, {&move, 1},
             [&](Mover& mover) { mover.run({&move, 1}, {.peers = source.view.sharded}); });
}

class StateLoader {
 public:
  StateLoader(CollectiveCall& call, const LoadOptions& options) : call_(call), options_(options) {}

  void pair_by_name(const StateDict& targets, const StateDict& sources) {
    Problems& problems = call_.problems();
    problems.most_lines = INT64_MAX;
    pairs_.reserve(targets.size());
    const bool is_older = is_version_1(targets, sources);
    for (const auto& [name, entry] : targets) {
      const StateData& target = data_of(entry);
      if (target.view.absent) continue;
      const auto rule = is_older && target.counter ? target.counter->in_version_1 : Counter::InVersion1::present;
      const StateEntry* source = sources.find(rule == Counter::InVersion1::takes_step ? target.prefix + "step" : name);
      if (source != nullptr) pair(target, data_of(*source));
      if (source == nullptr && rule != Counter::InVersion1::missing) problems.add({"\"", name, is_missing});
    }
    pair_values(targets, sources);
    for (const auto& [name, source] : sources) {
      if (targets.find(name) == nullptr) problems.add({"\"", name, is_unexpected});
    }
    if (problems.empty()) refuse_overwritten_sources(problems);
  }

  void pair(const StateData& target, const StateData& source) {
    auto& [to, from] = pairs_.emplace_back(target, source);
    put_on_grid(to.view, call_.grid);
    put_on_grid(from.view, call_.grid);
    compare(to, from, call_.problems());
  }

  /// Ranks must agree on what is sharded, and on each whole source that they take their own shards of.
  void add_operands() {
    std::uint64_t wholes = 0;
    for (std::size_t i = 0; i < pairs_.size(); ++i) {
      const auto& [target, source] = pairs_[i];
      if (!target.view.problem.empty() || (target.view.sharded | source.view.sharded) != 0)
        call_.add_target(target.view, static_cast<int>(i));
      if (source.view.sharded != 0) call_.add(source.view, static_cast<int>(i));
      // Whole tensors are not listed, but a plan may be moving them too.
      if (call_.sound()) PlansInFlight::of(call_.state).check(target.view, true, call_.problems());
      if (call_.sound()) PlansInFlight::of(call_.state).check(source.view, false, call_.problems());
      if (call_.sound() && target.view.sharded != 0 && (target.view.ragged | source.view.sharded) == 0)
        wholes = mix(wholes,
                     hash_of_some_elements(source.view.memory, source.view.count,
                                           source.view.strided ? &source.view.local : nullptr, source.copy_with_host));
    }
    call_.share("values in its whole tensors", wholes, 0, call_.grid);
    call_.check();
  }

  void load() {
    call_.state.await_cuda();  // offloaded tensors may be on their way
    for (const auto& [target, source] : pairs_) {
      // The mover passes over a block that is already in place.
      if (target.view.memory.on_cuda == source.view.memory.on_cuda) {
        copy_entry(call_.state, target, source);
      } else {
        copy_entry(call_.state, target, moved_like(source, target));
      }
    }
    for (const auto& [target, source] : pairs_) {
      if (target.after_copy) target.after_copy();
    }
    for (const auto& [target, bytes] : values_) target->set(bytes, true);
    // Last, so that a hook that throws strands no peer.
    for (const auto& [target, source] : pairs_) {
      if (target.after_load) target.after_load();
    }
    for (const auto& [target, bytes] : values_) {
      if (target->after_load) target->after_load();
    }
  }

 private:
  static constexpr const char* is_missing = "\" is missing; add it to the source, or erase it from the target dict";
  static constexpr const char* is_unexpected = "\" is unexpected; erase it from the source dict";

  /// State of version 1 has no count of steps for any of the parameters.
  static bool is_version_1(const StateDict& targets, const StateDict& sources) {
    for (const auto& [name, entry] : targets) {
      const Counter* counter = data_of(entry).counter.get();
      if (counter != nullptr && counter->in_version_1 == Counter::InVersion1::takes_step &&
          sources.find(name) != nullptr)
        return false;
    }
    return true;
  }

  void pair_values(const StateDict& targets, const StateDict& sources) {
    Problems& problems = call_.problems();
    for (const auto& [name, target] : values_of(targets)) {
      const auto source = values_of(sources).find(name);
      if (source == values_of(sources).end()) {
        problems.add({"\"", name, is_missing});
        continue;
      }
      const std::string& bytes = values_.emplace_back(&target, source->second.get()).second;
      if (!target.set) {
        problems.add({"\"", name, "\" is const in the target dict"});
      } else if (std::string_view(target.type) != source->second.type || !target.set(bytes, false)) {
        problems.add({"\"", name, "\" is another kind of value in the source than in the target"});
      }
    }
    for (const auto& [name, source] : values_of(sources)) {
      if (!values_of(targets).contains(name)) problems.add({"\"", name, is_unexpected});
    }
  }

  static bool is_same_block(const StateData& a, const StateData& b) {
    return a.view.memory.data == b.view.memory.data && a.view.offset == b.view.offset && a.view.local == b.view.local;
  }

  void compare(const StateData& target, StateData& source, Problems& problems) const {
    const ViewData& to = target.view;
    ViewData& from = source.view;
    const std::string name = text({"\"", to.name, "\""});
    if (const char* defect = from.defect()) return problems.add({name, " ", defect});
    if (to.owner.expired()) return problems.add({name, " ", owner_is_gone});
    if (target.before_load) target.before_load();
    if (target.before_use) target.before_use();
    if (source.before_use) source.before_use();
    if (target.counter && from.count == to.count && from.memory.type == DType::f64) {
      std::vector<double> numbers(from.count);
      for (std::int64_t i = 0; i < from.count; ++i) {
        const double* number = static_cast<const double*>(from.memory.data) + from.local.merged().offset_of(i);
        source.copy_with_host(&numbers[i], number, sizeof *number, from.memory.stream);
      }
      check_counter(*target.counter, name, numbers, problems);
    }
    if (!target.writable) problems.add({name, " is const in the target dict"});
    if (from.memory.on_cuda != to.memory.on_cuda && !options_.move_between_devices) {
      problems.add({name, " is on ", device_name(from), ", but belongs on ", device_name(to), "; move it with sw::",
                    to.memory.on_cuda ? "to_cuda" : "to_host", ", or pass {.move_between_devices = true}"});
    }
    if (from.memory.type != to.memory.type)
      problems.add({name, " is ", name_of(from.memory.type), ", but should be ", name_of(to.memory.type),
                    "; convert it with sw::cast"});
    if (from.local.dims == 1 && from.placements.empty() && !from.strided && to.problem.empty()) take_shape(from, to);
    if (from.local.dims != to.local.dims || from.shape != to.shape)
      problems.add({name, " has the shape ", from.global_shape(), ", but should have ", to.global_shape()});
    if (!from.grid.has_ranks_of(call_.grid))
      problems.add({name, " is a view on other ranks or stages; collect it there with sw::gather_state"});
    if ((from.ragged & ~to.ragged) != 0 && !is_same_block(target, source))
      problems.add({name, " is Ragged, so it has no one whole to load into a tensor that is not"});
    if (from.absent) problems.add({name, " is tied between other stages than this one"});
    if (from.sharded != 0 && to.memory.on_cuda && !call_.state.cuda)
      problems.add({name, " is sharded on CUDA, which needs sw::Nccl in the mesh"});
  }

  /// Entries are copied one after another, so no source may lie where any of them is written.
  void refuse_overwritten_sources(Problems& problems) const {
    struct Extent {
      std::uintptr_t begin, end;
      const ViewData* view;
      bool written;
    };
    std::vector<Extent> extents;
    extents.reserve(2 * pairs_.size());
    for (const auto& [target, source] : pairs_) {
      const auto add = [&](const ViewData& view, bool written) {
        if (view.count == 0) return;
        const Footprint footprint = footprint_of(view);
        extents.push_back({footprint.begin, footprint.end(), &view, written});
      };
      if (!is_same_block(target, source)) add(target.view, true);
      add(source.view, false);
    }
    std::ranges::sort(extents, {}, &Extent::begin);
    std::vector<Extent> open[2];  // the sources, and the targets, that reach this far
    for (const Extent& next : extents) {
      std::vector<Extent>& others = open[next.written ? 0 : 1];
      std::erase_if(others, [&](const Extent& other) { return other.end <= next.begin; });
      for (const Extent& other : others) {
        if (!overlap(*other.view, *next.view)) continue;
        problems.add({"\"", (next.written ? other : next).view->name, "\" overlaps its target or another, \"",
                      (next.written ? next : other).view->name, "\"; copy the source first, as sw::gather_state does"});
      }
      open[next.written ? 1 : 0].push_back(next);
    }
  }

  /// A flat buffer may stand for a whole tensor with as many elements.
  static void take_shape(ViewData& flat, const ViewData& like) {
    ViewData shaped(flat.grid, {}, like.global_shape(), flat.memory.type, no_options);
    shaped.memory = flat.memory;
    shaped.name = flat.name;
    shaped.owner = flat.owner;
    if (shaped.count == flat.count) flat = shaped;
  }

  CollectiveCall& call_;
  LoadOptions options_;
  std::vector<std::pair<StateData, StateData>> pairs_;
  std::vector<std::pair<const StateValue*, std::string>> values_;  // each with the bytes that it takes
};

}  // namespace detail

/// Copies each tensor of `source` into the target of the same name. Sources may be whole tensors, or shards under any
/// layout on this mesh or a reshape of it. Collective over the ranks of one stage. Everything is checked first: one
/// `Error`, on all ranks, lists each tensor that is missing, unexpected, misshapen or on the wrong device.
template <AnyMesh M>
void load_state(const M& mesh, const StateDict& target, const StateDict& source, const LoadOptions& options = {}) {
  detail::collectively(mesh, "load_state", [&](detail::CollectiveCall& call) {
    detail::StateLoader loader(call, options);
    call.agree({}, [&] {
      loader.pair_by_name(target, source);
      loader.add_operands();
    });
    loader.load();
  });
}

/// Returns a dict that owns a whole copy of each tensor of `state`, on the tensor's own device, and so outlives the
/// mesh. Collective over the ranks of one stage. Throws `Error` on all of them if a tensor is `Ragged`.
template <AnyMesh M>
[[nodiscard]] StateDict gather_state(const M& mesh, const StateDict& state) {
  return detail::collectively(mesh, "gather_state", [&](detail::CollectiveCall& call) {
    StateDict wholes;
    detail::StateLoader loader(call, {});
    call.agree({}, [&] {
      for (const auto& [name, entry] : state) {
        const detail::StateData& part = data_of(entry);
        if (part.view.absent) continue;
        if (part.view.ragged != 0)
          call.problems().add({"\"", name, "\" is Ragged, so its parts cannot be gathered; write it with sw::save"});
        detail::StateData whole = part;
        whole.view = detail::ViewData({.cores = call.grid.cores}, {}, entry.shape(), entry.dtype(), {.name = name});
        whole.storage =
            detail::allocate_for(whole.view, part.kernels.device->allocate, part.view.memory.stream, entry.on_cuda());
        whole.writable = true;
        whole.before_use = whole.before_load = whole.after_copy = whole.after_load = nullptr;
        whole.counter = nullptr;
        whole.tie = {};
        loader.pair(whole, part);
        wholes.add(detail::Factory::make<StateEntry>(std::move(whole)));
      }
      for (const auto& [name, value] : values_of(state)) add_value(wholes, name, detail::owning_copy(value));
      loader.add_operands();
    });
    loader.load();
    return wholes;
  });
}

}  // namespace shardwise
