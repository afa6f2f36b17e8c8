// The checks that a call's tensors pass on this rank, and what the other ranks must agree with.
#pragma once

#include <cstdint>
#include <exception>

#include "../comm/mesh_state.hpp"
#include "../kernels/measure/device_passes.hpp"
#include "aliases.hpp"
#include "sharing.hpp"

namespace shardwise::detail {

/// Which ranks a call involves.
struct CallScope {
  const Grid* mesh = nullptr;  // null where placements do not matter
  MeshState* state = nullptr;
  bool within_stage = false;
  /// The call moves blocks, or works on each by itself. So on a submesh its tensors may be split along other axes too.
  bool allows_outer_splits = false;

  [[nodiscard]] AxisMask outer_axes() const { return state != nullptr ? state->outer_axes : 0; }
};

/// What became of an entry.
struct EntryState {
  ListPosition list_position;
  ListPosition pending;  // among the ranks whose Partial values add up
  int piece = -1;        // in a table; -1 if it is empty
  bool on_cuda = false;
};

struct CheckedList {
  Problems problems;
  SharingTable sharings;
  Array<EntryState> states;
  Array<CudaStream> streams;
  bool any_on_cuda = false;
  bool any_read_only = false;
  bool lists_any_partial = false;
  bool has_partials = false;  // a `Partial` tensor has terms on other ranks

  /// Those of the list that `refill` was last given.
  [[nodiscard]] const Array<Entry>& entries() const { return *entries_; }

  /// Empties the list and runs `steps`. What they throw, except a `MeshFailure`, is added to `problems`.
  template <class List, class Steps>
  void refill(List& list, Steps steps) {
    forget_checks();
    refill_keeping_checks(list, steps);
  }

  template <class List, class Steps>
  void refill_keeping_checks(List& list, Steps steps) {
    entries_ = &list.entries;
    problems.clear();
    problems.most_lines = Problems::usual_lines;
    list.clear();
    catch_into(problems, steps);
  }

  /// A call with no tensors does not add any, and must not meet those of the call before it.
  void forget_checks() {
    states.clear();
    sharings.listings.clear();
    has_partials = false;
  }

  void check_entries(const CallScope& scope) {
    streams.clear();
    aliases_.clear();
    any_on_cuda = any_read_only = lists_any_partial = has_partials = false;
    for (const Entry& entry : entries()) {
      check(entry, scope.mesh);
      if (scope.outer_axes() != 0 && entry.view != nullptr) check_on_submesh(entry, scope);
      any_on_cuda |= entry.memory.on_cuda && entry.count() > 0;
      any_read_only |= entry.memory.read_only;
      lists_any_partial |= entry.view != nullptr && entry.view->partial != 0;
      if (entry.memory.on_cuda) note_stream(entry.memory.stream);
    }
  }

  /// Asks whichever of the two knows CUDA, if any does.
  void check_locations(CudaChannel* channel, DevicePasses* device) {
    if (channel != nullptr || device != nullptr) locate_entries(channel, device);
  }

  void find_aliases() { aliases_.find(entries(), problems); }
  [[nodiscard]] int original_of(int index) const { return aliases_.original_of(index); }

  [[gnu::noinline]] void find_sharers(const CallScope& scope) {
    const bool shared = scope.mesh != nullptr && scope.mesh->size > 1;
    sharings.reset(shared ? *scope.mesh : Grid{}, scope.within_stage, scope.outer_axes());
    states.assign(entries().size(), {});
    for (int i = 0; shared && i < entries().size(); ++i) {
      const Entry& entry = entries()[i];
      states[i].list_position = sharings.add(entry);
      const int original = original_of(i);
      if (entry.view != nullptr && entry.view->partial != 0 && !entry.view->absent) {
        states[i].pending = sharings.add_pending(entry, original != i);
        has_partials |= states[i].pending.sharing >= 0;
      }
      if (original != i) compare_placements(original, i);
    }
  }

 private:
  void check(const Entry& entry, const Grid* mesh) {
    const ViewData* view = entry.view;
    const bool missing = entry.from_callable && entry.memory.size == 0;
    if (entry.was_empty_container) {
      problems.add({entry.label(),
                    " was an empty vector when it was added, so its elements would be missed; add a "
                    "callable that returns it, or a std::span if it stays empty"});
    } else if (view == nullptr) {
      if (const char* defect = defect_of(entry.memory)) problems.add({entry.label(), " ", defect});
    } else if (view->owner.expired()) {
      problems.add({entry.label(), " ", owner_is_gone});
    } else if (!view->problem.empty() && !(missing && view->only_wrong_length)) {
      problems.add({entry.label(), " ", view->problem});
    } else if (mesh != nullptr && view->grid.axes > 0 && !view->grid.has_ranks_of(*mesh)) {
      problems.add({entry.label(), " is a view on other ranks or stages; make it on this mesh or on a reshape of it"});
    }
  }

  void check_on_submesh(const Entry& entry, const CallScope& scope) {
    const ViewData& view = *entry.view;
    if (view.grid.axes > 0 && !(view.grid == *scope.mesh)) {
      problems.add({entry.label(), " is a view on another mesh than the one that this submesh was taken from"});
    } else if (!scope.allows_outer_splits && ((view.sharded | view.partial | view.ragged) & scope.outer_axes()) != 0) {
      problems.add({entry.label(), " is split along an axis that this submesh does not span; pass the whole mesh"});
    }
  }

  SHARDWISE_COLD void locate_entries(CudaChannel* channel, DevicePasses* device) {
    using Kind = MemoryLocation::Kind;
    const int gpu = channel != nullptr ? channel->gpu() : device->gpu();
    for (const Entry& entry : entries()) {
      if (entry.count() == 0) continue;
      const MemoryLocation is =
          channel != nullptr ? channel->locate(entry.memory.data) : device->locate(entry.memory.data);
      if (!entry.memory.on_cuda && is.kind == Kind::device) {
        problems.add(
            {entry.label(), " is declared as host memory, but is on GPU ", is.gpu, "; wrap it in sw::cuda_span"});
      } else if (entry.memory.on_cuda && is.kind == Kind::pageable) {
        problems.add(
            {entry.label(), " is declared as CUDA memory, but is in ordinary host memory; pass it as a std::span"});
      } else if (entry.memory.on_cuda && is.kind == Kind::device && is.gpu != gpu) {
        problems.add({entry.label(), " is on GPU ", is.gpu, ", but this rank works on GPU ", gpu});
      }
    }
  }

  SHARDWISE_COLD void compare_placements(int original, int repeat) {
    const auto holders = [&](ListPosition list_position) {
      return list_position.sharing < 0 ? 0 : sharings.kinds[list_position.sharing].copies.id();
    };
    const auto op = [&](int of) {
      return states[of].pending.sharing < 0 ? Reduction::sum : entries()[of].view->pending_op;
    };
    if (holders(states[original].list_position) != holders(states[repeat].list_position) ||
        holders(states[original].pending) != holders(states[repeat].pending) || op(original) != op(repeat)) {
      problems.add({entries()[original].label(), " and ", entries()[repeat].label(),
                    " are the same elements, but their placements differ"});
    }
  }

  void note_stream(CudaStream stream) {
    for (CudaStream known : streams) {
      if (known == stream) return;
    }
    streams.push_back(stream);
  }

  const Array<Entry>* entries_ = nullptr;
  Aliases aliases_;
};

}  // namespace shardwise::detail
