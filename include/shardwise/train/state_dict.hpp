// Named views of a model's state, in memory.
#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "../collectives/gather_scatter.hpp"
#include "../norm/arguments.hpp"

namespace shardwise {
namespace detail {

/// Any tensor as a view, plain buffers included.
template <class X>
auto as_view(X&& x) {
  if constexpr (!AnyTensor<X>) {
    return view(Factory::make<Topology<Axes<>>>(Grid{}), std::forward<X>(x));
  } else if constexpr (is_owning<std::remove_cvref_t<X>>) {
    require_borrowed<std::is_lvalue_reference_v<X>>();
    return x.view();
  } else {
    return x;
  }
}

/// A named tensor, and what it takes to copy it, without its types.
struct StateData {
  template <class X>
  StateData(std::string_view name, const X& typed)
      : view(data_of(typed)),
        kernels(MoveKernels::of<typename X::device, Number<dtype_of<typename X::element_type>>>()),
        copy_with_host(Local<typename X::device>::copy_with_host),
        writable(!std::is_const_v<typename X::element_type>) {
    view.name = name;
  }

  ViewData view;
  MoveKernels kernels;
  void (*copy_with_host)(void*, const void*, std::size_t, CudaStream);
  bool writable;
  std::function<void()> before_use;  // brings the elements up to date
  /// The library's own, which may communicate. All of them run before any `after_load`.
  std::function<void()> after_copy;
  std::function<void()> after_load;
  bool is_count = false;  // of steps, so only a whole number may be loaded into it
  /// If a source lacks all entries that have this, they are loaded from the entry of this name.
  const char* older_name = nullptr;
  std::shared_ptr<void> storage;  // if the dict owns the elements
};

}  // namespace detail

/// One named tensor. To save it, store its shape, and each rank's offset and block.
class StateEntry {
 public:
  [[nodiscard]] const std::string& name() const { return data_.view.name; }
  [[nodiscard]] DType dtype() const { return data_.view.memory.type; }
  [[nodiscard]] bool on_cuda() const { return data_.view.memory.on_cuda; }
  [[nodiscard]] std::span<const std::int64_t> shape() const { return data_.view.global_shape(); }
  [[nodiscard]] std::span<const std::int64_t> local_shape() const { return data_.view.local_shape(); }
  [[nodiscard]] std::span<const std::int64_t> local_offset() const {
    return std::span(data_.view.offset).first(data_.view.local.dims);
  }
  [[nodiscard]] std::span<const std::int64_t> strides() const {
    return std::span(data_.view.local.stride).first(data_.view.local.dims);
  }
  /// For an optimizer's count of steps, this waits for its asynchronous steps.
  [[nodiscard]] const void* data() const {
    if (data_.view.owner.expired()) detail::fail({"\"", name(), "\" ", detail::owner_is_gone});
    if (data_.before_use) data_.before_use();
    return data_.view.memory.data;
  }

  friend const detail::StateData& data_of(const StateEntry& entry) { return entry.data_; }

 private:
  friend detail::Factory;

  explicit StateEntry(detail::StateData data) : data_(std::move(data)) {}

  detail::StateData data_;
};

/// It borrows what is added to it.
class StateDict {
 public:
  /// Adds a view, a tensor or a plain buffer. `after_load` runs once the entry has been loaded into.
  /// Throws `Error` if the name is taken.
  template <class X>
  auto add(std::string_view name, X&& tensor, std::function<void()> after_load = {}) {
    if constexpr (detail::require_reduced<X>()) {
      detail::StateData entry(name, detail::as_view(std::forward<X>(tensor)));
      entry.after_load = std::move(after_load);
      add(detail::Factory::make<StateEntry>(std::move(entry)));
    }
  }

  void add(StateEntry entry) {
    const std::string name = entry.name();
    if (!entries_.emplace(name, std::move(entry)).second)
      detail::fail({"the state dict already has a tensor named \"", name, "\""});
  }

  /// Returns whether there was one.
  bool erase(const std::string& name) { return entries_.erase(name) > 0; }

  /// Null if there is none.
  [[nodiscard]] const StateEntry* find(std::string_view name) const {
    const auto found = entries_.find(name);
    return found != entries_.end() ? &found->second : nullptr;
  }

  /// Pairs of a name and its entry, sorted by name.
  [[nodiscard]] auto begin() const { return entries_.begin(); }
  [[nodiscard]] auto end() const { return entries_.end(); }
  [[nodiscard]] std::size_t size() const { return entries_.size(); }

 private:
  std::map<std::string, StateEntry, std::less<>> entries_;
};

}  // namespace shardwise
