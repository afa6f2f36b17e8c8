// The optimizer's step without its types: norms, one agreed decision, and one pass.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "../ops/norm/first_copy.hpp"
#include "loss_scaler.hpp"
#include "managed_gradients.hpp"
#include "norm_stream.hpp"
#include "rules.hpp"
#include "state_dict.hpp"
#include "step_options.hpp"

namespace shardwise::detail {

struct ClipGroup {
  std::unique_ptr<SetState> gradients;
  double max_norm = 0;
  FirstCopies first_copies{};
};

/// An optimizer's part on the device, which exists once it has stepped asynchronously. See step_async.cuh.
class DeviceSteps {
 public:
  virtual ~DeviceSteps() = default;

  /// Waits for the steps so far, and copies their progress to the host.
  virtual void pull() = 0;
  /// Enqueues a copy of the host's progress and options to the device.
  virtual void push() = 0;
  /// After a step has ended. Throws if options are unpublished, and else completes the result.
  virtual void conclude(StepResult& result) = 0;
  /// When the host takes a result. It gives what was wrong with the options that were published.
  virtual Problems note_outcome(bool failed) = 0;
};

class OptimizerCore {
 public:
  OptimizerCore(std::shared_ptr<MeshState> mesh_state, const Grid& ranks) : mesh(std::move(mesh_state)), grid(ranks) {
    add_clip_group(0);
    for (SetState* set : {&copies[0], &copies[1]}) attach(*set);
    // A parameter that is left out of a load keeps its own count, though the optimizer's changes.
    const auto bring_up_to_date = [this] {
      pull();
      for (TrainedParameter& parameter : parameters.all) parameter.update_count(progress.steps);
    };
    const auto take_counts = [this] {
      for (TrainedParameter& parameter : parameters.all) parameters.take_count(parameter, progress.steps);
      push();
    };
    add_count("step", progress.steps, bring_up_to_date, take_counts);
  }

  OptimizerCore(const OptimizerCore&) = delete;
  OptimizerCore& operator=(const OptimizerCore&) = delete;

  // Asynchronous steps may still be using the members.
  virtual ~OptimizerCore() { on_device.reset(); }

  std::shared_ptr<MeshState> mesh;
  Grid grid;
  std::vector<ClipGroup> clip_groups;
  std::vector<ClipResult> results;  // one for each of those
  ParameterList parameters;
  std::vector<Storage> storage;
  /// The parameters, and their state, whose copies on other ranks must be equal.
  SetState copies[2];
  bool device_must_hash_copies = false;
  StateDict state;
  StepProgress progress;
  /// Whether `progress` has the loss scale, and not each step's options.
  bool owns_loss_scale = false;
  bool uses_all_cores = false;
  /// What `add` found. It cannot throw, since only one rank might.
  Problems problems;
  /// Those of the CUDA tensors, once `check_tensors` has run.
  Array<CudaStream> streams;
  void (*order_streams)(CudaStream, CudaStream) = nullptr;
  std::shared_ptr<DeviceSteps> on_device;

  virtual void check_groups(Problems& found) const = 0;
  virtual void hash_groups(Array<std::uint64_t>& hashes) const = 0;
  [[nodiscard]] virtual SkipRule skip_rule(const double& skip_above, const double& p) const = 0;
  [[nodiscard]] virtual UpdateSettings settings_of(int group, double step) const = 0;

  int add_clip_group(const double& max_norm) {
    attach(*clip_groups.emplace_back(ClipGroup{std::make_unique<SetState>(), max_norm}).gradients);
    results.resize(clip_groups.size());
    return static_cast<int>(clip_groups.size()) - 1;
  }

