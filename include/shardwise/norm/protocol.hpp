// A blocking norm or clip from start to end: measure, agree, decide, check the copies, and only then write.
#pragma once

#include "copies.hpp"

namespace shardwise::detail {

/// Collective. Reduces the Partial entries, and returns all ranks' measurement of the results.
SHARDWISE_COLD inline Measurement measure_partials(const Job& job, const MeasureTask& task) {
  const GradTable& table = job.table;
  Array<Keyed>& order = job.table.pending_order;
  order.clear();
  for (int i = 0; i < table.states.size(); ++i) {
    const EntryState& entry_state = table.states[i];
    if (entry_state.pending.sharing < 0 || table.original_of(i) != i ||
        table.sharings.copy_of(entry_state.list_position).index != 0)
      continue;
    const ViewData& view = *table.list.entries[i].view;
    order.push_back({hash_of(table.sharings.listing_of(entry_state.pending).ranks.id(), view.memory.on_cuda,
                             view.memory.type, view.pending_op, view.partial, view.grid.axes),
                     i});
  }
  order.reserve(std::size_t{2} * order.size());
  sort_by_key({order.begin(), order.end()}, order.end());
  Measurement reduced;
  for (int first = 0, last = 0; first < order.size(); first = last) {
    const ViewData& view = *table.list.entries[order[first].index].view;
    while (last < order.size() && order[last].key == order[first].key &&
           table.list.entries[order[last].index].view->grid == view.grid)
      ++last;
    table.list.pending_measurers[view.memory.on_cuda ? 1 : 0][static_cast<int>(view.memory.type)](
        job, {order.data() + first, order.data() + last}, task, reduced);
  }
  fold(job.channel, reduced, [&task](Measurement& total, const Measurement& next) { total.add(next, task.p); });
  return reduced;
}

/// Collective. Returns the norm and the scale, and multiplies the gradients by that scale if the call writes.
[[gnu::noinline]] inline Decision take_norm(const Job& job) {
  const IeeeMode ieee;
  const NormTask task = job.call.task(job.table.has_copies);

  // One exchange carries both this rank's sums and its side of the agreement.
  Record record = measure_and_agree(job, &task.measure);
  if (job.call.options.statistics != nullptr) job.call.options.statistics->after_agreement(job);
  Measurement& all = record.measurement;
  if (record.agreement.has(Agreement::has_partials)) all.add(measure_partials(job, task.measure), task.measure.p);

  // All ranks now have the same record, so they decide alike.
  Decision decision = decide(record, task, nullptr);
  if (job.kept != nullptr) *job.kept = record;
  if (!decision.finite) return decision;
  if (job.kept == nullptr) check_copies(job, record, all.counted.squares);

  // Rarely, the norm lies so near the midpoint of two floats that only an exact sum can round it.
  if (decision.needs_exact_sum) {
    ExactSum exact = job.table.sum_exactly(task.measure.order == Order::two);
    fold(job.channel, exact, [](ExactSum& total, const ExactSum& next) { total.add(next); });
    decision = decide(record, task, &exact);
  }
  if (job.call.writes) job.table.edit({Edit::Kind::scale, decision.scale});
  return decision;
}

}  // namespace shardwise::detail
