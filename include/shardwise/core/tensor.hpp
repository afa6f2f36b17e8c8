// Tensors that own this rank's block.
#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <new>
#include <utility>

#include "view.hpp"

namespace shardwise {
namespace detail {

using Storage = std::unique_ptr<void, void (*)(void*)>;

inline Storage host_zeros(std::size_t bytes) {
  static constexpr std::align_val_t cache_line{64};
  Storage storage(::operator new(bytes, cache_line), [](void* data) { ::operator delete(data, cache_line); });
  std::memset(storage.get(), 0, bytes);
  return storage;
}

}  // namespace detail

/// Dense and row-major. It can be moved but not copied, and a const tensor is read-only.
template <class T, int Dims, class Device, class L>
class Tensor : public detail::Distributed<T, Dims, Device, L> {
 public:
  Tensor(detail::ViewData data, detail::Storage storage)
      : detail::Distributed<T, Dims, Device, L>(std::move(data)), storage_(std::move(storage)) {}

  [[nodiscard]] T* data() { return static_cast<T*>(storage_.get()); }
  [[nodiscard]] const T* data() const { return static_cast<const T*>(storage_.get()); }

  [[nodiscard]] View<T, Dims, Device, L> view() & { return View<T, Dims, Device, L>(data_of(*this)); }
  [[nodiscard]] View<const T, Dims, Device, L> view() const& { return View<const T, Dims, Device, L>(data_of(*this)); }
  void view() && = delete;

 private:
  detail::Storage storage_;
};

template <class M, class T, int Dims, class Device, class... P>
using TensorOn = Tensor<T, Dims, Device, LayoutOn<M, Dims, P...>>;

namespace detail {

template <class Result, class Allocate>
Result make_tensor(const Grid& grid, std::span<const std::int64_t> global, const ViewOptions& options,
                   CudaStream stream, Allocate allocate) {
  using T = typename Result::element_type;
  ViewData data(grid, Result::layout::placements, global, dtype_of<T>, options);
  if (!data.problem.empty()) fail({"the tensor ", data.description(), " ", data.problem});
  if (!options.strides.empty()) fail({"an owning tensor is dense, so it takes no strides"});
  Storage storage = allocate(static_cast<std::size_t>(data.count) * sizeof(T));
  data.bind({storage.get(), data.count, stream, dtype_of<T>, std::is_same_v<typename Result::device, Cuda>}, options);
  return Result(std::move(data), std::move(storage));
}

}  // namespace detail

/// A host tensor of zeros. It does not communicate, and throws `Error` for an impossible shape or stage list.
template <class T, class... P, class MeshAxes, std::size_t Dims>
auto zeros(const Topology<MeshAxes>& mesh, const Shape<Dims>& global, const ViewOptions& options = {}) {
  if constexpr (detail::require_elements<Element<T>>()) {
    using Result = TensorOn<Topology<MeshAxes>, T, Dims, Cpu, P...>;
    return detail::make_tensor<Result>(grid_of(mesh), global, options, nullptr, detail::host_zeros);
  }
}

}  // namespace shardwise
