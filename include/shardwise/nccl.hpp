// The library with its NCCL back end, sw::Nccl. Link NCCL and the CUDA runtime. It does not need nvcc.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "backends/nccl.hpp"
#include "shardwise.hpp"

#endif
#include "core/epilogue.inl"
