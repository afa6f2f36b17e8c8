// The loops that run a formula over dense operands. `C` is the type that it is evaluated in.

/// Every loop's `count` is a multiple of this.
inline constexpr int formula_step = 2 * float_lanes;

template <class Formula>
struct Inputs {
  // A private copy, which stores cannot alias, so the pointers stay in registers.
  const void* at[Formula::inputs + 1];

  SHARDWISE_KERNEL explicit Inputs(void* const* operands) : at{} {
    SHARDWISE_UNROLL
    for (int i = 0; i < Formula::inputs; ++i) at[i] = operands[i + 1];
  }
};

template <class C, class Out, class Formula>
SHARDWISE_KERNEL void map_run(const void* erased, void* const* operands, std::int64_t count) {
  const Formula formula = *static_cast<const Formula*>(erased);
  const Inputs<Formula> in(operands);
  auto* out = static_cast<Out*>(operands[0]);
  for (std::int64_t i = 0; i < count; i += float_lanes) {
    prefetch_ahead<1>(out + i, 1024);
    if constexpr (std::is_same_v<Out, bool>) {
      store_mask(out + i, node_value<Ints, 0>(formula, in.at, i));
    } else if constexpr (std::is_integral_v<C>) {
      store_longs(out + i, evaluate<Longs, 0>(formula, in.at, i), evaluate<Longs, 0>(formula, in.at, i + double_lanes));
    } else if constexpr (sizeof(C) == 4) {
      store_floats(out + i, evaluate<Floats, 0>(formula, in.at, i));
    } else {
      store_doubles(out + i, evaluate<Doubles, 0>(formula, in.at, i),
                    evaluate<Doubles, 0>(formula, in.at, i + double_lanes));
    }
  }
}

template <class Op>
struct Computed {
  template <class V>
  SHARDWISE_KERNEL static V of(V a, V b) {
    return compute(Op{}, a, b);
  }
};

/// `valid` is less than `count` only in a run of one step, whose other lanes are padding.
template <class C, class Op, class Formula>
SHARDWISE_KERNEL double reduce_run(const void* erased, void* const* operands, int count, int valid) {
  using V = VectorOf<C>;
  constexpr int lanes = sizeof(V) / sizeof(C);
  constexpr int chains = formula_step / lanes;
  const Formula formula = *static_cast<const Formula*>(erased);
  const Inputs<Formula> in(operands);
  V total[chains];
  SHARDWISE_UNROLL
  for (V& chain : total) chain = identity_of<V>(Op{});
  for (int i = 0; i < count; i += formula_step) {
    SHARDWISE_UNROLL
    for (int j = 0; j < chains; ++j) total[j] = compute(Op{}, total[j], evaluate<V, 0>(formula, in.at, i + j * lanes));
  }
  if (valid == count) {
    SHARDWISE_UNROLL
    for (int j = 1; j < chains; ++j) total[0] = compute(Op{}, total[0], total[j]);
    return fold_lanes<Computed<Op>>(total[0])[0];
  }
  C results[formula_step];
  SHARDWISE_UNROLL
  for (int j = 0; j < chains; ++j) store(results + j * lanes, total[j]);
  double result = results[0];
  for (int i = 1; i < valid; ++i) result = scalar::compute(Op{}, result, static_cast<double>(results[i]));
  return result;
}

/// Folds several rows into `totals`, which are thus loaded and stored once for all of them.
/// Row r of input i starts `r * pitches[i + 1]` bytes after its first.
template <class Op, class Formula>
SHARDWISE_KERNEL void fold_rows_run(const Formula& shared, void* const* operands, const std::int64_t* pitches, int rows,
                                    std::int64_t count, double* totals) {
  constexpr int chains = formula_step / double_lanes;
  const Formula formula = shared;
  const Inputs<Formula> first_row(operands);
  for (std::int64_t i = 0; i < count; i += formula_step) {
    Doubles total[chains];
    SHARDWISE_UNROLL
    for (int j = 0; j < chains; ++j) total[j] = load<Doubles>(totals + i + j * double_lanes);
    for (int row = 0; row < rows; ++row) {
      Inputs<Formula> in = first_row;
      SHARDWISE_UNROLL
      for (int k = 0; k < Formula::inputs; ++k)
        in.at[k] = static_cast<const std::byte*>(in.at[k]) + row * pitches[k + 1];
      SHARDWISE_UNROLL
      for (int j = 0; j < chains; ++j)
        total[j] = compute(Op{}, evaluate<Doubles, 0>(formula, in.at, i + j * double_lanes), total[j]);
    }
    SHARDWISE_UNROLL
    for (int j = 0; j < chains; ++j) store(totals + i + j * double_lanes, total[j]);
  }
}

template <class T, class Out>
SHARDWISE_KERNEL void combine_run(const Combination& shared, std::int64_t begin, std::int64_t end) {
  const Combination job = shared;
  auto* out = static_cast<Out*>(job.out);
  if constexpr (sizeof(T) < 8 && sizeof(Out) < 8) {
    // A conversion needs no doubles. Nor does a sum of two, which float rounds to the same element.
    const bool adds_two = job.ranks == 2 && job.op == Reduction::sum && (std::is_same_v<T, Out> || sizeof(Out) == 4);
    const T* first = job.input<T>(0);
    const T* last = job.input<T>(job.ranks - 1);
    for (; (adds_two || job.terms == 1) && begin + float_lanes <= end; begin += float_lanes) {
      prefetch_ahead<1>(out + begin, 2048);
      prefetch_ahead<1>((job.own_rank == 1 ? last : first) + begin, 2048);
      const auto value = load_as<Floats>(first + begin);
      store_floats(out + begin, adds_two ? value + load_as<Floats>(last + begin) : value);
    }
  }
  for (; begin + float_lanes <= end; begin += float_lanes) {
    prefetch_ahead<1>(out + begin, 2048);
    prefetch_ahead<1>(job.input<T>(larger(job.own_rank, 0)) + begin, 2048);
    store_doubles(out + begin, combine_at<T>(job, begin), combine_at<T>(job, begin + double_lanes));
  }
  for (; begin < end; ++begin) scalar::store_as(out + begin, scalar::combine_at<T>(job, begin));
}
