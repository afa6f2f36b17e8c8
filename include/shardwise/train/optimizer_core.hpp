// The optimizer's step without its types: norms, one agreed decision, and one pass.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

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
};

class OptimizerCore {
 public:
  OptimizerCore(std::shared_ptr<MeshState> state, const Grid& ranks) : mesh(std::move(state)), grid(ranks) {
    add_clip_group(0);
  }

  std::shared_ptr<MeshState> mesh;
  Grid grid;
  std::vector<ClipGroup> clip_groups;
  std::vector<Storage> storage;
  StateDict state;
  double steps = 0;  // a double, so that it can be an entry of the state
  bool uses_all_cores = false;
  /// What `add` found. It cannot throw, since only one rank might.
  Problems problems;
  void (*order_streams)(CudaStream, CudaStream) = nullptr;

  int add_clip_group(const double& max_norm) {
    ClipGroup& group = clip_groups.emplace_back(ClipGroup{std::make_unique<SetState>(), max_norm});
    group.gradients->mesh = mesh;
    group.gradients->grid = grid;
    results_.resize(clip_groups.size());
    return static_cast<int>(clip_groups.size()) - 1;
  }

  /// Views are in the order of `UpdateStreams`.
  void add(std::span<const ViewData* const> views, int group, int clip_group, const UpdateKernels& kernels) {
    CudaStream stream = views[0]->memory.stream;
    UpdateBatch* batch = nullptr;
    for (UpdateBatch& known : batches_) batch = known.takes(group, clip_group, kernels, stream) ? &known : batch;
    (batch != nullptr ? *batch : batches_.emplace_back(group, clip_group, kernels, stream)).add(views);
    for (int s = 0; s < UpdatePiece::may_be_strided; ++s) {
      if (views[s] != nullptr)
        written_.add({views[s]->memory, written_.keep(*views[s]), {.argument = s, .is_gradient = false}});
    }
    checked_ = false;
  }

  /// `settings_of(group, step, problems)` gives a group's settings.
  template <class SettingsOf>
  StepResult step(const StepOptions& options, StreamState* stream, SettingsOf settings_of) {
    return mesh->run("step", [&] {
      const IeeeMode ieee;
      step_problems_ = problems;
      for (UpdateBatch& batch : batches_) batch.settings = settings_of(batch.group, steps + 1, step_problems_);
      if (is_nan(options.skip_above) || is_negative(options.skip_above))
        step_problems_.add({"skip_above must be 0 or more, but is ", options.skip_above});
      if (!checked_ && problems.empty()) check_memory();
      const StepResult result = measure(options, stream);
      if (!result.skipped) update(options);
      for (const ClipGroup& group : clip_groups) {
        if (result.skipped && options.zero_grads) group.gradients->table.edit({Edit::Kind::zero, 0});
      }
      return result;
    });
  }

 private:
  [[nodiscard]] Cores cores() const {
    return uses_all_cores && mesh->cores.chosen == 0 ? Cores{mesh->cores.share, mesh->cores.share} : mesh->cores;
  }

  SHARDWISE_COLD void check_memory() {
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
      for (UpdateBatch& batch : batches_) batch.prepare();
    });
    checked_ = all.problems.empty();
    streams_ = std::move(all.streams);
    if (!checked_) step_problems_ = all.problems;
  }

  struct Agreed {
    const StepOptions* options;
    std::size_t clip_groups;
    double steps;

    static std::string text_of(const void* self) {
      const auto& agreed = *static_cast<const Agreed*>(self);
      return text({", skip_above = ", agreed.options->skip_above, ", clip groups = ", agreed.clip_groups,
                   ", steps taken = ", agreed.steps});
    }
  };

  StepResult measure(const StepOptions& options, StreamState* stream) {
    const Agreed agreed{&options, clip_groups.size(), steps};
    bool finite = true;
    bool too_large = false;
    for (std::size_t i = 0; i < clip_groups.size(); ++i) {
      Call call = clip_call<Use::read>(i == 0 ? options.max_norm : clip_groups[i].max_norm,
                                       stream != nullptr ? stream->options : options.norm);
      call.operation = "step";
      call.more_hash = hash_of(bits_of(options.skip_above), clip_groups.size(), bits_of(steps));
      call.more_text = Agreed::text_of;
      call.more_context = &agreed;
      if (i > 0) call.options.statistics = nullptr;
      GradTable* table = &clip_groups[i].gradients->current();
      table->host.prepare(table->on_host.list(), cores());
      if (stream != nullptr) table = &streamed_table(*stream, *table, call);
      const ProfilerRange range(table->device.get(), call.operation);
      await_offloads(*mesh, *table);
      const Decision decision = take_norm({call, *table, &channel_for_sets(*mesh), mesh.get(), &step_problems_});
      results_[i] = result_of<float>(decision);
      finite &= decision.finite;
      too_large |= FloatFormat::widen(decision.float_norm_bits) > magnitude_bits(options.skip_above);
    }
    return {{results_[0].norm, results_[0].scale, finite}, !finite || too_large, results_};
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
    for (UpdateBatch& batch : batches_) {
      batch.settings.set_scale(results_[batch.clip_group].scale);
      batch.settings.zeroes_gradients = options.zero_grads;
      if (batch.on_host()) {
        host_bytes += batch.bytes();
        continue;
      }
      for (CudaStream other : streams_) order_streams(other, batch.stream());
      batch.upload(batch.stream());
      batch.enqueue(nullptr, batch.stream());
      for (CudaStream other : streams_) order_streams(batch.stream(), other);
    }
    const int workers = workers_for(cores(), host_bytes);
    run_workers(workers, [&](int worker) {
      for (const UpdateBatch& batch : batches_) {
        if (batch.on_host()) batch.run_share(worker, workers);
      }
    });
    ++steps;
  }

  std::vector<UpdateBatch> batches_;
  std::vector<ClipResult> results_;
  GradList written_;
  Array<CudaStream> streams_;
  Problems step_problems_;
  bool checked_ = false;
};

}  // namespace detail
}  // namespace shardwise
