// Typed views of memory that the trainer owns.
#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <span>
#include <string>
#include <type_traits>
#include <utility>

#include "factory.hpp"
#include "layout.hpp"
#include "view_data.hpp"

namespace shardwise {

/// The extents of a tensor with `Dims` dimensions, outermost first.
template <std::size_t Dims>
using Shape = std::array<std::int64_t, Dims>;

/// Returns the shape with these extents, which are those of a whole tensor and not of one rank's block.
template <std::integral... Extents>
constexpr Shape<sizeof...(Extents)> shape(Extents... extents) {
  return {static_cast<std::int64_t>(extents)...};
}

/// A `CudaSpan`, or a reference to one.
template <class B>
concept CudaBuffer = detail::is_cuda_span<std::remove_cvref_t<B>>;

/// A contiguous range, such as a `std::vector` or a `std::span`.
template <class B>
concept HostBuffer = std::ranges::contiguous_range<B> && std::ranges::sized_range<B>;

/// Memory that a view can describe.
template <class B>
concept Buffer = CudaBuffer<B> || HostBuffer<B>;

/// A buffer whose elements outlive the expression that names it, which rules out a temporary container.
template <class B>
concept BorrowedBuffer = CudaBuffer<B> || std::ranges::borrowed_range<B>;

namespace detail {

template <class B>
auto first_element(B& buffer) {
  if constexpr (CudaBuffer<B>) {
    return buffer.data();
  } else {
    return std::ranges::data(buffer);
  }
}

/// Const if the buffer's elements are.
template <class B>
using ElementOf = std::remove_pointer_t<decltype(first_element(std::declval<B&>()))>;

template <class B>
using DeviceOf = std::conditional_t<CudaBuffer<B>, Cuda, Cpu>;

template <class B>
Memory memory_of(B& buffer) {
  // The typed entry points have checked that const elements are only read.
  void* data = const_cast<std::remove_cv_t<ElementOf<B>>*>(first_element(buffer));
  if constexpr (CudaBuffer<B>) {
    return {data, static_cast<std::int64_t>(buffer.size()), buffer.stream(), dtype_of<ElementOf<B>>, true};
  } else {
    return {data, static_cast<std::int64_t>(std::ranges::size(buffer)), nullptr, dtype_of<ElementOf<B>>, false};
  }
}

template <bool AllFloating>
constexpr bool require_elements() {
  static_assert(AllFloating,
                "shardwise: elements must be floating point, not integers or bools; use float, double, sw::bf16 or "
                "sw::f16, or specialise sw::element_traits for your 16-bit type.");
  return AllFloating;
}

template <class T>
constexpr bool require_any_element() {
  static_assert(AnyElement<T>,
                "shardwise: a tensor cannot hold this type; use float, double, sw::bf16, sw::f16, std::int32_t, "
                "std::int64_t or bool, or specialise sw::element_traits for your 16-bit type.");
  return AnyElement<T>;
}

template <bool AllBorrowed>
constexpr bool require_borrowed() {
  static_assert(AllBorrowed,
                "shardwise: this temporary owns its elements, so a copy would be used and lost; "
                "pass the named buffer, or a std::span of it.");
  return AllBorrowed;
}

template <class B>
constexpr bool require_buffer() {
  static_assert(Buffer<B>, "shardwise: a view needs contiguous memory; pass a contiguous range or a sw::cuda_span.");
  if constexpr (Buffer<B>) return require_any_element<ElementOf<B>>() && require_borrowed<BorrowedBuffer<B>>();
  return false;
}

namespace exposed {

/// What views and owning tensors have in common.
template <class T, int Dims, class Device, class L>
class Distributed {
  static_assert(
      Element<T> || !has_kind<L>(PlacementKind::partial),
      "shardwise: an integer or bool tensor cannot be Partial; keep it as f64, or reduce it before the cast.");

 public:
  using element_type = T;
  using device = Device;
  using layout = L;
  static constexpr int dims = Dims;

  /// The extents of the whole tensor. `local_shape` gives those of this rank's block.
  [[nodiscard]] Shape<Dims> shape() const { return first_dims(data_.shape.data()); }
  [[nodiscard]] Shape<Dims> local_shape() const { return first_dims(data_.local.extent); }
  /// Where this rank's block starts in the whole tensor.
  [[nodiscard]] Shape<Dims> local_offset() const { return first_dims(data_.offset.data()); }
  /// The strides of this rank's block, in elements.
  [[nodiscard]] Shape<Dims> strides() const { return first_dims(data_.local.stride); }
  /// The number of elements in this rank's block, or 0 if the buffer does not fit the description.
  [[nodiscard]] std::size_t local_size() const { return static_cast<std::size_t>(data_.count); }

  friend const ViewData& data_of(const Distributed& tensor) { return tensor.data_; }

  /// For example "f32[4096, 1024] {Shard<0, dp>} on cpu, local block [2048, 1024]".
  friend std::string to_string(const Distributed& tensor) { return tensor.description(); }

