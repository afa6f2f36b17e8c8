// A plan without its types: the schedule that it made once, and each run of it.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "../comm/work_queue.hpp"
#include "move_calls.hpp"

namespace shardwise::detail {

/// What the plans of one group of ranks share on one device. They run one after the other.
struct PlanGroup {
  std::uint64_t id = 0;
  bool on_cuda = false;
  std::shared_ptr<Channel> channel;
  MoveScratch scratch;
  Storage last_run;  // on CUDA, an event that orders replays of graphs, which are not on the channel's stream
  std::unique_ptr<WorkQueue> queue;  // null unless a thread advances them
};

class PlanGroups {
 public:
  static PlanGroups& of(MeshState& mesh) { return mesh.root().scratch.get<PlanGroups>(); }

  ~PlanGroups() {
    // A forked child lacks the threads, and would wait for them for ever.
    for (const auto& group : groups_) {
      if (!process_.is_this_one()) std::ignore = group->queue.release();
    }
  }

  /// The first call for a group and a device is collective over that group.
  PlanGroup& group_for(MeshState& root, const RankGroup& ranks, bool on_cuda) {
    for (const auto& group : groups_) {
      if (group->id == ranks.id() && group->on_cuda == on_cuda) return *group;
    }
    const std::shared_ptr<Channel> all = on_cuda ? root.cuda : root.host;
    const std::shared_ptr<Channel> own = all->subgroup(ranks, Channel::Purpose::plans);
    PlanGroup& group = *groups_.emplace_back(std::make_unique<PlanGroup>());
    group.id = ranks.id();
    group.on_cuda = on_cuda;
    group.channel = own ? own : all;
    if (own) own->announce("a plan");
    if (on_cuda) return group;
    if (own && own->allows_threads()) {
      group.queue = std::make_unique<WorkQueue>();
      group.queue->start_thread();
    } else {
      root.finish_plans = [](MeshState& mesh) { of(mesh).unthreaded_.finish_all(mesh.cores); };
    }
    return group;
  }

  /// Groups with no thread share a queue, so that their plans run in the order in which they were started.
  WorkQueue& queue_of(const PlanGroup& group) { return group.queue ? *group.queue : unthreaded_; }

 private:
  OwningProcess process_;
  WorkQueue unthreaded_;
  std::vector<std::unique_ptr<PlanGroup>> groups_;
};

/// The call that makes a plan.
struct PlanCall {
  const char* operation = "plan";
  Reductions reductions = Reductions::ordered;
  /// Something more that all ranks must pass alike.
  NamedValue agreed;
  /// The plan is the library's own and is started once, straight away. It may be destroyed in flight.
  bool runs_once = false;
};

class PlanState final : WorkQueue::Work {
 public:
  /// Collective.
  SHARDWISE_COLD PlanState(std::shared_ptr<MeshState> mesh, MoveContext context, Reductions reductions,
                           ViewSource targets, ViewSource sources)
      : PlanState(std::move(mesh), context.grid, *context.kernels.device,
                  {.reductions = reductions, .agreed = {"native sums", reductions == Reductions::native}},
                  [&](CollectiveCall& call, MoveLists& lists) {
                    lists.start_with(sources);
                    targets(lists.targets);
                    check_moves(call, lists, context.route);
                    lists.groups.push_back({context.kernels, context.route, {lists.moves.begin(), lists.moves.end()}});
                  }) {}

  /// Collective. `list` fills in the moves and their groups, and checks them.
  PlanState(std::shared_ptr<MeshState> mesh, const Grid& grid, const DeviceOperations& device, const PlanCall& made_by,
            FunctionRef<void(CollectiveCall&, MoveLists&)> list)
      : mesh_(std::move(mesh)), device_(device), in_flight_(PlansInFlight::of(*mesh_)), runs_once_(made_by.runs_once) {
    collectively(*mesh_, grid, made_by.operation, [&](CollectiveCall& call) {
      MoveLists& lists = MoveLists::of(call.state);
      call.uses_elements = false;
      call.agree({made_by.agreed, {"on cuda", device_.on_cuda}}, [&] {
        list(call, lists);
        for (Move& move : lists.moves) move = {keep(*move.from, false), keep(*move.to, true)};
        memory_.set(views_.entries);
        list_streams(lists.moves, streams_);
        if (device_.on_cuda) finished_ = device_.make_event();
        // All take the first rank's count, so that two meshes over one back end never have plans with one number.
        static std::atomic<std::uint32_t> plans_made = 0;
        call.payload()[0] = ++plans_made;
      });
      number_ = static_cast<std::uint64_t>(call.payload()[0]);
      build(grid,
            {.scratch_limit = mesh_->scratch_limit, .reductions = made_by.reductions, .all_dense = call.all_dense()},
            lists.groups);
    });
  }

