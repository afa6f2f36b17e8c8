// The loops of a data-parallel step that move gradients and add them up.

/// Zeroes each part of the source while it is still in the cache.
SHARDWISE_KERNEL void copy_and_zero(std::byte* to, std::byte* from, std::int64_t bytes, bool uncached) {
  constexpr int step = 128;
  uncached &= reinterpret_cast<std::uintptr_t>(to) % vector_bytes == 0;
  for (; bytes >= step; bytes -= step, to += step, from += step) {
    prefetch_ahead<step>(from, DenseRun::usual_prefetch_bytes);
    SHARDWISE_UNROLL
    for (int i = 0; i < step; i += vector_bytes) {
      uncached ? store_uncached(to + i, load<Uints>(from + i)) : store(to + i, load<Uints>(from + i));
      store(from + i, opaque(Uints{}));
    }
  }
  __builtin_memcpy(to, from, bytes);
  __builtin_memset(from, 0, bytes);
}

/// Sums `count` dense elements, at most `block_size`, as `job` says. `offset` is their place in the terms' messages.
/// Returns the sum of the results' squares, unless they are f64.
template <class T>
SHARDWISE_KERNEL double sum_terms_run(const Summation& job, std::int64_t offset, void* own_elements, void* sums,
                                      int count) {
  using Real = ComputeType<T>;
  using V = VectorOf<Real>;
  constexpr int lanes = sizeof(V) / sizeof(Real);
  constexpr int vectors = 4;
  constexpr int step = vectors * lanes;
  static_assert(2 * block_size / (vectors * float_lanes) + 2 * vectors + double_lanes <= max_plain_additions);
  auto* own = static_cast<T*>(own_elements);
  auto* out = static_cast<Real*>(sums);
  // There are no messages if the only term is this rank's own.
  const PeerBuffers terms{job.terms.first != nullptr ? job.terms.first + offset * sizeof(T) : nullptr, job.terms.pitch};
  const int term_count = job.term_count;
  const int own_term = job.own_term;
  const bool averages = job.divisor != 1;
  const bool accumulates = job.accumulates != nullptr && *job.accumulates;
  const bool uncached = job.uncached && !accumulates && reinterpret_cast<std::uintptr_t>(out) % vector_bytes == 0;
  const V divisor = splat<V>(job.divisor);
  Doubles squares[vectors] = {};
  int i = 0;
  for (; i + step <= count; i += step) {
    RoundSum<V> sum[vectors];
    if (accumulates) prefetch_ahead<step * sizeof(Real)>(out + i, DenseRun::usual_prefetch_bytes);
    SHARDWISE_UNROLL
    for (int j = 0; j < vectors; ++j) sum[j].start(accumulates ? load<V>(out + i + j * lanes) : V{}, averages);
    for (int term = 0; term < term_count; ++term) {
      const T* from = (term == own_term ? own : reinterpret_cast<const T*>(terms.of(term))) + i;
      prefetch_ahead<step * sizeof(T)>(from, DenseRun::usual_prefetch_bytes);
      SHARDWISE_UNROLL
      for (int j = 0; j < vectors; ++j) sum[j].add(load_as<V>(from + j * lanes));
    }
    SHARDWISE_UNROLL
    for (int j = 0; j < vectors; ++j) {
      const V result = sum[j].result(divisor, averages);
      uncached ? store_uncached(out + i + j * lanes, result) : store(out + i + j * lanes, result);
      if constexpr (sizeof(Real) == 4) {
        const Doubles low = load_doubles(reinterpret_cast<const float*>(&result));
        const Doubles high = load_doubles(reinterpret_cast<const float*>(&result) + double_lanes);
        squares[j] = multiply_add(high, high, multiply_add(low, low, squares[j]));
      }
    }
    if (own_term < 0) continue;
    SHARDWISE_UNROLL
    for (int j = 0; j < step * static_cast<int>(sizeof(T)); j += vector_bytes)
      store(reinterpret_cast<std::byte*>(own + i) + j, opaque(Uints{}));
  }
  double rest = 0;
  using One = scalar::VectorOf<Real>;
  for (; i < count; ++i) {
    scalar::RoundSum<One> sum{};
    sum.start(accumulates ? scalar::load_as<One>(out + i) : One{}, averages);
    for (int term = 0; term < term_count; ++term)
      sum.add(scalar::load_as<One>((term == own_term ? own : reinterpret_cast<const T*>(terms.of(term))) + i));
    const One result = sum.result(scalar::splat<One>(job.divisor), averages);
    store(out + i, result);
    if (own_term >= 0) store(own + i, BitsOf<T>{});
    rest += static_cast<double>(result) * static_cast<double>(result);
  }
  return lane_sum((squares[0] + squares[1]) + (squares[2] + squares[3])) + rest;
}
