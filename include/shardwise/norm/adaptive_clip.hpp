// What a norm's call asks of a clip that learns from earlier calls.
#pragma once

#include <cstdint>
#include <span>

#include "../agreement/signature.hpp"
#include "grad_table.hpp"
#include "options.hpp"

namespace shardwise {

/// The base of `ZClip` and `AdaGC`, which train.hpp defines. `NormOptions::adaptive` points to one. Only the library
/// calls these members.
class AdaptiveClip {
 public:
  AdaptiveClip() = default;
  AdaptiveClip(const AdaptiveClip&) = delete;
  AdaptiveClip& operator=(const AdaptiveClip&) = delete;

  /// Adds a line to `problems` for each option that is out of range.
  virtual void check_options(detail::Problems& problems) const = 0;
  /// Adds the options and the state, which all ranks must share, to `signature`.
  virtual void add_to(detail::Signature& signature) const = 0;
  /// Begins a call, without communicating. Returns flags for this rank's `Agreement`.
  virtual std::uint64_t prepare(const detail::NormContext& context, detail::Problems& problems) = 0;
  /// Returns the clip's own pass over the gradients, or null if it needs only their global norm.
  virtual detail::CustomPass* own_pass() { return nullptr; }

  /// Collective. Takes the fixed clip's decision on finite gradients, and returns the scale that replaces its own. The
  /// state stays as it is until `commit`.
  virtual double adapt(const detail::NormContext& context, const detail::Agreement& agreement,
                       const detail::NormTask& task, const detail::Decision& decision) = 0;
  /// Lets the state learn from the latest `adapt`. It cannot fail.
  virtual void commit() = 0;

  /// Returns whether the latest `adapt` asks for the step to be skipped.
  [[nodiscard]] virtual bool skips_step() const { return false; }
  /// Returns the whole factor for each entry of the call's list. It is empty if the result of `adapt` serves them all.
  [[nodiscard]] virtual std::span<const double> own_scales() const { return {}; }
  /// Multiplies the gradients by `own_scales`, and returns false if there are none.
  virtual bool scale_each(detail::GradTable& /*table*/) { return false; }

 protected:
  ~AdaptiveClip() = default;
};

}  // namespace shardwise
