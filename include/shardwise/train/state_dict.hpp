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
#include "state_value.hpp"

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

/// Describes an entry of a few f64 numbers that an optimizer keeps on the host, such as a count of steps.
struct Counter {
  bool (*accepts)(const double* numbers);
  const char* expected;  // what `accepts` asks for
  /// The parameters that it belongs to. If optimizers that are saved together differ on it, it is stored once for each
  /// of these, under that parameter's name followed by `suffix`.
  std::shared_ptr<const std::vector<std::string>> parameters;
  std::string suffix;
  /// State of version 1 has only the optimizer's own count. This entry then takes that count, or keeps its value.
  enum class InVersion1 : std::uint8_t { present, takes_step, missing } in_version_1;
  /// For a parameter's count of steps: the names of that parameter's state. A load takes the count only with them all.
  std::vector<std::string> state{};
};

/// A named tensor, and what it takes to copy it, without its types.
struct StateData {
  template <class X>
  StateData(std::string_view name, const X& typed)
      : view(data_of(typed)),
        kernels(MoveKernels::of<typename X::device, Number<dtype_of<typename X::element_type>>>()),
        copy_with_host(Local<typename X::device>::copy_with_host),
        allocate_on_host(Local<typename X::device>::allocate_pinned),
        writable(!std::is_const_v<typename X::element_type>) {
    view.name = name;
    if (!view.divisions.empty()) view.refuse({has_given_extents});
    if (view.is_tied()) tie = view.stages;
  }

  ViewData view;
  MoveKernels kernels;
  void (*copy_with_host)(void*, const void*, std::size_t, CudaStream);
  Storage (*allocate_on_host)(std::size_t, CudaStream);  // of the kind that its device copies fastest
  bool writable;
  std::function<void()> before_use;   // brings the elements up to date
  std::function<void()> before_load;  // throws if it cannot be loaded into now
  /// The library's own, which may communicate. All of them run before any `after_load`.
  std::function<void()> after_copy;
  std::function<void()> after_load;
  std::shared_ptr<const Counter> counter;
  /// The stages that hold it, if it is tied or counts for a parameter that is. They may differ on its name.
  StageSet tie;
  std::size_t order = 0;          // among the calls of `add`
  std::string prefix;             // what a dict has put before its name, and so before those of a counter's parameters
  std::shared_ptr<void> storage;  // if the dict owns the elements
};

}  // namespace detail

/// One named tensor of a `StateDict`: its whole shape, and this rank's block.
class StateEntry {
 public:
  /// Returns its name in the dict.
  [[nodiscard]] const std::string& name() const { return data_.view.name; }
  /// Returns its element type.
  [[nodiscard]] DType dtype() const { return data_.view.memory.type; }
  /// Returns whether it is a CUDA tensor.
  [[nodiscard]] bool on_cuda() const { return data_.view.memory.on_cuda; }
  /// Returns the extents of the whole tensor.
  [[nodiscard]] std::span<const std::int64_t> shape() const { return data_.view.global_shape(); }
  /// Returns the extents of this rank's block.
  [[nodiscard]] std::span<const std::int64_t> local_shape() const { return data_.view.local_shape(); }
  /// Returns where this rank's block starts in the whole tensor.
  [[nodiscard]] std::span<const std::int64_t> local_offset() const {
    return std::span(data_.view.offset).first(data_.view.local.dims);
  }
  /// Returns the strides of this rank's block, in elements.
  [[nodiscard]] std::span<const std::int64_t> strides() const {
    return std::span(data_.view.local.stride).first(data_.view.local.dims);
  }
  /// Returns the address of this rank's block. For an optimizer's count of steps, it waits for the optimizer's
  /// asynchronous steps. Throws `Error` if the library owned the memory and has freed it.
  [[nodiscard]] const void* data() const {
    if (data_.view.owner.expired()) detail::fail({"\"", name(), "\" ", detail::owner_is_gone});
    if (data_.before_use) data_.before_use();
    return data_.view.memory.data;
  }

  friend const detail::StateData& data_of(const StateEntry& entry) { return entry.data_; }

 private:
  friend detail::Factory;
  friend class StateDict;

  explicit StateEntry(detail::StateData data) : data_(std::move(data)) {}

  detail::StateData data_;
};