  /// Views are in the order of `UpdateStreams`. The gradient has just been added to its clip group.
  void add(std::string_view name, std::span<const ViewData* const> views, const BatchKey& key,
           std::shared_ptr<ManagedGradient> managed) {
    // Stages may have their own names for a tied parameter, and must still round it alike.
    const ParameterPiece piece(views, views[0]->is_tied() ? 0 : hash_of_text(name));
    const int place = clip_groups[key.clip_group].gradients->fixed.entries.size() - 1;
    TrainedParameter& parameter = parameters.add(name, {piece, key, place, std::move(managed)});
    if (parameter.managed) managed_.add(parameter);
    const auto bring_up_to_date = [this, &parameter] {
      pull();
      parameter.update_count(progress.steps);
    };
    const auto take_count = [this, &parameter] {
      parameters.take_count(parameter, progress.steps);
      if (parameters.changed()) push();  // so that a replay fails
    };
    if (!views[0]->absent) add_count(text({name, ".step"}), parameter.steps, bring_up_to_date, take_count, "step");
    for (int s = 0; s < UpdatePiece::may_be_strided; ++s) {
      if (views[s] != nullptr)
        written_.add({views[s]->memory, written_.keep(*views[s]), {.argument = s, .is_gradient = false}});
    }
    checked_ = false;
    unequal_copies_possible_ |= Agreement::has_new_parameters;
    device_must_hash_copies = true;
  }

  /// Comes after each load into a parameter or its state.
  void note_load() {
    unequal_copies_possible_ |= Agreement::has_new_parameters | Agreement::has_loaded_state;
    device_must_hash_copies = true;
  }

  void require_no_device_part(const char* what) const {
    if (on_device)
      fail({what, " after step_async, publish_options or device_loss_scale, which fix the list of parameters"});
  }

  void pull() const {
    if (on_device) on_device->pull();
  }

  void push() const {
    if (on_device) on_device->push();
  }

  void set_loss_scale(const LossScaler& scaler, bool adapts) {
    pull();
    progress.scaler = scaler;
    progress.adapts_scale = adapts;
    owns_loss_scale = true;
    push();
  }

  /// Brings the batches up to date, and checks the tensors if they may have changed.
  void check_tensors(Problems& found) {
    check_list_is_fixed(found);
    if (!problems.empty() || (on_device && parameters.changed())) return;
    if (parameters.changed()) {
      parameters.make_batches(progress.steps);
      leave_out_gradients();
      checked_ = false;
    }
    if (!checked_ || written_.any_expired()) check_memory(found);
  }

  void check_list_is_fixed(Problems& found) {
    if (on_device && parameters.changed() && parameters.differs_from_batches())
      found.add({"after step_async, all steps need the same parameters, each having missed as many steps as before"});
  }

  /// Comes before the part on the device is made, which keeps the batches as they then are.
  void fix_list() {
    if (parameters.any_sits_out()) fail({"a parameter cannot sit out an asynchronous step; use step"});
    managed_.assume_all_used();
    Problems found_again_by_each_step;
    check_tensors(found_again_by_each_step);
  }

  void begin_async_step(Problems& found) {
    managed_.begin_async_step(found);
    check_tensors(found);
  }

  void check_step(const StepOptions& options, Problems& found) const {
    if (!problems.empty()) found = problems;
    if (is_nan(options.skip_above) || is_negative(options.skip_above))
      found.add({"skip_above must be 0 or more, but is ", options.skip_above});
    check_one_loss_scale(options.norm, found);
  }

  /// One clip group's norm. It refers to this object, and holds until the next such call. An asynchronous step
  /// leaves out the progress, which its kernels compare.
  Call norm_call(int clip_group, const StepOptions& options, const NormOptions& norm, bool with_progress) {
    Call call = clip_call<Use::read>(clip_group == 0 ? options.max_norm : clip_groups[clip_group].max_norm, norm);
    call.operation = "step";
    agreed_.clear();
    agreed_.push_back({"skip_above", options.skip_above});
    agreed_.push_back({"zero_grads", options.zero_grads});
    agreed_.push_back({"clip groups", clip_groups.size()});
    if (with_progress) agreed_.push_back({"steps taken", progress.steps});
    if (with_progress && owns_loss_scale) agreed_.push_back({"hash of the loss scaler", progress.hash()});
    call.more = agreed_;
    if (clip_group > 0) call.options.statistics = nullptr;
    return call;
  }

