// Clips two gradients on one rank. The manual shows this code.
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

  shardwise_grads_destroy(grads);
  shardwise_mesh_destroy(mesh);
  shardwise_backend_destroy(backend);
  return result.norm == 13 && bias_grad[0] < 1 ? 0 : 1;
}
