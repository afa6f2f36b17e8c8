// The host's passes over a list of pieces: measure, sum exactly, and edit.
#pragma once

#include <array>
#include <cstdint>

#include "../../core/array.hpp"
#include "dispatch.hpp"
#include "runs.hpp"
#include "workers.hpp"

namespace shardwise::detail {

struct alignas(64) SketchWeights {
  // A run's last step of lanes may reach past the period, over zeros.
  double value[sketch_period + sketch_lanes] = {};

  constexpr SketchWeights() {
    for (int i = 0; i < sketch_period; ++i) value[i] = sketch_weight(i);
  }
};

inline constexpr SketchWeights sketch_weights;

/// Measures one run of elements into a set of sums.
class RunReader {
 public:
  RunReader(const BlockKernels& kernels, const RunIterator& run, DType type, Sums& sums)
      : kernels_(kernels), run_(*run), index_(run.index()), type_(type), sums_(sums) {}

  void add_squares() { add_or_rescale(sums_.squares, kernels_.squares(run_), 2); }

  void add_squares_and_sketch(std::uint32_t seed, double* sketch) {
    const int phase = static_cast<int>(index_ % sketch_period);
    double lanes[2 * sketch_lanes];
    add_or_rescale(sums_.squares, kernels_.squares_and_sketch(run_, sketch_weights.value + phase, lanes), 2);
    const double* rotated = lanes;
    if (phase % sketch_lanes != 0) {
      std::memcpy(lanes + sketch_lanes, lanes, sketch_lanes * sizeof(double));
      rotated += sketch_lanes - phase % sketch_lanes;
    }
    const double* factors = sketch_weights.value + sketch_shift(seed, index_ / sketch_period);
    for (int lane = 0; lane < sketch_lanes; ++lane) sketch[lane] += rotated[lane] * factors[lane];
  }

  void add_squares_and_hash(std::uint32_t seed, std::uint32_t& hash) {
    const std::uint32_t index = seed + static_cast<std::uint32_t>(index_) * (type_ == DType::f64 ? 2 : 1);
    add_or_rescale(sums_.squares, kernels_.squares_and_hash(run_, index, hash), 2);
  }

  void add_order(const MeasureTask& task) {
    if (task.order == Order::one) {
      add_or_rescale(sums_.powers, kernels_.magnitudes(run_), 1);
    } else if (task.order == Order::infinity) {
      sums_.peak = larger(sums_.peak, kernels_.peak(run_));
    } else {
      add_other_order(task.p);
    }
  }

 private:
  void add_or_rescale(PowerSum& into, const double& sum, double p) {
    if (needs_rescaling(sum, type_ == DType::f64, p)) return add_relative(into, p);
    into.add(sum, 1, p);
  }

  [[gnu::noinline]] void add_other_order(double p) {
    if (p < 3 || p > 8 || p != static_cast<int>(p)) return add_relative(sums_.powers, p);
    WideBlock wide;
    kernels_.widen(run_, wide);
    add_or_rescale(sums_.powers, kernels_.integer_powers(wide, run_.count, static_cast<int>(p)), p);
  }

  [[gnu::noinline]] void add_relative(PowerSum& into, double p) {
    const std::uint64_t peak = kernels_.peak(run_);
    sums_.peak = larger(sums_.peak, peak);
    if (peak == 0 || peak >= infinity_bits) return;
    WideBlock wide;
    kernels_.widen(run_, wide);
    into.add(kernels_.relative_powers(wide, run_.count, bit_cast<double>(peak), p), bit_cast<double>(peak), p);
  }

  const BlockKernels& kernels_;
  DenseRun run_;
  std::int64_t index_;
  DType type_;
  Sums& sums_;
};

/// The usual case, which is dense f32 or 16-bit elements whose squares alone are wanted. It adds many blocks' sums
/// before it passes them on, since for a small tensor a compensated addition costs as much as the kernel.
class SquaresOfFloats {
 public:
  explicit SquaresOfFloats(Sums& sums) : sums_(sums) {}

  static bool can_take(const PieceRange& range, const MeasureTask& task) {
    const Piece& piece = range.piece;
    return task.order == Order::two && range.strides == nullptr && piece.type != DType::f64 && piece.counted() &&
           !task.skips(piece) && !task.wants_sketch(piece) && !task.wants_hash(piece);
  }

