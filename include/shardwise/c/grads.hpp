// The C interface's gradient sets, norm and clip.
#pragma once

#include <memory>

#include "../norm/clip.hpp"
#include "tensor.hpp"

struct shardwise_grads {
  shardwise_mesh mesh;
  shardwise::detail::GradSetState set;
  std::shared_ptr<void> device_result;  // of asynchronous clips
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

void shardwise_grads_destroy(shardwise_grads* grads) { delete grads; }
