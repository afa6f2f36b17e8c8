// What the library must know of the trainer's process, and keeps once for all its source files.
#pragma once

#include <pthread.h>

#if __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#endif

namespace shardwise::detail {

/// Only a new child writes these, while it has one thread.
inline int fork_depth = 0;
inline bool threads_lost_in_fork = false;

inline void note_fork() {
  ++fork_depth;
#if __has_include(<sys/single_threaded.h>)
  threads_lost_in_fork |= __libc_single_threaded == 0;
#else
  threads_lost_in_fork = true;
#endif
}

inline const bool forks_are_noted = pthread_atfork(nullptr, nullptr, note_fork) == 0;

/// Remembers the process that made a connection. A forked child must neither use nor close its parent's.
class OwningProcess {
 public:
  [[nodiscard]] bool is_this_one() const { return depth_ == fork_depth; }

 private:
  int depth_ = fork_depth;
};

}  // namespace shardwise::detail
