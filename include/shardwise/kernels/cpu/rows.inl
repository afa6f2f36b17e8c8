// The loop that sums dense rows.

/// Writes the first columns of one row of a sum, as many as fill whole steps, and returns their number.
template <class T, class Out>
SHARDWISE_KERNEL std::int64_t sum_row_run(const RowJob& shared, std::int64_t outer, std::int64_t row) {
  using C = ComputeType<T, Out>;
  using V = VectorOf<C>;
  constexpr int lanes = sizeof(V) / sizeof(C);
  constexpr int chains = formula_step / lanes;
  const RowJob job = shared;  // a copy that the stores cannot alias
  const auto* factors = static_cast<const C*>(job.factors);
  const std::int64_t first = job.first_term(row);
  const std::int64_t end = job.first_term(row + 1);
  Out* out = job.target<Out>(outer, row, 0);
  std::int64_t column = 0;
  for (; column + formula_step <= job.width; column += formula_step) {
    V total[chains] = {};
    SHARDWISE_UNROLL
    for (int i = 0; i < chains; ++i) total[i] = job.accumulate ? load_as<V>(out + column + i * lanes) : V{};
    for (std::int64_t j = first; j < end; ++j) {
      const T* term = job.term<T>(outer, j, column);
      const V factor = splat<V>(factors != nullptr ? factors[j] : 1);
      SHARDWISE_UNROLL
      for (int i = 0; i < chains; ++i)
        total[i] = opaque(total[i] + rounded_product(load_as<V>(term + i * lanes), factor));
    }
    SHARDWISE_UNROLL
    for (int i = 0; i < chains; i += sizeof(C) / 4) {
      if constexpr (sizeof(C) == 4) store_floats(out + column + i * lanes, total[i]);
      if constexpr (sizeof(C) == 8) store_doubles(out + column + i * lanes, total[i], total[i + 1]);
    }
  }
  return column;
}
