// Runs the exchanges of a data-parallel step: it fills the outboxes, sends them, and sums or unpacks what arrives.
#pragma once

#include <utility>

#include "exchange_plan.hpp"

namespace shardwise::detail {

class StepExchanges {
 public:
  /// What a run needs beside the exchanges themselves.
  struct Context {
    ExecContext exec;
    const bool* accumulates = nullptr;  // on the device
    const bool* skipped = nullptr;      // on the device
    decltype(Packing::before) update{};
  };

  /// Copies the plan's table to the device, in order on `stream`.
  SHARDWISE_COLD StepExchanges(ExchangePlan plan, const ParallelDevice& device, CudaStream stream)
      : plan_(std::move(plan)),
        device_(device),
        squares_(device.operations->allocate_lasting((plan_.tiles + 1) * sizeof(double))) {
    plan_.table.upload(*device.operations, stream);
  }

  [[nodiscard]] const ExchangePlan& plan() const { return plan_; }

  /// Of the latest round's sums.
  void total_squares(Measurement* total, CudaStream stream) const {
    device_.total_squares(static_cast<const double*>(squares_.get()), plan_.tiles, total, stream);
  }

  void run(ExchangePlan::Series series, const Context& context) {
    for (int index = series.first; index < series.last; ++index) run(index, context);
  }

  /// A series' exchanges must run in order, with no other between them. On CUDA this only enqueues.
  void run(int index, const Context& context) {
    const Exchange& exchange = plan_.exchanges[index];
    Mailboxes& mailboxes = *exchange.mailboxes;
    fill(exchange, exchange.is_separate ? PeerBuffers{} : mailboxes.outboxes(exchange.kind, exchange.bytes()), context);
    const auto use_earlier = [&] {
      if (index > 0 && !plan_.exchanges[index - 1].is_last) use(plan_.exchanges[index - 1], context);
    };
    inboxes_ =
        exchange.is_separate
            ? mailboxes.send_separately(exchange.kind, plan_.table.message(exchange.entry), exchange.size, use_earlier)
            : mailboxes.send(exchange.kind, exchange.bytes(), exchange.sample->sums.memory.type, use_earlier);
    if (!exchange.is_last) return;
    mailboxes.wait();
    use(exchange, context);
  }

 private:
  using Kind = Exchange::Kind;
  using Role = Exchange::Role;

  static PackKernel pack_kernel(const Exchange& exchange) {
    const ParameterKernels& kernels = exchange.sample->kernels;
    if (exchange.role == Role::gather_sums) return kernels.pack_sums;
    return exchange.role == Role::gather_weights ? kernels.pack_weights : kernels.pack_gradient;
  }

  static PeerRange others(const Exchange& exchange) {
    return {0, exchange.mailboxes->size() - 1, exchange.mailboxes->own()};
  }

  void fill(const Exchange& exchange, PeerBuffers outboxes, const Context& context) const {
    const Message message = plan_.table.message(exchange.entry);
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
    const Message message = plan_.table.message(exchange.entry);
    const Mailboxes& mailboxes = *exchange.mailboxes;
    const bool uncached = plan_.sum_bytes >= 8 << 20;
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

  ExchangePlan plan_;
  ParallelDevice device_;
  Storage squares_;      // one for each tile of each reduction
  PeerBuffers inboxes_;  // of the latest exchange
};

}  // namespace shardwise::detail
