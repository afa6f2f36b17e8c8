// The only file of the trainers that names a back end.
#include "job.hpp"

#include <shardwise/backends/threads.hpp>
#include <stdexcept>

#ifdef WITH_GLOO
#include <shardwise/gloo.hpp>
#endif
#ifdef WITH_MPI
#include <shardwise/mpi.hpp>
#endif

void start_ranks(const std::string& backend, int ranks,
                 const std::function<void(const shardwise::AnyHostBackend&)>& body) {
  if (backend == "threads") return shardwise::run_ranks(ranks, body);
#ifdef WITH_MPI
  if (backend == "mpi") return body(shardwise::Mpi::from_launcher());
#endif
#ifdef WITH_GLOO
  if (backend == "gloo") return body(shardwise::Gloo::from_launcher());
#endif
  throw std::runtime_error("--backend is threads, or mpi or gloo if they were found at build time, but got " + backend);
}
