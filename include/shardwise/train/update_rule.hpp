// What an update rule is, and what an optimizer makes of one. docs/optimizers.md describes it for users.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>

#include "../comm/report.hpp"
#include "../kernels/arithmetic/scalar.hpp"
#include "rule_members.hpp"

namespace shardwise {

/// What an update rule's `check` uses to state what its options must be. A step reports each failure on all ranks, and
/// changes nothing.
class OptionChecks {
 public:
  /// Records failures in `problems`. Only the library makes one.
  explicit OptionChecks(detail::Problems& problems) : problems_(problems) {}

  /// Requires `value`, the option called `name`, to be finite and 0 or more.
  void not_negative(const char* name, const double& value) {
    if (!is_not_negative(value)) problems_.add({name, " must be finite and 0 or more, but is ", value});
  }

  /// Requires `value`, the option called `name`, to be in [0, 1).
  void fraction(const char* name, const double& value) {
    if (!is_not_negative(value) || value >= 1) problems_.add({name, " must be in [0, 1), but is ", value});
  }

  /// Reports `message` as a failure unless `condition` holds.
  void require(bool condition, std::string_view message) {
    if (!condition) problems_.add({message});
  }

 private:
  static bool is_not_negative(const double& value) { return detail::is_finite(value) && !detail::is_negative(value); }

