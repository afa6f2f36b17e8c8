// What an optimizer's pass takes, the same on host and device.
#pragma once

#include <cstdint>
#include <new>
#include <type_traits>

#include "../../core/element.hpp"
#include "../../core/strides.hpp"

/// Put this before an update rule's `update`, and before any function that it passes values to. They are then compiled
/// for each instruction set, and for the GPU.
#if defined(__NVCC__)
#define SHARDWISE_RULE _Pragma("nv_exec_check_disable") [[gnu::always_inline]] __host__ __device__ inline
#else
#define SHARDWISE_RULE [[gnu::always_inline]] SHARDWISE_HD inline
#endif

namespace shardwise {

/// A number that an update rule works out once for each step. Unlike a `double`, it is already rounded to the type of
/// the elements when the kernel starts.
struct StepConstant {
  StepConstant() = default;
  /// Keeps `value` both as a double and rounded to the nearest float.
  SHARDWISE_HD StepConstant(const double& value)
      : double_bits(detail::bit_cast<std::int64_t>(value)),
        float_bits(static_cast<std::int32_t>(detail::FloatFormat::narrow(double_bits))) {}

  std::int64_t double_bits;  ///< The encoding of the value as a double.
  std::int32_t float_bits;   ///< The encoding of the value as a float.
};

}  // namespace shardwise

namespace shardwise::detail {

/// The most state tensors that a rule may have for each parameter.
inline constexpr int most_states = 4;

/// The clip's scale, which may be too small for a float, as two factors that each fit one.
struct SplitScale {
  double factors[2] = {1, 1};

  SHARDWISE_HD static SplitScale of(double value) {
    const double first = value < 0x1p-100 ? 0x1p-100 : 1;
    return {{first, value / first}};
  }
};

/// All that one batch of parameters needs for one step.
struct UpdateSettings {
  static constexpr int most_rule_bytes = 192;

  SplitScale scale{};
  alignas(8) unsigned char rule[most_rule_bytes] = {};  // the object whose `update` is called
  bool rounds_stochastically = true;
  std::uint32_t rounding_key = 0;  // from the seed and the step
  bool zeroes_gradients = false;
  bool follows_copy = false;  // the trainer may have written the 16-bit copy, which then replaces the master
  bool skips = false;         // leaves parameters and state alone, but may still zero the gradients

  template <class Step>
  SHARDWISE_HD void set_rule(const Step& step) {
    new (static_cast<void*>(rule)) Step(step);
  }

  template <class Step>
  [[nodiscard]] SHARDWISE_HD Step rule_as() const {
#if defined(__CUDA_ARCH__)
    return *reinterpret_cast<const Step*>(rule);  // a copy of the bytes would take them one by one
#else
    Step step;
    __builtin_memcpy(static_cast<void*>(&step), rule, sizeof step);
    return step;
#endif
  }
};

/// What a batch of parameters adds to the settings of its group.
struct BatchTraits {
  bool clears_gradients = false;  // whatever the step's options say
  /// Their gradients are sums that the next round overwrites, and their 16-bit copies are the trainer's weights.
  bool is_data_parallel = false;
  bool has_custom_update = false;  // so the batch itself only zeroes the gradients of a skipped step
  bool is_idle = false;            // they are frozen or sit out, so at most their gradients are zeroed

  SHARDWISE_HD void complete(UpdateSettings& settings, bool zero_grads, bool skipped) const {
    settings.zeroes_gradients = (zero_grads || clears_gradients) && !is_data_parallel;
    settings.follows_copy = is_data_parallel;
    settings.skips = skipped || is_idle;
  }

  bool operator==(const BatchTraits&) const = default;
};

/// What one kernel is compiled for: the object whose `update` it calls, how many state tensors that takes, and the
/// types of the parameter, its gradient, its 16-bit copy or void, and the state.
template <class StepObject, int States, class P, class G, class Copy, class S>
struct UpdateKind {
  using Step = StepObject;
  using Param = P;
  using Grad = G;
  using Narrow = Copy;
  using State = S;
  using Real = std::conditional_t<std::is_same_v<P, double>, double, float>;
  static constexpr int states = States;
  /// A store to f16 may overflow.
  static constexpr bool has_f16 = std::is_same_v<P, f16> || std::is_same_v<Copy, f16>;
  static constexpr bool rounds_state = States > 0 && sizeof(S) == 2;
  static constexpr bool rounds_at_random = sizeof(P) == 2 || rounds_state;
  static constexpr bool has_two_parts = requires { Step::updates_in_two_parts; };
};

/// The addresses of one parameter, its gradient, its 16-bit copy and its state.
struct UpdateOperands {
  enum Index : std::uint8_t { param, grad, copy, state, count = state + most_states };
  void* at[count] = {};
  /// For stochastic rounding: the parameter's key, plus the first element's index in the whole tensor.
  std::uint32_t counter = 0;
};

struct UpdatePiece {
  /// Work is counted in tiles of this many elements.
  static constexpr int tile = 1024;
  static constexpr int may_be_strided = 3;  // the parameter, the gradient and the copy

  /// One more set of strides gives each element's index in the whole tensor, which seeds stochastic rounding.
  static constexpr int in_whole_tensor = may_be_strided;
  static constexpr int stride_count = may_be_strided + 1;

  UpdateOperands operands;
  std::int64_t count = 0;
  std::int64_t start = 0;                        // in tiles
  int strides[stride_count] = {-1, -1, -1, -1};  // indices of row-major strides; -1 if dense
};

struct UpdateList {
  const UpdatePiece* pieces = nullptr;
  const Strides* strides = nullptr;
  int count = 0;
  std::int64_t tiles = 0;
  const SplitScale* scales = nullptr;  // if not null, one for each piece, which replaces that of the settings
  bool* saturated = nullptr;           // in pinned memory; the kernel sets it if it replaces an infinity
};

}  // namespace shardwise::detail
