// Which ranks hold copies of each tensor, and which must list it alike.
#pragma once

#include <cstdint>

#include "../comm/report.hpp"
#include "../kernels/measure/sketch.hpp"
#include "tensor_list.hpp"

namespace shardwise::detail {

/// The tensors that all ranks of one group must list alike and in one order.
struct Listing {
  RankGroup ranks;
  std::uint64_t hash = 0;
  int length = 0;

  [[nodiscard]] int next_member() const { return (ranks.index() + 1) % ranks.size(); }

  /// Each member adds its own term and subtracts its neighbour's, so the sum is zero exactly if their hashes agree.
  [[nodiscard]] std::uint64_t balance() const {
    return hash_of(ranks.id(), hash, ranks.index()) - hash_of(ranks.id(), hash, next_member());
  }
};

/// Something other than tensors that the ranks of one group must pass alike, such as token indices.
struct SharedValue {
  Listing listing;
  const char* what;
};

inline std::uint64_t balance_of(std::span<const SharedValue> values) {
  std::uint64_t sum = 0;
  for (const SharedValue& value : values) sum += value.listing.balance();
  return sum;
}

/// One way of spreading a tensor over the ranks. A call has few of these, however many tensors it has.
struct Sharing {
  Grid grid;
  AxisMask sharded;
  AxisMask fixed_axes;  // ranks that differ along these have nothing to do with each other
  StageSet stages;
  RankGroup copies;
  int listing;
};

/// Where one entry stands among the ranks' lists.
struct ListPosition {
  int sharing = -1;  // -1 if no other rank needs to know of it
  int ordinal = 0;   // within its listing
  std::uint64_t hash = 0;
};

inline std::uint64_t hash_of_entry(const Entry& entry) {
  if (entry.from_callable)
    return hash_of(entry.memory.type, entry.view != nullptr ? entry.view->sharded | entry.view->partial << max_axes : 0,
                   0);
  return entry.view != nullptr ? entry.view->signature : hash_of(entry.memory.size) + hash_of(entry.memory.type);
}

/// Names tell tensors of one shape apart. Stages may have their own names for a tensor that is tied between them.
inline std::uint64_t hash_of_names(const Entry& entry) {
  const ViewData* view = entry.view;
  if (view != nullptr && view->is_tied()) return 0;
  const std::uint64_t in_set = entry.position.name != nullptr ? hash_of_text(entry.position.name) : 0;
  return view == nullptr || view->name.empty() || entry.from_callable ? in_set : mix(in_set, hash_of_text(view->name));
}

class SharingTable {
 public:
  Array<Sharing> kinds;
  Array<Listing> listings;
  std::uint64_t salt = 0;  // gives each bucket of a `NormStream` another sketch seed

  /// Ranks that differ along `outer_axes` take no part in the call.
  void reset(const Grid& mesh, bool within_stage, AxisMask outer_axes) {
    mesh_ = mesh;
    outer_axes_ = outer_axes;
    spans_stages_ = !within_stage && (mesh.stage_axis < 0 || ((outer_axes >> mesh.stage_axis) & 1) == 0);
    within_stage_ = within_stage;
    own_stage_ = {};
    own_stage_.insert(mesh.stage);
    kinds.clear();
    listings.clear();
    plain_ = -1;
  }

  ListPosition add(const Entry& entry) {
    const ViewData* view = entry.view;
    // A rank that holds nothing of a ragged tensor may as well not list it.
    if (view != nullptr && (view->absent || (view->ragged != 0 && (view->sharded | view->partial) == 0 &&
                                             view->count == 0 && !entry.from_callable))) {
      return {};
    }
    // The tensor math moves bulk data over its device's back end, so there ranks must agree on the device too.
    const std::uint64_t hash =
        hash_of_entry(entry) + hash_of_names(entry) + (within_stage_ && entry.memory.on_cuda ? 1 : 0);
    if (view == nullptr || view->grid.axes == 0) {
      if (plain_ < 0) plain_ = find(mesh_, 0, 0, own_stage_);
      return list(plain_, hash);
    }
    return list(
        find(view->grid, view->sharded | view->partial, view->ragged, spans_stages_ ? view->stages : own_stage_), hash);
  }

  /// The ranks that reduce a Partial tensor move its elements, so they must also agree on its block, its device,
  /// and whether it repeats an earlier entry. In the result's sharing, they are the `copies`.
  SHARDWISE_COLD ListPosition add_pending(const Entry& entry, bool repeats) {
    const ViewData& view = *entry.view;
    const int sharing = find(view.grid, 0, ~view.partial, own_stage_);
    if (kinds[sharing].copies.size() == 1 || view.local.count() == 0) return {};
    return list(sharing, hash_of(view.signature, entry.memory.on_cuda, repeats));
  }

  [[nodiscard]] const Listing& listing_of(ListPosition list_position) const {
    return listings[kinds[list_position.sharing].listing];
  }

  [[nodiscard]] Copy copy_of(ListPosition list_position) const {
    if (list_position.sharing < 0) return {};
    const RankGroup& copies = kinds[list_position.sharing].copies;
    const std::uint64_t seed = mix(copies.id() + listing_of(list_position).ranks.id() + salt, list_position.ordinal);
    return {static_cast<std::uint32_t>(seed), copies.index(), copies.size()};
  }

  [[nodiscard]] std::uint64_t balance() const {
    std::uint64_t sum = 0;
    for (const Listing& listing : listings) sum += listing.balance();
    return sum;
  }

 private:
  ListPosition list(int sharing, std::uint64_t hash) {
    Listing& listing = listings[kinds[sharing].listing];
    listing.hash = mix(listing.hash, hash);
    return {sharing, listing.length++, hash};
  }

  [[gnu::noinline]] int find(const Grid& grid, AxisMask sharded, AxisMask fixed_axes, const StageSet& stages) {
    fixed_axes |= outer_axes_;
    for (int i = 0; i < kinds.size(); ++i) {
      const Sharing& kind = kinds[i];
      if (kind.sharded == sharded && kind.fixed_axes == fixed_axes && kind.stages == stages && kind.grid == grid)
        return i;
    }
    const RankGroup listers(grid, fixed_axes, stages);
    int listing = 0;
    while (listing < listings.size() && listings[listing].ranks.id() != listers.id()) ++listing;
    if (listing == listings.size()) listings.push_back({listers});
    kinds.push_back({grid, sharded, fixed_axes, stages, RankGroup(grid, sharded | fixed_axes, stages), listing});
    return kinds.size() - 1;
  }

  Grid mesh_;
  StageSet own_stage_;
  AxisMask outer_axes_ = 0;
  bool within_stage_ = false;
  bool spans_stages_ = false;
  int plain_ = -1;
};

}  // namespace shardwise::detail
