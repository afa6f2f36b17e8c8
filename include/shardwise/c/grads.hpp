// The C interface's gradient sets, norm and clip.
#pragma once

#include <optional>

#include "../norm/clip.hpp"
#include "tensor.hpp"

struct shardwise_grads {
  shardwise_mesh mesh;
  shardwise::detail::GradSetState set;
#if defined(__CUDACC__)
  std::optional<shardwise::DeviceClipResult> result;  // of asynchronous clips
#endif
};

namespace shardwise::detail::c {

inline NormOptions from_c(const shardwise_norm_options* options) {
  if (options == nullptr) return {};
  if (is_zero(options->p) && is_zero(options->eps) && is_zero(options->loss_scale))
    return {.check_replicas = !options->no_replica_check};
  return {options->p, options->eps, options->loss_scale, !options->no_replica_check};
}

/// An option that was left out of an initialiser is zero, and must not zero the gradients or skip each step.
inline double limit_from(const double& limit) { return is_zero(limit) ? inf : limit; }

inline shardwise_clip_result to_c(const ClipResult& result) { return {result.norm, result.scale, result.finite}; }

inline ClipResult run_norm(shardwise_grads* grads, const NormCall& call) {
  MeshState& mesh = *not_null(grads, "grads").mesh.state;
  const auto table = [&]() -> GradTable& { return grads->set.current(); };
  return result_of<float>(run_on_table(mesh, call, channel_for_any_device(mesh), table, take_norm));
}

/// Asynchronous calls in C++ check this at compile time.
inline void require_device_route(const shardwise_mesh& mesh, const char* operation) {
  if (!mesh.state->cuda && mesh.grid.size > 1)
    fail({operation, " exchanges its record on the GPU, so a mesh of several ranks needs NCCL"});
}

/// Returns the result that a handle keeps for its asynchronous calls. The first call makes it, on the mesh's GPU.
template <class Result>
Result& device_result(std::optional<Result>& result, const shardwise_mesh& mesh) {
  const OnMeshGpu selected(mesh.state->cuda.get());
  return result ? *result : result.emplace();
}

template <Use U>
const float* clip_async(shardwise_grads* grads, const double& max_norm, const shardwise_norm_options* options) {
#if defined(__CUDACC__)
  const NormCall call = async_clip_call<U>(limit_from(max_norm), from_c(options));
  const shardwise_mesh& mesh = not_null(grads, "grads").mesh;
  require_device_route(mesh, call.operation);
  DeviceClipResult& out = device_result(grads->result, mesh);
  mesh.state->run(call.operation, [&] {
    enqueue_clip(call, grads->set.current(), mesh.state, AsyncKernels::of<shardwise_grads>(), state_of(out));
  });
  return out.device_scale();
#else
  (void)grads, (void)max_norm, (void)options;
  fail_without_nvcc("an asynchronous clip");
#endif
}

inline ClipResult wait_for_clip([[maybe_unused]] shardwise_grads* grads) {
#if defined(__CUDACC__)
  return device_result(not_null(grads, "grads").result, grads->mesh).get();
#else
  fail_without_nvcc("an asynchronous clip");
#endif
}

}  // namespace shardwise::detail::c

shardwise_norm_options shardwise_norm_defaults() {
  const shardwise::NormOptions options;
  return {options.p, options.eps, options.loss_scale, !options.check_replicas};
}

shardwise_status shardwise_grads_create(const shardwise_mesh* mesh, shardwise_grads** grads) {
  using namespace shardwise::detail::c;
  return create(grads, [&] {
    auto made = std::make_unique<shardwise_grads>();
    made->mesh = not_null(mesh, "mesh");
    made->set.mesh = mesh->state;
    made->set.grid = mesh->grid;
    return made.release();
  });
}

shardwise_status shardwise_grads_add(shardwise_grads* grads, const char* name, shardwise_tensor gradient) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    const shardwise::AnyView view = view_of(not_null(grads, "grads").mesh, name, gradient);
    grads->set.add(text_or_empty(name), view);
  });
}

shardwise_status shardwise_grad_norm(shardwise_grads* grads, const shardwise_norm_options* options, float* norm) {
  using namespace shardwise::detail;
  return c::status_of([&] { c::give(norm, c::run_norm(grads, norm_call<float>(c::from_c(options))).norm); });
}

shardwise_status shardwise_clip_grad_norm(shardwise_grads* grads, double max_norm,
                                          const shardwise_norm_options* options, shardwise_clip_result* result) {
  using namespace shardwise::detail;
  return c::status_of([&] {
    c::give(result, c::to_c(c::run_norm(grads, clip_call<Use::write>(c::limit_from(max_norm), c::from_c(options)))));
  });
}

shardwise_status shardwise_clip_scale(shardwise_grads* grads, double max_norm, const shardwise_norm_options* options,
                                      shardwise_clip_result* result) {
  using namespace shardwise::detail;
  return c::status_of([&] {
    c::give(result, c::to_c(c::run_norm(grads, clip_call<Use::read>(c::limit_from(max_norm), c::from_c(options)))));
  });
}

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
  return status_of([&] { give(result, to_c(wait_for_clip(grads))); });
}

void shardwise_grads_destroy(shardwise_grads* grads) { delete grads; }
