// The fake NCCL's rules for connecting, blocking and ending.
#include <nccl.h>

#include <barrier>
#include <future>

#include "support.hpp"

namespace {

using namespace std::chrono_literals;

void succeed(ncclResult_t code) { CHECK(code == ncclSuccess); }

/// Each rank is a thread with its own GPU and a blocking communicator.
void on_communicators(int ranks, const std::function<void(int, ncclComm_t)>& body) {
  ncclUniqueId id{};
  succeed(ncclGetUniqueId(&id));
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      ok(cudaSetDevice(rank));
      ncclComm_t comm = nullptr;
      succeed(ncclCommInitRank(&comm, ranks, id, rank));
      body(rank, comm);
    });
  }
}

ncclResult_t swap_in_one_group(int* data, int peer, ncclComm_t comm) {
  ncclGroupStart();
  ncclSend(data, 1, ncclInt32, peer, comm, nullptr);
  ncclRecv(data + 1, 1, ncclInt32, peer, comm, nullptr);
  return ncclGroupEnd();
}

}  // namespace

TEST_CASE("a group connects all of its new directions before it moves anything") {
  for (const bool connected : {true, false}) {
    on_communicators(2, [&](int rank, ncclComm_t comm) {
      const Buffer<int> buffer(std::vector{rank + 10, 0});
      if (connected) succeed(swap_in_one_group(buffer.data(), 1 - rank, comm));
      // Rank 0 waits for rank 1's message before it offers the other direction.
      auto exchange = std::async(std::launch::async, [&] {
        ok(cudaSetDevice(rank));
        if (rank == 1) return swap_in_one_group(buffer.data(), 0, comm);
        succeed(ncclRecv(buffer.data() + 1, 1, ncclInt32, 1, comm, nullptr));
        ok(cudaStreamSynchronize(nullptr));
        if (emulator::status_of(comm).aborted) return ncclInternalError;
        return ncclSend(buffer.data(), 1, ncclInt32, 1, comm, nullptr);
      });
      if (!connected) {
        wait_until([&] { return emulator::status_of(comm).groups == 1; });
        wait_until([&] { return emulator::status_of(comm).threads_inside == rank; });
        CHECK(exchange.wait_for(100ms) == std::future_status::timeout);
        succeed(ncclCommAbort(comm));
        CHECK(emulator::status_of(comm).aborts_during_calls == rank);
      }
      CHECK((exchange.get() == ncclSuccess) == connected);
      CHECK(buffer.read()[1] == (connected ? 11 - rank : 0));
    });
  }
}

TEST_CASE("a blocking call waits for its peers until the communicator breaks") {
  on_communicators(2, [](int rank, ncclComm_t comm) {
    if (rank == 1) return;
    const Buffer<int> buffer(2);
    auto gather = std::async(std::launch::async,
                             [&] { return ncclAllGather(buffer.data(), buffer.data(), 1, ncclInt32, comm, nullptr); });
    wait_until([&] { return emulator::status_of(comm).threads_inside == 1; });
    emulator::break_communicator(comm);
    CHECK(gather.get() == ncclRemoteError);
  });
}

TEST_CASE("a message leaves even if its sender never waits for it") {
  std::barrier both(2);
  on_communicators(2, [&](int rank, ncclComm_t comm) {
    const Buffer<int> buffer(std::vector{rank + 10, 0});
    succeed(swap_in_one_group(buffer.data(), 1 - rank, comm));
    if (rank == 0) CHECK(buffer.read()[1] == 11);
    both.arrive_and_wait();
  });
}

TEST_CASE("aborting and destroying wait for the graphs that captured the communicator") {
  for (const auto release : {ncclCommAbort, ncclCommDestroy}) {
    on_communicators(1, [&](int /*rank*/, ncclComm_t comm) {
      const Buffer<int> buffer(1);
      cudaStream_t stream = new_stream();
      cudaGraphExec_t graph =
          capture(stream, [&] { succeed(ncclAllGather(buffer.data(), buffer.data(), 1, ncclInt32, comm, stream)); });
      ok(cudaGraphLaunch(graph, stream));
      auto released = std::async(std::launch::async, release, comm);
      wait_until([&] { return emulator::status_of(comm).releasing; });
      CHECK(released.wait_for(50ms) == std::future_status::timeout);
      ok(cudaGraphExecDestroy(graph));
      succeed(released.get());
      const emulator::CommunicatorStatus status = emulator::status_of(comm);
      CHECK(!status.releasing);
      CHECK(status.aborted == (release == ncclCommAbort));
      CHECK(status.destroyed != status.aborted);
      check_fault([&] { ncclCommFinalize(comm); }, {"used after"});
    });
  }
}

TEST_CASE("a non-blocking communicator starts a thread for each group, and enqueues when polled") {
  ncclUniqueId id{};
  succeed(ncclGetUniqueId(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  CHECK(ncclCommInitRankConfig(&comm, 1, id, 0, &config) == ncclInProgress);
  const Buffer<int> buffer(std::vector{7, 0, 0});
  for (const int from : {0, 1}) {
    CHECK(swap_in_one_group(buffer.data() + from, 0, comm) == ncclInProgress);
    CHECK(buffer.read()[from + 1] == 0);
    ncclResult_t state = ncclInProgress;
    while (state == ncclInProgress) succeed(ncclCommGetAsyncError(comm, &state));
    CHECK(buffer.read()[from + 1] == 7);
  }
  const emulator::CommunicatorStatus status = emulator::status_of(comm);
  CHECK(status.threads_started == 2);
  CHECK(status.sends == 2);
  CHECK(status.misaligned_sends == 1);
}

TEST_CASE("NCCL's buffers are checked when it runs") {
  on_communicators(1, [](int /*rank*/, ncclComm_t comm) {
    const Buffer<int> buffer(1);
    check_fault([&] { succeed(ncclAllGather(buffer.data(), buffer.data(), 2, ncclInt32, comm, nullptr)); },
                {"NCCL", "out of bounds"});
  });
}

TEST_CASE("300 ranks gather") {
  on_communicators(300, [](int rank, ncclComm_t comm) {
    const Buffer<int> buffer(std::vector(300, rank));
    succeed(ncclAllGather(buffer.data() + rank, buffer.data(), 1, ncclInt32, comm, nullptr));
    CHECK(buffer.read()[299 - rank] == 299 - rank);
    succeed(ncclCommFinalize(comm));
    succeed(ncclCommDestroy(comm));
  });
}
