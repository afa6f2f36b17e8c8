// The kernels of a move between ranks: packing strided blocks, and combining the ranks' values.
#pragma once

#include <cstddef>
#include <cstdint>

#include "chunk.cuh"

namespace shardwise::detail::gpu {

struct TransferArguments {
  Direction direction;
  void* block;
  Strides strides;
  std::int64_t first;
  std::int64_t count;
  void* buffer;
};

template <class Bits>
__global__ void __launch_bounds__(block_threads) transfer_kernel(const __grid_constant__ TransferArguments job) {
  // Chunks are placed so that the buffer's packets are aligned.
  const std::int64_t index = global_thread_number() * slots_in_packet<Bits> - misalignment_of(job.buffer, sizeof(Bits));
  if (index >= job.count) return;
  const SlotRange valid = SlotRange::of(index, job.count, slots_in_packet<Bits>);
  const Block block{job.block, &job.strides};
  Bits* packed = static_cast<Bits*>(job.buffer) + index;
  if (job.direction == Direction::pack) {
    Chunk<Bits>::load(block, job.first + index, valid).store(packed, 1, valid);
  } else {
    Chunk<Bits>::load(packed, 1, valid).store(block, job.first + index, valid);
  }
}

/// Copies elements [first, first + count) of a block, in row-major order, to or from a dense buffer.
template <class Bits>
void enqueue_transfer(const TransferArguments& job, cudaStream_t stream) {
  if (job.strides.dense()) {
    void* at = static_cast<Bits*>(job.block) + job.first;
    const bool packs = job.direction == Direction::pack;
    return copy_async(packs ? job.buffer : at, packs ? at : job.buffer, job.count * sizeof(Bits), stream);
  }
  const std::int64_t slots = job.count + misalignment_of(job.buffer, sizeof(Bits));
  if (job.count > 0) launch(transfer_kernel<Bits>, job, ceil_div(slots, block_threads * slots_in_packet<Bits>), stream);
}

/// Each thread combines one packet from each rank.
template <class T, class Out>
__global__ void __launch_bounds__(block_threads) combine_kernel(const __grid_constant__ Combination job) {
  constexpr int length = slots_in_packet<T>;
  const std::int64_t index = global_thread_number() * length;
  if (index >= job.count) return;
  const SlotRange valid = SlotRange::of(index, job.count, length);
  const auto load = [&](int rank) { return Chunk<T>::load(job.input<T>(rank) + index, 1, valid); };
  double totals[length];
  Chunk<T> chunk = load(0);
  Chunk<T> next = job.ranks > 1 ? load(1) : chunk;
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
    for (double& total : totals) total = scalar::averaged(total, job.ranks);
  }
  Chunk<Out, length>::of_values([&](int slot) {
    return totals[slot];
  }).store(static_cast<Out*>(job.out) + index, 1, valid);
}

}  // namespace shardwise::detail::gpu
