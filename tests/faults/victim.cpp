// One rank of a job that goes wrong: victim BACKEND OPERATION FAULT STEPS. check.py starts the ranks and judges them.
// It prints "ready" once connected, and then "done" or "caught: <message>".
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <optional>
#include <set>
#include <shardwise/gloo.hpp>
#include <shardwise/mpi.hpp>
#include <shardwise/train.hpp>
#include <string>
#include <thread>

namespace {

namespace sw = shardwise;
using namespace std::chrono_literals;
struct dp {};
using Mesh = sw::Mesh<sw::Axes<dp>, sw::AnyHostBackend>;

/// In one write, because MPICH leaves standard output unbuffered and its launcher mixes the ranks' pieces.
void say(const std::string& line) {
  std::fputs((line + "\n").c_str(), stdout);
  std::fflush(stdout);
}

void require(bool right, const char* what) {
  if (right) return;
  say(std::string("WRONG: ") + what);
  std::_Exit(3);
}

/// Each operation's right answer changes with the step, so stale bytes would show.
class Work {
 public:
  Work(const Mesh& mesh, std::int64_t count) : mesh_(mesh), count_(count) { optimizer_.add("w", weights_, shard_); }

  void run(const std::string& operation, int step) {
    const auto value = static_cast<float>(1 + step % 7);
    const auto norm = value * static_cast<float>(count_);
    sw::assign(shard_, value);
    if (operation == "norm") require(sw::grad_norm(mesh_, {.p = 1}, shard_) == norm, "the norm");
    if (operation == "step") require(optimizer_.step({.norm = {.p = 1}}).norm == norm, "the step's norm");
    if (operation == "parallel") return take_parallel_step(value);
    if (operation == "redistribute") {
      sw::redistribute_into(mesh_, whole_, shard_);
    } else if (operation == "plan") {
      if (!gather_) gather_ = sw::plan(mesh_, whole_, shard_);
      gather_->start();
      gather_->wait();
    } else {
      return;
    }
    require(sw::grad_norm({.p = 1}, whole_) == norm, "the gathered tensor");
  }

 private:
  void take_parallel_step(float value) {
    if (!parallel_) handle_ = parallel_.emplace(wrapped_, sw::Partial<dp>{}).add("w", replica_, whole_);
    sw::assign(whole_, value);
    parallel_->ready(handle_);
    require(parallel_->step({.norm = {.p = sw::inf}}).norm == value * static_cast<float>(mesh_.size()), "the sums");
  }

  using Shard = sw::TensorOn<Mesh, float, 1, sw::Cpu, sw::Shard<0, dp>>;
  Mesh mesh_;
  std::int64_t count_;
  Shard shard_ = sw::zeros<float, sw::Shard<0, dp>>(mesh_, sw::shape(count_));
  Shard weights_ = sw::zeros<float, sw::Shard<0, dp>>(mesh_, sw::shape(count_));
  sw::TensorOn<Mesh, float, 1, sw::Cpu> whole_ = sw::zeros<float>(mesh_, sw::shape(count_));
  sw::Sgd<Mesh> optimizer_{mesh_};
  std::optional<sw::PlannedMove> gather_;
  sw::TensorOn<Mesh, float, 1, sw::Cpu> replica_ = sw::zeros<float>(mesh_, sw::shape(count_));
  sw::Sgd<Mesh> wrapped_{mesh_};
  std::optional<sw::DataParallel<Mesh, sw::SgdOptions, sw::Partial<dp>>> parallel_;
  sw::ParameterHandle handle_;
};

void misbehave(const std::string& fault) {
  if (fault == "kill") std::raise(SIGKILL);
  if (fault == "stop") std::raise(SIGSTOP);
  if (fault == "throw") throw std::logic_error("the data loader broke");
  if (fault == "cut") say("cut me off");
  if (fault == "skip") std::this_thread::sleep_for(60s);
}

std::pair<long, long> resident_pages_and_files() {
  long pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return {pages, std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {})};
}

/// Steps, and now and then a new back end and mesh.
template <class Connect>
void soak(Work& work, int steps, Connect connect) {
  std::pair<long, long> settled;
  for (int step = 0; step < steps; ++step) {
    for (const char* operation : {"norm", "redistribute", "step", "plan"}) work.run(operation, step);
    if (step % 100 == 0) {
      const sw::AnyHostBackend fresh = connect();
      Work(sw::make_mesh<dp>({fresh.size()}, fresh), 100).run("plan", step);
    }
    if (step == steps / 4) settled = resident_pages_and_files();
  }
  const auto [pages, files] = resident_pages_and_files();
  require(pages <= settled.first + 256, "memory grew");
  require(files <= settled.second, "descriptors leaked");
}

