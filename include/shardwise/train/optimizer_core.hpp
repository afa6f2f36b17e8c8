// The optimizer's step without its types: norms, one agreed decision, and one pass.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "loss_scaler.hpp"
#include "norm_stream.hpp"
#include "rules.hpp"
#include "state_dict.hpp"
#include "update_batch.hpp"

namespace shardwise {

struct StepOptions {
  /// For clip group 0. Infinity does not clip.
  double max_norm = inf;
  /// With a `NormStream`, the stream's own options apply instead.
  NormOptions norm{};
  /// Skip the step if any clip group's norm is above this.
  double skip_above = inf;
  /// Zero the gradients in the same pass. A skipped step zeroes them too, or its NaN would stay.
  bool zero_grads = false;
};

struct StepResult : ClipResult {
  /// No parameter and no optimizer state was changed.
  bool skipped = false;
  /// Each clip group's result, the first being this one's own. It lasts until the next step.
  std::span<const ClipResult> clip_groups;
};

namespace detail {

struct ClipGroup {
  std::unique_ptr<SetState> gradients;
  double max_norm = 0;
  Array<int> group_of_gradient{};
};

/// An optimizer's part on the device, which exists once it has stepped asynchronously. See step_async.cuh.
class DeviceSteps {
 public:
  virtual ~DeviceSteps() = default;

  /// Waits for the steps so far, and copies their progress to the host.
  virtual void pull() = 0;
  /// Enqueues a copy of the host's progress and options to the device.
  virtual void push() = 0;
  /// After a step has ended. Throws if options are unpublished, and else gives each clip group's result.
  virtual std::span<const ClipResult> conclude() = 0;
  /// What was wrong with the options that were published.
  virtual Problems take_option_problems() = 0;
};

class OptimizerCore {
 public:
  OptimizerCore(std::shared_ptr<MeshState> mesh_state, const Grid& ranks) : mesh(std::move(mesh_state)), grid(ranks) {
    add_clip_group(0);
    StateData count("step", as_view(std::span(&progress.steps, 1)));
    count.before_use = [this] { pull(); };
    count.after_load = [this] { push(); };
    state.add(StateEntry(std::move(count)));
  }

  OptimizerCore(const OptimizerCore&) = delete;
  OptimizerCore& operator=(const OptimizerCore&) = delete;

  // Asynchronous steps may still be using the members.
  virtual ~OptimizerCore() { on_device.reset(); }

  std::shared_ptr<MeshState> mesh;
  Grid grid;
  std::vector<ClipGroup> clip_groups;
  std::vector<ClipResult> results;  // one for each of those
  std::vector<UpdateBatch> batches;
  std::vector<Storage> storage;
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
  [[nodiscard]] virtual UpdateSettings settings_of(int group, double step) const = 0;

  int add_clip_group(const double& max_norm) {
    ClipGroup& group = clip_groups.emplace_back(ClipGroup{std::make_unique<SetState>(), max_norm});
    group.gradients->mesh = mesh;
    group.gradients->grid = grid;
    results.resize(clip_groups.size());
    return static_cast<int>(clip_groups.size()) - 1;
  }

  /// Views are in the order of `UpdateStreams`.
  void add(std::span<const ViewData* const> views, int group, int clip_group, const UpdateKernels& kernels) {
    clip_groups[clip_group].group_of_gradient.push_back(group);
    CudaStream stream = views[0]->memory.stream;
    UpdateBatch* batch = nullptr;
    for (UpdateBatch& known : batches) batch = known.takes(group, clip_group, kernels, stream) ? &known : batch;
    (batch != nullptr ? *batch : batches.emplace_back(group, clip_group, kernels, stream)).add(views);
    for (int s = 0; s < UpdatePiece::may_be_strided; ++s) {
      if (views[s] != nullptr)
        written_.add({views[s]->memory, written_.keep(*views[s]), {.argument = s, .is_gradient = false}});
    }
    checked_ = false;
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

  /// Checks the tensors' memory, if that has not been done since the last `add`.
  void check_tensors(Problems& found) {
    if (!checked_ && problems.empty()) check_memory(found);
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
    if (grid.size == 1 || !table.problems.empty() || !problems.empty()) return shared_;
    hash_groups(group_hashes_);
    for (const Listing& listing : table.sharings.listings)
      shared_.push_back({{listing.ranks}, "options for its parameter groups"});
    for (int i = 0; i < table.fates.size(); ++i) {
      const Standing standing = table.fates[i].standing;
      if (standing.sharing < 0) continue;
      shared_[table.sharings.kinds[standing.sharing].listing].listing.hash +=
          hash_of(standing.ordinal, group_hashes_[clip_groups[clip_group].group_of_gradient[i]]);
    }
    return shared_;
  }

  StepResult step(const StepOptions& options, StreamState* stream) {
    return mesh->run("step", [&] {
      const IeeeMode ieee;
      pull();
      step_problems_.clear();
      check_step(options, step_problems_);
      if (stream != nullptr) check_one_loss_scale(stream->options, step_problems_);
      check_groups(step_problems_);
      check_scaler(step_problems_, progress.scaler);
      check_tensors(step_problems_);
      const StepResult result = measure(options, stream);
      if (!result.skipped) update(options);
      for (const ClipGroup& group : clip_groups) {
        if (result.skipped && options.zero_grads) group.gradients->table.edit({Edit::Kind::zero, 0});
      }
      progress.advance(result.finite, result.skipped);
      push();
      return result;
    });
  }

 private:
  [[nodiscard]] Cores cores() const {
    return uses_all_cores && mesh->cores.chosen == 0 ? Cores{mesh->cores.share, mesh->cores.share} : mesh->cores;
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
      for (UpdateBatch& batch : batches) batch.prepare();
    });
    checked_ = all.problems.empty();
    streams = std::move(all.streams);
    if (!checked_) found = all.problems;
  }

