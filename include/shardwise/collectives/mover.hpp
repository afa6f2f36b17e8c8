// Moves and reduces blocks of tensors between ranks, in rounds through bounded scratch. Written once for both devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "../agreement/tensor_list.hpp"
#include "../comm/mesh_state.hpp"
#include "../math/operands.hpp"
#include "blocks.hpp"

namespace shardwise::detail {

/// What moving needs of a device, for one element type.
struct MoveKernels {
  Storage (*allocate)(std::size_t, CudaStream);
  Storage (*allocate_lasting)(std::size_t);
  bool (*is_capturing)(CudaStream);
  void (*zero)(void*, std::size_t, CudaStream);
  void (*transfer)(const Transfer&, CudaStream);
  void (*order)(CudaStream, CudaStream);
  void (*combine)(const Combination&, const ExecContext&);  // null if nothing is reduced
  int size;
  bool on_cuda;

  template <class Device, class T, class Reduced = void>
  static MoveKernels of() {
    using L = Local<Device>;
    MoveKernels kernels{L::allocate,
                        L::allocate_lasting,
                        L::is_capturing,
                        L::zero,
                        L::template transfer_as<T>,
                        L::order,
                        nullptr,
                        sizeof(T),
                        std::is_same_v<Device, Cuda>};
    if constexpr (!std::is_void_v<Reduced>) kernels.combine = L::template combine<T, Reduced>;
    return kernels;
  }
};

/// Memory that a mesh keeps for moving one device's data.
class MoveScratch {
 public:
  Array<Send> sends;
  Array<Receive> receives;

  /// A graph keeps the address that it captured, so graphs have memory of their own, which lasts as long as the mesh.
  std::byte* reserve(std::size_t bytes, const MoveKernels& kernels, CudaStream stream) {
    if (kernels.is_capturing(stream)) {
      if (bytes > graph_bytes_) {
        const std::size_t rounded = std::size_t{2} << top_bit(bytes - 1);  // so that few sizes pile up
        for_graphs_.push_back(kernels.allocate_lasting(rounded));
        graph_bytes_ = rounded;
      }
      return static_cast<std::byte*>(for_graphs_.back().get());
    }
    if (bytes > bytes_) {
      bytes_ = 0;
      memory_.reset();
      memory_ = kernels.allocate(bytes, stream);
      bytes_ = bytes;
    }
    return static_cast<std::byte*>(memory_.get());
  }

 private:
  Storage memory_;
  std::size_t bytes_ = 0;
  std::vector<Storage> for_graphs_;
  std::size_t graph_bytes_ = 0;
};

/// Takes reduced values as doubles, in place of a destination.
struct Sink {
  void (*take)(void* context, double* values, std::int64_t count) = nullptr;
  void* context = nullptr;
};

/// All moves of one call start on one grid and have one element type and one `Op`. They may end on a reshape of it.
class Mover {
 public:
  Mover(Channel& channel, const MoveKernels& kernels, MoveScratch& scratch, std::size_t limit, ExecContext context,
        Sink sink = {})
      : channel_(channel), kernels_(kernels), scratch_(scratch), limit_(limit), context_(context), sink_(sink) {}

  /// Small tensors travel together. Batches depend only on what all peers know, so both ends cut messages alike.
  void run(std::span<const Move> moves, const Leg& leg) {
    if (moves.empty()) return;
    grid_ = &moves[0].from->grid;
    leg_ = leg;
    peers_ = ranks_along(*grid_, leg.peers | leg.reduced);
    const auto fitting =
        static_cast<std::int64_t>(smaller(limit_ / bytes_each(), channel_.round_bytes() / kernels_.size));
    const std::int64_t most = larger(aligned_length, fitting / aligned_length * aligned_length);
    for (std::size_t first = 0, last = 0; first < moves.size(); first = last) {
      std::int64_t total = longest_message(moves[last++]);
      for (; last < moves.size() && total + longest_message(moves[last]) <= most; ++last)
        total += longest_message(moves[last]);
      batch_ = moves.subspan(first, last - first);
      chunk_ = smaller(ceil_div(total, aligned_length) * aligned_length, most);
      if (chunk_ == 0) continue;
      memory_ = nullptr;
      for (round_ = 0; exchange(); ++round_) deliver();
    }
  }

