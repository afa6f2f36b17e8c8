// A norm that is taken bucket by bucket, while each is still in the cache.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "../ops/clip.hpp"

namespace shardwise {
namespace detail {

class StreamState final : public Observer {
 public:
  StreamState(std::shared_ptr<MeshState> state, const Grid& grid, const NormOptions& chosen)
      : mesh(std::move(state)), options(chosen), grid_(grid) {}

  std::shared_ptr<MeshState> mesh;
  NormOptions options;

  template <class Fill>
  void feed(Fill fill) {
    mesh->run("feed", [&] {
      if (std::exchange(finished_, false)) start_over();
      bucket_.build({&grid_, mesh.get()}, [&](GradList& list) {
        const int first = fed_.entries.size();
        fill(fed_);
        list.add_all_of(fed_, first);
      });
      measure_bucket();
    });
  }

  /// Ends the round, and returns the table of all that was fed.
  GradTable& finish() {
    if (std::exchange(finished_, true)) start_over();
    whole_.build({&grid_, mesh.get()}, [&](GradList& list) { list.add_all_of(fed_); });
    whole_.list.add_unverified_of(fed_);
    if (whole_.problems.empty() && !problems_.empty()) whole_.problems = problems_;
    return whole_;
  }

  static std::int64_t elements_of(const GradTable& table) {
    std::int64_t elements = 0;
    for (const Pieces* side : {&table.on_host, &table.on_cuda}) {
      for (const Piece& piece : side->pieces) elements += piece.count;
    }
    return elements;
  }

  Measurement measure(const Job& job, const MeasureTask& task) override {
    Measurement total = on_host_;
    if (used_cuda_) total.add(bucket_.device->finish_measuring(), task.p);
    // Elements that were fed twice must count once, so then the pass is made after all.
    return elements_of(job.table) == elements_ ? total : job.table.measure(task);
  }

 private:
  void start_over() {
    fed_.clear();
    problems_.clear();
    on_host_ = {};
    elements_ = 0;
    used_cuda_ = false;
    bucket_.sharings.salt = 0;
  }

  void measure_bucket() {
    const Call call{.operation = "", .options = options};
    if (!bucket_.problems.empty() && problems_.empty()) problems_ = bucket_.problems;
    if (problems_.empty()) call.check(problems_);
    if (!problems_.empty()) return;
    const IeeeMode ieee;
    const MeasureTask task = call.task(grid_.size > 1).measure;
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
  Measurement on_host_;
  std::int64_t elements_ = 0;
  bool used_cuda_ = false;
  bool finished_ = false;
};

}  // namespace detail

/// Feed it each bucket of gradients as it becomes final, in the same order on ranks that share them. Then take the
/// norm, the clip or an optimizer's step, which ends the round. The result has the bits of the ordinary call.
/// A bucket must stay in place and unchanged until then, since a rounding tie or a suspect replica reads it again.
template <class M>
class NormStream {
 public:
  explicit NormStream(const M& mesh, const NormOptions& options = {})
      : state_(std::make_unique<detail::StreamState>(state_of(mesh), grid_of(mesh), options)) {}

  /// Change these between rounds only; the loss scale may change at any time.
  NormOptions& options() { return state_->options; }

  /// Measures gradients now. It does not communicate, and on CUDA only enqueues. Bad input is reported at the round's
  /// end.
  template <class... G>
  auto feed(G&&... gradients) {
    if constexpr (detail::require_gradients<detail::Use::write, G...>()) {
      detail::require_routes<M, G...>();
      state_->feed([&](detail::GradList& list) {
        detail::Collector{.list = list, .position = {.argument = list.entries.size()}, .keeps_views = true}
            .add_arguments(gradients...);
      });
    }
  }

  /// These three are collective, and are `sw::grad_norm`, `sw::clip_scale` and `sw::clip_grad_norm` of all that was
  /// fed.
  [[nodiscard]] float grad_norm() { return finish(detail::norm_call<float>(options())).norm; }
  [[nodiscard]] ClipResult clip_scale(const double& max_norm) {
    return finish(detail::clip_call<detail::Use::read>(max_norm, options()));
  }
  ClipResult clip_grad_norm(const double& max_norm) {
    return finish(detail::clip_call<detail::Use::write>(max_norm, options()));
  }

  friend detail::StreamState& state_of(NormStream& stream) { return *stream.state_; }

 private:
  ClipResult finish(detail::Call call) {
    detail::MeshState& mesh = *state_->mesh;
    call.stream = state_.get();
    return mesh.run(call.operation, [&] {
      return detail::result_of<float>(
          detail::take_norm({call, state_->finish(), &detail::channel_for_sets(mesh), &mesh}));
    });
  }

  std::unique_ptr<detail::StreamState> state_;
};

}  // namespace shardwise
