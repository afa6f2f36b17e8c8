// A move as a list of rounds with every address worked out, and the loop that runs them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "../comm/channel.hpp"
#include "move_kernels.hpp"

namespace shardwise::detail {

/// Takes reduced values as doubles, in place of a target.
using SumConsumer = FunctionRef<void(double* values, std::int64_t count)>;

/// A round is local tasks, then one exchange or native collective, then more local tasks.
class Schedule {
 public:
  /// Empties it for another move, and keeps its memory.
  void reset(Channel& channel, const DeviceOperations& device, SumConsumer consumer) {
    channel_ = &channel;
    device_ = &device;
    consumer_ = consumer;
    clear();
  }

  void clear() {
    tasks_.clear();
    transfers_.clear();
    combinations_.clear();
    sends_.clear();
    receives_.clear();
    rounds_.clear();
    open_ = {};
  }

  [[nodiscard]] Channel& channel() const { return *channel_; }
  [[nodiscard]] int rounds() const { return rounds_.size(); }
  [[nodiscard]] int length() const { return tasks_.size() + sends_.size() + receives_.size(); }

  // These add to the round that is being built.

  void zero(void* to, std::size_t bytes) { tasks_.push_back({.kind = Task::zero, .to = to, .length = bytes}); }

  void copy(void* to, const void* from, std::size_t bytes) {
    tasks_.push_back({.kind = Task::copy, .to = to, .from = from, .length = bytes});
  }

  void transfer(TransferKernel kernel, const Transfer& job) {
    tasks_.push_back({.kind = Task::transfer, .index = transfers_.size()});
    transfers_.push_back({kernel, job});
  }

  void combine(CombineKernel kernel, const Combination& job) {
    tasks_.push_back({.kind = Task::combine, .index = combinations_.size()});
    combinations_.push_back({kernel, job});
  }

  void consume(void* values, std::size_t count) {
    tasks_.push_back({.kind = Task::consume, .to = values, .length = count});
  }

  void send(int mesh_rank, const void* data, std::size_t bytes) {
    sends_.push_back({channel_->member(mesh_rank), data, bytes});
  }

  void receive(int mesh_rank, void* data, std::size_t bytes) {
    receives_.push_back({channel_->member(mesh_rank), data, bytes});
  }

  /// The round's messages go here among its tasks, or if `native` is not null, its collective does.
  void communicate(Channel* native = nullptr, const NativeCollective& call = {}) {
    open_.after = tasks_.size();
    open_.native = native;
    open_.call = call;
  }

  /// If it `overlaps_next`, its last tasks run during the next round's transfer.
  void end_round(bool overlaps_next = false) {
    open_.end = {tasks_.size(), sends_.size(), receives_.size()};
    open_.overlaps_next = overlaps_next;
    rounds_.push_back(open_);
    open_ = {.begin = open_.end, .after = tasks_.size()};
  }

  /// Rounds must run in order. On CUDA this only enqueues.
  [[gnu::noinline]] void run_round(int index, const ExecContext& context, std::uint64_t plan = 0) {
    const Round& round = rounds_[index];
    const Round* earlier = index > 0 && rounds_[index - 1].overlaps_next ? &rounds_[index - 1] : nullptr;
    run_tasks(round.begin.task, round.after, context);
    if (device_->on_cuda) return enqueue_rest(round, earlier != nullptr, context);
    const auto finish_earlier = [&] { run_tasks(earlier->after, earlier->end.task, context); };
    transmit(round, {.plan = plan, .meanwhile = earlier != nullptr ? finish_earlier : FunctionRef<void()>{}});
    if (!round.overlaps_next) run_tasks(round.after, round.end.task, context);
  }

