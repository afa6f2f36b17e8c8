// Reads this process's place in a job from the variables that its launcher set.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <charconv>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>

#include "../comm/report.hpp"
#include "directory.hpp"

namespace shardwise {

/// What the launcher's environment variables say about this process. `current_launch` returns it.
struct Launch {
  /// The launcher's name: "torchrun", "Open MPI", "MPICH" or "srun".
  std::string_view launcher;
  /// This process's rank, from 0.
  int rank = 0;
  /// The number of ranks.
  int size = 1;
  /// This process's rank among those on this host, or -1 if the launcher does not say.
  int local_rank = -1;
  /// Whether the launcher says that all ranks are on this host.
  bool one_host = false;
  /// A name that is the same on all ranks of a job on one host, and different for jobs that run there at once.
  std::string job;
};

namespace detail {

struct LauncherVariables {
  std::string_view launcher;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  const char* job[2];
};

inline constexpr LauncherVariables torchrun_variables{
    "torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", {"MASTER_PORT", "TORCHELASTIC_RUN_ID"}};
inline constexpr LauncherVariables open_mpi_variables{"Open MPI",
                                                      "OMPI_COMM_WORLD_RANK",
                                                      "OMPI_COMM_WORLD_SIZE",
                                                      "OMPI_COMM_WORLD_LOCAL_RANK",
                                                      "OMPI_COMM_WORLD_LOCAL_SIZE",
                                                      {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}};
inline constexpr LauncherVariables mpich_variables{"MPICH",           "PMI_RANK",        "PMI_SIZE",
                                                   "MPI_LOCALRANKID", "MPI_LOCALNRANKS", {"", ""}};
inline constexpr LauncherVariables srun_variables{
    "srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", {"SLURM_JOB_ID", "SLURM_STEP_ID"}};

inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline int count_in(const char* name, int if_unset) {
  const std::string_view value = variable(name);
  if (value.empty()) return if_unset;
  int count = -1;
  const auto [end, error] = std::from_chars(value.data(), value.data() + value.size(), count);
  if (error != std::errc{} || end != value.data() + value.size() || count < 0) {
    fail({name, " must be a whole number, but is \"", value, "\""});
  }
  return count;
}

inline bool is_set(const char* name) { return !variable(name).empty(); }

inline bool any_set(const LauncherVariables& names) {
  return is_set(names.rank) || is_set(names.size) || is_set(names.local_rank);
}

/// Slurm gives the highest step numbers to the shells of salloc and sbatch, which look like steps of one task.
inline bool in_slurm_shell() {
  constexpr long long first_reserved_step = 0xfffffff0;
  const long long step = std::strtoll(text({variable("SLURM_STEP_ID")}).c_str(), nullptr, 10);
  return step < 0 || step >= first_reserved_step;
}

inline bool is_complete(const LauncherVariables& names) {
  return is_set(names.rank) && is_set(names.size) && !(&names == &srun_variables && in_slurm_shell());
}

/// An mpirun starts its own daemons with srun, so it comes first.
inline const LauncherVariables* find_mpirun_or_srun() {
  if (any_set(open_mpi_variables)) return &open_mpi_variables;
  // srun's PMI plug-in sets PMI_RANK and PMI_SIZE too, but not MPICH's local variables.
  const bool pmi_is_sruns = !is_set(mpich_variables.local_rank) && !is_set(mpich_variables.local_size) &&
                            variable(mpich_variables.rank) == variable(srun_variables.rank) &&
                            variable(mpich_variables.size) == variable(srun_variables.size);
  if (any_set(mpich_variables) && !pmi_is_sruns) return &mpich_variables;
  return any_set(srun_variables) ? &srun_variables : nullptr;
}

/// The one launcher from which all values are taken. torchrun may run under the others, but scripts and containers
/// also set its variables, so those must fit the other launcher's.
inline const LauncherVariables* find_launcher() {
  const LauncherVariables* other = find_mpirun_or_srun();
  if (!any_set(torchrun_variables)) return other;
  if (other == nullptr || !is_complete(*other)) return &torchrun_variables;
  const int other_size = count_in(other->size, -1);
  if (!is_complete(torchrun_variables)) return is_set("RANK") && other_size == 1 ? &torchrun_variables : other;
  const int size = count_in("WORLD_SIZE", -1);
  if (size > other_size || (is_set("TORCHELASTIC_RUN_ID") && size > 1)) return &torchrun_variables;
  if (size == other_size && count_in("RANK", -1) == count_in(other->rank, -1)) return other;
  fail({"RANK and WORLD_SIZE say that this is rank ", variable("RANK"), " of ", size, ", but ", other->launcher,
        " started it as rank ", variable(other->rank), " of ", other_size, "; unset RANK and WORLD_SIZE, or ",
        other->rank, " and ", other->size});
}

/// The process that started this host's ranks. Wrapper scripts lie between, and are told by having inherited `marker`.
inline long launcher_process(const char* marker) {
  const std::string assignment = text({marker, "="});
  for (long process = getppid();;) {
    std::ifstream environment(text({"/proc/", process, "/environ"}));
    bool inherited = false;
    for (std::string entry; std::getline(environment, entry, '\0');) inherited |= entry.starts_with(assignment);
    std::ifstream status(text({"/proc/", process, "/status"}));
    long parent = 0;
    for (std::string line; inherited && std::getline(status, line);) {
      // An mpiexec that runs under another has the marker too.
      if (line == "Name:\thydra_pmi_proxy") break;
      if (line.starts_with("PPid:")) parent = std::strtol(&line[line.find(':') + 1], nullptr, 10);
    }
    if (parent == 0) return process;
    process = parent;
  }
}

/// Other users must not be able to plant addresses in it.
inline std::filesystem::path private_directory() {
  std::error_code error;
  auto path = std::filesystem::temp_directory_path(error) / text({"shardwise-", geteuid()});
  if (error) {
    fail({"there is no temporary directory: ", error.message(), "; correct TMPDIR, or set SHARDWISE_RENDEZVOUS_DIR"});
  }
  mkdir(path.c_str(), S_IRWXU);
  struct stat status{};
  if (lstat(path.c_str(), &status) != 0 || !S_ISDIR(status.st_mode) || status.st_uid != geteuid() ||
      (status.st_mode & (S_IRWXG | S_IRWXO)) != 0) {
    fail({path.string(), " is not a directory of this user's alone; set SHARDWISE_RENDEZVOUS_DIR to one that is"});
  }
  return path;
}

}  // namespace detail

/// Reads this process's rank and job from the launcher's environment variables. It does not communicate. Throws `Error`
/// if no launcher started this process, or if its variables are incomplete or contradict another launcher's.
inline Launch current_launch() {
  using detail::variable;
  const detail::LauncherVariables* names = detail::find_launcher();
  if (names == nullptr) {
    detail::fail(
        {"no launcher started this process; run it under mpirun, torchrun --no-python or srun, "
         "or use sw::Solo for one rank"});
  }
  if (names == &detail::srun_variables && detail::in_slurm_shell()) {
    detail::fail({"this process runs in the shell of a Slurm job, not in a step; start the program with srun"});
  }
  Launch launch;
  launch.launcher = names->launcher;
  launch.rank = detail::count_in(names->rank, -1);
  launch.size = detail::count_in(names->size, -1);
  if (launch.rank < 0 || launch.size < 0) {
    detail::fail({"the launch is half configured: some of ", launch.launcher, "'s variables are set, but ",
                  launch.rank < 0 ? names->rank : names->size, " is not",
                  launch.launcher == "srun" ? "; in a batch script, start the program with srun" : ""});
  }
  if (launch.rank >= launch.size) {
    detail::fail({names->rank, " is ", launch.rank, ", which is not below ", names->size, ", ", launch.size});
  }
  launch.local_rank = detail::count_in(names->local_rank, -1);
  launch.one_host = launch.size == 1 || detail::count_in(names->local_size, 0) == launch.size ||
                    (names == &detail::srun_variables && variable("SLURM_STEP_NUM_NODES") == "1");
  launch.job = detail::text({variable(names->job[0]), "-", variable(names->job[1])});
  // MPICH names no job, but the ranks on one host descend from one process.
  if (launch.job == "-") {
    const bool by_mpiexec = names == &detail::mpich_variables && launch.local_rank >= 0;
    launch.job = detail::text({detail::launcher_process(by_mpiexec ? names->local_rank : names->rank)});
  }
  return launch;
}

/// Returns where the launcher's ranks meet: in SHARDWISE_RENDEZVOUS_DIR or, for a job on one host, in a temporary
/// directory. It does not communicate. Throws `Error` as `current_launch` does, or if the job may span hosts and that
/// variable is not set.
inline Rendezvous launcher_rendezvous(Timeout timeout = default_timeout) {
  const Launch launch = current_launch();
  std::filesystem::path directory = detail::variable("SHARDWISE_RENDEZVOUS_DIR");
  if (directory.empty()) {
    if (!launch.one_host) {
      detail::fail({"the job may span hosts, so set SHARDWISE_RENDEZVOUS_DIR to a directory that they all share"});
    }
    directory = detail::private_directory() / std::to_string(detail::hash_of_text(launch.job));
  }
  return {directory, launch.rank, launch.size, timeout};
}

}  // namespace shardwise
