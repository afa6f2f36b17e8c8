// Turns a strided, batched product into calls that a BLAS can take. Written once for both devices.
#pragma once

#include <climits>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <type_traits>
#include <utility>

#include "../core/array.hpp"
#include "../core/storage.hpp"
#include "../kernels/arguments/formula.hpp"

namespace shardwise::detail {

/// A matrix as a BLAS takes it: rows `lead` elements apart, or columns if it is transposed.
struct Matrix {
  void* data;
  int lead;
  bool transposed;
  std::int64_t batch_stride;
};

/// c = a b, or c += a b, for each of `batch` triples. `c` is not transposed.
struct Gemm {
  Matrix a, b, c;
  int m, n, k;
  int batch;
  bool accumulate;
  double times = 1;  // multiplies the product
  double kept = 1;   // multiplies c, if it accumulates
  /// Do not round the operands to TF32, whatever the trainer's cuBLAS handle allows.
  bool keeps_precision = false;

  /// How many multiplications it takes.
  [[nodiscard]] std::int64_t work() const { return std::int64_t{batch} * m * n * k; }
};

/// cblas.hpp gives it a `type`. `Any` lets a template wait for that header.
template <class Device, class Any>
struct DefaultBlas {};

/// A BLAS without its type.
struct MatrixProducts {
  std::shared_ptr<void> blas;
  bool on_cuda = false;
  void (*multiply)(void* blas, DType type, const Gemm&, CudaStream) = nullptr;  // of f32 or f64

  template <class Blas>
  static MatrixProducts of(std::shared_ptr<Blas> owned) {
    const auto multiply = [](void* any, DType type, const Gemm& gemm, CudaStream stream) {
      Blas& typed = *static_cast<Blas*>(any);
      type == DType::f64 ? typed.template gemm<double>(gemm, stream) : typed.template gemm<float>(gemm, stream);
    };
    return {std::move(owned), std::is_same_v<typename Blas::device, Cuda>, multiply};
  }
};

/// What `Cblas` and `Cublas` share: scratch for operands that the library cannot take as they lie.
template <class Device>
struct BlasScratch {
  using device = Device;

  /// Bounds that scratch.
  std::size_t scratch_limit = std::size_t{64} << 20;

  /// A graph would keep the address of memory that a later product frees, so under capture `temporary` gets the memory.
  void* scratch(std::size_t bytes, CudaStream stream, Storage& temporary) {
    if (Local<Device>::is_capturing(stream)) return (temporary = Local<Device>::allocate(bytes, stream)).get();
    if (bytes > bytes_ || stream != memory_.get_deleter().stream) {
      bytes_ = 0;
      memory_.reset();
      memory_ = Local<Device>::allocate(bytes, stream);
      bytes_ = bytes;
    }
    return memory_.get();
  }

 private:
  Storage memory_;
  std::size_t bytes_ = 0;
};

/// Operands c, a and b over [batch..., m, n, k]. `T` is the type of a and b, and `Out` that of c.
template <class Blas, class T, class Out = T>
class Multiplication {
 public:
  Multiplication(Blas& blas, const Space<3>& space, bool accumulate, const ExecContext& context)
      : blas_(blas),
        space_(space),
        m_(space.dims - 3),
        n_(m_ + 1),
        k_(m_ + 2),
        accumulate_(accumulate),
        context_(context) {}

  /// A BLAS may run several products side by side. If `postponed` is not null, it receives the products that need no
  /// scratch, and the caller passes it to `run_together`.
  void run(Array<Gemm>* postponed = nullptr) {
    // Batches of one weight matrix are just more rows.
    for (int dim = m_ - 1; dim >= 0; --dim) {
      const auto continues = [&](int i) {
        return space_.operand[i].stride[dim] == space_.operand[i].stride[m_] * space_.extent[m_];
      };
      if (space_.extent[dim] > 1 && (space_.operand[2].stride[dim] != 0 || !continues(0) || !continues(1))) break;
      space_.extent[m_] *= std::exchange(space_.extent[dim], 1);
    }
    if (matrix_of(0).transposed) {  // then take the transposed product
      std::swap(space_.operand[1], space_.operand[2]);
      space_.move_dim(m_, n_);
    }
    Space<3> batches = space_;
    batches.dims = m_;
    if (batches.count() * space_.extent[m_] * space_.extent[n_] == 0) return;
    batches.merge_dims();
    const int inner = batches.dims - 1;
    const std::int64_t most = takes_directly() ? smaller<std::int64_t>(batches.extent[inner], INT_MAX) : 1;
    for (std::int64_t first = 0, count = 0; first < batches.count(); first += count) {
      count = smaller(most, batches.extent[inner] - first % batches.extent[inner]);
      std::byte* at[3];
      for (int i = 0; i < 3; ++i) {
        Strides strides{.dims = batches.dims};
        for (int dim = 0; dim <= inner; ++dim) {
          strides.extent[dim] = batches.extent[dim];
          strides.stride[dim] = batches.operand[i].stride[dim];
        }
        at[i] = static_cast<std::byte*>(space_.operand[i].data) + strides.offset_of(first) * space_.operand[i].size;
      }
      if (!takes_directly()) {
        multiply_in_tiles(at);
        continue;
      }
      const auto matrix = [&](int i) { return matrix_of(i, at[i], batches.operand[i].stride[inner]); };
      const Gemm product{matrix(1),  matrix(2), matrix(0), length(m_), length(n_), length(k_), static_cast<int>(count),
                         accumulate_};
      if (postponed != nullptr) {
        postponed->push_back(product);
      } else {
        blas_.template gemm<T, Out>(product, context_.stream);
      }
    }
  }

