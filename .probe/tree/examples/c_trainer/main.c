/* Fits a weight of each rank's own and a shared bias to y = 3 x + 1, clipping through the shim. Run it with mpirun. */
#include <stdio.h>

#include "shim.h"

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  struct Clipper* clipper = NULL;
  if (clipper_open(MPI_COMM_WORLD, &clipper) != 0) return 1;

  float weight = 0;
  float bias = 0;
  for (int step = 0; step < 300; ++step) {
    const float x = (float)((step + rank) % 5 - 2);
    const float error = weight * x + bias - (3 * x + 1);
    float d_weight = error * x;
    float d_bias = error / (float)ranks;
    float norm = 0;
    MPI_Allreduce(MPI_IN_PLACE, &d_bias, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (clipper_clip(clipper, 1, &d_weight, 1, &d_bias, 1, &norm) != 0) return 1;
    weight -= 0.1F * d_weight;
    bias -= 0.1F * d_bias;
    if (rank == 0 && step == 0) printf("first norm %.4f, first step %.4f\n", norm, weight);
  }
  if (rank == 0) printf("weight %.3f, bias %.3f\n", weight, bias);
  clipper_close(clipper);
  MPI_Finalize();
  return 0;
}