  void add(const PieceRange& range, const BlockKernels& kernels) { add_blocks(range, kernels); }
  void add(const PieceRange& range, const StatisticsKernels& kernels) { add_blocks(range, kernels, sums_); }

  void flush() {
    sums_.add_squares_of_floats(sum_);
    sum_ = 0;
    blocks_ = 0;
  }

 private:
  template <class Kernels, class... More>
  void add_blocks(const PieceRange& range, const Kernels& kernels, More&... more) {
    const std::int64_t strip = range.strip_length();
    for (std::int64_t done = 0; done < strip; done += Strips::unit)
      add(kernels.squares_of_strips({range.at(range.begin + done), strip}, more...));
    for (std::int64_t first = range.begin + Strips::count * strip; first < range.end; first += block_size) {
      const DenseRun run{range.at(first), static_cast<int>(smaller<std::int64_t>(range.end - first, block_size))};
      add(kernels.squares(run, more...));
    }
  }

  void add(double of_block) {
    sum_ += of_block;
    if (++blocks_ == most_blocks_in_a_sum) flush();
  }

  Sums& sums_;
  double sum_ = 0;
  int blocks_ = 0;
};

/// Returns one element type's kernels. Typed calls register these, so that only the types in use are compiled.
using KernelSource = const BlockKernels& (*)();
using KernelSources = std::array<KernelSource, dtype_count>;

template <DType Type>
const BlockKernels& kernels_of() {
  return SHARDWISE_DISPATCH(block_kernels<Number<Type>>);
}

class HostPasses {
 public:
  void enable(const KernelSources& sources) {
    for (int type = 0; type < dtype_count; ++type) {
      if (sources[type] != nullptr) kernels_[type] = &sources[type]();
    }
  }

  [[nodiscard]] const BlockKernels& kernels_for(DType type) const { return *kernels_[static_cast<int>(type)]; }

  /// Makes room for the passes over this list, which then neither allocate nor throw.
  void prepare(const PieceList& list, const Cores& cores) {
    workers_ = workers_for(cores, list.length);
    partials_.resize(workers_ - 1);
  }

  Measurement measure(const PieceList& list, const MeasureTask& task) {
    Measurement total;
    run_workers(workers_, [&](int worker) {
      Measurement mine;
      const WorkerShare share(list, worker, workers_);
      SquaresOfFloats squares(mine.counted);
      for (int i = share.first(); i <= share.last(); ++i) {
        const PieceRange part = share.part_of(i);
        if (SquaresOfFloats::can_take(part, task)) {
          squares.add(part, kernels_for(part.piece.type));
        } else {
          measure(part, task, mine);
        }
      }
      squares.flush();
      (worker == 0 ? total : partials_[worker - 1].measurement) = mine;
    });
    for (int worker = 1; worker < workers_; ++worker) total.add(partials_[worker - 1].measurement, task.p);
    return total;
  }

  void measure(const PieceRange& range, const MeasureTask& task, Measurement& into) const {
    if (!task.skips(range.piece)) measure(range, task, into.sums_for(range.piece), into, nullptr);
  }

  /// The sketch and the hash go to `total`. Peaks and zeros are found unless `statistics` is null.
  void measure(const PieceRange& range, const MeasureTask& task, Sums& sums, Measurement& total,
               const StatisticsKernels* statistics) const {
    const Piece& piece = range.piece;
    if (SquaresOfFloats::can_take(range, task)) {
      SquaresOfFloats squares(sums);
      statistics != nullptr ? squares.add(range, *statistics) : squares.add(range, kernels_for(piece.type));
      return squares.flush();
    }
    if (!task.wants_sketch(piece)) {
      const std::uint32_t hash = read(range, task, sums, nullptr, statistics);
      if (hash != 0) total.hash += hash * hash_factor(piece.copy);
      return;
    }
    double sketch[sketch_lanes] = {};
    read(range, task, sums, sketch, statistics);
    const CopyFactors factors(piece.copy, sketch_weights.value);
    for (int lane = 0; lane < sketch_lanes; ++lane) total.sketch[lane] += factors[lane] * sketch[lane];
  }

  [[nodiscard]] int workers() const { return workers_; }

  [[nodiscard]] PieceSketch profile(const PieceList& list, int index) const {
    PieceSketch profile;
    Sums sums;
    read(whole_piece(list, index), {}, sums, profile.sketch, nullptr);
    profile.squares = sums.squares;
    return profile;
  }

