// The kernel that reduces a formula's values along one dimension or to one number, and how that work is divided.
#pragma once

#include <cstdint>
#include <type_traits>

#include "../../core/cuda_pool.hpp"
#include "block_total.cuh"
#include "operands.cuh"

namespace shardwise::detail::gpu {

/// A space is [rows..., reduced] with chunks along the reduced dimension. Where another dimension is the dense one, it
/// is [rows..., reduced, width] with chunks along the width, and each slot of a chunk has a total of its own.
///
/// A group of threads takes one task: one part of the reduced dimension, for one row and one strip of the width.
struct ReductionPlan {
  bool by_columns = false;
  bool to_one = false;   // all rows go into one total
  bool aligned = false;  // every whole chunk of every operand is dense and aligned, or a broadcast
  int row_dims = 0;
  std::int64_t width = 1;
  std::int64_t steps = 0;  // the reduced extent in chunks, or in elements if `by_columns`
  int last_slots = 0;      // how many elements the last of those chunks has
  std::int64_t steps_per_part = 1;
  std::int64_t parts = 1;
  std::int64_t strips = 1;
  std::int64_t tasks = 0;
  int columns = 1;  // a group is `columns` threads wide and `depth` deep
  int depth = 1;

  [[nodiscard]] SHARDWISE_HD int group() const { return columns * depth; }

  /// Divides the work into tasks, for chunks of `length`. Each thread gets at least `fewest_steps`, if there are
  /// enough.
  void divide(std::int64_t rows, std::int64_t extent, int length, int fewest_steps) {
    const auto power_of_two_up_to = [](std::int64_t count, int most) {
      return 1 << top_bit(larger<std::int64_t>(1, smaller<std::int64_t>(count, most)));
    };
    const std::int64_t chunks_across = by_columns ? ceil_div(width, length) : 1;
    steps = by_columns ? extent : ceil_div(extent, length);
    last_slots = static_cast<int>(extent - (ceil_div(extent, length) - 1) * length);
    columns = power_of_two_up_to(2 * chunks_across - 1, most_columns);
    strips = ceil_div(chunks_across, columns);
    // With 16 steps for each thread, adding up the threads costs little.
    const std::int64_t steps_per_lane = rows * chunks_across * steps / block_threads;
    const std::int64_t per_thread =
        larger(larger<std::int64_t>(fewest_steps, smaller<std::int64_t>(steps_per_lane / fewest_reducing_blocks, 16)),
               steps_per_lane / most_reducing_blocks);
    // Eight threads side by side read a whole cache line.
    depth = power_of_two_up_to(larger(ceil_div(steps, per_thread), smaller<std::int64_t>(steps, 8 / columns)),
                               block_threads / columns);
    parts = larger<std::int64_t>(1, steps / (depth * per_thread));
    steps_per_part = ceil_div(ceil_div(steps, parts), depth) * depth;
    tasks = rows * parts * strips;
  }

  [[nodiscard]] std::int64_t blocks() const {
    const std::int64_t all = ceil_div(tasks, block_threads / group());
    return to_one ? larger<std::int64_t>(1, smaller<std::int64_t>(all, std::int64_t{2} * most_reducing_blocks)) : all;
  }
};

struct Unchanged {
  __device__ double operator()(double total) const { return total; }
};

template <class Out, class Finish>
struct ReductionTarget {
  Out* out;
  Finish finish;
  /// If not null, the totals are partial ones, and go here as they are.
  double* partials = nullptr;
};

template <class Formula, class Out, class Finish>
struct ReduceArguments {
  Formula formula;
  Space<Formula::inputs + 1> space;
  ReductionPlan plan;
  ReductionTarget<Out, Finish> target;
};

/// Adds up the threads' totals, and stores the result at `index` unless that is negative.
template <class Op, class Out, class Finish>
__device__ __noinline__ void store_total(double total, int columns, int group, std::int64_t index,
                                         const ReductionTarget<Out, Finish>& target) {
  total = group_total(total, columns, group, [](double& a, double b) { a = scalar::compute(Op{}, a, b); });
  if (index < 0 || (thread_number() & (group - 1)) >= columns) return;
  if (target.partials != nullptr) {
    target.partials[index] = total;
  } else {
    scalar::store_as(target.out + index, target.finish(total));
  }
}

template <class Op, class V>
__device__ V folded(Op op, V total, V value) {
  return scalar::compute(op, total, value);
}

// Each of these is one instruction, which returns NaN if either operand is NaN.

__device__ inline IeeeFloat folded(op::Maximum /*op*/, IeeeFloat total, IeeeFloat value) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(total.value) : "f"(value.value));
  return total;
}

