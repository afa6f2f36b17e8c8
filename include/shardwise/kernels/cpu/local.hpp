// The tensor math's local operations on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../../core/storage.hpp"
#include "dispatch.hpp"
#include "operand_iterator.hpp"
#include "workers.hpp"

namespace shardwise::detail {

/// Calls `work(worker, begin, end)` on equal parts of [0, count), cut at multiples of `unit`.
template <class Work>
void split_among(int workers, std::int64_t count, std::int64_t unit, const Work& work) {
  const std::int64_t part = workers == 1 ? count : ceil_div(ceil_div(count, unit), workers) * unit;
  run_workers(workers,
              [&](int worker) { work(worker, smaller(count, part * worker), smaller(count, part * (worker + 1))); });
}

inline int workers_for(const Cores& cores, SpaceRef space, std::int64_t count) {
  int bytes = 0;
  for (const Operand& operand : space.operands) bytes += operand.size;
  return workers_for(cores, smaller(count, std::int64_t{1} << 40) * bytes);
}

/// `run` is the loop for the formula's type. This function takes no types, so it is compiled once for all formulas.
[[gnu::noinline]] inline void map_on_host(void (*run)(const void* formula, void* const* operands, std::int64_t count),
                                          const void* formula, SpaceRef space, std::int64_t count, const Cores& cores) {
  const int step = SHARDWISE_DISPATCH(formula_step);
  split_among(workers_for(cores, space, count), count, 1024, [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
    OperandIterator runs(space, step, true, INT64_MAX);
    for (runs.seek(begin, end); runs.next();) run(formula, runs.pointers(), runs.count());
  });
}

/// Copies a matrix whose rows are dense in both operands. The iterator would pass each row's end through a buffer.
[[gnu::noinline]] inline void copy_rows_on_host(const Space<2>& space, const Cores& cores) {
  const Operand& to = space.operand[0];
  const Operand& from = space.operand[1];
  split_among(workers_for(cores, space, space.count()), space.extent[0], 1,
              [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
                for (std::int64_t row = begin; row < end; ++row) {
                  std::memmove(static_cast<std::byte*>(to.data) + row * to.stride[0] * to.size,
                               static_cast<const std::byte*>(from.data) + row * from.stride[0] * to.size,
                               space.extent[1] * to.size);
                }
              });
}

template <class Op>
struct HostReduction {
  double (*run)(const void* formula, void* const* operands, int count, int valid);
  const void* formula;

  /// Runs are short, so that sums in float stay accurate.
  static OperandIterator iterator_over(SpaceRef space) {
    return {space, SHARDWISE_DISPATCH(formula_step), false, 2048};
  }

  [[gnu::noinline]] void add_range(OperandIterator& runs, std::int64_t begin, std::int64_t end, double& total) const {
    for (runs.seek(begin, end); runs.next();) {
      const double part = run(formula, runs.pointers(), static_cast<int>(runs.count()), static_cast<int>(runs.valid()));
      total = scalar::compute(Op{}, total, part);
    }
  }
};

/// One worker's state for reducing a matrix down its columns while reading it along its rows, as memory lies.
/// The rows are cut into four bands that are read side by side, so a total is loaded and stored once for four rows.
template <class Op, class Formula>
class ColumnReducer {
 public:
  /// The last dimension of `space` counts the rows, and the others together count the `columns`.
  ColumnReducer(const Formula& formula, const Space<Formula::inputs + 1>& space, std::int64_t columns)
      : formula_(formula), space_(with_rows_first(space)), rows_(space.extent[space.dims - 1]), columns_(columns) {
    for (int i = 0; i <= Formula::inputs; ++i)
      band_pitches_[i] = band_rows_ * space.operand[i].stride[space.dims - 1] * space.operand[i].size;
  }