/// Two meshes on two threads, beside the trainer's own use of what they borrow.
template <class Borrow, class OwnCollective>
void share(Borrow borrow, OwnCollective own_collective) {
  const sw::AnyHostBackend backends[] = {borrow(), borrow()};
  const auto use = [](const sw::AnyHostBackend& backend, std::int64_t count) {
    Work work(sw::make_mesh<dp>({backend.size()}, backend), count);
    for (int step = 0; step < 100; ++step) work.run(step % 2 == 0 ? "norm" : "redistribute", step);
  };
  const std::jthread first(use, backends[0], 1000);
  const std::jthread second(use, backends[1], 77);
  for (int i = 0; i < 100; ++i) own_collective();
}

/// A child, such as a data loader's, takes a large norm, tries the mesh, and exits through static destructors.
void fork_a_child(const sw::AnyHostBackend& backend) {
  const std::vector<float> ones(1 << 20, 1);
  static std::optional<Mesh> mesh;
  mesh = sw::make_mesh<dp>({backend.size()}, backend);
  Work(*mesh, 10).run("plan", 0);  // so that the mesh has a thread
  require(sw::grad_norm(ones) == 1024, "the norm before the fork");
  if (fork() == 0) {
    alarm(10);
    require(sw::grad_norm(ones) == 1024, "the child's norm");
    try {
      std::ignore = sw::grad_norm(*mesh, ones);
    } catch (const sw::MeshFailure&) {
      std::exit(0);
    }
    require(false, "the child used its parent's mesh");
  }
  int status = -1;
  wait(&status);
  require(status == 0 && sw::grad_norm(*mesh, ones) == 1024, "the child's exit, or the norm after it");
  mesh.reset();
}

/// How many threads the trainer's own parallel regions ever see, with a norm that needs only two between them.
int count_trainer_threads() {
  const std::vector<float> ones(100000, 1);
  std::set<pid_t> threads;
  for (int step = 0; step < 10; ++step) {
#ifdef _OPENMP
#pragma omp parallel
#pragma omp critical
#endif
    threads.insert(gettid());
    std::ignore = sw::grad_norm(ones);
  }
  return static_cast<int>(threads.size());
}

