// The tensor math's local operations on a GPU. They are only enqueued, unless they return a number.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "../../core/cuda_pool.hpp"
#include "map.cuh"
#include "move.cuh"
#include "reduce.cuh"
#include "rows.cuh"
#include "update.cuh"

namespace shardwise::detail {

/// This is a template, so that a file compiles only the kernels of the members that it uses.
template <std::same_as<Cuda> Device>
struct Local<Device> {
  static Storage allocate(std::size_t bytes, CudaStream stream) { return allocate_from_pool(bytes, stream); }

  /// Device memory that belongs to no stream or graph, so that any replay of a graph may use it.
  static Storage allocate_lasting(std::size_t bytes) {
    return {allocate_on_gpu<std::byte>(bytes).release(),
            {[](void* data, const Release& /*self*/) { ReleaseWith<cudaFree>{}(data); }}};
  }

  static Storage allocate_pinned(std::size_t bytes, CudaStream /*stream*/) {
    return {detail::allocate_pinned<std::byte>(larger<std::size_t>(bytes, 1)).release(),
            {[](void* data, const Release& /*self*/) { ReleaseWith<cudaFreeHost>{}(data); }}};
  }

  static Storage make_stream() {
    return {detail::make_stream().release(),
            {[](void* stream, const Release& /*self*/) { cudaStreamDestroy(static_cast<cudaStream_t>(stream)); }}};
  }

  static Storage make_event() {
    return {detail::make_event().release(),
            {[](void* event, const Release& /*self*/) { cudaEventDestroy(static_cast<cudaEvent_t>(event)); }}};
  }

  // Under capture, these two act at each replay if `each_replay`, and otherwise only order the graph's own nodes.

  static void record(void* event, CudaStream stream, bool each_replay) {
    SHARDWISE_CUDA(cudaEventRecordWithFlags, static_cast<cudaEvent_t>(event), stream,
                   each_replay ? cudaEventRecordExternal : cudaEventRecordDefault);
  }

  static void await(void* event, CudaStream stream, bool each_replay) {
    SHARDWISE_CUDA(cudaStreamWaitEvent, stream, static_cast<cudaEvent_t>(event),
                   each_replay ? cudaEventWaitExternal : cudaEventWaitDefault);
  }

  static bool is_capturing(CudaStream stream) { return detail::is_capturing(stream); }

  /// How many blocks an update of this kind is spread over.
  template <class Kind>
  static int update_blocks() {
    return gpu::resident_blocks(gpu::update_kernel<Kind>);
  }

  /// Enqueues one update. The list is in device memory. So is `live`, which replaces `settings` unless it is null.
  template <class Kind>
  static void update(const UpdateList& list, const UpdateSettings& settings, const UpdateSettings* live, int blocks,
                     CudaStream stream) {
    gpu::launch(gpu::update_kernel<Kind>, {.list = list, .settings = settings, .live = live},
                smaller<std::int64_t>(list.tiles, blocks), stream);
  }

  static void zero(void* data, std::size_t bytes, CudaStream stream) {
    if (bytes > 0) SHARDWISE_CUDA(cudaMemsetAsync, data, 0, bytes, stream);
  }

  static void order(CudaStream leader, CudaStream follower) {
    if (leader != follower) order_streams(leader, follower, detail::make_event());
  }

  template <class T>
  static void transfer_as(const Transfer& job, CudaStream stream) {
    gpu::enqueue_transfer<BitsOf<T>>(job, stream);
  }

  template <class T, class Out>
  static void combine(const Combination& job, const ExecContext& context) {
    gpu::enqueue_combination<T, Out>(job, context.stream);
  }

  template <class C, class Out, class Formula>
  static void map(const Formula& formula, Space<Formula::inputs + 1>& space, const ExecContext& context) {
    gpu::enqueue_map<C, Out>(formula, space, context.stream);
  }

  /// `total` is written in stream order; the caller waits.
  template <class C, class Op, class Formula>
  static void reduce(const Formula& formula, Space<Formula::inputs + 1>& space, const ExecContext& context,
                     double* total) {
    gpu::enqueue_reduction<C, Op, double, Formula, gpu::Unchanged>(formula, space, true, {.out = total, .finish = {}},
                                                                   context.stream);
  }

  template <class C, class Op, class Out, class Formula, class Finish>
  static void reduce_last(const Formula& formula, Space<Formula::inputs + 1>& space, Finish finish, Out* out,
                          const ExecContext& context) {
    for (int dim = 0; dim + 1 < space.dims; ++dim) {
      if (space.extent[dim] == 0) return;
    }
    gpu::enqueue_reduction<C, Op, Out, Formula, Finish>(formula, space, false, {.out = out, .finish = finish},
                                                        context.stream);
  }

  template <class Work>
  static void for_each(std::int64_t count, std::int64_t /*bytes*/, const Work& work, const ExecContext& context) {
    gpu::enqueue_each(work, count, context.stream);
  }

  /// Copies to or from the device. Outside a capture, a pageable source has been read by the time that it returns.
  static void enqueue_copy(void* to, const void* from, std::size_t bytes, CudaStream stream) {
    copy_async(to, from, bytes, stream);
  }

  static void copy_with_host(void* to, const void* from, std::size_t bytes, CudaStream stream) {
    if (is_capturing(stream)) refuse_blocking_under_capture();
    copy_async(to, from, bytes, stream);
    wait(stream);
  }

  static void wait(CudaStream stream) { SHARDWISE_CUDA(cudaStreamSynchronize, stream); }
};

}  // namespace shardwise::detail
