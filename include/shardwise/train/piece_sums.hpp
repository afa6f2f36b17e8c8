// The norm's pass over the gradients, in a form that also keeps each piece's own sums.
#pragma once

#include <array>

#include "../norm/grad_table.hpp"

namespace shardwise::detail {

/// The kernels for each element type.
using StatisticsTable = std::array<const StatisticsKernels*, dtype_count>;

class PieceSums {
 public:
  /// Returns what `GradTable::measure` would. Peaks and zeros on the host need `statistics`.
  Measurement measure(GradTable& table, const MeasureTask& task, const StatisticsTable& statistics = {}) {
    // The workers set all others. Clearing those here would move their memory between cores twice.
    on_host_.resize(table.on_host.pieces.size() + 1)[0] = {};
    on_cuda_.assign(table.on_cuda.pieces.size(), {});
    workers_.assign(table.host.workers(), {});
    if (table.uses_cuda()) table.device->start_tensor_sums(task);
    const PieceList list = table.on_host.list();
    run_workers(workers_.size(), [&](int worker) {
      const WorkerShare share(list, worker, workers_.size());
      WorkerResult mine{{}, share.first(), {}};
      for (int i = share.first(); i <= share.last(); ++i) {
        Sums sums;
        table.host.measure(share.part_of(i), task, sums, mine.measurement,
                           statistics[static_cast<int>(list.pieces[i].type)]);
        mine.measurement.sums_for(list.pieces[i]).add(sums, task.p);
        (i == share.first() ? mine.of_first : on_host_[i]) = {sums.squares, sums.peak, sums.zeros};
      }
      workers_[worker] = mine;
    });
    Measurement total;
    for (const WorkerResult& worker : workers_) {
      total.add(worker.measurement, task.p);
      on_host_[worker.first].add(worker.of_first);
    }
    if (table.uses_cuda()) total.add(table.device->finish_tensor_sums(task, on_cuda_.data()), task.p);
    return total;
  }

  /// The entry must not be empty.
  [[nodiscard]] const TensorSums& of(const EntryState& entry) const {
    return (entry.on_cuda ? on_cuda_ : on_host_)[entry.piece];
  }

 private:
  struct WorkerResult {
    Measurement measurement;
    int first = 0;  // a piece that the worker before may share
    TensorSums of_first;
  };

  Array<TensorSums> on_host_;
  Array<TensorSums> on_cuda_;
  Array<WorkerResult> workers_;
};

}  // namespace shardwise::detail