  void clear(const ViewData& view) {
    if (view.count > 0) clear(view.memory.data, view.local);
  }

  /// Zeroes the elements of `whole` that lie outside `part`, which is a block of it.
  void clear_around(const ViewData& whole, const ViewData& part) {
    if (part.count == whole.count) return;
    if (part.count == 0) return clear(whole);
    Box left = whole.block_at(whole.grid.coord);
    const auto clear_slab = [&](int dim, std::int64_t begin, std::int64_t end) {
      Box slab = left;
      slab.offset[dim] = begin;
      slab.extent[dim] = end - begin;
      if (const Spot spot(whole, slab); begin < end) clear(spot.data, spot.strides);
    };
    for (int dim = 0; dim < left.dims; ++dim) {
      clear_slab(dim, left.offset[dim], part.offset[dim]);
      clear_slab(dim, part.offset[dim] + part.local.extent[dim], left.offset[dim] + left.extent[dim]);
      left.offset[dim] = part.offset[dim];
      left.extent[dim] = part.local.extent[dim];
    }
  }

 private:
  /// Rounds are multiples of this many elements, and so of 16 bytes. NCCL copies a misaligned buffer byte by byte.
  static constexpr std::int64_t aligned_length = 8;

  void clear(void* data, const Strides& block) {
    const Strides strides = block.in_memory_order();
    const std::int64_t count = strides.count();
    if (strides.dense()) return kernels_.zero(data, count * kernels_.size, context_.stream);
    constexpr std::int64_t length = 1 << 14;
    std::byte* zeros = scratch_.reserve(length * kernels_.size, kernels_, context_.stream);
    kernels_.zero(zeros, length * kernels_.size, context_.stream);
    for (std::int64_t first = 0; first < count; first += length)
      kernels_.transfer({Direction::unpack, data, strides, first, smaller(length, count - first), zeros},
                        context_.stream);
  }

  // The first rank along each axis has the largest block.
  [[nodiscard]] std::int64_t longest_message(const Move& move) const {
    const Box from = move.from->block_at({});
    const Box to = move.to->block_at({});
    std::int64_t count = 1;
    for (int dim = 0; dim < from.dims; ++dim) count *= smaller(from.extent[dim], to.extent[dim]);
    return count;
  }

  // Scratch holds one run of doubles, then an inbox and an outbox for each peer. It is reserved on first use,
  // since dense blocks that are not reduced travel without it.
  [[nodiscard]] std::size_t bytes_each() const { return std::size_t{2} * peers_ * kernels_.size + sizeof(double); }
  [[nodiscard]] std::size_t pitch() const { return static_cast<std::size_t>(chunk_) * kernels_.size; }
  std::byte* inbox(int peer) { return spare() + chunk_ * sizeof(double) + peer * pitch(); }
  std::byte* outbox(int peer) { return inbox(peers_ + peer); }

  std::byte* spare() {
    if (memory_ == nullptr) memory_ = scratch_.reserve(chunk_ * bytes_each(), kernels_, context_.stream);
    return memory_;
  }

