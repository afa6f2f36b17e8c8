// Matrix products: their placement rule and their checks. None communicates.
#pragma once

#include <span>
#include <type_traits>

#include "gemm.hpp"
#include "pointwise.hpp"

namespace shardwise {
namespace detail {

/// A product is a sum over the last dimension of a space [batch..., m, n, k].
template <class A, class B>
struct Product {
  static constexpr int dims = larger(A::dims, B::dims);
  static constexpr int m = dims - 2, n = dims - 1, k = dims;

  static constexpr DimMap map_of(int operand_dims, int rows, int columns) {
    DimMap map = shifted(dims - operand_dims);
    map[operand_dims - 2] = rows;
    map[operand_dims - 1] = columns;
    return map;
  }
  static constexpr DimMap a_map = map_of(A::dims, m, k);
  static constexpr DimMap b_map = map_of(B::dims, k, n);
  static constexpr LayoutSpec a = LayoutSpec::of<typename A::layout>().remapped(a_map);
  static constexpr LayoutSpec b = LayoutSpec::of<typename B::layout>().remapped(b_map);

  struct Whole {
    static constexpr LayoutSpec spec = a.merged_with(b);
  };
  static constexpr LayoutSpec spec = Whole::spec.reduced(k, Reduction::sum);
  static constexpr bool linear =
      is_linear<op::Multiply>(a, b, (a.partial_axes() != 0 ? 1 : 0) + (b.partial_axes() != 0 ? 1 : 0)) &&
      (Whole::spec.pending_op() != Reduction::avg || Whole::spec.nest(k) == 0);
  using axes = typename CommonAxes<typename A::layout::axes, typename B::layout::axes>::type;
};

}  // namespace detail

/// The placements of the tensors `A` and `B` let each rank form its part of their matrix product from what it holds.
template <class A, class B>
concept Multipliable = (!detail::Product<A, B>::Whole::spec.conflict && detail::Product<A, B>::linear);

/// The options of `matmul_into`.
struct MatmulOptions {
  /// Add the product to the target instead of overwriting it.
  bool accumulate = false;
};

namespace detail {

template <class Blas, class A, class B>
constexpr bool require_product() {
  constexpr bool matrices = A::dims >= 2 && B::dims >= 2 && A::dims < max_dims && B::dims < max_dims;
  static_assert(matrices, "shardwise: matmul takes tensors of 2 to 7 dimensions; use sw::unsqueeze on a vector.");
  require_elements<Element<typename A::element_type> && Element<typename B::element_type>>();
  static_assert(dtype_of<typename A::element_type> == dtype_of<typename B::element_type>,
                "shardwise: matmul's operands differ in element type; convert one with sw::cast.");
  if constexpr (matrices && require_together<const A&, const B&>()) {
    static_assert(std::is_same_v<typename Blas::device, typename A::device>,
                  "shardwise: this BLAS is for the other device; use sw::Cblas on the host and sw::Cublas on CUDA.");
    return require_linear<Product<A, B>::linear>() && require_aligned<Multipliable<A, B>>();
  }
  return false;
}

/// A product has its operands' type, or the type that they are summed in.
template <class Out, class T>
constexpr bool require_product_type() {
  constexpr bool fits = dtype_of<Out> == dtype_of<T> || dtype_of<Out> == dtype_of<ComputeType<Number<dtype_of<T>>>>;
  static_assert(fits,
                "shardwise: a product has its operands' type, or float for 16-bit operands; convert with sw::cast.");
  return fits;
}

template <bool Fits>
constexpr bool require_product_target() {
  static_assert(Fits,
                "shardwise: the target's placements are not the product's; declare it as matmul's result, and call "
                "sw::redistribute on that.");
  return Fits;
}

template <class P>
ResultShape product_shape(const ViewData& a, const ViewData& b) {
  ResultShape result_shape;
  require_sound(a);
  require_sound(b);
  if (a.shape[a.local.dims - 1] != b.shape[b.local.dims - 2])
    fail({"matmul: the columns of ", label_of(a), " should be as many as the rows of ", label_of(b)});
  result_shape.include(a, P::a_map);
  result_shape.include(b, P::b_map);
  return result_shape;
}

/// Throws unless a target that the caller gave can take the product.
inline void include_target(ResultShape& result_shape, const ViewData& target) {
  require_sound(target);
  const auto expected = std::span(result_shape.shape).first(target.local.dims);
  for (int dim = 0; dim < target.local.dims; ++dim) {
    if (target.shape[dim] != expected[dim]) {
      fail({"matmul: the target ", label_of(target), " should have the shape ",
            std::span<const std::int64_t>(expected)});
    }
  }
  result_shape.include(target, shifted(0));
}

inline void require_apart_from_operands(const ViewData& target, const ViewData& a, const ViewData& b) {
  if (overlap(target, a) || overlap(target, b)) fail({"matmul: the target overlaps an operand"});
}

/// This rank's part of the product `P`, as operands over [batch..., m, n, k].
template <class P>
Space<3> product_space(const ResultShape& result_shape, const ViewData& target, const ViewData& a, const ViewData& b) {
  const ViewData frame = result_shape.frame<LayoutFrom<typename P::axes, typename P::Whole>>(P::dims + 1, DType::f32);
  require_sound(frame);
  Space<3> space{.dims = P::dims + 1,
                 .operand = {align(target, shifted(0), target), align(a, P::a_map, frame), align(b, P::b_map, frame)}};
  for (int dim = 0; dim < space.dims; ++dim) space.extent[dim] = frame.local.extent[dim];
  return space;
}

template <class Out, class Blas, class A, class B>
void multiply(Blas& blas, const ResultShape& result_shape, const ViewData& target, const A& a, const B& b,
              bool accumulate) {
  const Space<3> space = product_space<Product<A, B>>(result_shape, target, data_of(a), data_of(b));
  const ViewData* operands[] = {&data_of(a), &data_of(b)};
  target.note_write();
  in_stream_order<typename A::device>(operands, target.memory.stream, [&] {
    const ExecContext context{target.grid.cores, target.memory.stream};
    Multiplication<Blas, NumberOf<A>, Number<dtype_of<Out>>>(blas, space, accumulate, context).run();
  });
}

template <class T, class A, class B>
using ProductTensor = Tensor<FirstKnown<T, std::remove_const_t<typename A::element_type>>, Product<A, B>::dims,
                             typename A::device, LayoutFrom<typename Product<A, B>::axes, Product<A, B>>>;

}  // namespace detail

/// Returns the product of `a` [..., m, k] and `b` [..., k, n], with leading dimensions broadcast. `blas` is a `Cblas`
/// or a `Cublas`. Shards of m, n and the batch pass to the result, and shards of k make it `Partial`. 16-bit products
/// are summed in float, and `matmul<float>` returns those sums. It does not communicate. Throws `Error` if the shapes
/// do not fit.
template <class Out = void, class Blas, AnyTensor A, AnyTensor B>
[[nodiscard]] auto matmul(Blas&& blas, const A& a, const B& b) {
  if constexpr (detail::require_product<std::remove_cvref_t<Blas>, A, B>()) {
    using Result = detail::ProductTensor<Out, A, B>;
    using T = typename Result::element_type;
    detail::require_product_type<T, typename A::element_type>();
    const auto result_shape = detail::product_shape<detail::Product<A, B>>(data_of(a), data_of(b));
    auto result = detail::allocate<Result>(
        result_shape.template frame<typename Result::layout>(Result::dims, dtype_of<T>), result_shape.context().stream);
    detail::multiply<T>(blas, result_shape, data_of(result), a, b, false);
    return result;
  }
}

/// Writes `matmul(blas, a, b)` into `target`, which must have the product's shape and placements. It has the operands'
/// type, or float for 16-bit operands. It allocates nothing after its first call with one `blas`, and does not
/// communicate. Throws `Error` if the shapes do not fit, or if the target overlaps an operand.
template <class Blas, AnyTensor Target, AnyTensor A, AnyTensor B>
auto matmul_into(Blas&& blas, Target&& target, const A& a, const B& b, MatmulOptions options = {}) {
  using To = std::remove_cvref_t<Target>;
  if constexpr (detail::require_product<std::remove_cvref_t<Blas>, A, B>() && detail::require_writable<Target>() &&
                detail::require_together<Target&, const A&, const B&>()) {
    using P = detail::Product<A, B>;
    detail::require_product_target<To::dims == P::dims &&
                                   P::spec.has_placements_of(detail::LayoutSpec::of<typename To::layout>())>();
    detail::require_product_type<typename To::element_type, typename A::element_type>();
    detail::ResultShape result_shape = detail::product_shape<P>(data_of(a), data_of(b));
    detail::include_target(result_shape, data_of(target));
    detail::require_apart_from_operands(data_of(target), data_of(a), data_of(b));
    detail::multiply<typename To::element_type>(blas, result_shape, data_of(target), a, b, options.accumulate);
  }
}

}  // namespace shardwise
