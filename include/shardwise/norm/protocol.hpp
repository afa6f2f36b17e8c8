// The steps of each call on a checked table: measure, fold the ranks' records, decide, and only then write.
#pragma once

#include "../agreement/agree.hpp"
#include "call.hpp"
#include "copies.hpp"

namespace shardwise::detail {

/// One rank's part in one call.
struct Job {
  const Call& call;
  GradTable& table;
  Channel* channel;  // null without a mesh
  MeshState* mesh = nullptr;
  const Problems* more_problems = nullptr;
  std::span<const SharedValue> shared{};
  /// If not null, its flags join the call's, it gets the folded record, and the caller runs `check_copies`.
  Record* kept = nullptr;
};

/// The rules that types enforce, for entries whose types did not say.
SHARDWISE_COLD inline void check_uses(const Call& call, const GradTable& table, Problems& problems) {
  const bool unscales = call.writes && call.options.loss_scale > 1;
  for (const Entry& entry : table.list.entries) {
    if (entry.memory.read_only && call.writes)
      problems.add({entry.label(), " is read-only or a copy, so it cannot be clipped"});
    if (unscales && entry.memory.type == DType::f16) {
      problems.add({entry.label(),
                    " is f16, in which small gradients would vanish without their loss scale; take clip_scale "
                    "and apply it in your optimizer, or use the fused step"});
    }
    if (entry.view != nullptr && entry.view->partial != 0 &&
        (!call.takes_partials || call.options.statistics != nullptr)) {
      problems.add({entry.label(), " is Partial, which this call cannot take; reduce it first"});
    }
  }
}

/// Adds all that is wrong with this rank's call.
inline void check_call(const Call& call, const GradTable& table, Problems& problems) {
  if (!table.problems.empty()) problems = table.problems;
  call.check(problems);
  if (table.lists_partials || table.any_read_only || (call.writes && call.options.loss_scale > 1))
    check_uses(call, table, problems);
}

/// A call over all stages is the first to learn whether one of them alone has failed, and perhaps skipped a batch.
inline void add_stage_failure(Signature& signature, MeshState& mesh) {
  if (std::exchange(mesh.stage_failed, false)) signature.add({"an earlier call failed on this stage", true});
}

/// This rank's side of the agreement.
inline Agreement propose(const CallDescription& call, const GradTable& table) {
  Agreement agreement = agreement_for(call);
  agreement.set(Agreement::counts_f64, table.counts_f64 || table.has_partials);
  agreement.set(Agreement::has_copies_on_host, table.has_copies_on_host);
  agreement.set(Agreement::has_partials, table.has_partials);
  agreement.set(Agreement::has_float_sums, table.uses_cuda());
  agreement.set(Agreement::has_narrow_elements, table.has_narrow_elements);
  return agreement;
}

/// Collective. Returns the folded record if all ranks agree, and otherwise throws on all of them.
[[gnu::noinline]] inline Record agree(const Job& job, const MeasureTask* task) {
  Problems problems;
  if (job.more_problems != nullptr && !job.more_problems->empty()) problems = *job.more_problems;
  check_call(job.call, job.table, problems);
  Signature signature = job.call.signature();
  if (job.mesh != nullptr) signature.add({"scratch limit", job.mesh->scratch_limit});
  if (job.mesh != nullptr && job.channel != job.mesh->stage.get()) add_stage_failure(signature, *job.mesh);
  const CallDescription call{signature, job.table, problems, job.shared};
  Record record{.agreement = propose(call, job.table), .measurement = {}};
  if (task != nullptr && problems.empty()) {
    Observer* observer = job.call.options.statistics != nullptr ? job.call.options.statistics : job.call.stream;
    record.measurement = observer != nullptr ? observer->measure(job, *task) : job.table.measure(*task);
    record.agreement.set(Agreement::compare_each_tensor, task->sketch && !job.table.list.unverified.empty());
  }
  if (job.kept != nullptr) record.agreement.flags |= job.kept->agreement.flags;
  const double p = task != nullptr ? task->p : 2;
  const PartialCheck partials =
      job.mesh != nullptr ? PartialCheck{&ReducedBuffers::of(*job.mesh), job.mesh->cuda.get()} : PartialCheck{};
  agree_on(call, job.channel, record, partials,
           [p](Measurement& total, const Measurement& next) { total.add(next, p); });
  return record;
}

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

/// Collective. Throws if copies differ by an amount that matters beside a global norm with these squares.
inline void check_copies(const Job& job, const Record& record, const PowerSum& global_squares) {
  if (job.channel == nullptr || job.channel->size() == 1 || !job.call.options.check_replicas) return;
  if (record.agreement.has(Agreement::compare_each_tensor) || record.measurement.hash != 0 ||
      sketch_exceeds(record.measurement.sketch, suspicion_limit(global_squares))) {
    CopyCheck(*job.channel, job.table, &global_squares).run(job.call.operation);
  }
  job.table.list.mark_verified();
}

[[gnu::noinline]] inline Decision take_norm(const Job& job) {
  const IeeeMode ieee;
  const NormTask task = job.call.task(job.table.has_copies);
  Record record = agree(job, &task.measure);
  if (job.call.options.statistics != nullptr) job.call.options.statistics->conclude(job);
  Measurement& all = record.measurement;
  if (record.agreement.has(Agreement::has_partials)) all.add(measure_partials(job, task.measure), task.measure.p);
  Decision decision = decide(record, task, nullptr);
  if (job.kept != nullptr) *job.kept = record;
  if (!decision.finite) return decision;
  if (job.kept == nullptr) check_copies(job, record, all.counted.squares);
  if (decision.needs_exact_sum) {
    ExactSum exact = job.table.sum_exactly(task.measure.order == Order::two);
    fold(job.channel, exact, [](ExactSum& total, const ExactSum& next) { total.add(next); });
    decision = decide(record, task, &exact);
  }
  if (job.call.writes) job.table.edit({Edit::Kind::scale, decision.scale});
  return decision;
}

inline void clamp_all(const Job& job) {
  agree(job, nullptr);
  job.table.edit({Edit::Kind::clamp, bit_cast<double>(job.call.limit_bits)});
}

inline void scale_all(const Job& job, const double& scale) {
  if (!is_finite(scale)) fail({"scale_grads: the scale must be finite, but is ", scale});
  agree(job, nullptr);
  job.table.edit({Edit::Kind::scale, scale});
}

inline void compare_copies_exactly(const Job& job) {
  const IeeeMode ieee;
  agree(job, nullptr);
  CopyCheck(*job.channel, job.table, nullptr).run(job.call.operation);
}

}  // namespace shardwise::detail
