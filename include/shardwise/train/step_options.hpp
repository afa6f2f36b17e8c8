// The options and the result of an optimizer's step.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <type_traits>
#include <vector>

#include "../norm/options.hpp"

namespace shardwise {

/// The options of one step of an optimizer.
struct StepOptions {
  /// The limit for clip group 0. Infinity does not clip.
  double max_norm = inf;
  /// The options of the norm. With a `NormStream`, each may be set here or there, and two different values are an
  /// error.
  NormOptions norm{};
  /// Skip the step if any clip group's norm is above this.
  double skip_above = inf;
  /// Zero the gradients in the same pass. A skipped step zeroes them too, or its NaN would stay.
  bool zero_grads = false;
};

/// A read-only list with one `ClipResult` for each clip group of a step. Up to four take no allocation.
class ClipResults {
 public:
  ClipResults() = default;

  /// Copies `results`.
  explicit ClipResults(std::span<const ClipResult> results) : size_(results.size()) {
    if (size_ > few_.size()) many_.resize(size_);
    for (std::size_t i = 0; i < size_; ++i) (many_.empty() ? few_[i] : many_[i]) = results[i];
  }

  /// Returns the address of the first result.
  [[nodiscard]] const ClipResult* data() const { return many_.empty() ? few_.data() : many_.data(); }
  /// Returns the number of results.
  [[nodiscard]] std::size_t size() const { return many_.empty() ? detail::smaller(size_, few_.size()) : size_; }
  /// Returns whether there are no results.
  [[nodiscard]] bool empty() const { return size_ == 0; }
  /// Returns an iterator to the first result.
  [[nodiscard]] const ClipResult* begin() const { return data(); }
  /// Returns the iterator past the last result.
  [[nodiscard]] const ClipResult* end() const { return data() + size(); }
  /// Returns the result of clip group 0. Throws `Error` if there is none.
  [[nodiscard]] const ClipResult& front() const { return (*this)[0]; }
  /// Returns the result of the last clip group. Throws `Error` if there is none.
  [[nodiscard]] const ClipResult& back() const { return (*this)[size() - 1]; }

  /// Returns the result of the clip group `index`. Throws `Error` if there is no such group.
  const ClipResult& operator[](std::size_t index) const {
    if (index >= size()) detail::fail({"the step had no clip group ", index});
    return data()[index];
  }

 private:
  std::array<ClipResult, 4> few_{};
  std::vector<ClipResult> many_;
  std::size_t size_ = 0;
};

/// What a step returns. The norm and the scale are those of clip group 0.
struct StepResult : ClipResult {
  /// Whether the step was skipped, so that no parameter and no optimizer state was changed.
  bool skipped = false;
  /// Each clip group's result, starting with group 0.
  ClipResults clip_groups;
  /// One of this rank's weights outgrew its type, and was stored as the largest finite value. Other ranks may differ.
  bool saturated = false;
};

namespace detail {

/// Each option of the norm may be set on the step or on its `NormStream`.
inline NormOptions merged_options(const NormOptions& of_step, const NormOptions& of_norm_stream, Problems& problems) {
  const auto pick = [&]<class T>(const char* name, T NormOptions::* member) {
    const auto same = [&](const NormOptions& a, const NormOptions& b) {
      if constexpr (std::is_same_v<T, double>) return bits_of(a.*member) == bits_of(b.*member);
      return a.*member == b.*member;
    };
    if (!same(of_step, {}) && !same(of_norm_stream, {}) && !same(of_step, of_norm_stream))
      problems.add({"the step and its NormStream have different values of ", name, "; set it on one of them"});
    return same(of_step, {}) ? of_norm_stream.*member : of_step.*member;
  };
  return {pick("p", &NormOptions::p),
          pick("eps", &NormOptions::eps),
          pick("loss_scale", &NormOptions::loss_scale),
          pick("check_replicas", &NormOptions::check_replicas),
          pick("statistics", &NormOptions::statistics),
          pick("adaptive", &NormOptions::adaptive)};
}

}  // namespace detail
}  // namespace shardwise
