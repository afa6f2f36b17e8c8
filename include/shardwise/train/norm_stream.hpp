// A norm that is taken bucket by bucket, while each is still in the cache.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <utility>

#include "../agreement/some_elements.hpp"
#include "../norm/clip.hpp"

namespace shardwise {
namespace detail {

class NormStreamState final : public CustomPass {
 public:
  NormStreamState(std::shared_ptr<MeshState> state, const Grid& grid, const NormOptions& chosen)
      : mesh(std::move(state)), options(chosen), grid_(grid) {}

  std::shared_ptr<MeshState> mesh;
  NormOptions options;

  template <class Fill>
  void feed(Fill fill) {
    mesh->run_beside_plans("feed", [&] {
      if (std::exchange(finished_, false)) start_over();
      bucket_.build({&grid_, mesh.get()}, [&](GradList& list) {
        const int first = fed_.entries.size();
        fill(fed_);
        list.add_all_of(fed_, first);
      });
      PlansInFlight::of(*mesh).check(bucket_.entries(), false, bucket_.problems);
      bucket_ends_.push_back(fed_.entries.size());
      measure_bucket(options);
      if (problems_.empty()) samples_ += samples_of(bucket_);
    });
  }

  /// Ends the round, and returns the table of all that was fed.
  GradTable& finish() {
    const bool repeats = std::exchange(finished_, true) && !fed_.entries.empty();
    whole_.build({&grid_, mesh.get()}, [&](GradList& list) {
      if (repeats)
        fail({"nothing has been fed to the NormStream since its round ended; each norm, clip or step ends one"});
      list.add_all_of(fed_);
    });
    whole_.list.add_unverified_of(fed_);
    if (!whole_.problems.empty() || bucket_ends_.empty()) return whole_;
    if (!problems_.empty()) whole_.problems = problems_;
    if (problems_.empty() && elements_of(whole_) != elements_ && !reads_alike_again())
      whole_.problems.add(
          {"a buffer was fed to the NormStream twice, and changed in between; each bucket must stay in place and "
           "unchanged until the round ends"});
    await_offloads(*mesh, whole_);
    if (whole_.problems.empty() && samples_of(whole_) != samples_)
      whole_.problems.add({"a bucket changed after it was fed to the NormStream; feed it only once it is final"});
    return whole_;
  }

  /// The same for an optimizer's step. It adds a problem unless what was fed is exactly `own`, the optimizer's
  /// gradients.
  GradTable& finish_for(const GradTable& own, int clip_groups, Problems& problems) {
    GradTable& fed = finish();
    fed.list.add_unverified_of(own.list);
    if (!own.problems.empty()) problems = own.problems;
    if (clip_groups > 1)
      problems.add({"a NormStream gives one norm, but the optimizer has ", clip_groups, " clip groups"});
    const auto differ = [&](bool row_by_row) { return coverage_of(fed, row_by_row) != coverage_of(own, row_by_row); };
    if (fed.problems.empty() && differ(false) && differ(true))
      problems.add({"the NormStream was fed other elements than the optimizer's gradients, or other placements"});
    return fed;
  }

  Measurement measure(const NormContext& context, const MeasureTask& task) override {
    const Measurement total = streamed();
    // Elements that were fed twice must count once, the options may have changed since a bucket was fed, and a step
    // needs hashes of replicas where other calls need sketches. Then the pass is made after all.
    const bool usable = elements_of(context.table) == elements_ && !mixed_tasks_ && task.p == task_.p &&
                        (!task.sketch || (task_.sketch && task_.hashes == task.hashes));
    steps_end_rounds_ = task.hashes;
    return usable ? total : context.table.measure(task);
  }

 private:
  /// A hash of which bytes a table has, and how they count, however they are cut into pieces.
  static std::uint64_t coverage_of(const GradTable& table, bool row_by_row) {
    std::uint64_t sum = 0;
    for (const Pieces* side : {&table.on_host, &table.on_cuda}) {
      for (const Piece& piece : side->pieces) {
        const std::uint64_t kind = hash_of(piece.type, piece.pending ? -1 : piece.copy.index, piece.copy.count);
        const auto address = [&](std::int64_t offset) {
          return mix(kind, reinterpret_cast<std::uintptr_t>(piece.data) + offset * size_of(piece.type));
        };
        if (piece.strides < 0 || !row_by_row) {
          sum += address(piece.count) - address(0) +
                 (piece.strides < 0 ? 0 : hash_of(side->strides[piece.strides].reach()));
          continue;
        }
        const Strides& strides = side->strides[piece.strides];
        for (std::int64_t i = 0; i < piece.count; i += strides.run())
          sum += address(strides.offset_of(i) + strides.run()) - address(strides.offset_of(i));
      }
    }
    return sum;
  }

  static std::int64_t elements_of(const GradTable& table) {
    std::int64_t elements = 0;
    for (const Pieces* side : {&table.on_host, &table.on_cuda}) {
      for (const Piece& piece : side->pieces) elements += piece.count;
    }
    return elements;
  }

  /// A hash of a few elements of each tensor on the host. Reading those on a GPU would take a wait.
  static std::uint64_t samples_of(const GradTable& table) {
    std::uint64_t sum = 0;
    for (const Entry& entry : table.list.entries) {
      if (!entry.memory.on_cuda && entry.count() > 0)
        sum += hash_of(hash_of_some_elements(
            entry.memory, entry.count(), entry.view != nullptr && entry.view->strided ? &entry.view->local : nullptr));
    }
    return sum;
  }

