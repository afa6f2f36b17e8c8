// What an optimizer's pass takes, the same on host and device.
#pragma once

#include <cstdint>
#include <type_traits>

#include "../../core/element.hpp"
#include "../../core/strides.hpp"

namespace shardwise::detail {

enum class UpdateRule : std::uint8_t { adamw, sgd, sgd_with_momentum };

/// One parameter group's coefficients for one step. `first` and `second` refer to the two moments.
struct UpdateSettings {
  double scale[2] = {1, 1};  // the clip's scale, as two factors that each fit a float
  double rate = 0;
  double decay = 0;  // AdamW: what is left of the parameter. SGD: what it adds to the gradient.
  double first_kept = 0;
  double first_added = 1;
  double second_kept = 0;
  double second_added = 1;
  double second_correction = 1;
  double eps = 0;
  bool nesterov = false;
  bool rounds_stochastically = true;
  std::uint32_t rounding_key = 0;  // from the seed and the step
  bool zeroes_gradients = false;
  bool follows_copy = false;  // the trainer may have written the 16-bit copy, which then replaces the master
  bool skips = false;         // leaves parameters and state alone, but may still zero the gradients

  /// Splits the clip's scale, which may be too small for a float.
  SHARDWISE_HD void set_scale(double value) {
    scale[0] = value < 0x1p-100 ? 0x1p-100 : 1;
    scale[1] = value / scale[0];
  }
};

/// What a batch of parameters adds to the settings of its group.
struct BatchTraits {
  bool clears_gradients = false;  // whatever the step's options say
  /// Their gradients are sums that the next round overwrites, and their 16-bit copies are the trainer's weights.
  bool is_data_parallel = false;
  bool is_idle = false;  // they are frozen or sit out, so at most their gradients are zeroed

  SHARDWISE_HD void complete(UpdateSettings& settings, bool zero_grads, bool skipped) const {
    settings.zeroes_gradients = (zero_grads || clears_gradients) && !is_data_parallel;
    settings.follows_copy = is_data_parallel;
    settings.skips = skipped || is_idle;
  }

  bool operator==(const BatchTraits&) const = default;
};

/// The rule, and the types of the parameter, its gradient, and its 16-bit copy or void.
template <UpdateRule Rule, class P, class G, class Copy>
struct UpdateKind {
  static constexpr UpdateRule rule = Rule;
  using Param = P;
  using Grad = G;
  using Narrow = Copy;
  /// The state has the parameter's type, as in PyTorch, except that f16 has too little range for squares.
  using State = std::conditional_t<std::is_same_v<P, f16>, float, P>;
  using Real = std::conditional_t<std::is_same_v<P, double>, double, float>;
  /// A store to f16 may overflow.
  static constexpr bool has_f16 = std::is_same_v<P, f16> || std::is_same_v<Copy, f16>;
  static constexpr int states = Rule == UpdateRule::adamw ? 2 : (Rule == UpdateRule::sgd ? 0 : 1);
};

/// The addresses of one parameter, its gradient, its 16-bit copy and its two moments.
struct UpdateOperands {
  enum Index : std::uint8_t { param, grad, copy, first, second, count };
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
  bool* saturated = nullptr;  // in pinned memory; the kernel sets it if it replaces an infinity
};

}  // namespace shardwise::detail
