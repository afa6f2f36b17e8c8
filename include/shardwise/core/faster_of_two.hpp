// Picks one of two ways to do a repeated task, by trying both from time to time.
#pragma once

#include <algorithm>
#include <chrono>

namespace shardwise::detail {

/// Call `finished` after each of a series of equal tasks. The shortest time between two such calls counts.
class FasterOfTwo {
 public:
  [[nodiscard]] bool takes_second() const { return is_trying() ? position_ >= trial : shortest_[1] < shortest_[0]; }

  void finished() {
    if (is_trying()) {
      const auto now = std::chrono::steady_clock::now();
      auto& shortest = shortest_[position_ / trial];
      // The first tasks of a trial still overlap with the other way.
      shortest = position_ % trial < 2 ? Duration::max() : std::min(shortest, now - previous_);
      previous_ = now;
    }
    position_ = (position_ + 1) % period;
  }

 private:
  using Duration = std::chrono::steady_clock::duration;
  static constexpr int trial = 8;
  static constexpr int period = 256;

  [[nodiscard]] bool is_trying() const { return position_ < 2 * trial; }

  int position_ = 0;
  Duration shortest_[2] = {};
  std::chrono::steady_clock::time_point previous_;
};

}  // namespace shardwise::detail
