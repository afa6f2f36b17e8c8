// The loops of the training step: the update, and the census of a block.

/// One vector of floats, or two of doubles.
template <class V>
struct StoreMoments {
  Moments<V> values[sizeof(LaneOf<V>) / 4];

  template <class T>
  [[gnu::always_inline]] SHARDWISE_KERNEL void operator()(T* to, V Moments<V>::* member) const {
    prefetch_ahead<1>(to, 1024);
    if constexpr (std::is_same_v<V, Floats>) {
      store_floats(to, values[0].*member);
    } else {
      store_doubles(to, values[0].*member, values[1].*member);
    }
  }
};

/// The even or the odd ones of bf16 elements, read in pairs, which takes no shuffle.
template <bool Odd>
struct OfPair {
  std::uint32_t pair;
};

template <bool Odd>
SHARDWISE_KERNEL Floats load_floats(const OfPair<Odd>* from) {
  return as<Floats>(Odd ? load<Uints>(from) & 0xffff0000 : load<Uints>(from) << 16);
}

/// Every input is bf16, so a NaN has a zero lower half.
struct StorePairs {
  Moments<Floats> even;
  Moments<Floats> odd;
  bool are_rounded;

  [[gnu::always_inline]] SHARDWISE_KERNEL void operator()(OfPair<false>* to, Floats Moments<Floats>::* member) const {
    prefetch_ahead<1>(to, 1024);
    store(to, are_rounded ? as<Uints>(even.*member) >> 16 | as<Uints>(odd.*member)
                          : round_to_pairs(even.*member, odd.*member));
  }
};

/// Saturates `count` elements of each stream that it is given.
struct Saturate {
  std::int64_t count;
  bool& changed;

  template <class T, class Member>
  SHARDWISE_KERNEL void operator()(T* at, Member /*member*/) const {
    for (std::int64_t i = 0; i < count; ++i) store(at + i, saturated<T>(load<BitsOf<T>>(at + i), changed));
  }
};

/// Takes the bits of the run's largest parameters. Returns whether any element had overflowed.
template <class Kind, class Sizes>
SHARDWISE_KERNEL bool saturate_run(const UpdateStreams& streams, std::int64_t count, Sizes largest) {
  bool changed = false;
  if (may_overflow<Kind>(fold_lanes<Greatest>(largest)[0]))
    store_moments<Kind, Floats>(streams, 0, Saturate{count, changed});
  return changed;
}

template <UpdateRule Rule>
SHARDWISE_KERNEL bool update_bf16_run(const UpdateSettings& settings, const UpdateStreams& shared, std::int64_t count) {
  using Even = UpdateKind<Rule, OfPair<false>, OfPair<false>, void>;
  using Odd = UpdateKind<Rule, OfPair<true>, OfPair<true>, void>;
  const Updater<Floats> updater(settings);
  const UpdateStreams streams = shared;
  const bool zeroes = settings.zeroes_gradients;
  auto* grad = static_cast<std::uint32_t*>(streams.at[UpdateStreams::grad]);
  using Kind = UpdateKind<Rule, bf16, bf16, void>;
  Shorts largest{};
  Uints counters = 2 * lane_numbers() + streams.counter;
  for (std::int64_t i = 0; i < count / 2; i += float_lanes, counters += 2 * float_lanes) {
    prefetch_ahead<1>(grad + i, 1024);
    store_moments<Even, Floats>(
        streams, i,
        StorePairs{updater.rounded<Kind>(updater.next<Even>(streams, i), counters),
                   updater.rounded<Kind>(updater.next<Odd>(streams, i), counters + 1), updater.rounds_stochastically});
    if (zeroes) store(grad + i, Uints{});
    largest =
        lane_max(largest, load<Shorts>(static_cast<std::uint32_t*>(streams.at[UpdateStreams::param]) + i) & 0x7fff);
  }
  return saturate_run<Kind>(streams, count, lane_max(as<Ints>(largest), as<Ints>(largest) << 16));
}

/// `count` is a multiple of `formula_step`. Returns whether any element saturated.
template <class Kind>
SHARDWISE_KERNEL bool update_run(const UpdateSettings& settings, const UpdateStreams& shared, std::int64_t count) {
  if constexpr (std::is_same_v<Kind, UpdateKind<Kind::rule, bf16, bf16, void>>)
    return update_bf16_run<Kind::rule>(settings, shared, count);
  using V = VectorOf<typename Kind::Real>;
  const Updater<V> updater(settings);
  const UpdateStreams streams = shared;
  const bool zeroes = settings.zeroes_gradients;
  auto* grad = static_cast<typename Kind::Grad*>(streams.at[UpdateStreams::grad]);
  IntsLike<V> largest{};
  Uints counters = lane_numbers() + streams.counter;
  for (std::int64_t i = 0; i < count; i += float_lanes, counters += float_lanes) {
    prefetch_ahead<1>(grad + i, 1024);
    StoreMoments<V> store;
    store.values[0] = updater.template rounded<Kind>(updater.template next<Kind>(streams, i), counters);
    if constexpr (std::is_same_v<V, Doubles>) store.values[1] = updater.template next<Kind>(streams, i + double_lanes);
    store_moments<Kind, V>(streams, i, store);
    if (zeroes) __builtin_memset(static_cast<void*>(grad + i), 0, float_lanes * sizeof *grad);
    for (const Moments<V>& values : store.values) largest = lane_max(largest, size_bits(values.param));
  }
  return saturate_run<Kind>(streams, count, largest);
}

template <class T>
SHARDWISE_KERNEL void census_run(Run run, Sums& sums) {
  using P = Patterns<T>;
  const T* at = static_cast<const T*>(run.data);
  decltype(P::load_from(at)) top{};
  decltype(top) zeros{};
  const int rest = run.count % (2 * P::lanes);
  const Tail<T, 2 * P::lanes> tail(at + (run.count - rest), rest);
  for (int i = 0; i < run.count; i += 2 * P::lanes) {
    const T* from = i + rest < run.count ? at + i : tail.value;
    // This run is in the cache, so keep memory busy with the next.
    prefetch_ahead<std::size_t{2} * vector_bytes>(at + i, run.lead + run.count * static_cast<int>(sizeof(T)));
    const auto first = P::load_from(from) & P::no_sign;
    const auto second = P::load_from(from + P::lanes) & P::no_sign;
    top = lane_max(top, lane_max(first, second));
    zeros -= (first == 0) + (second == 0);
  }
  sums.peak = larger(sums.peak, widen_bits<T>(static_cast<BitsOf<T>>(fold_lanes<Greatest>(top)[0])));
  const int padding = rest == 0 ? 0 : 2 * P::lanes - rest;
  sums.zeros += fold_lanes<Total>(zeros)[0] - padding;
}
