// Loading a checkpoint into state dicts under any layout, and listing its tensors.
#pragma once

#include <filesystem>
#include <memory>
#include <unordered_set>
#include <vector>

#include "background.hpp"
#include "fill.hpp"

namespace shardwise {
namespace detail {

/// An entry that was loaded under several names runs its hooks once.
inline void run_load_hooks(const std::vector<Match>& matches) {
  std::vector<const Item*> items;
  std::unordered_set<const StateData*> seen;
  for (const Match& match : matches) {
    if (match.item->tensor == nullptr || seen.insert(match.item->tensor).second) items.push_back(match.item);
  }
  for (const Item* item : items) {
    if (item->tensor != nullptr && item->tensor->after_copy) item->tensor->after_copy();
  }
  // Last, so that a hook that throws strands no peer.
  for (const Item* item : items) {
    const std::function<void()>& hook = item->tensor != nullptr ? item->tensor->after_load : item->value->after_load;
    if (hook) hook();
  }
}

inline LoadResult verify_and_fill(CollectiveCall& call, const StateDicts& state, const Path& path,
                                  const CheckpointLoadOptions& options) {
  const Problems earlier = BackgroundSaves::finish(call.state);
  ItemList list;
  call.agree({{"cast", options.cast}, {"ignore_extra", options.ignore_extra}, {"keep_missing", options.keep_missing}},
             [&] {
               call.problems().add_all_of(earlier);
               if (path.empty()) fail({"the path is empty"});
               list.add(call, state, options.rename, ItemList::Use::load);
             });
  Participants ranks(call.channel(), "load");
  std::unique_ptr<StoredCheckpoint> opened;
  ranks.attempt([&] { opened = std::make_unique<StoredCheckpoint>(path); });
  ranks.agree();
  Verifier verifier(ranks, *opened, path);
  Matcher matcher(ranks, call.grid, list, *opened, path, options);
  verifier.verify(matcher, call.state.cores);
  ranks.attempt([&] { fill(matcher.matches, call.state.cores); });
  ranks.agree<MeshFailure>("the state is now undefined");
  run_load_hooks(matcher.matches);
  return std::move(matcher.result);
}

inline LoadResult load_checkpoint(MeshState& mesh, const Grid& grid, const StateDicts& state, const Path& path,
                                  const CheckpointLoadOptions& options) {
  const auto body = [&](CollectiveCall& call) { return verify_and_fill(call, state, path, options); };
  return collectively(mesh, grid, "load", body, Among::all_stages);
}

}  // namespace detail

/// Fills `state` from the checkpoint at `path`, which is a folder, an index or one safetensors file. Each rank reads
/// its own blocks, whatever layout saved them. Collective over all stages. Names, shapes, types and checksums are
/// checked first, so all ranks throw `Error` together with the state unchanged. A fault after that is a `MeshFailure`.
template <AnyMesh M>
LoadResult load(const M& mesh, const StateDicts& state, const std::filesystem::path& path,
                const CheckpointLoadOptions& options = {}) {
  return detail::load_checkpoint(*state_of(mesh), grid_of(mesh), state, path, options);
}

/// Returns the tensors of the checkpoint at `path`, sorted by name. It reads only the headers, and does not
/// communicate. Throws `Error` if they are not sound.
[[nodiscard]] inline std::vector<TensorInfo> list_tensors(const std::filesystem::path& path) {
  const detail::StoredCheckpoint checkpoint(path);
  std::vector<TensorInfo> list;
  list.reserve(checkpoint.tensors.size());
  for (const auto& [name, tensor] : checkpoint.tensors)
    list.push_back({std::string(name), std::string(tensor.type->name), tensor.shape, tensor.path()});
  return list;
}

}  // namespace shardwise
