// This rank's part in Muon's rounds: its scratch, its passes and its messages, worked out once and run each step.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <vector>

#include "muon_owners.hpp"

namespace shardwise::detail {

/// Memory for one round, which is handed out anew for each. Until `allocate`, it only finds out how much is needed.
class RoundMemory {
 public:
  void start_over() { used_ = 0; }

  std::byte* take(std::int64_t bytes) {
    const std::int64_t first = std::exchange(used_, used_ + ceil_div(bytes, 256) * 256);
    most_ = larger(most_, used_);
    return storage_ ? static_cast<std::byte*>(storage_.get()) + first : nullptr;
  }

  /// It is zeroed, since a batch on a GPU may be filled up with matrices that nothing has written.
  void allocate(const DeviceOperations& device, CudaStream stream) {
    storage_ = device.allocate_lasting(most_ + 1);
    device.zero(storage_.get(), most_, stream);
  }

 private:
  Storage storage_;
  std::int64_t used_ = 0;
  std::int64_t most_ = 0;
};

class MuonRounds {
 public:
  /// All its work goes on `stream`. `core` has batches for the schedules' parameters.
  MuonRounds(const OptimizerCore& core, std::deque<MuonSchedule>& schedules, const DeviceOperations& device,
             Channel& channel, CudaStream stream)
      : device_(device), channel_(channel), stream_(stream), rank_(core.grid.rank) {
    plan(schedules);
    for (RoundMemory* memory : {&blocks_, &wholes_, &spare_, &squares_}) memory->allocate(device, stream);
    has_memory_ = true;
    plan(schedules);
    for_each_pass([](Pass& pass) { pass.batch.prepare(); });
  }

  /// Collective.
  void run(const OptimizerCore& core, const std::function<const MuonOptions&(int)>& options_of,
           const MatrixProducts& products) {
    for (Round& round : rounds_) {
      for (Slice& slice : round.slices) {
        run_passes(slice.momentum, core, true);
        channel_.exchange(slice.to_owners, slice.from_holders);
        copy(slice, Direction::unpack);
      }
      for (const auto& [parameter, batch, outputs] : round.batches) {
        const MuonOptions& options = options_of(parameter->trained->key.group);
        MatrixBatch scaled = batch;
        scaled.scale = options.scale_for(outputs, parameter->inputs());
        parameter->orthogonalise(scaled, options, products, stream_);
      }
      for (Slice& slice : round.slices) {
        copy(slice, Direction::pack);
        channel_.exchange(slice.to_holders, slice.from_owners);
        run_passes(slice.descent, core, false);
      }
    }
  }

  bool take_saturated() {
    bool any = false;
    for_each_pass([&](Pass& pass) { any |= pass.batch.take_saturated(); });
    return any;
  }

 private:
  struct Pass {
    int settings_from;  // one of the optimizer's batches
    UpdateBatch batch;
  };

  /// Between one block of a task's matrices in a message, and its place in the whole matrices.
  struct BlockCopy {
    TransferKernel kernel;
    Transfer transfer;
  };

  struct Slice {
    std::vector<Pass> momentum, descent;
    std::vector<Send> to_owners, to_holders;
    std::vector<Receive> from_holders, from_owners;
    std::vector<BlockCopy> copies;
  };

  struct PlannedBatch {
    const MuonParameter* parameter;
    MatrixBatch batch;
    std::int64_t outputs;
  };

  struct Round {
    std::vector<Slice> slices;
    std::vector<PlannedBatch> batches;
  };

  void plan(const std::deque<MuonSchedule>& schedules) {
    rounds_.clear();
    for (const MuonSchedule& schedule : schedules) {
      for (const MuonRound& round : schedule.rounds) plan_round(round, rounds_.emplace_back());
    }
  }

  void plan_round(const MuonRound& round, Round& planned) {
    wholes_.start_over();
    std::vector<std::byte*> wholes;
    wholes.reserve(round.tasks.size());
    for (const MuonTask& task : round.tasks)
      wholes.push_back(task.owner->rank == rank_ ? plan_batches(task, planned) : nullptr);
    for (int index = 0; index < round.slices; ++index) {
      blocks_.start_over();
      spare_.start_over();
      Slice& slice = planned.slices.emplace_back();
      for (std::size_t i = 0; i < round.tasks.size(); ++i)
        plan_task(round.tasks[i], wholes[i], index, round.slices, slice);
    }
  }

