// Fully sharded parameters, whose type says where they live.
#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "../collectives/redistribute.hpp"
#include "../math/create.hpp"
#include "attached_optimizers.hpp"
#include "shard_traffic.hpp"
#include "shard_values.hpp"
#include "sharded_handles.hpp"

namespace shardwise {

/// Owns parameters whose first dimension is sharded over `Axis`, inside any other shards. `Policy` is
/// `Resident<Device>` or `Offloaded`.
template <class M, class Axis, class Policy>
class ShardedParams {
 public:
  /// The device that holds the shards, their gradients and the optimizer's state.
  using storage_device = typename Policy::storage_device;
  /// The device of gathered parameters, and of the gradients that `reduce_grad` takes.
  using compute_device = std::conditional_t<std::is_same_v<Policy, Offloaded> && Serves<M, Cuda>, Cuda, storage_device>;

  /// The type that `add` returns.
  template <class T, int Dims, class... P>
  using Handle = Parameter<T, ViewOn<M, detail::ComputeType<T>, Dims, storage_device, P..., Shard<0, Axis>>,
                           TensorOn<M, T, Dims, compute_device, P...>>;

  /// Makes an empty set on `mesh`. It does not communicate.
  explicit ShardedParams(const M& mesh)
      : mesh_(mesh), traffic_(state_of(mesh), grid_of(mesh), detail::operations_of<compute_device>, copies) {
    detail::bulk_backend<M, compute_device>();
  }

  ShardedParams(const ShardedParams&) = delete;
  ShardedParams& operator=(const ShardedParams&) = delete;

  /// Adds a parameter of zeros, and returns its handle. It is computed in `T`, has the whole shape `shape`, and has the
  /// placements `P` while it is gathered. `options` are its groups in any attached optimizer. It does not communicate.
  /// Throws `Error` if `name` is taken.
  template <class T, class... P, std::size_t Dims>
  Handle<T, Dims, P...> add(std::string_view name, const Shape<Dims>& shape, const ParamOptions& options = {}) {
    detail::require_elements<Element<T>>();
    const detail::OnMeshGpu selected(state_of(mesh_)->cuda.get());
    using Result = Handle<T, Dims, P...>;
    if (owned_.contains(name)) detail::fail({"the set already has a parameter named \"", name, "\""});
    bool* copy_is_stale = sizeof(T) == 2 ? &stale_copies_.emplace_back(false) : nullptr;
    const auto value = make<decltype(Result::value)>(name, shape, copy_is_stale);
    const auto grad = make<decltype(Result::value)>(name, shape);
    using Working = decltype(Result::working);
    const Result handle{value, grad,
                        sizeof(T) == 2 ? make<Working>(name, shape, nullptr, copy_is_stale)
                                       : detail::Factory::make<Working>(data_of(value))};
    const auto managed = std::make_shared<detail::ManagedGradient>(
        detail::ManagedGradient{false, [grad] { return detail::is_all_zeros(grad); }, [grad] { zero(grad); }});
    detail::NewParameter added{{}, options, allocator(), managed};
    // A load leaves the 16-bit copy stale.
    if constexpr (sizeof(T) == 2) added.after_copy = [handle] { assign(handle.working, handle.value); };
    owned_.emplace(name, OwnedParameter{managed, {grad.data()}});
    optimizers_.add_parameter({data_of(value), data_of(grad), data_of(handle.working), std::move(added)});
    state_.add(name, value, [this, handle] { rewrite_copy(handle); });
    return handle;
  }

  /// Sets a parameter from a whole tensor or an expression, which must be on `storage_device`. It does not communicate.
  /// Throws `Error` if the shapes do not fit, or if the parameter belongs to another set.
  template <class T, class Stored, class Gathered, class X>
  auto set(const Parameter<T, Stored, Gathered>& parameter, X&& value) {
    static_assert(StoredBy<ShardedParams, X&>,
                  "shardwise: this tensor is not on the device where the set lives; move it with sw::to_host for an "
                  "offloaded set, or with sw::to_cuda for one on the GPU.");
    if constexpr (StoredBy<ShardedParams, X&>) {
      before_writing("set", parameter);
      assign(parameter.value, value);
      rewrite_copy(parameter);
    }
  }

  /// Rewrites a parameter's 16-bit copy, and marks any prefetch of it as stale. Call this after writing `value` through
  /// a pointer. After the library's own operations `gather` needs no such call, but a plan that reads `working` does.
  /// It does not communicate. Throws `Error` if the parameter belongs to another set.
  template <class T, class Stored, class Gathered>
  void refresh(const Parameter<T, Stored, Gathered>& parameter) {
    before_writing("refresh", parameter);
    rewrite_copy(parameter);
  }

