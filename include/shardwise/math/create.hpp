// New tensors, indices, and seeded random values. None of this communicates.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "pointwise.hpp"
#include "views.hpp"

namespace shardwise {
namespace detail {

template <class T, class Device, class... P, class MeshAxes, std::size_t Dims>
auto make_zeros(const Topology<MeshAxes>& mesh, const Shape<Dims>& global, const ViewOptions& options,
                CudaStream stream) {
  if constexpr (require_any_element<T>() && require_kernels<Device>()) {
    using Result = TensorOn<Topology<MeshAxes>, T, Dims, Device, P...>;
    if (!options.strides.empty()) fail({"an owning tensor is dense, so it takes no strides"});
    auto result = allocate<Result>({grid_of(mesh), Result::layout::placements, global, dtype_of<T>, options}, stream);
    Local<Device>::zero(result.data(), result.local_size() * sizeof(T), stream);
    return result;
  }
}

}  // namespace detail

/// Returns this rank's block, on the host, of a tensor of zeros with the element type `T`, the placements `P` and the
/// whole shape `global`. `options` may give it a name, or the stages of a tie. It does not communicate. Throws `Error`
/// for an impossible shape or stage list, or if `options` has strides.
template <class T, class... P, class MeshAxes, std::size_t Dims>
[[nodiscard]] auto zeros(const Topology<MeshAxes>& mesh, const Shape<Dims>& global, const ViewOptions& options = {}) {
  return detail::make_zeros<T, Cpu, P...>(mesh, global, options, nullptr);
}

/// Returns what `zeros` does, but on the current GPU. The tensor is zeroed, used and freed on `stream`, which must
/// outlive it. It does not communicate, and throws as `zeros` does.
template <class T, class... P, class MeshAxes, std::size_t Dims>
[[nodiscard]] auto cuda_zeros(const Topology<MeshAxes>& mesh, const Shape<Dims>& global, CudaStream stream,
                              const ViewOptions& options = {}) {
  return detail::make_zeros<T, Cuda, P...>(mesh, global, options, stream);
}

/// Returns a new dense tensor with the shape, placements, device and stream of `x`, whose elements are not initialised.
/// They have the type `T`, or by default that of `x`. It does not communicate. Throws `Error` if `x` is not valid.
template <class T = void, AnyTensor X>
[[nodiscard]] auto empty_like(const X& x) {
  using Out = detail::FirstKnown<T, std::remove_const_t<typename X::element_type>>;
  if constexpr (detail::require_any_element<Out>() && detail::require_kernels<typename X::device>()) {
    detail::ViewData frame = data_of(x);
    if (!detail::is_elsewhere(frame)) detail::require_sound(frame);
    frame.name.clear();
    frame.make_dense();
    frame.retype(dtype_of<Out>);
    return detail::allocate<Tensor<Out, X::dims, typename X::device, typename X::layout>>(std::move(frame),
                                                                                          data_of(x).memory.stream);
  }
}

/// Returns a new dense tensor of zeros with the shape, placements, device and stream of `x`. Its elements have the type
/// `T`, or by default that of `x`. It does not communicate. Throws `Error` if `x` is not valid.
template <class T = void, AnyTensor X>
[[nodiscard]] auto zeros_like(const X& x) {
  auto result = empty_like<T>(x);
  detail::Local<typename X::device>::zero(result.data(), result.local_size() * sizeof *result.data(),
                                          data_of(result).memory.stream);
  return result;
}

namespace detail {

/// The layout of one dimension of a tensor. `Ragged` stays, since the extent may then differ between ranks.
template <class L, int Dim>
struct OneDimension {
  static constexpr LayoutSpec spec = [] {
    LayoutSpec result;
    for (const PlacementInfo& item : LayoutSpec::of<L>()) {
      if (item.kind == PlacementKind::ragged || (item.kind == PlacementKind::shard && item.dim == Dim))
        result.add(item);
    }
    return result.remapped(Swapping<0, Dim>::map());
  }();
};

struct WriteIndex {
  std::int64_t* out;
  std::int64_t first;

