// Copies and sums of indexed rows on a GPU. Each thread writes one chunk of one row.
#pragma once

#include <concepts>
#include <cstdint>

#include "../arguments/rows.hpp"
#include "map.cuh"

namespace shardwise::detail {
namespace gpu {

/// The chunk of `Length` columns that a thread has.
template <int Length>
struct RowChunk {
  std::int64_t outer, row, column;
  SlotRange valid;

  __device__ RowChunk(const RowJob& job, std::int64_t thread) {
    const std::int64_t chunks = ceil_div(job.width, Length);
    const std::int64_t line = thread / chunks;
    outer = job.outer == 1 ? 0 : line / job.count;
    row = line - outer * job.count;
    column = (thread - line * chunks) * Length;
    valid = SlotRange::of(column, job.width, Length);
  }
};

template <class Bits>
struct CopyRows {
  static constexpr int length = slots_in_packet<Bits>;
  RowJob job;

  __device__ void operator()(std::int64_t thread) const {
    const RowChunk<length> at(job, thread);
    Chunk<Bits> chunk;
    if (job.sources[at.row] >= 0)
      chunk = Chunk<Bits>::load(job.term<Bits>(at.outer, at.row, at.column), job.from.column_stride, at.valid);
    chunk.store(job.target<Bits>(at.outer, at.row, at.column), job.to.column_stride, at.valid);
  }
};

template <class T, class Out>
struct SumRows {
  static constexpr int length = larger(slots_in_packet<T>, slots_in_packet<Out>);
  RowJob job;

  __device__ void operator()(std::int64_t thread) const {
    using C = ComputeType<T, Out>;
    using V = scalar::VectorOf<C>;
    const RowChunk<length> at(job, thread);
    Out* out = job.target<Out>(at.outer, at.row, at.column);
    Chunk<Out, length> before;
    if (job.accumulate) before = Chunk<Out, length>::load(out, job.to.column_stride, at.valid);
    V totals[length];
#pragma unroll
    for (int slot = 0; slot < length; ++slot) totals[slot] = before.template value<V>(slot);
#pragma unroll 1
    for (std::int64_t j = job.first_term(at.row), end = job.first_term(at.row + 1); j < end; ++j) {
      const auto term = Chunk<T, length>::load(job.term<T>(at.outer, j, at.column), job.from.column_stride, at.valid);
      const V factor{job.factors != nullptr ? static_cast<const C*>(job.factors)[j] : 1};
#pragma unroll
      for (int slot = 0; slot < length; ++slot)
        totals[slot] = totals[slot] + scalar::rounded_product(term.template value<V>(slot), factor);
    }
    Chunk<Out, length>::of_values([&](int slot) { return totals[slot]; }).store(out, job.to.column_stride, at.valid);
  }
};

template <class Work>
void enqueue_rows(const RowJob& job, cudaStream_t stream) {
  enqueue_each(Work{job}, job.outer * job.count * ceil_div(job.width, Work::length), stream);
}

}  // namespace gpu

template <std::same_as<Cuda> Device>
struct RowKernels<Device> {
  template <class T>
  static void copy(const RowJob& job, const ExecContext& context) {
    gpu::enqueue_rows<gpu::CopyRows<BitsOf<T>>>(job, context.stream);
  }

  template <class T, class Out>
  static void sum(const RowJob& job, const ExecContext& context) {
    gpu::enqueue_rows<gpu::SumRows<T, Out>>(job, context.stream);
  }
};

}  // namespace shardwise::detail
