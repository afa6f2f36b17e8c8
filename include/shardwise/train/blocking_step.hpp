// A step of one optimizer or of several, without their types: norms, one agreed decision, and then each one's update.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "norm_stream.hpp"
#include "shared_options.hpp"

namespace shardwise::detail {

struct StepMember {
  OptimizerCore* core;
  const WrappedStep* wrapped = nullptr;
};

class BlockingStep {
 public:
  /// Collective. The optimizers are different, and are on one mesh. Their clip groups 0 have one norm.
  static StepResult take(std::span<const StepMember> members, const StepOptions& options,
                         NormStreamState* norm_stream) {
    OptimizerCore& first = *members[0].core;
    return first.mesh->run("step",
                           [&] { return first.scratch.get<BlockingStep>().run(members, options, norm_stream); });
  }

 private:
  /// One norm's gradients. `owner` is null for those of all members' clip groups 0.
  struct Norm {
    ClipGroup* group;
    OptimizerCore* owner;
    int clip_group;
  };

  StepResult run(std::span<const StepMember> members, const StepOptions& options, NormStreamState* norm_stream) {
    const IeeeMode ieee;
    members_ = members;
    problems_.clear();
    for (const StepMember& member : members) member.core->begin_step(options, member.wrapped, problems_);
    choose_leader();
    list_norms();
    StepResult result = measure(options, norm_stream);
    for (int i = 0; !result.skipped && i < norms_.size(); ++i)
      norms_[i].group->broadcast.run_if_unequal(*leader_->mesh, norms_[i].group->gradients->table, records_[i]);
    for (const auto& [core, wrapped] : members) {
      core->update(options, result.skipped, has_own_scales_);
      if (wrapped != nullptr) wrapped->finish(!result.skipped, nullptr);
    }
    for (const StepMember& member : members) member.core->end_step(result);
    return result;
  }

  /// Picks the optimizer whose loss scale serves all, and whose count of steps the ranks compare. It prefers one that
  /// has a loss scale, and then the most steps, so that the order of the arguments does not matter.
  void choose_leader() {
    leader_ = members_[0].core;
    for (const auto& [core, wrapped] : members_.subspan(1)) {
      const auto rank = [](const OptimizerCore* of) { return std::pair(of->owns_loss_scale, of->progress.steps); };
      const OptimizerCore* other = rank(leader_) < rank(core) ? std::exchange(leader_, core) : core;
      if (!other->owns_loss_scale) continue;
      const StepProgress& theirs = other->progress;
      if (numbers_of(theirs.scaler) != numbers_of(leader_->progress.scaler) ||
          theirs.adapts_scale != leader_->progress.adapts_scale)
        problems_.add(
            {"optimizers that step together have one loss, but theirs have different scales; call set_loss_scale on "
             "one"});
    }
  }

  void list_norms() {
    norms_.clear();
    norms_.push_back({members_.size() > 1 ? &joined_gradients() : leader_->clip_groups.data(), nullptr, 0});
    for (const StepMember& member : members_) {
      for (int i = 1; i < std::ssize(member.core->clip_groups); ++i)
        norms_.push_back({&member.core->clip_groups[i], member.core, i});
    }
    premeasured_.clear();
    for (const StepMember& member : members_) {
      if (member.wrapped != nullptr) premeasured_.push_back(member.wrapped->premeasured);
    }
    if (std::ranges::count(premeasured_, nullptr) > 0) premeasured_.clear();
  }

  ClipGroup& joined_gradients() {
    if (!joined_.gradients) joined_.gradients = std::make_unique<GradSetState>();
    GradSetState& all = *joined_.gradients;
    all.mesh = leader_->mesh;
    all.grid = leader_->grid;
    all.parts.clear();
    std::uint64_t versions = 0;
    for (const StepMember& member : members_) {
      for (const ClipGroup& group : member.core->clip_groups) {
        group.gradients->current();
        versions = mix(versions, group.gradients->table.version);
      }
      all.parts.push_back(member.core->clip_groups[0].gradients.get());
    }
    all.stale |= std::exchange(joined_versions_, versions) != versions;
    if (all.stale) find_shared_parameters();
    problems_.add_all_of(shared_parameters_);
    return joined_;
  }

  /// Only a `ShardedParams` knows to leave a gradient alone that another optimizer will use.
  SHARDWISE_COLD void find_shared_parameters() {
    shared_parameters_.clear();
    Array<Entry> written;
    for (const auto& [core, wrapped] : members_) {
      for (const TrainedParameter& parameter : core->parameters.all) {
        if (parameter.managed && !parameter.batched) continue;
        for (int i = parameter.first_written; i < parameter.end_written; ++i)
          written.push_back(core->written.entries()[i]);
      }
    }
    Aliases aliases;
    aliases.find(written, shared_parameters_);
    for (int i = 0; i < written.size(); ++i) {
      if (aliases.original_of(i) != i)
        shared_parameters_.add({written[i].label(), " belongs to two of the optimizers; give it to one"});
    }
  }

