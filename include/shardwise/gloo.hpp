// The library with its Gloo back end, sw::Gloo. Link Gloo.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "backends/gloo.hpp"
#include "shardwise.hpp"

#endif
#include "core/epilogue.inl"
