// The loops of the training step's update.

/// How one step of the update's loop loads and stores its elements, as one or two vectors.
template <class Kind>
struct UpdateLanes {
  using V = VectorOf<typename Kind::Real>;
  /// If all operands are bf16, the vectors are the even and the odd elements, which takes no shuffle.
  static constexpr bool in_pairs =
      std::is_same_v<Kind, UpdateKind<typename Kind::Step, Kind::states, bf16, bf16, void, bf16>>;
  static constexpr int parts = in_pairs || std::is_same_v<V, Doubles> ? 2 : 1;
  static constexpr int step = in_pairs ? 2 * float_lanes : float_lanes;

  template <class T>
  [[gnu::always_inline]] SHARDWISE_KERNEL static V load_part(const T* from, int part) {
    if constexpr (in_pairs) {
      return as<Floats>(part == 1 ? load<Uints>(from) & 0xffff0000 : load<Uints>(from) << 16);
    } else {
      return load_as<V>(from + part * double_lanes);
    }
  }

  [[gnu::always_inline]] SHARDWISE_KERNEL static V load_param(const typename Kind::Param* param,
                                                              const typename Kind::Narrow* copy, std::int64_t index,
                                                              int part, bool follows_copy) {
    const V value = load_part(param + index, part);
    if constexpr (!std::is_void_v<typename Kind::Narrow>) {
      if (follows_copy) return master_unless_rewritten<typename Kind::Narrow>(value, load_part(copy + index, part));
    }
    return value;
  }

  /// `last` is `first` where there is one part.
  template <class T>
  [[gnu::always_inline]] SHARDWISE_KERNEL static void store_parts(T* to, V first, V last, bool are_rounded) {
    prefetch_ahead<1>(to, 1024);
    if constexpr (in_pairs) {
      // Every input is bf16, so a NaN has a zero lower half.
      store(to, are_rounded ? as<Uints>(first) >> 16 | as<Uints>(last) : round_to_pairs(first, last));
    } else if constexpr (parts == 1) {
      store_floats(to, first);
    } else {
      store_doubles(to, first, last);
    }
  }
};

template <class T>
SHARDWISE_KERNEL void saturate_run(T* at, std::int64_t count, bool& changed) {
  for (std::int64_t i = 0; i < count; ++i) store(at + i, saturated<T>(load<BitsOf<T>>(at + i), changed));
}

