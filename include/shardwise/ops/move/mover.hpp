// Moves and reduces blocks of tensors between ranks, in rounds through bounded scratch. Written once for both devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "../../comm/channel.hpp"
#include "../math/frame.hpp"
#include "blocks.hpp"

namespace shardwise::detail {

/// What moving needs of a device, for one element type.
struct MoveKernels {
  Storage (*allocate)(std::size_t, CudaStream);
  void (*zero)(void*, std::size_t, CudaStream);
  void (*transfer)(Direction, void*, const Strides&, int, std::int64_t, std::int64_t, void*, CudaStream);
  void (*order)(CudaStream, CudaStream);
  void (*combine)(const Combination&, const Venue&);  // null if nothing is reduced
  int size;
  bool on_cuda;

  template <class Device, class T, class Reduced = void>
  static MoveKernels of() {
    using L = Local<Device>;
    MoveKernels kernels{L::allocate, L::zero,   L::template transfer_as<T>,  L::order,
                        nullptr,     sizeof(T), std::is_same_v<Device, Cuda>};
    if constexpr (!std::is_void_v<Reduced>) kernels.combine = L::template combine<T, Reduced>;
    return kernels;
  }
};

/// Memory that a mesh keeps for moving one device's data.
struct MoveScratch {
  Storage memory;
  std::size_t bytes = 0;
  Array<Send> sends;
  Array<Receive> receives;
};

/// Takes reduced values as doubles, in place of a destination.
struct Sink {
  void (*take)(void* context, double* values, std::int64_t count) = nullptr;
  void* context = nullptr;
};

/// All moves of one call start on one grid and have one element type and one `Op`. They may end on a reshape of it.
class Mover {
 public:
  Mover(Channel& channel, const MoveKernels& kernels, MoveScratch& scratch, std::size_t limit, Venue venue,
        Sink sink = {})
      : channel_(channel), kernels_(kernels), scratch_(scratch), limit_(limit), venue_(venue), sink_(sink) {}

  /// Small tensors travel together. Batches depend only on what all peers know, so both ends cut messages alike.
  void run(std::span<const Move> moves, const Leg& leg) {
    if (moves.empty()) return;
    grid_ = &moves[0].from->grid;
    leg_ = leg;
    peers_ = ranks_along(*grid_, leg.peers | leg.reduced);
    const std::size_t bytes_each = std::size_t{2} * peers_ * kernels_.size + sizeof(double);
    const auto most = static_cast<std::int64_t>(
        larger<std::size_t>(1, smaller(limit_ / bytes_each, channel_.round_bytes() / kernels_.size)));
    for (std::size_t first = 0, last = 0; first < moves.size(); first = last) {
      std::int64_t total = longest_message(moves[last++]);
      for (; last < moves.size() && total + longest_message(moves[last]) <= most; ++last)
        total += longest_message(moves[last]);
      batch_ = moves.subspan(first, last - first);
      chunk_ = smaller(total, most);
      if (chunk_ == 0) continue;
      reserve(static_cast<std::size_t>(chunk_) * bytes_each);
      for (round_ = 0; exchange(); ++round_) deliver();
    }
  }

  void clear(const ViewData& view) {
    if (view.count == 0) return;
    const Strides strides = view.local.in_memory_order();
    if (strides.dense()) return kernels_.zero(view.memory.data, view.count * kernels_.size, venue_.stream);
    constexpr std::int64_t length = 1 << 14;
    reserve(length * kernels_.size);
    kernels_.zero(scratch_.memory.get(), length * kernels_.size, venue_.stream);
    for (std::int64_t first = 0; first < view.count; first += length) {
      kernels_.transfer(Direction::unpack, view.memory.data, strides, kernels_.size, first,
                        smaller(length, view.count - first), scratch_.memory.get(), venue_.stream);
    }
  }

 private:
  // The first rank along each axis has the largest block.
  [[nodiscard]] std::int64_t longest_message(const Move& move) const {
    const Box from = move.from->block_at({});
    const Box to = move.to->block_at({});
    std::int64_t count = 1;
    for (int dim = 0; dim < from.dims; ++dim) count *= smaller(from.extent[dim], to.extent[dim]);
    return count;
  }

  void reserve(std::size_t bytes) {
    if (bytes <= scratch_.bytes) return;
    scratch_.bytes = 0;
    scratch_.memory.reset();
    scratch_.memory = kernels_.allocate(bytes, venue_.stream);
    scratch_.bytes = bytes;
  }

