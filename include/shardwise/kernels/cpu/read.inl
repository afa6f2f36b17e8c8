// The kernels that read a block.

template <std::size_t Bytes>
SHARDWISE_KERNEL void prefetch_ahead(const void* at, int prefetch_bytes) {
  SHARDWISE_UNROLL
  for (std::int64_t line = 0; line < std::int64_t{Bytes}; line += 64) prefetch(at, prefetch_bytes + line);
}

template <bool Squared>
SHARDWISE_KERNEL Doubles add_term(Doubles sum, Doubles x) {
  return Squared ? multiply_add(x, x, sum) : sum + magnitude(x);
}

/// Adds the squares of one vector of bf16 to four sums, without the slow conversions to double. Moved under a double's
/// exponent, an element's bits are worth x / 2^896. With the exponent's top three bits set, they are worth x * 2^896.
/// The product of those two is exact unless x is subnormal, and is then off by less than 2^-252.
SHARDWISE_KERNEL void add_squares_by_bits(const bf16* at, Doubles* sums) {
  constexpr int position = 45;
  const auto fours = load<Ulongs>(at);
  const Ulongs moved[4] = {fours << position, fours << (position - 16), fours << (position - 32),
                           fours >> (48 - position)};
  SHARDWISE_UNROLL
  for (int i = 0; i < 4; ++i) {
    const Ulongs small = moved[i] & (std::uint64_t{0x7fff} << position);
    sums[i] = multiply_add(as<Doubles>(small), as<Doubles>(small | (std::uint64_t{7} << 60)), sums[i]);
  }
}

/// Eight accumulators cover two arithmetic units with four cycles of latency each. A loop with other work needs four.
template <class T, bool Squared, bool ByBits = Squared && std::is_same_v<T, bf16>, int Accumulators = 8>
struct PlainSums {
  static constexpr int vectors = 8;
  static constexpr int step = vectors * double_lanes;
  static_assert(block_size / (Accumulators * double_lanes) + 2 * vectors + double_lanes + most_blocks_in_a_sum <=
                max_plain_additions);
  Doubles sum[Accumulators];

  [[gnu::always_inline]] SHARDWISE_KERNEL void add(const T* at) {
    if constexpr (ByBits) {
      add_squares_by_bits(at, sum);
      add_squares_by_bits(at + step / 2, sum + 4 % Accumulators);
    } else {
      SHARDWISE_UNROLL
      for (int i = 0; i < vectors; ++i)
        sum[i % Accumulators] = add_term<Squared>(sum[i % Accumulators], load_doubles(at + i * double_lanes));
    }
  }

  [[nodiscard, gnu::always_inline]] SHARDWISE_KERNEL Doubles total() const {
    Doubles all = (sum[0] + sum[1]) + (sum[2] + sum[3]);
    if constexpr (Accumulators == 8) all += (sum[4] + sum[5]) + (sum[6] + sum[7]);
    return all;
  }

  /// Whether a block with this total must be summed again by conversion. In a larger total, the errors of subnormal
  /// elements come to less than 2^-62 of it.
  SHARDWISE_KERNEL static bool needs_conversion(const double& total) {
    return ByBits && bits_of(total) - 1 < bits_of(0x1p-180);
  }
};

/// Passes the run's whole steps to `sums`, and returns the elements that are left.
template <class T, class StepSums>
[[gnu::always_inline]] SHARDWISE_KERNEL DenseRun add_steps(StepSums& sums, DenseRun run) {
  T* at = static_cast<T*>(run.data);
  for (; run.count >= StepSums::step; run.count -= StepSums::step, at += StepSums::step) {
    prefetch_ahead<StepSums::step * sizeof(T)>(at, run.prefetch_bytes);
    sums.add(at);
  }
  return {at, run.count, run.prefetch_bytes};
}

template <class T, class StepSums>
[[gnu::always_inline]] SHARDWISE_KERNEL void add_steps(StepSums& sums, Strips strips) {
  for (int i = 0; i < Strips::unit; i += StepSums::step) {
    SHARDWISE_UNROLL
    for (int strip = 0; strip < Strips::count; ++strip) {
      const T* at = static_cast<const T*>(strips.data) + strip * strips.distance + i;
      prefetch_ahead<StepSums::step * sizeof(T)>(at, Strips::prefetch_bytes);
      sums.add(at);
    }
  }
}

template <class T, bool Squared, bool ByBits = Squared && std::is_same_v<T, bf16>>
SHARDWISE_KERNEL double sum_of(DenseRun run) {
  PlainSums<T, Squared, ByBits> sums{};
  const DenseRun rest = add_steps<T>(sums, run);
  const T* at = static_cast<const T*>(rest.data);
  int count = rest.count;
  Doubles total = sums.total();
  for (; count >= double_lanes; count -= double_lanes, at += double_lanes) {
    total = add_term<Squared>(total, load_doubles(at));
  }
  if (count > 0) total = add_term<Squared>(total, load_doubles(PaddedTail<T, double_lanes>(at, count).value));
  const double result = lane_sum(total);
  return sums.needs_conversion(result) ? sum_of<T, Squared, false>(run) : result;
}

