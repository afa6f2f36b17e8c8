// Saving state dicts as a checkpoint, at once or in the background.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <utility>

#include "background.hpp"

namespace shardwise {
namespace detail {

inline void save_checkpoint(MeshState& mesh, const Grid& grid, const StateDicts& state, const Path& path,
                            const SaveOptions& options) {
  const auto body = [&](CollectiveCall& call) {
    const IeeeMode ieee;
    SaveJob(call, "save", state, path, options, BackgroundSaves::finish(call.state)).write(call.channel());
  };
  collectively(mesh, grid, "save", body, Among::all_stages);
}

}  // namespace detail

/// Writes `state` to the folder `path` as whole tensors in safetensors files, or to one file if `path` ends in
/// ".safetensors". It returns once the checkpoint is on the disk. Collective over all stages. All ranks throw `Error`
/// together. Any older checkpoint is then as it was, unless the message says that only the last flush failed.
template <AnyMesh M>
void save(const M& mesh, const StateDicts& state, const std::filesystem::path& path, const SaveOptions& options = {}) {
  detail::save_checkpoint(*state_of(mesh), grid_of(mesh), state, path, options);
}

/// A save that `save_async` has started. It keeps its mesh alive.
class [[nodiscard]] PendingSave {
 public:
  /// Makes one with nothing to wait for.
  PendingSave() = default;
  PendingSave(PendingSave&&) noexcept = default;

  /// Takes over the save of `other`, and waits for its own earlier one as the destructor does.
  PendingSave& operator=(PendingSave&& other) noexcept {
    PendingSave old(std::move(other));
    std::swap(mesh_, old.mesh_);
    std::swap(outcome_, old.outcome_);
    return *this;
  }

  /// Waits for the save. An error that no call has thrown goes to stderr, and fails the mesh's next save or load.
  ~PendingSave() {
    if (!outcome_) return;
    outcome_->join();
    try {
      if (outcome_->error && !outcome_->was_thrown) std::rethrow_exception(outcome_->error);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s\n", error.what());
    }
  }

  /// Returns whether `wait` would return at once. Ranks may get different answers.
  [[nodiscard]] bool ready() const { return !outcome_ || outcome_->is_done; }

  /// Returns once the checkpoint is on the disk, or throws what `save` would have, as often as it is called. Ranks
  /// need not call it at the same point.
  void wait() {
    if (!outcome_) return;
    outcome_->join();
    if (!outcome_->error) return;
    outcome_->was_thrown = true;
    mesh_->run_beside_plans("save_async", [&] { std::rethrow_exception(outcome_->error); });
  }

 private:
  friend detail::Factory;

  PendingSave(std::shared_ptr<detail::MeshState> mesh, std::shared_ptr<detail::SaveOutcome> outcome)
      : mesh_(std::move(mesh)), outcome_(std::move(outcome)) {}

  std::shared_ptr<detail::MeshState> mesh_;
  std::shared_ptr<detail::SaveOutcome> outcome_;
};

namespace detail {

inline PendingSave start_save(const std::shared_ptr<MeshState>& mesh, const Grid& grid, const StateDicts& state,
                              const Path& path, const SaveOptions& options) {
  const auto body = [&](CollectiveCall& call) {
    const IeeeMode ieee;
    BackgroundSaves& saves = BackgroundSaves::of(call.state);
    return saves.start(
        call, std::make_unique<SaveJob>(call, "save_async", state, path, options, BackgroundSaves::finish(call.state)));
  };
  return Factory::make<PendingSave>(mesh, collectively(*mesh, grid, "save_async", body, Among::all_stages));
}

}  // namespace detail

/// Copies this rank's shards to the host, and then does what `save` does on a thread of its own. The state may be
/// changed or destroyed as soon as it returns. If the back end lets no such thread communicate, it writes before it
/// returns. It first waits for the mesh's previous `save_async`. Collective over all stages. It throws `Error` for bad
/// state dicts, and `PendingSave::wait` throws for the rest.
template <AnyMesh M>
PendingSave save_async(const M& mesh, const StateDicts& state, const std::filesystem::path& path,
                       const SaveOptions& options = {}) {
  return detail::start_save(state_of(mesh), grid_of(mesh), state, path, options);
}

}  // namespace shardwise