  Measurement streamed() {
    Measurement total = on_host_;
    if (used_cuda_) total.add(bucket_.device->finish_measuring(), task_.p);
    return total;
  }

  /// Whether measuring each bucket once more gives the same sums.
  SHARDWISE_COLD bool reads_alike_again() {
    if (mixed_tasks_) return true;
    const Measurement before = streamed();
    const NormOptions as_fed = fed_options_;
    clear_sums();
    for (int i = 0; i < bucket_ends_.size(); ++i) {
      bucket_.build({&grid_, mesh.get()}, [&](GradList& list) {
        const int first = i > 0 ? bucket_ends_[i - 1] : 0;
        list.add_all_of(fed_, first);
        list.entries.resize(bucket_ends_[i] - first);
      });
      measure_bucket(as_fed);
    }
    using Bits = std::array<std::uint64_t, sizeof(Measurement) / 8>;
    return bit_cast<Bits>(streamed()) == bit_cast<Bits>(before);
  }

  void start_over() {
    fed_.clear();
    bucket_ends_.clear();
    problems_.clear();
    samples_ = 0;
    clear_sums();
  }

  void clear_sums() {
    mixed_tasks_ = false;
    on_host_ = {};
    elements_ = 0;
    used_cuda_ = false;
    bucket_.sharings.salt = 0;
  }

  void measure_bucket(const NormOptions& chosen) {
    const NormCall call{.operation = "", .options = chosen, .hashes_copies = steps_end_rounds_};
    if (!bucket_.problems.empty() && problems_.empty()) problems_ = bucket_.problems;
    if (problems_.empty()) call.check(problems_);
    if (!problems_.empty()) return;
    const IeeeMode ieee;
    const MeasureTask task = call.task(grid_.size > 1).measure;
    mixed_tasks_ |= elements_ > 0 && (task.p != task_.p || task.sketch != task_.sketch);
    task_ = task;
    fed_options_ = chosen;
    if (bucket_.uses_cuda()) bucket_.device->measure_more(task, !std::exchange(used_cuda_, true));
    await_offloads(*mesh, bucket_);
    on_host_.add(bucket_.host.measure(bucket_.on_host.list(), task), task.p);
    elements_ += elements_of(bucket_);
    if (bucket_.has_copies) ++bucket_.sharings.salt;
  }

  Grid grid_;
  GradList fed_;
  GradTable bucket_;
  GradTable whole_;
  Problems problems_;
  Array<int> bucket_ends_;  // in `fed_`
  NormOptions fed_options_;
  MeasureTask task_;  // of the latest bucket
  bool mixed_tasks_ = false;
  bool steps_end_rounds_ = false;
  Measurement on_host_;
  std::int64_t elements_ = 0;
  std::uint64_t samples_ = 0;
  bool used_cuda_ = false;
  bool finished_ = false;
};

}  // namespace detail

/// A norm that is summed while each bucket of gradients is still in the cache.
/// Feed it each bucket of gradients as it becomes final, in the same order on ranks that share them. Then take the
/// norm, the clip or an optimizer's step, which ends the round. The result has the bits of the ordinary call.
/// A bucket must stay in place and unchanged until then, since a rounding tie or a suspect replica reads it again.
template <class M>
class NormStream {
 public:
  /// Makes a stream over `mesh`. `options` are those of the norm or clip that ends each round. It does not communicate.
  explicit NormStream(const M& mesh, const NormOptions& options = {})
      : state_(std::make_unique<detail::NormStreamState>(state_of(mesh), grid_of(mesh), options)) {}

  /// Returns the options, to be read or changed. If `p` or `check_replicas` changes within a round, the end of that
  /// round reads all gradients again.
  NormOptions& options() { return state_->options; }

  /// Measures gradients now. It does not communicate, and on CUDA only enqueues. Bad input is reported at the round's
  /// end.
  template <class... G>
  auto feed(G&&... gradients) {
    if constexpr (detail::require_gradients<detail::Use::write, G...>()) {
      detail::require_reachable<M, G...>();
      state_->feed([&](detail::GradList& list) {
        detail::GradListBuilder{.list = list, .position = {.argument = list.entries.size()}, .keeps_views = true}
            .add_arguments(gradients...);
      });
    }
  }

  /// Ends the round, and returns the norm of all that was fed. It communicates and throws as `sw::grad_norm` does.
  [[nodiscard]] float grad_norm() { return finish(detail::norm_call<float>(options())).norm; }
  /// Ends the round, and returns the norm and the scale of all that was fed, with nothing written. It communicates and
  /// throws as `sw::clip_scale` does.
  [[nodiscard]] ClipResult clip_scale(const double& max_norm) {
    return finish(detail::clip_call<detail::Use::read>(max_norm, options()));
  }
  /// Ends the round, clips all that was fed to `max_norm`, and returns the norm and the scale. It communicates and
  /// throws as `sw::clip_grad_norm` does.
  ClipResult clip_grad_norm(const double& max_norm) {
    return finish(detail::clip_call<detail::Use::write>(max_norm, options()));
  }

  friend detail::NormStreamState& state_of(NormStream& stream) { return *stream.state_; }

 private:
  ClipResult finish(detail::NormCall call) {
    detail::MeshState& mesh = *state_->mesh;
    call.norm_stream = &*state_;
    return mesh.run(call.operation, [&] {
      return detail::result_of<float>(detail::take_norm(detail::context_for_set(call, state_->finish(), mesh)));
    });
  }

  detail::Unmoved<std::unique_ptr<detail::NormStreamState>> state_;
};

}  // namespace shardwise
