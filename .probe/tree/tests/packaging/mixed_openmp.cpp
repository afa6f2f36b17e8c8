// Built once with OpenMP and once without. In either link order, a pass from the file without it must use threads.
#include <shardwise/kernels/cpu/workers.hpp>
#include <thread>

#ifdef _OPENMP
bool with_openmp() {
#else
int main() {
#endif
  std::thread::id ids[2];
  shardwise::detail::run_workers(2, [&](int worker) { ids[worker] = std::this_thread::get_id(); });
  return ids[0] == ids[1] || shardwise::detail::openmp_limit() != 2;
}
