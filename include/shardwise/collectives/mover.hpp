// Decides how tensors travel between ranks, and cuts them into rounds that fit the scratch. Written once for both
// devices. Each decision rests only on what all peers know, so that both ends of a message cut it alike.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "../comm/mesh_state.hpp"
#include "move_scratch.hpp"

namespace shardwise::detail {

struct MoveSettings {
  std::size_t scratch_limit = 0;
  Reductions reductions = Reductions::ordered;
  /// No rank has a strided operand.
  bool all_dense = false;
  /// Whether the back end's own all-gather and all-to-all may be used.
  bool copies_natively = true;
  SumConsumer consumer{};
};

/// The moves that it is given together start on one grid, and have the same route and element types. They may end on a
/// reshape.
class Mover {
 public:
  /// It moves at once, unless it is given the schedule of a plan to fill.
  Mover(Channel& channel, const MoveKernels& kernels, MoveScratch& scratch, const MoveSettings& settings,
        const ExecContext& context, Schedule* planned = nullptr)
      : channel_(channel),
        kernels_(kernels),
        scratch_(scratch),
        settings_(settings),
        context_(context),
        schedule_(planned != nullptr ? *planned : scratch.schedule),
        is_planned_(planned != nullptr) {
    schedule_.reset(channel, *kernels.device, settings.consumer);
  }

  /// For later moves on the same device, which have other element types.
  void use(const MoveKernels& kernels) { kernels_ = kernels; }

  /// The back end's collective that would take this phase's sums, if there is one and it was asked for.
  [[nodiscard]] Method native_sum(const Move& move, const Phase& phase) const {
    const Reduction op = move.from->pending_op;
    // No back end keeps NaN in a maximum or a minimum.
    if (settings_.reductions != Reductions::native || kernels_.wide_to_target == nullptr || op == Reduction::max ||
        op == Reduction::min || phase.peers != 0 || phase.to.root >= 0 ||
        ranks_along(move.from->grid, phase.reduced) == 1)
      return {};
    const bool to_all = is_same_for_all(move, phase);
    return with_native({.same_for_all = to_all}, move, phase, {to_all ? Kind::all_reduce : Kind::reduce_scatter});
  }

  [[gnu::noinline]] void run(std::span<const Move> moves, const Phase& phase) {
    if (moves.empty()) return;
    if (const Method sum = native_sum(moves[0], phase); sum.native != nullptr) return add_rounds(moves, phase, sum);
    const Method exchange{.same_for_all = phase.reduced == 0 && is_same_for_all(moves[0], phase)};
    const int size = size_of(moves[0].from->memory.type);
    // A message of its own costs about as much as copying this many bytes.
    const std::size_t least_large = smaller<std::size_t>(channel_.round_bytes() / 32, 1 << 20);
    std::size_t small_bytes = 0;
    std::size_t large_bytes = 0;
    scratch_.small_moves.clear();
    scratch_.large_moves.clear();
    for (const Move& move : moves) {
      const std::size_t bytes = longest_block(move, phase) * size;
      const bool is_large = bytes >= least_large || moves.size() == 1;
      if (is_large && exchange.same_for_all && gather_in_target(move, phase, bytes)) continue;
      (is_large ? scratch_.large_moves : scratch_.small_moves).push_back(move);
      (is_large ? large_bytes : small_bytes) += bytes;
    }
    // A native collective needs its data packed. That costs little for small tensors, or on a GPU.
    if (small_bytes > 0) add_rounds(scratch_.small_moves, phase, native_copy(exchange, moves[0], phase, small_bytes));
    if (large_bytes == 0) return;
    Method large = exchange;
    if (kernels_.device->on_cuda || large_bytes < least_large)
      large = native_copy(exchange, moves[0], phase, large_bytes);
    large.separate_messages = large.native == nullptr;
    add_rounds(scratch_.large_moves, phase, large);
  }

