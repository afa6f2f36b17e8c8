// The library with its DLPack adapter.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "interop/dlpack.hpp"
#include "shardwise.hpp"

#endif
#include "core/epilogue.inl"
