// What the layers share: agreeing on their operands, and reducing a few numbers for each row between ranks.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <type_traits>

#include "../collectives/move_rules.hpp"
#include "../core/function_ref.hpp"
#include "../reductions/along.hpp"

namespace shardwise::detail {

/// Collective. Returns if all ranks pass the same `values` and sound `operands`, and otherwise throws on all of them.
/// `prepare` runs before the ranks compare, so that what it throws reaches them all too. Operands after the first may
/// be plain buffers, and null ones are left out.
inline void agree_on_operands(CollectiveCall& call, std::initializer_list<NamedValue> values,
                              std::initializer_list<const ViewData*> operands, FunctionRef<void()> prepare = {}) {
  call.allows_outer_splits = true;
  call.agree(values, [&] {
    int argument = 0;
    for (const ViewData* operand : operands) {
      if (operand == nullptr) continue;
      argument > 0 && operand->grid.axes == 0 ? require_sound(*operand) : require_present(*operand, call.grid);
      call.add(*operand, argument++);
    }
    call.check();
    if (prepare && call.sound()) prepare();
  });
}

/// Call it before reading from a GPU. The tensor's stream may wait for NCCL, and only this wait has a time-out.
template <class X>
void await_mesh_before_reading(CollectiveCall& call) {
  if constexpr (AnyTensor<X>) {
    if (std::is_same_v<typename X::device, Cuda> && call.state.cuda) call.state.cuda->wait();
  }
}

/// All-reduces a tensor in place if it is `Partial`, and returns a view of it that is not. The ranks must have agreed
/// on the call already. `mesh` is a null pointer in a call that does not communicate.
template <class M, class T>
auto all_reduced(const M& mesh, T& tensor) {
  using Result = ViewUnder<T, ReducedLayout<T>>;
  auto view = Factory::make<Result>(local_view_under(data_of(tensor), ReducedLayout<T>::placements));
  if constexpr (AnyMesh<M> && !Reduced<T&>) {
    require_on_mesh<M, T>();
    Move move{&data_of(tensor), &data_of(view)};
    run_moves(move_context<T, typename Result::layout>(mesh), {&move, 1});
  }
  return view;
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
template <class L>
struct RowPlacements {
  static constexpr LayoutSpec spec = [] {
    LayoutSpec rows;
    for (const PlacementInfo& item : LayoutSpec::of<L>()) {
      if (item.kind == PlacementKind::ragged || (item.kind == PlacementKind::shard && item.dim == 0)) rows.add(item);
    }
    return rows;
  }();
};

template <class X>
using RowLayout = LayoutFrom<typename X::layout::axes, RowPlacements<typename X::layout>>;

/// One number for each row of a matrix.
template <class X>
using RowValues = Tensor<RealOf<X>, 1, typename X::device, RowLayout<X>>;

/// Returns an uninitialised vector with an element for each row of a matrix.
template <class Result>
Result allocate_for_rows(const ViewData& matrix) {
  return allocate<Result>({matrix.grid, Result::layout::placements, matrix.global_shape().first(1),
                           dtype_of<typename Result::element_type>, no_options, matrix.divisions},
                          matrix.memory.stream);
}

/// Lets a backward call notice that it was given another input than the forward call.
class InputSample {
 public:
  InputSample() = default;

  /// On a GPU it holds only the shape, since looking at elements would take a wait.
  template <class X>
  explicit InputSample(const X& x) : rows_(x.local_shape()[0]), columns_(x.shape()[1]) {
    const ViewData& data = data_of(x);
    for (int i = 0; !data.memory.on_cuda && data.count > 0 && i < 16; ++i) {
      const std::int64_t offset = data.local.offset_of((data.count - 1) * i / 15);
      const auto value = scalar::load_as<double>(static_cast<const NumberOf<X>*>(data.memory.data) + offset);
      if (is_finite(value)) magnitudes_ += __builtin_fabs(value);
    }
  }

  /// An input that was computed again, or stored in 16 bits, may differ a little.
  [[nodiscard]] bool matches(const InputSample& later) const {
    return rows_ == later.rows_ && columns_ == later.columns_ &&
           __builtin_fabs(later.magnitudes_ - magnitudes_) <= 0.01 * magnitudes_ + 1e-4;
  }

 private:
  std::int64_t rows_ = 0;
  std::int64_t columns_ = 0;
  double magnitudes_ = 0;
};

}  // namespace shardwise::detail
