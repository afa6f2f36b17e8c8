// What may be passed as a gradient, the rules for it, and how it becomes a list.
#pragma once

#include <cstddef>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>

#include "../comm/mesh.hpp"
#include "../core/tensor.hpp"
#include "grad_table.hpp"

namespace shardwise {

template <class M>
class GradSet;

namespace detail {

template <class G>
inline constexpr bool is_grad_set = false;
template <class M>
inline constexpr bool is_grad_set<GradSet<M>> = true;

/// A view whose element type, device and layout are known only at run time. It picks its kernels itself.
template <class G>
concept RunTimeView = requires(const G& view, GradList& list) { enable_for(view, list); };

template <class G>
concept NumberBuffer =
    CudaBuffer<G> || (HostBuffer<G> && (Element<ElementOf<G>> || std::is_arithmetic_v<ElementOf<G>>));

template <class G>
concept TupleLike = requires { std::tuple_size<std::remove_cvref_t<G>>::value; };

/// What the rules need to know of an argument, gathered from all its leaves.
enum ArgumentTrait : std::uint16_t {
  unknown = 1 << 0,
  not_floating = 1 << 1,
  read_only = 1 << 2,
  temporary = 1 << 3,       // owns its elements, and dies with the call's expression
  temporary_item = 1 << 4,  // owns its elements, and dies while its list is being walked
  needs_mesh = 1 << 5,
  partial_on_host = 1 << 6,
  partial_on_cuda = 1 << 7,
  on_host = 1 << 8,
  on_cuda = 1 << 9,
  in_set = 1 << 10,
  on_any_device = 1 << 11,
};

/// Above the traits lies a bit for each axis along which a tensor is split.
inline constexpr int split_axes_shift = 16;

constexpr unsigned trait_if(bool condition, ArgumentTrait trait) { return condition ? trait : 0; }

template <class G>
constexpr unsigned traits_of();

template <class G, std::size_t... I>
constexpr unsigned traits_of_tuple(std::index_sequence<I...> /*indices*/) {
  return (0U | ... | traits_of<decltype(std::get<I>(std::declval<G>()))>());
}

template <class G>
constexpr unsigned traits_of_range() {
  using Item = std::ranges::range_reference_t<G>;
  if constexpr (!std::is_reference_v<Item>) {
    return traits_of<Item>() | trait_if((traits_of<Item>() & temporary) != 0, temporary_item);
  } else if constexpr (std::ranges::borrowed_range<G> || std::ranges::view<std::remove_cvref_t<G>>) {
    return traits_of<Item>();
  } else {
    return traits_of<std::remove_reference_t<Item>>();  // a temporary container's items are temporaries
  }
}

/// `G` is a reference for an lvalue, as forwarding deduces it.
template <class G>
constexpr unsigned traits_of() {
  using Bare = std::remove_cvref_t<G>;
  if constexpr (is_grad_set<Bare>) {
    return in_set | on_any_device | trait_if(!std::is_void_v<typename Bare::mesh_type>, needs_mesh) |
           trait_if(!std::is_lvalue_reference_v<G>, temporary);
  } else if constexpr (RunTimeView<Bare>) {
    return on_any_device | needs_mesh;
  } else if constexpr (AnyTensor<G>) {
    using L = typename Bare::layout;
    return (std::is_same_v<typename Bare::device, Cuda> ? on_cuda : on_host) | split_axes_of<L> << split_axes_shift |
           trait_if(std::is_const_v<std::remove_pointer_t<decltype(std::declval<G&>().data())>>, read_only) |
           trait_if(!Element<typename Bare::element_type>, not_floating) |
           trait_if(is_owning<Bare> && !std::is_lvalue_reference_v<G>, temporary) |
           trait_if(!L::placements.empty() || L::axes::stage_axis >= 0, needs_mesh) |
           trait_if(has_kind<L>(PlacementKind::partial),
                    std::is_same_v<typename Bare::device, Cuda> ? partial_on_cuda : partial_on_host);
  } else if constexpr (NumberBuffer<G>) {
    return (CudaBuffer<G> ? on_cuda : on_host) | trait_if(!Element<ElementOf<G>>, not_floating) |
           trait_if(std::is_const_v<ElementOf<G>>, read_only) | trait_if(!BorrowedBuffer<G>, temporary);
  } else if constexpr (std::ranges::input_range<G>) {
    return traits_of_range<G>();
  } else if constexpr (TupleLike<G>) {
    return traits_of_tuple<G>(std::make_index_sequence<std::tuple_size_v<Bare>>{});
  } else {
    return unknown;
  }
}

template <class... G>
constexpr bool any_is(unsigned traits) {
  return ((0U | ... | traits_of<G>()) & traits) != 0;
}

/// cuda.cuh specialises this for `Cuda`.
template <class Device>
struct PassesFor;

template <class Device>
concept KernelsIncluded = std::is_same_v<Device, Cpu> || requires { PassesFor<Device>::make; };

}  // namespace detail

/// A view, an owning tensor, a contiguous range of numbers, a CUDA span, a `GradSet`, or a range or tuple of those.
template <class G>
concept Gradient = (!detail::any_is<G>(detail::unknown | detail::not_floating | detail::temporary_item));

/// A gradient that is neither const nor a temporary copy, so that writing to it changes the trainer's own elements.
template <class G>
concept WritableGradient = Gradient<G> && (!detail::any_is<G>(detail::read_only | detail::temporary));

/// The gradient `G` is not spread over ranks, so its norm needs no mesh.
template <class G>
concept PlainGradient = (!detail::any_is<G>(detail::needs_mesh));

/// The gradient `G` holds no `Partial` tensor.
template <class G>
concept Reduced = (!detail::any_is<G>(detail::partial_on_host | detail::partial_on_cuda));

namespace detail {

enum class Use : std::uint8_t { read, write };

template <Use U, class... G>
constexpr bool require_gradients() {
  static_assert(sizeof...(G) > 0,
                "shardwise: this call has no gradients; a rank that holds none passes an empty list.");
  static_assert(!any_is<G...>(unknown),
                "shardwise: this is not a gradient; pass a view, a tensor, a contiguous range of numbers, "
                "a range or tuple of those, or a GradSet.");
  static_assert(U == Use::read || !any_is<G...>(read_only),
                "shardwise: const data cannot be clipped; pass writable gradients, or use grad_norm or clip_scale.");
  return require_elements<!any_is<G...>(not_floating)>() &&
         require_borrowed<!any_is<G...>(U == Use::write ? temporary : temporary_item)>() && sizeof...(G) > 0 &&
         ((U == Use::write ? WritableGradient<G> : Gradient<G>) && ...);
}

template <class... G>
constexpr bool require_plain() {
  static_assert((PlainGradient<G> && ...),
                "shardwise: these gradients are spread over ranks; pass the mesh as the first argument.");
  return (PlainGradient<G> && ...);
}

template <class... G>
constexpr bool require_reduced() {
  static_assert((Reduced<G> && ...),
                "shardwise: this call cannot take a Partial gradient; reduce it first with sw::all_reduce or "
                "sw::reduce_scatter.");
  return (Reduced<G> && ...);
}

/// Partial gradients are reduced between ranks, so the mesh needs a back end for their device.
template <class M, class... G>
constexpr void require_reachable() {
  require_spanned<!any_is<G...>(M::outer_axes << split_axes_shift)>();
  if constexpr (any_is<G...>(partial_on_host)) bulk_backend<M, Cpu>();
  if constexpr (any_is<G...>(partial_on_cuda)) bulk_backend<M, Cuda>();
}

template <class Device, class T>
void measure_pending(const NormContext& context, std::span<const KeyedIndex> entries, const MeasureTask& task,
                     Measurement& into);

template <class Real>
constexpr bool require_result_type() {
  static_assert(occurrences<Real, float, double> == 1,
                "shardwise: a norm is a float or a double; ask for one of those.");
  return occurrences<Real, float, double> == 1;
}

/// Gives a list the kernels for one kind of gradient.
template <class T, class Device, bool Pending>
void enable(GradList& list) {
  require_elements<Element<T>>();
  static_assert(KernelsIncluded<Device>,
                "shardwise: CUDA gradients need the kernels; include <shardwise/cuda.cuh> in a .cu file, "
                "and make the call there or add them to a GradSet there.");
  constexpr DType type = dtype_of<T>;
  list.kernels[static_cast<int>(type)] = kernels_of<type>;
  if constexpr (std::is_same_v<Device, Cuda> && KernelsIncluded<Device>) {
    list.device_passes = PassesFor<Device>::make;
    list.device_kernels[static_cast<int>(type)] = PassesFor<Device>::template kernels<Number<type>>();
    if constexpr (Pending)
      list.device_kernels[static_cast<int>(DType::f64)] = PassesFor<Device>::template kernels<double>();
  }
  if constexpr (Pending) {
    list.kernels[static_cast<int>(DType::f64)] = kernels_of<DType::f64>;
    list.pending_measurers[std::is_same_v<Device, Cuda> ? 1 : 0][static_cast<int>(type)] =
        measure_pending<Device, Number<type>>;
  }
}

/// A vector that has no elements yet will have them at another address.
template <class G>
bool is_empty_container(const G& gradient) {
  if constexpr (requires(G& container) { container.resize(1); }) return gradient.empty();
  return false;
}

/// Flattens a call's arguments, with their ranges and tuples, into a `GradList`.
struct GradListBuilder {
  GradList& list;
  Position position{};
  bool keeps_views = false;
  bool from_callable = false;
  bool remembers = false;  // the addresses are kept for later calls

