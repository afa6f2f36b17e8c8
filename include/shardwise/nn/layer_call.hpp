// What the layers share: the checks on their operands, and tensors with one number for each row.
#pragma once

#include <cstdint>
#include <type_traits>

#include "../math/create.hpp"
#include "../reductions/across_shards.hpp"
#include "../reductions/along.hpp"

namespace shardwise::detail {

/// Call it before reading from a GPU. The tensor's stream may wait for NCCL, and only this wait has a time-out.
template <class X>
void await_mesh_before_reading(CollectiveCall& call) {
  if constexpr (AnyTensor<X>) {
    if (std::is_same_v<typename X::device, Cuda> && call.state.cuda) call.state.cuda->wait();
  }
}

/// Throws unless the ranks hold the same parts of two tensors of one shape.
inline void require_same_shape(const ViewData& a, const ViewData& b) {
  if (a.shape != b.shape) fail({label_of(b), " should have the shape of ", label_of(a)});
  ResultShape result_shape;
  result_shape.include(a, shifted(0));
  result_shape.include(b, shifted(0));
  for (int dim = 0; dim < a.local.dims; ++dim) {
    if (a.is_interleaved(dim) != b.is_interleaved(dim)) require_in_order(a.is_interleaved(dim) ? a : b, dim);
  }
}

template <class X>
using RealOf = ComputeType<std::remove_const_t<typename X::element_type>>;

template <class... X>
constexpr bool require_floating() {
  return require_elements<(Element<typename X::element_type> && ...)>();
}

template <class... X>
constexpr bool require_matrices() {
  static_assert(((X::dims == 2) && ...), "shardwise: this takes matrices; join leading dimensions with sw::flatten.");
  return ((X::dims == 2) && ...) && require_floating<X...>();
}

/// The placements of a matrix's rows alone.
template <class X>
using RowLayout = LayoutFrom<typename X::layout::axes, OneDimension<typename X::layout, 0>>;

/// One number for each row of a matrix.
template <class X>
using RowValues = Tensor<RealOf<X>, 1, typename X::device, RowLayout<X>>;

/// A new tensor like `X`, without any tie between stages.
template <class X>
using TensorLikeOf = Tensor<std::remove_const_t<typename X::element_type>, X::dims, typename X::device,
                            LayoutFrom<typename X::layout::axes, Broadcast<X>>>;

template <class X>
TensorLikeOf<X> allocate_like(const X& x) {
  return allocate<TensorLikeOf<X>>(frame_like(data_of(x), TensorLikeOf<X>::layout::placements),
                                   data_of(x).memory.stream);
}

/// Returns an uninitialised vector with an element for each row of a matrix.
template <class Result>
Result allocate_for_rows(const ViewData& matrix) {
  return allocate<Result>({matrix.grid, Result::layout::placements, matrix.global_shape().first(1),
                           dtype_of<typename Result::element_type>, no_options, matrix.divisions},
                          matrix.memory.stream);
}

/// Lets a backward call notice that it was given another input than the forward call. On a GPU it holds only the shape,
/// since looking at elements would take a wait, and an input that was computed again has another address.
class InputSample {
 public:
  InputSample() = default;

  template <class X>
  explicit InputSample(const X& x) : rows_(x.local_shape()[0]), columns_(x.shape()[1]) {
    const ViewData& data = data_of(x);
    if (!data.memory.on_cuda && data.count > 0) read<NumberOf<X>>(data.memory.data, data.local);
  }

  /// Samples an expression of one vector at this rank's columns of `matrix`, so the vector's placements do not matter.
  template <class E>
  InputSample(const E& vector, const ViewData& matrix) {
    if (matrix.memory.on_cuda || matrix.count == 0) return;
    const Operand part = align(*operands_of(vector)[0], shifted(1), matrix);
    read<NumberOf<E>>(part.data, {.dims = 1, .extent = {matrix.local.extent[1]}, .stride = {part.stride[1]}});
  }

  /// An input that was computed again, or stored in 16 bits, may differ a little.
  [[nodiscard]] bool matches(const InputSample& later) const {
    double magnitude = 0;
    double distance = 0;
    for (int i = 0; i < count; ++i) {
      magnitude += __builtin_fabs(values_[i]);
      distance += __builtin_fabs(later.values_[i] - values_[i]);
    }
    return rows_ == later.rows_ && columns_ == later.columns_ && distance <= 0.01 * magnitude + 1e-4;
  }

 private:
  static constexpr int count = 16;

  template <class T>
  void read(const void* data, const Strides& block) {
    const std::int64_t last = block.count() - 1;
    for (int i = 0; i < count; ++i) {
      const auto value = scalar::load_as<double>(static_cast<const T*>(data) + block.offset_of(last * i / (count - 1)));
      if (is_finite(value)) values_[i] = value;
    }
  }

  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  double values_[count] = {};
};

}  // namespace shardwise::detail
