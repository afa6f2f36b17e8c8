// Named gradients, checked once and used every step.
#pragma once

#include <concepts>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "arguments.hpp"

namespace shardwise {
namespace detail {

/// What one `add` gave a set: a name and, if it was a callable, the way to find its buffer.
struct SetItem {
  explicit SetItem(std::string_view item_name) : name(item_name) {}
  virtual ~SetItem() = default;
  virtual void find(GradList& /*list*/) {}

  std::string name;
};

template <class Finder>
struct CallableItem final : SetItem {
  CallableItem(std::string_view item_name, Finder callable) : SetItem(item_name), finder(std::move(callable)) {}

  void find(GradList& list) override {
    decltype(auto) found = finder();
    GradListBuilder{.list = list, .position = {name.c_str()}, .keeps_views = true, .from_callable = true}.add(found);
  }

  Finder finder;
};

/// A `GradSet` without its types. An optimizer keeps its gradients in these too.
struct GradSetState {
  std::shared_ptr<MeshState> mesh;  // first, so that it outlives the table's device passes
  Grid grid;
  GradList fixed;
  std::vector<std::unique_ptr<SetItem>> items;
  Array<int> left_out;  // ascending places in `fixed`
  bool finds_anew = false;
  bool stale = true;
  bool unverified = true;
  GradTable table;
  /// Other sets, whose gradients follow this one's.
  Array<GradSetState*> parts;

  SetItem& add_item(std::unique_ptr<SetItem> item) {
    stale = unverified = true;
    return *items.emplace_back(std::move(item));
  }

  template <class G>
  void add(std::string_view name, G& gradient) {
    const SetItem& item = add_item(std::make_unique<SetItem>(name));
    GradListBuilder{.list = fixed, .position = {item.name.c_str()}, .keeps_views = true, .remembers = true}.add(
        gradient);
  }

  void add_to(GradList& list) {
    add_own_to(list);
    for (GradSetState* part : parts) part->add_own_to(list);
  }

  void add_own_to(GradList& list) {
    const int first = list.entries.size();
    list.add_all_of(fixed);
    if (!left_out.empty()) leave_out(list.entries, first);
    if (unverified) list.unverified.push_back(&unverified);
    if (!finds_anew) return;
    for (const auto& item : items) item->find(list);
  }

  SHARDWISE_COLD void leave_out(Array<Entry>& entries, int first) const {
    int kept = first;
    for (int i = first, next = 0; i < entries.size(); ++i) {
      const bool out = next < left_out.size() && left_out[next] == i - first;
      out ? static_cast<void>(++next) : static_cast<void>(entries[kept++] = entries[i]);
    }
    entries.resize(kept);
  }

  /// The table is rebuilt only if it may have changed.
  GradTable& current() {
    if (stale || finds_anew || !table.problems.empty() || table.list.any_expired()) {
      table.build({mesh ? &grid : nullptr, mesh.get()}, [this](GradList& list) { add_to(list); });
      stale = false;
    } else {
      table.set_threads(mesh.get());
    }
    return table;
  }
};

}  // namespace detail

/// Named gradients that can be passed to any norm or clip, and are checked once instead of on each call. It borrows
/// their buffers, which must stay where they are while it is used. `GradSet<>` has no mesh, and takes plain tensors
/// only.
template <class M = void>
class GradSet {
 public:
  /// The type of its mesh, or void for a set with none.
  using mesh_type = M;

  GradSet()
    requires std::is_void_v<M>
  = default;

  /// Makes an empty set for gradients on `mesh`, which it keeps alive. It does not communicate.
  template <std::same_as<M> Same>
  explicit GradSet(const Same& mesh) {
    state_->mesh = state_of(mesh);
    state_->grid = grid_of(mesh);
  }

  /// Adds any `WritableGradient` but a set. Errors and statistics call it `name`. It does not communicate: bad input is
  /// reported on all ranks by the next call.
  template <class G>
    requires(!std::invocable<G&>)
  auto add(std::string_view name, G&& gradient) {
    if constexpr (accepts<G>()) state_->add(name, gradient);
  }

  /// Adds a gradient that `finder()` returns anew on each call. An empty buffer, or a view of one, counts as zeros; a
  /// `Partial` view of one must still be given its shape.
  template <class Finder>
    requires std::invocable<Finder&>
  auto add(std::string_view name, Finder finder) {
    if constexpr (accepts<std::invoke_result_t<Finder&>>()) {
      state_->add_item(std::make_unique<detail::CallableItem<Finder>>(name, std::move(finder)));
      state_->finds_anew = true;
    }
  }

  /// Returns how many times `add` was called.
  [[nodiscard]] std::size_t size() const { return state_->items.size(); }

  friend detail::GradSetState& state_of(const GradSet& set) { return *set.state_; }

 private:
  template <class G>
  static constexpr bool accepts() {
    static_assert(!detail::any_is<G>(detail::in_set),
                  "shardwise: a GradSet cannot hold another; pass both of them to the call.");
    if constexpr (std::is_void_v<M>) {
      detail::require_plain<G>();
    } else {
      detail::require_reachable<M, G>();
    }
    return detail::require_gradients<detail::Use::write, G>();
  }

  detail::Unmoved<std::unique_ptr<detail::GradSetState>> state_{std::make_unique<detail::GradSetState>()};
};

template <AnyMesh M>
GradSet(const M&) -> GradSet<M>;

}  // namespace shardwise
