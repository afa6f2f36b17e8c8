// The tensor math's local operations on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../../core/storage.hpp"
#include "dispatch.hpp"
#include "sweep.hpp"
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

/// A formula with its loop, without their types.
struct HostMap {
  void (*run)(const void* formula, void* const* operands, std::int64_t count);
  const void* formula;

  [[gnu::noinline]] void over(SpaceRef space, std::int64_t count, const Cores& cores) const {
    const int step = SHARDWISE_DISPATCH(formula_step);
    split_among(workers_for(cores, space, count), count, 1024,
                [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
                  Sweep sweep(space, step, true, INT64_MAX);
                  for (sweep.seek(begin, end); sweep.next();) run(formula, sweep.pointers(), sweep.count());
                });
  }
};

template <class Op>
struct HostReduction {
  double (*run)(const void* formula, void* const* operands, int count, int valid);
  const void* formula;

  /// Runs are short, so that sums in float stay accurate.
  static Sweep sweep_of(SpaceRef space) { return {space, SHARDWISE_DISPATCH(formula_step), false, 2048}; }

  [[gnu::noinline]] void add_range(Sweep& sweep, std::int64_t begin, std::int64_t end, double& total) const {
    for (sweep.seek(begin, end); sweep.next();) {
      const double part =
          run(formula, sweep.pointers(), static_cast<int>(sweep.count()), static_cast<int>(sweep.valid()));
      total = scalar::compute(Op{}, total, part);
    }
  }
};

template <>
struct Local<Cpu> {
  static Storage allocate(std::size_t bytes, CudaStream /*stream*/) { return allocate_on_host(bytes); }
  static Storage allocate_lasting(std::size_t bytes) { return allocate_on_host(bytes); }
  static bool is_capturing(CudaStream /*stream*/) { return false; }
  static void zero(void* data, std::size_t bytes, CudaStream /*stream*/) { std::memset(data, 0, bytes); }
  /// Makes later work on `follower` wait for what `leader` holds now.
  static void order(CudaStream /*leader*/, CudaStream /*follower*/) {}

  template <class T>
  static void transfer_as(const Transfer& job, CudaStream /*stream*/) {
    detail::transfer(job.direction, job.block, job.strides, sizeof(T), job.first, job.count, job.buffer);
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
    HostMap{SHARDWISE_DISPATCH(map_run<C, Out, Formula>), &formula}.over(space, count, context.cores);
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
      Sweep sweep = reduction.sweep_of(space);
      double part = total;
      reduction.add_range(sweep, begin, end, part);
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
    // Go across the outputs when that is the way memory lies, or when rows are too short for vectors.
    if (length > 0 && outputs >= 16 && (length < 16 || space.operand[1].stride[last] > 1)) {
      return reduce_across<Op>(formula, space, outputs, workers, store);
    }
    const HostReduction<Op> reduction{SHARDWISE_DISPATCH(reduce_run<C, Op, Formula>), &formula};
    if (length > 0) space.merge_dims();
    split_among(workers, outputs, 1, [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
      Sweep sweep = reduction.sweep_of(space);
      for (std::int64_t row = begin; row < end; ++row) {
        auto total = scalar::identity_of<double>(Op{});
        reduction.add_range(sweep, row * length, (row + 1) * length, total);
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

 private:
  template <class Op, class Formula, class Store>
  static void reduce_across(const Formula& formula, Space<Formula::inputs + 1>& space, std::int64_t outputs,
                            int workers, const Store& store) {
    constexpr std::int64_t width = 8192;
    const std::int64_t length = space.extent[space.dims - 1];
    // Four bands of rows are read side by side, each from its start to its end.
    const std::int64_t band = ceil_div(length, 4);
    std::int64_t pitches[Formula::inputs + 1];
    for (int i = 0; i <= Formula::inputs; ++i)
      pitches[i] = band * space.operand[i].stride[space.dims - 1] * space.operand[i].size;
    space.move_dim(space.dims - 1, 0);
    space.merge_dims();
    const auto run = SHARDWISE_DISPATCH(fold_rows_run<Op, Formula>);
    split_among(workers, outputs, 64, [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
      Sweep sweep = HostReduction<Op>::sweep_of(space);
      alignas(64) double totals[width + 64];
      // Takes a run of row k, and of the later bands too if they can be read in place. Returns how many rows it took.
      const auto fold_run = [&](std::int64_t k, std::int64_t column, std::int64_t columns, int rows) {
        sweep.seek(k * outputs + column, k * outputs + column + columns);
        sweep.next();
        double* at = totals + (column - begin);
        // Padding must not reach the totals that follow.
        double spare[64];
        const bool padded = sweep.count() > sweep.valid();
        if (padded) std::memcpy(spare, at, sizeof spare);
        if (!sweep.in_place()) rows = 1;
        run(formula, sweep.pointers(), pitches, rows, sweep.count(), padded ? spare : at);
        if (padded) std::memcpy(at, spare, sweep.valid() * sizeof(double));
        return rows;
      };
      for (std::int64_t count = 0; begin < end; begin += count) {
        count = smaller(width, end - begin);
        for (std::int64_t i = 0; i < count + 64; ++i) totals[i] = scalar::identity_of<double>(Op{});
        for (std::int64_t k = 0; k < band; ++k) {
          const int rows = static_cast<int>(ceil_div(length - k, band));
          for (std::int64_t column = begin; column < begin + count; column += sweep.valid()) {
            int done = fold_run(k, column, begin + count - column, rows);
            while (done < rows) done += fold_run(k + done * band, column, sweep.valid(), rows - done);
          }
        }
        for (std::int64_t i = 0; i < count; ++i) store(begin + i, totals[i]);
      }
    });
  }
};

}  // namespace shardwise::detail
