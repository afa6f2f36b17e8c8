// The kernels that treat each element by itself: pointwise formulas, and any work that takes an index.
#pragma once

#include <cstdint>

#include "operands.cuh"

namespace shardwise::detail::gpu {

template <class Formula>
struct MapArguments {
  Formula formula;
  Space<Formula::inputs + 1> space;
  std::int64_t chunks_per_row;
  std::int64_t chunks;
  /// This many blocks at the start have only whole chunks of dense, aligned operands.
  unsigned dense_blocks;
};

/// Each row's chunks are placed so that the target's packets are aligned.
template <class Out, int Length, class Formula>
__device__ auto place_chunk(const MapArguments<Formula>& job, std::int64_t chunk) {
  const int last = job.space.dims - 1;
  const std::int64_t row = last == 0 ? 0 : chunk / job.chunks_per_row;
  Cursor<Formula::inputs + 1> cursor{job.space};
  cursor.seek(row, last);
  const int padding = cursor.stride(0) == 1 ? misalignment_of(cursor.template address<Out>(0), sizeof(Out)) : 0;
  const std::int64_t column = (chunk - row * job.chunks_per_row) * Length - padding;
  cursor.advance(last, column);
  if (chunk < job.chunks) cursor.valid = SlotRange::of(column, job.space.extent[last], Length);
  return cursor;
}

template <class C, class Out, class Formula>
__global__ void __launch_bounds__(block_threads) map_kernel(const __grid_constant__ MapArguments<Formula> job) {
  constexpr int length = ChunkShape<Formula, Out>::length;
  constexpr int batch = ChunkShape<Formula, Out>::batch;
  const std::int64_t first = std::int64_t{blockIdx.x} * (batch * block_threads) + threadIdx.x;
  const bool dense = blockIdx.x < job.dense_blocks;
  LoadedInputs<Formula, length> inputs[batch];
  Out* targets[batch];
  SlotRange valid[batch];
  if (dense) {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const std::int64_t index = (first + i * block_threads) * length;
      inputs[i].load(DenseCursor<Formula::inputs + 1>{job.space, index});
      targets[i] = static_cast<Out*>(job.space.operand[0].data) + index;
    }
  } else {
#pragma unroll
    for (int i = 0; i < batch; ++i) {
      const auto cursor = place_chunk<Out, length>(job, first + i * block_threads);
      targets[i] = cursor.template address<Out>(0);
      valid[i] = cursor.valid;
      if (!valid[i].empty()) inputs[i].load(cursor);
    }
  }
#pragma unroll
  for (int i = 0; i < batch; ++i) {
    const auto result = Chunk<Out, length>::of_values(
        [&](int slot) { return inputs[i].template value<scalar::VectorOf<C>>(job.formula, slot); });
    if (dense) {
      result.store(targets[i]);
    } else if (!valid[i].empty()) {
      result.store(targets[i], job.space.operand[0].stride[job.space.dims - 1], valid[i]);
    }
  }
}

/// Operand 0 of the space is the target.
template <class C, class Out, class Formula>
void enqueue_map(const Formula& formula, Space<Formula::inputs + 1> space, cudaStream_t stream) {
  constexpr int length = ChunkShape<Formula, Out>::length;
  constexpr int chunks_per_block = ChunkShape<Formula, Out>::batch * block_threads;
  if (space.count() == 0) return;
  // Chunks run along the last dimension, which should be the one in which the target is dense.
  for (int dim = 0; dim < space.dims; ++dim) {
    if (space.operand[0].stride[dim] == 1 && space.extent[dim] > 1) space.move_dim(dim, space.dims - 1);
  }
  space.merge_dims();
  const int last = space.dims - 1;
  bool dense = last == 0;
  for (const Operand& operand : space.operand) dense &= operand.stride[0] == 1 && misalignment_of(operand.data, 1) == 0;
  bool rows_are_aligned = misalignment_of(space.operand[0].data, 1) == 0;
  for (int dim = 0; dim < last; ++dim) rows_are_aligned &= space.operand[0].stride[dim] % slots_in_packet<Out> == 0;
  const int most_padding = rows_are_aligned || space.operand[0].stride[last] != 1 ? 0 : slots_in_packet<Out> - 1;
  const std::int64_t chunks_per_row = ceil_div(space.extent[last] + most_padding, length);
  const std::int64_t chunks = space.count() / space.extent[last] * chunks_per_row;
  const auto dense_blocks = static_cast<unsigned>(dense ? space.count() / length / chunks_per_block : 0);
  launch(map_kernel<C, Out, Formula>,
         {.formula = formula,
          .space = space,
          .chunks_per_row = chunks_per_row,
          .chunks = chunks,
          .dense_blocks = dense_blocks},
         ceil_div(chunks, chunks_per_block), stream);
}

template <class Work>
struct EachArguments {
  Work work;
  std::int64_t count;
};

template <class Work>
__global__ void __launch_bounds__(block_threads) each_kernel(const __grid_constant__ EachArguments<Work> job) {
  if (global_thread_number() < job.count) job.work(global_thread_number());
}

template <class Work>
void enqueue_each(const Work& work, std::int64_t count, cudaStream_t stream) {
  if (count > 0) launch(each_kernel<Work>, {.work = work, .count = count}, ceil_div(count, block_threads), stream);
}

}  // namespace shardwise::detail::gpu
