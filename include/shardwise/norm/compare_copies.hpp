// Compares the copies of each replicated tensor across ranks: by sketch first, then element by element.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>

#include "../comm/report.hpp"
#include "norm_call.hpp"

namespace shardwise::detail {

/// The holders of a tensor's copies form a tree, so that no rank serves more than a few others.
struct TreeNeighbours {
  static constexpr int most_children = 8;
  int parent = -1;
  int children[most_children] = {};
  int child_count = 0;

  explicit TreeNeighbours(const RankGroup& copies, int fan = most_children) {
    if (copies.index() > 0) parent = copies.rank_of((copies.index() - 1) / fan);
    for (std::int64_t child = std::int64_t{copies.index()} * fan + 1; child < copies.size() && child_count < fan;
         ++child) {
      children[child_count++] = copies.rank_of(static_cast<int>(child));
    }
  }

  /// Sends `out` to each child, and receives `in` from the parent. Either may be null, to leave that out.
  void pass_down(Channel& channel, const void* out, void* in, std::size_t bytes) const {
    Send sends[most_children];
    const std::size_t count = out != nullptr ? child_count : 0;
    for (std::size_t child = 0; child < count; ++child) sends[child] = {channel.member(children[child]), out, bytes};
    const Receive receive{parent >= 0 ? channel.member(parent) : -1, in, bytes};
    channel.exchange({sends, count}, {&receive, in != nullptr && parent >= 0 ? 1U : 0U});
  }
};

/// The entries that have copies, grouped by their holders, in an order that all holders arrive at.
SHARDWISE_COLD inline Array<KeyedIndex> entries_with_copies(const GradTable& table) {
  Array<KeyedIndex> order;
  for (int i = 0; i < table.states.size(); ++i) {
    const ListPosition list_position = table.states[i].list_position;
    if (table.sharings.copy_of(list_position).count > 1)
      order.push_back({table.sharings.listing_of(list_position).ranks.id(), i});
  }
  Array<KeyedIndex> spare;
  sort_by_key({order.begin(), order.end()}, spare.resize(order.size()));
  for (KeyedIndex& item : order)
    item.key = table.sharings.kinds[table.states[item.index].list_position.sharing].copies.id();
  sort_by_key({order.begin(), order.end()}, spare.data());
  return order;
}

class CopyCheck {
 public:
  /// With no `global_squares`, any difference in bits counts.
  CopyCheck(Channel& channel, GradTable& table, const PowerSum* global_squares)
      : channel_(channel), table_(table), global_squares_(global_squares) {}

  /// Collective. Throws on all ranks if any copies differ.
  SHARDWISE_COLD void run(std::string_view operation) {
    if (table_.uses_cuda() && table_.has_copies && needs_any_profile())
      table_.device->profile(device_profiles_.resize(table_.on_cuda.pieces.size()));
    const Array<KeyedIndex> order = entries_with_copies(table_);
    for (int first = 0, last = 0; first < order.size(); first = last) {
      while (last < order.size() && order[last].key == order[first].key) ++last;
      compare_group({order.data() + first, order.data() + last});
    }
    const std::string report = gather_lines(channel_, findings_.lines());
    if (report.empty()) return;
    fail({operation,
          ": replicated tensors differ between ranks, so nothing was changed. All-reduce them first, "
          "or say what they are with a Shard, Ragged or Partial view:",
          report});
  }

 private:
  struct Summary {
    PieceSketch profile;
    std::int64_t count = 0;
  };

  /// Some elements of one tensor of a group, and where they lie in a message.
  struct Slice {
    std::size_t tensor;
    std::int64_t first;
    std::int64_t count;
    std::size_t offset;
  };

  /// The next element that one neighbour in the tree has to be sent, or has to send.
  struct Cursor {
    std::size_t tensor = 0;
    std::int64_t first = 0;
  };

  /// What is known so far of the tensor that is being compared.
  struct Difference {
    double squares = 0;
    std::int64_t first_unequal = -1;
  };

  static constexpr std::size_t message_bytes = std::size_t{1} << 20;

  /// An exact comparison needs the norm only of a copy that may be missing on another rank.
  [[nodiscard]] bool needs_profile(const Entry& entry) const {
    return global_squares_ != nullptr || entry.from_callable;
  }

  [[nodiscard]] bool needs_any_profile() const {
    for (const Entry& entry : table_.list.entries) {
      if (needs_profile(entry)) return true;
    }
    return false;
  }

  [[nodiscard]] Summary summarise(int index) const {
    const EntryState& entry_state = table_.states[index];
    if (entry_state.piece < 0) return {};
    const Entry& entry = table_.list.entries[index];
    if (!needs_profile(entry)) return {.profile{}, .count = entry.count()};
    return {entry_state.on_cuda ? device_profiles_[entry_state.piece]
                                : table_.host.profile(table_.on_host.list(), entry_state.piece),
            entry.count()};
  }