__device__ inline IeeeFloat folded(op::Minimum /*op*/, IeeeFloat total, IeeeFloat value) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(total.value) : "f"(value.value));
  return total;
}

/// One thread's running totals, one for each slot of a chunk.
template <class C, class Op, class Formula>
struct SlotTotals {
  static constexpr int length = ChunkShape<Formula>::length;
  using Total = std::conditional_t<std::is_same_v<Op, op::Add>, double, scalar::VectorOf<C>>;

  Total of_slot[length];

  __device__ SlotTotals() {
#pragma unroll
    for (Total& total : of_slot) total = scalar::identity_of<Total>(Op{});
  }

  __device__ void add(const Formula& formula, const LoadedInputs<Formula, length>& inputs, int valid_slots) {
#pragma unroll
    for (int slot = 0; slot < length; ++slot) {
      const auto value = static_cast<Total>(inputs.template value<scalar::VectorOf<C>>(formula, slot));
      if (slot < valid_slots) of_slot[slot] = folded(Op{}, of_slot[slot], value);
    }
  }

  /// Adds this thread's chunks: of the `left` chunks from the cursor on, it takes one in every `plan.depth`.
  __device__ void add_all(const Formula& formula, Cursor<Formula::inputs + 1> cursor, const ReductionPlan& plan,
                          int left, int usual_slots, int last_slots) {
    constexpr int batch = InputSizes<Formula>::total * length == packet_bytes ? 4 : ChunkShape<Formula>::batch;
    const int distance = plan.depth * (plan.by_columns ? 1 : length);
    // Whole, aligned chunks need no checks, and several are loaded before any is added.
#pragma unroll 1
    for (; plan.aligned && usual_slots == length && left > batch * plan.depth - (last_slots == length ? plan.depth : 0);
         left -= batch * plan.depth) {
      LoadedInputs<Formula, length> inputs[batch];
#pragma unroll
      for (auto& loaded : inputs) {
        loaded.load(AlignedCursor<Formula::inputs + 1>{cursor});
        cursor.advance(plan.row_dims, distance);
      }
#pragma unroll
      for (const auto& loaded : inputs) add(formula, loaded, length);
    }
#pragma unroll 1
    for (; left > 0; left -= plan.depth) {
      LoadedInputs<Formula, length> inputs;
      cursor.valid = {0, left == 1 ? last_slots : usual_slots};
      inputs.load(cursor);
      cursor.advance(plan.row_dims, distance);
      add(formula, inputs, cursor.valid.end);
    }
  }

  [[nodiscard]] __device__ double of_all_slots() const {
    Total total = of_slot[0];
#pragma unroll
    for (int slot = 1; slot < length; ++slot) total = folded(Op{}, total, of_slot[slot]);
    return static_cast<double>(total);
  }
};

template <class C, class Op, class Out, class Formula, class Finish>
__global__ void __launch_bounds__(block_threads, 4)
    reduce_kernel(const __grid_constant__ ReduceArguments<Formula, Out, Finish> job) {
  constexpr int length = ChunkShape<Formula>::length;
  const ReductionPlan& plan = job.plan;
  const int groups = block_threads / plan.group();
  const int last = job.space.dims - 1;
  const int elements_per_step = plan.by_columns ? 1 : length;
  SlotTotals<C, Op, Formula> totals;
  std::int64_t output = -1;
  int output_slots = 0;
  // A thread has more than one task only if all go into one total.
#pragma unroll 1
  for (std::int64_t task = std::int64_t{blockIdx.x} * groups + thread_number() / plan.group(); task < plan.tasks;
       task += std::int64_t{gridDim.x} * groups) {
    const std::int64_t row_and_part = task / plan.strips;
    const std::int64_t row = row_and_part / plan.parts;
    const std::int64_t first_step = (row_and_part - row * plan.parts) * plan.steps_per_part;
    const std::int64_t column =
        ((task - row_and_part * plan.strips) * plan.columns + thread_number() % plan.columns) * length;
    if (column >= plan.width) break;
    output = row_and_part * plan.width + column;
    output_slots = SlotRange::of(column, plan.width, length).end;

    const std::int64_t step = first_step + (thread_number() & (plan.group() - 1)) / plan.columns;
    const std::int64_t end = smaller(plan.steps, first_step + plan.steps_per_part);
    Cursor<Formula::inputs + 1> cursor{job.space};
    cursor.seek(row, plan.row_dims);
    cursor.advance(last, column);
    cursor.advance(plan.row_dims, step * elements_per_step);
    // Only the last chunk of a row, or those of the last strip, may be short.
    const int usual_slots = plan.by_columns ? output_slots : length;
    const int last_slots = plan.by_columns || end < plan.steps ? usual_slots : plan.last_slots;
    totals.add_all(job.formula, cursor, plan, static_cast<int>(end - step), usual_slots, last_slots);
  }
  if (plan.to_one) return store_total<Op>(totals.of_all_slots(), 1, block_threads, blockIdx.x, job.target);
  if (!plan.by_columns) return store_total<Op>(totals.of_all_slots(), 1, plan.group(), output, job.target);
#pragma unroll
  for (int slot = 0; slot < length; ++slot) {
    store_total<Op>(static_cast<double>(totals.of_slot[slot]), plan.columns, plan.group(),
                    slot < output_slots ? output + slot : -1, job.target);
  }
}

