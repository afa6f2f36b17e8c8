// The one C++ file that a trainer in C needs.
#include "shim.h"

#include <cstdio>
#include <shardwise/mpi.hpp>
#include <span>

namespace sw = shardwise;
struct dp {};

struct Clipper {
  sw::Mesh<sw::Axes<dp>, sw::Mpi> mesh;
};

namespace {

/// Exceptions must not cross into C.
template <class Call>
int status_of(Call call) {
  try {
    call();
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}

}  // namespace

int clipper_open(MPI_Comm communicator, Clipper** clipper) {
  return status_of([&] {
    const sw::Mpi backend{communicator};
    *clipper = new Clipper{sw::make_mesh<dp>({backend.size()}, backend)};
  });
}

int clipper_clip(Clipper* clipper, float max_norm, float* own, size_t own_count, float* shared, size_t shared_count,
                 float* norm) {
  return status_of([&] {
    const auto slice = sw::view<sw::Ragged<dp>>(clipper->mesh, std::span(own, own_count));
    *norm = sw::clip_grad_norm(clipper->mesh, max_norm, slice, std::span(shared, shared_count)).norm;
  });
}

void clipper_close(Clipper* clipper) { delete clipper; }