template <class T, bool ByBits = std::is_same_v<T, bf16>>
SHARDWISE_KERNEL double squares_of_strips(Strips strips) {
  PlainSums<T, true, ByBits> sums{};
  add_steps<T>(sums, strips);
  const double result = lane_sum(sums.total());
  return sums.needs_conversion(result) ? squares_of_strips<T, false>(strips) : result;
}

template <class T>
struct SketchSums {
  static constexpr int vectors = sketch_lanes / double_lanes;
  Doubles squares[vectors];
  Doubles sketch[vectors];

  SHARDWISE_KERNEL void add(const T* at, const double* weights) {
    SHARDWISE_UNROLL
    for (int i = 0; i < vectors; ++i) {
      const Doubles x = load_doubles(at + i * double_lanes);
      squares[i] = multiply_add(x, x, squares[i]);
      sketch[i] = multiply_add(x, load<Doubles>(weights + i * double_lanes), sketch[i]);
    }
  }
};

template <class T>
SHARDWISE_KERNEL double squares_and_sketch(DenseRun run, const double* weights, double* lanes) {
  static_assert(block_size / sketch_lanes + sketch_lanes <= max_plain_additions);
  const T* at = static_cast<const T*>(run.data);
  int count = run.count;
  SketchSums<T> sums{};
  if (const int rest = count % sketch_lanes; rest > 0) {
    count -= rest;
    sums.add(PaddedTail<T, sketch_lanes>(at + count, rest).value, weights + count);
  }
  int done = 0;
  if constexpr (SketchSums<T>::vectors < 4) {
    // The widest vectors make too few chains to cover the latency, so every other step goes to a second set.
    SketchSums<T> others{};
    for (; done + 2 * sketch_lanes <= count; done += 2 * sketch_lanes) {
      prefetch_ahead<sizeof(T) * 2 * sketch_lanes>(at + done, run.prefetch_bytes);
      sums.add(at + done, weights + done);
      others.add(at + done + sketch_lanes, weights + done + sketch_lanes);
    }
    SHARDWISE_UNROLL
    for (int i = 0; i < sums.vectors; ++i) {
      sums.squares[i] += others.squares[i];
      sums.sketch[i] += others.sketch[i];
    }
  }
  for (; done < count; done += sketch_lanes) {
    prefetch_ahead<sketch_lanes * sizeof(T)>(at + done, run.prefetch_bytes);
    sums.add(at + done, weights + done);
  }
  Doubles total{};
  SHARDWISE_UNROLL
  for (int i = 0; i < sums.vectors; ++i) {
    store(lanes + i * double_lanes, sums.sketch[i]);
    total += sums.squares[i];
  }
  return lane_sum(total);
}

template <class T>
SHARDWISE_KERNEL Uints load_words(const T* from) {
  return sizeof(T) == 2 ? zero_extend(load<HalfUshorts>(from)) : load<Uints>(from);
}

