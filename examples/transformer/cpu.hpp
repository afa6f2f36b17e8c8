// One rank's mesh, BLAS and memory on the CPU. gpu.cuh has the same for CUDA.
#pragma once

#include <shardwise/cblas.hpp>

#include "axes.hpp"

namespace llama {

struct Rank {
  using Device = sw::Cpu;
  using Mesh = sw::Mesh<sw::Axes<dp, tp>, sw::AnyHostBackend>;

  Rank(const sw::AnyHostBackend& backend, int dp_size, int tp_size)
      : mesh(sw::make_mesh<dp, tp>({dp_size, tp_size}, backend)) {}

  template <class T, class... P, std::size_t Dims>
  [[nodiscard]] auto zeros(const sw::Shape<Dims>& shape) const {
    return sw::zeros<T, P...>(mesh, shape);
  }

  template <class X>
  [[nodiscard]] X to_device(X tensor) const {
    return tensor;
  }

  Mesh mesh;
  sw::Cblas blas;
};

}  // namespace llama
