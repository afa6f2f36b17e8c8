// The hardware's limits. This file alone is built for the machine that it runs on.
#include <algorithm>
#include <array>
#include <cstring>

#include "harness.hpp"

namespace {

#ifdef __AVX512F__
constexpr std::size_t width = 64;
#elif defined(__AVX2__)
constexpr std::size_t width = 32;
#else
constexpr std::size_t width = 16;
#endif
using Lanes [[gnu::vector_size(width), gnu::aligned(1), gnu::may_alias]] = std::uint64_t;
constexpr std::size_t line = 64;

template <bool Writes>
void touch_line(char* at, Lanes& sum, int prefetch_bytes = 2048) {
  __builtin_prefetch(at + prefetch_bytes);
  for (std::size_t part = 0; part < line; part += width) {
    Lanes value = *reinterpret_cast<Lanes*>(at + part);
    sum |= value;
    if constexpr (Writes) {
      asm("" : "+v"(value));
      *reinterpret_cast<Lanes*>(at + part) = value;
    }
  }
}

/// A long region is read quickest as four strips side by side.
void read_lines(char* at, std::size_t lines, Lanes& total) {
  Lanes sum{};
  const std::size_t strip = lines >= 512 ? lines / 4 : 0;
  for (std::size_t i = 0; i < strip; ++i) {
#pragma GCC unroll 4
    for (std::size_t k = 0; k < 4; ++k) touch_line<false>(at + (k * strip + i) * line, sum, 512);
  }
  for (std::size_t i = 4 * strip; i < lines; ++i) touch_line<false>(at + i * line, sum);
  total |= sum;
}

void store_past_cache(char* at, Lanes value) {
#ifdef __AVX2__
  asm volatile("vmovntdq %1, %0" : "=m"(*reinterpret_cast<Lanes*>(at)) : "v"(value));
#else
  *reinterpret_cast<Lanes*>(at) = value;
#endif
}

int workers_for(std::size_t bytes) {
  return sw::detail::workers_for({.share = world().core_share()}, static_cast<std::int64_t>(bytes));
}

}  // namespace

void bare_read(std::span<const Region> regions) {
  std::size_t total = 0;
  for (const Region& region : regions) total += region.bytes;
  const int workers = workers_for(total);
  sw::detail::run_workers(workers, [&](int worker) {
    const std::size_t from = total / workers * worker;
    const std::size_t to = from + total / workers;
    Lanes sum{};
    std::size_t start = 0;
    for (const Region& region : regions) {
      const std::size_t end = std::min(to, start + region.bytes);
      const std::size_t begin = std::max(from, start);
      if (begin < end) read_lines(static_cast<char*>(region.data) + (begin - start), (end - begin) / line, sum);
      start += region.bytes;
    }
    asm volatile("" : : "v"(sum));
  });
}

void bare_update(std::span<const Region> regions, std::size_t read_only) {
  std::size_t longest = 0;
  for (const Region& region : regions) longest = std::max(longest, region.bytes);
  const int workers = workers_for(longest * regions.size());
  const std::size_t steps = longest / (4 * line) / workers;
  sw::detail::run_workers(workers, [&](int worker) {
    Lanes sum{};
    for (std::size_t step = steps * worker; step < steps * (worker + 1); ++step) {
      for (std::size_t i = 0; i < regions.size(); ++i) {
        const std::size_t bytes = regions[i].bytes == longest ? 4 * line : 2 * line;  // 16-bit regions go half as fast
        char* at = static_cast<char*>(regions[i].data) + step * bytes;
        for (const char* end = at + bytes; at < end; at += line)
          i < read_only ? touch_line<false>(at, sum) : touch_line<true>(at, sum);
      }
    }
    asm volatile("" : : "v"(sum));
  });
}

void bare_stream(std::span<const Region> regions, std::size_t read_only) {
  std::size_t shortest = SIZE_MAX;
  for (const Region& region : regions) shortest = std::min(shortest, region.bytes);
  const std::size_t steps = shortest / (2 * line);
  std::array<std::size_t, 8> step_bytes{};
  for (std::size_t i = 0; i < regions.size(); ++i) step_bytes.at(i) = regions[i].bytes / shortest * 2 * line;
  Lanes sum{};
  for (std::size_t step = 0; step < steps; ++step) {
    for (std::size_t i = 0; i < regions.size(); ++i) {
      char* at = static_cast<char*>(regions[i].data) + step * step_bytes[i];
      for (const char* end = at + step_bytes[i]; at < end; at += line) {
        if (i + 1 < regions.size()) {
          i < read_only ? touch_line<false>(at, sum) : touch_line<true>(at, sum);
          continue;
        }
        for (std::size_t part = 0; part < line; part += width) store_past_cache(at + part, sum);
      }
    }
  }
}
