// The GPU's kernels for the tensor math. Each takes its elements a grid's width apart.
#pragma once

#include <cstdint>

#include "../scalar.hpp"
#include "reduce.hpp"

namespace shardwise::detail::gpu {

/// How many elements a thread evaluates before it stores any, so that their loads overlap.
inline constexpr int elements_per_thread = 8;

/// Where one element of a space lies in each operand.
template <int Count>
struct Cursor {
  const void* at[Count];
  std::uint64_t counter = 0;  // if the last operand is random

  SHARDWISE_HD Cursor(const Space<Count>& space, std::int64_t index) {
    std::int64_t offset[Count] = {};
    SHARDWISE_DEVICE_ROLLED
    for (int dim = space.dims - 1; dim > 0; --dim) {
      const std::int64_t coordinate = index % space.extent[dim];
      index /= space.extent[dim];
      SHARDWISE_DEVICE_UNROLL
      for (int i = 0; i < Count; ++i) offset[i] += coordinate * space.operand[i].stride[dim];
    }
    SHARDWISE_DEVICE_UNROLL
    for (int i = 0; i < Count; ++i) {
      offset[i] += index * space.operand[i].stride[0];
      at[i] = reinterpret_cast<const void*>(  // NOLINT(performance-no-int-to-ptr): unused operands are null
          reinterpret_cast<std::uintptr_t>(space.operand[i].data) + offset[i] * space.operand[i].size);
    }
    counter = space.operand[Count - 1].counter_at(offset[Count - 1]);
  }

  template <class C, class Formula>
  [[nodiscard]] SHARDWISE_HD auto evaluate(const Formula& formula) const {
    if constexpr (std::is_same_v<Formula, Random>) {
      const void* const input = &counter;
      return scalar::evaluate<scalar::VectorOf<C>, 0>(formula, &input, 0);
    } else {
      return scalar::evaluate<scalar::VectorOf<C>, 1>(formula, at, 0);
    }
  }
};

template <class C, class Out, class Formula>
struct MapKernel : SimpleKernel {
  Formula formula;
  Space<Formula::inputs + 1> space;
  std::int64_t count;

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    // Wide formulas have loads enough in flight, and registers would run out.
    constexpr int batch = larger(1, elements_per_thread / (1 + Formula::inputs / 2) / static_cast<int>(sizeof(C) / 4));
    constexpr std::int64_t tile = std::int64_t{block_threads} * batch;
    for (std::int64_t first = place.block * tile + place.thread; first < count; first += place.blocks * tile) {
      scalar::VectorOf<C> values[batch];
      void* targets[batch];
      SHARDWISE_DEVICE_UNROLL
      for (int i = 0; i < batch; ++i) {
        const Cursor cursor(
            space, first + std::int64_t{i} * block_threads < count ? first + std::int64_t{i} * block_threads : first);
        values[i] = cursor.template evaluate<C>(formula);
        targets[i] = const_cast<void*>(cursor.at[0]);
      }
      SHARDWISE_DEVICE_UNROLL
      for (int i = 0; i < batch; ++i) scalar::store_as(static_cast<Out*>(targets[i]), values[i]);
    }
  }
};

/// Reduces rows of `length` elements. A group of `lanes` threads shares a row, and takes every `lanes`-th element.
template <class C, class Op, class Out, class Formula, class Finish>
struct ReduceKernel {
  using Shared = Slots<double>;
  static constexpr int phases = tree_levels + 2;

  Formula formula;
  Space<Formula::inputs + 1> space;
  std::int64_t rows;
  std::int64_t length;
  std::int64_t count;  // may end inside the last row
  int lanes;           // a power of two
  Finish finish;
  Out* out;

  [[nodiscard]] SHARDWISE_HD static bool idle() { return false; }

  SHARDWISE_HD void step(int phase, Place place, Shared& slots) const {
    const std::int64_t row = (std::int64_t{place.block} * block_threads + place.thread) / lanes;
    const auto add = [](double& a, double b) { a = scalar::compute(Op{}, a, b); };
    if (phase == 0) {
      auto total = scalar::identity_of<double>(Op{});
      const std::int64_t end = row < rows ? smaller(count, (row + 1) * length) : 0;
      for (std::int64_t i = row * length + place.thread % lanes; i < end; i += lanes) {
        add(total, static_cast<double>(Cursor(space, i).template evaluate<C>(formula)));
      }
      slots[place.thread] = total;
    } else if (phase <= tree_levels) {
      if ((1 << (phase - 1)) < lanes) slots.add_level(phase - 1, place.thread, block_threads, add);
    } else if (place.thread % lanes == 0 && row < rows) {
      scalar::store_as(out + row, finish(slots[place.thread]));
    }
  }
};

template <class Work>
struct EachKernel : SimpleKernel {
  Work work;
  std::int64_t count;

  SHARDWISE_HD void step(int /*phase*/, Place place, Shared& /*shared*/) const {
    const std::int64_t threads = std::int64_t{place.blocks} * block_threads;
    for (std::int64_t i = std::int64_t{place.block} * block_threads + place.thread; i < count; i += threads) work(i);
  }
};

template <class T, class Out>
struct CombineOne {
  Combination job;

  SHARDWISE_HD void operator()(std::int64_t i) const {
    scalar::store_as(static_cast<Out*>(job.out) + i, scalar::combine_at<T>(job, i));
  }
};

template <class Bits>
struct TransferOne {
  Direction direction;
  Bits* block;
  Strides strides;
  std::int64_t first;
  Bits* buffer;

  SHARDWISE_HD void operator()(std::int64_t i) const {
    Bits& spread = block[strides.offset_of(first + i)];
    direction == Direction::pack ? buffer[i] = spread : spread = buffer[i];
  }
};

}  // namespace shardwise::detail::gpu
