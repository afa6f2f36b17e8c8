// All the messages of a data-parallel step, worked out once, and the loop that sends them.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <span>
#include <vector>

#include "../collectives/mailboxes.hpp"
#include "../collectives/message_table.hpp"
#include "parallel_parameter.hpp"

namespace shardwise::detail {

using ParallelParameters = std::vector<std::shared_ptr<ParallelParameter>>;

/// It lasts until a parameter is added, frozen or unfrozen.
class StepExchanges {
 public:
  struct Settings {
    std::size_t bucket_bytes;
    bool sums_natively;
    bool all_dense;  // no rank has a strided tensor
    /// Returns the mailboxes of the ranks along some axes. The first call for those axes is collective over them.
    FunctionRef<Mailboxes&(AxisMask)> mailboxes_along{};
  };

  /// What a run needs beside the exchanges themselves.
  struct Context {
    ExecContext exec;
    const bool* accumulates = nullptr;  // on the device
    const bool* skipped = nullptr;      // on the device
    decltype(Packing::before) update{};
  };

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

  /// Collective, since it makes the mailboxes that are missing.
  SHARDWISE_COLD StepExchanges(const ParallelParameters& parameters, const ParallelDevice& device,
                               const Settings& settings, CudaStream stream)
      : parameters_(parameters), device_(device), settings_(settings) {
    const auto is_sent = [](const ParallelParameter& p) { return !p.weights.absent && !p.trained->frozen; };
    for (std::vector<int>& members : group(Role::reduce, is_sent, settings.bucket_bytes))
      buckets.push_back({add_series(Role::reduce, {&members, 1}), std::move(members)});
    clear_frozen = add_all(Role::clear, [](const ParallelParameter& p) { return p.trained->frozen; });
    gather_sums =
        add_all(Role::gather_sums, [&](const ParallelParameter& p) { return is_sent(p) && p.reduced != p.sharded; });
    // The host updates each part of a shard just before it sends it, so it goes through them even on one rank.
    const bool on_cuda = device.operations->on_cuda;
    gather_weights = add_all(Role::gather_weights,
                             [&](const ParallelParameter& p) { return is_sent(p) && (p.sharded != 0 || !on_cuda); });
    table_.upload(*device.operations, stream);
    squares_ = device.operations->allocate_lasting((tiles_ + 1) * sizeof(double));
  }

  /// Whether any sum's squares go into `total_squares`.
  [[nodiscard]] bool measures() const { return measures_; }

  /// Of the latest round's sums.
  void total_squares(Measurement* total, CudaStream stream) const {
    device_.total_squares(static_cast<const double*>(squares_.get()), tiles_, total, stream);
  }

  void run(Series series, const Context& context) {
    for (int index = series.first; index < series.last; ++index) run(index, context);
  }

  /// A series' exchanges must run in order, with no other between them. On CUDA this only enqueues.
  void run(int index, const Context& context) {
    const Exchange& exchange = exchanges_[index];
    Mailboxes& mailboxes = *exchange.mailboxes;
    fill(exchange, exchange.is_separate ? PeerBuffers{} : mailboxes.outboxes(exchange.kind, exchange.bytes()), context);
    const auto use_earlier = [&] {
      if (index > 0 && !exchanges_[index - 1].is_last) use(exchanges_[index - 1], context);
    };
    inboxes_ =
        exchange.is_separate
            ? mailboxes.send_separately(exchange.kind, table_.message(exchange.entry), exchange.size, use_earlier)
            : mailboxes.send(exchange.kind, exchange.bytes(), exchange.sample->sums.memory.type, use_earlier);
    if (!exchange.is_last) return;
    mailboxes.wait();
    use(exchange, context);
  }

 private:
  using Kind = NativeCollective::Kind;
  enum class Role : std::uint8_t { reduce, clear, gather_sums, gather_weights };

  /// One message to each peer.
  struct Exchange {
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
    const int first = exchanges_.size();
    for (const std::vector<int>& members : groups) add_group(role, members);
    return {first, exchanges_.size()};
  }