/// Calls from a second thread, which this thread level forbids: at any time, or while the first thread is in a call.
void call_from_two_threads(int level) {
  int granted = 0;
  MPI_Init_thread(nullptr, nullptr, level, &granted);
  const sw::AnyHostBackend backends[] = {sw::Mpi(MPI_COMM_WORLD, 1s), sw::Mpi(MPI_COMM_WORLD, 1s)};
  const Mesh meshes[] = {sw::make_mesh<dp>({2}, backends[0]), sw::make_mesh<dp>({2}, backends[1])};
  const auto use = [](const Mesh& mesh) {
    try {
      Work(mesh, 10).run("norm", 0);
    } catch (const sw::Error& error) {
      say(std::string("refused: ") + error.what());
    }
  };
  if (level == MPI_THREAD_SERIALIZED) std::thread(use, meshes[0]).join();
  // Rank 1 stays away, so that rank 0's first call is still waiting when its second starts.
  if (meshes[0].rank() == 0) {
    const std::jthread second(use, meshes[1]);
    if (level == MPI_THREAD_SERIALIZED) use(meshes[0]);
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

/// The two ranks start different plans, of which the second is `count` elements long.
void start_other_plans(const Mesh& mesh, std::int64_t count) {
  auto first = sw::zeros<float>(mesh, sw::shape(10));
  auto second = sw::zeros<float>(mesh, sw::shape(count));
  sw::PlannedMove plans[] = {sw::plan(mesh, first, sw::local_block<sw::Shard<0, dp>>(first)),
                             sw::plan(mesh, second, sw::local_block<sw::Shard<0, dp>>(second))};
  plans[mesh.rank()].start();
  plans[mesh.rank()].wait();
}

/// Rank 1 never starts the plan, so rank 0's thread is still inside MPI.
void finalize_in_flight(const Mesh& mesh) {
  auto whole = sw::zeros<float>(mesh, sw::shape(10));
  auto gather = sw::plan(mesh, whole, sw::local_block<sw::Shard<0, dp>>(whole));
  if (mesh.rank() == 0) gather.start();
  std::this_thread::sleep_for(50ms);
  MPI_Finalize();
  if (mesh.rank() == 0) gather.wait();
}

/// At this thread level, a call from a thread of the library's would be refused.
void plan_on_one_thread() {
  MPI_Init(nullptr, nullptr);
  const Mesh mesh = sw::make_mesh<dp>({2}, sw::AnyHostBackend(sw::Mpi(MPI_COMM_WORLD)));
  auto whole = sw::zeros<float>(mesh, sw::shape(1 << 20));
  const auto mine = sw::local_block<sw::Shard<0, dp>>(whole);
  sw::assign(mine, 1);
  auto gather = sw::plan(mesh, whole, mine);
  gather.start();
  std::this_thread::sleep_for(20ms);
  if (mesh.rank() == 0) sw::barrier(mesh);
  gather.wait();
  if (mesh.rank() == 1) sw::barrier(mesh);
  require(sw::sum(mesh, whole) == 1 << 20, "the gathered tensor");
  MPI_Finalize();
}

void run(const std::string& name, const std::string& operation, const std::string& fault, int steps) {
  if (operation == "launch") {
    const sw::Launch launch = sw::current_launch();
    return say(sw::detail::text({launch.launcher, " ", launch.rank, " of ", launch.size, launch.one_host ? " here" : "",
                                 " in job ", launch.job}));
  }
  if (operation == "cores") return say(std::to_string(sw::make_mesh<dp>({1}, sw::Solo{}).core_share()));
  if (operation == "threads") return say(std::to_string(count_trainer_threads()));
  if (fault == "single") return plan_on_one_thread();
  if (fault == "funneled") return call_from_two_threads(MPI_THREAD_FUNNELED);
  if (fault == "serialized") return call_from_two_threads(MPI_THREAD_SERIALIZED);
  const sw::Timeout timeout = sw::detail::count_in("TIMEOUT_MS", 60000) * 1ms;
  const auto connect = [&](sw::Timeout patience) -> sw::AnyHostBackend {
    if (name == "mpi") return sw::Mpi::from_launcher(patience);
    if (name == "gloo-through-mpi") return sw::Gloo::through(sw::Mpi::from_launcher(), patience);
    return sw::Gloo(sw::Gloo::from_launcher().context(), patience);
  };
  if (operation == "connect") return say("connected " + std::to_string(sw::Gloo::from_launcher(timeout).size()));
  if (fault == "fork") return fork_a_child(connect(timeout));
  if (fault == "share" && name == "mpi")
    return share([&] { return connect(timeout); }, [] { MPI_Barrier(MPI_COMM_WORLD); });
  if (fault == "share") {
    const auto context = sw::Gloo::from_launcher().context();
    return share([&] { return sw::Gloo(context); },
                 [&] {
                   gloo::BarrierOptions options(context);
                   gloo::barrier(options);
                 });
  }
  std::ignore = connect(60s);  // so that the short time-out need not cover start-up
  const sw::AnyHostBackend backend = connect(timeout);
  const Mesh mesh = sw::make_mesh<dp>({backend.size()}, backend);
  if (fault == "finalize-in-flight") return finalize_in_flight(mesh);
  if (fault == "order") return start_other_plans(mesh, steps);
  Work work(mesh, fault == "soak" ? 1000 : 300000);
  say("ready " + std::to_string(mesh.rank()) + " " + std::to_string(getpid()));
  if (fault == "soak") return soak(work, steps, [&] { return connect(timeout); });
  try {
    for (int step = 0; step < steps; ++step) {
      if (step == 3 && mesh.rank() == 1) misbehave(fault);
      if (step == 3 && fault == "finalize") MPI_Finalize();
      work.run(operation, step);
    }
  } catch (const sw::MeshFailure&) {
    try {
      work.run(operation, 0);
    } catch (const sw::MeshFailure& again) {
      require(again.reason().find("the mesh has ended") != std::string_view::npos, "a dead mesh tried again");
    }
    throw;
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    if (argc != 5) throw std::invalid_argument("usage: victim BACKEND OPERATION FAULT STEPS");
    run(argv[1], argv[2], argv[3], std::stoi(argv[4]));
    say("done");
    return 0;
  } catch (const std::exception& error) {
    say(std::string("caught: ") + error.what());
    return 1;
  }
}
