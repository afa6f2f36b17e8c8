// How the library keeps NCCL's rules on connecting, aborting and ending, which only the emulator can show.
#include <atomic>
#include <thread>

#include "emulator/control.hpp"
#include "gpu_ranks.hpp"

namespace {

using namespace std::chrono_literals;

/// A graph that holds one all-gather on a communicator.
class CapturedGather {
 public:
  CapturedGather(cudaStream_t stream, const std::function<void(void*, void*)>& gather) {
    SHARDWISE_CUDA(cudaStreamBeginCapture, stream, cudaStreamCaptureModeGlobal);
    gather(memory_.get(), memory_.get() + 16);
    cudaGraph_t graph = nullptr;
    SHARDWISE_CUDA(cudaStreamEndCapture, stream, &graph);
    graph_.reset(graph);
  }

 private:
  sw::detail::DeviceMemory<char> memory_ = sw::detail::allocate_on_gpu<char>(64);
  std::unique_ptr<CUgraph_st, sw::detail::ReleaseWith<cudaGraphDestroy>> graph_;
};

bool eventually(const std::function<bool()>& holds) {
  for (const sw::detail::Deadline deadline(20s); !holds() && !deadline.passed();) std::this_thread::sleep_for(1ms);
  return holds();
}

}  // namespace

TEST_CASE("the first norm over more than 256 ranks does not deadlock while NCCL connects") {
  on_gpus(290, [](GpuRank& rank) {
    Floats mine{1};
    CHECK(sw::grad_norm(rank.mesh, {.p = 1}, sw::view<sw::Ragged<dp>>(rank.mesh, mine)) == 290);
  });
}

TEST_CASE("a communicator of the library's own starts no thread for its calls, and is destroyed with its mesh") {
  std::atomic<ncclComm_t> comm = nullptr;
  on_gpus(2, [&](GpuRank& rank) {
    for (int i = 0; i < 3; ++i) CHECK(sw::grad_norm(rank.mesh, Floats{3, 4}) == 5);
    CHECK(emulator::status_of(rank.nccl.communicator()).threads_started == 0);
    comm = rank.nccl.communicator();
  });
  CHECK(emulator::status_of(comm).finalized);
  CHECK(emulator::status_of(comm).destroyed);
}

TEST_CASE("a communicator is destroyed after its graphs, and left alone if they outlive it") {
  for (const bool graph_first : {true, false}) {
    const auto stream = sw::detail::make_stream();
    std::optional<sw::Nccl> nccl = sw::Nccl::through(sw::Solo{}, stream.get());
    ncclComm_t comm = nccl->communicator();
    std::optional<CapturedGather> graph;
    graph.emplace(stream.get(), [&](void* mine, void* all) { nccl->all_gather(mine, all, 16); });
    if (graph_first) graph.reset();
    nccl.reset();
    CHECK_FALSE(emulator::status_of(comm).releasing);
    graph.reset();
    CHECK(emulator::status_of(comm).destroyed == graph_first);
  }
}

TEST_CASE("an abort returns although the trainer's own graph holds the communicator") {
  ncclComm_t comm = lone_communicator();
  const auto stream = sw::detail::make_stream();
  std::optional<CapturedGather> graph;
  graph.emplace(stream.get(),
                [&](void* mine, void* all) { ncclAllGather(mine, all, 16, ncclUint8, comm, stream.get()); });
  sw::Nccl(comm, stream.get(), 100ms).abort();
  CHECK(eventually([&] { return emulator::status_of(comm).aborted && emulator::status_of(comm).releasing; }));
  graph.reset();
  CHECK(eventually([&] { return !emulator::status_of(comm).releasing; }));
}

TEST_CASE("a peer that never sets up, or never connects, is a time-out") {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  check_error([&] { sw::detail::NcclLink(id, 0, 2, nullptr, 100ms); }, {"timed out", "ncclCommInitRankConfig"});
  const sw::detail::NcclLink late(id, 1, 2, nullptr, 100ms);  // so that the first rank's thread ends

  sw::run_ranks(2, [](const sw::Threads& threads) {
    SHARDWISE_CUDA(cudaSetDevice, threads.rank());
    sw::Nccl nccl = sw::Nccl::through(threads, nullptr, 2s);
    ncclComm_t comm = nccl.communicator();
    if (threads.rank() == 0) {
      const auto memory = sw::detail::allocate_on_gpu<char>(16);
      const sw::Receive receive{1, memory.get(), 16};
      check_error([&] { nccl.exchange({}, {&receive, 1}); }, {"timed out", "connect"});
      CHECK(nccl.communicator() == nullptr);
      emulator::break_communicator(comm);  // the stuck call returns, and only then is the communicator aborted
      CHECK(eventually([&] { return emulator::status_of(comm).aborted; }));
      CHECK(emulator::status_of(comm).aborts_during_calls == 0);
    }
    sw::make_mesh<dp>({2}, threads);  // the other rank waits here
  });
}
