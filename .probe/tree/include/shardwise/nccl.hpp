// The library with its NCCL back end, sw::Nccl. Link NCCL and the CUDA runtime. It does not need nvcc.
#pragma once

#include "comm/nccl.hpp"
#include "shardwise.hpp"
