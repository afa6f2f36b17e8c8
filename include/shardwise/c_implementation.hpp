// Defines the functions of shardwise.h. Include it in exactly one C++20 file of a program, and for GPUs, compile that
// file with nvcc. The CMake target shardwise::c has such a file.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "c/backends.hpp"
#include "c/grads.hpp"
#include "c/parallel.hpp"

#if defined(__CUDACC__)
#include "c/async.cuh"
#else
#include "c/without_cuda.hpp"
#endif

#if defined(SHARDWISE_WITH_CHECKPOINT)
#include "c/checkpoint.hpp"
#endif

#endif
#include "core/epilogue.inl"
