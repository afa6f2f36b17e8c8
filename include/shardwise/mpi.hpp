// The library with its MPI back end, sw::Mpi. Link MPI.
#pragma once

#include "backends/mpi.hpp"
#include "shardwise.hpp"