/// Named tensors and small values, to save or to load into. It borrows what is added to it, and none of its members
/// communicates.
class StateDict {
  using Values = std::map<std::string, detail::StateValue, std::less<>>;

 public:
  /// Adds a view, a tensor or a plain buffer. It also takes a small value of the trainer's: a number, a string, a list
  /// of integers, a standard random engine or a `LossScaler`. `after_load` runs once the entry has been loaded into.
  /// Throws `Error` if the name is taken.
  template <class X>
  auto add(std::string_view name, X&& tensor, std::function<void()> after_load = {}) {
    if constexpr (detail::SmallValue<std::remove_cvref_t<X>>) {
      static_assert(std::is_lvalue_reference_v<X>,
                    "shardwise: a state dict refers to its values, and this one is a temporary; pass a variable.");
      detail::StateValue value = detail::state_value_of(tensor);
      value.after_load = std::move(after_load);
      add_value(*this, name, std::move(value));
    } else if constexpr (std::is_same_v<std::remove_cvref_t<X>, StateDict>) {
      static_assert(sizeof(X) == 0, "shardwise: to add a whole dict, call add_all(prefix, dict).");
    } else if constexpr (detail::require_elements<!detail::any_is<X>(detail::not_floating)>() &&
                         detail::require_reduced<X>()) {
      detail::StateData entry(name, detail::as_view(std::forward<X>(tensor)));
      entry.after_load = std::move(after_load);
      add(detail::Factory::make<StateEntry>(std::move(entry)));
    }
  }

  /// Adds an entry of another dict under its own name. Throws `Error` if the name is taken.
  void add(StateEntry entry) {
    const std::string name = entry.name();
    require_unused(name);
    entry.data_.order = added_++;
    entries_.emplace(name, std::move(entry));
  }

  /// Adds all that `other` has now, with `prefix` before each name. Throws `Error` if one of those names is taken.
  void add_all(std::string_view prefix, StateDict other) {
    for (const auto& [name, entry] : other.entries_) require_unused(detail::text({prefix, name}));
    for (const auto& [name, value] : other.values_) require_unused(detail::text({prefix, name}));
    for (auto& [name, entry] : other.entries_) {
      entry.data_.view.name.insert(0, prefix);
      entry.data_.prefix.insert(0, prefix);
      entry.data_.order += added_;
      entries_.emplace(detail::text({prefix, name}), std::move(entry));
    }
    added_ += other.added_;
    for (auto& [name, value] : other.values_) values_.emplace(detail::text({prefix, name}), std::move(value));
  }

  /// Removes a tensor or a small value, and returns whether there was one.
  bool erase(const std::string& name) { return entries_.erase(name) + values_.erase(name) > 0; }

  /// Returns the tensor of this name, or null if there is none.
  [[nodiscard]] const StateEntry* find(std::string_view name) const {
    const auto found = entries_.find(name);
    return found != entries_.end() ? &found->second : nullptr;
  }

  /// Returns an iterator over pairs of a name and its `StateEntry`, sorted by name. Small values are not among them.
  [[nodiscard]] auto begin() const { return entries_.begin(); }
  /// Returns the iterator past the last tensor.
  [[nodiscard]] auto end() const { return entries_.end(); }
  /// Returns the number of tensors, without the small values.
  [[nodiscard]] std::size_t size() const { return entries_.size(); }

  friend const Values& values_of(const StateDict& dict) { return dict.values_; }
  friend void add_value(StateDict& dict, std::string_view name, detail::StateValue value) {
    dict.require_unused(name);
    dict.values_.emplace(name, std::move(value));
  }

 private:
  void require_unused(std::string_view name) const {
    if (entries_.contains(name) || values_.contains(name))
      detail::fail({"the state dict already has a tensor named \"", name, "\""});
  }

  std::map<std::string, StateEntry, std::less<>> entries_;
  Values values_;
  std::size_t added_ = 0;
};

namespace detail {

/// Adds a problem unless a counter can take these numbers.
inline void check_counter(const Counter& counter, std::string_view label, std::span<const double> numbers,
                          Problems& problems) {
  if (counter.accepts(numbers.data())) return;
  std::string found;
  for (const double& number : numbers) append(found, {found.empty() ? "" : ", ", number});
  problems.add({label, " must be ", counter.expected, ", but is ", found});
}

}  // namespace detail
}  // namespace shardwise
