// Fully sharded parameters, whose type says where they live.
#pragma once

#include <algorithm>
#include <cstddef>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "../collectives/redistribute.hpp"
#include "../math/create.hpp"
#include "optimizer.hpp"

namespace shardwise {

/// Shards, gradients and optimizer state live on the device that computes.
template <class Device>
struct Resident {
  using storage_device = Device;
};

/// Shards, gradients and optimizer state live on the host. If the mesh has a CUDA back end, they are pinned, and the
/// GPU computes.
struct Offloaded {
  using storage_device = Cpu;
};

/// Names one parameter of a `ShardedParams`. `T` is the type that it is computed in.
template <class T, class Stored, class Gathered>
struct Parameter {
  /// This rank's shard of the master weights, in f32 or f64, and of their gradient.
  Stored value;
  Stored grad;
  /// Of 16-bit parameters, the copy that is gathered; else the same as `value`.
  View<T, Stored::dims, typename Stored::device, typename Stored::layout> working;
};

/// The tensor `X` is on the device where the set keeps its shards.
template <class Set, class X>
concept StoredBy = std::is_same_v<typename detail::ExpressionOf<X>::device, typename Set::storage_device>;

/// Ranks along the axis hold terms of a sum, or different shards, and not copies.
template <class X, class Axis>
concept SplitAlong = (detail::LayoutSpec::of<typename X::layout>().on(X::layout::axes::template index_of<Axis>).kind ==
                          detail::PlacementKind::partial ||
                      detail::LayoutSpec::of<typename X::layout>().on(X::layout::axes::template index_of<Axis>).kind ==
                          detail::PlacementKind::shard);

/// Owns parameters whose first dimension is sharded over `Axis`, inside any other shards. `Policy` is
/// `Resident<Device>` or `Offloaded`.
template <class M, class Axis, class Policy>
class ShardedParams {
 public:
  using storage_device = typename Policy::storage_device;
  using compute_device = std::conditional_t<std::is_same_v<Policy, Offloaded> && Serves<M, Cuda>, Cuda, storage_device>;

  /// The type that `add` returns.
  template <class T, int Dims, class... P>
  using Handle = Parameter<T, ViewOn<M, detail::ComputeType<T>, Dims, storage_device, P..., Shard<0, Axis>>,
                           TensorOn<M, T, Dims, compute_device, P...>>;

  explicit ShardedParams(const M& mesh) : mesh_(mesh) {
    detail::bulk_backend<M, compute_device>();
    const detail::OnMeshGpu selected(state_of(mesh)->cuda.get());
    if constexpr (std::is_same_v<compute_device, Cuda>) stream_ = state_of(mesh)->cuda->stream();
    if constexpr (copies) {
      upload_ = Compute::make_stream();
      download_ = Compute::make_stream();
      state_of(mesh)->add_offload_stream(download(), Compute::order);
    }
  }

  ShardedParams(const ShardedParams&) = delete;
  ShardedParams& operator=(const ShardedParams&) = delete;

  ~ShardedParams() {
    if constexpr (copies) state_of(mesh_)->forget_offload_stream(download());
  }

  /// Adds a parameter of zeros, and returns its handle. It is computed in `T`, has the whole shape `shape`, and has the
  /// placements `P` while it is gathered. `options` are its groups in any attached optimizer. It does not communicate.
  /// Throws `Error` if `name` is taken.
  template <class T, class... P, std::size_t Dims>
  Handle<T, Dims, P...> add(std::string_view name, const Shape<Dims>& shape, ParamOptions options = {}) {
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
        detail::ManagedGradient{false, [grad] { return is_zero(grad); }, [grad] { zero(grad); }});
    const auto add_to_optimizer = [=, name = std::string(name)](const auto& core) {
      const detail::NewParameter added{name, options, allocator(), managed};
      if constexpr (sizeof(T) == 2) {
        detail::add_parameter(core, added, handle.value, handle.grad, handle.working);
      } else {
        detail::add_parameter(core, added, handle.value, handle.grad);
      }
    };
    const OwnedParameter& owned = *order_.emplace_back(
        &owned_.emplace(name, OwnedParameter{{add_to_optimizer, add_to_optimizer}, managed, grad.data()})
             .first->second);
    std::apply([&](const auto&... attached) { (add_to_each(owned, attached), ...); }, optimizers_);
    state_.add(name, value, [this, handle] { rewrite_copy(handle); });
    return handle;
  }

