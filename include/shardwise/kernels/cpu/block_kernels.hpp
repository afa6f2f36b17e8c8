// The functions that an instruction set provides for one element type.
#pragma once

#include <cstdint>

#include "../exact_sum.hpp"
#include "../power_sum.hpp"
#include "../sketch.hpp"

namespace shardwise::detail {

/// Readers take at most this many elements a call: one period of the sketch, and 8 KB once widened.
inline constexpr int block_size = sketch_period;

/// A block as doubles, with room to round its length up to whole steps of the widest vectors.
struct alignas(64) WideBlock {
  static constexpr int step = 16;
  double value[block_size + step];
};

struct BlockKernels {
  double (*squares)(const void* data, int count);
  double (*magnitudes)(const void* data, int count);
  /// Also sets lanes[k] to the sum of data[i] * weights[i] over i % sketch_lanes == k.
  double (*squares_and_sketch)(const void* data, int count, const double* weights, double* lanes);
  /// The bits, as a double, of the largest magnitude, or of a NaN.
  std::uint64_t (*peak)(const void* data, int count);
  void (*widen)(const void* data, int count, WideBlock& out);

  double (*whole_powers)(const WideBlock& block, int count, int p);
  /// The sum of (|x| / peak)^p.
  double (*relative_powers)(const WideBlock& block, int count, double peak, double p);
  /// Adds the squares or magnitudes of widened floats, and spoils the block.
  void (*add_exactly)(WideBlock& block, int count, bool squared, ExactSum& sum);

  void (*scale_in_float)(void* data, std::int64_t count, float scale);
  void (*scale_in_double)(void* data, std::int64_t count, double scale);
  void (*clamp)(void* data, std::int64_t count, const double& limit);
};

}  // namespace shardwise::detail
