// Measures Partial gradients: each rank reduces a part of each, in double, and measures that part.
#pragma once

#include <span>
#include <type_traits>

#include "../collectives/mover.hpp"
#include "blocking_norm.hpp"

namespace shardwise::detail {

template <class Device, class T>
void measure_pending(const NormContext& job, std::span<const KeyedIndex> entries, const MeasureTask& task,
                     Measurement& into) {
  GradTable& table = job.table;
  auto measure = [&](double* values, std::int64_t count) {
    if constexpr (std::is_same_v<Device, Cuda>) {
      into.add(table.device->measure_doubles(values, count, task), task.p);
    } else {
      const Piece piece{.data = values, .count = count, .copy = {}, .type = DType::f64};
      table.host.measure({piece, nullptr, 0, count}, task, into);
    }
  };
  struct PartialMoves : Array<Move> {};
  Array<Move>& moves = job.mesh->scratch.get<PartialMoves>();
  moves.clear();
  for (const KeyedIndex& entry : entries)
    moves.push_back({table.list.entries[entry.index].view, table.list.entries[entry.index].view});
  const AxisMask axes = moves[0].from->partial;
  MoveKernels kernels = MoveKernels::of<Device, T>();
  kernels.source_to_target = Local<Device>::template combine<T, double>;
  mover_for(*job.mesh, kernels, false, measure).run(moves, {.reduced = axes, .to = {.split_axes = axes}});
}

}  // namespace shardwise::detail
