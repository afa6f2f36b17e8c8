// Orthogonalises matrices on one rank, by Muon's Newton-Schulz iteration. Written once for both devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "../collectives/move_kernels.hpp"
#include "../math/gemm.hpp"
#include "muon_rule.hpp"

namespace shardwise::detail {

/// Some matrices of one shape. Each is a block of one of the larger matrices that lie side by side in `data`.
struct MatrixBatch {
  void* data;
  void* spare;    // scratch that is as long as `data`
  void* squares;  // scratch of `square_elements` elements
  int count;
  std::int64_t stride;  // from one larger matrix to the next
  std::int64_t first;   // where the block starts in it
  int rows, columns, lead;
  double scale;  // of the result

  /// How far apart the Gram matrices lie. cuBLAS picks its kernels by alignment too, so each starts on 256 bytes.
  static std::int64_t aligned(std::int64_t elements) { return ceil_div(elements, 64) * 64; }
  static std::int64_t square_elements(std::int64_t side, int count) { return (4 * aligned(side * side) + 1) * count; }
};

/// Finds 1 / max(norm, eps) for each matrix, from the trace of its Gram matrix.
template <class T>
struct InverseNorms {
  const T* grams;
  std::int64_t side, stride;
  double eps;
  T* factors;

  SHARDWISE_HD void operator()(std::int64_t matrix) const {
    double trace = 0;
    for (std::int64_t i = 0; i < side; ++i)
      trace = opaque(trace + scalar::load_as<double>(grams + matrix * stride + i * (side + 1)));
    scalar::store_as(factors + matrix, 1 / opaque(larger(scalar::square_root(trace), eps)));
  }
};

/// Completes symmetric matrices from their lower triangles, a tile at a time.
template <class T, int Tile>
struct MirrorLower {
  using V = scalar::VectorOf<T>;

  T* matrices;
  std::int64_t side, stride;
  double diagonal = 0;         // is added
  const T* factors = nullptr;  // if not null, each matrix is first multiplied by its own, `power` times
  int power = 0;

  [[nodiscard]] SHARDWISE_HD std::int64_t tiles_across() const { return ceil_div(side, Tile); }

  SHARDWISE_HD void operator()(std::int64_t index) const {
    const std::int64_t across = tiles_across();
    const std::int64_t which = index / (across * across);
    const std::int64_t first_row = index / across % across * Tile;
    const std::int64_t first_column = index % across * Tile;
    if (first_column > first_row) return;
    T* matrix = matrices + which * stride;
    const std::int64_t end_row = smaller(side, first_row + Tile);
    for (std::int64_t row = first_row; row < end_row; ++row) {
      T* at = matrix + row * side;
      for (int i = 0; i < power; ++i) {
        const V factor = scalar::load_as<V>(factors + which);
        for (std::int64_t column = first_column; column < smaller(row + 1, first_column + Tile); ++column)
          scalar::store_as(at + column, scalar::load_as<V>(at + column) * factor);
      }
      if (first_column == first_row)
        scalar::store_as(at + row, scalar::load_as<V>(at + row) + scalar::splat_variable<V>(diagonal));
    }
    for (std::int64_t column = first_column; column < smaller(side, first_column + Tile); ++column) {
      for (std::int64_t row = larger(first_row, column + 1); row < end_row; ++row)
        matrix[column * side + row] = matrix[row * side + column];
    }
  }
};

/// With A = XX' and Z = a + bA + cAA, one step is X = ZX. All of these are polynomials in A, so several steps can also
/// be taken on the small square matrices alone: the next A is ZAZ, and X is multiplied once by the product of the Zs.
/// Rounding errors grow with the length of such a run, and up to three steps keep the accuracy of single ones.
template <class Device, class T>
class NewtonSchulz {
 public:
  static void run(const MatrixBatch& batch, const MuonOptions& options, const MatrixProducts& products,
                  CudaStream stream) {
    NewtonSchulz(batch, options, products, stream).run();
  }

 private:
  static constexpr bool on_cuda = std::is_same_v<Device, Cuda>;
  using Mirror = MirrorLower<T, on_cuda ? 1 : 16>;

  NewtonSchulz(const MatrixBatch& batch, const MuonOptions& options, const MatrixProducts& products, CudaStream stream)
      : batch_(batch), options_(options), products_(products), context_{{.chosen = 1}, stream} {}

