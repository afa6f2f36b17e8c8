// Turns the C interface's description of a tensor into a run-time view.
#pragma once

#include <string>
#include <utility>

#include "mesh.hpp"

#if defined(__CUDACC__)
#include "../cuda.cuh"
#endif

namespace shardwise::detail::c {

#if defined(__CUDACC__)
using WidestDevice = Cuda;
#else
using WidestDevice = Cpu;
#endif

/// A number that is no `shardwise_dtype` gives a value that is no `DType`.
inline DType dtype_from(const shardwise_dtype& type) {
  const int number = number_of(type) - SHARDWISE_F32;
  return static_cast<DType>(number >= 0 && number < dtype_count ? number : 255);
}

/// Returns a mistake that only a description in C can have, or an empty string.
inline const char* mistake_in(const char* name, const shardwise_tensor& tensor) {
  if (name == nullptr) return "has a null pointer for its name";
  if (number_of(tensor.dtype) == SHARDWISE_NO_DTYPE) return "has no dtype; set it, for example to SHARDWISE_F32";
  if (tensor.data != nullptr && tensor.count == 0 && tensor.dims == 0)
    return "has no `count`; set it, or for an empty tensor, make `data` null";
  if ((tensor.shape == nullptr) != (tensor.dims == 0)) return "needs both `shape` and `dims`, or neither";
  if (tensor.strides != nullptr && tensor.shape == nullptr) return "has `strides`, so it needs `shape` and `dims`";
  if ((tensor.placements == nullptr) != (tensor.placement_count == 0))
    return "needs both `placements` and `placement_count`, or neither";
  if ((tensor.stages == nullptr) != (tensor.stage_count == 0))
    return "needs both `stages` and `stage_count`, or neither";
  if (tensor.on_cuda && std::is_same_v<WidestDevice, Cpu>)
    return "is on CUDA; compile the file that includes c_implementation.hpp with nvcc";
  return "";
}

/// As with any view, what does not fit is kept for the next collective call to report.
inline AnyView view_of(const shardwise_mesh& mesh, const char* name, const shardwise_tensor& tensor) {
  ForeignBlock block{{tensor.data, tensor.count, dtype_from(tensor.dtype), tensor.on_cuda, tensor.stream}};
  block.problem = mistake_in(name, tensor);
  AnyLayout layout;
  ViewOptions options{.padded = tensor.padded};
  if (block.problem.empty()) {
    layout.shape.assign(tensor.shape, tensor.shape + tensor.dims);
    layout.stages.assign(tensor.stages, tensor.stages + tensor.stage_count);
    for (const shardwise_placement& p : std::span(tensor.placements, tensor.placement_count)) {
      layout.placements.push_back({static_cast<AnyPlacement::Kind>(number_of(p.kind)),
                                   std::string(text_or_empty(p.axis)), p.dim,
                                   static_cast<AnyPlacement::Op>(number_of(p.op))});
    }
    if (tensor.strides != nullptr) options.strides.assign(tensor.strides, tensor.strides + tensor.dims);
    if (tensor.offset != 0 || tensor.total != 0) options.offset = tensor.offset, options.total = tensor.total;
  }
  return make_any_view<WidestDevice>(mesh.info(), block, layout, std::move(options));
}

/// Calls `function` with a `Cpu` or a `Cuda`, whichever holds the memory.
template <class Function>
auto with_device(const Memory& memory, Function function) {
  return memory.on_cuda ? function(WidestDevice{}) : function(Cpu{});
}

}  // namespace shardwise::detail::c