  StepResult measure(const StepOptions& options, StreamState* stream) {
    NormOptions norm = stream != nullptr ? stream->options : options.norm;
    if (owns_loss_scale) norm.loss_scale = progress.scaler.scale;
    bool finite = true;
    bool skipped = false;
    for (int i = 0; i < static_cast<int>(clip_groups.size()); ++i) {
      Call call = norm_call(i, options, norm, true);
      const std::span<const SharedValue> shared = shared_options(i);
      GradTable* table = &clip_groups[i].gradients->current();
      table->host.prepare(table->on_host.list(), cores());
      if (stream != nullptr) table = &streamed_table(*stream, *table, call);
      const ProfilerRange range(table->device.get(), call.operation);
      await_offloads(*mesh, *table);
      const Decision decision =
          take_norm({call, *table, &channel_for_sets(*mesh), mesh.get(), &step_problems_, shared});
      results[i] = result_of<float>(decision);
      finite &= decision.finite;
      skipped |= calls_for_skip(decision, options.skip_above);
    }
    return {{results[0].norm, results[0].scale, finite}, skipped, results};
  }

  GradTable& streamed_table(StreamState& stream, const GradTable& own, Call& call) {
    GradTable& fed = stream.finish();
    call.stream = &stream;
    fed.list.add_unverified_of(own.list);
    if (!own.problems.empty()) step_problems_ = own.problems;
    if (clip_groups.size() > 1)
      step_problems_.add({"a NormStream gives one norm, but the optimizer has ", clip_groups.size(), " clip groups"});
    if (StreamState::elements_of(fed) != StreamState::elements_of(own)) {
      step_problems_.add({"the NormStream was fed ", StreamState::elements_of(fed),
                          " elements, but the optimizer's gradients have ", StreamState::elements_of(own)});
    }
    return fed;
  }

  void update(const StepOptions& options) {
    std::int64_t host_bytes = 0;
    for (UpdateBatch& batch : batches) {
      batch.settings = settings_of(batch.group, progress.steps + 1);
      batch.settings.set_scale(results[batch.clip_group].scale);
      batch.settings.zeroes_gradients = options.zero_grads;
      if (batch.on_host()) {
        host_bytes += batch.bytes();
        continue;
      }
      for (CudaStream other : streams) order_streams(other, batch.stream());
      batch.upload(batch.stream());
      batch.enqueue(nullptr, batch.stream());
      for (CudaStream other : streams) order_streams(batch.stream(), other);
    }
    const int workers = workers_for(cores(), host_bytes);
    run_workers(workers, [&](int worker) {
      for (const UpdateBatch& batch : batches) {
        if (batch.on_host()) batch.run_share(worker, workers);
      }
    });
  }

  GradList written_;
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
    for (const UpdateBatch& batch : batches) check_options(found, groups[batch.group]);
    if constexpr (std::is_same_v<Options, SgdOptions>) {
      for (const int group : stateless_groups) {
        if (groups[group].momentum != 0)
          found.add({"group ", group, " has no state for momentum; set it before adding parameters"});
      }
    }
  }

  void hash_groups(Array<std::uint64_t>& hashes) const override {
    hashes.clear();
    for (const Options& options : groups) hashes.push_back(hash_of_options(options));
  }

  [[nodiscard]] UpdateSettings settings_of(int group, double step) const override {
    return settings_for(groups[group], step);
  }
};

}  // namespace detail
}  // namespace shardwise
