// The library with its MPI back end, sw::Mpi. Link MPI.
#pragma once

#include "core/prologue.inl"
#if defined(SHARDWISE_HAS_CXX20)

#include "backends/mpi.hpp"
#include "shardwise.hpp"

#endif
#include "core/epilogue.inl"
