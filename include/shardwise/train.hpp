// The library with the training step: optimizers, data parallelism, statistics, sharded parameters and state dicts.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "shardwise.hpp"
#include "train/adagc.hpp"
#include "train/data_parallel.hpp"
#include "train/joint_step.hpp"
#include "train/load_state.hpp"
#include "train/muon.hpp"
#include "train/norm_stream.hpp"
#include "train/optimizer.hpp"
#include "train/sharded_params.hpp"
#include "train/statistics.hpp"
#include "train/zclip.hpp"

#if defined(__CUDACC__)
#include "cuda.cuh"
#include "kernels/cuda/messages.cuh"
#include "train/step_async.cuh"
#endif

#endif
#include "core/epilogue.inl"
