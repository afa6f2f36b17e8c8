// What the timings of the C interface share: its handles, owned, over the same ranks as `world()`.
#pragma once

#include <shardwise/shardwise.h>

#include <stdexcept>

#include "harness.hpp"

inline void check(shardwise_status status) {
  if (status != SHARDWISE_OK) throw std::runtime_error(shardwise_last_error());
}

/// Calls `create(arguments..., &handle)`.
template <class Handle>
std::shared_ptr<Handle> owned(void (*destroy)(Handle*), auto create, auto... arguments) {
  Handle* handle = nullptr;
  check(create(arguments..., &handle));
  return {handle, destroy};
}

/// Over the solo back end or MPI.
inline std::shared_ptr<shardwise_mesh> c_world() {
  const auto backend = backend_name() == "mpi"
                           ? owned(shardwise_backend_destroy, shardwise_backend_mpi, MPI_COMM_WORLD, 0)
                           : owned(shardwise_backend_destroy, shardwise_backend_solo);
  const shardwise_axis axis{.name = "dp", .extent = world().size(), .is_stages = false};
  return owned(shardwise_mesh_destroy, shardwise_mesh_create, &axis, 1, backend.get(), nullptr);
}

inline shardwise_tensor c_tensor(std::span<float> elements) {
  shardwise_tensor tensor{};
  tensor.data = elements.data();
  tensor.count = elements.size();
  tensor.dtype = SHARDWISE_F32;
  return tensor;
}