  /// Ranks that share a parameter must give it the same options. The result holds until the next such call.
  std::span<const SharedValue> shared_options(int clip_group) {
    const GradTable& table = clip_groups[clip_group].gradients->current();
    shared_.clear();
    if (grid.size == 1 || !table.problems.empty() || !problems.empty() || parameters.changed()) return shared_;
    hash_groups(group_hashes_);
    for (const Listing& listing : table.sharings.listings)
      shared_.push_back({{listing.ranks}, "options for its parameter groups, or counts of steps,"});
    int entry = 0;
    for (const TrainedParameter& parameter : parameters.all) {
      if (parameter.key.clip_group != clip_group || !parameter.batched) continue;
      const Standing standing = table.fates[entry++].standing;
      if (standing.sharing < 0) continue;
      shared_[table.sharings.kinds[standing.sharing].listing].listing.hash +=
          hash_of(standing.ordinal, group_hashes_[parameter.key.group], bits_of(parameter.key.missed_steps));
    }
    return shared_;
  }

  StepResult step(const StepOptions& options, StreamState* stream) {
    return mesh->run("step", [&] {
      const IeeeMode ieee;
      pull();
      managed_.find_unused(*mesh, grid);
      step_problems_.clear();
      check_step(options, step_problems_);
      check_tensors(step_problems_);
      check_groups(step_problems_);
      check_scaler(step_problems_, progress.scaler);
      StepResult result = measure(options, stream);
      if (!result.skipped) take_first_copies();
      update(options, result.skipped);
      result.saturated = parameters.take_saturated();
      managed_.end_step();
      parameters.end_step();
      progress.advance(result.finite, result.skipped);
      push();
      return result;
    });
  }

 private:
  [[nodiscard]] Cores cores() const {
    return uses_all_cores && mesh->cores.chosen == 0 ? Cores{mesh->cores.share, mesh->cores.share} : mesh->cores;
  }

  void attach(SetState& set) const {
    set.mesh = mesh;
    set.grid = grid;
  }

  void add_count(std::string_view name, double& count, std::function<void()> before_use,
                 std::function<void()> after_load, const char* older_name = nullptr) {
    StateData entry(name, as_view(std::span(&count, 1)));
    entry.view.owner = lifetime_of_counts_.watch();
    entry.before_use = std::move(before_use);
    entry.after_load = std::move(after_load);
    entry.is_count = true;
    entry.older_name = older_name;
    state.add(StateEntry(std::move(entry)));
  }

  SHARDWISE_COLD void leave_out_gradients() {
    for (const ClipGroup& group : clip_groups) {
      group.gradients->left_out.clear();
      group.gradients->stale = true;
    }
    for (const TrainedParameter& parameter : parameters.all) {
      if (!parameter.batched)
        clip_groups[parameter.key.clip_group].gradients->left_out.push_back(parameter.place_in_clip_group);
    }
  }

  /// Collective. `flags` are those of all ranks.
  void compare_copies(std::uint64_t flags) {
    for (const int i : {0, 1}) {
      if (grid.size == 1 || (flags & (i == 0 ? Agreement::has_new_parameters : Agreement::has_loaded_state)) == 0)
        continue;
      const Call call{.operation = "step, which needs equal copies of each parameter and its state"};
      compare_copies_exactly({call, copies[i].current(), &channel_for_sets(*mesh), mesh.get()});
    }
    unequal_copies_possible_ = 0;
  }