/// Joins what dimensions it can, but keeps the last one, which is reduced, apart from the others.
template <int Count>
void merge_kept_dims(Space<Count>& space) {
  const Space<Count> before = space;
  const int reduced = --space.dims;
  space.merge_dims();
  space.extent[space.dims] = before.extent[reduced];
  for (int i = 0; i < Count; ++i) space.operand[i].stride[space.dims] = before.operand[i].stride[reduced];
  ++space.dims;
}

template <int Count>
bool has_aligned_chunks(const Space<Count>& space) {
  bool aligned = true;
  for (int i = 1; i < Count; ++i) {
    const Operand& operand = space.operand[i];
    if (operand.stride[space.dims - 1] == 0) continue;
    aligned &= operand.stride[space.dims - 1] == 1 && misalignment_of(operand.data, 1) == 0;
    for (int dim = 0; dim + 1 < space.dims; ++dim)
      aligned &= space.extent[dim] == 1 || operand.stride[dim] * operand.size % packet_bytes == 0;
  }
  return aligned;
}

/// Reduces the last dimension of the space, or with `to_one` all of them. The order of the additions depends only on
/// the extents and strides.
template <class C, class Op, class Out, class Formula, class Finish>
void enqueue_reduction(const Formula& formula, Space<Formula::inputs + 1> space, bool to_one,
                       ReductionTarget<Out, Finish> target, cudaStream_t stream, int fewest_steps = 8) {
  for (int dim = 0; to_one && dim < space.dims; ++dim) {
    if (space.operand[1].stride[dim] == 1 && space.extent[dim] > 1) space.move_dim(dim, space.dims - 1);
  }
  to_one ? space.merge_dims() : merge_kept_dims(space);
  const int last = space.dims - 1;
  const std::int64_t extent = space.extent[last];
  const std::int64_t* strides = space.operand[1].stride;
  ReductionPlan plan{
      .by_columns = !to_one && strides[last] != 1 && strides[last - 1] == 1 && space.extent[last - 1] > 1,
      .to_one = to_one};
  plan.row_dims = plan.by_columns ? last - 1 : last;
  if (plan.by_columns) {
    plan.width = space.extent[last - 1];
    space.move_dim(last, last - 1);
  }
  std::int64_t rows = 1;
  for (int dim = 0; dim < plan.row_dims; ++dim) rows *= space.extent[dim];
  plan.aligned = has_aligned_chunks(space);
  plan.divide(rows, extent, ChunkShape<Formula>::length, fewest_steps);

  const std::int64_t parts = to_one ? plan.blocks() : plan.parts;
  const std::int64_t totals = to_one ? 1 : rows;
  const Storage partials = allocate_from_pool(parts > 1 ? totals * parts * plan.width * sizeof(double) : 0, stream);
  const ReductionTarget<Out, Finish> first_target{target.out, target.finish, static_cast<double*>(partials.get())};
  launch(reduce_kernel<C, Op, Out, Formula, Finish>,
         {.formula = formula, .space = space, .plan = plan, .target = first_target}, plan.blocks(), stream);
  if (parts == 1) return;
  const Operand of_parts{.data = partials.get(), .size = sizeof(double), .stride = {parts * plan.width, 1, plan.width}};
  constexpr int steps_worth_a_launch = 32;
  enqueue_reduction<double, Op>(Input<double>{}, Space<2>{3, {totals, plan.width, parts}, {{}, of_parts}}, false,
                                target, stream, steps_worth_a_launch);
}

}  // namespace shardwise::detail::gpu