  void clear(const ViewData& target) {
    if (target.count > 0) clear(target, target.block_at(target.grid.coord));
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
      if (begin < end) clear(whole, slab);
    };
    for (int dim = 0; dim < left.dims; ++dim) {
      clear_slab(dim, left.offset[dim], part.offset[dim]);
      clear_slab(dim, part.offset[dim] + part.local.extent[dim], left.offset[dim] + left.extent[dim]);
      left.offset[dim] = part.offset[dim];
      left.extent[dim] = part.local.extent[dim];
    }
  }

 private:
  using Kind = NativeCollective::Kind;

  static bool is_same_for_all(const Move& move, const Phase& phase) {
    return (move.to->sharded & (phase.peers | phase.reduced)) == 0 && phase.to.root < 0 && phase.to.split_axes == 0 &&
           move.to->grid == move.from->grid;
  }

  /// Adds the collective to `method` if the phase's ranks have a communicator that offers it. One is made only for
  /// sums, which were asked for: on a GPU a communicator takes much time and memory.
  [[nodiscard]] Method with_native(Method method, const Move& move, const Phase& phase,
                                   const NativeCollective& call) const {
    const Grid& grid = move.from->grid;
    const int ranks = ranks_along(grid, phase.peers | phase.reduced);
    if (ranks == 1 || !channel_.offers(call)) return method;
    Channel* native = &channel_;
    if (ranks != channel_.size()) {
      const auto group = RankGroup::in_own_stage(grid, ~(phase.peers | phase.reduced));
      native = (call.sums() ? channel_.subgroup(group) : channel_.find_subgroup(group)).get();
    }
    method.native = native != nullptr && native->offers(call) ? native : nullptr;
    method.kind = call.kind;
    return method;
  }

  /// An ordered sum exchanges its terms as an all-to-all does.
  [[nodiscard]] Method native_copy(const Method& exchange, const Move& move, const Phase& phase,
                                   std::size_t bytes) const {
    if (!settings_.copies_natively || phase.from.root >= 0 || phase.to.root >= 0 ||
        (phase.peers != 0 && phase.reduced != 0))
      return exchange;
    return with_native(exchange, move, phase, {exchange.same_for_all ? Kind::all_gather : Kind::all_to_all, bytes});
  }

  /// Gathers with no scratch, if the peers' blocks have one length and lie in the target in rank order.
  bool gather_in_target(const Move& move, const Phase& phase, std::size_t bytes) {
    if (!settings_.all_dense || bytes > std::size_t{1} << 29) return false;
    Channel* native = native_copy({.same_for_all = true}, move, phase, bytes).native;
    if (native == nullptr) return false;
    const Grid& grid = move.from->grid;
    const Peer self(grid);
    const Box own = block_between(move, phase, self, self);
    const std::size_t length = own.count() * size_of(move.to->memory.type);
    auto* target = static_cast<std::byte*>(move.to->memory.data);
    for (int number = 0; number < native->size(); ++number) {
      const Box box = block_between(move, phase, Peer(grid, phase, number), self);
      const BlockInMemory block(*move.to, box);
      if (box.extent != own.extent || !block.dense() || block.data != target + number * length) return false;
    }
    const BlockInMemory source(*move.from, own);
    if (length == 0 || !source.dense()) return false;
    std::byte* in = source.data;
    if (move.from->memory.type != move.to->memory.type) {
      in = target + native->rank() * length;
      schedule_.combine(kernels_.source_to_target, {.first = source.data, .count = own.count(), .out = in});
    }
    schedule_.communicate(native, {.kind = Kind::all_gather, .bytes = length, .in = in, .out = target});
    schedule_.end_round();
    run_unless_planned();
    return true;
  }

