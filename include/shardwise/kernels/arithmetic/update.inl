// The optimizers' arithmetic, as in torch.optim. Written once for scalars and vectors.
//
// Replicas must stay bit-equal whatever runs them, so every operation is rounded by itself: none is fused, reordered or
// approximated.

template <class V>
[[gnu::always_inline]] SHARDWISE_KERNEL V rounded_sum(V a, V b) {
  return opaque(a + b);
}

/// A gradient's sum starts from `earlier` and takes the ranks' terms one by one, so that it does not depend on how many
/// of them make a round. An average takes a round's terms by themselves, and adds their quotient.
template <class V>
struct RoundSum {
  V earlier;
  V total;

  SHARDWISE_KERNEL void start(V from, bool averages) {
    earlier = from;
    total = opaque(averages ? V{} : from);
  }

  SHARDWISE_KERNEL void add(V term) { total = rounded_sum(total, term); }

  [[nodiscard]] SHARDWISE_KERNEL V result(V divisor, bool averages) const {
    return averages ? rounded_sum(earlier, rounded_quotient(total, opaque(divisor))) : total;
  }
};

/// 32 random bits for each counter. The key is drawn anew for each step, which alone makes each element's bits uniform
/// and independent of its earlier ones. Multiples of the golden ratio then spread them evenly over the elements.
SHARDWISE_KERNEL Uints rounding_noise(Uints counters, std::uint32_t key) { return counters * golden_ratio_32 + key; }

/// One of the two values of the 16-bit type `T` around x, each with a chance that makes x their mean. `noise` has 16
/// random bits.
template <class T>
[[gnu::always_inline]] SHARDWISE_KERNEL Floats rounded_at_random(Floats x, Uints noise) {
  if constexpr (std::is_same_v<T, f16>) {
    // f16's subnormal numbers lie as far apart as those just above 2^-14.
    const Floats size = magnitude(x);
    const Floats offset = size < splat<Floats>(0x1p-14) ? splat<Floats>(0x1p-14) : Floats{};
    const auto shifted = as<Uints>(rounded_sum(size, offset));
    const Floats rounded = opaque(as<Floats>((shifted + (noise >> 3)) & 0xffffe000) - offset);
    return abs_bits(x) >= FloatTraits<Floats>::infinity ? x
                                                        : as<Floats>(as<Uints>(rounded) | (as<Uints>(x) & 0x80000000));
  } else {
    static_assert(std::is_same_v<T, bf16>, "shardwise: add this element type's stochastic rounding here.");
    const auto rounded = as<Floats>((as<Uints>(x) + noise) & 0xffff0000);
    // A GPU's NaN has all its lower bits set, so adding to it would carry into the sign. A CPU's has none set.
    if constexpr (sizeof(Floats) == sizeof(float)) return abs_bits(x) >= FloatTraits<Floats>::infinity ? x : rounded;
    return rounded;
  }
}

/// Whether a parameter whose magnitude has these bits may be stored as an infinity, itself or in its copy.
template <class Kind>
SHARDWISE_KERNEL bool may_overflow(std::int64_t size) {
  return size >= bit_cast<std::make_signed_t<BitsOf<typename Kind::Real>>>(
                     typename Kind::Real{Kind::has_f16 ? 65504 : 0x1p127});
}

/// Replaces an infinity by the largest finite number of the same sign, and then sets `changed`.
template <class T>
SHARDWISE_KERNEL BitsOf<T> saturated(BitsOf<T> bits, bool& changed) {
  const bool infinite = scalar::without_sign<T>(bits) == narrow_bits<T>(infinity_bits);
  changed |= infinite;
  return infinite ? bits - 1 : bits;
}

/// The master weight, if `copy` is what a step or a load would store for it in the 16-bit type `T`. Otherwise the
/// trainer has written the copy, and that is returned.
template <class T>
[[gnu::always_inline]] SHARDWISE_KERNEL Floats master_unless_rewritten(Floats master, Floats copy) {
  const auto bits = as<Uints>(master);
  const Uints nearest = std::is_same_v<T, f16> ? as<Uints>(widen_f16(narrow_f16(master)))
                                               : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  constexpr std::uint32_t largest = std::is_same_v<T, f16> ? 0x477fe000 : 0x7f7f0000;
  const Uints saturated = (nearest & 0x7fffffff) == 0x7f800000 ? (bits & 0x80000000) | largest : nearest;
  const Floats unless_saturated = as<Uints>(copy) == saturated ? master : copy;
  return as<Uints>(copy) == nearest ? master : unless_saturated;
}

