// Reduces one number from each rank. The numbers travel in the record that opens the call.
#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "../agreement/collective_call.hpp"
#include "../kernels/cpu/float_mode.hpp"

namespace shardwise {
namespace detail {

/// A real number in `high`, or an integer as `high * 2^32 + low`. Each half's sum over 2^20 ranks is exact in double.
struct SplitNumber {
  double high;
  double low;
};

[[gnu::noinline]] inline SplitNumber fold_number(MeshState& state, const Grid& grid, Reduction op, int type,
                                                 const SplitNumber& mine) {
  const IeeeMode ieee;
  const auto add = [op](double* total, const double* next) {
    if (op == Reduction::sum || op == Reduction::avg) {
      for (const int half : {0, 1}) total[half] = opaque(total[half] + next[half]);
    } else if (bits_of(total[0]) == bits_of(next[0])) {
      total[1] = scalar::combined(op, total[1], next[1]);
    } else {
      total[0] = scalar::combined(op, total[0], next[0]);
      if (bits_of(total[0]) == bits_of(next[0])) total[1] = next[1];
    }
  };
  const auto fold_all = [&](CollectiveCall& call) {
    const auto give = [&] { std::memcpy(call.payload(), &mine, sizeof mine); };
    call.agree({{"operation", static_cast<int>(op)}, {"number type", type}}, give, add);
    return SplitNumber{call.payload()[0], call.payload()[1]};
  };
  return collectively(state, grid, "over_ranks", fold_all, Among::all_stages);
}

template <class T>
T joined_integer(const SplitNumber& number) {
  const auto low = static_cast<std::int64_t>(number.low);
  const std::int64_t high = static_cast<std::int64_t>(number.high) + (low >> 32);
  T value = 0;
  if (__builtin_mul_overflow(high, std::int64_t{1} << 32, &value) ||
      __builtin_add_overflow(value, low & 0xffffffff, &value)) {
    // A narrow type's negative values have a high half of -1, which alone is out of its range.
    if (high != -1 || __builtin_sub_overflow(low & 0xffffffff, std::int64_t{1} << 32, &value))
      fail({"over_ranks: the sum does not fit the type of its terms; pass a wider one"});
  }
  return value;
}

}  // namespace detail

/// A type that `over_ranks` can reduce: an integer of up to 64 bits, or a floating-point element type.
template <class T>
concept RankNumber = (std::integral<T> && sizeof(T) <= 8) || Element<T>;

/// Returns the `Sum`, `Avg`, `Max` or `Min` of one number from each rank of the mesh, on all stages, with the same bits
/// on all of them. Floats are summed in double, and a NaN gives NaN. Integers are exact, and their average is a double.
/// Collective. Throws `Error` on all ranks if their operations or types differ, or if a sum of integers overflows.
template <class Op, AnyMesh M, RankNumber T>
[[nodiscard]] auto over_ranks(const M& mesh, const T& value) {
  static_assert(detail::occurrences<Op, Sum, Avg, Max, Min> == 1,
                "shardwise: this is not a reduction; use sw::Sum, sw::Avg, sw::Max or sw::Min.");
  const auto fold = [&](int type, const detail::SplitNumber& mine) {
    return detail::fold_number(*state_of(mesh), grid_of(mesh), detail::reduction_of<Op>, type, mine);
  };
  constexpr bool averages = std::is_same_v<Op, Avg>;
  if constexpr (std::integral<T>) {
    using Integer = decltype(+value);
    const auto wide = static_cast<std::conditional_t<std::is_signed_v<Integer>, std::int64_t, std::uint64_t>>(+value);
    const auto total = fold(std::numeric_limits<Integer>::digits,
                            {static_cast<double>(wide >> 32), static_cast<double>(wide & 0xffffffff)});
    if constexpr (averages) {
      return (total.high * 0x1p32 + total.low) / mesh.size();
    } else {
      return detail::joined_integer<Integer>(total);
    }
  } else {
    using Number = detail::Number<dtype_of<T>>;
    const double total = fold(static_cast<int>(dtype_of<T>), {detail::bit_cast<Number>(value), 0}).high;
    return static_cast<detail::ComputeType<Number>>(averages ? total / mesh.size() : total);
  }
}

}  // namespace shardwise
