// What the tensor math asks of a device: formulas as types, and the strided operands that they run over.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "../../core/axes.hpp"
#include "../../core/device.hpp"
#include "../../core/element.hpp"
#include "../../core/strides.hpp"

namespace shardwise::detail {

namespace op {

struct Add {};
struct Subtract {};
struct Multiply {};
struct Divide {};
struct Negate {};
struct Abs {};
struct Square {};
struct Sqrt {};
struct Maximum {};
struct Minimum {};
/// A magnitude up to `limit` counts as zero. For `IsNonFinite`, one from `limit` on counts as infinite.
struct IsZero {
  double limit;
};
struct IsNonFinite {
  double limit;
};
struct Exp {};
struct Log {};
struct Tanh {};
struct Sigmoid {};
struct Silu {};
struct Gelu {};
struct Sin {};
struct Cos {};
struct Rsqrt {};
struct Pow {};
struct Erf {};

struct Comparison {};
struct Less : Comparison {};
struct LessEqual : Comparison {};
struct Greater : Comparison {};
struct GreaterEqual : Comparison {};
struct Equal : Comparison {};
struct NotEqual : Comparison {};

struct Logical {};
struct And : Logical {};
struct Or : Logical {};
struct Not : Logical {};

struct Where {};
/// Rounds towards zero, to the nearest value that `Integer` holds. NaN gives 0.
template <class Integer>
struct Truncate {};

template <class Function>
struct User {
  Function function;
};

}  // namespace op

/// The type in which elements of these types are computed together.
template <class... T>
using ComputeType = std::conditional_t<(std::is_same_v<T, double> || ...), double, float>;

/// The type of a reduction's result. Integers and bools give doubles.
template <class T>
using TotalType = std::conditional_t<Element<T>, T, double>;

// Coefficients of series.
struct Reciprocal {
  SHARDWISE_HD static constexpr double at(int n) { return 1.0 / n; }
};
struct InverseFactorial {
  SHARDWISE_HD static constexpr double at(int n) { return n < 2 ? 1 : at(n - 1) / n; }
};

// These two are Chebyshev fits from mpmath's `chebyfit`, for doubles if `Wide` and otherwise for floats.

/// erf(x) / x - 1 as a polynomial in x^2, for x up to 1.
template <bool Wide>
struct ErfNearZero {
  SHARDWISE_HD static constexpr double at(int n) {
    constexpr double narrow[] = {0.12837916584835093,   -0.37612626666720334, 0.11283594715160218,
                                 -0.026854212010626412, 0.005189087423433974, -0.000801686428716587,
                                 7.875875062685488e-05};
    constexpr double wide[] = {0.12837916709551256,     -0.37612638903183543,   0.11283791670945006,
                               -0.02686617064323777,    0.0052239776071164225,  -0.0008548325975389692,
                               0.00012055294904839707,  -1.492473690741966e-05, 1.6447424703317362e-06,
                               -1.6208483801871705e-07, 1.3720064546777686e-08, -7.795898827002142e-10};
    return Wide ? wide[n] : narrow[n];
  }
};

/// erfc(x) exp(x^2) as a polynomial in (x - 2) / (x + 2), for x from 1 to 6, or to 4 for floats.
template <bool Wide>
struct ErfTail {
  SHARDWISE_HD static constexpr double at(int n) {
    constexpr double narrow[] = {0.25539567631050575,   -0.4271859897684867,   0.2416582015255602,
                                 -0.07896830612793473,  0.0037323717589395444, 0.006811140131085635,
                                 -0.0008379754387023134};
    constexpr double wide[] = {0.25539567631050575,     -0.4271858474139579,    0.24165819424246987,
                               -0.07897858101585253,    0.00373289240349224,    0.006997461747753573,
                               -0.0008471431980760424,  -0.0009819773208131022, 4.3554202452705896e-05,
                               0.00017436697232946864,  2.754312818566672e-05,  -2.7647305443610053e-05,
                               -1.4067532694582058e-05, 1.820143195975009e-06,  3.917059299925389e-06};
    return Wide ? wide[n] : narrow[n];
  }
};

namespace exposed {

template <class T>
struct Input {
  static constexpr int inputs = 1;
};

struct Constant {
  static constexpr int inputs = 0;
  double value;
};

/// `T` is `std::int64_t` or `bool`. Beside a floating-point operand, a `Constant` of `real` takes its place.
template <class T>
struct ExactConstant {
  static constexpr int inputs = 0;
  std::int64_t value;
  double real;
};

/// Random values, times `spread` plus `offset`. The input holds no memory, but gives a counter for each element.
struct Random {
  static constexpr int inputs = 1;
  bool normal;
  double offset;
  double spread;
  /// A uniform value is held within these, so that rounding it cannot leave its range.
  double lowest = 0;
  double highest = 0;
};

template <std::size_t I, class Formula>
struct Argument {
  Formula formula;
};

template <class Op, class Indices, class... A>
struct Applied;

template <class Op, std::size_t... I, class... A>
struct Applied<Op, std::index_sequence<I...>, A...> : Argument<I, A>... {
  static constexpr int inputs = (0 + ... + A::inputs);
  Op op;
};

}  // namespace exposed

using exposed::Applied, exposed::Argument, exposed::Constant, exposed::ExactConstant, exposed::Input, exposed::Random;

template <class Op, class... A>
Applied<Op, std::index_sequence_for<A...>, A...> applied(Op op, A... arguments) {
  return {{arguments}..., op};
}

template <std::size_t Index, class... A>
inline constexpr int inputs_before = [] {
  const int counts[] = {A::inputs...};
  int sum = 0;
  for (std::size_t i = 0; i != Index; ++i) sum += counts[i];
  return sum;
}();

inline constexpr int max_operands = 16;

/// One tensor's elements over a `Space`. A stride of 0 broadcasts.
struct Operand {
  void* data = nullptr;  // null for counters
  std::int64_t origin = 0;
  int size = 0;
  std::int64_t stride[max_dims] = {};
  std::uint64_t key = 0;

