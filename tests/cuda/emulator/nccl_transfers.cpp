// The fake NCCL's groups: how they connect to their peers, and how they move data once their stream runs them.
#include <algorithm>
#include <ranges>

#include "communicator.hpp"

namespace emulator {
namespace {

using Kind = Transfer::Kind;

// An open group belongs to its thread in the real NCCL too.
thread_local int group_depth = 0;
thread_local std::vector<Group> open_groups;

Message read_message(const Transfer& transfer) {
  const auto* bytes = static_cast<const char*>(transfer.from);
  return {bytes, bytes + transfer.bytes};
}

void deliver(const ncclComm& comm, const Message& message, const Transfer& transfer, std::size_t position) {
  if (message.size() != transfer.bytes)
    return report_fault(comm.gpu, cudaErrorInvalidValue, "NCCL messages differ in size");
  std::ranges::copy(message, static_cast<char*>(transfer.to) + position * transfer.bytes);
}

/// It starts at the last rank, since NCCL promises no order.
template <class T>
void deliver_sum(const ncclComm& comm, const World::Gather& shared, const Transfer& transfer) {
  const std::size_t count = transfer.bytes / sizeof(T) / (transfer.scatters ? comm.size : 1);
  T* out = static_cast<T*>(transfer.to);
  std::fill_n(out, count, T{0});
  for (const auto& [rank, part] : std::views::reverse(shared.parts)) {
    if (part.size() != transfer.bytes) return report_fault(comm.gpu, cudaErrorInvalidValue, "NCCL sums differ in size");
    const T* terms = reinterpret_cast<const T*>(part.data()) + (transfer.scatters ? comm.rank * count : 0);
    std::transform(out, out + count, terms, out, std::plus<>());
  }
}

bool gather(ncclComm& comm, Transfer& transfer) {
  const bool is_new = !transfer.gather_number;
  const int number = is_new ? comm.gathers_started++ : *transfer.gather_number;
  transfer.gather_number = number;
  World::Gather& shared = comm.world->gathers[number];
  if (is_new) shared.parts[comm.rank] = read_message(transfer);
  if (std::ssize(shared.parts) < comm.size) return false;
  if (is_new) comm.world->wake_all();
  if (transfer.sum_type) {
    (transfer.sum_type == ncclFloat64 ? deliver_sum<double> : deliver_sum<float>)(comm, shared, transfer);
  } else {
    for (const auto& [rank, part] : shared.parts) deliver(comm, part, transfer, rank);
  }
  if (++shared.readers == comm.size) comm.world->gathers.erase(number);
  return true;
}

/// Returns whether the transfer is over. A send never waits for its receiver.
bool attempt(ncclComm& comm, Transfer& transfer) {
  const int parts = transfer.kind == Kind::gather && !transfer.sum_type ? comm.size : 1;
  const std::size_t written = transfer.bytes * parts / (transfer.scatters ? comm.size : 1);
  if (transfer.kind != Kind::receive && !check_access(comm.gpu, transfer.from, transfer.bytes, "NCCL")) return true;
  if (transfer.kind != Kind::send && !check_access(comm.gpu, transfer.to, written, "NCCL")) return true;
  if (transfer.kind == Kind::gather) return gather(comm, transfer);
  World& world = *comm.world;
  if (transfer.kind == Kind::send) {
    world.messages[{comm.rank, transfer.peer}].push_back(read_message(transfer));
    gpu_at(world.members[transfer.peer]->gpu).changed.notify_all();
    return true;
  }
  std::list<Message>& inbox = world.messages[{transfer.peer, comm.rank}];
  if (inbox.empty()) return false;
  deliver(comm, inbox.front(), transfer, 0);
  inbox.pop_front();
  return true;
}

bool run(Group& group) {
  ncclComm& comm = *group.comm;
  if (comm.status.aborted || comm.status.destroyed) return true;
  if (comm.broken) return false;
  bool all_done = true;
  // Sends go first. Otherwise a rank's message to itself could reach the second of two receives.
  for (const bool sends : {true, false}) {
    for (Transfer& transfer : group.transfers) {
      if ((transfer.kind == Kind::send) != sends) continue;
      transfer.done = transfer.done || attempt(comm, transfer);
      all_done &= transfer.done;
    }
  }
  return all_done;
}

/// Tells the peers of every direction that this group needs.
void offer_connections(const Group& group) {
  const ncclComm& comm = *group.comm;
  World& world = *comm.world;
  for (const Transfer& transfer : group.transfers) {
    if (transfer.kind == Kind::gather) {
      if (world.gatherers_connected.insert(comm.rank).second && std::ssize(world.gatherers_connected) == comm.size)
        world.wake_all();
    } else if (transfer.kind == Kind::send ? world.senders_connected.emplace(comm.rank, transfer.peer).second
                                           : world.receivers_connected.emplace(transfer.peer, comm.rank).second) {
      gpu_at(world.members[transfer.peer]->gpu).changed.notify_all();
    }
  }
}

ncclResult_t close(const Group& group) {
  ncclComm& comm = *group.comm;
  ++comm.status.groups;
  offer_connections(group);
  if (!comm.status.blocking) {
    ++comm.status.threads_started;
    comm.deferred = group;
    return ncclInProgress;
  }
  block_until(comm.gpu, [&] { return is_connected(group) || failure_of(comm) != ncclSuccess; });
  return failure_of(comm) != ncclSuccess ? failure_of(comm) : launch(group);
}

ncclResult_t add_to_group(ncclComm& comm, Stream& stream, const Transfer& transfer) {
  if (comm.deferred || comm.status.finalized || comm.world->joined < comm.size) return ncclInvalidUsage;
  if (transfer.peer < 0 || transfer.peer >= comm.size || stream.gpu != comm.gpu) return ncclInvalidArgument;
  if (transfer.bytes == 0 && transfer.kind == Kind::gather) return ncclSuccess;
  const auto is_pageable = [&](const void* buffer) { return transfer.bytes > 0 && find_allocation(buffer) == nullptr; };
  if ((transfer.kind != Kind::receive && is_pageable(transfer.from)) ||
      (transfer.kind != Kind::send && is_pageable(transfer.to)))
    return ncclInvalidUsage;
  auto group = std::ranges::find(open_groups, &comm, &Group::comm);
  if (group == open_groups.end()) group = open_groups.insert(group, {&comm, &stream, {}});
  // The real NCCL allows several streams in a group, but this one does not.
  if (group->stream != &stream) return ncclInvalidUsage;
  group->transfers.push_back(transfer);
  if (transfer.kind == Kind::send) {
    ++comm.status.sends;
    if (reinterpret_cast<std::uintptr_t>(transfer.from) % 16 != 0) ++comm.status.misaligned_sends;
  }
  return ncclSuccess;
}

/// A call outside a group is a group of its own.
ncclResult_t add(ncclComm_t comm, cudaStream_t stream, const Transfer& transfer) {
  return communicator_call(comm, [&] {
    const ncclResult_t result = add_to_group(*comm, resolve(stream), transfer);
    return group_depth > 0 || open_groups.empty() ? result : close(std::exchange(open_groups, {})[0]);
  });
}

std::size_t bytes_of(std::size_t count, ncclDataType_t type) {
  if (type == ncclInt64 || type == ncclUint64 || type == ncclFloat64) return 8 * count;
  if (type == ncclInt32 || type == ncclUint32 || type == ncclFloat32) return 4 * count;
  return type == ncclFloat16 || type == ncclBfloat16 ? 2 * count : count;
}

}  // namespace

bool is_connected(const Group& group) {
  const ncclComm& comm = *group.comm;
  const World& world = *comm.world;
  return std::ranges::all_of(group.transfers, [&](const Transfer& transfer) {
    if (transfer.kind == Kind::gather) return std::ssize(world.gatherers_connected) == comm.size;
    return transfer.kind == Kind::send ? world.receivers_connected.contains({comm.rank, transfer.peer})
                                       : world.senders_connected.contains({transfer.peer, comm.rank});
  });
}

ncclResult_t launch(const Group& group) {
  ncclComm& comm = *group.comm;
  Stream& stream = *group.stream;
  if (stream.capture) {
    ++comm.graphs;
    stream.capture->graph->communicates = true;
    stream.capture->graph->retained.push_back(std::shared_ptr<ncclComm>(&comm, [](ncclComm* held) {
      --held->graphs;
      gpu_at(held->gpu).changed.notify_all();
    }));
  }
  const cudaError_t error = submit(stream, [group](Stream& target) {
    target.pending.emplace_back([progress = group]() mutable { return run(progress); });
    target.last_communication = target.end().position;
    std::erase_if(group.comm->unfinished, [&](Mark mark) { return mark.stream == &target; });
    group.comm->unfinished.push_back(target.end());
  });
  return error == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

}  // namespace emulator

using namespace emulator;

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  const std::vector<Group> groups = std::exchange(open_groups, {});
  if (groups.size() > 1) {
    const std::lock_guard lock(mutex());
    for (const Group& group : groups) offer_connections(group);
  }
  ncclResult_t result = ncclSuccess;
  for (const Group& group : groups) {
    const ncclResult_t closed = communicator_call(group.comm, [&] { return close(group); });
    if (closed != ncclSuccess) result = closed;
  }
  return result;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {Kind::send, data, nullptr, bytes_of(count, type), peer});
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add(comm, stream, {Kind::receive, nullptr, data, bytes_of(count, type), peer});
}

ncclResult_t ncclAllGather(const void* mine, void* all, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return add(comm, stream, {Kind::gather, mine, all, bytes_of(count, type), 0});
}

ncclResult_t ncclAllReduce(const void* terms, void* sums, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum || (type != ncclFloat32 && type != ncclFloat64)) return ncclInvalidArgument;
  return add(comm, stream, {Kind::gather, terms, sums, bytes_of(count, type), 0, type});
}

ncclResult_t ncclReduceScatter(const void* terms, void* sums, std::size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, cudaStream_t stream) {
  if (op != ncclSum || (type != ncclFloat32 && type != ncclFloat64)) return ncclInvalidArgument;
  return add(comm, stream, {Kind::gather, terms, sums, bytes_of(count, type) * comm->size, 0, type, true});
}