  void add_rounds(std::span<const Move> moves, const Phase& phase, const Method& method) {
    RoundBuilder builder(schedule_, kernels_, moves[0], phase, method, static_cast<bool>(settings_.consumer));
    const auto room_for = [&](std::int64_t count) { return method.separate_messages ? aligned_length(count) : count; };
    std::int64_t left = 0;
    for (const Move& move : moves) left += room_for(longest_block(move, phase));
    const std::size_t fitting =
        smaller(settings_.scratch_limit / builder.scratch_per_element(), channel_.round_bytes() / builder.wire_size());
    const std::int64_t capacity =
        smaller(aligned_length(left), larger<std::int64_t>(8, static_cast<std::int64_t>(fitting) / 8 * 8));
    const auto reserve_for_rounds = [&] { return reserve(capacity * builder.scratch_per_element()); };
    builder.set_scratch(capacity, reserve_for_rounds);
    // The consumer's work stays on the mesh's stream, and a native collective on the host takes no callback.
    const bool overlaps = builder.has_two_inboxes() && channel_.overlaps() &&
                          (kernels_.device->on_cuda ? !settings_.consumer : method.native == nullptr);

    Array<Segment>& segments = scratch_.segments;
    segments.clear();
    std::int64_t used = 0;
    for (const Move& move : moves) {
      for (std::int64_t first = 0, end = longest_block(move, phase); first < end;) {
        const std::int64_t count = smaller(end - first, capacity - used);
        segments.push_back({&move, std::exchange(first, first + count), count});
        used += room_for(count);
        if (used < smaller(capacity, left)) continue;
        builder.add(segments, aligned_length(used));
        segments.clear();
        left -= std::exchange(used, 0);
        // Running what there is bounds the schedule's memory.
        const bool runs_now = left == 0 || (!is_planned_ && schedule_.length() > 1 << 14);
        schedule_.end_round(overlaps && !runs_now);
        if (runs_now) run_unless_planned();
      }
    }
  }

  void clear(const ViewData& target, const Box& box) {
    const BlockInMemory block(target, box);
    const Strides strides = block.strides.in_memory_order();
    const std::int64_t count = strides.count();
    const int size = size_of(target.memory.type);
    if (strides.dense()) {
      schedule_.zero(block.data, count * size);
    } else {
      constexpr std::int64_t length = 1 << 14;
      std::byte* zeros = reserve(length * size);
      schedule_.zero(zeros, length * size);
      for (std::int64_t first = 0; first < count; first += length) {
        schedule_.transfer(kernels_.transfer_target,
                           {Direction::unpack, block.data, strides, first, smaller(length, count - first), zeros});
      }
    }
    schedule_.end_round();
    run_unless_planned();
  }

  std::byte* reserve(std::size_t bytes) {
    return scratch_.reserve(bytes, is_planned_, *kernels_.device, context_.stream);
  }

  void run_unless_planned() {
    if (is_planned_) return;
    for (int round = 0; round < schedule_.rounds(); ++round) schedule_.run_round(round, context_);
    schedule_.clear();
  }

  Channel& channel_;
  MoveKernels kernels_;
  MoveScratch& scratch_;
  MoveSettings settings_;
  ExecContext context_;
  Schedule& schedule_;
  bool is_planned_;
};

/// A mover for a call that moves at once, over the mesh's back end for the kernels' device.
inline Mover mover_for(MeshState& state, const MoveKernels& kernels, bool all_dense, SumConsumer consumer = {}) {
  struct OfEachDevice {
    MoveScratch on_host;
    MoveScratch on_cuda;
  };
  auto& scratch = state.root().scratch.get<OfEachDevice>();
  CudaChannel* cuda = kernels.device->on_cuda ? state.cuda.get() : nullptr;
  return {cuda != nullptr ? *cuda : state.for_host_bytes(),
          kernels,
          kernels.device->on_cuda ? scratch.on_cuda : scratch.on_host,
          {.scratch_limit = state.scratch_limit,
           .reductions = state.reductions,
           .all_dense = all_dense,
           .consumer = consumer},
          {state.cores, cuda != nullptr ? cuda->stream() : nullptr}};
}

}  // namespace shardwise::detail
