// Memory that the MPI ranks of one host share.
#pragma once

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <utility>

#include "../core/function_ref.hpp"
#include "mpi_runtime.hpp"

namespace shardwise::detail {

/// Freeing a window waits for all its ranks, which a destructor must not do. So windows last until MPI is finalised,
/// and the same ranks reuse one that they have all let go of.
class MpiWindows {
 public:
  /// Returns a hash of one number from each rank, in rank order.
  using HashOfAll = FunctionRef<std::uint64_t(std::uint64_t)>;

  /// Collective. Returns null on all ranks unless they are on one host and MPI has the memory.
  SHARDWISE_COLD static std::shared_ptr<std::byte> take(MPI_Comm comm, std::size_t bytes, HashOfAll hash_of_all) {
    if (!is_one_host(comm)) return nullptr;
    const std::uint64_t ranks = hash_of_all(hash_of(getpid(), bytes));
    Window* window = claim_idle(ranks);
    const std::uint64_t offers = hash_of_all(window != nullptr ? window->id : 0);
    if (window != nullptr && offers != window->hash_if_all_offer_it) std::exchange(window, nullptr)->is_in_use = false;
    if (window == nullptr) window = allocate(comm, bytes, ranks, hash_of_all);
    if (window == nullptr) return nullptr;
    return {window->data, [window](std::byte* /*data*/) { window->is_in_use = false; }};
  }

 private:
  struct Window {
    std::uint64_t ranks;  // a hash of their processes and of the size
    std::uint64_t id;
    std::uint64_t hash_if_all_offer_it;
    std::byte* data;
    std::atomic<bool> is_in_use = true;
  };

  /// It is never destroyed, since a static object of the trainer's may still hold a window.
  static std::deque<Window>& windows() {
    static auto* all = new std::deque<Window>;
    return *all;
  }

  static bool is_one_host(MPI_Comm comm) {
    MPI_Comm host = MPI_COMM_NULL;
    int size = 0;
    int on_host = 0;
    check_mpi(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host), "MPI_Comm_split_type");
    MPI_Comm_size(comm, &size);
    MPI_Comm_size(host, &on_host);
    MPI_Comm_free(&host);
    return on_host == size;
  }

  static Window* claim_idle(std::uint64_t ranks) {
    const std::lock_guard lock(mutex);
    for (Window& window : windows()) {
      if (window.ranks == ranks && !window.is_in_use.exchange(true)) return &window;
    }
    return nullptr;
  }

  static Window* allocate(MPI_Comm comm, std::size_t bytes, std::uint64_t ranks, HashOfAll hash_of_all) {
    constexpr std::size_t line = 64;
    int rank = 0;
    MPI_Comm_rank(comm, &rank);
    MPI_Win window = MPI_WIN_NULL;
    MPI_Aint length = 0;
    int unit = 0;
    std::byte* data = nullptr;
    const bool made = MPI_Win_allocate_shared(rank == 0 ? static_cast<MPI_Aint>(bytes + line) : 0, 1, MPI_INFO_NULL,
                                              comm, static_cast<void*>(&data), &window) == MPI_SUCCESS &&
                      MPI_Win_shared_query(window, 0, &length, &unit, static_cast<void*>(&data)) == MPI_SUCCESS;
    if (hash_of_all(made ? 1 : 0) != hash_of_all(1)) return nullptr;
    const std::uint64_t id = hash_of_all(std::chrono::steady_clock::now().time_since_epoch().count()) | 1;
    const std::uint64_t offered_by_all = hash_of_all(id);
    // Memory is mapped in whole pages, so all ranks skip the same bytes.
    data += -reinterpret_cast<std::uintptr_t>(data) % line;
    const std::lock_guard lock(mutex);
    return &windows().emplace_back(ranks, id, offered_by_all, data);
  }

  static inline std::mutex mutex;
};

}  // namespace shardwise::detail