template <class T>
SHARDWISE_KERNEL double squares_and_hash(DenseRun run, std::uint32_t index, std::uint32_t& hash) {
  constexpr int words_step = sizeof(T) == 8 ? double_lanes : float_lanes;
  constexpr int step = 2 * float_lanes;
  static_assert(block_size / step + 4 + double_lanes <= max_plain_additions);
  const T* at = static_cast<const T*>(run.data);
  const int rest = run.count % step;
  const PaddedTail<T, step> tail(at + (run.count - rest), rest);
  Uints keys = (lane_payload() + index) * golden_ratio_32;
  Uints terms{};
  Doubles sum[4] = {};
  for (int i = 0; i < run.count; i += step) {
    const T* from = i + rest < run.count ? at + i : tail.value;
    prefetch_ahead<step * sizeof(T)>(at + i, run.prefetch_bytes);
    SHARDWISE_UNROLL
    for (int j = 0; j < 4; ++j) sum[j] = add_term<true>(sum[j], load_doubles(from + j * double_lanes));
    SHARDWISE_UNROLL
    for (int j = 0; j < step; j += words_step, keys += golden_ratio_32 * float_lanes)
      terms += hash_term(load_words(from + j), keys);
  }
  hash += fold_lanes<LaneSum>(terms)[0];
  return lane_sum((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

/// Signed integers as wide as `T`. With the sign cleared they sort as magnitudes do, NaN last.
template <class T>
struct SignedBits {
  using Lane = std::make_signed_t<BitsOf<T>>;
  static constexpr int lanes = vector_bytes / sizeof(T);
  static constexpr Lane no_sign = static_cast<Lane>(static_cast<BitsOf<T>>(-1) >> 1);

  SHARDWISE_KERNEL static auto load_from(const T* at) {
    if constexpr (sizeof(T) == 2) {
      return load<Shorts>(at);
    } else if constexpr (sizeof(T) == 4) {
      return load<Ints>(at);
    } else {
      return load<Longs>(at);
    }
  }
};

template <class T>
SHARDWISE_KERNEL std::uint64_t peak(DenseRun run) {
  using P = SignedBits<T>;
  const T* at = static_cast<const T*>(run.data);
  int count = run.count;
  decltype(P::load_from(at)) top{};
  for (; count >= 2 * P::lanes; count -= 2 * P::lanes, at += 2 * P::lanes) {
    prefetch_ahead<std::size_t{2} * vector_bytes>(at, run.prefetch_bytes);
    top = lane_max(top, lane_max(P::load_from(at) & P::no_sign, P::load_from(at + P::lanes) & P::no_sign));
  }
  if (count > 0) {
    const PaddedTail<T, 2 * P::lanes> tail(at, count);
    top = lane_max(top,
                   lane_max(P::load_from(tail.value) & P::no_sign, P::load_from(tail.value + P::lanes) & P::no_sign));
  }
  return widen_bits<T>(static_cast<BitsOf<T>>(fold_lanes<LaneMax>(top)[0]));
}

template <class T>
SHARDWISE_KERNEL void widen(DenseRun run, WideBlock& out) {
  const T* at = static_cast<const T*>(run.data);
  int count = run.count;
  const int rest = count % WideBlock::step;
  const PaddedTail<T, WideBlock::step> tail(at + (count - rest), rest);
  for (int i = 0; i < count; i += WideBlock::step) {
    const T* from = i + WideBlock::step <= count ? at + i : tail.value;
    prefetch_ahead<WideBlock::step * sizeof(T)>(from, run.prefetch_bytes);
    SHARDWISE_UNROLL
    for (int j = 0; j < WideBlock::step; j += double_lanes) store(out.value + i + j, load_doubles(from + j));
  }
}

SHARDWISE_KERNEL double integer_powers(const WideBlock& block, int count, int p) {
  Doubles sum[2] = {};
  for (int i = 0; i < count; i += 2 * double_lanes) {
    const Doubles x[2] = {magnitude(load<Doubles>(block.value + i)),
                          magnitude(load<Doubles>(block.value + i + double_lanes))};
    Doubles power[2] = {x[0] * x[0], x[1] * x[1]};
    for (int more = 3; more < p; ++more) {
      power[0] *= x[0];
      power[1] *= x[1];
    }
    sum[0] = multiply_add(power[0], x[0], sum[0]);
    sum[1] = multiply_add(power[1], x[1], sum[1]);
  }
  return lane_sum(sum[0] + sum[1]);
}

/// This takes two loops, because one would be a chain too long for the processor to overlap with the next.
SHARDWISE_KERNEL double relative_powers(WideBlock& block, int count, double peak, double p) {
  const Log2<Doubles> unit = split_log2(splat(peak));
  for (int i = 0; i < count; i += double_lanes) {
    const Doubles x = magnitude(load<Doubles>(block.value + i));
    store(block.value + i, x > Doubles{} ? log2_ratio(split_log2(x), unit) * p : splat(-1000));
  }
  Doubles sum{};
  for (int i = 0; i < count; i += double_lanes) sum += bounded_exp2(load<Doubles>(block.value + i));
  return lane_sum(sum);
}

/// Each round takes the top 41 bits off every term. Those parts lie on one grid, so their sum in double is exact.
/// Rounds go on until nothing is left: two for most data, one for small integers.
SHARDWISE_KERNEL void add_exactly(WideBlock& block, int count, bool squared, ExactSum& sum) {
  static_assert(block_size <= 1 << 10);
  Doubles top{};
  for (int i = 0; i < count + double_lanes && i < block_size; i += double_lanes) {
    const Doubles x = i < count ? magnitude(load<Doubles>(block.value + i)) : Doubles{};
    const Doubles term = squared ? x * x : x;
    store(block.value + i, term);
    top = lane_max(top, term);
  }
  for (;;) {
    const std::int64_t highest = fold_lanes<LaneMax>(as<Longs>(top))[0];
    // Non-finite terms come only from gradients that changed under the call, and must not index past the limbs.
    if (highest == 0 || highest >= static_cast<std::int64_t>(infinity_bits)) return;
    const Doubles grid = splat(1.5 * power_of_two(static_cast<int>(highest >> 52) - 1023 + 12));
    Doubles parts[2] = {};
    top = Doubles{};
    for (int i = 0; i < count; i += 2 * double_lanes) {
      Doubles rest[2];
      SHARDWISE_UNROLL
      for (int j = 0; j < 2; ++j) {
        const auto term = load<Doubles>(block.value + i + j * double_lanes);
        const Doubles part = opaque(opaque(term + grid) - grid);
        rest[j] = opaque(term - part);
        store(block.value + i + j * double_lanes, rest[j]);
        parts[j] += part;
      }
      top = lane_max(top, lane_max(magnitude(rest[0]), magnitude(rest[1])));
    }
    const double total = lane_sum(parts[0] + parts[1]);
    if (!is_finite(total)) return;
    sum.add(total);
  }
}
