// The kernels that find a block's peak and count of zeros, with or without its sum of squares.

template <class T>
struct PeakAndZeros {
  using P = SignedBits<T>;
  static constexpr int step = 2 * P::lanes;
  decltype(P::load_from(nullptr)) top{}, zeros{};

  [[gnu::always_inline]] SHARDWISE_KERNEL void add(const T* from) {
    const auto first = P::load_from(from) & P::no_sign;
    const auto second = P::load_from(from + P::lanes) & P::no_sign;
    top = lane_max(top, lane_max(first, second));
    zeros -= (first == 0) + (second == 0);
  }

  [[gnu::always_inline]] SHARDWISE_KERNEL void add_to(Sums& sums) const {
    sums.peak = larger(sums.peak, widen_bits<T>(static_cast<BitsOf<T>>(fold_lanes<LaneMax>(top)[0])));
    sums.zeros += fold_lanes<LaneSum>(zeros)[0];
  }
};

template <class T>
SHARDWISE_KERNEL void add_peak_and_zeros(DenseRun run, Sums& sums) {
  // This run is in the cache, so keep memory busy with the next.
  run.prefetch_bytes += run.count * static_cast<int>(sizeof(T));
  PeakAndZeros<T> found;
  if (const DenseRun rest = add_steps<T>(found, run); rest.count > 0) {
    found.add(PaddedTail<T, PeakAndZeros<T>::step>(static_cast<const T*>(rest.data), rest.count).value);
    sums.zeros -= found.step - rest.count;  // the padding
  }
  found.add_to(sums);
}

template <class T>
struct SquaresPeakAndZeros {
  static constexpr int step = PlainSums<T, true>::step;
  PlainSums<T, true, std::is_same_v<T, bf16>, 4> squares{};
  PeakAndZeros<T> found;

  [[gnu::always_inline]] SHARDWISE_KERNEL void add(const T* at) {
    squares.add(at);
    SHARDWISE_UNROLL
    for (int i = 0; i < step; i += PeakAndZeros<T>::step) found.add(at + i);
  }
};

template <class T>
SHARDWISE_KERNEL double statistics_of_run(DenseRun run, Sums& sums) {
  SquaresPeakAndZeros<T> all;
  const DenseRun rest = add_steps<T>(all, run);
  all.found.add_to(sums);
  const double squares = lane_sum(all.squares.total());
  if (rest.count > 0) add_peak_and_zeros<T>(rest, sums);
  if (all.squares.needs_conversion(squares)) return sum_of<T, true, false>(run);
  return rest.count > 0 ? squares + sum_of<T, true>(rest) : squares;
}

template <class T>
SHARDWISE_KERNEL double statistics_of_strips(Strips strips, Sums& sums) {
  SquaresPeakAndZeros<T> all;
  add_steps<T>(all, strips);
  all.found.add_to(sums);
  const double squares = lane_sum(all.squares.total());
  return all.squares.needs_conversion(squares) ? squares_of_strips<T, false>(strips) : squares;
}

template <class T>
inline constexpr StatisticsKernels statistics_kernels{statistics_of_run<T>, statistics_of_strips<T>,
                                                      add_peak_and_zeros<T>};
