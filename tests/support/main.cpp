// The test programs' entry point, and the ranks that they run on.
#define DOCTEST_CONFIG_IMPLEMENT
#include <cstdlib>
#include <iostream>
#include <string_view>

#include "ranks.hpp"

#ifdef WITH_GLOO
#include <shardwise/gloo.hpp>
#endif
#ifdef WITH_MPI
#include <shardwise/mpi.hpp>
#endif

namespace {

constexpr sw::Timeout patience = std::chrono::seconds(120);
constexpr int exit_skipped = 77;

}  // namespace

std::string_view backend_name() {
  const char* name = std::getenv("SHARDWISE_TEST_BACKEND");
  return name != nullptr ? name : "threads";
}

void TestBackend::exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives,
                           const sw::ExchangeOptions& options) {
  ++traffic_->exchanges;
  for (const sw::Receive& receive : receives) {
    if (receive.bytes == 0 || receive.peer == rank()) FAIL_CHECK("a message is empty or comes from its receiver");
    traffic_->bytes_received += receive.bytes;
    traffic_->largest_message = std::max(traffic_->largest_message, receive.bytes);
  }
  inner_.exchange(sends, receives, options);
}

void TestBackend::run(const sw::NativeCollective& call) {
  ++traffic_->native_calls;
  traffic_->bytes_received += call.bytes * (size() - 1);
  // An all-gather may go straight into its target, so the scratch limit does not bound it.
  if (call.kind != sw::NativeCollective::Kind::all_gather)
    traffic_->largest_message = std::max(traffic_->largest_message, call.bytes);
  inner_.run(call);
}

void TestBackend::all_gather(const void* mine, void* all, std::size_t bytes) {
  ++traffic_->collectives;
  traffic_->bytes_received += bytes * (size() - 1);
  inner_.all_gather(mine, all, bytes);
}

void on_ranks(int ranks, const RankBody& body) {
  if (backend_name() == "threads") {
    return sw::run_ranks(ranks, [&](const sw::Threads& backend) { body(TestBackend::over(backend)); }, patience);
  }
#ifdef WITH_GLOO
  if (backend_name() == "gloo") {
    const TemporaryDirectory directory;
    return sw::run_ranks(ranks, [&](const sw::Threads& thread) {
      body(TestBackend::over(sw::Gloo(sw::Rendezvous{directory.path, thread.rank(), ranks, patience})));
    });
  }
#endif
#ifdef WITH_MPI
  if (backend_name() == "mpi") {
    static const sw::Mpi world = sw::Mpi::from_launcher(patience);
    REQUIRE(ranks <= world.size());
    MPI_Comm some = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, world.rank() < ranks ? 0 : MPI_UNDEFINED, world.rank(), &some);
    if (some == MPI_COMM_NULL) return;
    body(TestBackend::over(sw::Mpi(some, patience)));
    MPI_Comm_free(&some);
    return;
  }
#endif
  FAIL("this program was built without the back end ", backend_name());
}

void on_line(int ranks, sw::FunctionRef<void(const Line&)> body) {
  on_ranks(ranks, [&](const TestBackend& backend) { body(sw::make_mesh<dp>({ranks}, backend)); });
}

void on_square(int dp_size, int tp_size, sw::FunctionRef<void(const Square&)> body) {
  on_ranks(dp_size * tp_size,
           [&](const TestBackend& backend) { body(sw::make_mesh<dp, tp>({dp_size, tp_size}, backend)); });
}

std::string error_of(sw::FunctionRef<void()> call) {
  try {
    call();
  } catch (const sw::Error& error) {
    return error.what();
  }
  FAIL_CHECK("no sw::Error was thrown");
  return {};
}

void check_error(sw::FunctionRef<void()> call, std::initializer_list<std::string_view> parts) {
  const std::string message = error_of(call);
  for (const std::string_view part : parts) {
    CHECK_MESSAGE(message.find(part) != std::string::npos, "\"", std::string(part), "\" is not in: ", message);
  }
}

TemporaryDirectory::TemporaryDirectory() {
  std::string name = std::filesystem::temp_directory_path() / "shardwise-test-XXXXXX";
  REQUIRE(mkdtemp(name.data()) != nullptr);
  path = name;
}

TemporaryDirectory::~TemporaryDirectory() {
  std::error_code ignored;
  std::filesystem::remove_all(path, ignored);
}

int main(int argc, char** argv) {
  try {
    sw::instruction_set();
  } catch (const sw::Error& error) {
    std::cout << "skipped: " << error.what() << '\n';
    return exit_skipped;
  }
  return doctest::Context(argc, argv).run();
}
