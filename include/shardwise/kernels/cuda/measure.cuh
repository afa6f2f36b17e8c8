// The kernel that measures all pieces of one element type in one launch.
#pragma once

#include <cstdint>

#include "../measure/record.hpp"
#include "block_total.cuh"
#include "tile_hash.cuh"
#include "tile_sketch.cuh"
#include "tile_sum.cuh"

namespace shardwise::detail::gpu {

struct MeasureArguments {
  PieceList list;
  TileRange tiles{};
  MeasureTask task;
  Measurement* partials = nullptr;  // one for each block
  /// If not null, block b takes the tiles [cuts[b], cuts[b + 1]), all of one piece, and partials are not added up.
  const std::int64_t* cuts = nullptr;
  unsigned* counter = nullptr;
  Record* record = nullptr;
  Proposal proposal{};
  bool applies_copy_factors = true;
  bool accumulates = false;  // adds to the record
};

/// Adds a thread's p-th powers relative to its largest element, so that they neither overflow nor vanish.
template <class T>
__device__ __noinline__ void add_relative(Tile<T> tile, double largest, double p, PowerSum& into) {
  const scalar::Log2<double> unit = scalar::split_log2(largest);
  double sum = 0;
  tile.for_each_nonzero([&](BitsOf<T> bits, std::int64_t /*index*/) {
    const double x = scalar::to_double<T>(scalar::without_sign<T>(bits));
    if (x != 0) sum += scalar::bounded_exp2(p * scalar::log2_ratio(scalar::split_log2(x), unit));
  });
  into.add(sum, largest, p);
}

/// Sums squares or magnitudes in double, element by element, and adds to the sketch unless that is null.
template <class T>
__device__ __noinline__ double sum_slowly(Tile<T> tile, bool squared, const SketchTarget* sketch) {
  double sum = 0;
  tile.for_each_nonzero([&](BitsOf<T> bits, std::int64_t index) {
    const double x = scalar::to_double<T>(bits);
    sum += squared ? x * x : __builtin_fabs(x);
    if (sketch == nullptr) return;
    const auto position = static_cast<int>(index % sketch_period);
    add_to_sketch(*sketch, position,
                  x * SketchTable{}[sketch_shift(sketch->copy.seed, index / sketch_period) + position % sketch_lanes]);
  });
  return sum;
}

/// Adds a thread's p-th powers where no ordinary sum does: for extreme elements, and for orders other than 1 and 2.
template <class T>
__device__ void add_slowly(const Tile<T>& tile, Order order, double p, Sums& sums, const SketchTarget* sketch) {
  const std::uint64_t largest = widen_bits<T>(peak_and_zeros_of(tile).peak);
  sums.peak = larger(sums.peak, largest);
  if (largest == 0 || largest >= infinity_bits) return;  // sparse gradients have many tiles of zeros
  PowerSum& into = order == Order::two ? sums.squares : sums.powers;
  const double sum = order != Order::other ? sum_slowly(tile, order == Order::two, sketch) : 0;
  is_safe_sum(sum) ? into.add({1, sum, 0}, p) : add_relative(tile, bit_cast<double>(largest), p, into);
}

/// Adds the powers for orders other than 2, the peak and the count of zeros, as far as the task asks for them.
template <class T>
__device__ void add_order_and_zeros(const Tile<T>& tile, const MeasureTask& task, bool wants_order, Sums& sums) {
  if (wants_order && task.order != Order::infinity) {
    const double sum = task.order == Order::one ? sum_of<false>(tile, task) : 0;
    is_ordinary_sum<T>(sum) ? sums.powers.add({1, sum, 0}, 1) : add_slowly(tile, task.order, task.p, sums, nullptr);
  }
  if (!task.tensor_sums && task.order != Order::infinity) return;
  const PeakAndZeros<T> found = peak_and_zeros_of(tile);
  sums.peak = larger(sums.peak, widen_bits<T>(found.peak));
  if (task.tensor_sums) sums.zeros += found.zeros - (thread_number() == 0 ? tile.empty_slots() : 0);
}

/// With more tiles in a row, a plain sum would take too many terms.
inline constexpr int most_tiles_in_a_run = 128;

/// Measures one thread's elements of some consecutive tiles of one piece.
template <class T>
__device__ void read_run(const Piece& piece, const Strides* strides, std::int64_t first, int count,
                         const MeasureTask& task, Sums& sums, const SketchTarget& target) {
  static_assert(Tile<T>::per_thread + most_tiles_in_a_run <= max_plain_additions);
  const SketchTarget* sketched = task.wants_sketch(piece) ? &target : nullptr;
  ThreadSketch<T> sketch;
  double squares = 0;
  std::uint32_t hash = 0;
#pragma unroll 1
  for (int i = 0; i < count; ++i) {
    const Tile<T> tile(piece, strides, first + i);
    if (task.wants_squares(piece)) {
      const double sum = sum_of<true>(tile, task);
      if (is_ordinary_sum<T>(sum)) {
        squares += sum;
        if (sketched != nullptr) sketch.add(tile, target.copy.seed);
      } else {
        add_slowly(tile, Order::two, 2, sums, sketched);
      }
    }
    if (task.wants_hash(piece)) hash += hash_of_tile(tile, piece.copy.seed);
    if (task.tensor_sums || task.wants_order(piece)) add_order_and_zeros(tile, task, task.wants_order(piece), sums);
  }
  if (hash != 0) target.total->hash += hash * hash_factor(piece.copy);
  if (is_zero(squares)) return;
  sums.squares.add({1, squares, 0}, 2);
  if (sketched != nullptr) sketch.finish({piece, strides, first}, target);
}

/// Adds up the threads' measurements, and in the last block to finish, the blocks'.
template <class = void>
__device__ __noinline__ void finish_measuring(const MeasureArguments& job, StridedSpan<Measurement> of_threads,
                                              Measurement& total) {
  __syncthreads();
  add_up(of_threads, job.task, job.task.sketch, job.partials[blockIdx.x]);
  if (job.cuts != nullptr || !is_last_block(job.counter)) return;
  add_up({job.partials, sizeof(Measurement), static_cast<int>(gridDim.x)}, job.task, job.task.sketch, total);
  if (thread_number() != 0) return;
  if (job.accumulates) total.add(job.record->measurement, job.task.p);
  *job.record = {job.proposal.now(), total};
}

template <class T>
__global__ void __launch_bounds__(block_threads, 3) measure_kernel(const __grid_constant__ MeasureArguments job) {
  // Each thread has an odd number of words, so that neighbouring threads use different banks.
  __shared__ std::uint64_t words[block_threads][sizeof(Measurement) / 8 | 1];
  const auto measurement_of = [](int thread) { return reinterpret_cast<Measurement*>(words[thread]); };
  Measurement& mine = *measurement_of(thread_number()) = {};
  if (job.task.sketch && !job.task.hashes) SketchTable::fill();

  const TileRange share =
      job.cuts != nullptr ? TileRange{job.cuts[blockIdx.x], job.cuts[blockIdx.x + 1]} : share_of_block(job.tiles);
  for_each_piece(job.list.pieces, job.list.count, share, [&](const Piece& piece, TileRange tiles) {
    if (job.task.skips(piece)) return;
    const SketchTarget target{piece.copy, job.applies_copy_factors, &mine};
#pragma unroll 1
    for (std::int64_t first = tiles.first; first < tiles.last; first += most_tiles_in_a_run) {
      const auto count = static_cast<int>(smaller<std::int64_t>(tiles.last - first, most_tiles_in_a_run));
      read_run<T>(piece, job.list.strides, first, count, job.task, mine.sums_for(piece), target);
    }
  });
  finish_measuring(job, {measurement_of(0), sizeof words[0], block_threads}, *measurement_of(0));
}

}  // namespace shardwise::detail::gpu
