// The kernel that finds the largest elements of rows.
//
// A group of threads takes a row, and each thread notes the best element of its own chunks. In each of k rounds the
// best of those is reported, and then the whole group searches the winning thread's chunks for its next best.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../../core/cuda_pool.hpp"
#include "../arguments/formula.hpp"
#include "../arguments/top_k.hpp"
#include "chunk.cuh"

namespace shardwise::detail::gpu {

struct TopKArguments {
  TopKJob job;
  /// Each row is cut into this many parts, each of which gets k results of its own.
  std::int64_t parts;
  int part_length;
  int group;  // a power of two up to a warp, or a whole block
};

/// An element's place in the order of the results. The default comes after every element.
template <class Key>
struct Ranking {
  Key key = ~greatest_key<Key>;
  int position = INT32_MAX;

  [[nodiscard]] __device__ bool exists() const { return position != INT32_MAX; }
  [[nodiscard]] __device__ bool precedes(const Ranking& other) const {
    return key > other.key || (key == other.key && position < other.position);
  }
};

/// Gives each thread of a group the best of their rankings. All threads of the block must call this.
template <class Key>
__device__ Ranking<Key> best_in_group(Ranking<Key> best, int group) {
#pragma unroll 1
  for (int gap = 1; gap < smaller(group, warp_threads); gap *= 2) {
    const Ranking<Key> other{__shfl_xor_sync(0xffffffff, best.key, gap),
                             __shfl_xor_sync(0xffffffff, best.position, gap)};
    if (other.precedes(best)) best = other;
  }
  if (group <= warp_threads) return best;
  constexpr int warps = block_threads / warp_threads;
  __shared__ Key keys[warps];
  __shared__ int positions[warps];
  __syncthreads();  // the previous call may still be reading
  if (thread_number() % warp_threads == 0) {
    keys[thread_number() / warp_threads] = best.key;
    positions[thread_number() / warp_threads] = best.position;
  }
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < warps; ++warp) {
    const Ranking<Key> other{keys[warp], positions[warp]};
    if (other.precedes(best)) best = other;
  }
  return best;
}

/// A part of a row. Its chunks are placed so that their packets are aligned.
template <class T>
struct RowPart {
  static constexpr int slots = slots_in_packet<T>;
  using Best = Ranking<SortKey<T>>;

  const TopKJob& job;
  const std::byte* data;
  int length;
  int padding = job.input.step == sizeof(T) ? misalignment_of(data, sizeof(T)) : 0;

  [[nodiscard]] __device__ int chunk_of(int position) const { return (position + padding) / slots; }

  /// The best element that comes after `last`, in every `distance`-th chunk from `first` on.
  [[nodiscard]] __device__ Best best_after(const Best& last, int first, int distance) const {
    const std::int64_t stride = job.input.step / static_cast<int>(sizeof(T));
    Best best;
#pragma unroll 1
    for (int start = first * slots - padding; start < length; start += distance * slots) {
      const SlotRange valid = SlotRange::of(start, length, slots);
      const auto chunk = Chunk<T>::load(data + start * job.input.step, stride, valid);
#pragma unroll
      for (int slot = 0; slot < slots; ++slot) {
        const Best next{key_of(chunk, slot), start + slot};
        if (valid.has(slot) && last.precedes(next) && next.precedes(best) && job.index_of(data, next.position) >= 0)
          best = next;
      }
    }
    return best;
  }

  __device__ static SortKey<T> key_of(const Chunk<T>& chunk, int slot) {
    if constexpr (Element<T>) {
      return scalar::sort_keys(chunk.template value<scalar::VectorOf<ComputeType<T>>>(slot));
    } else {
      return chunk.template value<SortKey<T>>(slot);
    }
  }
};

