// A copy whose stores go straight to memory. For a target too large for the cache, that saves reading it first.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace shardwise::detail {

/// `finish_uncached_copies` must follow before another thread reads the target.
inline void copy_uncached(std::byte* to, const std::byte* from, std::size_t bytes) {
#if defined(__x86_64__)
  using Packet = long long __attribute__((vector_size(16)));
  constexpr std::size_t line = 64;
  if (bytes >= 8 * line) {
    // Only whole cache lines can skip the read.
    std::size_t at = -reinterpret_cast<std::uintptr_t>(to) % line;
    std::memcpy(to, from, at);
    for (; at + line <= bytes; at += line) {
      for (std::size_t i = at; i < at + line; i += sizeof(Packet)) {
        Packet packet;
        std::memcpy(&packet, from + i, sizeof packet);
#if defined(__AVX__)
        asm volatile("vmovntdq %1, %0" : "=m"(*reinterpret_cast<Packet*>(to + i)) : "x"(packet));
#else
        asm volatile("movntdq %1, %0" : "=m"(*reinterpret_cast<Packet*>(to + i)) : "x"(packet));
#endif
      }
    }
    std::memcpy(to + at, from + at, bytes - at);
    return;
  }
#endif
  std::memcpy(to, from, bytes);
}

inline void finish_uncached_copies() {
#if defined(__x86_64__)
  asm volatile("sfence" ::: "memory");
#endif
}

}  // namespace shardwise::detail
