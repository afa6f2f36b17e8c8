// What a move needs of a device, as function pointers, so that the code that moves is written and compiled once.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "../kernels/cpu/local.hpp"

namespace shardwise::detail {

/// Memory and streams.
struct DeviceOperations {
  bool on_cuda = false;
  Storage (*allocate)(std::size_t, CudaStream) = nullptr;
  Storage (*allocate_lasting)(std::size_t) = nullptr;
  bool (*is_capturing)(CudaStream) = nullptr;
  void (*zero)(void*, std::size_t, CudaStream) = nullptr;
  void (*order)(CudaStream leader, CudaStream follower) = nullptr;
  void (*copy)(void* to, const void* from, std::size_t, CudaStream) = nullptr;
  // These are null on the host.
  Storage (*make_stream)() = nullptr;
  Storage (*make_event)() = nullptr;
  void (*record)(void* event, CudaStream, bool each_replay) = nullptr;
  void (*await)(void* event, CudaStream, bool each_replay) = nullptr;

  template <class Device, class L = Local<Device>>
  static constexpr DeviceOperations of() {
    DeviceOperations all{.on_cuda = std::is_same_v<Device, Cuda>,
                         .allocate = L::allocate,
                         .allocate_lasting = L::allocate_lasting,
                         .is_capturing = L::is_capturing,
                         .zero = L::zero,
                         .order = L::order,
                         .copy = L::copy_with_host};
    if constexpr (std::is_same_v<Device, Cuda>) {
      all.copy = L::enqueue_copy;
      all.make_stream = L::make_stream;
      all.make_event = L::make_event;
      all.record = L::record;
      all.await = L::await;
    }
    return all;
  }
};

template <class Device>
inline constexpr DeviceOperations operations_of = DeviceOperations::of<Device>();

using TransferKernel = void (*)(const Transfer&, CudaStream);
/// Combining the values of one rank alone converts them.
using CombineKernel = void (*)(const Combination&, const ExecContext&);

struct MoveKernels {
  /// Which sums a move may need. The others are not compiled.
  enum class Sums : std::uint8_t { none, ordered, ordered_or_native };

  const DeviceOperations* device = nullptr;
  TransferKernel transfer_source = nullptr;
  TransferKernel transfer_target = nullptr;
  CombineKernel source_to_target = nullptr;
  /// A native sum is taken in this type.
  DType wide = DType::f32;
  CombineKernel source_to_wide = nullptr;  // null if the source has that type
  CombineKernel wide_to_target = nullptr;

  template <class Device, class Source, class Target = Source, Sums Needed = Sums::none>
  static MoveKernels of() {
    using L = Local<Device>;
    using Wide = ComputeType<Source, Target>;
    MoveKernels kernels{.device = &operations_of<Device>,
                        .transfer_source = L::template transfer_as<Source>,
                        .transfer_target = L::template transfer_as<Target>,
                        .wide = dtype_of<Wide>};
    if constexpr (Needed != Sums::none || !std::is_same_v<Source, Target>)
      kernels.source_to_target = L::template combine<Source, Target>;
    if constexpr (Needed == Sums::ordered_or_native) {
      if constexpr (!std::is_same_v<Source, Wide>) kernels.source_to_wide = L::template combine<Source, Wide>;
      kernels.wide_to_target = L::template combine<Wide, Target>;
    }
    return kernels;
  }
};

}  // namespace shardwise::detail
