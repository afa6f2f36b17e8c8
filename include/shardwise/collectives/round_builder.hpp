// Writes one round of a move into a schedule: what is packed, sent, received, combined and unpacked.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "blocks.hpp"
#include "schedule.hpp"

namespace shardwise::detail {

/// Of each block of a move, the elements [first, first + count) in row-major order, as far as it has them.
struct Segment {
  const Move* move;
  std::int64_t first;
  std::int64_t count;
};

/// Lengths in scratch are multiples of 8 elements, and so of 16 bytes. NCCL copies a misaligned buffer byte by byte.
constexpr std::int64_t aligned_length(std::int64_t count) { return ceil_div(count, 8) * 8; }

/// How a group of tensors travels. All ranks of a phase choose alike.
struct Method {
  /// Each segment is a message, which needs no scratch where it is dense. Otherwise a peer's segments are packed.
  bool separate_messages = false;
  /// All peers get the same elements from a rank, so it packs them once.
  bool same_for_all = false;
  /// If not null, this channel's own collective takes the place of the messages.
  Channel* native = nullptr;
  NativeCollective::Kind kind{};

  [[nodiscard]] bool sums_natively() const { return native != nullptr && NativeCollective{kind}.sums(); }
  [[nodiscard]] bool gathers_natively() const {
    return native != nullptr && kind == NativeCollective::Kind::all_gather;
  }
};

class RoundBuilder {
 public:
  /// `sample` is any of the moves. If `consumes`, the sums go to the schedule's consumer.
  RoundBuilder(Schedule& schedule, const MoveKernels& kernels, const Move& sample, const Phase& phase,
               const Method& method, bool consumes)
      : schedule_(schedule),
        kernels_(kernels),
        grid_(sample.from->grid),
        phase_(phase),
        method_(method),
        self_(grid_),
        consumes_(consumes),
        terms_(ranks_along(grid_, phase.reduced)),
        peers_(terms_ * ranks_along(grid_, phase.peers)),
        own_(index_along(grid_, phase.peers, grid_.coord) * terms_ + index_along(grid_, phase.reduced, grid_.coord)),
        source_size_(size_of(sample.from->memory.type)),
        target_size_(size_of(sample.to->memory.type)),
        wire_size_(source_size_) {
    if (sample.from->memory.type != sample.to->memory.type) convert_own_ = kernels.source_to_target;
    if (method.sums_natively()) {
      wire_size_ = size_of(kernels.wide);
      before_sending_ = kernels.source_to_wide;
      after_receiving_ = kernels.wide_to_target;
    } else if (phase.reduced != 0) {
      after_receiving_ = kernels.source_to_target;
    } else {
      // Elements that are only copied travel in the narrower type.
      wire_size_ = smaller(source_size_, target_size_);
      (target_size_ <= source_size_ ? before_sending_ : after_receiving_) = convert_own_;
    }
  }

  [[nodiscard]] int wire_size() const { return wire_size_; }

  /// With more peers than this, a second set of inboxes would shorten messages that are short already.
  [[nodiscard]] bool has_two_inboxes() const { return peers_ <= 64; }

  /// Scratch holds sums before they are unpacked, two runs of source elements that await conversion, the outboxes, and
  /// the inboxes. This is its size for each element of the longest round.
  [[nodiscard]] std::size_t scratch_per_element() const {
    return staging_size() + std::size_t{1} * wire_size_ * (outboxes() + inboxes() * (has_two_inboxes() ? 2 : 1));
  }

  /// `reserve` gives the scratch. It is called on first use, since dense blocks that are only copied need none.
  void set_scratch(std::int64_t longest_round, FunctionRef<std::byte*()> reserve) {
    capacity_ = longest_round;
    reserve_ = reserve;
  }

  /// `length` bounds the elements for one peer. The caller ends the round.
  void add(std::span<const Segment> segments, std::int64_t length) {
    segments_ = segments;
    pitch_ = static_cast<std::size_t>(length) * wire_size_;
    inbox_set_ = has_two_inboxes() ? 1 - inbox_set_ : 0;
    method_.native != nullptr ? add_native_collective() : add_messages();
    for (int first = 0; first < peers_; first += terms_) deliver_from(first);
  }

 private:
  /// A segment's elements between two ranks.
  struct Part {
    const Move& move;
    Box box;
    std::int64_t first;
    std::int64_t count;
  };

  /// Calls `visit(part, offset)` for what goes from one rank to another, and returns where that ends. Offsets count
  /// elements in an inbox or an outbox.
  template <class Visit>
  std::int64_t for_each_part(const Peer& sender, const Peer& receiver, Visit visit) const {
    std::int64_t offset = 0;
    for (const Segment& segment : segments_) {
      const Box box = block_between(*segment.move, phase_, sender, receiver);
      const std::int64_t count = smaller(segment.count, box.count() - segment.first);
      if (count <= 0) continue;
      visit(Part{*segment.move, box, segment.first, count}, offset);
      offset += method_.separate_messages ? aligned_length(count) : count;
    }
    return offset;
  }