  PlanState(const PlanState&) = delete;
  PlanState& operator=(const PlanState&) = delete;

  /// A run that is in flight is finished first, so that the peers get their data and nothing is written later.
  ~PlanState() {
    if (!is_started_ || !process_.is_this_one()) return;
    try {
      mesh_->run_beside_plans("a plan's destructor", [&] {
        finish_run();
        if (device_.on_cuda && !device_.is_capturing(cuda().stream())) cuda().drain();
        // While the stack unwinds, that exception is the error.
        if (!runs_once_ && std::uncaught_exceptions() == 0)
          fail<MeshFailure>({"the plan was destroyed in flight; call wait() first"});
      });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the mesh's next call reports it
    }
    end_run();
  }

  void start() {
    mesh_->run_beside_plans("a plan's start", [&] {
      if (is_started_) fail({"start: this plan is already in flight; call wait() first"});
      require_owners("start");
      Problems problems;
      in_flight_.check(memory_.entries(), false, problems, memory_.sequence);
      for (const ViewData* copy : copies_) {
        if (*copy->is_stale)
          problems.add({label_of(*copy), " is older than its master weights; call params.refresh first"});
      }
      if (!problems.empty()) fail_alone("start", problems);
      in_flight_.add(memory_);
      for (const ViewData* view : owned_) view->owner.hold();
      is_started_ = true;
      next_round_ = checks_number_first_ ? -1 : 0;
      device_.on_cuda ? enqueue() : queue_->push(*this, is_urgent_);
    });
  }

  void wait() {
    try {
      mesh_->run_beside_plans("a plan's wait", [&] {
        if (!is_started_) fail({"wait: this plan is not in flight; call start() first"});
        finish_run();
        end_run();
        require_owners("wait");
      });
    } catch (const MeshFailure&) {
      end_run();
      throw;
    }
  }

 private:
  const ViewData* keep(const ViewData& view, bool is_target) {
    const ViewData* kept = views_.keep(view);
    views_.add({view.memory, kept, {.argument = is_target ? 1 : 0, .is_gradient = false, .is_overwritten = is_target}});
    if (view.owner.watches()) owned_.push_back(kept);
    if (is_target && view.copy_is_stale != nullptr) masters_.push_back(kept);
    if (!is_target && view.is_stale != nullptr) copies_.push_back(kept);
    return kept;
  }

  void build(const Grid& grid, MoveSettings settings, std::span<const MoveGroup> moves) {
    const RankGroup ranks = mesh_->ranks_in_stage(grid);
    PlanGroups& groups = PlanGroups::of(*mesh_);
    PlanGroup& group = groups.group_for(mesh_->root(), ranks, device_.on_cuda);
    queue_ = &groups.queue_of(group);
    memory_.sequence = &group;
    number_ |= ranks.id() << 32;

    Phase phase;
    bool sums_natively = false;
    std::size_t bytes = 0;  // a bound on what goes to one peer
    for (const auto& [kernels, route, alike] : moves) {
      const Phase own{.peers = route.crossing | route.reduced};
      phase.peers |= own.peers;
      sums_natively |= settings.reductions == Reductions::native && route.reduced != 0;
      for (const auto [from, to] : alike) {
        // The second phase of an all-reduce gathers the target's whole block, which may be longer than the source's.
        const std::int64_t count = longest_block({route.replicated != 0 ? to : from, to}, own);
        bytes += count * larger(size_of(from->memory.type), size_of(to->memory.type));
      }
    }
    // Such sums may need another communicator, which is made over the group's own.
    if (sums_natively) queue_->finish_all(mesh_->cores);

    const int peers = ranks_along(grid, phase.peers);
    is_urgent_ = bytes >= 1 << 19;
    // Once MPI has begun a large transfer it cannot be called off, and a native collective can carry no number.
    checks_number_first_ =
        !device_.on_cuda && (sums_natively || bytes * (peers - 1) > ExchangeOptions::most_numbered_bytes);
    settings.copies_natively = device_.on_cuda || checks_number_first_;
    if (checks_number_first_) list_number_messages(grid, phase, *group.channel);

    Mover mover(*group.channel, {.device = &device_}, group.scratch, settings, {}, &schedule_);
    move_groups(mover, moves);
    if (!device_.on_cuda) return;
    try {
      if (!group.last_run) group.last_run = device_.make_event();
      last_run_ = group.last_run.get();
      if (!runs_once_) schedule_.connect(cuda().stream());
    } catch (const Error& error) {
      throw MeshFailure(error.reason());  // the other ranks have gone on
    }
  }