  /// Calls `store(column, total)` for each column in [begin, end).
  template <class Store>
  void reduce(std::int64_t begin, std::int64_t end, const Store& store) {
    for (std::int64_t first = begin; first < end; first += most_columns) {
      const std::int64_t count = smaller(most_columns, end - first);
      for (std::int64_t i = 0; i < count + padding; ++i) totals_[i] = scalar::identity_of<double>(Op{});
      for (std::int64_t row = 0; row < band_rows_; ++row) add_row_of_each_band(row, first, count);
      for (std::int64_t i = 0; i < count; ++i) store(first + i, totals_[i]);
    }
  }

 private:
  static constexpr std::int64_t most_columns = 8192;  // so that their totals stay in the cache
  static constexpr int padding = 64;                  // at least one step of the widest vector loop

  static Space<Formula::inputs + 1> with_rows_first(Space<Formula::inputs + 1> space) {
    space.move_dim(space.dims - 1, 0);
    space.merge_dims();
    return space;
  }

  void add_row_of_each_band(std::int64_t row, std::int64_t first, std::int64_t count) {
    const int bands = static_cast<int>(ceil_div(rows_ - row, band_rows_));  // the last bands may lack this row
    for (std::int64_t i = 0; i < count; i += runs_.valid()) {
      int done = add_run(row, first + i, count - i, bands, totals_ + i);
      while (done < bands)
        done += add_run(row + done * band_rows_, first + i, runs_.valid(), bands - done, totals_ + i);
    }
  }

  /// Adds one dense run of at most `count` elements to `totals`. If the run needs no buffer, the same run of the
  /// following bands is added with it. Returns how many bands were added.
  int add_run(std::int64_t row, std::int64_t column, std::int64_t count, int bands, double* totals) {
    runs_.seek(row * columns_ + column, row * columns_ + column + count);
    runs_.next();
    if (!runs_.in_place()) bands = 1;
    // A padded run is added to a copy, since its padding must not reach the totals of the next columns.
    double copy[padding];
    const bool padded = runs_.count() > runs_.valid();
    if (padded) std::memcpy(copy, totals, sizeof copy);
    fold_rows_(formula_, runs_.pointers(), band_pitches_, bands, runs_.count(), padded ? copy : totals);
    if (padded) std::memcpy(totals, copy, runs_.valid() * sizeof(double));
    return bands;
  }

  const Formula& formula_;
  decltype(&baseline::fold_rows_run<Op, Formula>) fold_rows_ = SHARDWISE_DISPATCH(fold_rows_run<Op, Formula>);
  Space<Formula::inputs + 1> space_;
  std::int64_t rows_;
  std::int64_t columns_;
  std::int64_t band_rows_ = ceil_div(rows_, 4);
  std::int64_t band_pitches_[Formula::inputs + 1];  // in bytes, for each operand
  OperandIterator runs_ = HostReduction<Op>::iterator_over(space_);
  alignas(64) double totals_[most_columns + padding];
};

template <>
struct Local<Cpu> {
  static Storage allocate(std::size_t bytes, CudaStream /*stream*/) { return allocate_on_host(bytes); }
  static Storage allocate_pinned(std::size_t bytes, CudaStream /*stream*/) { return allocate_on_host(bytes); }
  static Storage allocate_lasting(std::size_t bytes) { return allocate_on_host(bytes); }
  static bool is_capturing(CudaStream /*stream*/) { return false; }
  static void zero(void* data, std::size_t bytes, CudaStream /*stream*/) { std::memset(data, 0, bytes); }
  /// Makes later work on `follower` wait for what `leader` holds now.
  static void order(CudaStream /*leader*/, CudaStream /*follower*/) {}

  template <class T>
  static void transfer_as(const Transfer& job, CudaStream /*stream*/) {
    transfer(job, sizeof(T));
  }

  template <class T, class Out>
  static void combine(const Combination& job, const ExecContext& context) {
    const auto run = SHARDWISE_DISPATCH(combine_run<T, Out>);
    split_among(workers_for(context.cores, job.count * job.ranks * static_cast<int>(sizeof(T))), job.count, 1024,
                [&](int /*worker*/, std::int64_t begin, std::int64_t end) { run(job, begin, end); });
  }

