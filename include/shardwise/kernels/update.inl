// The optimizers' arithmetic, as in torch.optim. Written once for scalars and vectors.

template <class V>
struct Moments {
  V param;
  V first;
  V second;
};

/// A step's settings in the type that they are used in.
template <class V>
struct Updater {
  V scale[2], rate, decay, first_kept, first_added, second_kept, second_added, second_correction, eps;
  bool nesterov;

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
        nesterov(s.nesterov) {}

  /// The new values of one element, from its old ones and its gradient.
  template <UpdateRule Rule>
  [[nodiscard, gnu::always_inline]] SHARDWISE_KERNEL Moments<V> next(const Moments<V>& old, V unscaled) const {
    V grad = pinned(unscaled * scale[0]) * scale[1];
    if constexpr (Rule != UpdateRule::adamw) grad += decay * old.param;
    if constexpr (Rule == UpdateRule::sgd) return {old.param - rate * grad, V{}, V{}};
    const V first = first_kept * old.first + first_added * grad;
    if constexpr (Rule == UpdateRule::sgd_with_momentum)
      return {old.param - rate * (nesterov ? grad + first_kept * first : first), first, V{}};
    const V second = second_kept * old.second + second_added * grad * grad;
    return {decay * old.param - rate * first / (square_root(second) * second_correction + eps), first, second};
  }

  /// The same for element `i` of the streams.
  template <class Kind>
  [[nodiscard, gnu::always_inline]] SHARDWISE_KERNEL Moments<V> next(const UpdateStreams& streams,
                                                                     std::int64_t i) const {
    using State = typename Kind::State;
    Moments<V> old{load_as<V>(static_cast<const typename Kind::Param*>(streams.at[UpdateStreams::param]) + i), V{},
                   V{}};
    if constexpr (Kind::states > 0)
      old.first = load_as<V>(static_cast<const State*>(streams.at[UpdateStreams::first]) + i);
    if constexpr (Kind::states > 1)
      old.second = load_as<V>(static_cast<const State*>(streams.at[UpdateStreams::second]) + i);
    return next<Kind::rule>(old,
                            load_as<V>(static_cast<const typename Kind::Grad*>(streams.at[UpdateStreams::grad]) + i));
  }
};

/// Calls `store(pointer, member)` for each stream that is written, with the member of `Moments` that goes there.
template <class Kind, class V, class Store>
[[gnu::always_inline]] SHARDWISE_KERNEL void store_moments(const UpdateStreams& streams, std::int64_t i,
                                                           const Store& store) {
  using State = typename Kind::State;
  store(static_cast<typename Kind::Param*>(streams.at[UpdateStreams::param]) + i, &Moments<V>::param);
  if constexpr (!std::is_void_v<typename Kind::Narrow>)
    store(static_cast<typename Kind::Narrow*>(streams.at[UpdateStreams::copy]) + i, &Moments<V>::param);
  if constexpr (Kind::states > 0) store(static_cast<State*>(streams.at[UpdateStreams::first]) + i, &Moments<V>::first);
  if constexpr (Kind::states > 1)
    store(static_cast<State*>(streams.at[UpdateStreams::second]) + i, &Moments<V>::second);
}
