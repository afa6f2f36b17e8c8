// The kernel that measures a list of pieces, of all element types, in one launch.
#pragma once

#include <cstdint>

#include "../record.hpp"
#include "reduce.hpp"
#include "tile.hpp"

namespace shardwise::detail::gpu {

[[gnu::noinline]] SHARDWISE_HD inline double relative_power(double x, scalar::Log2<double> unit, double p) {
  return x == 0 ? 0 : scalar::bounded_exp2(p * scalar::log2_ratio(scalar::split_log2(__builtin_fabs(x)), unit));
}

/// Measures one thread's elements of a tile into its own sums.
template <class T>
struct TileReader {
  using Bits = BitsOf<T>;
  static_assert(Tile<T>::most_per_thread <= max_plain_additions);

  const Tile<T>& tile;
  Sums& sums;

  SHARDWISE_HD double squares() const {
    double sum[2] = {};  // two chains, to halve the wait for each result
    const auto add = [&](Bits bits, int chain) { sum[chain] += to_double<T>(bits) * to_double<T>(bits); };
    tile.template visit<vectors_per_thread, false>([&](Bits bits, int /*packet*/, int slot) { add(bits, slot % 2); },
                                                   [&](Bits bits, std::int64_t /*index*/) { add(bits, 0); });
    return sum[0] + sum[1];
  }

  /// `add(lane, term)` receives the sketch's terms.
  template <class Add>
  SHARDWISE_HD double squares_and_sketch(const double* weights, std::uint32_t seed, Add add) const {
    // A thread's packets lie a whole number of periods apart, or a half or a quarter. So its elements meet only
    // eight positions of the period, whose weights can wait until the end.
    constexpr int slots = Tile<T>::slots;
    constexpr int phases = sketch_period / (block_threads * slots);
    double by_position[phases * slots] = {};
    double sum = 0;
    const std::int64_t first = tile.index_of(0, 0);
    const auto term = [&](Bits bits, std::int64_t period, int lane) {
      const double x = to_double<T>(bits);
      sum += x * x;
      return x * weights[sketch_shift(seed, period) + lane];
    };
    const auto position = [start = static_cast<unsigned>(first % sketch_period)](int packet, int slot) {
      return start + packet * block_threads * slots + slot;
    };
    tile.template visit<vectors_per_thread, false>(
        [&](Bits bits, int packet, int slot) {
          by_position[packet % phases * slots + slot] += term(
              bits, first / sketch_period + position(packet, slot) / sketch_period, position(0, slot) % sketch_lanes);
        },
        [&](Bits bits, std::int64_t index) {
          const auto lane = static_cast<int>(index % sketch_lanes);
          add(lane, term(bits, index / sketch_period, lane) * weights[index % sketch_period]);
        });
    SHARDWISE_DEVICE_UNROLL
    for (int i = 0; i < phases * slots; ++i) {
      const unsigned at = position(i / slots, i % slots);
      add(at % sketch_lanes, by_position[i] * weights[at % sketch_period]);
    }
    return sum;
  }

  SHARDWISE_HD double magnitudes() const {
    double sum = 0;
    tile.template each<vectors_per_thread>([&](Bits bits) { sum += to_double<T>(without_sign<T>(bits)); });
    return sum;
  }

  template <int Batch>
  SHARDWISE_HD std::uint64_t note_peak() const {
    Bits top = 0;
    tile.template each<Batch>([&](Bits bits) { top = larger(top, without_sign<T>(bits)); });
    sums.peak = larger(sums.peak, widen_bits<T>(top));
    return widen_bits<T>(top);
  }

  /// From the cache, as the tile has just been read.
  SHARDWISE_HD void take_census() const {
    int zeros = 0;
    tile.template each<2>([&](Bits bits) { zeros += without_sign<T>(bits) == 0 ? 1 : 0; });
    sums.zeros += zeros;
    note_peak<2>();
  }

  SHARDWISE_HD void add_relative(PowerSum& into, double p) const {
    const std::uint64_t peak = note_peak<1>();
    if (peak == 0 || peak >= infinity_bits) return;
    const scalar::Log2<double> unit = scalar::split_log2(bit_cast<double>(peak));
    double sum = 0;
    tile.template each<1>([&](Bits bits) { sum += relative_power(to_double<T>(bits), unit, p); });
    into.add(sum, bit_cast<double>(peak), p);
  }

  SHARDWISE_HD void settle(PowerSum& into, double sum, double p) const {
    if (needs_rescaling(sum, sizeof(T) == 8, p)) return add_relative(into, p);
    into.add(sum, 1, p);
  }

  SHARDWISE_HD void add_order(const MeasureTask& task) const {
    if (task.order == Order::infinity) {
      note_peak<vectors_per_thread>();
    } else {
      // Infinity is never a safe sum, so other orders go the relative way.
      settle(sums.powers, task.order == Order::one ? magnitudes() : bit_cast<double>(infinity_bits), task.p);
    }
  }
};

struct MeasureKernel {
  struct Shared {
    Slots<Measurement> slots;
    double weights[sketch_period];
  };
  static constexpr int phases = 2 + GridSum<Measurement>::phases;

  PieceList list;
  MeasureTask task;
  GridSum<Measurement> sum;
  /// If not null, block b takes tiles [cuts[b], cuts[b + 1]), all of one piece, and stops at its partial.
  const std::int64_t* cuts = nullptr;
  Agreement agreement;
  Record* record = nullptr;
  bool pools = true;         // multiplies sketches by their copies' factors
  bool accumulates = false;  // adds to the record

  [[nodiscard]] SHARDWISE_HD static bool idle() { return false; }

  SHARDWISE_HD void step(int phase, Place place, Shared& shared) const {
    if (phase == 0) {
      shared.slots[place.thread] = {};
      for (int i = place.thread; task.sketch && i < sketch_period; i += block_threads)
        shared.weights[i] = sketch_weight(i);
    } else if (phase == 1) {
      read(place, shared.weights, shared.slots[place.thread]);
    } else if (sum.step(phase - 2, place, shared.slots,
                        [this](Measurement& a, const Measurement& b) { a.add(b, task.p); })) {
      record->agreement = agreement;
      if (accumulates) shared.slots[0].add(record->measurement, task.p);
      record->measurement = shared.slots[0];
    }
  }

 private:
  SHARDWISE_HD void read(Place place, const double* weights, Measurement& mine) const {
    const std::int64_t first = cuts != nullptr ? cuts[place.block] : place.share_start(list.length, place.block);
    const std::int64_t last = cuts != nullptr ? cuts[place.block + 1] : place.share_start(list.length, place.block + 1);
    for_tiles(list, first, last, place.thread,
              [&](const Piece& piece, const auto& tile) { read(piece, tile, weights, mine); });
  }

  template <class T>
  SHARDWISE_HD void read(const Piece& piece, const Tile<T>& tile, const double* weights, Measurement& mine) const {
    const TileReader<T> reader{tile, mine.sums_for(piece)};
    if (task.wants_squares(piece)) {
      double squares = 0;
      if (task.wants_sketch(piece)) {
        squares = reader.squares_and_sketch(weights, piece.copy.seed, [&](int lane, double term) {
          mine.sketch[lane] += pools ? PoolFactors(piece.copy, weights)[lane] * term : term;
        });
      } else {
        squares = reader.squares();
      }
      reader.settle(reader.sums.squares, squares, 2);
    }
    if (task.wants_order(piece)) reader.add_order(task);
    if (task.census) reader.take_census();
  }
};

}  // namespace shardwise::detail::gpu