  static void run_together(Blas& blas, const Array<Gemm>& postponed, CudaStream stream) {
    blas.template gemm_each<T, Out>(postponed, stream);
  }

 private:
  using Device = typename Blas::device;
  using C = ComputeType<T>;

  [[nodiscard]] int length(int dim) const { return static_cast<int>(space_.extent[dim]); }
  [[nodiscard]] int rows_of(int operand) const { return operand == 2 ? k_ : m_; }
  [[nodiscard]] int columns_of(int operand) const { return operand == 1 ? k_ : n_; }

  /// A lead of 0 means that no BLAS can take it.
  [[nodiscard]] Matrix matrix_of(int operand, void* data = nullptr, std::int64_t batch_stride = 0) const {
    const std::int64_t* stride = space_.operand[operand].stride;
    for (const bool transposed : {false, true}) {
      const int outer = transposed ? columns_of(operand) : rows_of(operand);
      const int inner = transposed ? rows_of(operand) : columns_of(operand);
      const std::int64_t lead = space_.extent[outer] == 1 ? space_.extent[inner] : stride[outer];
      if ((stride[inner] == 1 || space_.extent[inner] == 1) && lead >= space_.extent[inner] &&
          larger(lead, space_.extent[outer]) <= INT_MAX) {
        return {data, static_cast<int>(lead), transposed, batch_stride};
      }
    }
    return {};
  }

  [[nodiscard]] bool takes_target() const { return matrix_of(0).lead > 0 && !matrix_of(0).transposed; }

  [[nodiscard]] bool takes_directly() const {
    return Blas::template takes<T> && space_.extent[k_] > 0 && takes_target() && matrix_of(1).lead > 0 &&
           matrix_of(2).lead > 0;
  }

  [[nodiscard]] std::byte* corner_of(int operand, std::byte* base, const std::int64_t* first) const {
    const Operand& of = space_.operand[operand];
    const int rows = rows_of(operand);
    const int columns = columns_of(operand);
    return base + (first[rows] * of.stride[rows] + first[columns] * of.stride[columns]) * of.size;
  }

  /// Copies a tile of an operand, whose elements are `E`, to or from scratch, keeping its order in memory.
  template <Direction Way, class E>
  Matrix copy_tile(int operand, std::byte* base, const std::int64_t* first, const std::int64_t* extent, C* tile) const {
    const std::int64_t* stride = space_.operand[operand].stride;
    int outer = rows_of(operand);
    int inner = columns_of(operand);
    const bool transposed = operand != 0 && stride[outer] == 1 && stride[inner] > 1;
    if (transposed) std::swap(outer, inner);
    const Operand spread{corner_of(operand, base, first), 0, sizeof(E), {stride[outer], stride[inner]}};
    const Operand dense{tile, 0, sizeof(C), {extent[inner], 1}};
    Space<2> space{2,
                   {extent[outer], extent[inner]},
                   {Way == Direction::pack ? dense : spread, Way == Direction::pack ? spread : dense}};
    if constexpr (Way == Direction::pack) Local<Device>::template map<C, C>(Input<E>{}, space, context_);
    if constexpr (Way == Direction::unpack) Local<Device>::template map<C, E>(Input<C>{}, space, context_);
    return {tile, static_cast<int>(extent[inner]), transposed, 0};
  }

  void multiply_in_tiles(std::byte* const* at) {
    std::int64_t side = 2048;
    while (side > 1 && 3 * side * side * sizeof(C) > blas_.scratch_limit) side /= 2;
    std::int64_t first[max_dims] = {};
    std::int64_t extent[max_dims] = {};
    const auto most = [&](int dim) { return smaller(side, space_.extent[dim]); };
    const auto visit = [&](int dim) { return (extent[dim] = smaller(side, space_.extent[dim] - first[dim])) > 0; };
    // A target that has the type of the sums takes them where it lies.
    const bool in_target = std::is_same_v<Out, C> && takes_target() && space_.extent[k_] > 0;
    const std::int64_t c_size = in_target ? 0 : most(m_) * most(n_);
    Storage temporary;
    auto* c = static_cast<C*>(
        blas_.scratch((c_size + most(k_) * (most(m_) + most(n_))) * sizeof(C), context_.stream, temporary));
    C* a = c + c_size;
    C* b = a + most(m_) * most(k_);
    for (first[m_] = 0; visit(m_); first[m_] += side) {
      for (first[n_] = 0; visit(n_); first[n_] += side) {
        const Matrix sums =
            in_target ? matrix_of(0, corner_of(0, at[0], first)) : Matrix{c, static_cast<int>(extent[n_]), false, 0};
        if (accumulate_ && !in_target) copy_tile<Direction::pack, Out>(0, at[0], first, extent, c);
        if (!accumulate_ && space_.extent[k_] == 0)
          Local<Device>::zero(c, extent[m_] * extent[n_] * sizeof(C), context_.stream);
        for (first[k_] = 0; visit(k_); first[k_] += side) {
          blas_.template gemm<C>(
              {copy_tile<Direction::pack, T>(1, at[1], first, extent, a),
               copy_tile<Direction::pack, T>(2, at[2], first, extent, b), sums, static_cast<int>(extent[m_]),
               static_cast<int>(extent[n_]), static_cast<int>(extent[k_]), 1, accumulate_ || first[k_] > 0},
              context_.stream);
        }
        if (!in_target) copy_tile<Direction::unpack, Out>(0, at[0], first, extent, c);
      }
    }
  }

  Blas& blas_;
  Space<3> space_;
  int m_, n_, k_;
  bool accumulate_;
  ExecContext context_;
};

}  // namespace shardwise::detail
