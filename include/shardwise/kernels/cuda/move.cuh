// The kernels of a move between ranks: packing strided blocks, and combining the ranks' values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../arguments/move.hpp"
#include "chunk.cuh"

namespace shardwise::detail::gpu {

template <class Bits>
__global__ void __launch_bounds__(block_threads) transfer_kernel(const __grid_constant__ Transfer job) {
  // Chunks are placed so that the buffer's packets are aligned.
  const std::int64_t index = global_thread_number() * slots_in_packet<Bits> - misalignment_of(job.buffer, sizeof(Bits));
  if (index >= job.count || (job.skipped != nullptr && *job.skipped)) return;
  const SlotRange valid = SlotRange::of(index, job.count, slots_in_packet<Bits>);
  const Block block{job.block, &job.strides};
  Bits* packed = static_cast<Bits*>(job.buffer) + index;
  if (job.direction == Direction::pack) {
    Chunk<Bits>::load(block, job.first + index, valid).store(packed, 1, valid);
  } else {
    Chunk<Bits>::load(packed, 1, valid).store(block, job.first + index, valid);
  }
}

template <class Bits>
void enqueue_transfer(const Transfer& job, cudaStream_t stream) {
  if (job.strides.dense() && job.skipped == nullptr) {
    void* at = static_cast<Bits*>(job.block) + job.first;
    const bool packs = job.direction == Direction::pack;
    return copy_async(packs ? job.buffer : at, packs ? at : job.buffer, job.count * sizeof(Bits), stream);
  }
  const std::int64_t slots = job.count + misalignment_of(job.buffer, sizeof(Bits));
  if (job.count > 0) launch(transfer_kernel<Bits>, job, ceil_div(slots, block_threads * slots_in_packet<Bits>), stream);
}

struct CombineArguments {
  Combination job;
  /// The elements before this index are in whole chunks, at aligned addresses on all ranks and in the output.
  std::int64_t aligned_count;
  /// For the sum of two ranks, their elements, and else null.
  const void* pair[2];
};

/// A chunk fills whole packets of both types.
template <class T, class Out>
inline constexpr int combined_length = larger(slots_in_packet<T>, slots_in_packet<Out>);

/// In double and in rank order. `load(rank)` gives that rank's chunk.
template <class T, class Out, class Load>
__device__ Chunk<Out, combined_length<T, Out>> combine_ranks(const Combination& job, Load load) {
  constexpr int length = combined_length<T, Out>;
  double totals[length];
  auto chunk = load(0);
  auto next = job.ranks > 1 ? load(1) : chunk;
#pragma unroll
  for (int slot = 0; slot < length; ++slot) totals[slot] = chunk.template value<double>(slot);
#pragma unroll 1
  for (int rank = 1; rank < job.ranks; ++rank) {
    chunk = next;
    if (rank + 1 < job.ranks) next = load(rank + 1);
    // The sum has a loop of its own, so that the operation is not tested for each element.
    const auto add = [&](Reduction op) {
#pragma unroll
      for (int slot = 0; slot < length; ++slot)
        totals[slot] = scalar::combined(op, totals[slot], chunk.template value<double>(slot));
    };
    job.op == Reduction::sum || job.op == Reduction::avg ? add(Reduction::sum) : add(job.op);
  }
  if (job.op == Reduction::avg) {
#pragma unroll
    for (double& total : totals) total = scalar::averaged(total, job.terms);
  }
  return Chunk<Out, length>::of_values([&](int slot) { return totals[slot]; });
}

/// Each thread combines one chunk from each rank. Without the second bound, ptxas spills to stay at 64 registers.
template <class T, class Out>
__global__ void __launch_bounds__(block_threads, 1) combine_kernel(const __grid_constant__ CombineArguments arguments) {
  const Combination& job = arguments.job;
  const std::int64_t index = global_thread_number() * combined_length<T, Out>;
  using In = Chunk<T, combined_length<T, Out>>;
  Out* out = static_cast<Out*>(job.out) + index;
  if constexpr (std::is_same_v<T, Out> && sizeof(T) < 8) {
    // One sum in float rounds to the same element as one in double, and needs no FP64.
    if (index < arguments.aligned_count && arguments.pair[0] != nullptr) {
      const auto a = In::load(static_cast<const T*>(arguments.pair[0]) + index);
      const auto b = In::load(static_cast<const T*>(arguments.pair[1]) + index);
      const auto sum = [&](int slot) { return a.template value<IeeeFloat>(slot) + b.template value<IeeeFloat>(slot); };
      return In::of_values(sum).store(out);
    }
  }
  if (index < arguments.aligned_count) {
    combine_ranks<T, Out>(job, [&](int rank) { return In::load(job.input<T>(rank) + index); }).store(out);
  } else if (index < job.count) {
    const SlotRange valid = SlotRange::of(index, job.count, combined_length<T, Out>);
    const auto load = [&](int rank) { return In::load(job.input<T>(rank) + index, 1, valid); };
    combine_ranks<T, Out>(job, load).store(out, 1, valid);
  }
}

template <class T, class Out>
void enqueue_combination(const Combination& job, cudaStream_t stream) {
  constexpr int length = combined_length<T, Out>;
  bool aligned = misalignment_of(job.out, 1) == 0;
  for (int rank = 0; rank < job.ranks; ++rank) aligned &= misalignment_of(job.input<T>(rank), 1) == 0;
  if (job.count == 0) return;
  CombineArguments arguments{job, aligned ? job.count / length * length : 0, {}};
  for (int rank = 0; job.ranks == 2 && job.op == Reduction::sum && rank < 2; ++rank)
    arguments.pair[rank] = job.input<T>(rank);
  launch(combine_kernel<T, Out>, arguments, ceil_div(job.count, block_threads * length), stream);
}

}  // namespace shardwise::detail::gpu
