// The life of a fake NCCL communicator: joining, polling, failing and ending.
#include <cstring>

#include "communicator.hpp"

namespace emulator {
namespace {

using Worlds = std::deque<World>;
/// They are never freed, so that a use after the end is caught.
using Communicators = std::list<ncclComm>;

/// The world's number comes after zeros, so that an id cannot travel as a C string.
constexpr std::size_t number_offset = 64;

bool all_joined(const ncclComm& comm) { return comm.world->joined == comm.size; }

/// Runs a little of the communicator's enqueued work. Returns whether none is left, or none can end.
bool finish_work(ncclComm& comm) {
  std::erase_if(comm.unfinished, reached);
  return comm.unfinished.empty() || failure_of(comm) != ncclSuccess || advance_all(comm.unfinished);
}

bool make_progress(ncclComm& comm) {
  if (comm.deferred && is_connected(*comm.deferred)) {
    comm.broken |= launch(*comm.deferred) != ncclSuccess;
    comm.deferred.reset();
  }
  return all_joined(comm) && !comm.deferred && (!comm.status.finalized || finish_work(comm));
}

void wait_for_graphs(ncclComm& comm) {
  comm.status.releasing = true;
  block_until(comm.gpu, [&] { return comm.graphs == 0; });
  comm.status.releasing = false;
}

}  // namespace

void World::wake_all() const {
  for (const ncclComm* member : members) {
    if (member != nullptr) gpu_at(member->gpu).changed.notify_all();
  }
}

ncclResult_t failure_of(const ncclComm& comm) {
  if (comm.status.aborted) return ncclInternalError;
  if (comm.broken) return ncclRemoteError;
  // A fault has already failed the test, so the other ranks need not wait for their time-out.
  for (const ncclComm* member : comm.world->members) {
    if (member != nullptr && gpu_at(member->gpu).fault != cudaSuccess)
      return member == &comm ? ncclUnhandledCudaError : ncclRemoteError;
  }
  return ncclSuccess;
}

ncclResult_t communicator_call(ncclComm* comm, const std::function<ncclResult_t()>& body) {
  const ApiCall scope;
  ++counts().nccl_calls;
  if (comm == nullptr) return ncclInvalidArgument;
  if (comm->status.aborted || comm->status.destroyed || comm->status.releasing) {
    report_fault(comm->gpu, cudaErrorIllegalState, "a communicator was used after ncclCommAbort or ncclCommDestroy");
    return ncclInvalidUsage;
  }
  ++comm->status.threads_inside;
  const ncclResult_t result = body();
  --comm->status.threads_inside;
  return result;
}

CommunicatorStatus status_of(ncclComm* comm) {
  const std::lock_guard lock(mutex());
  return comm->status;
}

void break_communicator(ncclComm* comm) {
  const std::lock_guard lock(mutex());
  comm->broken = true;
  gpu_at(comm->gpu).changed.notify_all();
}

}  // namespace emulator

using namespace emulator;

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* texts[] = {"no error",       "unhandled cuda error",      "unhandled system error",
                                   "internal error", "invalid argument",          "invalid usage",
                                   "remote error",   "NCCL operation in progress"};
  return result <= ncclInProgress ? texts[result] : "unknown result code";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return "emulated"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const ApiCall scope;
  lasting<Worlds>().emplace_back();
  const std::size_t number = lasting<Worlds>().size();
  *id = {};
  std::memcpy(id->internal + number_offset, &number, sizeof number);
  return ncclSuccess;
}

// As the real one does, it sets the handle before it blocks.
ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const ApiCall scope;
  ++counts().nccl_calls;
  std::size_t number = 0;
  std::memcpy(&number, id.internal + number_offset, sizeof number);
  if (number == 0 || number > lasting<Worlds>().size() || rank < 0 || rank >= size) return ncclInvalidArgument;
  World& world = lasting<Worlds>()[number - 1];
  if (world.members.empty()) world.members.resize(size);
  if (std::ssize(world.members) != size || world.members[rank] != nullptr) return ncclInvalidUsage;
  ncclComm& comm = lasting<Communicators>().emplace_back();
  comm.world = &world;
  comm.rank = rank;
  comm.size = size;
  comm.gpu = current_gpu();
  comm.status.blocking = config == nullptr || config->blocking != 0;
  *handle = world.members[rank] = &comm;
  if (++world.joined == size) world.wake_all();
  if (!comm.status.blocking) return ncclInProgress;
  ++comm.status.threads_inside;
  block_until(comm.gpu, [&] { return all_joined(comm) || failure_of(comm) != ncclSuccess; });
  --comm.status.threads_inside;
  return failure_of(comm);
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return communicator_call(comm, [&] {
    // Only a poll that finds work in progress may sleep, and a real one would not be inside NCCL meanwhile.
    --comm->status.threads_inside;
    const bool ready = comm->status.blocking || failure_of(*comm) != ncclSuccess || make_progress(*comm) ||
                       poll(comm->gpu, [&] { return make_progress(*comm); });
    ++comm->status.threads_inside;
    *state = failure_of(*comm);
    if (*state == ncclSuccess && !ready) *state = ncclInProgress;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return communicator_call(comm, [&] {
    if (comm->deferred || std::exchange(comm->status.finalized, true)) return ncclInvalidUsage;
    if (!comm->status.blocking) return ncclInProgress;
    block_until(comm->gpu, [&] { return finish_work(*comm); });
    return failure_of(*comm);
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return communicator_call(comm, [&] {
    comm->status.releasing = true;
    block_until(comm->gpu, [&] { return finish_work(*comm); });
    wait_for_graphs(*comm);
    comm->status.destroyed = true;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (comm == nullptr) return ncclSuccess;
  return communicator_call(comm, [&] {
    if (comm->status.threads_inside > 1) ++comm->status.aborts_during_calls;
    comm->status.aborted = true;
    gpu_at(comm->gpu).changed.notify_all();
    wait_for_graphs(*comm);
    return ncclSuccess;
  });
}

namespace {

ncclResult_t get(ncclComm_t comm, int ncclComm::* field, int* value) {
  return communicator_call(comm, [&] {
    *value = comm->*field;
    return ncclSuccess;
  });
}

}  // namespace

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return get(comm, &ncclComm::rank, rank); }
ncclResult_t ncclCommCount(ncclComm_t comm, int* size) { return get(comm, &ncclComm::size, size); }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) { return get(comm, &ncclComm::gpu, gpu); }
