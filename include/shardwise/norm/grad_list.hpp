// A list of gradients, with the kernels that their element types and devices need.
#pragma once

#include <span>

#include "../agreement/tensor_list.hpp"
#include "../kernels/cpu/passes.hpp"
#include "../kernels/measure/device_passes.hpp"

namespace shardwise::detail {

struct Job;
/// Reduces and measures the Partial entries of one device and element type. Only programs that have any compile it.
using PendingMeasurer = void (*)(const Job& context, std::span<const Keyed> entries, const MeasureTask& task,
                                 Measurement& into);

/// The gradients as they were passed, before any check.
struct GradList : TensorList {
  KernelSources kernels{};
  DeviceKernelTable device_kernels{};
  DevicePassesFactory device_passes = nullptr;
  PendingMeasurer pending_measurers[2][dtype_count] = {};  // on the host, and on CUDA
  /// The flags of the sets whose copies have yet to be compared tensor by tensor.
  Array<bool*> unverified;

  void add_unverified_of(const GradList& other) {
    for (bool* flag : other.unverified) {
      if (*flag) unverified.push_back(flag);
    }
  }

  void mark_verified() {
    for (bool* flag : unverified) *flag = false;
    unverified.clear();
  }

  void clear() {
    TensorList::clear();
    unverified.clear();
  }

  void add_all_of(const GradList& other, int first = 0) {
    TensorList::add_all_of(other, first);
    for (int type = 0; type < dtype_count; ++type) {
      if (other.kernels[type] != nullptr) kernels[type] = other.kernels[type];
      if (other.device_kernels[type] != nullptr) device_kernels[type] = other.device_kernels[type];
      for (const int side : {0, 1}) {
        if (other.pending_measurers[side][type] != nullptr)
          pending_measurers[side][type] = other.pending_measurers[side][type];
      }
    }
    if (other.device_passes != nullptr) device_passes = other.device_passes;
  }
};

}  // namespace shardwise::detail
