// Fits a line to y = 3 x + 1 with data-parallel AdamW, in C11: mpirun -n RANKS c_trainer STEPS [FOLDER]
// With a folder, it resumes from the checkpoint there, and saves one. The weights are the same on any number of ranks.
#include <shardwise/shardwise.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { micro_batches = 5 };

static float weights[2];  // the slope and the intercept
static float gradient[2];

// [check]
static void check(shardwise_status status) {
  if (status == SHARDWISE_OK) return;
  fprintf(stderr, "%s\n", shardwise_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}
// [/check]

static void backward(int micro_batch) {
  const float x = (float)(micro_batch - 2);
  const float error = weights[0] * x + weights[1] - (3 * x + 1);
  gradient[0] += error * x;
  gradient[1] += error;
}

int main(int argc, char** argv) {
  char* end = NULL;
  const long steps = argc > 1 ? strtol(argv[1], &end, 10) : 0;
  if (steps < 1 || *end != '\0' || argc > 3) {
    fprintf(stderr, "usage: c_trainer STEPS [FOLDER]\n");
    return 2;
  }
  const char* folder = argv[2];
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  // [mesh]
  shardwise_backend* backend = NULL;
  shardwise_mesh* mesh = NULL;
  const shardwise_axis axis = {.name = "dp", .extent = ranks};
  check(shardwise_backend_mpi(MPI_COMM_WORLD, 0, &backend));
  check(shardwise_mesh_create(&axis, 1, backend, NULL, &mesh));
  // [/mesh]

  // [optimizer]
  shardwise_group_options adamw = shardwise_adamw_defaults();
  adamw.lr = 0.05;
  adamw.weight_decay = 0;
  const shardwise_parallel_options over_dp = {.axes = &axis.name, .axis_count = 1};
  shardwise_parallel* parallel = NULL;
  check(shardwise_parallel_create(mesh, adamw, over_dp, &parallel));

  const shardwise_tensor w = {.data = weights, .count = 2, .dtype = SHARDWISE_F32};
  const shardwise_tensor g = {.data = gradient, .count = 2, .dtype = SHARDWISE_F32};
  check(shardwise_parallel_add(parallel, "line", w, g, 0, NULL));
  // [/optimizer]

  // [resume]
  int64_t done = 0;
  shardwise_state* state = NULL;
  check(shardwise_state_create(mesh, &state));
  check(shardwise_state_add_parallel(state, parallel));
  check(shardwise_state_add_bytes(state, "steps_done", &done, sizeof done));
  if (folder != NULL && access(folder, F_OK) == 0) check(shardwise_load(state, folder, NULL));
  // [/resume]
  if (rank == 0 && done > 0) printf("resumed after %ld steps\n", (long)done);

  // [loop]
  const shardwise_step_options options = {.max_norm = 1};
  for (; done < steps; ++done) {
    // Micro-batch k goes to rank k mod n, one to a round.
    for (int first = 0; first < micro_batches; first += ranks) {
      if (first > 0) check(shardwise_parallel_accumulate(parallel));
      if (first + rank < micro_batches) backward(first + rank);
    }
    check(shardwise_parallel_step(parallel, &options, NULL));
  }
  if (folder != NULL) check(shardwise_save(state, folder, NULL));
  // [/loop]
  if (rank == 0) {
    printf("after %ld steps: slope %.3f (%a), intercept %.3f (%a)\n", (long)done, weights[0], weights[0], weights[1],
           weights[1]);
  }

  shardwise_state_destroy(state);
  shardwise_parallel_destroy(parallel);
  shardwise_mesh_destroy(mesh);
  shardwise_backend_destroy(backend);
  MPI_Finalize();
  return 0;
}