  void run() {
    int runs = 0;
    for (int left = options_.ns_steps; left > 0; ++runs) left -= length_of_run(runs, left);
    auto* from = static_cast<T*>(batch_.data);
    auto* to = static_cast<T*>(batch_.spare);
    // Each run writes to the other buffer, and the last must write to `data`.
    if (runs % 2 == 1) {
      copy(to, from, batch_.count * batch_.stride);
      std::swap(from, to);
    }
    for (int run = 0, left = options_.ns_steps; run < runs; ++run) {
      const Matrix x{from + batch_.first, batch_.lead, false, batch_.stride};
      const int steps = length_of_run(run, left);
      left -= steps;
      const Matrix factor = square(product_of_steps(is_wide_ ? x : transposed(x), steps, run == 0));
      multiply({is_wide_ ? factor : x,
                is_wide_ ? x : factor,
                {to + batch_.first, batch_.lead, false, batch_.stride},
                batch_.rows,
                batch_.columns,
                side_,
                batch_.count,
                false,
                left == 0 ? batch_.scale : 1});
      std::swap(from, to);
    }
  }

  /// Longer runs save work only on a matrix that is far enough from square. Larger coefficients grow errors faster.
  [[nodiscard]] int length_of_run(int run, int steps_left) const {
    const bool saves_work =
        std::int64_t{4} * length_ > std::int64_t{5} * side_ && std::abs(options_.ns_coefficients[0]) <= 3.5;
    return smaller(steps_left, saves_work ? 2 + run % 2 : 1);
  }

  /// `x` has `side_` rows.
  T* product_of_steps(const Matrix& x, int steps, bool normalises) {
    const auto [a, b, c] = options_.ns_coefficients;
    T* gram = static_cast<T*>(batch_.squares);
    T* step = gram + square_stride_ * batch_.count;
    T* total = step + square_stride_ * batch_.count;
    T* spare = total + square_stride_ * batch_.count;
    T* factors = spare + square_stride_ * batch_.count;
    lower_product(gram, x, x, length_);
    if (normalises)
      Local<Device>::for_each(batch_.count, 0, InverseNorms<T>{gram, side_, square_stride_, options_.eps, factors},
                              context_);
    mirror(gram, 0, factors, normalises ? 2 : 0);
    for (int i = 0; i < steps; ++i) {
      T* z = i == 0 ? total : step;
      copy(z, gram, square_stride_ * batch_.count);
      lower_product(z, square(gram), square(gram), side_, c, b);
      mirror(z, a);
      if (i > 0) {
        symmetric_product(spare, z, total);
        std::swap(total, spare);
      }
      if (i + 1 < steps) {
        symmetric_product(spare, z, gram);
        symmetric_product(gram, spare, z);
      }
    }
    if (normalises) mirror(total, 0, factors, 1);
    return total;
  }

  /// The operands are symmetric and commute.
  void symmetric_product(T* result, T* first, T* second) const {
    lower_product(result, square(first), square(second), side_);
    mirror(result);
  }

  /// The lower triangle of `times` ab' + `kept` result, a band of rows at a time. That takes little more than half the
  /// work of the whole, and needs no other routine than the one product that each BLAS is best at.
  void lower_product(T* result, const Matrix& a, const Matrix& b, int length, double times = 1, double kept = 0) const {
    const int bands = larger(1, smaller(side_ / (on_cuda ? 1024 : 128), 8));
    const int band = static_cast<int>(ceil_div(ceil_div(side_, bands), 16) * 16);
    for (int first = 0; first < side_; first += band) {
      const int end = smaller(side_, first + band);
      multiply({from_row(a, first), transposed(b), from_row(square(result), first), end - first, end, length,
                batch_.count, kept != 0, times, kept});
    }
  }

  void multiply(Gemm gemm) const {
    gemm.keeps_precision = true;
    products_.multiply(products_.blas.get(), dtype_of<T>, gemm, context_.stream);
  }

  void mirror(T* matrices, double diagonal = 0, const T* factors = nullptr, int power = 0) const {
    const Mirror work{matrices, side_, square_stride_, diagonal, factors, power};
    Local<Device>::for_each(batch_.count * work.tiles_across() * work.tiles_across(), 0, work, context_);
  }

  void copy(T* to, const T* from, std::int64_t count) const {
    operations_of<Device>.copy(to, from, count * sizeof(T), context_.stream);
  }

  [[nodiscard]] Matrix square(T* data) const { return {data, side_, false, square_stride_}; }
  static Matrix transposed(const Matrix& matrix) {
    return {matrix.data, matrix.lead, !matrix.transposed, matrix.batch_stride};
  }

  static Matrix from_row(Matrix matrix, std::int64_t row) {
    matrix.data = static_cast<T*>(matrix.data) + row * (matrix.transposed ? 1 : matrix.lead);
    return matrix;
  }

  const MatrixBatch& batch_;
  const MuonOptions& options_;
  const MatrixProducts& products_;
  ExecContext context_;  // of one thread, since idle OpenMP threads would spin on the cores that the BLAS needs
  bool is_wide_ = batch_.rows <= batch_.columns;
  int side_ = smaller(batch_.rows, batch_.columns);
  int length_ = larger(batch_.rows, batch_.columns);
  std::int64_t square_stride_ = MatrixBatch::aligned(std::int64_t{side_} * side_);
};

}  // namespace shardwise::detail
