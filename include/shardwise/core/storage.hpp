// Owned memory of either device.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <new>

#include "device.hpp"
#include "lifetime.hpp"

namespace shardwise::detail {

struct Release {
  void (*function)(void* memory, const Release& self) = nullptr;
  CudaStream stream = nullptr;
  void* start = nullptr;  // of the allocation, where that differs
  Lifetime lifetime{};    // for memory that views are made of

  [[gnu::noinline]] void operator()(void* memory) const {
    if (!lifetime.is_held()) return function(memory, *this);
    lifetime.leave_behind({memory, Release{function, stream, start}});
  }
};

using Storage = std::unique_ptr<void, Release>;

/// Not initialised, and aligned to a cache line. Large blocks ask for huge pages: touching fresh memory
/// a small page at a time takes longer than most operations that fill it.
[[gnu::noinline]] inline Storage allocate_on_host(std::size_t bytes) {
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  const std::size_t alignment = bytes >= 2 * huge_page ? huge_page : 64;
  std::size_t room = bytes + alignment;
  void* start = ::operator new(room);
  void* data = start;
  std::align(alignment, bytes, data, room);
#if defined(MADV_HUGEPAGE)
  if (alignment == huge_page) madvise(data, bytes / huge_page * huge_page, MADV_HUGEPAGE);
#endif
  return {data, {[](void* /*memory*/, const Release& self) { ::operator delete(self.start); }, nullptr, start}};
}

}  // namespace shardwise::detail