  StepResult measure(const StepOptions& options, NormStreamState* norm_stream) {
    NormOptions norm =
        norm_stream != nullptr ? merged_options(options.norm, norm_stream->options, problems_) : options.norm;
    if (norm_stream != nullptr) leader_->check_one_loss_scale(norm_stream->options, problems_);
    if (leader_->owns_loss_scale) norm.loss_scale = leader_->progress.scaler.scale;
    MeshState& mesh = *leader_->mesh;
    std::uint64_t flags = 0;
    for (const StepMember& member : members_) {
      flags |= member.core->replicas.flags();
      if (member.core->custom_update && norm.p < 1)
        problems_.add({"Muon needs a norm of order 1 or more, to keep its products finite"});
    }
    records_.assign(norms_.size(), {{.flags = flags}, {}});
    results_.resize(norms_.size());
    bool finite = true;
    bool skipped = false;
    GradTable* fed = nullptr;
    PowerSum largest_squares;
    for (int i = 0; i < norms_.size(); ++i) {
      NormCall call = call_for(norms_[i], options, norm);
      GradTable* table = &norms_[i].group->gradients->current();
      shared_options_.begin(*table);
      for_each_member_of(norms_[i], [&](OptimizerCore& core) {
        shared_options_.add(core, norms_[i].clip_group, leader_->progress.steps - core.progress.steps);
      });
      table->host.prepare(table->on_host.list(), leader_->cores());
      call.norm_stream = norm_stream;
      if (norm_stream != nullptr) table = fed = &norm_stream->finish_for(*table, norms_.size(), problems_);
      const ProfilerRange range(table->device.get(), call.operation);
      await_offloads(mesh, *table);
      NormContext context = context_for_set(call, *table, mesh);
      context.more_problems = &problems_;
      context.shared = shared_options_.values();
      context.step_record = &records_[i];
      const Decision decision = take_norm(context);
      results_[i] = result_of<float>(decision);
      finite &= decision.finite;
      for_each_member_of(norms_[i], [&](OptimizerCore& core) {
        core.results[norms_[i].clip_group] = results_[i];
        skipped |= core.skip_rule(options.skip_above, norm.p).applies(decision, norm.loss_scale);
      });
      const PowerSum& squares = records_[i].measurement.counted.squares;
      if (i == 0 || two_norm(largest_squares) < two_norm(squares)) largest_squares = squares;
    }
    // The tolerance for copies comes from the largest clip group's norm, or noise in a small group would fail the step.
    const NormCall call{.operation = "step", .options = norm};
    for (int i = 0; finite && i < norms_.size(); ++i) {
      GradTable& table = fed != nullptr ? *fed : norms_[i].group->gradients->table;
      check_copies(context_for_set(call, table, mesh), records_[i], largest_squares);
    }
    compare_replicas();
    has_own_scales_ = false;
    if (norm.adaptive != nullptr && !skipped) {
      norm.adaptive->commit();
      skipped = norm.adaptive->skips_step();
      hand_out(norm.adaptive->own_scales());
    }
    return {{results_[0].norm, results_[0].scale, finite}, skipped, ClipResults(results_)};
  }

  /// The first norm lists the parameters that take part in this order. No scales means that one serves them all.
  void hand_out(std::span<const double> scales) {
    has_own_scales_ = !scales.empty();
    if (!has_own_scales_) return;
    std::size_t next = 0;
    for (const StepMember& member : members_) {
      for (TrainedParameter& parameter : member.core->parameters.all) {
        if (parameter.batched && parameter.key.clip_group == 0) parameter.own_scale = scales[next++];
      }
    }
  }

  NormCall call_for(const Norm& which, const StepOptions& options, const NormOptions& norm) {
    NormCall call =
        leader_->norm_call(options, norm, which.owner != nullptr ? which.group : nullptr, norms_.size(), true);
    call.hashes_copies = true;
    if (which.owner == nullptr) call.premeasured = premeasured_;
    return call;
  }

  template <class Visit>
  void for_each_member_of(const Norm& which, const Visit& visit) const {
    for (const StepMember& member : members_) {
      if (which.owner == nullptr || which.owner == member.core) visit(*member.core);
    }
  }

  /// Stages may have different numbers of optimizers, so all their copies are compared in one call.
  void compare_replicas() {
    if (members_.size() == 1) return leader_->replicas.compare(records_[0].agreement);
    if (!Replicas::must_compare(records_[0].agreement)) return;
    Replicas all;
    for (const StepMember& member : members_) all.join(member.core->replicas);
    all.compare(records_[0].agreement);
    for (const StepMember& member : members_) member.core->replicas.note_compared();
  }

  std::span<const StepMember> members_;
  OptimizerCore* leader_ = nullptr;
  bool has_own_scales_ = false;
  Problems problems_;
  Array<Norm> norms_;
  Array<Record> records_;      // for each norm
  Array<ClipResult> results_;  // for each norm
  Array<const Measurement*> premeasured_;
  SharedOptions shared_options_;
  ClipGroup joined_;
  std::uint64_t joined_versions_ = 0;
  Problems shared_parameters_;
};

}  // namespace shardwise::detail
