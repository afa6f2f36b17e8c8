// The functions that an instruction set provides for one element type.
#pragma once

#include <cstdint>

#include "../measure/exact_sum.hpp"
#include "../measure/measurement.hpp"

namespace shardwise::detail {

/// Readers take at most this many elements a call: one period of the sketch, and 8 KB once widened.
inline constexpr int block_size = sketch_period;

/// So many blocks' sums of squares may be added up plainly, on top of the additions within a block.
inline constexpr int most_blocks_in_a_sum = 64;

/// A block as doubles, with room to round its length up to whole steps of the widest vectors.
struct alignas(64) WideBlock {
  static constexpr int step = 16;
  double value[block_size + step];
};

/// Elements that lie side by side.
struct DenseRun {
  static constexpr int usual_prefetch_bytes = 2048;
  void* data;
  int count;
  /// Kernels prefetch this many bytes ahead of each element. Hardware prefetchers stop at each page and each gap.
  int prefetch_bytes = usual_prefetch_bytes;
};

/// Equally long strips of one dense tensor, which a kernel goes through side by side. A core then has more reads from
/// memory in flight than it has for one strip.
struct Strips {
  static constexpr int count = 4;
  static constexpr int prefetch_bytes = DenseRun::usual_prefetch_bytes / count;
  /// Together, strips of this length make a block.
  static constexpr int unit = block_size / count;
  void* data;
  std::int64_t distance;  // in elements, from the start of each strip to that of the next
};

[[gnu::always_inline]] inline void prefetch(const void* from, std::int64_t bytes_ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the address may lie past the buffer, where pointers may not go.
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + bytes_ahead));
}

struct BlockKernels {
  double (*squares)(DenseRun run);
  /// It takes `Strips::unit` elements of each strip.
  double (*squares_of_strips)(Strips strips);
  double (*magnitudes)(DenseRun run);
  /// Also sets lanes[k] to the sum of data[i] * weights[i] over i % sketch_lanes == k.
  double (*squares_and_sketch)(DenseRun run, const double* weights, double* lanes);
  /// Also adds to a hash. `index` is that of the run's first word, plus the tensor's seed.
  double (*squares_and_hash)(DenseRun run, std::uint32_t index, std::uint32_t& hash);
  /// The bits, as a double, of the largest magnitude, or of a NaN.
  std::uint64_t (*peak)(DenseRun run);
  void (*widen)(DenseRun run, WideBlock& out);

  double (*integer_powers)(const WideBlock& block, int count, int p);
  /// The sum of (|x| / peak)^p. It overwrites the block.
  double (*relative_powers)(WideBlock& block, int count, double peak, double p);
  /// Adds the squares or magnitudes of widened floats, and overwrites the block.
  void (*add_exactly)(WideBlock& block, int count, bool squared, ExactSum& sum);

  void (*scale_in_float)(DenseRun run, float scale);
  /// It takes the strips whole, with nothing between them. Their length is a multiple of `Strips::unit`.
  void (*scale_strips)(Strips strips, float scale);
  void (*scale_in_double)(DenseRun run, double scale);
  void (*clamp)(DenseRun run, const double& limit);
};

/// Each adds a block's peak and zeros to `sums`. The first two also return its squares, as those of `BlockKernels` do.
struct StatisticsKernels {
  double (*squares)(DenseRun run, Sums& sums);
  double (*squares_of_strips)(Strips strips, Sums& sums);
  void (*peak_and_zeros)(DenseRun run, Sums& sums);
};

}  // namespace shardwise::detail