  void check_one_loss_scale(const NormOptions& norm, Problems& found) const {
    if (owns_loss_scale && bits_of(norm.loss_scale) != bits_of(1.0))
      found.add({"the optimizer has a loss scale from set_loss_scale, so leave loss_scale out of the options"});
  }

  SHARDWISE_COLD void check_memory(Problems& found) {
    CheckedList all;
    all.refill([&] {
      all.list.add_all_of(written_);
      all.check_entries({&grid, mesh.get()});
      if (all.problems.empty()) all.check_whereabouts(mesh->cuda.get(), nullptr);
      all.find_aliases();
      for (int i = 0; i < all.list.entries.size(); ++i) {
        if (all.original_of(i) == i) continue;
        all.problems.add({all.list.entries[all.original_of(i)].label(), " and ", all.list.entries[i].label(),
                          " are the same elements; add each parameter once"});
      }
      for (UpdateBatch& batch : parameters.batches) batch.prepare();
    });
    checked_ = all.problems.empty();
    streams = std::move(all.streams);
    if (!checked_) found = all.problems;
  }

  StepResult measure(const StepOptions& options, StreamState* stream) {
    NormOptions norm = stream != nullptr ? merged_options(options.norm, stream->options, step_problems_) : options.norm;
    if (stream != nullptr) check_one_loss_scale(stream->options, step_problems_);
    if (owns_loss_scale) norm.loss_scale = progress.scaler.scale;
    bool finite = true;
    bool skipped = false;
    const int count = static_cast<int>(clip_groups.size());
    records_.assign(count, {{.flags = unequal_copies_possible_}, {}});
    GradTable* fed = nullptr;
    PowerSum largest_squares;
    for (int i = 0; i < count; ++i) {
      Call call = norm_call(i, options, norm, true);
      call.hashes_copies = true;
      const std::span<const SharedValue> shared = shared_options(i);
      GradTable* table = &clip_groups[i].gradients->current();
      table->host.prepare(table->on_host.list(), cores());
      if (stream != nullptr) table = fed = &streamed_table(*stream, *table, call);
      const ProfilerRange range(table->device.get(), call.operation);
      await_offloads(*mesh, *table);
      const Decision decision =
          take_norm({call, *table, &channel_for_sets(*mesh), mesh.get(), &step_problems_, shared, &records_[i]});
      results[i] = result_of<float>(decision);
      finite &= decision.finite;
      skipped |= skip_rule(options.skip_above, norm.p).applies(decision, norm.loss_scale);
      const PowerSum& squares = records_[i].measurement.counted.squares;
      if (i == 0 || two_norm(largest_squares) < two_norm(squares)) largest_squares = squares;
    }
    // Noise in a small clip group is judged beside the largest one.
    const Call call{.operation = "step", .options = norm};
    for (int i = 0; finite && i < count; ++i) {
      GradTable& table = fed != nullptr ? *fed : clip_groups[i].gradients->table;
      check_copies({call, table, &channel_for_sets(*mesh), mesh.get()}, records_[i], largest_squares);
    }
    compare_copies(records_[0].agreement.flags);
    return {{results[0].norm, results[0].scale, finite}, skipped, ClipResults(results)};
  }

  /// Collective, in the clip groups whose gradients have copies that are not bit-equal.
  void take_first_copies() {
    for (int i = 0; i < records_.size(); ++i) {
      if (records_[i].measurement.hash == 0) continue;
      GradTable& table = clip_groups[i].gradients->table;
      FirstCopies& first = clip_groups[i].first_copies;
      first.list(table);
      if (!mesh->cuda || records_[i].agreement.has(Agreement::has_copies_on_host)) {
        first.pass_through_host(mesh->for_host_bytes(), table.device.get());
      } else if (table.uses_cuda()) {
        first.pass_on_device(*mesh->cuda, *table.device, nullptr, true);
        mesh->cuda->wait();
      }
    }
  }