  void add_messages() {
    const bool separate = method_.separate_messages;
    for (int number = 0; number < peers_; ++number) {
      if (number == own_) continue;
      const Peer peer(grid_, phase_, number);
      const bool packs = !method_.same_for_all || number == (own_ == 0 ? 1 : 0);
      const std::int64_t sent = for_each_part(self_, peer, [&](const Part& part, std::int64_t offset) {
        std::byte* data = separate && before_sending_ == nullptr ? dense_in(*part.move.from, part) : nullptr;
        if (data == nullptr) {
          data = outbox(number) + offset * wire_size_;
          if (packs) write_outgoing(part, data);
        }
        if (separate) schedule_.send(peer.rank, data, part.count * wire_size_);
      });
      const std::int64_t received = for_each_part(peer, self_, [&](const Part& part, std::int64_t offset) {
        if (!separate) return;
        std::byte* data = received_in_target(part);
        schedule_.receive(peer.rank, data != nullptr ? data : inbox(number) + offset * wire_size_,
                          part.count * wire_size_);
      });
      if (!separate && sent > 0) schedule_.send(peer.rank, outbox(number), sent * wire_size_);
      if (!separate && received > 0) schedule_.receive(peer.rank, inbox(number), received * wire_size_);
    }
    schedule_.communicate();
  }

  /// A collective takes parts of one length, so shorter ones are padded.
  void add_native_collective() {
    for (int number = 0; number < peers_; ++number) {
      if (method_.same_for_all && number != own_) continue;
      std::byte* out = outbox(number);
      const std::size_t bytes =
          wire_size_ * for_each_part(self_, Peer(grid_, phase_, number), [&](const Part& part, std::int64_t offset) {
            write_outgoing(part, out + offset * wire_size_);
          });
      if (method_.sums_natively() && bytes < pitch_) schedule_.zero(out + bytes, pitch_ - bytes);
    }
    schedule_.communicate(method_.native, {method_.kind, pitch_, kernels_.wide, outbox(0), inbox(0)});
  }

  /// Takes what came from the peer `first`, or from it and the next ones if their values are reduced together.
  void deliver_from(int first) {
    const bool is_own = own_ >= first && own_ < first + terms_;
    const std::int64_t end =
        for_each_part(Peer(grid_, phase_, first), self_, [&](const Part& part, std::int64_t offset) {
          if (phase_.reduced != 0) return reduce(part, first, offset, is_own);
          if (is_own && !method_.gathers_natively()) return keep_own(part);
          if (received_in_target(part) == nullptr)
            store(part, after_receiving_, {.first = inbox(first) + offset * wire_size_});
        });
    if (consumes_ && !method_.separate_messages && end > 0) schedule_.consume(sums(), end);
  }

  void reduce(const Part& part, int first, std::int64_t offset, bool is_own) {
    Combination job{.first = inbox(first) + offset * wire_size_,
                    .pitch = pitch_,
                    .ranks = method_.sums_natively() ? 1 : terms_,
                    .op = part.move.from->pending_op,
                    .count = part.count,
                    .terms = terms_};
    if (is_own && !method_.sums_natively()) {
      job.own_rank = own_ - first;
      job.own = read_source(part, inbox(own_) + offset * wire_size_);
    }
    if (!consumes_) return store(part, after_receiving_, job);
    job.out = sums() + offset * sizeof(double);
    schedule_.combine(after_receiving_, job);
    if (method_.separate_messages) schedule_.consume(job.out, part.count);
  }

  /// Copies the part of the source that this rank keeps, unless it is in place already.
  void keep_own(const Part& part) {
    if (convert_own_ != nullptr) return store(part, convert_own_, {.first = read_source(part, unconverted(1))});
    if (BlockInMemory(*part.move.from, part.box) == BlockInMemory(*part.move.to, part.box)) return;
    if (std::byte* target = dense_in(*part.move.to, part)) return transfer(Direction::pack, part, target, true);
    const std::byte* source = dense_in(*part.move.from, part);
    store(part, nullptr, {.first = source != nullptr ? source : read_source(part, sums())});
  }

  /// Writes a part of the target: the result of `kernel`, or if that is null, the elements at `job.first`.
  void store(const Part& part, CombineKernel kernel, Combination job) {
    if (kernel == nullptr) return transfer(Direction::unpack, part, const_cast<std::byte*>(job.first), true);
    std::byte* target = dense_in(*part.move.to, part);
    job.count = part.count;
    job.out = target != nullptr ? target : sums();
    schedule_.combine(kernel, job);
    if (target == nullptr) transfer(Direction::unpack, part, sums(), true);
  }