  /// NCCL blocks the host when it first meets a peer, or a collective of some size. So this sends zeros to each
  /// peer, and through each collective, that the schedule uses.
  SHARDWISE_COLD void connect(CudaStream stream) const {
    const auto zeros = [&](std::size_t bytes) {
      Storage memory = device_->allocate(bytes, stream);
      device_->zero(memory.get(), bytes, stream);
      return memory;
    };
    constexpr std::size_t length = 16;
    const Storage spare = zeros(length * (channel_->size() + 1));
    Array<std::uint8_t> directions;
    directions.assign(channel_->size(), 0);
    for (const Send& send : sends_) directions[send.peer] |= 1;
    for (const Receive& receive : receives_) directions[receive.peer] |= 2;
    Array<Send> sends;
    Array<Receive> receives;
    for (int peer = 0; peer < channel_->size(); ++peer) {
      if ((directions[peer] & 1) != 0) sends.push_back({peer, spare.get(), length});
      if ((directions[peer] & 2) != 0)
        receives.push_back({peer, static_cast<std::byte*>(spare.get()) + length * (peer + 1), length});
    }
    channel_->exchange(sends, receives);

    std::uint64_t classes_met[4] = {};
    for (const Round& round : rounds_) {
      if (round.native == nullptr) continue;
      const int ranks = round.native->size();
      std::uint64_t& met = classes_met[static_cast<int>(round.call.kind)];
      if ((met & round.call.size_class(ranks)) != 0) continue;
      met |= round.call.size_class(ranks);
      const std::size_t bytes =
          smaller(round.call.bytes, (NativeCollective::largest_size_class / ranks / length + 1) * length);
      const Storage in = zeros(bytes * ranks);
      const Storage out = zeros(bytes * ranks);
      round.native->run({round.call.kind, bytes, round.call.type, in.get(), out.get()});
    }
  }

 private:
  struct Task {
    enum Kind : std::uint8_t { zero, copy, transfer, combine, consume };
    Kind kind;
    int index = 0;  // of a transfer or a combination
    void* to = nullptr;
    const void* from = nullptr;
    std::size_t length = 0;
  };

  template <class Kernel, class Job>
  struct Launch {
    Kernel kernel;
    Job job;
  };

  struct Offsets {
    int task = 0;
    int send = 0;
    int receive = 0;
  };

  struct Round {
    Offsets begin{};
    int after = 0;  // the first task that follows the communication
    Offsets end{};
    Channel* native = nullptr;
    NativeCollective call{};
    bool overlaps_next = false;
  };

  void transmit(const Round& round, const ExchangeOptions& options) const {
    if (round.native != nullptr) return round.native->run(round.call);
    channel_->exchange({sends_.data() + round.begin.send, sends_.data() + round.end.send},
                       {receives_.data() + round.begin.receive, receives_.data() + round.end.receive}, options);
  }

  /// On a GPU, tasks that overlap the next transfer go on a second stream.
  void enqueue_rest(const Round& round, bool earlier_overlaps, const ExecContext& context) {
    transmit(round, {});
    if (round.overlaps_next && !second_stream_) second_stream_ = device_->make_stream();
    const auto second = static_cast<CudaStream>(second_stream_.get());
    if (earlier_overlaps) device_->order(second, context.stream);
    if (round.overlaps_next) device_->order(context.stream, second);
    run_tasks(round.after, round.end.task, {context.cores, round.overlaps_next ? second : context.stream});
  }

  void copy(const Task& task, const ExecContext& context) const {
    const auto bytes = static_cast<std::int64_t>(task.length);
    const int workers = device_->on_cuda ? 1 : workers_for(context.cores, bytes);
    if (workers == 1) return device_->copy(task.to, task.from, task.length, context.stream);
    split_among(workers, bytes, 4096, [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
      std::memcpy(static_cast<std::byte*>(task.to) + begin, static_cast<const std::byte*>(task.from) + begin,
                  static_cast<std::size_t>(end - begin));
    });
  }

  void run_tasks(int begin, int end, const ExecContext& context) const {
    for (const Task& task : std::span(tasks_.data() + begin, tasks_.data() + end)) {
      switch (task.kind) {
        case Task::zero:
          device_->zero(task.to, task.length, context.stream);
          break;
        case Task::copy:
          copy(task, context);
          break;
        case Task::transfer:
          transfers_[task.index].kernel(transfers_[task.index].job, context.stream);
          break;
        case Task::combine:
          combinations_[task.index].kernel(combinations_[task.index].job, context);
          break;
        case Task::consume:
          consumer_(static_cast<double*>(task.to), static_cast<std::int64_t>(task.length));
          break;
      }
    }
  }

  Channel* channel_ = nullptr;
  const DeviceOperations* device_ = nullptr;
  SumConsumer consumer_;
  Array<Task> tasks_;
  Array<Launch<TransferKernel, Transfer>> transfers_;
  Array<Launch<CombineKernel, Combination>> combinations_;
  Array<Send> sends_;
  Array<Receive> receives_;
  Array<Round> rounds_;
  Round open_;
  Storage second_stream_;
};

}  // namespace shardwise::detail
