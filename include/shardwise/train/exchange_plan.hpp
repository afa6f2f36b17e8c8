// Works out all the messages of a data-parallel step: the buckets, each rank's shares, and how they travel.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <utility>
#include <vector>

#include "../collectives/mailboxes.hpp"
#include "../collectives/message_table.hpp"
#include "parallel_parameter.hpp"

namespace shardwise::detail {

using ParallelParameters = std::vector<std::shared_ptr<ParallelParameter>>;

/// One message to each peer.
struct Exchange {
  using Kind = NativeCollective::Kind;
  enum class Role : std::uint8_t { reduce, clear, gather_sums, gather_weights };

  Role role;
  Kind kind;
  Mailboxes* mailboxes;
  const ParallelParameter* sample;  // its parameters all have this one's kernels for the role
  int size;                         // of an element in the messages
  bool is_separate = false;         // its tensors travel from their own memory
  MessageTable::Entry entry{};
  int first_tile = 0;    // among the squares
  bool is_last = false;  // of its group of parameters

  [[nodiscard]] std::size_t bytes() const { return entry.length * size; }
};

/// It holds until a parameter is added, frozen or unfrozen.
struct ExchangePlan {
  /// The exchanges [first, last).
  struct Series {
    int first = 0;
    int last = 0;
  };

  struct Bucket {
    Series exchanges;
    std::vector<int> parameters;
  };

  /// In the order in which they start.
  std::vector<Bucket> buckets;
  /// Zeroes the gradients of frozen parameters, which are not sent.
  Series clear_frozen;
  /// Where several ranks hold one shard of the state, each has summed only a part of it.
  Series gather_sums;
  Series gather_weights;

  Array<Exchange> exchanges;
  MessageTable table;
  int tiles = 0;          // of all reductions
  bool measures = false;  // some sums' squares are taken as they are formed
  std::int64_t sum_bytes = 0;
};

class ExchangePlanner {
 public:
  struct Settings {
    std::size_t bucket_bytes;
    bool sums_natively;
    bool all_dense;  // no rank has a strided tensor
    /// Returns the mailboxes of the ranks along some axes. The first call for those axes is collective over them.
    FunctionRef<Mailboxes&(AxisMask)> mailboxes_along{};
  };

  /// Collective, since it makes the mailboxes that are missing.
  SHARDWISE_COLD static ExchangePlan plan(const ParallelParameters& parameters, const Settings& settings,
                                          bool on_cuda) {
    return ExchangePlanner(parameters, settings, on_cuda).plan_;
  }

 private:
  using Kind = Exchange::Kind;
  using Role = Exchange::Role;
  using Series = ExchangePlan::Series;

  ExchangePlanner(const ParallelParameters& parameters, const Settings& settings, bool on_cuda)
      : parameters_(parameters), settings_(settings) {
    const auto is_sent = [](const ParallelParameter& p) { return !p.weights.absent && !p.trained->frozen; };
    for (std::vector<int>& members : group(Role::reduce, is_sent, settings.bucket_bytes))
      plan_.buckets.push_back({add_series(Role::reduce, {&members, 1}), std::move(members)});
    plan_.clear_frozen = add_all(Role::clear, [](const ParallelParameter& p) { return p.trained->frozen; });
    plan_.gather_sums =
        add_all(Role::gather_sums, [&](const ParallelParameter& p) { return is_sent(p) && p.reduced != p.sharded; });
    // The host updates each part of a shard just before it sends it, so it goes through them even on one rank.
    plan_.gather_weights = add_all(
        Role::gather_weights, [&](const ParallelParameter& p) { return is_sent(p) && (p.sharded != 0 || !on_cuda); });
  }

  static AxisMask axes_for(Role role, const ParallelParameter& parameter) {
    if (role == Role::clear) return 0;
    if (role == Role::reduce) return parameter.reduced;
    return role == Role::gather_weights ? parameter.sharded : parameter.reduced & ~parameter.sharded;
  }

  static const ViewData& tensor_for(Role role, const ParallelParameter& parameter) {
    if (role == Role::gather_sums) return parameter.sums;
    return role == Role::gather_weights ? parameter.weights : parameter.gradient;
  }

  /// Puts together the parameters that can share messages, last first, as a backward pass finishes them. A group is
  /// closed once it has `most_bytes`, counted on the first rank so that all close it alike.
  std::vector<std::vector<int>> group(Role role, FunctionRef<bool(const ParallelParameter&)> is_included,
                                      std::size_t most_bytes) const {
    struct Open {
      std::uint64_t kind;
      std::size_t bytes = 0;
      std::vector<int> members{};
    };
    std::vector<Open> open;
    std::vector<std::vector<int>> closed;
    for (int i = static_cast<int>(parameters_.size()) - 1; i >= 0; --i) {
      const ParallelParameter& parameter = *parameters_[i];
      if (!is_included(parameter)) continue;
      const ViewData& tensor = tensor_for(role, parameter);
      const std::uint64_t kind = hash_of(axes_for(role, parameter), tensor.memory.type, bits_of(parameter.divisor));
      auto found = std::ranges::find(open, kind, &Open::kind);
      if (found == open.end()) found = open.insert(found, {kind});
      found->members.push_back(i);
      found->bytes += tensor.block_at({}).count() * size_of(tensor.memory.type);
      if (found->bytes < most_bytes) continue;
      closed.push_back(std::move(found->members));
      open.erase(found);
    }
    for (Open& rest : open) closed.push_back(std::move(rest.members));
    return closed;
  }

