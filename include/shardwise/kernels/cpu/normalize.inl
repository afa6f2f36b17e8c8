// The loops of RMSNorm and LayerNorm. All passes over a row are made while it is in the cache.

/// Sums in float over short runs, and adds those up in double.
class RowTotal {
 public:
  static constexpr int chains = NormalizeJob::column_step / float_lanes < 4 ? 2 : 4;
  static constexpr int step = chains * float_lanes;

  Floats chain[chains] = {};

  /// Call it after each step, with the column at which the next one starts.
  SHARDWISE_KERNEL void carry(std::int64_t column) {
    if (column % 2048 == 0) carry();
  }

  SHARDWISE_KERNEL float mean(std::int64_t width) {
    carry();
    return static_cast<float>(total_ / static_cast<double>(width));
  }

 private:
  SHARDWISE_KERNEL void carry() {
    Floats sum{};
    SHARDWISE_UNROLL
    for (Floats& part : chain) {
      sum += part;
      part = Floats{};
    }
    total_ += fold_lanes<LaneSum>(sum)[0];
  }

  double total_ = 0;
};

/// Returns the mean of a row's deviations from `centre`, or of their squares.
template <bool Squares, class T>
SHARDWISE_KERNEL float mean_deviation(const T* x, std::int64_t width, Floats centre) {
  RowTotal total;
  for (std::int64_t column = 0; column < width; total.carry(column += RowTotal::step)) {
    SHARDWISE_UNROLL
    for (int i = 0; i < RowTotal::chains; ++i) {
      const Floats deviation = load_floats(x + column + i * float_lanes) - centre;
      total.chain[i] += Squares ? deviation * deviation : deviation;
    }
  }
  return total.mean(width);
}

template <class T, bool Centres>
SHARDWISE_KERNEL void normalize_run(const NormalizeJob& shared, std::int64_t begin, std::int64_t end) {
  const NormalizeJob job = shared;  // a copy that the stores cannot alias
  for (std::int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(job.x) + row * job.x_stride;
    T* out = static_cast<T*>(job.out) + row * job.width;
    if (Centres) job.mean[row] = mean_deviation<false>(x, job.width, Floats{});
    const auto mean = splat<Floats>(Centres ? job.mean[row] : 0);
    const Floats inverse = rounded_quotient(
        splat<Floats>(1), square_root(splat<Floats>(mean_deviation<true>(x, job.width, mean) + job.eps)));
    job.inverse_spread[row] = inverse[0];
    for (std::int64_t column = 0; column < job.width; column += float_lanes) {
      prefetch(x + column, job.x_stride * static_cast<int>(sizeof(T)));
      prefetch_ahead<1>(out + column, 1024);
      const Floats scaled = (load_floats(x + column) - mean) * inverse * load_floats(job.gain + column);
      store_floats(out + column, Centres ? scaled + load_floats(job.bias + column) : scaled);
    }
  }
}

/// Adds the rows' terms of the gain's gradient to `sums`, and for LayerNorm those of the bias to the next `width`.
template <class T, class D, bool Centres>
SHARDWISE_KERNEL void normalize_backward_run(const NormalizeJob& shared, std::int64_t begin, std::int64_t end,
                                             float* sums) {
  const NormalizeJob job = shared;
  for (std::int64_t row = begin; row < end; ++row) {
    const T* x = static_cast<const T*>(job.x) + row * job.x_stride;
    const D* d_out = static_cast<const D*>(job.d_out) + row * job.d_out_stride;
    D* d_x = static_cast<D*>(job.out) + row * job.width;
    const auto mean = splat<Floats>(Centres ? job.mean[row] : 0);
    const auto inverse = splat<Floats>(job.inverse_spread[row]);
    RowTotal shifts;
    RowTotal stretches;
    for (std::int64_t column = 0; column < job.width; shifts.carry(column), stretches.carry(column)) {
      SHARDWISE_UNROLL
      for (int i = 0; i < RowTotal::chains; ++i, column += float_lanes) {
        const Floats unit = (load_floats(x + column) - mean) * inverse;
        const Floats upstream = load_floats(d_out + column);
        const Floats d_unit = upstream * load_floats(job.gain + column);
        stretches.chain[i] += d_unit * unit;
        store(sums + column, load_floats(sums + column) + upstream * unit);
        if (!Centres) continue;
        shifts.chain[i] += d_unit;
        store(sums + job.width + column, load_floats(sums + job.width + column) + upstream);
      }
    }
    const auto shift = splat<Floats>(shifts.mean(job.width));
    const auto stretch = splat<Floats>(stretches.mean(job.width));
    for (std::int64_t column = 0; column < job.width; column += float_lanes) {
      prefetch(x + column, job.x_stride * static_cast<int>(sizeof(T)));
      prefetch(d_out + column, job.d_out_stride * static_cast<int>(sizeof(D)));
      prefetch_ahead<1>(d_x + column, 1024);
      const Floats unit = (load_floats(x + column) - mean) * inverse;
      const Floats d_unit = load_floats(d_out + column) * load_floats(job.gain + column);
      store_floats(d_x + column, (d_unit - shift - unit * stretch) * inverse);
    }
  }
}