template <class T>
__global__ void __launch_bounds__(block_threads, 4) top_k_kernel(const __grid_constant__ TopKArguments arguments) {
  using Best = typename RowPart<T>::Best;
  const TopKJob& job = arguments.job;
  const int group = arguments.group;
  const int member = thread_number() & (group - 1);
  const std::int64_t task = global_thread_number() / group;
  // Threads that have no row still take part in the shuffles.
  const bool has_row = task < job.rows * arguments.parts;
  const std::int64_t row = has_row ? task / arguments.parts : 0;
  const std::int64_t part_number = task % arguments.parts;
  const std::int64_t start = part_number * arguments.part_length;
  const std::byte* whole_row = job.input.row(row);
  const RowPart<T> part{
      job, whole_row + start * job.input.step,
      has_row ? static_cast<int>(smaller<std::int64_t>(arguments.part_length, job.length - start)) : 0};
  std::byte* values = job.values.data != nullptr ? job.values.row(row) : nullptr;
  std::byte* indices = job.indices.row(row);

  Best own = part.best_after({greatest_key<SortKey<T>>, -1}, member, group);
#pragma unroll 1
  for (std::int64_t round = 0; round < job.k; ++round) {
    const Best best = best_in_group(own, group);
    const std::int64_t slot = part_number * job.k + round;
    if (has_row && member == 0) {
      *reinterpret_cast<std::int64_t*>(indices + slot * job.indices.step) =
          best.exists() ? job.index_of(whole_row, start + best.position) : -1;
      if (best.exists() && values != nullptr) {
        *reinterpret_cast<BitsOf<T>*>(values + slot * job.values.step) =
            *reinterpret_cast<const BitsOf<T>*>(part.data + best.position * job.input.step);
      }
    }
    if (round + 1 == job.k) break;
    const int winner = best.exists() ? part.chunk_of(best.position) & (group - 1) : 0;
    const Best next = best_in_group(part.best_after(best, winner + member * group, group * group), group);
    if (member == winner) own = next;
  }
}

template <class T>
void enqueue_top_k(const TopKJob& job, cudaStream_t stream) {
  // A few long rows are cut into parts, so that they fill the GPU. A second launch then chooses among the candidates.
  const std::int64_t shortest_part = larger<std::int64_t>(tile_bytes, 16 * job.k);
  const std::int64_t wanted = smaller(fewest_reducing_blocks / job.rows, job.length / shortest_part);
  constexpr std::int64_t longest_part = 1 << 30;  // positions are ints
  const std::int64_t parts = larger<std::int64_t>(1, larger(wanted, ceil_div(job.length, longest_part)));
  if (parts > 1 && 2 * job.k > longest_part) fail({"on CUDA, k must be at most 2^29, but is ", job.k});
  const auto part_length = static_cast<int>(ceil_div(job.length, parts));
  const std::int64_t chunks = ceil_div(part_length, slots_in_packet<T>);
  // Each thread gets about four chunks, unless the row is long enough for a whole block.
  const int group = chunks > 4 * block_threads
                        ? block_threads
                        : smaller(warp_threads, 1 << top_bit(larger<std::int64_t>(1, chunks / 2)));
  const std::int64_t blocks = ceil_div(job.rows * parts * group, block_threads);
  if (parts == 1) return launch(top_k_kernel<T>, {job, 1, part_length, group}, blocks, stream);

  const std::int64_t row_bytes = parts * job.k * static_cast<int>(sizeof(Candidate));
  const Storage candidates = allocate_from_pool(job.rows * row_bytes, stream);
  TopKJob first = job;
  TopKJob second = job;
  second.input = {static_cast<std::byte*>(candidates.get()), {1, {job.rows}, {row_bytes}}, sizeof(Candidate)};
  second.length = parts * job.k;
  second.reads_candidates = true;
  first.write_to(second.input);
  launch(top_k_kernel<T>, {first, parts, part_length, group}, blocks, stream);
  enqueue_top_k<T>(second, stream);
}

}  // namespace shardwise::detail::gpu

template <>
struct shardwise::detail::TopKKernel<shardwise::Cuda> {
  template <class T>
  static void run(const TopKJob& job, const ExecContext& context) {
    gpu::enqueue_top_k<T>(job, context.stream);
  }
};