  /// Gives all parameters, and any that are added later, to an optimizer, whose state then lives where they do. Its
  /// steps clear the gradients. A parameter sits a step out if no `reduce_grad` reached it and its gradient is zero.
  /// To divide the set between optimizers, pass `takes`, which says by a parameter's name whether this one gets it.
  template <class Options>
  void attach(Optimizer<M, Options>& optimizer, std::function<bool(const std::string&)> takes = {}) const {
    optimizers_.template attach<storage_device>(optimizer.core_.get(), std::move(takes));
    if constexpr (std::is_same_v<Policy, Offloaded>) optimizer.use_all_cores();
  }

  /// Returns views of the master weights, by name.
  [[nodiscard]] const StateDict& state() const { return state_; }

  /// Returns the parameter on the computing device, whole along `Axis`. On CUDA it belongs to the mesh's stream.
  /// A range of handles gives a vector, and several arguments give a tuple. The ranks agree once, and small tensors
  /// share messages. Under offload, the shards are uploaded on a stream of their own, beside the previous all-gather.
  /// Collective. Throws `Error` on all ranks if they list different parameters, or one of another set.
  template <ParameterOrList First, ParameterOrList... More>
  [[nodiscard]] auto gather(const First& first, const More&... more) {
    std::vector<detail::NewTensor> wholes = traffic_.gather(list_gathers<false>(std::tie(first, more...)));
    detail::NewTensor* next = wholes.data();
    if constexpr (sizeof...(More) == 0) {
      return detail::typed_like(first, next);
    } else {
      return detail::typed_like(std::tie(first, more...), next);
    }
  }

  /// Starts to gather the parameters in the background. The next `gather` of each returns that tensor, unless the
  /// weights have changed. Until then, steps and loads of them are refused. It is collective, and throws as `gather`
  /// does.
  template <ParameterOrList... Lists>
  void prefetch(const Lists&... lists) {
    // A replay of a captured step would change the weights unseen.
    if constexpr (can_plan()) {
      if (!optimizers_.any_was_captured()) traffic_.prefetch(list_gathers<true>(std::tie(lists...)));
    }
  }

  /// Waits for the prefetches that no `gather` has taken, and frees their tensors. All ranks must call it.
  void drop_prefetches() {
    for (auto& [name, owned] : owned_) std::ignore = owned.slot.take_prefetched();
  }

  /// Reduce-scatters `gradient`, usually `Partial` along `Axis`, into `parameter.grad`, or adds it to that if
  /// `accumulate`. Under offload the copy to the host runs beside later work, and norms and steps wait for it.
  /// Collective. Throws `Error` on all ranks if the parameter belongs to another set.
  template <class T, class Stored, class Gathered, AnyTensor X>
  auto reduce_grad(const Parameter<T, Stored, Gathered>& parameter, const X& gradient, bool accumulate = false) {
    reduce_grads(parameter, gradient, accumulate);
  }

  /// Does what `reduce_grad` does for each pair of `parameters` and `gradients`. They are two tuples, as `std::tie`
  /// makes them, or two ranges, and a parameter may be listed only once. The ranks agree once, and small tensors share
  /// messages. Ordered sums have the bits that `reduce_grad` gives.
  template <ParameterOrList Parameters, class Gradients>
  auto reduce_grads(const Parameters& parameters, const Gradients& gradients, bool accumulate = false) {
    const detail::OnMeshGpu selected(state_of(mesh_)->cuda.get());
    listed_.clear();
    const bool paired = detail::for_each_pair(
        parameters, gradients,
        [this](const auto& parameter, const auto& gradient) { return this->list_reduction(parameter, gradient); });
    std::vector<detail::NewTensor> sums = traffic_.reduce(listed_, paired, accumulate);
    std::size_t next = 0;
    detail::for_each_listed(parameters, [&](const auto& parameter) {
      this->find(parameter)->managed->reduced = true;
      if (!sums.empty()) this->deliver(parameter.grad, std::move(sums[next++]), accumulate);
    });
  }

 private:
  static constexpr bool copies = !std::is_same_v<storage_device, compute_device>;
  using Compute = detail::Local<compute_device>;

  struct OwnedParameter {
    std::shared_ptr<detail::ManagedGradient> managed;
    detail::ShardSlot slot;
  };

  /// Background work on a GPU needs a communicator of its own.
  static constexpr bool can_plan() {
    if constexpr (std::is_same_v<compute_device, Cuda>) return detail::HasCudaSubgroups<typename M::cuda_backend>;
    return true;
  }

  /// Null for a parameter of another set.
  template <class Handle>
  OwnedParameter* find(const Handle& parameter) {
    const detail::ViewData& grad = data_of(parameter.grad);
    const auto owned = owned_.find(grad.name);
    const bool is_own =
        owned != owned_.end() && !grad.owner.expired() && owned->second.slot.gradient == grad.memory.data;
    return is_own ? &owned->second : nullptr;
  }

