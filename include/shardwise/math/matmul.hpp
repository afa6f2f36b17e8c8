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

/// Each rank can form its part of the product from what it holds.
template <class A, class B>
concept Multipliable = (!detail::Product<A, B>::Whole::spec.conflict && detail::Product<A, B>::linear);

struct MatmulOptions {
  /// Add the product to the target.
  bool accumulate = false;
};

namespace detail {

template <class Blas, class A, class B>
constexpr bool require_product() {
  constexpr bool matrices = A::dims >= 2 && B::dims >= 2 && A::dims < max_dims && B::dims < max_dims;
  static_assert(matrices, "shardwise: matmul takes tensors of 2 to 7 dimensions; use sw::unsqueeze on a vector.");
  static_assert(dtype_of<typename A::element_type> == dtype_of<typename B::element_type>,
                "shardwise: matmul's operands differ in element type; convert one with sw::cast.");
  if constexpr (matrices && require_together<const A&, const B&>()) {
    static_assert(std::is_same_v<typename Blas::device, typename A::device>,
                  "shardwise: this BLAS is for the other device; use sw::Cblas on the host and sw::Cublas on CUDA.");
    return require_linear<Product<A, B>::linear>() && require_aligned<Multipliable<A, B>>();
  }
  return false;
}

template <class A, class B>
ResultShape product_shape(const A& a, const B& b) {
  ResultShape result_shape;
  if (a.shape()[A::dims - 1] != b.shape()[B::dims - 2]) {
    fail({"matmul: the columns of ", label_of(data_of(a)), " should be as many as the rows of ", label_of(data_of(b))});
  }
  result_shape.include(data_of(a), Product<A, B>::a_map);
  result_shape.include(data_of(b), Product<A, B>::b_map);
  return result_shape;
}

template <class Blas, class A, class B>
void multiply(Blas& blas, const ResultShape& result_shape, const ViewData& target, const A& a, const B& b,
              bool accumulate) {
  using P = Product<A, B>;
  const ViewData frame = result_shape.frame<LayoutFrom<typename P::axes, typename P::Whole>>(P::dims + 1, DType::f32);
  require_sound(frame);
  Space<3> space{.dims = P::dims + 1,
                 .operand = {align(target, shifted(0), target), align(data_of(a), P::a_map, frame),
                             align(data_of(b), P::b_map, frame)}};
  for (int dim = 0; dim < space.dims; ++dim) space.extent[dim] = frame.local.extent[dim];
  const ViewData* operands[] = {&data_of(a), &data_of(b)};
  in_stream_order<typename A::device>(operands, target.memory.stream, [&] {
    Multiplication<Blas, NumberOf<A>>(blas, space, accumulate, {target.grid.cores, target.memory.stream}).run();
  });
}

template <class A, class B>
using ProductTensor = Tensor<std::remove_const_t<typename A::element_type>, Product<A, B>::dims, typename A::device,
                             LayoutFrom<typename Product<A, B>::axes, Product<A, B>>>;

}  // namespace detail

/// Returns the product of `a` [..., m, k] and `b` [..., k, n], with leading dimensions broadcast. `blas` is a `Cblas`
/// or a `Cublas`. Shards of m, n and the batch pass to the result, and shards of k make it `Partial`. 16-bit products
/// are summed in float. It does not communicate. Throws `Error` if the shapes do not fit.
template <class Blas, AnyTensor A, AnyTensor B>
[[nodiscard]] auto matmul(Blas&& blas, const A& a, const B& b) {
  if constexpr (detail::require_product<std::remove_cvref_t<Blas>, A, B>()) {
    using Result = detail::ProductTensor<A, B>;
    const detail::ResultShape result_shape = detail::product_shape(a, b);
    auto result = detail::allocate<Result>(
        result_shape.frame<typename Result::layout>(Result::dims, dtype_of<typename A::element_type>),
        result_shape.context().stream);
    detail::multiply(blas, result_shape, data_of(result), a, b, false);
    return result;
  }
}

/// The same into `target`, which must have the product's type, shape and placements, and overlap neither operand. It
/// allocates nothing after its first call with one `blas`.
template <class Blas, AnyTensor Target, AnyTensor A, AnyTensor B>
auto matmul_into(Blas&& blas, Target&& target, const A& a, const B& b, MatmulOptions options = {}) {
  if constexpr (detail::require_product<std::remove_cvref_t<Blas>, A, B>() && detail::require_writable<Target>() &&
                detail::require_together<Target&, const A&, const B&>()) {
    using Expected = detail::ProductTensor<A, B>;
    using To = std::remove_cvref_t<Target>;
    static_assert(To::dims == Expected::dims && AssignableFrom<To, Expected&> &&
                      detail::LayoutSpec::of<typename To::layout>().count == detail::Product<A, B>::spec.count &&
                      dtype_of<typename To::element_type> == dtype_of<typename A::element_type>,
                  "shardwise: the target's placements or type are not the product's; declare it as matmul's result, "
                  "and call sw::redistribute on that.");
    detail::ResultShape result_shape = detail::product_shape(a, b);
    const detail::ViewData& to = data_of(target);
    const auto expected = result_shape.shape;
    for (int dim = 0; dim < To::dims; ++dim) {
      if (to.shape[dim] != expected[dim]) {
        detail::fail({"matmul: the target ", detail::label_of(to), " should have the shape ",
                      std::span(expected).first(To::dims)});
      }
    }
    result_shape.include(to, detail::shifted(0));
    if (detail::overlap(to, data_of(a)) || detail::overlap(to, data_of(b)))
      detail::fail({"matmul: the target overlaps an operand"});
    to.note_write();
    detail::multiply(blas, result_shape, to, a, b, options.accumulate);
  }
}

}  // namespace shardwise
