// Packs, unpacks and sums the messages of a data-parallel step on a GPU.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include "../cpu/messages.hpp"
#include "block_total.cuh"
#include "chunk.cuh"

namespace shardwise::detail {
namespace gpu {

/// A thread's next few elements of a message, which all belong to one range.
struct MessageChunk {
  const MessageRange& range;
  Block block;
  std::int64_t in_block;
  std::int64_t in_share;
  std::int64_t position;  // in the message
  SlotRange valid;
};

/// Each block takes one tile of one peer's message. Calls `visit(peer, chunk)` for this thread's chunks of it.
template <class T, class Visit>
__device__ void for_each_chunk(const Message& message, const PeerRange& peers, bool reads_tensors, Visit visit) {
  constexpr int slots = slots_in_packet<T>;
  static_assert(MessageRange::alignment % slots == 0);
  const auto tiles = static_cast<unsigned>(message.tiles());
  const int peer = peers[blockIdx.x / tiles];
  const std::int64_t begin = std::int64_t{blockIdx.x % tiles} * Message::tile;
  const std::int64_t end = smaller(begin + Message::tile, message.length);
  std::int64_t position = begin + thread_number() * slots;
  while (position < end) {
    const int index = index_at(message.ranges, message.range_count, position);
    const MessageRange range = message.ranges[index];
    const PeerShare share = message.shares[range.shares + peer];
    const Block block{share.block, share.strides >= 0 ? message.strides + share.strides : nullptr};
    const std::int64_t count = smaller(range.count, share.count - range.first);
    const std::int64_t next = index + 1 < message.range_count ? smaller(end, message.ranges[index + 1].start) : end;
    // A thread has only one chunk in flight, so it first asks for all those that it will read.
#pragma unroll 1
    for (std::int64_t offset = position - range.start;
         reads_tensors && block.strides == nullptr && offset < smaller(count, next - range.start);
         offset += block_threads * slots)
      asm volatile("prefetch.global.L2 [%0];"
                   :
                   : "l"(static_cast<T*>(block.data) + share.first + range.first + offset));
#pragma unroll 1
    for (; position < next; position += block_threads * slots) {
      const std::int64_t offset = position - range.start;
      if (offset >= count) continue;
      visit(peer, MessageChunk{range, block, share.first + range.first + offset, range.first + offset, position,
                               SlotRange::of(offset, count, slots)});
    }
  }
}

template <class Bits>
__global__ void __launch_bounds__(block_threads, 1) pack_kernel(const __grid_constant__ Packing job) {
  if (job.skipped != nullptr && *job.skipped) return;
  const bool reads = job.direction == Direction::pack && job.buffers.first != nullptr;
  for_each_chunk<Bits>(job.message, job.peers, reads, [&](int peer, const MessageChunk& at) {
    std::byte* packed = job.buffers.of(peer) + at.position * sizeof(Bits);
    if (job.direction == Direction::unpack) return Chunk<Bits>::load(packed).store(at.block, at.in_block, at.valid);
    if (job.buffers.first != nullptr) Chunk<Bits>::load(at.block, at.in_block, at.valid).store(packed);
    if (job.zeroes_source) Chunk<Bits>{}.store(at.block, at.in_block, at.valid);
  });
}

template <class T>
__global__ void __launch_bounds__(block_threads, 1) sum_kernel(const __grid_constant__ Summation job) {
  constexpr int slots = slots_in_packet<T>;
  using Real = scalar::VectorOf<ComputeType<T>>;
  using Out = Chunk<ComputeType<T>, slots>;
  const bool averages = job.divisor != 1;
  const bool accumulates = job.accumulates != nullptr && *job.accumulates;
  const Real divisor = scalar::splat_variable<Real>(job.divisor);
  double squares = 0;
  for_each_chunk<T>(job.message, job.peers, job.own_term >= 0, [&](int peer, const MessageChunk& at) {
    auto* out = job.messages.first != nullptr ? reinterpret_cast<ComputeType<T>*>(job.messages.of(peer)) + at.position
                                              : static_cast<ComputeType<T>*>(at.range.sums) + at.in_share;
    const Chunk<T> own = job.own_term >= 0 ? Chunk<T>::load(at.block, at.in_block, at.valid) : Chunk<T>{};
    const auto load = [&](int term) {
      return term == job.own_term ? own : Chunk<T>::load(job.terms.of(term) + at.position * sizeof(T));
    };
    Chunk<T> next = load(0);
    const Out earlier = accumulates ? Out::load(out, 1, at.valid) : Out{};
    scalar::RoundSum<Real> sums[slots];
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) sums[slot].start(earlier.template value<Real>(slot), averages);
#pragma unroll 1
    for (int term = 1; term <= job.term_count; ++term) {
      const Chunk<T> chunk = next;
      if (term < job.term_count) next = load(term);
#pragma unroll
      for (int slot = 0; slot < slots; ++slot) sums[slot].add(chunk.template value<Real>(slot));
    }
    const Out result = Out::of_values([&](int slot) { return sums[slot].result(divisor, averages); });
    result.store(out, 1, at.valid);
    if (job.own_term >= 0) Chunk<T>{}.store(at.block, at.in_block, at.valid);
    if (!at.range.is_measured) return;
#pragma unroll
    for (int slot = 0; slot < slots; ++slot) {
      const auto value = result.template value<double>(slot);
      if (slot < at.valid.end) squares += value * value;
    }
  });
  if (job.squares == nullptr) return;
  squares = group_total(squares, 1, block_threads, [](double& total, double next) { total += next; });
  if (thread_number() == 0) job.squares[blockIdx.x] = squares;
}

struct TotalSquaresArguments {
  const double* squares;
  int count;
  Measurement* total;
};

/// One block runs it.
template <class = void>
__global__ void __launch_bounds__(block_threads)
    total_squares_kernel(const __grid_constant__ TotalSquaresArguments job) {
  // Sixteen loads are in flight at a time, and their plain sum stays far within a GPU's tolerance.
  constexpr int batch = 16;
  Sums sums;
#pragma unroll 1
  for (int first = thread_number(); first < job.count; first += batch * block_threads) {
    double sum = 0;
#pragma unroll
    for (int i = 0; i < batch; ++i)
      sum += first + i * block_threads < job.count ? job.squares[first + i * block_threads] : 0;
    sums.add_squares_of_floats(sum);
  }
  sums = group_total(sums, 1, block_threads, [](Sums& total, const Sums& next) { total.add(next, 2); });
  if (thread_number() == 0) job.total->counted = sums;
}

struct HashArguments {
  void* block;
  Strides strides;
  std::uint32_t* hash;
};

template <class Bits>
__global__ void __launch_bounds__(block_threads) hash_kernel(const __grid_constant__ HashArguments job) {
  std::uint64_t hash = 0;
  const std::int64_t count = job.strides.count();
#pragma unroll 1
  for (std::int64_t i = global_thread_number(); i < count; i += std::int64_t{gridDim.x} * block_threads)
    hash += hash_of(i, static_cast<const Bits*>(job.block)[job.strides.offset_of(i)]);
  hash = group_total(hash, 1, block_threads, [](std::uint64_t& total, std::uint64_t next) { total += next; });
  if (thread_number() == 0) atomicAdd(job.hash, static_cast<unsigned>(hash));
}

}  // namespace gpu

/// This is a template, so that a file compiles only the kernels of the members that it uses.
template <std::same_as<Cuda> Device>
struct MessageKernels<Device> {
  template <class T>
  static void pack(const Packing& job, const ExecContext& context) {
    gpu::launch(gpu::pack_kernel<BitsOf<T>>, job, job.peers.count * job.message.tiles(), context.stream);
  }

  template <class T>
  static void sum(const Summation& job, const ExecContext& context) {
    gpu::launch(gpu::sum_kernel<T>, job, job.peers.count * job.message.tiles(), context.stream);
  }

  static void total_squares(const double* squares, int count, Measurement* total, CudaStream stream) {
    gpu::launch(gpu::total_squares_kernel<std::void_t<Device>>, {squares, count, total}, 1, stream);
  }

  template <class T>
  static void add_hash(void* block, const Strides& strides, std::uint32_t* hash, CudaStream stream) {
    gpu::launch(gpu::hash_kernel<BitsOf<T>>, {block, strides, hash},
                smaller<std::int64_t>(ceil_div(strides.count(), Message::tile), gpu::max_blocks), stream);
  }
};

}  // namespace shardwise::detail