  void write_outgoing(const Part& part, std::byte* out) {
    if (before_sending_ == nullptr) return transfer(Direction::pack, part, out);
    schedule_.combine(before_sending_, {.first = read_source(part, unconverted(0)), .count = part.count, .out = out});
  }

  /// A part of the source as dense elements, which are packed into `buffer` if they must be.
  const std::byte* read_source(const Part& part, std::byte* buffer) {
    if (const std::byte* source = dense_in(*part.move.from, part)) return source;
    transfer(Direction::pack, part, buffer);
    return buffer;
  }

  /// Packs a part of the source into a buffer, or unpacks a buffer into a part of the target.
  void transfer(Direction direction, const Part& part, std::byte* buffer, bool writes_target = false) {
    const bool packs = direction == Direction::pack;
    const ViewData& view = packs ? *part.move.from : *part.move.to;
    const BlockInMemory block(view, part.box);
    const std::size_t size = packs ? source_size_ : target_size_;
    if (block.data == nullptr) return schedule_.zero(buffer, part.count * size);
    const bool uncached = writes_target && part.move.to->count * target_size_ >= 16 << 20;
    if (block.dense() && !uncached) {
      std::byte* start = block.data + part.first * size;
      return schedule_.copy(packs ? buffer : start, packs ? start : buffer, part.count * size);
    }
    // A phase that gathers within the target reads elements of the target's type.
    const bool is_source = packs && part.move.from != part.move.to;
    schedule_.transfer(is_source ? kernels_.transfer_source : kernels_.transfer_target, {.direction = direction,
                                                                                         .block = block.data,
                                                                                         .strides = block.strides,
                                                                                         .first = part.first,
                                                                                         .count = part.count,
                                                                                         .buffer = buffer,
                                                                                         .uncached = uncached});
  }

  /// Where a part lies in a tensor, or null if it is not dense there.
  static std::byte* dense_in(const ViewData& view, const Part& part) {
    const BlockInMemory block(view, part.box);
    return block.dense() ? block.data + part.first * size_of(view.memory.type) : nullptr;
  }

  /// Where a part arrives without passing through an inbox, or null.
  [[nodiscard]] std::byte* received_in_target(const Part& part) const {
    return method_.separate_messages && after_receiving_ == nullptr ? dense_in(*part.move.to, part) : nullptr;
  }

  [[nodiscard]] std::size_t staging_size() const {
    return sizeof(double) + (convert_own_ != nullptr || before_sending_ != nullptr ? 2 * source_size_ : 0);
  }
  [[nodiscard]] int outboxes() const { return method_.gathers_natively() ? 0 : (method_.same_for_all ? 1 : peers_); }
  [[nodiscard]] int inboxes() const { return method_.sums_natively() ? 1 : peers_; }

  std::byte* scratch_at(std::size_t bytes_per_element) {
    if (scratch_ == nullptr) scratch_ = reserve_();
    return scratch_ + bytes_per_element * capacity_;
  }

  std::byte* sums() { return scratch_at(0); }
  /// Sending and keeping have a run each, since on a GPU they overlap.
  std::byte* unconverted(int run) { return scratch_at(sizeof(double) + std::size_t{1} * run * source_size_); }

  std::byte* outbox(int peer) {
    if (method_.gathers_natively()) return inbox(own_);
    return scratch_at(staging_size()) + (method_.same_for_all ? 0 : peer * pitch_);
  }

  std::byte* inbox(int peer) {
    return scratch_at(staging_size() + std::size_t{1} * wire_size_ * (outboxes() + inbox_set_ * inboxes())) +
           peer * pitch_;
  }

  Schedule& schedule_;
  const MoveKernels& kernels_;
  const Grid& grid_;
  Phase phase_;
  Method method_;
  Peer self_;
  bool consumes_;
  int terms_;  // ranks whose values are reduced together
  int peers_;
  int own_;  // this rank's number among the peers
  int source_size_;
  int target_size_;
  int wire_size_;
  // Each is null where the elements stay as they are.
  CombineKernel before_sending_ = nullptr;
  CombineKernel after_receiving_ = nullptr;
  CombineKernel convert_own_ = nullptr;

  FunctionRef<std::byte*()> reserve_;
  std::byte* scratch_ = nullptr;
  std::int64_t capacity_ = 0;
  std::span<const Segment> segments_;
  std::size_t pitch_ = 0;  // between two peers' boxes in this round
  int inbox_set_ = 1;
};

}  // namespace shardwise::detail