  /// The seed of one random element. It depends only on the key and on the index in the whole tensor, not on layouts.
  [[nodiscard]] SHARDWISE_HD std::uint64_t counter_at(std::int64_t offset) const {
    return (origin + offset) * golden_ratio + key;
  }
};

/// The indices that a loop runs over, and its operands, of which 0 is the output. Device code needs plain arrays.
template <int Count>
struct Space {
  static_assert(Count <= max_operands,
                "shardwise: an expression takes 15 tensors at most; evaluate a part of it first.");
  int dims = 0;
  std::int64_t extent[max_dims] = {};
  Operand operand[Count];

  [[nodiscard]] SHARDWISE_HD std::int64_t count() const {
    std::int64_t product = 1;
    for (int dim = 0; dim < dims; ++dim) product *= extent[dim];
    return product;
  }

  /// Drops dimensions of extent 1, and joins neighbours that all operands step through evenly. One always remains.
  void merge_dims() {
    int kept = 0;
    for (int dim = 0; dim < dims; ++dim) {
      if (extent[dim] == 1) continue;
      bool joins = kept > 0;
      for (const Operand& o : operand) joins = joins && o.stride[kept - 1] == o.stride[dim] * extent[dim];
      extent[joins ? kept - 1 : kept] = joins ? extent[kept - 1] * extent[dim] : extent[dim];
      kept += joins ? 0 : 1;
      for (Operand& o : operand) o.stride[kept - 1] = o.stride[dim];
    }
    if (kept == 0) extent[kept++] = 1;
    dims = kept;
  }

  /// Moves a dimension to another place.
  void move_dim(int from, int to) {
    for (const int step = from < to ? 1 : -1; from != to; from += step) {
      std::swap(extent[from], extent[from + step]);
      for (Operand& o : operand) std::swap(o.stride[from], o.stride[from + step]);
    }
  }
};

/// Where local work runs.
struct ExecContext {
  Cores cores{};
  CudaStream stream = nullptr;
};

/// A device's local operations. kernels/cpu/local.hpp and kernels/cuda/local.cuh specialise it.
template <class Device>
struct Local;

}  // namespace shardwise::detail