  [[nodiscard]] Parcel parcel(const Move& move, const Coords& sender_at, int sender, const Coords& receiver_at,
                              int receiver) const {
    Parcel parcel{held_by(*move.from, leg_.from, sender_at, sender)};
    const Box wanted =
        held_by(*move.to, leg_.to, move.to->grid == *grid_ ? receiver_at : move.to->grid.coords_of(receiver), receiver);
    std::int64_t total = 1;
    for (int dim = 0; dim < wanted.dims; ++dim) {
      const std::int64_t end =
          smaller(parcel.box.offset[dim] + parcel.box.extent[dim], wanted.offset[dim] + wanted.extent[dim]);
      parcel.box.offset[dim] = larger(parcel.box.offset[dim], wanted.offset[dim]);
      total *= parcel.box.extent[dim] = larger<std::int64_t>(0, end - parcel.box.offset[dim]);
    }
    parcel.first = smaller(total, round_ * chunk_);
    parcel.count = smaller(chunk_, total - parcel.first);
    return parcel;
  }

  [[nodiscard]] Parcel incoming(const Move& move, const Peer& peer) const {
    return parcel(move, peer.at, peer.rank, grid_->coord, grid_->rank);
  }

  /// Where a parcel lies in a tensor, or null if it is not dense there.
  [[nodiscard]] std::byte* dense_place(const Spot& spot, const Parcel& parcel) const {
    return spot.dense() ? spot.data + parcel.first * kernels_.size : nullptr;
  }

  /// Where a parcel is sent from or received into without scratch, or null.
  [[nodiscard]] std::byte* direct_place(const Spot& spot, const Parcel& parcel) const {
    return batch_.size() == 1 ? dense_place(spot, parcel) : nullptr;
  }

  std::byte* pack(const Spot& spot, const Parcel& parcel, std::byte* buffer) const {
    if (spot.data == nullptr) kernels_.zero(buffer, parcel.count * kernels_.size, context_.stream);
    if (spot.data != nullptr) copy(Direction::pack, spot, parcel, buffer);
    return buffer;
  }

  void copy(Direction direction, const Spot& spot, const Parcel& parcel, std::byte* buffer) const {
    kernels_.transfer({direction, spot.data, spot.strides, parcel.first, parcel.count, buffer}, context_.stream);
  }

  /// Returns whether this rank had anything to send, receive or keep in this round.
  bool exchange() {
    scratch_.sends.clear();
    scratch_.receives.clear();
    bool keeps = false;
    for (int number = 0; number < peers_; ++number) {
      const Peer peer(*grid_, leg_, number);
      Send send{peer.rank, nullptr, 0};
      Receive receive{peer.rank, nullptr, 0};
      for (const Move& move : batch_) {
        const Parcel in = incoming(move, peer);
        receive.bytes += in.count * kernels_.size;
        if (peer.rank == grid_->rank) continue;
        if (in.count > 0 && leg_.reduced == 0) receive.data = direct_place({*move.to, in.box}, in);
        const Parcel out = parcel(move, grid_->coord, grid_->rank, peer.at, peer.rank);
        if (out.count == 0) continue;
        const Spot source(*move.from, out.box);
        send.data = direct_place(source, out);
        if (send.data == nullptr) pack(source, out, outbox(number) + send.bytes);
        send.bytes += out.count * kernels_.size;
      }
      keeps |= receive.bytes > 0;
      if (send.bytes > 0 && send.data == nullptr) send.data = outbox(number);
      if (send.bytes > 0) scratch_.sends.push_back(send);
      if (receive.bytes == 0 || peer.rank == grid_->rank) continue;
      if (receive.data == nullptr) receive.data = inbox(number);
      scratch_.receives.push_back(receive);
    }
    channel_.exchange(scratch_.sends, scratch_.receives);
    return keeps || !scratch_.sends.empty();
  }

  void deliver() {
    const int group = ranks_along(*grid_, leg_.reduced);
    const int own =
        index_along(*grid_, leg_.peers, grid_->coord) * group + index_along(*grid_, leg_.reduced, grid_->coord);
    for (int first = 0; first < peers_; first += group) {
      const Peer peer(*grid_, leg_, first);
      const int own_rank = own >= first && own < first + group ? own - first : -1;
      std::int64_t done = 0;
      for (const Move& move : batch_) {
        const Parcel in = incoming(move, peer);
        if (in.count == 0) continue;
        const Arrival arrival{move, in, first, own_rank, done};
        leg_.reduced != 0 ? reduce(arrival, group) : place(arrival);
        done += in.count;
      }
      if (sink_.take != nullptr && done > 0) sink_.take(sink_.context, reinterpret_cast<double*>(spare()), done);
    }
  }