  /// Sets a parameter from a whole tensor or an expression, which must be on the device where the set lives.
  template <class T, class Stored, class Gathered, class X>
  auto set(const Parameter<T, Stored, Gathered>& parameter, X&& value) {
    static_assert(StoredBy<ShardedParams, X&>,
                  "shardwise: this tensor is not on the device where the set lives; move it with sw::to_host for an "
                  "offloaded set, or with sw::to_cuda for one on the GPU.");
    if constexpr (StoredBy<ShardedParams, X&>) {
      await_uploads();
      assign(parameter.value, value);
      rewrite_copy(parameter);
    }
  }

  /// Call this after writing `value` through a pointer. After the library's own operations `gather` needs no such
  /// call, but a plan that reads `working` does.
  template <class T, class Stored, class Gathered>
  void refresh(const Parameter<T, Stored, Gathered>& parameter) {
    await_uploads();
    rewrite_copy(parameter);
  }

  /// Gives all parameters, and any that are added later, to an optimizer, whose state then lives where they do. Its
  /// steps clear the gradients. A parameter sits a step out if no `reduce_grad` reached it and its gradient is zero.
  template <class Options>
  void attach(Optimizer<M, Options>& optimizer) const {
    const Attached<Options> one{optimizer.core_.get()};
    for (const OwnedParameter* owned : order_) add_to_each(*owned, one);
    std::get<Attached<Options>>(optimizers_).push_back(one[0]);
    if constexpr (std::is_same_v<Policy, Offloaded>) optimizer.use_all_cores();
  }

  /// Views of the master weights, by name.
  [[nodiscard]] const StateDict& state() const { return state_; }

  /// Returns the parameter on the computing device, whole along `Axis`. On CUDA it belongs to the mesh's stream.
  /// Collective. Under offload, the shard is uploaded on a stream of its own, beside the previous all-gather.
  template <class T, class Stored, class Gathered>
  [[nodiscard]] Gathered gather(const Parameter<T, Stored, Gathered>& parameter) {
    const detail::OnMeshGpu selected(state_of(mesh_)->cuda.get());
    const detail::ViewData& value = data_of(parameter.value);
    if (value.defect() == nullptr && value.copy_is_stale != nullptr && *value.copy_is_stale) refresh(parameter);
    auto whole = detail::allocate<Gathered>(
        detail::frame_like(data_of(parameter.working), Gathered::layout::placements), stream_);
    if constexpr (copies) {
      detail::move_into(mesh_, whole, uploaded(parameter.working, upload()), {.also_read = &value});
    } else {
      detail::move_into(mesh_, whole, parameter.working, {.also_read = &value});
    }
    return whole;
  }

  /// Reduce-scatters `gradient`, usually `Partial` along `Axis`, into `parameter.grad`, or adds it to that if
  /// `accumulate`. Collective. Under offload the copy to the host runs beside later work, and norms and steps wait for
  /// it. Throws `Error` if the parameter belongs to another set.
  template <class T, class Stored, class Gathered, AnyTensor X>
  auto reduce_grad(const Parameter<T, Stored, Gathered>& parameter, const X& gradient, bool accumulate = false) {
    const detail::OnMeshGpu selected(state_of(mesh_)->cuda.get());
    using Real = typename Stored::element_type;
    static_assert(std::is_same_v<typename X::device, compute_device>,
                  "shardwise: this gradient is not on the computing device; pass the one that the backward pass made.");
    static_assert(
        SplitAlong<X, Axis>,
        "shardwise: this gradient is not Partial along the set's axis, so nothing would be summed; describe each "
        "rank's own gradient as sw::view<sw::Partial<axis>>(mesh, ...).");
    static_assert(X::dims == Stored::dims,
                  "shardwise: a gradient has its parameter's dimensions; make its view with that shape.");
    const auto owned = owned_.find(data_of(parameter.grad).name);
    if (owned == owned_.end() || owned->second.gradient != parameter.grad.data())
      detail::fail({"reduce_grad: ", detail::label_of(data_of(parameter.grad)), " belongs to another set"});
    bool& reduced = owned->second.managed->reduced;
    if constexpr (!copies) {
      if (!accumulate) {
        detail::move_into(mesh_, parameter.grad, gradient);
        reduced = true;
        return;
      }
    }
    auto piece = detail::allocate<Tensor<Real, Stored::dims, compute_device, typename Stored::layout>>(
        data_of(parameter.grad), stream_);
    detail::move_into(mesh_, piece.view(), gradient,
                      {.accumulates = accumulate, .also_written = &data_of(parameter.grad)});
    reduced = true;
    if constexpr (copies) {
      // The earlier gradient may be uploaded only after its own download, and after any clip of it.
      if (accumulate) Compute::order(stream_, download());
      if (accumulate) piece += uploaded(parameter.grad, download());
      Compute::order(stream_, download());
      Compute::enqueue_copy(parameter.grad.data(), piece.data(), piece.local_size() * sizeof(Real), download());
      release_on(piece, download());
    } else {
      parameter.grad += piece;
    }
  }

