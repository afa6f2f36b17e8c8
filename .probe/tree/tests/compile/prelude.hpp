// What the misuse cases share. It is precompiled, which makes each case quick.
#ifndef SHARDWISE_TESTS_COMPILE_PRELUDE_HPP
#define SHARDWISE_TESTS_COMPILE_PRELUDE_HPP

#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>
#include <vector>

namespace sw = shardwise;

struct dp {};
struct tp {};
struct pp {};

struct SomeGpuBackend {
  using device = sw::Cuda;
};

using Flat = sw::Mesh<sw::Axes<dp, tp>, sw::Threads>;
using Piped = sw::Mesh<sw::Axes<sw::Stages<pp>, dp>, sw::Threads>;
using GpuOnly = sw::Mesh<sw::Axes<dp>, SomeGpuBackend>;
using OnGpu = sw::ViewOn<Flat, float, 2, sw::Cuda, sw::Shard<0, dp>>;

#endif
