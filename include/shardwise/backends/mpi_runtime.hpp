// MPI as the whole process sees it: its errors, its start and end, and which threads may call it.
#pragma once

// Without these, mpi.h pulls in the old C++ bindings, which need another library. The CMake target links that library
// unless the project skips the bindings itself, so it leaves them in.
#if !defined(SHARDWISE_KEEP_MPICXX) && !defined(OMPI_SKIP_MPICXX)
#define OMPI_SKIP_MPICXX
#endif
#if !defined(SHARDWISE_KEEP_MPICXX) && !defined(MPICH_SKIP_MPICXX)
#define MPICH_SKIP_MPICXX
#endif
#include <mpi.h>

#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "../core/error.hpp"
#include "../core/process.hpp"

namespace shardwise::detail {

inline void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  char reason[MPI_MAX_ERROR_STRING] = {};
  int length = 0;
  MPI_Error_string(code, reason, &length);
  fail<MeshFailure>({call, " failed: ", reason});
}

inline bool mpi_is_running() {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  return initialized != 0 && finalized == 0;
}

/// Like MPI itself, this is the whole process's.
inline std::atomic<bool> mpi_has_failed = false;

/// The trainer may finalise MPI while a plan's thread is inside it, which MPI would answer by ending the process.
class FinalizeGuard {
 public:
  static inline std::atomic<bool> is_finalizing = false;
  static inline std::atomic<int> threads_inside = 0;

  /// MPI deletes the attributes of `MPI_COMM_SELF` before anything else, so that is where the threads are awaited.
  static void install() {
    static std::once_flag once;
    std::call_once(once, [] {
      const auto await_threads = [](MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*state*/) {
        is_finalizing = true;
        while (threads_inside > 0) std::this_thread::yield();
        return int{MPI_SUCCESS};
      };
      int key = MPI_KEYVAL_INVALID;
      check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, await_threads, &key, nullptr), "MPI_Comm_create_keyval");
      check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
    });
  }
};

inline void start_mpi() {
  static std::mutex starting;
  const std::lock_guard lock(starting);
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized != 0) return;
  int granted = 0;
  check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &granted), "MPI_Init_thread");
  static const OwningProcess owner;
  // Finalising waits for all ranks. A rank that fails skips it, which makes the launcher end the job.
  on_exit(
      [](int status, void* /*unused*/) {
        if (status == 0 && owner.is_this_one() && !mpi_has_failed && mpi_is_running()) MPI_Finalize();
      },
      nullptr);
}

/// Claims MPI for the calling thread during a scope, as far as the thread level that MPI granted asks for
/// that.
class MpiAccess {
 public:
  MpiAccess() {
    ++FinalizeGuard::threads_inside;
    if (FinalizeGuard::is_finalizing || !mpi_is_running()) {
      refusal_ = "MPI has been finalized";
      return;
    }
    int level = MPI_THREAD_SINGLE;
    MPI_Query_thread(&level);
    if (level == MPI_THREAD_SERIALIZED) {
      claimed_ = !in_use.exchange(true);
      if (!claimed_)
        refusal_ = "two threads called MPI at once; start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE";
    } else if (level != MPI_THREAD_MULTIPLE) {
      int is_main = 0;
      MPI_Is_thread_main(&is_main);
      if (is_main == 0)
        refusal_ =
            "only the thread that started MPI may call it; start MPI with MPI_Init_thread and MPI_THREAD_MULTIPLE";
    }
  }

  MpiAccess(const MpiAccess&) = delete;
  MpiAccess& operator=(const MpiAccess&) = delete;

  ~MpiAccess() {
    if (claimed_) in_use = false;
    --FinalizeGuard::threads_inside;
  }

  [[nodiscard]] bool granted() const { return refusal_ == nullptr; }

  /// The other ranks may have gone ahead, so a refusal ends the mesh.
  void require() const {
    if (!granted()) fail<MeshFailure>({refusal_});
  }

 private:
  static inline std::atomic<bool> in_use = false;
  const char* refusal_ = nullptr;
  bool claimed_ = false;
};

}  // namespace shardwise::detail