  /// Lists a move of `from`, which has the type `From` on the computing device, to the type `To`.
  template <class From, class To, class Handle>
  void list(const Handle& parameter, const detail::ViewData& from, const detail::ViewData& shard) {
    OwnedParameter* owned = find(parameter);
    const auto context = detail::move_context<From, typename To::layout, typename To::element_type>(mesh_);
    listed_.push_back(
        {owned != nullptr ? &owned->slot : nullptr, &shard, &from, context.target, {context.kernels, context.route}});
  }

  template <bool Prefetches, class Lists>
  std::span<const detail::ShardMove> list_gathers(const Lists& lists) {
    listed_.clear();
    detail::for_each_listed(
        lists, [this]<class T, class Stored, class Gathered>(const Parameter<T, Stored, Gathered>& parameter) {
          const detail::ViewData& value = data_of(parameter.value);
          if (sizeof(T) == 2 && this->find(parameter) != nullptr && *value.copy_is_stale) this->refresh(parameter);
          using Shard = View<T, Stored::dims, compute_device, typename Stored::layout>;
          this->template list<Shard, Gathered>(parameter, data_of(parameter.working), value);
          if constexpr (Prefetches && sizeof(T) > 2 && std::is_same_v<storage_device, Cuda>)
            listed_.back().differ_on_gpu = detail::differ_on_gpu<T>;
        });
    return listed_;
  }

  template <class T, class Stored, class Gathered, class X>
  auto list_reduction(const Parameter<T, Stored, Gathered>& parameter, const X& gradient) {
    static_assert(std::is_same_v<typename X::device, compute_device>,
                  "shardwise: this gradient is not on the computing device; pass the one that the backward pass made.");
    static_assert(
        SplitAlong<X, Axis>,
        "shardwise: this gradient is not Partial along the set's axis, so nothing would be summed; describe each "
        "rank's own gradient as sw::view<sw::Partial<axis>>(mesh, ...).");
    static_assert(X::dims == Stored::dims,
                  "shardwise: a gradient has its parameter's dimensions; make its view with that shape.");
    using Summed = View<typename Stored::element_type, Stored::dims, compute_device, typename Stored::layout>;
    if constexpr (detail::require_elements<Element<typename X::element_type>>() &&
                  detail::require_move<M, const Summed&, const X&>())
      list<X, Summed>(parameter, data_of(gradient), data_of(parameter.grad));
  }

  /// Takes a sum that was not written straight into `grad`.
  template <class Stored>
  void deliver(const Stored& grad, detail::NewTensor made, bool accumulate) {
    using Summed = Tensor<typename Stored::element_type, Stored::dims, compute_device, typename Stored::layout>;
    const auto typed = [](detail::NewTensor tensor) {
      return detail::Factory::make<Summed>(std::move(tensor.data), std::move(tensor.storage));
    };
    Summed sum = typed(std::move(made));
    if constexpr (copies) {
      if (accumulate) sum += typed(traffic_.earlier_gradient(data_of(grad)));
      release_on(sum, traffic_.download(data_of(grad), data_of(sum)));
    } else {
      grad += sum;
    }
  }

  static constexpr auto allocator() {
    if constexpr (copies) {
      return Compute::allocate_pinned;
    } else {
      return Compute::allocate;
    }
  }

  template <class T, class Stored, class Gathered>
  void rewrite_copy(const Parameter<T, Stored, Gathered>& parameter) {
    if constexpr (sizeof(T) == 2) {
      assign(parameter.working, parameter.value);
      *data_of(parameter.value).copy_is_stale = false;
    }
    find(parameter)->slot.note_change();
    optimizers_.note_load();
  }

  template <class Handle>
  void before_writing(const char* operation, const Handle& parameter) {
    detail::require_sound(data_of(parameter.value));
    if (find(parameter) == nullptr)
      detail::fail({operation, ": ", detail::label_of(data_of(parameter.value)), detail::of_another_set});
    traffic_.await_uploads();
  }

  template <class V, std::size_t Dims>
  V make(std::string_view name, const Shape<Dims>& shape, bool* copy_is_stale = nullptr,
         const bool* is_stale = nullptr) {
    detail::ViewData data(grid_of(mesh_), V::layout::placements, shape, dtype_of<typename V::element_type>,
                          {.name = std::string(name)});
    CudaStream stream = copies ? nullptr : traffic_.stream();
    storage_.push_back(detail::allocate_for(data, allocator(), stream, std::is_same_v<storage_device, Cuda>));
    detail::Local<storage_device>::zero(data.memory.data, data.count * sizeof(typename V::element_type), stream);
    data.copy_is_stale = copy_is_stale;
    data.is_stale = is_stale;
    return detail::Factory::make<V>(std::move(data));
  }

  M mesh_;
  detail::ShardTraffic traffic_;
  detail::Array<detail::ShardMove> listed_;
  std::deque<bool> stale_copies_;
  std::vector<detail::Storage> storage_;
  std::map<std::string, OwnedParameter, std::less<>> owned_;
  mutable detail::AttachedOptimizers optimizers_;
  StateDict state_;
};

}  // namespace shardwise
