/* Gradient clipping for a trainer in C. Calls that return an int give 0, or print why they failed. */
#pragma once

#include <mpi.h>
#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */

#ifdef __cplusplus
extern "C" {
#endif

struct Clipper;

int clipper_open(MPI_Comm communicator, struct Clipper** clipper);
/* `own` are gradients that only this rank holds, and `shared` those that all ranks hold alike. */
int clipper_clip(struct Clipper* clipper, float max_norm, float* own, size_t own_count, float* shared,
                 size_t shared_count, float* norm);
void clipper_close(struct Clipper* clipper);

#ifdef __cplusplus
}
#endif