  /// One tensor's parcel from a peer, or from each of a group of peers whose values are reduced together.
  struct Arrival {
    const Move& move;
    const Parcel& parcel;
    int first_peer;
    int own_rank;         // in the group; -1 if this rank is not in it
    std::int64_t offset;  // in elements, in each of their messages
  };

  std::byte* in_inbox(const Arrival& arrival, int rank = 0) {
    return inbox(arrival.first_peer + rank) + arrival.offset * kernels_.size;
  }

  /// This rank's own part of an arrival, as dense elements.
  std::byte* own_part(const Arrival& arrival, std::byte* buffer) {
    const Spot source(*arrival.move.from, arrival.parcel.box);
    if (source.dense()) return dense_place(source, arrival.parcel);
    return pack(source, arrival.parcel, buffer != nullptr ? buffer : in_inbox(arrival, arrival.own_rank));
  }

  void place(const Arrival& arrival) {
    const Spot target(*arrival.move.to, arrival.parcel.box);
    if (arrival.own_rank >= 0) {
      std::byte* dense = dense_place(target, arrival.parcel);
      std::byte* own = own_part(arrival, dense);
      if (own != dense) copy(Direction::unpack, target, arrival.parcel, own);
    } else if (direct_place(target, arrival.parcel) == nullptr) {
      copy(Direction::unpack, target, arrival.parcel, in_inbox(arrival));
    }
  }

  void reduce(const Arrival& arrival, int group) {
    const Parcel& parcel = arrival.parcel;
    Combination job{in_inbox(arrival), pitch(), group, arrival.own_rank, nullptr, arrival.move.from->pending_op,
                    parcel.count};
    if (arrival.own_rank >= 0) job.own = own_part(arrival, nullptr);
    if (sink_.take != nullptr) {
      job.out = spare() + arrival.offset * sizeof(double);
      return kernels_.combine(job, context_);
    }
    const Spot target(*arrival.move.to, parcel.box);
    // The sums may be wider than the terms, and are then dense.
    job.out = target.dense() ? target.data + parcel.first * size_of(arrival.move.to->memory.type) : spare();
    kernels_.combine(job, context_);
    if (!target.dense()) copy(Direction::unpack, target, parcel, spare());
  }

  Channel& channel_;
  MoveKernels kernels_;
  MoveScratch& scratch_;
  std::size_t limit_;
  ExecContext context_;
  Sink sink_;
  const Grid* grid_ = nullptr;
  Leg leg_;
  int peers_ = 1;
  std::span<const Move> batch_;
  std::int64_t chunk_ = 0;
  std::int64_t round_ = 0;
  std::byte* memory_ = nullptr;
};

struct MoveBuffers {
  MoveScratch moving[2];  // on the host, and on CUDA
  Array<Move> moves;
  Array<Move> results;
  Array<CudaStream> streams;
  TensorList made;  // holds the views that a call makes for itself
};

inline CudaStream moving_stream(const MeshState& state, const MoveKernels& kernels) {
  return kernels.on_cuda && state.cuda ? state.cuda->stream() : nullptr;
}

/// A mover over the back end of the kernels' device.
inline Mover mover_for(MeshState& state, const MoveKernels& kernels, Sink sink = {}) {
  const bool on_cuda = kernels.on_cuda;
  return {on_cuda && state.cuda ? *state.cuda : state.for_host_bytes(),
          kernels,
          state.scratch.get<MoveBuffers>().moving[on_cuda ? 1 : 0],
          state.scratch_limit,
          {state.cores, moving_stream(state, kernels)},
          sink};
}

}  // namespace shardwise::detail