  Series add_all(Role role, FunctionRef<bool(const ParallelParameter&)> is_included) {
    return add_series(role, group(role, is_included, SIZE_MAX));
  }

  Series add_series(Role role, std::span<const std::vector<int>> groups) {
    const int first = plan_.exchanges.size();
    for (const std::vector<int>& members : groups) add_group(role, members);
    return {first, plan_.exchanges.size()};
  }

  void add_group(Role role, std::span<const int> members) {
    const ParallelParameter& sample = *parameters_[members[0]];
    Mailboxes& mailboxes = settings_.mailboxes_along(axes_for(role, sample));
    const bool native = role == Role::reduce && settings_.sums_natively && mailboxes.offers_native_sums();
    const Kind kind = role != Role::reduce ? Kind::all_gather : (native ? Kind::reduce_scatter : Kind::all_to_all);
    const int size = size_of((native ? sample.sums : tensor_for(role, sample)).memory.type);
    for (const bool separate : {false, true}) {
      const auto add_exchange = [&](const MessageTable::Entry& entry) {
        plan_.exchanges.push_back({role, kind, &mailboxes, &sample, size, separate, entry, plan_.tiles});
        if (role == Role::reduce) plan_.tiles += static_cast<int>(ceil_div(entry.length, Message::tile));
      };
      // A gather that arrives in place is not bounded by the inboxes.
      const std::size_t capacity = mailboxes.capacity() * (!separate ? 1 : (role == Role::reduce ? 2 : 8));
      // Parameters that were added in a row tend to lie in a row.
      for (const int index : members | std::views::reverse) {
        if (separate != (!native && travels_separately(role, *parameters_[index], mailboxes))) continue;
        plan_.table.add_tensor(add_shares(role, index, mailboxes), static_cast<std::int64_t>(capacity / size),
                               add_exchange);
      }
      plan_.table.end_message(add_exchange);
    }
    if (!plan_.exchanges.empty()) plan_.exchanges.back().is_last = true;
  }

  /// All peers decide alike.
  [[nodiscard]] bool travels_separately(Role role, const ParallelParameter& parameter,
                                        const Mailboxes& mailboxes) const {
    const ViewData& tensor = tensor_for(role, parameter);
    const std::size_t bytes = tensor.count * size_of(tensor.memory.type) / mailboxes.size();
    bool separately =
        settings_.all_dense && mailboxes.prefers_separate_messages() && bytes >= mailboxes.capacity() / 32;
    for (int peer = 0; separately && peer < mailboxes.size(); ++peer)
      separately = BlockInMemory(tensor, parameter.shard.block_at(coords_of(role, parameter, peer))).strides.dense();
    return separately;
  }

  static Coords coords_of(Role role, const ParallelParameter& parameter, int peer) {
    return Peer(parameter.weights.grid, {.reduced = axes_for(role, parameter)}, peer).at;
  }

  /// Returns what the tensor's ranges have in common.
  MessageRange add_shares(Role role, int index, const Mailboxes& mailboxes) {
    const ParallelParameter& parameter = *parameters_[index];
    const Memory& sums = parameter.sums.memory;
    MessageRange range{.tensor = index, .is_measured = role == Role::reduce && parameter.is_measured};
    for (int peer = 0; peer < mailboxes.size(); ++peer) {
      const std::int64_t first = add_share(role, parameter, coords_of(role, parameter, peer));
      if (peer == mailboxes.own() && role == Role::reduce)
        range.sums = static_cast<std::byte*>(sums.data) + first * size_of(sums.type);
    }
    plan_.measures |= range.is_measured && sums.size > 0;
    if (role == Role::reduce) plan_.sum_bytes += sums.size * size_of(sums.type);
    return range;
  }

  /// Returns where in its block the share begins.
  std::int64_t add_share(Role role, const ParallelParameter& parameter, const Coords& at) {
    const Grid& grid = parameter.weights.grid;
    const Box box = (role == Role::clear ? parameter.gradient : parameter.shard).block_at(at);
    const ViewData& tensor = tensor_for(role, parameter);
    const std::int64_t count = tensor.count > 0 ? box.count() : 0;
    // Ranks that hold the same shard divide the work of summing it.
    const AxisMask copies =
        role == Role::reduce || role == Role::gather_sums ? parameter.reduced & ~parameter.sharded : 0;
    const std::int64_t part =
        ceil_div(count, ranks_along(grid, copies) * MessageRange::alignment) * MessageRange::alignment;
    const std::int64_t first = smaller(count, part * index_along(grid, copies, at));
    plan_.table.add_share({tensor, box}, first, smaller(part, count - first));
    return first;
  }

  const ParallelParameters& parameters_;
  const Settings& settings_;
  ExchangePlan plan_;
};

}  // namespace shardwise::detail