  template <class Output>
  friend Output& operator<<(Output& out, const Distributed& tensor) {
    out << tensor.description();
    return out;
  }

 protected:
  explicit Distributed(ViewData data) : data_(std::move(data)) {}
  void set_stream(CudaStream stream) { data_.memory.stream = stream; }

 private:
  [[nodiscard]] std::string description() const {
    return text({data_.description(), " on ", Device::name, ", local block ", data_.local_shape()});
  }

  static Shape<Dims> first_dims(const std::int64_t* values) {
    Shape<Dims> result{};
    for (int dim = 0; dim < Dims; ++dim) result[dim] = values[dim];
    return result;
  }

  ViewData data_;
};

}  // namespace exposed

using exposed::Distributed;

}  // namespace detail

/// A buffer of floating-point numbers with no view around it. It counts as a replicated tensor of one dimension.
template <class B>
concept PlainBuffer = Buffer<B&> && Element<detail::ElementOf<B>>;

/// This rank's block of a tensor, in memory that it does not own. As with `std::span`, a const view may still write.
/// `view` makes one, and `ViewOn` names its type. It inherits these members, none of which communicates:
///
/// | Member | Gives |
/// |---|---|
/// | `element_type`, `dims`, `device`, `layout` | The template arguments `T`, `Dims`, `Device` and `L` |
/// | `shape()` | The extents of the whole tensor |
/// | `local_shape()` | The extents of this rank's block |
/// | `local_offset()` | Where this rank's block starts in the whole tensor |
/// | `strides()` | The strides of this rank's block, in elements |
/// | `local_size()` | The number of elements in this rank's block, or 0 if the buffer does not fit |
/// | `to_string(x)`, `out << x` | The element type, shape, placements and device as text |
template <class T, int Dims, class Device, class L>
class View : public detail::Distributed<T, Dims, Device, L> {
 public:
  /// Converts a writable view to a read-only view of the same elements.
  template <class Writable>
    requires(std::is_same_v<const Writable, T> && !std::is_const_v<Writable>)
  View(const View<Writable, Dims, Device, L>& other) : View(data_of(other)) {}

  View(const View&) = default;
  View(View&&) noexcept = default;
  View& operator=(const View&) & = default;
  View& operator=(View&&) & noexcept = default;

  /// Does not compile, since `slice(x, ...) = y` would write no elements. Call `assign` instead.
  template <class Other>
  void operator=(Other&& /*other*/) && {
    static_assert(sizeof(Other) == 0, "shardwise: assigning to a temporary view writes no elements; call sw::assign.");
  }

  /// Returns the address of the first element of this rank's block.
  [[nodiscard]] T* data() const { return static_cast<T*>(data_of(*this).memory.data); }

 private:
  friend detail::Factory;

  explicit View(detail::ViewData data) : detail::Distributed<T, Dims, Device, L>(std::move(data)) {}
};

/// The type of a view with the placements `P` on the mesh type `M`.
template <class M, class T, int Dims, class Device, class... P>
using ViewOn = View<T, Dims, Device, LayoutOn<M, Dims, P...>>;

/// Returns a view of `buffer` as this rank's block of a tensor with the shape `global` and the placements `P`.
/// `options` may give it a name, strides, or the stages of a tie. It neither communicates nor throws `Error`: if the
/// buffer does not fit, the call that uses the view fails on all ranks.
template <class... P, class MeshAxes, class B, std::size_t Dims>
auto view(const Topology<MeshAxes>& mesh, B&& buffer, const Shape<Dims>& global, const ViewOptions& options = {}) {
  if constexpr (detail::require_buffer<B>()) {
    using T = detail::ElementOf<B>;
    using Result = ViewOn<Topology<MeshAxes>, T, Dims, detail::DeviceOf<B>, P...>;
    detail::ViewData data(grid_of(mesh), Result::layout::placements, global, dtype_of<T>, options);
    data.bind(detail::memory_of(buffer), options);
    return detail::Factory::make<Result>(std::move(data));
  }
}

/// A layout with no `Shard`.
template <class L>
concept Unsharded = (!detail::has_kind<L>(detail::PlacementKind::shard));

namespace detail {

template <class MeshAxes, class... P>
constexpr void require_unsharded() {
  static_assert(Unsharded<LayoutOn<Topology<MeshAxes>, max_dims, P...>>,
                "shardwise: a Shard needs the whole tensor's shape; pass sw::shape(...) after the buffer.");
}

}  // namespace detail

/// Returns a view of the whole of `buffer` as a tensor of one dimension with the placements `P`, none of which may be a
/// `Shard`. It neither communicates nor throws `Error`.
template <class... P, class MeshAxes, class B>
auto view(const Topology<MeshAxes>& mesh, B&& buffer, const ViewOptions& options = {}) {
  detail::require_unsharded<MeshAxes, P...>();
  if constexpr (detail::require_buffer<B>()) {
    const auto length = shape(detail::memory_of(buffer).size);
    return view<P...>(mesh, std::forward<B>(buffer), length, options);
  }
}

}  // namespace shardwise
