// The library with its mdspan adapter.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "interop/mdspan.hpp"
#include "shardwise.hpp"

#endif
#include "core/epilogue.inl"
