// The library with its libtorch adapter.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "interop/torch.hpp"
#include "shardwise.hpp"

#endif
#include "core/epilogue.inl"
