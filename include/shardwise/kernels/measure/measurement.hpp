// What the norm's kernels take and what they find, the same on host and device.
#pragma once

#include <cstdint>

#include "../../core/element.hpp"
#include "../../core/strides.hpp"
#include "power_sum.hpp"
#include "sketch.hpp"

namespace shardwise::detail {

/// One tensor's local elements. A list of pieces is laid end to end, so that work can be split by position.
struct Piece {
  void* data = nullptr;
  std::int64_t count = 0;
  std::int64_t start = 0;  // the piece's position in that list, in the device's own unit of work
  int strides = -1;        // an index into the list's strides, which are in memory order; -1 if dense
  Copy copy;
  DType type = DType::f32;
  bool pending = false;         // Partial, so what counts is the reduced tensor and not this one
  bool is_premeasured = false;  // its squares were summed as its elements were formed

  /// Only a tensor's first copy counts towards the norm.
  [[nodiscard]] SHARDWISE_HD bool counted() const { return copy.index == 0 && !pending; }

  bool operator==(const Piece&) const = default;
};

struct PieceList {
  const Piece* pieces = nullptr;
  const Strides* strides = nullptr;
  int count = 0;
  std::int64_t length = 0;
};

enum class Order : std::uint8_t { one, two, infinity, other };

struct MeasureTask {
  Order order = Order::two;
  double p = 2;
  /// Sketch the pieces that have copies, and sum squares whatever the order, to judge the sketches by.
  bool sketch = false;
  /// Also find every piece's squares, peak and zeros.
  bool tensor_sums = false;
  /// A GPU may sum in compensated floats, to within 2^-39, instead of in double.
  bool allows_float_sums = false;
  /// With `sketch`, hash the pieces instead, which tells whether copies differ at all, but not by how much.
  bool hashes = false;
  /// The caller has the squares of the premeasured pieces, and needs nothing else of them.
  bool skips_premeasured = false;

  [[nodiscard]] SHARDWISE_HD bool skips(const Piece& piece) const { return skips_premeasured && piece.is_premeasured; }
  [[nodiscard]] SHARDWISE_HD bool wants_squares(const Piece& piece) const {
    return order == Order::two || sketch || tensor_sums ||
           !piece.counted();  // squares also reveal a NaN in a later copy
  }
  [[nodiscard]] SHARDWISE_HD bool wants_sketch(const Piece& piece) const {
    return sketch && !hashes && piece.copy.count > 1;
  }
  [[nodiscard]] SHARDWISE_HD bool wants_hash(const Piece& piece) const {
    return sketch && hashes && piece.copy.count > 1;
  }
  [[nodiscard]] SHARDWISE_HD bool wants_order(const Piece& piece) const {
    return order != Order::two && piece.counted();
  }
};

struct Sums {
  PowerSum squares;
  PowerSum powers;  // for orders other than 2 and infinity
  /// The bits, as a double, of the largest magnitude. As integers, NaN sorts above infinity. Orders other than
  /// infinity look for it only where a sum is out of range, which every non-finite element causes.
  std::uint64_t peak = 0;
  std::int64_t zeros = 0;  // counted only if the task asks for `tensor_sums`

  SHARDWISE_HD void add(const Sums& other, double p) {
    squares.add(other.squares, 2);
    if (!is_zero(other.powers.high)) powers.add(other.powers, p);
    peak = larger(peak, other.peak);
    zeros += other.zeros;
  }

  /// Such a sum cannot overflow a double, so it is finite if the floats are.
  SHARDWISE_HD void add_squares_of_floats(const double& sum) {
    if (is_finite(sum)) return squares.add(sum, 1, 2);
    peak = larger(peak, magnitude_bits(sum));
  }
};

struct Measurement {
  Sums counted;
  Sums later_copies;
  double sketch[sketch_lanes] = {};
  std::uint64_t hash = 0;  // sums to zero over the ranks if all copies are bit-equal

  SHARDWISE_HD Sums& sums_for(const Piece& piece) { return piece.counted() ? counted : later_copies; }

  [[gnu::noinline]] SHARDWISE_HD void add(const Measurement& other, double p) {
    counted.add(other.counted, p);
    later_copies.add(other.later_copies, p);
    hash += other.hash;
    for (int lane = 0; lane < sketch_lanes; ++lane) sketch[lane] = opaque(sketch[lane] + other.sketch[lane]);
  }
};

/// One piece by itself: its sketch without the copy's factors, and its sum of squares.
struct PieceSketch {
  double sketch[sketch_lanes] = {};
  PowerSum squares;
};

/// What statistics report of one tensor, or of a group of tensors.
struct TensorSums {
  PowerSum squares;
  std::uint64_t peak = 0;
  std::int64_t zeros = 0;

  void add(const TensorSums& other) {
    // Most sums have one term, and a copy is several times quicker than a compensated addition.
    if (is_zero(squares.high)) {
      squares = other.squares;
    } else {
      squares.add(other.squares, 2);
    }
    peak = larger(peak, other.peak);
    zeros += other.zeros;
  }

  void add(const Sums& sums) { add(TensorSums{sums.squares, sums.peak, sums.zeros}); }
};

/// An in-place change to every element.
struct Edit {
  enum class Kind : std::uint8_t { scale, clamp, zero };
  Kind kind = Kind::scale;
  double value = 1;

  [[nodiscard]] SHARDWISE_HD bool changes_nothing() const {
    return kind == Kind::scale && bits_of(value) == bits_of(1.0);
  }

  /// Whether multiplying in float gives the right result, which it does if the scale is a normal float or zero.
  [[nodiscard]] SHARDWISE_HD bool scales_in_float() const {
    const std::uint64_t bits = magnitude_bits(value);
    const bool normal = bits >= bit_cast<std::uint64_t>(0x1p-126) && bits < bit_cast<std::uint64_t>(0x1p128);
    return bits == 0 || (normal && bits % (std::uint64_t{1} << FloatFormat::dropped) == 0);
  }
};

}  // namespace shardwise::detail
