// Gradients from DLPack tensors of any version, with nothing copied. It does not need DLPack's own header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "any_view.hpp"

namespace shardwise {
namespace detail {

// The numbers are DLPack's, which its ABI fixes.
template <class DlTensor>
ForeignBlock describe_dlpack(const DlTensor& tensor, CudaStream stream, ViewOptions& options) {
  constexpr int cpu = 1, cuda = 2, cuda_host = 3, cuda_managed = 13;
  constexpr int ieee_float = 2, brain_float = 4;
  constexpr int codes[] = {ieee_float, brain_float, ieee_float, ieee_float};
  static_assert(std::size(codes) == dtype_count, "shardwise: give each DType its DLPack type code here.");
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr))
    return {.buffer = {}, .problem = "has no DLPack shape"};
  ForeignBlock found{
      .buffer = {}, .extents = {tensor.shape, static_cast<std::size_t>(tensor.ndim)}, .has_extents = true};
  const int device = static_cast<int>(tensor.device.device_type);
  const int code = tensor.dtype.code;
  const int bits = tensor.dtype.bits;
  if (device != cpu && device != cuda && device != cuda_host && device != cuda_managed) {
    found.problem = text({"is on DLPack device type ", device, ", which is neither the host nor CUDA"});
  }
  int type = 0;
  while (type < dtype_count && (codes[type] != code || 8 * size_of(static_cast<DType>(type)) != bits)) ++type;
  if (tensor.dtype.lanes != 1 || type == dtype_count) {
    found.problem = text({"has DLPack type code ", code, " with ", bits, " bits and ", tensor.dtype.lanes,
                          " lanes, not f32, bf16, f16 or f64"});
  }
  if (tensor.strides != nullptr) options.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  found.buffer = {tensor.data != nullptr ? static_cast<std::byte*>(tensor.data) + tensor.byte_offset : nullptr,
                  reach_of(found.extents, options.strides), static_cast<DType>(type % dtype_count),
                  device == cuda || device == cuda_managed, stream};
  return found;
}

}  // namespace detail

/// Returns a view that borrows the memory of a `DLTensor`, `DLManagedTensor` or `DLManagedTensorVersioned`, as this
/// rank's block of the tensor that `layout` describes. On CUDA, `stream` is the one on which the trainer uses it. One
/// flagged as read-only or as a copy cannot be clipped. Like `any_view`, it neither communicates nor throws `Error`.
template <class Widest = Cpu, AnyMesh M, class DlTensor>
[[nodiscard]] AnyView from_dlpack(const M& mesh, const DlTensor& tensor, const AnyLayout& layout = {},
                                  CudaStream stream = nullptr) {
  ViewOptions options;
  detail::ForeignBlock found;
  if constexpr (requires { tensor.version.major; }) {
    // Another major version may lay out the rest differently.
    if (tensor.version.major != 1) {
      const std::int64_t major_version = tensor.version.major;
      found.problem = detail::text({"has DLPack major version ", major_version, ", not 1"});
    } else {
      found = detail::describe_dlpack(tensor.dl_tensor, stream, options);
      // Writing to a copy would leave the producer's gradient as it was.
      constexpr unsigned read_only = 1, is_copied = 2;
      found.buffer.read_only = (tensor.flags & (read_only | is_copied)) != 0;
    }
  } else if constexpr (requires { tensor.dl_tensor; }) {
    found = detail::describe_dlpack(tensor.dl_tensor, stream, options);
  } else {
    found = detail::describe_dlpack(tensor, stream, options);
  }
  return detail::make_any_view<Widest>(mesh, found, layout, std::move(options));
}

}  // namespace shardwise