  void add_group(Role role, std::span<const int> members) {
    const ParallelParameter& sample = *parameters_[members[0]];
    Mailboxes& mailboxes = settings_.mailboxes_along(axes_for(role, sample));
    const bool native = role == Role::reduce && settings_.sums_natively && mailboxes.offers_native_sums();
    const Kind kind = role != Role::reduce ? Kind::all_gather : (native ? Kind::reduce_scatter : Kind::all_to_all);
    const int size = size_of((native ? sample.sums : tensor_for(role, sample)).memory.type);
    for (const bool separate : {false, true}) {
      const auto add_exchange = [&](const MessageTable::Entry& entry) {
        exchanges_.push_back({role, kind, &mailboxes, &sample, size, separate, entry, tiles_});
        if (role == Role::reduce) tiles_ += static_cast<int>(ceil_div(entry.length, Message::tile));
      };
      // A gather that arrives in place is not bounded by the inboxes.
      const std::size_t capacity = mailboxes.capacity() * (!separate ? 1 : (role == Role::reduce ? 2 : 8));
      // Parameters that were added in a row tend to lie in a row.
      for (const int index : members | std::views::reverse) {
        if (separate != (!native && travels_separately(role, *parameters_[index], mailboxes))) continue;
        table_.add_tensor(add_shares(role, index, mailboxes), static_cast<std::int64_t>(capacity / size), add_exchange);
      }
      table_.end_message(add_exchange);
    }
    if (!exchanges_.empty()) exchanges_.back().is_last = true;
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
    measures_ |= range.is_measured && sums.size > 0;
    if (role == Role::reduce) sum_bytes_ += sums.size * size_of(sums.type);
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
    table_.add_share({tensor, box}, first, smaller(part, count - first));
    return first;
  }

  static PackKernel pack_kernel(const Exchange& exchange) {
    const ParameterKernels& kernels = exchange.sample->kernels;
    if (exchange.role == Role::gather_sums) return kernels.pack_sums;
    return exchange.role == Role::gather_weights ? kernels.pack_weights : kernels.pack_gradient;
  }

  static PeerRange others(const Exchange& exchange) {
    return {0, exchange.mailboxes->size() - 1, exchange.mailboxes->own()};
  }

  void fill(const Exchange& exchange, PeerBuffers outboxes, const Context& context) const {
    const Message message = table_.message(exchange.entry);
    // The back end adds in the sums' type, so each term is widened by a sum of its own.
    if (exchange.kind == Kind::reduce_scatter) {
      return exchange.sample->kernels.sum_gradient(
          {.message = message, .peers = {0, exchange.mailboxes->size()}, .messages = outboxes}, context.exec);
    }
    const PeerRange peers = exchange.role == Role::reduce ? others(exchange) : PeerRange{exchange.mailboxes->own()};
    if (peers.count == 0 || (exchange.is_separate && exchange.role == Role::reduce)) return;
    pack_kernel(exchange)({.message = message,
                           .peers = peers,
                           .buffers = outboxes,
                           .zeroes_source = exchange.role == Role::reduce || exchange.role == Role::clear,
                           .uncached = exchange.mailboxes->fills_past_cache(exchange.kind),
                           .before = context.update},
                          context.exec);
  }

  void use(const Exchange& exchange, const Context& context) const {
    const Message message = table_.message(exchange.entry);
    const Mailboxes& mailboxes = *exchange.mailboxes;
    const bool uncached = sum_bytes_ >= 8 << 20;
    if (exchange.role != Role::reduce) {
      if (mailboxes.size() == 1 || exchange.is_separate) return;
      return pack_kernel(exchange)({.message = message,
                                    .peers = others(exchange),
                                    .direction = Direction::unpack,
                                    .buffers = inboxes_,
                                    .uncached = uncached,
                                    .skipped = context.skipped},
                                   context.exec);
    }
    if (exchange.is_separate)
      pack_kernel(exchange)({.message = message, .peers = others(exchange), .zeroes_source = true}, context.exec);
    const bool native = exchange.kind == Kind::reduce_scatter;
    const ParameterKernels& kernels = exchange.sample->kernels;
    (native ? kernels.sum_sums : kernels.sum_gradient)(
        {.message = message,
         .peers = {mailboxes.own()},
         .terms = inboxes_,
         .term_count = native ? 1 : mailboxes.size(),
         .own_term = native ? -1 : mailboxes.own(),
         .divisor = exchange.sample->divisor,
         .accumulates = context.accumulates,
         .squares = static_cast<double*>(squares_.get()) + exchange.first_tile,
         .uncached = uncached},
        context.exec);
  }

  // Only the constructor uses `parameters_` and `settings_`.
  const ParallelParameters& parameters_;
  ParallelDevice device_;
  Settings settings_;
  MessageTable table_;
  Array<Exchange> exchanges_;
  int tiles_ = 0;
  Storage squares_;  // one for each tile of each reduction
  bool measures_ = false;
  std::int64_t sum_bytes_ = 0;
  PeerBuffers inboxes_;  // of the latest exchange
};

}  // namespace shardwise::detail
