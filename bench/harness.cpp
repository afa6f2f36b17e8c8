// The benchmark program's entry point and its clock.
#include "harness.hpp"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <optional>
#include <shardwise/backends/launcher.hpp>
#include <sstream>

#include "peer.hpp"

namespace {

constexpr int thread_ranks = 2;
thread_local const BenchMesh* mesh_of_thread = nullptr;

BenchMesh mesh_over(const sw::AnyHostBackend& backend) { return sw::make_mesh<dp>({backend.size()}, backend); }

/// A launcher starts the ranks of the other back ends, each of which is already here.
void on_each_rank(const std::function<void()>& body) {
  if (backend_name() != "threads") return body();
  sw::run_ranks(thread_ranks, [&](const sw::Threads& backend) {
    const BenchMesh mesh = mesh_over(backend);
    mesh_of_thread = &mesh;
    body();
    mesh_of_thread = nullptr;
  });
}

sw::AnyHostBackend connect() {
#ifdef WITH_GLOO
  if (backend_name() == "gloo") return sw::Gloo(gloo_context());
#endif
#ifdef WITH_MPI
  if (backend_name() == "mpi") return sw::Mpi::from_launcher();
#endif
  return sw::Solo{};
}

/// Ranks must make the same number of calls, so they go by rank 0's clock.
double seconds_for(const Timing& timing, int calls) {
  if (timing.figure) return timing.figure();
  if (timing.prepare) timing.prepare();
  sw::detail::Channel& channel = *state_of(world())->host;
  channel.all_gather(0);
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls; ++i) timing.call();
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return channel.all_gather(elapsed.count() / calls)[0];
}

int calls_for(double seconds_each) { return static_cast<int>(std::clamp(4e-3 / seconds_each, 1.0, 2000.0)); }

/// Returns a call's time once its inputs are back in the cache. Threads that wake may start on one core, and each call
/// then takes a whole time slice until the scheduler has moved them apart.
double warm_up(const Timing& timing) {
  double seconds = seconds_for(timing, 1);
  for (double spent = seconds; !timing.prepare && spent < 40e-3 && seconds > 2e-6;) {
    const int calls = calls_for(seconds);
    seconds = seconds_for(timing, calls);
    spent += calls * seconds;
  }
  return seconds;
}

/// Puts PyTorch's timing after each of ours that it has a call for.
std::vector<Timing> with_pytorch(const std::vector<Timing>& ours) {
  const std::string_view command = sw::detail::variable("SHARDWISE_BENCH_PEER");
  if (command.empty()) return ours;
  static std::array<std::optional<Peer>, thread_ranks> peers;
  std::optional<Peer>& slot = peers.at(mesh_of_thread != nullptr ? world().rank() : 0);
  if (!slot) slot.emplace(sw::detail::text({command, " --rank ", world().rank(), " --ranks ", world().size()}));
  const Peer& peer = *slot;
  std::vector<Timing> all;
  for (const Timing& timing : ours) {
    all.push_back(timing);
    const std::string row = timing.name.substr(0, timing.name.rfind('/'));
    const std::size_t beside = row.find(" beside ");
    const std::string who = beside == std::string::npos ? "/PyTorch" : "/" + row.substr(row.rfind(' ') + 1);
    if (timing.name == row + "/ours" && peer.seconds(row) > 0)
      all.push_back({row + who, {}, {}, [&peer, row] { return peer.seconds(row); }});
  }
  return all;
}

/// Each timing's median over the rounds lands in a counter.
void run_group(benchmark::State& state, const std::vector<Timing>& timings) {
  for (const Timing& timing : timings) seconds_for(timing, 1);
  std::vector<std::vector<double>> samples(timings.size());
  for (auto rounds = sw::detail::count_in("SHARDWISE_BENCH_ROUNDS", 9); rounds > 0; --rounds) {
    for (std::size_t i = 0; i < timings.size(); ++i) {
      const int calls = timings[i].figure ? 1 : calls_for(warm_up(timings[i]));
      samples[i].push_back(seconds_for(timings[i], timings[i].prepare ? 1 : calls));
    }
  }
  if (world().rank() != 0) return;
  for (std::size_t i = 0; i < timings.size(); ++i) {
    std::ranges::sort(samples[i]);
    state.counters[timings[i].name] = samples[i][samples[i].size() / 2];
  }
}

class Silence final : public benchmark::BenchmarkReporter {
  bool ReportContext(const Context& /*context*/) override { return true; }
  void ReportRuns(const std::vector<Run>& /*runs*/) override {}
};

}  // namespace

#ifdef WITH_GLOO
const std::shared_ptr<gloo::Context>& gloo_context() {
  static const auto context = sw::Gloo::from_launcher().context();
  return context;
}
#endif

std::string backend_name() {
  const std::string_view name = sw::detail::variable("SHARDWISE_BENCH_BACKEND");
  return std::string(name.empty() ? "solo" : name);
}

const BenchMesh& world() {
  static const BenchMesh mesh = mesh_over(connect());
  return mesh_of_thread != nullptr ? *mesh_of_thread : mesh;
}

BenchMesh new_world() { return mesh_over(connect()); }

void add_group(const std::string& name, std::function<std::vector<Timing>()> make) {
  const auto run = [make = std::move(make)](benchmark::State& state) {
    for ([[maybe_unused]] auto once : state) on_each_rank([&] { run_group(state, with_pytorch(make())); });
  };
  benchmark::RegisterBenchmark(name.c_str(), run)->Iterations(1)->Unit(benchmark::kMillisecond);
}

std::vector<std::int64_t> model_sizes(const std::string& model) {
  std::ifstream file(model == "distilgpt2" ? "build/bench/distilgpt2.txt" : "bench/models.txt");
  std::vector<std::int64_t> sizes;
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string name;
    int repeats = 0;
    if (!(words >> name >> repeats) || name != model) continue;
    const std::vector<std::int64_t> layer(std::istream_iterator<std::int64_t>(words), {});
    for (int i = 0; i < repeats; ++i) sizes.insert(sizes.end(), layer.begin(), layer.end());
  }
  if (sizes.empty())
    sw::detail::fail({"no model named ", model, "; run this from the project's root, through bench/run.sh"});
  return sizes;
}

double peak_bytes_during(const std::function<void()>& call) {
  const auto peak = [] {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "VmHWM:") continue;
    double kilobytes = 0;
    status >> kilobytes;
    return 1024 * kilobytes;
  };
  malloc_trim(0);
  std::ofstream("/proc/self/clear_refs") << 5;  // this sets the peak to what is resident now
  const double before = peak();
  call();
  return peak() - before;
}

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  Silence silence;
  world().rank() == 0 ? benchmark::RunSpecifiedBenchmarks() : benchmark::RunSpecifiedBenchmarks(&silence);
}
