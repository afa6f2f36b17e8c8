// Clips two gradients and takes a step, on one rank. The manual shows this code.
#include <shardwise/shardwise.h>
#include <stdlib.h>

static void check(shardwise_status status) {
  if (status != SHARDWISE_OK) abort();
}

int main(void) {
  shardwise_backend* backend = NULL;
  shardwise_mesh* mesh = NULL;
  check(shardwise_backend_solo(&backend));
  check(shardwise_mesh_create(&(shardwise_axis){.name = "dp", .extent = 1}, 1, backend, NULL, &mesh));
  float w_grad[] = {3, 4};
  float bias_grad[] = {12};
  const size_t rows_here = 2;

  // [clip]
  const int64_t shape[] = {2};  // of the whole tensor
  const shardwise_placement by_rows = {.kind = SHARDWISE_SHARD, .axis = "dp", .dim = 0};
  const shardwise_tensor w = {.data = w_grad,
                              .count = rows_here,
                              .dtype = SHARDWISE_F32,
                              .shape = shape,
                              .dims = 1,
                              .placements = &by_rows,
                              .placement_count = 1};
  const shardwise_tensor bias = {.data = bias_grad, .count = 1, .dtype = SHARDWISE_F32};  // the same on all ranks

  shardwise_grads* grads = NULL;
  check(shardwise_grads_create(mesh, &grads));
  check(shardwise_grads_add(grads, "w", w));
  check(shardwise_grads_add(grads, "bias", bias));

  // In each step, once the gradients are reduced:
  shardwise_clip_result result;
  check(shardwise_clip_grad_norm(grads, 1.0, NULL, &result));
  // [/clip]

  float gain[] = {1};
  float gain_grad[] = {1};
  const char* dp = "dp";
  shardwise_group_options adamw = shardwise_adamw_defaults();
  shardwise_parallel* parallel = NULL;
  check(shardwise_parallel_create(mesh, adamw, (shardwise_parallel_options){.axes = &dp, .axis_count = 1}, &parallel));
  const shardwise_tensor weights = {.data = gain, .count = 1, .dtype = SHARDWISE_F32};
  const shardwise_tensor gradient = {.data = gain_grad, .count = 1, .dtype = SHARDWISE_F32};

  // [groups]
  shardwise_group_options no_decay = adamw;
  no_decay.weight_decay = 0;
  int group = 0;
  shardwise_parameter handle;
  check(shardwise_parallel_add_group(parallel, no_decay, &group));
  check(shardwise_parallel_add(parallel, "gain", weights, gradient, group, &handle));

  // In each step:
  adamw.lr = no_decay.lr = 0.5;
  check(shardwise_parallel_set_group(parallel, 0, adamw));
  check(shardwise_parallel_set_group(parallel, group, no_decay));
  check(shardwise_parallel_ready(parallel, handle));  // optional, once this gradient is finished
  shardwise_step_result step;
  check(shardwise_parallel_step(parallel, NULL, &step));
  // [/groups]

  shardwise_parallel_destroy(parallel);
  shardwise_grads_destroy(grads);
  shardwise_mesh_destroy(mesh);
  shardwise_backend_destroy(backend);
  return result.norm == 13 && bias_grad[0] < 1 && !step.skipped && gain[0] > 0.499 && gain[0] < 0.501 ? 0 : 1;
}
