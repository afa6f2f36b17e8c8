// The tensor math's local operations on a GPU. They are only enqueued, unless they return a number.
#pragma once

#include <cstddef>
#include <cstdint>

#include "../../core/storage.hpp"
#include "formulas.hpp"
#include "launch.cuh"
#include "update.hpp"

namespace shardwise::detail {
namespace gpu {

inline int blocks_for(std::int64_t threads) {
  return static_cast<int>(smaller<std::int64_t>(ceil_div(threads, block_threads), 1 << 16));
}

template <class Work>
void for_each(std::int64_t count, const Work& work, cudaStream_t stream) {
  if (count > 0) launch(EachKernel<Work>{{}, work, count}, blocks_for(count), stream);
}

inline void transfer(Direction direction, void* block, const Strides& strides, int size, std::int64_t first,
                     std::int64_t count, void* buffer, cudaStream_t stream) {
  if (strides.dense()) {
    void* at = static_cast<std::byte*>(block) + first * size;
    const bool packs = direction == Direction::pack;
    return copy_async(packs ? buffer : at, packs ? at : buffer, count * size, stream);
  }
  const auto as = [&]<class Bits>(Bits* typed) {
    for_each(count, TransferOne<Bits>{direction, typed, strides, first, static_cast<Bits*>(buffer)}, stream);
  };
  if (size == 2) as(static_cast<std::uint16_t*>(block));
  if (size == 4) as(static_cast<std::uint32_t*>(block));
  if (size == 8) as(static_cast<std::uint64_t*>(block));
}

struct AsItIs {
  SHARDWISE_HD double operator()(double total) const { return total; }
};

}  // namespace gpu

template <>
struct Local<Cuda> {
  /// From the stream's pool, to which it returns in stream order.
  static Storage allocate(std::size_t bytes, CudaStream stream) {
    void* memory = nullptr;
    if (bytes > 0) SHARDWISE_CUDA(cudaMallocAsync, &memory, bytes, stream);
    return {memory, {[](void* data, const Release& self) { cudaFreeAsync(data, self.stream); }, stream}};
  }

  static Storage allocate_pinned(std::size_t bytes, CudaStream /*stream*/) {
    return {detail::allocate_pinned<std::byte>(larger<std::size_t>(bytes, 1)).release(),
            {[](void* data, const Release& /*self*/) { cudaFreeHost(data); }}};
  }

  static Storage make_stream() {
    return {detail::make_stream().release(),
            {[](void* stream, const Release& /*self*/) { cudaStreamDestroy(static_cast<cudaStream_t>(stream)); }}};
  }

  /// Enqueues one update of a list of parameters, which is in device memory.
  template <class Kind>
  static void update(const UpdateList& list, const UpdateSettings& settings, CudaStream stream) {
    gpu::launch(gpu::UpdateKernel<Kind>{{}, list, settings},
                static_cast<int>(smaller<std::int64_t>(list.tiles, std::int64_t{4} * gpu::max_blocks)), stream);
  }

  static void zero(void* data, std::size_t bytes, CudaStream stream) {
    if (bytes > 0) SHARDWISE_CUDA(cudaMemsetAsync, data, 0, bytes, stream);
  }

  static void order(CudaStream leader, CudaStream follower) {
    if (leader != follower) order_streams(leader, follower, make_event());
  }

  static constexpr auto transfer = gpu::transfer;

  template <class T, class Out>
  static void combine(const Combination& job, const Venue& venue) {
    gpu::for_each(job.count, gpu::CombineOne<T, Out>{job}, venue.stream);
  }

  template <class C, class Out, class Formula>
  static void map(const Formula& formula, Space<Formula::inputs + 1>& space, const Venue& venue) {
    const std::int64_t count = space.count();
    if (count == 0) return;
    space.merge_dims();
    gpu::launch(gpu::MapKernel<C, Out, Formula>{{}, formula, space, count},
                gpu::blocks_for(ceil_div(count, gpu::elements_per_thread)), venue.stream);
  }

  /// `total` is written in stream order; the caller waits.
  template <class C, class Op, class Formula>
  static void reduce(const Formula& formula, Space<Formula::inputs + 1>& space, const Venue& venue, double* total) {
    const std::int64_t count = space.count();
    if (count > 0) space.merge_dims();
    constexpr std::int64_t most_parts = 4096;
    const std::int64_t length = ceil_div(larger<std::int64_t>(1, ceil_div(count, most_parts)), 1024) * 1024;
    const std::int64_t parts = larger<std::int64_t>(1, ceil_div(count, length));
    const Storage partials = allocate(parts * sizeof(double), venue.stream);
    reduce_rows<C, Op>(formula, space, parts, length, count, gpu::block_threads, gpu::AsItIs{},
                       static_cast<double*>(partials.get()), venue);
    const Space<2> dense{1, {parts}, {{}, {partials.get(), 0, sizeof(double), {1}}}};
    reduce_rows<double, Op>(Input<double>{}, dense, 1, parts, parts, gpu::block_threads, gpu::AsItIs{}, total, venue);
  }

  template <class C, class Op, class Out, class Formula, class Finish>
  static void reduce_last(const Formula& formula, Space<Formula::inputs + 1>& space, Finish finish, Out* out,
                          const Venue& venue) {
    const std::int64_t length = space.extent[space.dims - 1];
    std::int64_t rows = 1;
    for (int dim = 0; dim + 1 < space.dims; ++dim) rows *= space.extent[dim];
    // Where neighbouring rows lie side by side, few threads share a row, so that a warp reads whole sectors.
    const int most_lanes = space.operand[1].stride[space.dims - 1] > 1 && rows >= 1024 ? 4 : gpu::block_threads;
    const int lanes =
        smaller(most_lanes, 1 << top_bit(larger<std::int64_t>(1, smaller<std::int64_t>(length / 4, 1024))));
    if (rows * length > 0) space.merge_dims();
    if (rows > 0) reduce_rows<C, Op>(formula, space, rows, length, rows * length, lanes, finish, out, venue);
  }

  template <class Work>
  static void for_each(std::int64_t count, std::int64_t /*bytes*/, const Work& work, const Venue& venue) {
    gpu::for_each(count, work, venue.stream);
  }

  /// In either direction. A pageable source has been read by the time that it returns.
  static void enqueue_copy(void* to, const void* from, std::size_t bytes, CudaStream stream) {
    copy_async(to, from, bytes, stream);
  }

  static void copy_with_host(void* to, const void* from, std::size_t bytes, CudaStream stream) {
    copy_async(to, from, bytes, stream);
    SHARDWISE_CUDA(cudaStreamSynchronize, stream);
  }

 private:
  template <class C, class Op, class Out, class Formula, class Finish>
  static void reduce_rows(const Formula& formula, const Space<Formula::inputs + 1>& space, std::int64_t rows,
                          std::int64_t length, std::int64_t count, int lanes, Finish finish, Out* out,
                          const Venue& venue) {
    gpu::launch(gpu::ReduceKernel<C, Op, Out, Formula, Finish>{formula, space, rows, length, count, lanes, finish, out},
                static_cast<int>(ceil_div(rows, gpu::block_threads / lanes)), venue.stream);
  }
};

}  // namespace shardwise::detail
