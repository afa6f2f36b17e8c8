// Which gradients the trainer has called finished in this round, and what it got wrong in doing so.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "../agreement/some_elements.hpp"
#include "parallel_parameter.hpp"

namespace shardwise::detail {

class ReadyGradients {
 public:
  /// Kept until a round ends, since `ready` must not throw.
  Problems problems;

  void add_parameter() { is_ready_.push_back(false); }

  /// Returns false if it was ready already.
  bool note(int index, const ParallelParameter& parameter) {
    if (!std::exchange(is_ready_[index], true)) return true;
    problems.add({"ready was called twice in one round for \"", parameter.weights.name,
                  "\"; call it once, after the last use of a tied weight"});
    return false;
  }

  /// Takes a hash of the gradient as it is now, for `check_hashes`.
  SHARDWISE_COLD void remember(const ParallelParameter& parameter, const DeviceOperations& device) {
    if (parameter.gradient.count == 0) return;
    CudaStream stream = parameter.gradient.memory.stream;
    const Remembered& kept = remembered_.emplace_back(Remembered{&parameter, device.allocate(sizeof(Hashes), stream)});
    device.zero(kept.hashes.get(), sizeof(Hashes), stream);
    add_hash(kept, 0);
  }

  /// Reports each remembered gradient that has changed since. On CUDA it waits.
  void check_hashes(const ParallelDevice& device) {
    for (const Remembered& kept : std::exchange(remembered_, {})) {
      add_hash(kept, 1);
      Hashes hashes{};
      device.copy_with_host(hashes, kept.hashes.get(), sizeof hashes, kept.parameter->gradient.memory.stream);
      if (hashes[0] != hashes[1]) report_write(*kept.parameter);
    }
  }

  /// For a gradient on the host whose bucket has been reduced. Only a write to one of a few elements is noticed.
  void check_zero(const ParallelParameter& parameter) {
    if (hash_of_some_elements(parameter.gradient) != 0) report_write(parameter);
  }

  void end_round() { is_ready_.assign(is_ready_.size(), false); }

 private:
  using Hashes = std::uint32_t[2];

  struct Remembered {
    const ParallelParameter* parameter;
    Storage hashes;  // on the device
  };

  static void add_hash(const Remembered& kept, int which) {
    const ViewData& gradient = kept.parameter->gradient;
    kept.parameter->kernels.add_hash(gradient.memory.data, gradient.local.in_memory_order(),
                                     static_cast<std::uint32_t*>(kept.hashes.get()) + which, gradient.memory.stream);
  }

  SHARDWISE_COLD void report_write(const ParallelParameter& parameter) {
    problems.add({"the gradient of \"", parameter.weights.name,
                  "\" was written after ready; call ready only once nothing more will be added to it in the round"});
  }

  Array<bool> is_ready_;
  std::vector<Remembered> remembered_;
};

}  // namespace shardwise::detail