 private:
  static constexpr bool copies = !std::is_same_v<storage_device, compute_device>;
  using Compute = detail::Local<compute_device>;
  template <class Options>
  using AddToOptimizer = std::function<void(const std::shared_ptr<detail::CoreWithOptions<Options>>&)>;
  template <class Options>
  using Attached = std::vector<std::weak_ptr<detail::CoreWithOptions<Options>>>;

  struct OwnedParameter {
    std::tuple<AddToOptimizer<AdamWOptions>, AddToOptimizer<SgdOptions>> add_to;
    std::shared_ptr<detail::ManagedGradient> managed;
    const void* gradient;
  };

  template <class Options>
  static void add_to_each(const OwnedParameter& owned,
                          const std::vector<std::weak_ptr<detail::CoreWithOptions<Options>>>& optimizers) {
    for (const auto& optimizer : optimizers) {
      if (const auto core = optimizer.lock()) std::get<AddToOptimizer<Options>>(owned.add_to)(core);
    }
  }

  template <class Stored>
  static bool is_zero(const Stored& gradient) {
    const detail::ViewData& data = data_of(gradient);
    detail::require_sound(data);
    if constexpr (std::is_same_v<storage_device, Cuda>) {
      return detail::is_zero(grad_norm<double>({.p = inf}, cuda_span(gradient.data(), data.count, data.memory.stream)));
    } else {
      const auto is_zero = [](auto value) {
        return (detail::bit_cast<detail::BitsOf<decltype(value)>>(value) << 1) == 0;
      };
      return std::all_of(gradient.data(), gradient.data() + data.count, is_zero);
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
    // The new values may differ between replicas.
    const auto tell = [](const auto& optimizers) {
      for (const auto& optimizer : optimizers) {
        if (const auto core = optimizer.lock()) core->replicas.note_load();
      }
    };
    std::apply([&](const auto&... attached) { (tell(attached), ...); }, optimizers_);
  }

  /// An earlier gather may still be reading the host's shards.
  void await_uploads() {
    if constexpr (copies) state_of(mesh_)->run("set", [&] { state_of(mesh_)->await_cuda(); });
  }

  [[nodiscard]] CudaStream upload() const { return static_cast<CudaStream>(upload_.get()); }
  [[nodiscard]] CudaStream download() const { return static_cast<CudaStream>(download_.get()); }

  template <class V, std::size_t Dims>
  V make(std::string_view name, const Shape<Dims>& shape, bool* copy_is_stale = nullptr,
         const bool* is_stale = nullptr) {
    detail::ViewData data(grid_of(mesh_), V::layout::placements, shape, dtype_of<typename V::element_type>,
                          {.name = std::string(name)});
    CudaStream stream = copies ? nullptr : stream_;
    storage_.push_back(detail::allocate_for(data, allocator(), stream, std::is_same_v<storage_device, Cuda>));
    detail::Local<storage_device>::zero(data.memory.data, data.count * sizeof(typename V::element_type), stream);
    data.copy_is_stale = copy_is_stale;
    data.is_stale = is_stale;
    return detail::Factory::make<V>(std::move(data));
  }

  /// Copies a shard on `copier`, and hands it to the mesh's stream.
  template <class V>
  auto uploaded(const V& shard, CudaStream copier) {
    auto tensor = detail::allocate<Tensor<typename V::element_type, V::dims, compute_device, typename V::layout>>(
        data_of(shard), copier);
    Compute::enqueue_copy(tensor.data(), shard.data(), shard.local_size() * sizeof(typename V::element_type), copier);
    Compute::order(copier, stream_);
    release_on(tensor, stream_);
    return tensor;
  }

  M mesh_;
  CudaStream stream_ = nullptr;
  detail::Storage upload_;
  detail::Storage download_;
  std::deque<bool> stale_copies_;
  std::vector<detail::Storage> storage_;
  std::map<std::string, OwnedParameter, std::less<>> owned_;
  std::vector<const OwnedParameter*> order_;
  mutable std::tuple<Attached<AdamWOptions>, Attached<SgdOptions>> optimizers_;
  StateDict state_;
};

}  // namespace shardwise