  /// Writes the formula's value, evaluated in `C`, to each element of operand 0.
  template <class C, class Out, class Formula>
  static void map(const Formula& formula, Space<Formula::inputs + 1>& space, const ExecContext& context) {
    const std::int64_t count = space.count();
    if (count == 0) return;
    space.merge_dims();
    if constexpr (std::is_same_v<Formula, Input<Out>>) {
      if (space.dims == 2 && space.operand[0].stride[1] == 1 && space.operand[1].stride[1] == 1)
        return copy_rows_on_host(space, context.cores);
    }
    map_on_host(SHARDWISE_DISPATCH(map_run<C, Out, Formula>), &formula, space, count, context.cores);
  }

  /// Reduces the formula's values over the whole space. Operand 0 is not used.
  template <class C, class Op, class Formula>
  static void reduce(const Formula& formula, Space<Formula::inputs + 1>& space, const ExecContext& context,
                     double* result) {
    double& total = *result = scalar::identity_of<double>(Op{});
    const std::int64_t count = space.count();
    if (count == 0) return;
    space.merge_dims();
    const HostReduction<Op> reduction{SHARDWISE_DISPATCH(reduce_run<C, Op, Formula>), &formula};
    constexpr int most_workers = 256;
    double parts[most_workers];
    const int workers = smaller(workers_for(context.cores, space, count), most_workers);
    split_among(workers, count, 2048, [&](int worker, std::int64_t begin, std::int64_t end) {
      OperandIterator runs = reduction.iterator_over(space);
      double part = total;
      reduction.add_range(runs, begin, end, part);
      parts[worker] = part;
    });
    for (int worker = 0; worker < workers; ++worker) total = scalar::compute(Op{}, total, parts[worker]);
  }

  /// Reduces along the last dimension into a dense `out`, as `finish(total)`.
  template <class C, class Op, class Out, class Formula, class Finish>
  static void reduce_last(const Formula& formula, Space<Formula::inputs + 1>& space, Finish finish, Out* out,
                          const ExecContext& context) {
    const int last = space.dims - 1;
    const std::int64_t length = space.extent[last];
    std::int64_t outputs = 1;
    for (int dim = 0; dim < last; ++dim) outputs *= space.extent[dim];
    const int workers = workers_for(context.cores, space, outputs * length);
    const auto store = [&](std::int64_t at, const double& total) { scalar::store_as(out + at, finish(total)); };
    // Vectors hold neighbouring outputs if their inputs are neighbours too, or if each has too few inputs to fill one.
    if (length > 0 && outputs >= 16 && (length < 16 || space.operand[1].stride[last] > 1)) {
      return split_among(workers, outputs, 64, [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
        ColumnReducer<Op, Formula>(formula, space, outputs).reduce(begin, end, store);
      });
    }
    const HostReduction<Op> reduction{SHARDWISE_DISPATCH(reduce_run<C, Op, Formula>), &formula};
    if (length > 0) space.merge_dims();
    split_among(workers, outputs, 1, [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
      OperandIterator runs = reduction.iterator_over(space);
      for (std::int64_t row = begin; row < end; ++row) {
        auto total = scalar::identity_of<double>(Op{});
        reduction.add_range(runs, row * length, (row + 1) * length, total);
        store(row, total);
      }
    });
  }

  /// Calls `work(i)` for each i below `count`, in any order. Each call moves about `bytes`.
  template <class Work>
  static void for_each(std::int64_t count, std::int64_t bytes, const Work& work, const ExecContext& context) {
    split_among(workers_for(context.cores, count * bytes), count, 1,
                [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
                  for (std::int64_t i = begin; i < end; ++i) work(i);
                });
  }

  /// Copies between host memory and this device's, and returns once the host's side may be used.
  static void copy_with_host(void* to, const void* from, std::size_t bytes, CudaStream /*stream*/) {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
};

}  // namespace shardwise::detail
