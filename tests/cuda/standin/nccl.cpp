// The stand-in NCCL. A non-blocking communicator enqueues nothing until it has been polled.
#include <nccl.h>

#include <deque>
#include <list>
#include <map>
#include <stdexcept>
#include <utility>
#include <vector>

#include "lock.hpp"

namespace {

struct Clique {
  int joined = 0;
  std::map<std::pair<int, int>, std::deque<std::vector<char>>> mail;
};

struct Transfer {
  void* data;
  std::size_t bytes;
  int peer;
  bool sending;
  bool done = false;
};

struct Group {
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NCCL's own names
struct ncclComm {
  Clique* clique;
  int rank;
  int size;
  int gpu;
  bool blocking;
  bool aborted = false;
  bool broken = false;
  bool finalized = false;
  Group deferred{};
};

namespace {

std::deque<Clique> cliques;
auto& comms = *new std::list<ncclComm>;  // never freed, so that use after an abort can be caught
thread_local Group group;

ncclComm& alive(ncclComm_t comm) {
  ++standin::counts().nccl_calls;
  if (comm->aborted) throw std::logic_error("a communicator was used after ncclCommAbort");
  return *comm;
}

bool attempt(ncclComm& comm, Transfer& transfer) {
  auto* bytes = static_cast<char*>(transfer.data);
  if (transfer.sending) {
    comm.clique->mail[{comm.rank, transfer.peer}].emplace_back(bytes, bytes + transfer.bytes);
    return true;
  }
  auto& inbox = comm.clique->mail[{transfer.peer, comm.rank}];
  if (inbox.empty()) return false;
  if (inbox.front().size() != transfer.bytes) throw std::logic_error("NCCL messages differ in size");
  std::copy(inbox.front().begin(), inbox.front().end(), bytes);
  inbox.pop_front();
  return true;
}

void submit(Group work) {
  standin::enqueue(work.stream, [work]() mutable {
    if (work.comm->aborted || work.comm->broken) return work.comm->aborted;
    bool all_done = true;
    for (Transfer& transfer : work.transfers)
      all_done &= transfer.done = transfer.done || attempt(*work.comm, transfer);
    return all_done;
  });
}

ncclResult_t add(Transfer transfer, ncclComm_t comm, cudaStream_t stream) {
  cudaPointerAttributes where{};
  cudaPointerGetAttributes(&where, transfer.data);
  if (where.type == cudaMemoryTypeUnregistered || alive(comm).deferred.comm != nullptr) return ncclInvalidUsage;
  group.comm = comm;
  group.stream = stream;
  group.transfers.push_back(transfer);
  return ncclSuccess;
}

}  // namespace

void standin::break_communicator(ncclComm_t comm) { comm->broken = true; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const std::lock_guard lock(standin::mutex());
  const std::size_t index = cliques.size();
  cliques.emplace_back();
  std::memcpy(id->internal + 64, &index, sizeof index);  // after zeros, so the id cannot travel as a C string
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  const std::lock_guard lock(standin::mutex());
  std::size_t index = 0;
  std::memcpy(&index, id.internal + 64, sizeof index);
  int gpu = 0;
  cudaGetDevice(&gpu);
  *comm = &comms.emplace_back(ncclComm{&cliques.at(index), rank, size, gpu, config->blocking != 0});
  ++cliques[index].joined;
  return config->blocking != 0 ? ncclSuccess : ncclInProgress;
}

bool standin::was_finalized(ncclComm_t comm) { return comm->finalized; }

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  alive(comm).finalized = true;
  return comm->blocking ? ncclSuccess : ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return ncclCommAbort(comm); }

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const std::lock_guard lock(standin::mutex());
  alive(comm).aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = alive(comm).rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = alive(comm).size;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) {
  *gpu = alive(comm).gpu;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const std::lock_guard lock(standin::mutex());
  if (alive(comm).deferred.comm != nullptr) submit(std::exchange(comm->deferred, {}));
  *state = comm->blocking || comm->clique->joined == comm->size ? ncclSuccess : ncclInProgress;
  if (comm->broken) *state = ncclRemoteError;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote error" : "invalid usage";
}
const char* ncclGetLastError(ncclComm_t /*comm*/) { return "stand-in"; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }

ncclResult_t ncclGroupEnd() {
  ncclComm_t comm = group.comm;
  if (comm == nullptr) return ncclSuccess;
  comm->deferred = std::exchange(group, {});
  if (!comm->blocking) return ncclInProgress;
  submit(std::exchange(comm->deferred, {}));
  return ncclSuccess;
}

ncclResult_t ncclSend(const void* data, std::size_t count, ncclDataType_t /*type*/, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({const_cast<void*>(data), count, peer, true}, comm, stream);
}

ncclResult_t ncclRecv(void* data, std::size_t count, ncclDataType_t /*type*/, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({data, count, peer, false}, comm, stream);
}

ncclResult_t ncclAllGather(const void* mine, void* all, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  for (int peer = 0; peer < comm->size; ++peer) {
    if (ncclSend(mine, count, type, peer, comm, stream) != ncclSuccess) return ncclInvalidUsage;
    if (ncclRecv(static_cast<char*>(all) + peer * count, count, type, peer, comm, stream) != ncclSuccess)
      return ncclInvalidUsage;
  }
  return ncclGroupEnd();
}
// NOLINTEND(readability-identifier-naming)