  SHARDWISE_COLD void compare_group(std::span<const KeyedIndex> group) {
    const TreeNeighbours tree(table_.sharings.kinds[table_.states[group[0].index].list_position.sharing].copies);
    const std::size_t count = group.size();
    Summary* mine = summaries_.resize(2 * count);
    Summary* parents = mine + count;
    for (std::size_t i = 0; i < count; ++i) mine[i] = summarise(group[i].index);
    tree.pass_down(channel_, mine, parents, count * sizeof(Summary));

    // Row 0 says which tensors this rank wants to see whole, and each later row what a child wants.
    std::byte* wanted = wanted_.resize((tree.child_count + 1) * count);
    for (std::size_t i = 0; i < count; ++i) {
      wanted[i] = std::byte{tree.parent >= 0 && needs_elements(group[i].index, mine[i], parents[i], tree.parent)};
    }
    Receive receives[TreeNeighbours::most_children];
    for (int child = 0; child < tree.child_count; ++child) {
      receives[child] = {channel_.member(tree.children[child]), wanted + (child + 1) * count, count};
    }
    const Send send{tree.parent >= 0 ? channel_.member(tree.parent) : -1, wanted, count};
    channel_.exchange({&send, tree.parent >= 0 ? 1U : 0U}, {receives, receives + tree.child_count});

    if (std::memchr(wanted, 1, wanted_.size()) != nullptr) compare_elements(group, tree);
  }

  /// Whether the elements must be compared. Copies of unequal length are reported here, without that.
  SHARDWISE_COLD bool needs_elements(int index, const Summary& mine, const Summary& theirs, int parent) {
    const Wide own = two_norm(theirs.profile.squares);
    if (mine.count != theirs.count) {
      if (mine.count == 0 || theirs.count == 0) {
        report_if_too_far(index, two_norm(mine.profile.squares) + own, own, parent);  // a missing copy is zeros
      } else {
        findings_.add({table_.list.entries[index].label(), " has ", mine.count, " elements, but ", theirs.count,
                       " on rank ", parent});
      }
      return false;
    }
    if (global_squares_ == nullptr) return mine.count > 0;
    double difference[sketch_lanes];
    for (int lane = 0; lane < sketch_lanes; ++lane)
      difference[lane] = mine.profile.sketch[lane] - theirs.profile.sketch[lane];
    return sketch_exceeds(difference, larger(own * Wide::of(own_tolerance / 5), suspicion_limit(*global_squares_)));
  }

  SHARDWISE_COLD void report_if_too_far(int index, Wide distance, Wide own, int parent) {
    const Wide limit = global_squares_ == nullptr ? Wide{}
                                                  : larger(own * Wide::of(own_tolerance),
                                                           two_norm(*global_squares_) * Wide::of(global_tolerance));
    if (!(limit < distance)) return;
    findings_.add({table_.list.entries[index].label(), " is ", bit_cast<double>(double_bits(distance)),
                   " away from the copy on rank ", parent, ", whose norm is ", bit_cast<double>(double_bits(own))});
  }

  /// Sends each child the tensors that it wants, and compares those that this rank wants. Tensors share messages, since
  /// each message costs a round trip.
  SHARDWISE_COLD void compare_elements(std::span<const KeyedIndex> group, const TreeNeighbours& tree) {
    Cursor cursors[1 + TreeNeighbours::most_children];
    std::byte* theirs = messages_.resize((tree.child_count + 2) * message_bytes);
    std::byte* mine = theirs + message_bytes;
    Difference difference;
    for (;;) {
      Send sends[TreeNeighbours::most_children];
      std::size_t send_count = 0;
      for (int row = 1; row <= tree.child_count; ++row) {
        std::byte* message = mine + row * message_bytes;
        if (const std::size_t bytes = pack(group, row, cursors[row], message); bytes > 0)
          sends[send_count++] = {channel_.member(tree.children[row - 1]), message, bytes};
      }
      const std::size_t bytes = pack(group, 0, cursors[0], mine);
      if (send_count == 0 && bytes == 0) return;
      const Receive receive{bytes > 0 ? channel_.member(tree.parent) : -1, theirs, bytes};
      channel_.exchange({sends, send_count}, {&receive, bytes > 0 ? 1U : 0U});
      for (const Slice& slice : slices_)
        compare(group, slice, mine + slice.offset, theirs + slice.offset, tree.parent, difference);
    }
  }

