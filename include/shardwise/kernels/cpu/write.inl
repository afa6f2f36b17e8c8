// The kernels that change elements in place.

/// Applies `op` to `Op::step` elements at a time. Nothing past `count` is read or written.
template <class T, class Op>
SHARDWISE_KERNEL void in_steps(DenseRun run, const Op op) {
  T* at = static_cast<T*>(run.data);
  int count = run.count;
  for (; count >= Op::step; count -= Op::step, at += Op::step) {
    prefetch_ahead<Op::step * sizeof(T)>(at, run.prefetch_bytes);
    op(at);
  }
  if (count == 0) return;
  PaddedTail<T, Op::step> tail(at, count);
  op(tail.value);
  __builtin_memcpy(static_cast<void*>(at), tail.value, count * sizeof(T));
}

template <class T>
struct FloatProduct {
  static constexpr int step = 2 * float_lanes;
  float scale;

  SHARDWISE_KERNEL void operator()(T* at) const {
    if constexpr (std::is_same_v<T, bf16>) {
      // Even and odd elements are the halves of 32-bit lanes, so no shuffle is needed. Products of NaN keep a
      // zero lower half.
      const auto pairs = load<Uints>(at);
      store(at, round_to_pairs(as<Floats>(pairs << 16) * scale, as<Floats>(pairs & 0xffff0000) * scale));
    } else {
      store_floats(at, load_floats(at) * scale);
      store_floats(at + float_lanes, load_floats(at + float_lanes) * scale);
    }
  }
};

template <class T>
struct DoubleProduct {
  static constexpr int step = float_lanes;
  double scale;

  SHARDWISE_KERNEL void operator()(T* at) const {
    store_doubles(at, opaque(load_doubles(at) * scale), opaque(load_doubles(at + double_lanes) * scale));
  }
};

template <class T>
struct Clamp {
  using P = SignedBits<T>;
  static constexpr int step = P::lanes;
  typename P::Lane limit;

  SHARDWISE_KERNEL void operator()(T* at) const {
    constexpr auto infinity = static_cast<typename P::Lane>(narrow_bits<T>(infinity_bits));
    const auto bits = P::load_from(at);
    const auto size = bits & P::no_sign;
    store(at, ((size > limit) & (size <= infinity)) ? (bits ^ size) | limit : bits);
  }
};

template <class T>
SHARDWISE_KERNEL void scale_in_double(DenseRun run, double scale) {
  in_steps<T>(run, DoubleProduct<T>{scale});
}

template <class T>
using ProductByFloat = std::conditional_t<sizeof(T) == 8, DoubleProduct<T>, FloatProduct<T>>;

template <class T>
SHARDWISE_KERNEL void scale_in_float(DenseRun run, float scale) {
  in_steps<T>(run, ProductByFloat<T>{scale});
}

template <class T>
SHARDWISE_KERNEL void scale_strips(Strips strips, float scale) {
  const ProductByFloat<T> product{scale};
  T* at = static_cast<T*>(strips.data);
  for (const T* end = at + strips.distance; at != end; at += product.step) {
    SHARDWISE_UNROLL
    for (int strip = 0; strip < Strips::count; ++strip) {
      prefetch_ahead<ProductByFloat<T>::step * sizeof(T)>(at + strip * strips.distance, Strips::prefetch_bytes);
      product(at + strip * strips.distance);
    }
  }
}

template <class T>
SHARDWISE_KERNEL void clamp(DenseRun run, const double& limit) {
  in_steps<T>(run, Clamp<T>{static_cast<typename SignedBits<T>::Lane>(narrow_bits<T>(magnitude_bits(limit)))});
}
