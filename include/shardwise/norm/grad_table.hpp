// A call's gradients as a list, and then as a checked table of pieces for each device, with the passes over them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>

#include "../agreement/checked_list.hpp"
#include "../kernels/cpu/passes.hpp"
#include "../kernels/measure/device_passes.hpp"

namespace shardwise::detail {

struct NormContext;
/// Reduces and measures the Partial entries of one device and element type. Only programs that have any compile it.
using PendingMeasurer = void (*)(const NormContext& context, std::span<const KeyedIndex> entries,
                                 const MeasureTask& task, Measurement& into);

/// The gradients as they were passed, before any check.
struct GradList : private TensorList {
  using TensorList::add, TensorList::any_expired, TensorList::entries, TensorList::expect, TensorList::is_unchanged,
      TensorList::keep;

  KernelSources kernels{};
  DeviceKernelTable device_kernels{};
  DevicePassesFactory device_passes = nullptr;
  PendingMeasurer pending_measurers[2][dtype_count] = {};  // on the host, and on CUDA
  /// The flags of the sets whose copies have yet to be compared tensor by tensor.
  Array<bool*> unverified;

  void add_unverified_of(const GradList& other) {
    for (bool* flag : other.unverified) {
      if (*flag) unverified.push_back(flag);
    }
  }

  void mark_verified() {
    for (bool* flag : unverified) *flag = false;
    unverified.clear();
  }

  void clear() {
    TensorList::clear();
    unverified.clear();
  }

  void add_all_of(const GradList& other, int first = 0) {
    TensorList::add_all_of(other, first);
    for (int type = 0; type < dtype_count; ++type) {
      if (other.kernels[type] != nullptr) kernels[type] = other.kernels[type];
      if (other.device_kernels[type] != nullptr) device_kernels[type] = other.device_kernels[type];
      for (const int side : {0, 1}) {
        if (other.pending_measurers[side][type] != nullptr)
          pending_measurers[side][type] = other.pending_measurers[side][type];
      }
    }
    if (other.device_passes != nullptr) device_passes = other.device_passes;
  }
};

inline std::atomic<std::uint64_t> tables_built = 0;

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

/// A list of gradients that has been checked and split by device, ready for the passes that measure or change it.
struct GradTable : CheckedList {
  GradList list;
  Pieces on_host;
  Pieces on_cuda;
  HostPasses host;
  std::unique_ptr<DevicePasses> device;
  Array<KeyedIndex> pending_order;
  bool has_copies = false;
  bool has_copies_on_host = false;
  bool counts_f64 = false;
  bool has_narrow_elements = false;
  /// Each new list takes a number that no other table of the process has had.
  std::uint64_t version = 0;

  /// Refills the list by `fill(list)`, checks it, and makes it ready for the passes. A trainer passes the same buffers
  /// in each step, so the checks of an unchanged list are kept.
  template <class Fill>
  void build(const CallScope& scope, Fill fill) {
    const bool could_keep = std::exchange(can_keep_, false);
    refill_keeping_checks(list, [&] { fill(list); });
    check_unless_unchanged(scope, could_keep);
  }

  [[nodiscard]] bool uses_cuda() const { return !on_cuda.pieces.empty(); }

  /// The mesh's cores. Without a mesh, they are those of the mesh that the first view was made on.
  [[nodiscard]] Cores cores_on(const MeshState* state) const {
    if (state != nullptr) return state->cores;
    return !list.entries.empty() && list.entries[0].view != nullptr ? list.entries[0].view->grid.cores : Cores{};
  }

  void set_threads(const MeshState* state) { host.prepare(on_host.list(), cores_on(state)); }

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
  /// What the checks depend on, apart from the list.
  struct CheckedOn {
    Grid grid;
    const MeshState* state = nullptr;
    bool within_stage = false;

    bool operator==(const CheckedOn&) const = default;
  };

  [[gnu::noinline]] void check_unless_unchanged(const CallScope& scope, bool could_keep) {
    const CheckedOn now{scope.mesh != nullptr ? *scope.mesh : Grid{}, scope.state, scope.within_stage};
    const bool keeps = could_keep && problems.empty() && list.is_unchanged() && now == checked_on_;
    if (!keeps) {
      version = ++tables_built;
      forget_checks();
      checked_on_ = now;
    }
    if (problems.empty()) catch_into(problems, [&] { keeps ? set_threads(scope.state) : arrange(scope); });
    // Where there is a GPU, the checks also ask where each address lies now.
    can_keep_ = problems.empty() && (scope.state == nullptr || !scope.state->cuda);
  }

  [[gnu::noinline]] void arrange(const CallScope& scope) {
    on_host.clear();
    on_cuda.clear();
    has_copies = has_copies_on_host = counts_f64 = has_narrow_elements = false;
    host.enable(list.kernels);
    check_entries(scope);
    if (!problems.empty()) return;
    CudaChannel* channel = scope.state != nullptr ? scope.state->cuda.get() : nullptr;
    if ((any_on_cuda || (lists_any_partial && channel != nullptr && list.device_passes != nullptr)) && !device)
      device = list.device_passes(channel);
    if (device) device->enable(list.device_kernels);
    check_locations(channel, any_on_cuda ? device.get() : nullptr);
    find_aliases();
    find_sharers(scope);
    on_host.pieces.reserve(list.entries.size());
    for (int i = 0; i < list.entries.size(); ++i) place(i);
    if (problems.empty() && uses_cuda()) device->load(on_cuda.pieces, on_cuda.strides, streams);
    set_threads(scope.state);
  }

  void place(int index) {
    const Entry& entry = list.entries[index];
    EntryState& entry_state = states[index];
    const Copy copy = sharings.copy_of(entry_state.list_position);
    has_copies |= copy.count > 1;
    if (entry.count() == 0) return;
    has_copies_on_host |= copy.count > 1 && !entry.memory.on_cuda;
    if (const int original = original_of(index); original != index) {
      entry_state.piece = states[original].piece;
      entry_state.on_cuda = states[original].on_cuda;
      return;
    }
    Pieces& side = entry.memory.on_cuda ? on_cuda : on_host;
    entry_state.piece = side.pieces.size();
    entry_state.on_cuda = entry.memory.on_cuda;
    Piece& piece = side.pieces.push_back({entry.memory.data, entry.count(), side.length, -1, copy, entry.memory.type,
                                          entry_state.pending.sharing >= 0, entry.is_premeasured});
    side.length += host_length(piece);
    has_narrow_elements |= piece.type != DType::f64;
    counts_f64 |= piece.counted() && piece.type == DType::f64;
    if (entry.view != nullptr && entry.view->strided) {
      const Strides strides = entry.view->local.in_memory_order();
      if (strides.dense()) return;
      piece.strides = side.strides.size();
      side.strides.push_back(strides);
    }
  }

  bool can_keep_ = false;
  CheckedOn checked_on_;
};

}  // namespace shardwise::detail