  [[nodiscard]] std::byte* offset(std::byte* base, std::int64_t bytes) const {
    return has_memory_ ? base + bytes : nullptr;
  }

  /// cuBLAS may sum in another order for another size of batch. So that size depends only on the shape, and a short
  /// batch is filled up. Returns where the task's whole matrices are.
  std::byte* plan_batches(const MuonTask& task, Round& planned) {
    const MuonParameter& sample = task.family->sample();
    const std::int64_t stride = MatrixBatch::aligned(sample.rows() * sample.columns());
    const int count = device_.on_cuda ? static_cast<int>(std::clamp<std::int64_t>((1 << 21) / stride, 1, 16)) : 1;
    const int size = size_of(sample.real);
    const std::int64_t batches = ceil_div(std::ssize(task.matrices), count);
    std::byte* wholes = wholes_.take(batches * count * stride * size);
    for (std::int64_t i = 0; i < batches; ++i) {
      std::int64_t first = 0;
      for (const std::int64_t outputs : sample.parts()) {
        const bool transposed = sample.options.transposed;
        spare_.start_over();
        squares_.start_over();
        const MatrixBatch batch{
            .data = offset(wholes, i * count * stride * size),
            .spare = spare_.take(count * stride * size),
            .squares = squares_.take(MatrixBatch::square_elements(smaller(outputs, sample.inputs()), count) * size),
            .count = count,
            .stride = stride,
            .first = transposed ? first : first * sample.columns(),
            .rows = static_cast<int>(transposed ? sample.rows() : outputs),
            .columns = static_cast<int>(transposed ? outputs : sample.columns()),
            .lead = static_cast<int>(sample.columns()),
            .scale = 1};
        planned.batches.push_back({&sample, batch, outputs});
        first += outputs;
      }
    }
    return wholes;
  }

  void plan_task(const MuonTask& task, std::byte* wholes, int index, int slices, Slice& slice) {
    const MatrixFamily& family = *task.family;
    const MatrixFamily::Holder* mine = family.holder(rank_);
    if (mine == nullptr) return;
    const MuonParameter& sample = family.sample();
    const int size = size_of(sample.real);
    const bool owns = mine == task.owner;
    for (int block = 0; block < std::ssize(family.blocks); ++block) {
      Box box = family.blocks[block];
      box.split(0, index, slices);
      const std::int64_t count = std::ssize(task.matrices) * box.count();
      if (count == 0 || (!owns && block != mine->block)) continue;
      const auto bytes = static_cast<std::size_t>(count * size);
      std::byte* data = (block == mine->block ? blocks_ : spare_).take(count * size);
      if (block == mine->block) plan_passes(task, box, data, slice);
      const int sender = family.sender(block, *task.owner);
      if (!owns) {
        if (sender == rank_) slice.to_owners.push_back({channel_.member(task.owner->rank), data, bytes});
        slice.from_owners.push_back({channel_.member(task.owner->rank), data, bytes});
        continue;
      }
      if (sender != rank_) slice.from_holders.push_back({channel_.member(sender), data, bytes});
      for (const int holder : family.ranks_with[block]) {
        if (holder != rank_) slice.to_holders.push_back({channel_.member(holder), data, bytes});
      }
      const Strides strides{3,
                            {std::ssize(task.matrices), box.extent[0], box.extent[1]},
                            {MatrixBatch::aligned(sample.rows() * sample.columns()), sample.columns(), 1}};
      std::byte* corner = offset(wholes, (box.offset[0] * sample.columns() + box.offset[1]) * size);
      slice.copies.push_back({sample.transfer, {Direction::pack, corner, strides.merged(), 0, count, data}});
    }
  }

