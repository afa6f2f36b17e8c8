// Packs, unpacks and sums the messages of a data-parallel step on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "local.hpp"
#include "passes.hpp"

namespace shardwise::detail {

/// A device's kernels for messages. kernels/cuda/messages.cuh specialises it for `Cuda`.
template <class Device>
struct MessageKernels;

/// One peer's elements of one range, as far as they lie in one tile.
struct MessageRun {
  const MessageRange& range;
  const PeerShare& share;
  std::int64_t first;     // in the share
  std::int64_t position;  // in the message
  std::int64_t count;

  /// Only for a dense block.
  [[nodiscard]] std::byte* data(int size) const {
    return static_cast<std::byte*>(share.block) + (share.first + first) * size;
  }

  void transfer_strided(Direction direction, const Message& message, int size, void* buffer) const {
    transfer(direction, share.block, message.strides[share.strides], size, share.first + first, count, buffer);
  }
};

template <class Visit>
void for_each_run(const Message& message, int peer, std::int64_t tile, const Visit& visit) {
  const std::int64_t begin = tile * Message::tile;
  const std::int64_t end = begin + Message::tile;
  for (int i = index_at(message.ranges, message.range_count, begin);
       i < message.range_count && message.ranges[i].start < end; ++i) {
    const MessageRange& range = message.ranges[i];
    const PeerShare& share = message.shares[range.shares + peer];
    const std::int64_t position = larger(begin, range.start);
    const std::int64_t last = smaller(end, range.start + smaller(range.count, share.count - range.first));
    if (position < last)
      visit(MessageRun{range, share, range.first + position - range.start, position, last - position});
  }
}

/// Calls `work(peer, tile)` for each tile of each peer's message. Each element costs about `bytes`.
template <class Work>
void for_each_tile(const Message& message, const PeerRange& peers, std::int64_t bytes, const Cores& cores,
                   const Work& work) {
  const std::int64_t tiles = message.tiles();
  split_among(workers_for(cores, peers.count * message.length * bytes), peers.count * tiles, 1,
              [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
                for (std::int64_t i = begin; i < end; ++i) work(peers[i / tiles], i % tiles);
                finish_uncached_copies();
              });
}

SHARDWISE_COLD inline void zero_strided(const MessageRun& run, const Message& message, int size) {
  std::byte zeros[block_size * sizeof(double)] = {};
  for (std::int64_t done = 0; done < run.count; done += block_size) {
    transfer(Direction::unpack, run.share.block, message.strides[run.share.strides], size,
             run.share.first + run.first + done, smaller<std::int64_t>(block_size, run.count - done), zeros);
  }
}

[[gnu::noinline]] inline void pack_on_host(const Packing& job, int size, const Cores& cores) {
  const auto move_out = SHARDWISE_DISPATCH(copy_and_zero);
  const bool copies = job.buffers.first != nullptr;
  for_each_tile(job.message, job.peers, job.before ? 16 : 2 * size, cores, [&](int peer, std::int64_t tile) {
    for_each_run(job.message, peer, tile, [&](const MessageRun& run) {
      if (job.before) job.before(run.range.tensor, run.first, run.count);
      std::byte* packed = copies ? job.buffers.of(peer) + run.position * size : nullptr;
      const std::int64_t bytes = run.count * size;
      if (run.share.strides >= 0) {
        if (copies) run.transfer_strided(job.direction, job.message, size, packed);
        if (job.zeroes_source) zero_strided(run, job.message, size);
      } else if (!copies) {
        if (job.zeroes_source) std::memset(run.data(size), 0, bytes);
      } else if (job.zeroes_source) {
        move_out(packed, run.data(size), bytes, job.uncached);
      } else {
        const auto [to, from] =
            job.direction == Direction::pack ? std::pair(packed, run.data(size)) : std::pair(run.data(size), packed);
        job.uncached ? copy_uncached(to, from, bytes) : void(std::memcpy(to, from, bytes));
      }
    });
  });
}

using SumTermsRun = double (*)(const Summation&, std::int64_t offset, void* own, void* sums, int count);

/// `size` is that of a term's elements.
[[gnu::noinline]] inline void sum_on_host(const Summation& job, SumTermsRun sum, int size, const Cores& cores) {
  const int sum_size = larger(size, 4);
  for_each_tile(job.message, job.peers, (job.term_count + 1) * size, cores, [&](int peer, std::int64_t tile) {
    Sums measured;
    for_each_run(job.message, peer, tile, [&](const MessageRun& whole) {
      const bool packs_own = job.own_term >= 0 && whole.share.strides >= 0;
      for (std::int64_t done = 0; done < whole.count; done += block_size) {
        const MessageRun run{whole.range, whole.share, whole.first + done, whole.position + done,
                             smaller<std::int64_t>(block_size, whole.count - done)};
        alignas(64) std::byte own[block_size * sizeof(double)];
        if (packs_own) run.transfer_strided(Direction::pack, job.message, size, own);
        std::byte* out = job.messages.first != nullptr ? job.messages.of(peer) + run.position * sum_size
                                                       : static_cast<std::byte*>(run.range.sums) + run.first * sum_size;
        const double squares =
            sum(job, run.position, packs_own ? own : run.data(size), out, static_cast<int>(run.count));
        if (packs_own) run.transfer_strided(Direction::unpack, job.message, size, own);
        if (run.range.is_measured) measured.add_squares_of_floats(squares);
      }
    });
    if (job.squares != nullptr)
      job.squares[tile] = measured.peak != 0 ? bit_cast<double>(measured.peak) : measured.squares.high;
  });
}

template <>
struct MessageKernels<Cpu> {
  template <class T>
  static void pack(const Packing& job, const ExecContext& context) {
    pack_on_host(job, sizeof(T), context.cores);
  }

  template <class T>
  static void sum(const Summation& job, const ExecContext& context) {
    sum_on_host(job, SHARDWISE_DISPATCH(sum_terms_run<T>), sizeof(T), context.cores);
  }

  /// Adds up what summations have left in `squares`.
  static void total_squares(const double* squares, int count, Measurement* total, CudaStream /*stream*/) {
    const IeeeMode ieee;
    Sums sums;
    for (int i = 0; i < count; ++i) sums.add_squares_of_floats(squares[i]);
    total->counted = sums;
  }

  /// Adds a hash of a block's elements to `hash`, which is on the device.
  template <class T>
  static void add_hash(void* block, const Strides& strides, std::uint32_t* hash, CudaStream /*stream*/) {
    const Piece piece{.data = block, .count = strides.count(), .copy = {}, .type = dtype_of<T>};
    const PieceRange range{piece, strides.dense() ? nullptr : &strides, 0, piece.count};
    for (RunIterator run(range); run.next();)
      SHARDWISE_DISPATCH(squares_and_hash<T>)(*run, static_cast<std::uint32_t>(run.index()) * 2, *hash);
  }
};

}  // namespace shardwise::detail