  GradTable& streamed_table(StreamState& stream, const GradTable& own, Call& call) {
    GradTable& fed = stream.finish();
    call.stream = &stream;
    fed.list.add_unverified_of(own.list);
    if (!own.problems.empty()) step_problems_ = own.problems;
    if (clip_groups.size() > 1)
      step_problems_.add({"a NormStream gives one norm, but the optimizer has ", clip_groups.size(), " clip groups"});
    const auto differ = [&](bool row_by_row) {
      return StreamState::coverage_of(fed, row_by_row) != StreamState::coverage_of(own, row_by_row);
    };
    if (fed.problems.empty() && differ(false) && differ(true))
      step_problems_.add({"the NormStream was fed other elements than the optimizer's gradients, or other placements"});
    return fed;
  }

  void update(const StepOptions& options, bool skipped) {
    std::int64_t host_bytes = 0;
    const UpdateBatch* with_f16 = nullptr;
    for (UpdateBatch& batch : parameters.batches) {
      batch.settings = settings_of(batch.key.group, progress.steps - batch.key.missed_steps + 1);
      batch.settings.set_scale(results[batch.key.clip_group].scale);
      batch.settings.zeroes_gradients = options.zero_grads || batch.key.clears_gradients;
      batch.settings.skips = skipped || batch.key.is_idle;
      if (!batch.has_work()) continue;
      if (batch.on_host()) {
        host_bytes += batch.bytes();
        continue;
      }
      for (CudaStream other : streams) order_streams(other, batch.key.stream);
      batch.upload(batch.key.stream);
      batch.enqueue(nullptr, batch.key.stream);
      for (CudaStream other : streams) order_streams(batch.key.stream, other);
      if (batch.key.kernels.has_f16) with_f16 = &batch;
    }
    const int workers = workers_for(cores(), host_bytes);
    run_workers(workers, [&](int worker) {
      for (const UpdateBatch& batch : parameters.batches) {
        if (batch.on_host() && batch.has_work()) batch.run_share(worker, workers);
      }
    });
    // Only f16 is likely enough to saturate to be worth a wait. Each batch's stream follows all the others.
    if (with_f16 != nullptr) with_f16->key.kernels.wait(with_f16->key.stream);
  }

  Lifetime lifetime_of_counts_ = Lifetime::begin();
  GradList written_;
  ManagedGradients managed_{parameters};
  Array<Record> records_;                      // of each clip group
  std::uint64_t unequal_copies_possible_ = 0;  // as flags of the record
  Problems step_problems_;
  Array<NamedValue> agreed_;
  Array<std::uint64_t> group_hashes_;
  Array<SharedValue> shared_;
  bool checked_ = false;
};

/// The core with its groups' options.
template <class Options>
class CoreWith final : public OptimizerCore {
 public:
  CoreWith(std::shared_ptr<MeshState> mesh_state, const Grid& ranks, const Options& options)
      : OptimizerCore(std::move(mesh_state), ranks), groups{options} {}

  std::deque<Options> groups;
  /// The groups that have parameters with no state for momentum.
  Array<int> stateless_groups;

  void check_groups(Problems& found) const override {
    for (const UpdateBatch& batch : parameters.batches) check_options(found, groups[batch.key.group]);
    if constexpr (std::is_same_v<Options, SgdOptions>) {
      for (const int group : stateless_groups) {
        if (groups[group].momentum != 0)
          found.add({"group ", group, " has no state for momentum; set it before adding parameters"});
      }
    }
  }

  [[nodiscard]] SkipRule skip_rule(const double& skip_above, const double& p) const override {
    return SkipRule::of<Options>(skip_above, p);
  }

  void hash_groups(Array<std::uint64_t>& hashes) const override {
    hashes.clear();
    for (const Options& options : groups) hashes.push_back(hash_of_options(options));
  }

  [[nodiscard]] UpdateSettings settings_of(int group, double step) const override {
    return settings_for(groups[group], step);
  }
};

}  // namespace shardwise::detail