template <class V>
struct ParamAndState {
  V param;
  V first;
  V second;
};

/// One element's new optimizer state, and the two values from which `next_param` then updates its parameter.
template <class V>
struct NextState {
  V first;
  V second;
  V direction;
  V root;  // the square root of `second`
};

/// A step's settings in the type that they are used in.
template <class V>
struct Updater {
  V scale[2], rate, decay, first_kept, first_added, second_kept, second_added, second_correction, eps;
  bool nesterov;
  bool rounds_stochastically;
  bool follows_copy;
  std::uint32_t rounding_key;

  SHARDWISE_KERNEL explicit Updater(const UpdateSettings& s)
      : scale{splat_variable<V>(s.scale[0]), splat_variable<V>(s.scale[1])},
        rate(splat_variable<V>(s.rate)),
        decay(splat_variable<V>(s.decay)),
        first_kept(splat_variable<V>(s.first_kept)),
        first_added(splat_variable<V>(s.first_added)),
        second_kept(splat_variable<V>(s.second_kept)),
        second_added(splat_variable<V>(s.second_added)),
        second_correction(splat_variable<V>(s.second_correction)),
        eps(splat_variable<V>(s.eps)),
        nesterov(s.nesterov),
        rounds_stochastically(s.rounds_stochastically),
        follows_copy(s.follows_copy),
        rounding_key(s.rounding_key) {}

  /// The first half of one element's update, from its old values and its gradient.
  template <UpdateRule Rule>
  [[nodiscard, gnu::always_inline]] SHARDWISE_KERNEL NextState<V> next_state(const ParamAndState<V>& old,
                                                                             V unscaled) const {
    V grad = rounded_product(rounded_product(unscaled, scale[0]), scale[1]);
    if constexpr (Rule != UpdateRule::adamw) grad = rounded_sum(grad, rounded_product(decay, old.param));
    if constexpr (Rule == UpdateRule::sgd) return {V{}, V{}, grad, V{}};
    const V first = rounded_sum(rounded_product(first_kept, old.first), rounded_product(first_added, grad));
    if constexpr (Rule == UpdateRule::sgd_with_momentum)
      return {first, V{}, nesterov ? rounded_sum(grad, rounded_product(first_kept, first)) : first, V{}};
    const V second = rounded_sum(rounded_product(second_kept, old.second),
                                 rounded_product(rounded_product(second_added, grad), grad));
    return {first, second, first, square_root(second)};
  }

  template <UpdateRule Rule>
  [[nodiscard, gnu::always_inline]] SHARDWISE_KERNEL V next_param(V param, V direction, V root) const {
    if constexpr (Rule != UpdateRule::adamw) return opaque(param - rounded_product(rate, direction));
    const V divisor = rounded_sum(rounded_product(root, second_correction), eps);
    return opaque(rounded_product(decay, param) - rounded_quotient(rounded_product(rate, direction), divisor));
  }

  /// Rounds what is about to be stored in 16 bits, unless that is to be rounded to nearest. A step is often smaller
  /// than half the gap between two such weights, and rounding to nearest would then never move them.
  template <class Kind>
  [[nodiscard, gnu::always_inline]] SHARDWISE_KERNEL ParamAndState<V> rounded(ParamAndState<V> values,
                                                                              Uints noise) const {
    if constexpr (sizeof(typename Kind::Param) == 2) {
      if (!rounds_stochastically) return values;
      values.param = rounded_at_random<typename Kind::Param>(values.param, noise >> 16);
      using State = typename Kind::State;
      if constexpr (sizeof(State) == 2) {
        if constexpr (Kind::states > 0) values.first = rounded_at_random<State>(values.first, noise & 0xffff);
        if constexpr (Kind::states > 1) values.second = rounded_at_random<State>(values.second, (noise >> 8) & 0xffff);
      }
    }
    return values;
  }
};
