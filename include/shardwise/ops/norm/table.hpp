// A checked list of gradients, as pieces for each device, and the passes over them.
#pragma once

#include <cstdint>
#include <exception>
#include <memory>

#include "../../comm/mesh_state.hpp"
#include "aliases.hpp"
#include "sharing.hpp"

namespace shardwise::detail {

/// One device's share of a table.
struct Pieces {
  Array<Piece> pieces;
  Array<Strides> strides;
  std::int64_t length = 0;

  void clear() {
    pieces.clear();
    strides.clear();
    length = 0;
  }

  [[nodiscard]] PieceList list() const { return {pieces.data(), strides.data(), pieces.size(), length}; }
};

inline ThreadBudget budget_of(const MeshState* state) {
  return state != nullptr ? ThreadBudget{state->chosen_threads, state->core_share} : ThreadBudget{};
}

/// What became of an entry.
struct Fate {
  Standing standing;
  int piece = -1;  // -1 if it is empty
  bool on_cuda = false;
};

struct GradTable {
  GradList list;
  Problems problems;
  Sharings sharings;
  Array<Fate> fates;
  Pieces on_host;
  Pieces on_cuda;
  Array<CudaStream> streams;
  HostPasses host;
  std::unique_ptr<DevicePasses> device;
  bool has_copies = false;
  bool counts_f64 = false;

  /// Refills the list by `fill(list)` and checks it. Whatever goes wrong lands in `problems`, for all ranks to hear.
  /// `mesh` is null where placements do not matter, and `state` where there is no mesh at all.
  template <class Fill>
  void build(const Grid* mesh, MeshState* state, Fill fill) {
    problems.clear();
    list.clear();
    try {
      fill(list);
      arrange(mesh, state);
    } catch (const MeshFailure&) {
      throw;
    } catch (const std::exception& error) {
      problems.add({reason_of(error)});
    }
  }

  [[nodiscard]] bool uses_cuda() const { return !on_cuda.pieces.empty(); }

  void set_threads(const MeshState* state) { host.prepare(on_host.list(), budget_of(state)); }

  // In each pass the GPU starts first, so that both devices work at once.

  Measurement measure(const MeasureTask& task) {
    if (uses_cuda()) device->start_measuring(task);
    Measurement measurement = host.measure(on_host.list(), task);
    if (uses_cuda()) measurement.add(device->finish_measuring(), task.p);
    return measurement;
  }

  ExactSum sum_exactly(bool squared) {
    if (uses_cuda()) device->start_exact_sum(squared);
    ExactSum sum = host.sum_exactly(on_host.list(), squared);
    if (uses_cuda()) sum.add(device->finish_exact_sum());
    return sum;
  }

  void edit(const Edit& change) {
    if (change.changes_nothing()) return;
    if (uses_cuda()) device->start_edit(change);
    host.edit(on_host.list(), change);
    if (uses_cuda()) device->finish_edit();
  }

 private:
  [[gnu::noinline]] void arrange(const Grid* mesh, MeshState* state) {
    on_host.clear();
    on_cuda.clear();
    streams.clear();
    has_copies = counts_f64 = false;
    host.enable(list.kernels);
    bool any_on_cuda = false;
    for (const Entry& entry : list.entries) {
      check(entry, mesh);
      any_on_cuda |= entry.memory.on_cuda && entry.count() > 0;
      if (entry.memory.on_cuda) note_stream(entry.memory.stream);
    }
    if (!problems.empty()) return;
    CudaChannel* channel = state != nullptr ? state->cuda.get() : nullptr;
    if (any_on_cuda && !device) device = list.device_passes(channel);
    if (any_on_cuda || channel != nullptr) check_devices(channel, any_on_cuda);
    aliases_.find(list.entries, problems);

    const bool shared = mesh != nullptr && mesh->size > 1;
    sharings.reset(shared ? *mesh : Grid{});
    fates.resize(list.entries.size());
    on_host.pieces.reserve(list.entries.size());
    for (int i = 0; i < list.entries.size(); ++i) place(i, shared ? sharings.enrol(list.entries[i]) : Standing{});
    if (problems.empty() && uses_cuda()) {
      device->load({on_cuda.pieces.begin(), on_cuda.pieces.end()}, on_cuda.strides, streams);
    }
    set_threads(state);
  }

  void check(const Entry& entry, const Grid* mesh) {
    const ViewData* view = entry.view;
    const bool missing = entry.found_anew && entry.memory.size == 0;
    if (view == nullptr) {
      if (const char* defect = defect_of(entry.memory)) problems.add({entry.label(), " ", defect});
    } else if (!view->problem.empty() && !(missing && view->only_wrong_length)) {
      problems.add({entry.label(), " ", view->problem});
    } else if (mesh != nullptr && !view->grid.has_ranks_of(*mesh)) {
      problems.add({entry.label(), " is a view on other ranks or stages; make it on this mesh or on a reshape of it"});
    }
  }

  SHARDWISE_COLD void check_devices(CudaChannel* channel, bool any_on_cuda) {
    using Kind = Whereabouts::Kind;
    const int gpu = any_on_cuda ? device->gpu() : 0;
    for (const Entry& entry : list.entries) {
      if (entry.count() == 0) continue;
      const Whereabouts is =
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

  void place(int index, Standing standing) {
    const Entry& entry = list.entries[index];
    Fate& fate = fates[index] = {standing, -1, entry.memory.on_cuda};
    const Copy copy = sharings.copy_of(standing);
    has_copies |= copy.count > 1;
    if (entry.count() == 0) return;
    if (const int original = aliases_.original_of(index); original != index) return repeat(index, original);

    Pieces& side = entry.memory.on_cuda ? on_cuda : on_host;
    fate.piece = side.pieces.size();
    Piece& piece = side.pieces.push_back({entry.memory.data, entry.count(), side.length, -1, copy, entry.memory.type});
    side.length += host_length(piece);
    counts_f64 |= piece.counted() && piece.type == DType::f64;
    if (entry.view != nullptr && entry.view->strided) {
      const Strides strides = entry.view->local.in_memory_order();
      if (strides.dense()) return;
      piece.strides = side.strides.size();
      side.strides.push_back(strides);
    }
  }

  SHARDWISE_COLD void repeat(int index, int original) {
    const auto holders = [&](int of) {
      const int sharing = fates[of].standing.sharing;
      return sharing < 0 ? 0 : sharings.kinds[sharing].copies.id();
    };
    if (holders(index) != holders(original)) {
      problems.add({list.entries[original].label(), " and ", list.entries[index].label(),
                    " are the same elements, but their placements differ"});
    }
    fates[index].piece = fates[original].piece;
    fates[index].on_cuda = fates[original].on_cuda;
  }

  void note_stream(CudaStream stream) {
    for (CudaStream known : streams) {
      if (known == stream) return;
    }
    streams.push_back(stream);
  }

  Aliases aliases_;
};

}  // namespace shardwise::detail