  SHARDWISE_HD void operator()(std::int64_t i) const { out[i] = first + i; }
};

}  // namespace detail

/// Returns the indices 0, 1, 2, ... of the dimension `Dim` of the whole tensor `x`, as an int64 tensor of one
/// dimension. It has the device of `x`, and the shards that `x` has on `Dim`. It does not communicate. Throws `Error`
/// if `x` is not valid.
template <int Dim, AnyTensor X>
[[nodiscard]] auto iota(const X& x) {
  using Device = typename X::device;
  if constexpr (detail::require_dim<HasDim<X, Dim>>() && detail::require_kernels<Device>()) {
    using L = detail::LayoutFrom<typename X::layout::axes, detail::OneDimension<typename X::layout, Dim>>;
    detail::ResultShape result_shape;
    result_shape.include(data_of(x), detail::Swapping<0, Dim>::map());
    detail::require_in_order(data_of(x), Dim);
    const detail::ExecContext context = result_shape.context();
    auto result =
        detail::allocate<Tensor<std::int64_t, 1, Device, L>>(result_shape.frame<L>(1, DType::i64), context.stream);
    const std::int64_t first = data_of(x).offset[Dim] + (Dim == 0 ? data_of(x).slice.offset : 0);
    detail::Local<Device>::for_each(data_of(result).count, sizeof first, detail::WriteIndex{result.data(), first},
                                    context);
    return result;
  }
}

/// A tensor that is neither `Partial` nor `Ragged`, so that each local element has one place in the whole tensor.
template <class X>
concept WhollyDefined = (!detail::has_kind<typename std::remove_cvref_t<X>::layout>(detail::PlacementKind::partial) &&
                         !detail::has_kind<typename std::remove_cvref_t<X>::layout>(detail::PlacementKind::ragged));

namespace detail {

/// Returns the smallest `T` that is at least `bound` if `upwards`, and otherwise the largest that is below it.
template <class T>
double nearest_beyond(const double& bound, bool upwards) {
  const auto value_of = [](BitsOf<T> bits) { return bit_cast<double>(widen_bits<T>(bits)); };
  const BitsOf<T> bits = narrow_bits<T>(bits_of(bound));
  const double nearest = value_of(bits);
  if (upwards ? nearest >= bound : nearest < bound) return nearest;
  if (is_zero(nearest)) return upwards ? value_of(1) : -value_of(1);
  return value_of(static_cast<BitsOf<T>>(upwards != is_negative(nearest) ? bits + 1 : bits - 1));
}

template <class X>
void fill_random(X&& target, std::uint64_t seed, const Random& random) {
  static_assert(WhollyDefined<X>,
                "shardwise: a Partial or Ragged tensor has no one whole to fill; fill a Shard or a plain one.");
  using Bare = std::remove_cvref_t<X>;
  if constexpr (require_writable<X>() && require_elements<Element<typename Bare::element_type>>()) {
    const ViewData& data = data_of(target);
    if (is_elsewhere(data)) return;
    require_sound(data);
    for (int dim = 0; dim < Bare::dims; ++dim) require_in_order(data, dim);
    data.note_write();
    Space<2> space{.dims = Bare::dims,
                   .operand = {align(data, shifted(0), data), {.size = sizeof(std::uint64_t), .key = hash_of(seed)}}};
    std::int64_t stride = 1;
    for (int dim = Bare::dims - 1; dim >= 0; stride *= data.shape[dim--]) {
      space.extent[dim] = data.local.extent[dim];
      space.operand[1].stride[dim] = stride;
      space.operand[1].origin += data.offset[dim] * stride;
    }
    Local<typename Bare::device>::template map<ComputeType<typename Bare::element_type>, NumberOf<Bare>>(
        random, space, {data.grid.cores, data.memory.stream});
  }
}

}  // namespace detail

/// The seed of `fill_uniform` and `fill_normal`.
struct Seed {
  /// Converts from any integer type. A floating-point number does not compile, since it means that the caller left the
  /// seed out.
  template <class T>
    requires std::is_convertible_v<T, std::uint64_t>
  Seed(const T& seed) : value(static_cast<std::uint64_t>(seed)) {
    static_assert(!std::is_floating_point_v<T>,
                  "shardwise: the seed is missing; pass an integer before the other numbers.");
  }

  std::uint64_t value;  ///< The seed.
};

/// Fills `target` with uniform values in [low, high). Each element depends only on `seed` and its index, so any layout
/// gives the same whole tensor. It does not communicate. Throws `Error` if no value of the type is in the range.
template <class X>
void fill_uniform(X&& target, Seed seed, const double& low = 0, const double& high = 1) {
  using T = detail::TotalType<detail::NumberOf<std::remove_cvref_t<X>>>;  // `fill_random` refuses integers
  const double lowest = detail::nearest_beyond<T>(low, true);
  const double highest = low == high ? lowest : detail::nearest_beyond<T>(high, false);
  const detail::Random random{
      .normal = false, .offset = low, .spread = high - low, .lowest = lowest, .highest = highest};
  if (!detail::is_finite(low) || !detail::is_finite(high) || !detail::is_finite(random.spread) || low > high ||
      !detail::is_finite(random.lowest) || random.lowest > random.highest) {
    detail::fail({"fill_uniform needs a finite range that holds an ", name_of(dtype_of<T>), " value, but got [", low,
                  ", ", high, ")"});
  }
  detail::fill_random(std::forward<X>(target), seed.value, random);
}

/// Fills `target` with normally distributed values of this `mean` and standard `deviation`. Each element depends only
/// on `seed` and its index, so any layout gives the same whole tensor. It does not communicate. Throws `Error` unless
/// both numbers are finite and the deviation is 0 or more.
template <class X>
void fill_normal(X&& target, Seed seed, const double& mean = 0, const double& deviation = 1) {
  if (!detail::is_finite(mean) || !detail::is_finite(deviation) || detail::is_negative(deviation))
    detail::fail(
        {"fill_normal needs a finite mean and a finite deviation of 0 or more, but got ", mean, " and ", deviation});
  detail::fill_random(std::forward<X>(target), seed.value, {.normal = true, .offset = mean, .spread = deviation});
}

}  // namespace shardwise
