// Checkpoints in the safetensors format. This header needs nlohmann/json and xxHash, and links nothing.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "checkpoint/load.hpp"
#include "checkpoint/save.hpp"
#include "train.hpp"

#endif
#include "core/epilogue.inl"