/// `count` is a multiple of `formula_step`. Returns whether any element saturated.
///
/// One loop updates a block's state, and a second its parameters. In a single loop each element's instructions can
/// depend on each other for so long that the processor cannot start on the next element.
template <class Kind>
[[gnu::flatten]] SHARDWISE_KERNEL bool update_run(const UpdateSettings& settings, const SplitScale& scale,
                                                  const UpdateOperands& operands, std::int64_t count) {
  using Lanes = UpdateLanes<Kind>;
  using V = typename Lanes::V;
  constexpr int parts = Lanes::parts;
  constexpr int steps = Kind::has_two_parts ? 8 : 1;
  const Updater<Kind> updater(settings, scale);
  const bool zeroes = settings.zeroes_gradients;
  const bool rounds = updater.rounds_stochastically;
  auto* param = static_cast<typename Kind::Param*>(operands.at[UpdateOperands::param]);
  auto* grad = static_cast<typename Kind::Grad*>(operands.at[UpdateOperands::grad]);
  auto* copy = static_cast<typename Kind::Narrow*>(operands.at[UpdateOperands::copy]);
  typename Kind::State* states[most_states];
  for (int s = 0; s < most_states; ++s)
    states[s] = static_cast<typename Kind::State*>(operands.at[UpdateOperands::state + s]);
  Uints block_noise = rounding_noise(lane_payload() * parts + operands.counter, updater.rounding_key);
  IntsLike<V> largest{};
  for (std::int64_t begin = 0; begin < count;
       begin += steps * Lanes::step, block_noise += golden_ratio_32 * steps * Lanes::step) {
    // Compilers move a rule's conversions out of the loops only if they can see that each runs at least once.
    const std::int64_t length = steps == 1 ? 1 : smaller<std::int64_t>(steps, (count - begin) / Lanes::step);
    CarriedValues<V> carried[steps][parts];
    Uints noise = block_noise;
    for (std::int64_t i = begin, k = 0; k < length; i += Lanes::step, ++k, noise += golden_ratio_32 * Lanes::step) {
      prefetch_ahead<1>(grad + i, 1024);
      ElementState<V> next[parts];
      SHARDWISE_UNROLL
      for (int part = 0; part < parts; ++part) {
        SHARDWISE_UNROLL
        for (int s = 0; s < Kind::states; ++s) next[part].values[s] = Lanes::load_part(states[s] + i, part);
        carried[k][part] = updater.begin(Lanes::load_param(param, copy, i, part, updater.follows_copy),
                                         Lanes::load_part(grad + i, part), next[part]);
      }
      SHARDWISE_UNROLL
      for (int s = 0; s < Kind::states; ++s) {
        Lanes::store_parts(states[s] + i, updater.rounded_state(next[0].values[s], s, noise),
                           updater.rounded_state(next[parts - 1].values[s], s, noise + golden_ratio_32 * (parts - 1)),
                           rounds);
      }
      if (zeroes) __builtin_memset(static_cast<void*>(grad + i), 0, Lanes::step * sizeof *grad);
    }
    noise = block_noise;
    for (std::int64_t i = begin, k = 0; k < length; i += Lanes::step, ++k, noise += golden_ratio_32 * Lanes::step) {
      V next[parts];
      SHARDWISE_UNROLL
      for (int part = 0; part < parts; ++part) {
        const V exact = updater.end(Lanes::load_param(param, copy, i, part, updater.follows_copy), carried[k][part]);
        largest = lane_max(largest, abs_bits(exact));
        next[part] = updater.rounded_param(exact, noise + golden_ratio_32 * part);
      }
      Lanes::store_parts(param + i, next[0], next[parts - 1], rounds);
      if constexpr (!std::is_void_v<typename Kind::Narrow>)
        Lanes::store_parts(copy + i, next[0], next[parts - 1], false);
    }
  }
  if (!may_overflow<Kind>(fold_lanes<LaneMax>(largest)[0])) return false;
  bool changed = false;
  saturate_run(param, count, changed);
  if constexpr (!std::is_void_v<typename Kind::Narrow>) saturate_run(copy, count, changed);
  for (int s = 0; s < Kind::states; ++s) saturate_run(states[s], count, changed);
  return changed;
}

/// Brings masters and their 16-bit copy into line, in one direction or the other. `count` is a multiple of
/// `formula_step`. The trainer has seldom written the copy, so a master is stored only if it changes.
template <class T>
SHARDWISE_KERNEL void match_master_and_copy(float* master, T* copy, std::int64_t count, bool writes_copy) {
  constexpr int block = 64 * float_lanes;
  for (std::int64_t begin = 0; begin < count; begin += block) {
    const std::int64_t end = smaller(count, begin + block);
    Ints changed{};
    for (std::int64_t i = begin; !writes_copy && i < end; i += float_lanes) {
      const Floats old = load_floats(master + i);
      changed |= as<Ints>(master_unless_rewritten<T>(old, load_floats(copy + i))) != as<Ints>(old);
    }
    if (!writes_copy && fold_lanes<LaneSum>(changed)[0] == 0) continue;
    for (std::int64_t i = begin; i < end; i += float_lanes) {
      const Floats old = load_floats(master + i);
      writes_copy ? store_floats(copy + i, old)
                  : store_floats(master + i, master_unless_rewritten<T>(old, load_floats(copy + i)));
    }
  }
}