  detail::Problems& problems_;
};

/// The options of `Rule` in which a new parameter group differs from group 0, for `Optimizer::add_group`. For a rule
/// that does not specialise it, it is empty: set the new group's options through `Optimizer::group`.
template <class Rule>
struct GroupOptions {
  /// Returns `first`, the options of group 0, unchanged.
  [[nodiscard]] Rule over(const Rule& first) const { return first; }
};

/// The update rule `Rule`, with state of the element type `T`. `with_state` makes one.
template <class Rule, class T>
struct WithState : Rule {
  /// The element type of the state.
  using State = T;
};

/// Returns `rule` with state of the type `T`, as in `sw::with_state<sw::bf16>(sw::AdamWOptions{})`.
template <class T, class Rule>
WithState<Rule, T> with_state(const Rule& rule) {
  return {rule};
}

namespace detail {

// Optional members are called on copies, and are also found by name. So one that is declared a little wrongly is still
// called, or fails to compile, and is never passed over.

/// The object whose `update` a step calls. `step` counts from 1.
template <class Rule>
SHARDWISE_HD auto rule_at_step(Rule rule, [[maybe_unused]] double step) {
  if constexpr (requires { rule.at_step(step); } || requires { &Rule::at_step; }) {
    return rule.at_step(step);
  } else {
    return rule;
  }
}

template <class Rule>
using StepOf = decltype(rule_at_step(std::declval<Rule>(), 1));

template <class Rule>
constexpr std::span<const char* const> state_names_of() {
  if constexpr (requires { Rule::state; }) {
    return Rule::state;
  } else {
    return {};
  }
}

template <class Rule>
inline constexpr int state_count_of = static_cast<int>(state_names_of<Rule>().size());

/// By default the state has the parameter's type, as in PyTorch, except that f16 has too little range for squares.
template <class Rule, class P>
struct StateTypeOf {
  using type = std::conditional_t<std::is_same_v<P, f16>, float, P>;
};

template <class Rule, class P>
  requires requires { typename Rule::State; }
struct StateTypeOf<Rule, P> {
  static_assert(Element<typename Rule::State>,
                "shardwise: a rule's state must be floating point; use float or sw::bf16.");
  using type = Number<dtype_of<typename Rule::State>>;
};

using ProbeValue = scalar::RuleValue<IeeeFloat>;

/// Whether `update` can be called if the argument `Temporary` is one. The weight is 0, and the states follow.
template <class Step, int Temporary, std::size_t... I>
constexpr bool can_update(std::index_sequence<I...> /*states*/) {
  return requires(const Step step, const ProbeValue gradient) {
    step.update(std::declval<std::conditional_t<Temporary == 0, ProbeValue, ProbeValue&>>(), gradient,
                std::declval<std::conditional_t<Temporary == int{I} + 1, ProbeValue, ProbeValue&>>()...);
  };
}

template <class Step, std::size_t... I>
constexpr bool writes_its_arguments(std::index_sequence<I...> states) {
  return !can_update<Step, 0>(states) && (!can_update<Step, int{I} + 1>(states) && ...);
}

template <class Rule>
constexpr bool require_rule() {
  constexpr bool is_named = requires { std::string_view(Rule::name); };
  static_assert(is_named, "shardwise: this is not an update rule; give it a static constexpr const char* name.");
  static_assert(!is_named || StructOfNumbers<Rule>,
                "shardwise: a rule's options go to the GPU and are compared between ranks; make them plain numbers.");
  if constexpr (is_named && StructOfNumbers<Rule>) {
    using Step = StepOf<Rule>;
    constexpr std::make_index_sequence<state_count_of<Rule>> states;
    constexpr bool has_two_parts = requires { Step::updates_in_two_parts; };
    constexpr bool is_callable = has_two_parts || can_update<Step, -1>(states);
    static_assert(state_count_of<Rule> <= most_states, "shardwise: a rule has at most 4 state tensors.");
    static_assert(
        larger(sizeof(Rule), sizeof(Step)) <= UpdateSettings::most_rule_bytes && std::is_trivially_copyable_v<Step>,
        "shardwise: a rule, and what its at_step returns, must be plain data of at most 192 bytes.");
    static_assert(
        is_callable,
        "shardwise: a rule needs void update(auto& weight, const auto& gradient, auto& state...) const, with one "
        "argument for each name in its state.");
    static_assert(!is_callable || has_two_parts || writes_its_arguments<Step>(states),
                  "shardwise: this update would change only a copy; take the weight and each state as auto&.");
    static_assert(!std::is_same_v<typename StateTypeOf<Rule, float>::type, f16>,
                  "shardwise: f16 has too little range for an optimizer's state; choose sw::bf16, float or double.");
    return is_callable;
  }
  return false;
}

template <class Rule>
std::uint64_t hash_of_options(const Rule& rule) {
  std::uint64_t hash = hash_of_text(Rule::name);
  for_each_member(rule, [&](std::uint64_t bits, const MemberPlace& /*place*/) { hash = mix(hash, bits); });
  return hash;
}

/// Whatever the rule's own check says, no option may be NaN.
template <class Rule>
void check_options(Problems& problems, const Rule& rule, int group) {
  Problems found;
  OptionChecks checks(found);
  if constexpr (requires(Rule copy) { copy.check(checks); } || requires { &Rule::check; }) Rule(rule).check(checks);
  int number = 0;
  for_each_member(rule, [&](std::uint64_t bits, const MemberPlace& place) {
    const std::uint64_t wide =
        place.size == sizeof(float) ? FloatFormat::widen(static_cast<std::uint32_t>(bits)) : bits;
    ++number;
    if (found.empty() && place.is_floating && (wide & ~sign_bit) > infinity_bits)
      found.add({"option number ", number, " of ", Rule::name, " is NaN"});
  });
  if (!found.empty()) problems.add({"the options of ", Rule::name, " in group ", group, " are invalid:"});
  problems.add_all_of(found);
}

template <class Rule>
concept HasRoundingSeed = requires(Rule rule) { rule.rounding_seed; };

/// `step` counts from 1.
template <class Rule>
SHARDWISE_HD UpdateSettings settings_for(const Rule& rule, double step) {
  UpdateSettings settings;
  settings.set_rule(rule_at_step(rule, step));
  std::uint64_t seed = 0;
  if constexpr (HasRoundingSeed<Rule>) seed = rule.rounding_seed;
  if constexpr (requires { rule.stochastic_rounding; }) settings.rounds_stochastically = rule.stochastic_rounding;
  settings.rounding_key = static_cast<std::uint32_t>(hash_of(seed, bits_of(step)));
  return settings;
}

/// The largest gradient, after the clip, that the state has room for in floats. By default its square must fit.
template <class Rule>
double largest_gradient_of([[maybe_unused]] const Rule& rule) {
  if constexpr (requires { rule.largest_gradient; }) {
    return rule.largest_gradient;
  } else {
    return 0x1p63;
  }
}

/// The rule without its choice of a type for the state.
template <class Rule>
struct PlainRule {
  using type = Rule;
};

template <class Rule, class T>
struct PlainRule<WithState<Rule, T>> : PlainRule<Rule> {};

}  // namespace detail
}  // namespace shardwise