  template <class... G>
  void add_arguments(G&... arguments) {
    ((position.item = -1, add(arguments), ++position.argument), ...);
  }

  template <class G>
  void add(G& gradient) {
    if constexpr (is_grad_set<std::remove_const_t<G>>) {
      state_of(gradient).add_to(list);
    } else if constexpr (AnyTensor<G> || RunTimeView<G>) {
      if constexpr (AnyTensor<G>) {
        enable<typename G::element_type, typename G::device, !Reduced<G&>>(list);
      } else {
        enable_for(gradient, list);
      }
      const ViewData& view = data_of(gradient);
      add_leaf(view.memory, keeps_views ? list.keep(view) : &view);
    } else if constexpr (NumberBuffer<G&>) {
      enable<ElementOf<G>, DeviceOf<G>, false>(list);
      add_leaf(memory_of(gradient), nullptr, remembers && is_empty_container(gradient));
    } else if constexpr (std::ranges::input_range<G&>) {
      if (remembers && is_empty_container(gradient)) add_leaf({}, nullptr, true);
      position.item = larger(position.item, 0);
      if constexpr (std::ranges::sized_range<G&>) list.expect(std::ranges::size(gradient));
      const bool outer = keeps_views;
      keeps_views |= !std::is_reference_v<std::ranges::range_reference_t<G&>> || !std::ranges::forward_range<G&>;
      for (auto&& item : gradient) add(item);
      keeps_views = outer;
    } else {
      position.item = larger(position.item, 0);
      std::apply([this](auto&... items) { (this->add(items), ...); }, gradient);
    }
  }

 private:
  void add_leaf(const Memory& memory, const ViewData* view, bool was_empty_container = false) {
    list.add({memory, view, position, from_callable, was_empty_container});
    if (position.item >= 0) ++position.item;
  }
};

}  // namespace detail
}  // namespace shardwise
