// The arithmetic of RMSNorm and LayerNorm, once their operands have been checked. Expressions serve any layout, type
// and device. On the host, whole rows of the usual widths have kernels that make one pass over memory.
#pragma once

#include <optional>
#include <type_traits>
#include <utility>

#include "../kernels/cpu/normalize.hpp"
#include "layer_call.hpp"

namespace shardwise::detail {

/// Returns the mean of each row of an expression over `X`, whole on each rank that holds part of that row.
template <class X, class M, class E>
RowValues<X> row_means(const M& mesh, const E& values) {
  auto terms = reduce_along<1, op::Add, RealOf<X>, RealOf<X>>(values, 0);
  if constexpr (Reduced<decltype(terms)&>) {
    return terms;
  } else {
    return eval(all_reduced(mesh, terms));
  }
}

template <class X, class... Others>
inline constexpr bool may_take_one_pass = std::is_same_v<typename X::device, Cpu> && WholeAlong<X, 1> &&
                                          ((sizeof(NumberOf<X>) <= 4) && ... && (sizeof(NumberOf<Others>) <= 4));

inline bool takes_one_pass(const ViewData& matrix) {
  return matrix.count > 0 && matrix.local.stride[1] == 1 && matrix.shape[1] % NormalizeJob::column_step == 0;
}

/// A gain or a bias as dense floats.
class DenseFloats {
 public:
  template <class E>
  explicit DenseFloats(const E& vector) {
    const ViewData& data = *operands_of(vector)[0];
    const bool is_ready = data.memory.type == DType::f32 && !data.strided;
    data_ = static_cast<const float*>(data.memory.data);
    if (is_ready) return;
    copy_.resize(data.count);
    for (std::int64_t i = 0; i < data.count; ++i)
      copy_[i] = scalar::load_as<float>(static_cast<const NumberOf<E>*>(data.memory.data) + i * data.local.stride[0]);
    data_ = copy_.data();
  }

  [[nodiscard]] const float* data() const { return data_; }

 private:
  const float* data_;
  Array<float> copy_;
};

inline NormalizeJob job_over(const ViewData& x, const DenseFloats& gain, void* out) {
  return {.x = x.memory.data,
          .x_stride = x.local.stride[0],
          .rows = x.local.extent[0],
          .width = x.shape[1],
          .gain = gain.data(),
          .out = out};
}

/// `mean` is empty for RMSNorm.
template <class X>
struct NormalizedRows {
  TensorLikeOf<X> out;
  RowValues<X> inverse_spread;
  std::optional<RowValues<X>> mean{};
};

/// `gain` and `bias` are expressions of one tensor each. RMSNorm has a null pointer for the bias.
template <class M, class X, class G, class B>
NormalizedRows<X> normalize_rows(const M& mesh, const X& x, const G& gain, const B& bias, const double& eps) {
  using T = std::remove_const_t<typename X::element_type>;
  constexpr bool centres = !std::is_null_pointer_v<B>;
  const ViewData& data = data_of(x);
  if constexpr (may_take_one_pass<X, G, std::conditional_t<centres, B, G>>) {
    if (takes_one_pass(data)) {
      NormalizedRows<X> result{allocate_like(x), allocate_for_rows<RowValues<X>>(data)};
      const DenseFloats gains(gain);
      std::optional<DenseFloats> biases;
      NormalizeJob job = job_over(data, gains, result.out.data());
      job.inverse_spread = result.inverse_spread.data();
      job.eps = static_cast<float>(eps);
      if constexpr (centres) {
        job.mean = result.mean.emplace(allocate_for_rows<RowValues<X>>(data)).data();
        job.bias = biases.emplace(bias).data();
      }
      normalize_on_host<NumberOf<X>, centres>(job, data.grid.cores);
      return result;
    }
  }
  const auto inverse_spread_of = [&](const auto& deviations) {
    auto inverse = row_means<X>(mesh, square(deviations));
    assign(inverse, rsqrt(inverse + eps));
    return inverse;
  };
  if constexpr (centres) {
    // The variance is taken about the mean, in a second pass, so a large mean does not cancel it.
    auto mean = row_means<X>(mesh, x);
    const auto centred = x - unsqueeze<1>(mean);
    auto inverse = inverse_spread_of(centred);
    return {cast<T>(centred * unsqueeze<1>(inverse) * gain + bias), std::move(inverse), std::move(mean)};
  } else {
    auto inverse = inverse_spread_of(x);
    return {cast<T>(x * unsqueeze<1>(inverse) * gain), std::move(inverse)};
  }
}

/// `d_bias` is empty for RMSNorm.
template <class X, class D>
struct NormalizationGradients {
  using Vector = Tensor<RealOf<X>, 1, typename X::device,
                        LayoutFrom<typename X::layout::axes, ReducedAlong<typename X::layout, 0, Reduction::sum>>>;
  TensorLikeOf<D> d_x;
  Vector d_gain;
  std::optional<Vector> d_bias{};
};

/// RMSNorm has a null pointer for the mean.
template <class M, class X, class G, class Rows, class Mean, class D>
NormalizationGradients<X, D> normalize_rows_backward(const M& mesh, const X& x, const G& gain,
                                                     const Rows& inverse_spread, const Mean& mean, const D& d_out) {
  using T = std::remove_const_t<typename D::element_type>;
  using Vector = typename NormalizationGradients<X, D>::Vector;
  constexpr bool centres = !std::is_null_pointer_v<Mean>;
  const ViewData& data = data_of(x);
  if constexpr (may_take_one_pass<X, G, D>) {
    if (takes_one_pass(data) && takes_one_pass(data_of(d_out))) {
      const auto vector = [&] {
        return allocate<Vector>(
            {data.grid, Vector::layout::placements, data.global_shape().last(1), DType::f32, no_options}, nullptr);
      };
      NormalizationGradients<X, D> result{allocate_like(d_out), vector()};
      const DenseFloats gains(gain);
      NormalizeJob job = job_over(data, gains, result.d_x.data());
      job.inverse_spread = static_cast<float*>(data_of(inverse_spread).memory.data);
      job.d_out = d_out.data();
      job.d_out_stride = d_out.strides()[0];
      float* d_bias = nullptr;
      if constexpr (centres) {
        job.mean = static_cast<float*>(data_of(mean).memory.data);
        d_bias = result.d_bias.emplace(vector()).data();
      }
      normalize_backward_on_host<NumberOf<X>, NumberOf<D>, centres>(job, result.d_gain.data(), d_bias, data.grid.cores);
      return result;
    }
  }
  const auto column_sums = [](const auto& values) { return reduce_along<0, op::Add, RealOf<X>>(values); };
  const auto inverse = unsqueeze<1>(inverse_spread);
  const auto d_unit = d_out * gain;
  if constexpr (centres) {
    const auto unit = (x - unsqueeze<1>(mean)) * inverse;
    const auto shift = row_means<X>(mesh, d_unit);
    const auto stretch = row_means<X>(mesh, d_unit * unit);
    return {cast<T>((d_unit - unsqueeze<1>(shift) - unit * unsqueeze<1>(stretch)) * inverse), column_sums(d_out * unit),
            column_sums(d_out)};
  } else {
    const auto unit = x * inverse;
    const auto stretch = row_means<X>(mesh, d_unit * unit);
    return {cast<T>((d_unit - unit * unsqueeze<1>(stretch)) * inverse), column_sums(d_out * unit)};
  }
}

}  // namespace shardwise::detail