  /// The part of a view that lies in one matrix and in the rows of `box`.
  static ViewData part_of(ViewData view, const MuonMatrix& matrix, const Box& box) {
    const auto narrow = [&](int dim, std::int64_t first, std::int64_t extent) {
      view.memory.data = static_cast<std::byte*>(view.memory.data) +
                         (first - view.offset[dim]) * view.local.stride[dim] * size_of(view.memory.type);
      view.offset[dim] = first;
      view.local.extent[dim] = extent;
    };
    if (matrix.parameter->row_dim() > 0) narrow(0, matrix.index, 1);
    narrow(matrix.parameter->row_dim(), box.offset[0], box.extent[0]);
    view.count = box.count();
    return view;
  }

  void plan_passes(const MuonTask& task, const Box& box, std::byte* data, Slice& slice) const {
    for (std::size_t i = 0; has_memory_ && i < task.matrices.size(); ++i) {
      const MuonMatrix& matrix = task.matrices[i];
      const MuonParameter& parameter = *matrix.parameter;
      const ViewData weights = part_of(parameter.weights, matrix, box);
      const ViewData gradient = part_of(parameter.gradient, matrix, box);
      const ViewData momentum = part_of(parameter.momentum, matrix, box);
      const ViewData copy = parameter.copy ? part_of(*parameter.copy, matrix, box) : weights;
      ViewData scratch = momentum;
      scratch.memory = {.data = data + i * box.count() * size_of(parameter.real), .type = parameter.real};
      const ViewData* of_momentum[UpdateOperands::count] = {&scratch, &gradient, nullptr, &momentum};
      const ViewData* of_descent[UpdateOperands::count] = {&weights, &scratch, parameter.copy ? &copy : nullptr};
      add_piece(slice.momentum, parameter, parameter.trained->key.kernels, of_momentum);
      add_piece(slice.descent, parameter, parameter.descent, of_descent);
    }
  }

  void add_piece(std::vector<Pass>& passes, const MuonParameter& parameter, const UpdateKernels& kernels,
                 std::span<const ViewData* const> views) const {
    const BatchKey key{0, 0, kernels, stream_, {}};
    const auto fits = [&](const Pass& pass) {
      return pass.settings_from == parameter.trained->batch && pass.batch.key == key;
    };
    auto pass = std::ranges::find_if(passes, fits);
    if (pass == passes.end()) pass = passes.insert(pass, {parameter.trained->batch, UpdateBatch(key)});
    ParameterPiece piece(views, parameter.rounding_key);
    piece.own_scale = &parameter.trained->own_scale;
    pass->batch.add(piece);
  }

  static void run_passes(std::vector<Pass>& passes, const OptimizerCore& core, bool reads_gradients) {
    for (auto& [settings_from, batch] : passes) {
      const UpdateBatch& of_optimizer = core.parameters.batches[settings_from];
      batch.settings = of_optimizer.settings;
      batch.uses_own_scales = reads_gradients && of_optimizer.uses_own_scales;
      batch.settings.zeroes_gradients &= reads_gradients;
      if (!reads_gradients) batch.settings.scale = {};
      run_batches({&batch, 1}, core.cores(), {}, nullptr);
    }
  }

  void copy(const Slice& slice, Direction direction) const {
    for (BlockCopy block : slice.copies) {
      block.transfer.direction = direction;
      block.kernel(block.transfer, stream_);
    }
  }

  template <class Visit>
  void for_each_pass(const Visit& visit) {
    for (Round& round : rounds_) {
      for (Slice& slice : round.slices) {
        for (Pass& pass : slice.momentum) visit(pass);
        for (Pass& pass : slice.descent) visit(pass);
      }
    }
  }

  const DeviceOperations& device_;
  Channel& channel_;
  CudaStream stream_;
  int rank_;
  bool has_memory_ = false;
  RoundMemory blocks_;   // this rank's blocks of one slice
  RoundMemory wholes_;   // the matrices that it owns
  RoundMemory spare_;    // other ranks' blocks of those, and between slices the iteration's second buffer
  RoundMemory squares_;  // the iteration's Gram matrices
  std::vector<Round> rounds_;
};

}  // namespace shardwise::detail