  // Scratch holds one run of doubles, then an inbox and an outbox for each peer.
  [[nodiscard]] std::byte* spare() const { return static_cast<std::byte*>(scratch_.memory.get()); }
  [[nodiscard]] std::size_t pitch() const { return static_cast<std::size_t>(chunk_) * kernels_.size; }
  [[nodiscard]] std::byte* inbox(int peer) const { return spare() + chunk_ * sizeof(double) + peer * pitch(); }
  [[nodiscard]] std::byte* outbox(int peer) const { return inbox(peers_ + peer); }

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

  /// Where the parcel lies densely: in the tensor if `in_place` allows, or else packed into `buffer`.
  const std::byte* read(const Move& move, const Parcel& parcel, std::byte* buffer, bool in_place) const {
    const Spot spot(*move.from, parcel.box);
    if (spot.dense() && in_place) return spot.data + parcel.first * kernels_.size;
    if (spot.data == nullptr) kernels_.zero(buffer, parcel.count * kernels_.size, venue_.stream);
    if (spot.data != nullptr) copy(Direction::pack, spot, parcel, buffer);
    return buffer;
  }

  void copy(Direction direction, const Spot& spot, const Parcel& parcel, const std::byte* buffer) const {
    kernels_.transfer(direction, spot.data, spot.strides, kernels_.size, parcel.first, parcel.count,
                      const_cast<std::byte*>(buffer), venue_.stream);
  }

  [[nodiscard]] bool lands_in_place(const Spot& spot) const {
    return batch_.size() == 1 && leg_.reduced == 0 && spot.dense();
  }

  /// Returns whether this rank had anything to send, receive or keep in this round.
  bool exchange() {
    scratch_.sends.clear();
    scratch_.receives.clear();
    bool keeps = false;
    for (int number = 0; number < peers_; ++number) {
      const Peer peer(*grid_, leg_, number);
      Send send{peer.rank, outbox(number), 0};
      Receive receive{peer.rank, inbox(number), 0};
      for (const Move& move : batch_) {
        const Parcel in = incoming(move, peer);
        receive.bytes += in.count * kernels_.size;
        if (peer.rank == grid_->rank) continue;
        if (in.count > 0 && leg_.reduced == 0) {
          if (const Spot spot(*move.to, in.box); lands_in_place(spot))
            receive.data = spot.data + in.first * kernels_.size;
        }
        const Parcel out = parcel(move, grid_->coord, grid_->rank, peer.at, peer.rank);
        if (out.count == 0) continue;
        const std::byte* data = read(move, out, outbox(number) + send.bytes, batch_.size() == 1);
        if (batch_.size() == 1) send.data = data;
        send.bytes += out.count * kernels_.size;
      }
      keeps |= receive.bytes > 0;
      if (send.bytes > 0) scratch_.sends.push_back(send);
      if (receive.bytes > 0 && peer.rank != grid_->rank) scratch_.receives.push_back(receive);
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
        Combination job{
            inbox(first) + done * kernels_.size, pitch(), group, own_rank, nullptr, move.from->pending_op, in.count};
        if (own_rank >= 0) job.own = read(move, in, own_buffer(move, in, inbox(own) + done * kernels_.size), true);
        if (sink_.take != nullptr) job.out = spare() + done * sizeof(double);
        store(move, in, job);
        done += in.count;
      }
      if (sink_.take != nullptr && done > 0) sink_.take(sink_.context, reinterpret_cast<double*>(spare()), done);
    }
  }

  /// Where to pack what this rank keeps: if nothing is reduced, straight into a dense destination.
  [[nodiscard]] std::byte* own_buffer(const Move& move, const Parcel& in, std::byte* slot) const {
    if (leg_.reduced != 0) return slot;
    const Spot spot(*move.to, in.box);
    return spot.dense() ? spot.data + in.first * kernels_.size : slot;
  }

  void store(const Move& move, const Parcel& in, Combination& job) const {
    if (job.out != nullptr) return kernels_.combine(job, venue_);
    const Spot spot(*move.to, in.box);
    std::byte* direct = spot.dense() ? spot.data + in.first * kernels_.size : nullptr;
    if (leg_.reduced != 0) {
      job.out = direct != nullptr ? direct : spare();
      kernels_.combine(job, venue_);
      if (direct == nullptr) copy(Direction::unpack, spot, in, spare());
    } else if (job.own != nullptr) {
      if (job.own != direct) copy(Direction::unpack, spot, in, static_cast<const std::byte*>(job.own));
    } else if (!lands_in_place(spot)) {
      copy(Direction::unpack, spot, in, job.first);
    }
  }

  Channel& channel_;
  MoveKernels kernels_;
  MoveScratch& scratch_;
  std::size_t limit_;
  Venue venue_;
  Sink sink_;
  const Grid* grid_ = nullptr;
  Leg leg_;
  int peers_ = 1;
  std::span<const Move> batch_;
  std::int64_t chunk_ = 0;
  std::int64_t round_ = 0;
};

}  // namespace shardwise::detail