  void list_number_messages(const Grid& grid, const Phase& phase, const Channel& channel) {
    const int peers = ranks_along(grid, phase.peers);
    std::byte* bytes = number_bytes_.resize(peers);
    for (int number = 0; number < peers; ++number) {
      bytes[number] = {};
      const int peer = Peer(grid, phase, number).rank;
      if (peer == grid.rank) continue;
      number_sends_.push_back({channel.member(peer), &number_, 1});
      number_receives_.push_back({channel.member(peer), bytes + number, 1});
    }
  }

  [[nodiscard]] CudaChannel& cuda() const { return static_cast<CudaChannel&>(schedule_.channel()); }

  void require_owners(const char* operation) const {
    for (const ViewData* view : owned_) {
      if (view->owner.expired()) fail({operation, ": the plan's tensor ", label_of(*view), " ", owner_is_gone});
    }
  }

  void enqueue() {
    CudaStream stream = cuda().stream();
    for (CudaStream used : streams_) device_.order(used, stream);
    const bool capturing = device_.is_capturing(stream);
    device_.await(last_run_, stream, capturing);
    for (int round = 0; round < schedule_.rounds(); ++round) schedule_.run_round(round, {{}, stream});
    device_.record(last_run_, stream, capturing);
    device_.record(finished_.get(), stream, false);
  }

  bool advance(const Cores& cores) override {
    try {
      if (next_round_ < 0) {
        schedule_.channel().exchange(number_sends_, number_receives_, {.plan = number_});
      } else if (next_round_ < schedule_.rounds()) {
        schedule_.run_round(next_round_, {cores}, checks_number_first_ ? 0 : number_);
      }
    } catch (const std::exception&) {
      schedule_.channel().abort();  // so that the peers need not wait until this rank calls `wait`
      throw;
    }
    return ++next_round_ >= schedule_.rounds();
  }

  void finish_run() {
    if (!device_.on_cuda) queue_->finish(*this, mesh_->cores);
    for (int i = 0; device_.on_cuda && i < streams_.size(); ++i) device_.await(finished_.get(), streams_[i], false);
    for (const ViewData* view : masters_) {
      if (!view->owner.expired()) view->note_write();
    }
  }

  /// Once it returns, no thread of ours touches the tensors.
  void end_run() noexcept {
    if (!std::exchange(is_started_, false)) return;
    if (!device_.on_cuda) queue_->withdraw(*this);
    in_flight_.remove(memory_);
    for (const ViewData* view : owned_) view->owner.let_go();
  }

  std::shared_ptr<MeshState> mesh_;
  const DeviceOperations& device_;
  PlansInFlight& in_flight_;
  bool runs_once_;
  OwningProcess process_;
  WorkQueue* queue_ = nullptr;

  TensorList views_;
  Array<const ViewData*> owned_;    // by the library, and so checked at each run
  Array<const ViewData*> masters_;  // targets whose 16-bit copies a run makes stale
  Array<const ViewData*> copies_;   // sources that are such copies
  PlanMemory memory_;
  Array<CudaStream> streams_;
  void* last_run_ = nullptr;
  Storage finished_;  // an event

  Schedule schedule_;
  std::uint64_t number_ = 0;
  /// The number goes in an exchange of its own, and not with the data.
  bool checks_number_first_ = false;
  Array<Send> number_sends_;
  Array<Receive> number_receives_;
  Array<std::byte> number_bytes_;

  bool is_urgent_ = false;
  bool is_started_ = false;
  int next_round_ = 0;
};

}  // namespace shardwise::detail