  /// The counted pieces' squares or magnitudes. They must be finite, and not f64.
  ExactSum sum_exactly(const PieceList& list, bool squared) {
    ExactSum total;
    run_workers(workers_, [&](int worker) {
      ExactSum mine;
      const WorkerShare share(list, worker, workers_);
      for (int i = share.first(); i <= share.last(); ++i) {
        if (list.pieces[i].counted()) sum_exactly(share.part_of(i), squared, mine);
      }
      mine.carry();
      (worker == 0 ? total : partials_[worker - 1].exact) = mine;
    });
    for (int worker = 1; worker < workers_; ++worker) total.add(partials_[worker - 1].exact);
    return total;
  }

  void sum_exactly(const PieceRange& range, bool squared, ExactSum& into) const {
    const BlockKernels& kernels = kernels_for(range.piece.type);
    WideBlock wide;
    for (RunIterator run(range); run.next();) {
      kernels.widen(*run, wide);
      kernels.add_exactly(wide, (*run).count, squared, into);
    }
  }

  /// Each worker goes backwards through its share, to start on what measuring left in its cache. It takes a portion at
  /// a time, and goes forwards within that, as prefetching needs. `scales`, if not null, has a factor for each piece,
  /// which replaces `of_all`.
  void edit(const PieceList& list, const Edit& of_all, const double* scales = nullptr) const {
    constexpr std::int64_t portion_bytes = std::int64_t{256} << 10;
    run_workers(workers_, [&](int worker) {
      for (WorkerShare rest(list, worker, workers_); !rest.empty();) {
        const WorkerShare portion = rest.take_last(portion_bytes);
        for (int i = portion.first(); i <= portion.last(); ++i) {
          const Edit change = scales != nullptr ? Edit{Edit::Kind::scale, scales[i]} : of_all;
          if (scales == nullptr || !change.changes_nothing()) edit(portion.part_of(i), change);
        }
      }
    });
  }

 private:
  struct Partials {
    Measurement measurement;
    ExactSum exact;
  };

  /// Returns the hash, if the task asks for it.
  std::uint32_t read(const PieceRange& range, const MeasureTask& task, Sums& sums, double* sketch,
                     const StatisticsKernels* statistics) const {
    std::uint32_t hash = 0;
    const Piece& piece = range.piece;
    const BlockKernels& kernels = kernels_for(piece.type);
    for (RunIterator run(range); run.next();) {
      RunReader reader(kernels, run, piece.type, sums);
      if (sketch != nullptr) {
        reader.add_squares_and_sketch(piece.copy.seed, sketch);
      } else if (task.wants_hash(piece)) {
        reader.add_squares_and_hash(piece.copy.seed, hash);
      } else if (task.wants_squares(piece)) {
        reader.add_squares();
      }
      if (task.wants_order(piece)) reader.add_order(task);
      if (statistics != nullptr) statistics->peak_and_zeros(*run, sums);
    }
    return hash;
  }

  [[gnu::always_inline]] void edit(const PieceRange& range, const Edit& change) const {
    const BlockKernels& kernels = kernels_for(range.piece.type);
    const bool in_float = change.scales_in_float();
    // The usual case needs no iterator, which would cost as much as scaling a small tensor.
    if (range.strides == nullptr && change.kind == Edit::Kind::scale && in_float) {
      const auto scale = static_cast<float>(change.value);
      const std::int64_t strip = range.strip_length();
      if (strip > 0) kernels.scale_strips({range.at(range.begin), strip}, scale);
      const std::int64_t rest = range.begin + Strips::count * strip;
      return kernels.scale_in_float({range.at(rest), static_cast<int>(range.end - rest)}, scale);
    }
    for (RunIterator run(range); run.next(); run.commit()) {
      if (change.kind == Edit::Kind::zero) {
        std::memset((*run).data, 0, static_cast<std::size_t>((*run).count) * size_of(range.piece.type));
      } else if (change.kind == Edit::Kind::clamp) {
        kernels.clamp(*run, change.value);
      } else if (in_float) {
        kernels.scale_in_float(*run, static_cast<float>(change.value));
      } else {
        kernels.scale_in_double(*run, change.value);
      }
    }
  }

  std::array<const BlockKernels*, dtype_count> kernels_{};
  Array<Partials> partials_;
  int workers_ = 1;
};

}  // namespace shardwise::detail