  /// Fills a message with this rank's next elements of the tensors in one row of `wanted_`, and lists them in
  /// `slices_`. Returns the message's length.
  SHARDWISE_COLD std::size_t pack(std::span<const KeyedIndex> group, int row, Cursor& next, std::byte* message) {
    slices_.clear();
    std::size_t bytes = 0;
    for (; next.tensor < group.size(); ++next.tensor, next.first = 0) {
      if (wanted_[row * group.size() + next.tensor] == std::byte{0}) continue;
      const Entry& entry = table_.list.entries[group[next.tensor].index];
      const int size = size_of(entry.memory.type);
      const std::size_t offset = (bytes + sizeof(double) - 1) / sizeof(double) * sizeof(double);
      const std::int64_t count =
          smaller(entry.count() - next.first, static_cast<std::int64_t>(message_bytes - offset) / size);
      if (count == 0) break;  // the message is full
      const Transfer part{Direction::pack, entry.memory.data, entry.strides(), next.first, count, message + offset};
      entry.memory.on_cuda ? table_.device->transfer_with_host(entry.memory.type, part) : transfer(part, size);
      slices_.push_back({next.tensor, next.first, count, offset});
      bytes = offset + count * size;
      next.first += count;
      if (next.first < entry.count()) break;
    }
    return bytes;
  }

  /// Adds a slice to its tensor's difference, and reports that after the tensor's last slice.
  SHARDWISE_COLD void compare(std::span<const KeyedIndex> group, const Slice& slice, std::byte* mine, std::byte* theirs,
                              int parent, Difference& difference) {
    const int index = group[slice.tensor].index;
    const Entry& entry = table_.list.entries[index];
    const int size = size_of(entry.memory.type);
    const Wide own = two_norm(summaries_[group.size() + slice.tensor].profile.squares);
    // Differences are summed near 1, where they can neither overflow nor vanish.
    const int exponent =
        larger(-1000, smaller(larger(own, two_norm(summaries_[slice.tensor].profile.squares)).exponent, 1000));
    if (difference.first_unequal < 0 && std::memcmp(mine, theirs, slice.count * size) != 0) {
      if (global_squares_ != nullptr) {
        difference.squares += squared_distance(entry.memory.type, mine, theirs, slice.count, power_of_two(-exponent));
      } else {
        std::int64_t byte = 0;
        while (mine[byte] == theirs[byte]) ++byte;
        difference.first_unequal = slice.first + byte / size;
      }
    }
    if (slice.first + slice.count < entry.count()) return;
    if (difference.first_unequal >= 0) {
      findings_.add({entry.label(), " differs from the copy on rank ", parent, ", first at local element ",
                     difference.first_unequal});
    } else {
      report_if_too_far(index, Wide::of(__builtin_sqrt(difference.squares), exponent), own, parent);
    }
    difference = {};
  }

  double squared_distance(DType type, std::byte* a, std::byte* b, std::int64_t count, double factor) const {
    const BlockKernels& kernels = table_.host.kernels_for(type);
    WideBlock wide[2];
    double sum = 0;
    for (std::int64_t first = 0; first < count; first += block_size) {
      const int length = static_cast<int>(smaller<std::int64_t>(block_size, count - first));
      kernels.widen({a + first * size_of(type), length}, wide[0]);
      kernels.widen({b + first * size_of(type), length}, wide[1]);
      for (int i = 0; i < length; ++i) {
        const double difference = opaque(wide[0].value[i] * factor) - opaque(wide[1].value[i] * factor);
        sum += difference * difference;
      }
    }
    return sum;
  }

  Channel& channel_;
  GradTable& table_;
  const PowerSum* global_squares_;
  Problems findings_;
  Array<PieceSketch> device_profiles_;
  Array<Summary> summaries_;
  Array<std::byte> wanted_;
  Array<std::byte> messages_;
  Array<Slice> slices_;
};

/// Collective. Throws if copies differ by enough to matter. `global_squares` is the global 2-norm's sum of squares.
inline void check_copies(const NormContext& context, const Record& record, const PowerSum& global_squares) {
  if (context.channel == nullptr || context.channel->size() == 1 || !context.call.options.check_replicas) return;
  if (record.agreement.has(Agreement::compare_each_tensor) || record.measurement.hash != 0 ||
      sketch_exceeds(record.measurement.sketch, suspicion_limit(global_squares))) {
    CopyCheck(*context.channel, context.table, &global_squares).run(context.call.operation);
  }
  context.table.list.mark_verified();
}

/// Collective. Throws if copies differ in any bit.
inline void compare_copies_exactly(const NormContext& context) {
  const IeeeMode ieee;
  measure_and_agree(context, nullptr);
  CopyCheck(*context.channel, context.table, nullptr).run(context.call.operation);
}

}  // namespace shardwise::detail
