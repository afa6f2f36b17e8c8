// The C interface's asynchronous clip and step.
#pragma once

#include <memory>

#include "parallel.hpp"

namespace shardwise::detail::c {

/// Asynchronous calls in C++ check this at compile time.
inline void require_device_route(const shardwise_mesh& mesh, const char* operation) {
  if (!mesh.state->cuda && mesh.grid.size > 1)
    fail({operation, " exchanges its record on the GPU, so a mesh of several ranks needs NCCL"});
}

/// Returns the result that a handle keeps for its asynchronous calls. The first call makes it, on the mesh's GPU.
template <class Result, class Handle>
Result& device_result_of(Handle& handle) {
  if (!handle.device_result) {
    const OnMeshGpu selected(handle.mesh.state->cuda.get());
    handle.device_result = std::make_shared<Result>();
  }
  return *static_cast<Result*>(handle.device_result.get());
}

template <Use U>
const float* clip_async(shardwise_grads* grads, const double& max_norm, const shardwise_norm_options* options) {
  const NormCall call = async_clip_call<U>(limit_from(max_norm), from_c(options));
  const shardwise_mesh& mesh = not_null(grads, "grads").mesh;
  require_device_route(mesh, call.operation);
  auto& out = device_result_of<DeviceClipResult>(*grads);
  mesh.state->run(call.operation, [&] {
    enqueue_clip(call, grads->set.current(), mesh.state, AsyncKernels::of<shardwise_grads>(), state_of(out));
  });
  return out.device_scale();
}

}  // namespace shardwise::detail::c

shardwise_status shardwise_clip_grad_norm_async(shardwise_grads* grads, double max_norm,
                                                const shardwise_norm_options* options) {
  using namespace shardwise::detail;
  return c::status_of([&] { c::clip_async<Use::write>(grads, max_norm, options); });
}

shardwise_status shardwise_clip_scale_async(shardwise_grads* grads, double max_norm,
                                            const shardwise_norm_options* options, const float** device_scale) {
  using namespace shardwise::detail;
  return c::status_of([&] { c::give(device_scale, c::clip_async<Use::read>(grads, max_norm, options)); });
}

shardwise_status shardwise_grads_wait(shardwise_grads* grads, shardwise_clip_result* result) {
  using namespace shardwise::detail::c;
  return status_of(
      [&] { give(result, to_c(device_result_of<shardwise::DeviceClipResult>(not_null(grads, "grads")).get())); });
}

shardwise_status shardwise_parallel_step_async(shardwise_parallel* parallel, const shardwise_step_options* options) {
  using namespace shardwise::detail;
  const auto enqueue = [&](const auto& optimizer) {
    c::require_device_route(parallel->mesh, "step_async");
    enqueue_parallel_step(parallel->core, *optimizer, c::device_result_of<shardwise::DeviceStepResult>(*parallel),
                          c::from_c(options));
  };
  return c::status_of([&] { c::with_optimizer(parallel, enqueue); });
}

shardwise_status shardwise_parallel_publish_options(shardwise_parallel* parallel) {
  using namespace shardwise::detail;
  const auto publish = [&]<class Options>(const shardwise_parallel::Optimizer<Options>& optimizer) {
    c::require_device_route(parallel->mesh, "publish_options");
    optimizer->mesh->run("publish_options", [&] { AsyncSteps<Options>::of(*optimizer).publish_groups(); });
  };
  return c::status_of([&] { c::with_optimizer(parallel, publish); });
}

shardwise_status shardwise_parallel_wait(shardwise_parallel* parallel, shardwise_step_result* result) {
  using namespace shardwise::detail::c;
  return status_of(
      [&] { give(result, to_c(device_result_of<shardwise::DeviceStepResult>(not_null(parallel, "parallel")).get())); });
}
