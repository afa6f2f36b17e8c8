// Adds up one value from each thread of a block, in a fixed order and with no floating-point atomics.
#pragma once

#include <cstddef>
#include <cstdint>

#include "launch.cuh"

namespace shardwise::detail::gpu {

/// The most totals that one group of threads forms side by side.
inline constexpr int most_columns = 16;

template <class T>
struct Words {
  std::uint64_t word[sizeof(T) / 8];
};

/// Treats the warp's first `lanes` lanes as rows of `columns`, and gives the first row the total of each column.
/// Both numbers are powers of two.
template <class T, class Add>
__device__ T warp_total(T value, int columns, int lanes, Add add) {
#pragma unroll 1
  for (int gap = columns; gap < lanes; gap *= 2) {
    auto other = bit_cast<Words<T>>(value);
#pragma unroll
    for (std::uint64_t& word : other.word) word = __shfl_down_sync(0xffffffff, word, gap);
    add(value, bit_cast<T>(other));
  }
  return value;
}

/// The block is divided into groups of `group` threads, each laid out in rows of `columns`. The first row of each group
/// gets the totals of its columns. All threads of the block must call this.
template <class T, class Add>
__device__ T group_total(T value, int columns, int group, Add add) {
  value = warp_total(value, columns, smaller(group, warp_threads), add);
  if (group <= warp_threads) return value;
  __shared__ Words<T> of_warps[block_threads / warp_threads][most_columns];
  const int warp = thread_number() / warp_threads;
  const int lane = thread_number() % warp_threads;
  __syncthreads();  // the previous call may still be reading
  if (lane < columns) of_warps[warp][lane] = bit_cast<Words<T>>(value);
  __syncthreads();
  if ((thread_number() & (group - 1)) >= columns) return value;
#pragma unroll 1
  for (int next = 1; next < group / warp_threads; ++next) add(value, bit_cast<T>(of_warps[warp + next][lane]));
  return value;
}

/// Objects that lie at a fixed distance from each other, such as one member of each struct in an array.
template <class T>
struct StridedSpan {
  const T* first;
  std::size_t pitch;
  int count;

  __device__ const T& operator[](int i) const {
    return *reinterpret_cast<const T*>(reinterpret_cast<const std::byte*>(first) + i * pitch);
  }

  /// The same member of each object, given that member of the first.
  template <class Member>
  __device__ StridedSpan<Member> member(const Member& of_first) const {
    return {&of_first, pitch, count};
  }
};

/// Thread 0 gets the total. All threads of the block must call this.
template <class T, class Add>
__device__ T block_total(StridedSpan<T> values, T total, Add add) {
#pragma unroll 1
  for (int i = thread_number(); i < values.count; i += block_threads) add(total, values[i]);
  // Most members of a measurement are zero in all threads, and need no adding up.
  bool changed = false;
  if constexpr (std::is_integral_v<T>) changed = total != 0;
  if constexpr (std::is_same_v<T, PowerSum>) changed = total.high != 0;
  if constexpr (std::is_integral_v<T> || std::is_same_v<T, PowerSum>) {
    if (__syncthreads_or(changed) == 0) return total;
  }
  return group_total(total, 1, block_threads, add);
}

template <class = void>
__device__ __noinline__ PowerSum total_of(StridedSpan<PowerSum> sums, double p) {
  return block_total(sums, PowerSum{}, [p](PowerSum& total, const PowerSum& next) {
    if (next.high != 0) total.add(next, p);
  });
}

template <class = void>
__device__ __noinline__ void add_up(StridedSpan<Sums> parts, const MeasureTask& task, Sums& out) {
  const Sums& first = *parts.first;
  Sums total{total_of(parts.member(first.squares), 2)};
  if (task.order != Order::two) total.powers = total_of(parts.member(first.powers), task.p);
  total.peak = block_total(parts.member(first.peak), std::uint64_t{0},
                           [](std::uint64_t& peak, std::uint64_t next) { peak = larger(peak, next); });
  if (task.tensor_sums) {
    total.zeros = block_total(parts.member(first.zeros), std::int64_t{0},
                              [](std::int64_t& zeros, std::int64_t next) { zeros += next; });
  }
  if (thread_number() == 0) out = total;
}

/// Writes the total of some measurements to `out`, which the block may read once this returns. All threads of the block
/// must call it.
template <class = void>
__device__ __noinline__ void add_up(StridedSpan<Measurement> parts, const MeasureTask& task, bool has_sketches,
                                    Measurement& out) {
  add_up(parts.member(parts.first->counted), task, out.counted);
  add_up(parts.member(parts.first->later_copies), task, out.later_copies);
  double lane = 0;
  if (has_sketches) {
#pragma unroll 4
    for (int i = thread_number() / sketch_lanes; i < parts.count; i += block_threads / sketch_lanes)
      lane += parts[i].sketch[thread_number() % sketch_lanes];
    lane = group_total(lane, sketch_lanes, block_threads, [](double& total, double next) { total += next; });
  }
  std::uint64_t hash = 0;
  if (task.hashes)
    hash = block_total(parts.member(parts.first->hash), hash,
                       [](std::uint64_t& total, std::uint64_t next) { total += next; });
  if (thread_number() == 0) out.hash = hash;
  if (thread_number() < sketch_lanes) out.sketch[thread_number()] = lane;
  __syncthreads();
}

/// Whether all other blocks of the launch have got this far, in which case this block sees what they wrote.
/// `counter` is zero between launches. All threads of the block must call this.
__device__ inline bool is_last_block(unsigned* counter) {
  __threadfence();
  __syncthreads();
  const bool last = thread_number() == 0 && atomicAdd(counter, 1U) + 1 == gridDim.x;
  if (last) *counter = 0;
  if (__syncthreads_or(last) == 0) return false;
  __threadfence();
  return true;
}

}  // namespace shardwise::detail::gpu
