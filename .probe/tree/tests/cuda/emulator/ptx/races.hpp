// Finds pairs of accesses to shared memory that no barrier orders.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "lexer.hpp"

namespace emulator::ptx {

constexpr unsigned warp_size = 32;

enum class Access : std::uint8_t { read, write, atomic };

/// Time moves on at each barrier. An access is ordered before those of every thread that has since met its thread.
class RaceDetector {
 public:
  RaceDetector(std::size_t shared_bytes, std::size_t threads) : bytes_(shared_bytes), met_(threads) {}

  void block_barrier() { last_block_barrier_ = ++now_; }

  void warp_barrier(unsigned first_thread, std::uint32_t mask) {
    const auto is_member = [mask](unsigned lane) { return (mask >> lane & 1) != 0; };
    Times merged{};
    merged.fill(++now_);
    // What any member knows of the other lanes passes to all members.
    for (unsigned other = 0; other < warp_size; ++other) {
      if (is_member(other)) continue;
      merged[other] = 0;
      for (unsigned lane = 0; lane < warp_size; ++lane) {
        if (is_member(lane)) merged[other] = std::max(merged[other], met_[first_thread + lane][other]);
      }
    }
    for (unsigned lane = 0; lane < warp_size; ++lane) {
      if (is_member(lane)) met_[first_thread + lane] = merged;
    }
  }

  void record(unsigned thread, Access access, std::size_t offset, std::size_t length) {
    const Record current{now_, static_cast<std::uint16_t>(thread), access};
    for (std::size_t i = offset; i < offset + length; ++i) {
      History& history = bytes_[i];
      if (access != Access::write) {
        require_order(history.write, current);
        for (const Record& other : access == Access::read ? history.atomics : history.reads)
          require_order(other, current);
        remember(access == Access::read ? history.reads : history.atomics, current);
        continue;
      }
      for (const Record& other :
           {history.write, history.reads[0], history.reads[1], history.atomics[0], history.atomics[1]})
        require_order(other, current);
      history.write = current;
    }
  }

 private:
  using Times = std::array<std::uint32_t, warp_size>;

  struct Record {
    std::uint32_t time = 0;
    std::uint16_t thread = 0;
    Access access = Access::read;
  };

  struct History {
    Record write;
    std::array<Record, 2> reads;
    std::array<Record, 2> atomics;
  };

  static bool same_warp(const Record& a, const Record& b) { return a.thread / warp_size == b.thread / warp_size; }

  [[nodiscard]] bool ordered(const Record& earlier, const Record& later) const {
    return earlier.time < last_block_barrier_ || earlier.thread == later.thread ||
           (same_warp(earlier, later) && earlier.time < met_[later.thread][earlier.thread % warp_size]);
  }

  /// Two unordered records are enough, from different warps if possible: a later thread races with at least one.
  void remember(std::array<Record, 2>& records, const Record& current) const {
    if (ordered(records[0], current)) {
      records[0] = current;
    } else if (ordered(records[1], current) || same_warp(records[0], records[1])) {
      records[1] = current;
    }
  }

  void require_order(const Record& earlier, const Record& later) const {
    if (!ordered(earlier, later)) report(earlier, later);
  }

  [[noreturn]] static void report(const Record& earlier, const Record& later) {
    const std::array<std::string, 3> names{"read", "write", "atomic"};
    throw Fault("shared-memory race: no barrier separates this " + names[static_cast<int>(later.access)] +
                " from the " + names[static_cast<int>(earlier.access)] + " by thread " +
                std::to_string(earlier.thread));
  }

  std::vector<History> bytes_;
  std::vector<Times> met_;  // when each thread last met each lane of its warp
  std::uint32_t now_ = 0;
  std::uint32_t last_block_barrier_ = 0;
};

}  // namespace emulator::ptx
