// What an optimizer's host code needs of its asynchronous steps.
#pragma once

#include "step_options.hpp"

namespace shardwise::detail {

/// An optimizer's part on the device, which exists once it has stepped asynchronously. See step_async.cuh.
class DeviceSteps {
 public:
  virtual ~DeviceSteps() = default;

  /// Waits for the steps so far, and copies their progress to the host.
  virtual void pull() = 0;
  /// Enqueues a copy of the host's progress and options to the device.
  virtual void push() = 0;
  /// After a step has ended. Throws if options are unpublished, and else completes the result.
  virtual void complete_result(StepResult& result) = 0;
  /// Called when the host takes a result. Returns what was wrong with the published options. After a failure, the next
  /// step hashes the copies of the parameters again.
  virtual Problems on_result_taken(bool failed) = 0;
};

}  // namespace shardwise::detail
