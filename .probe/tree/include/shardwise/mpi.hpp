// The library with its MPI back end, sw::Mpi. Link MPI.
#pragma once

#include "comm/mpi.hpp"
#include "shardwise.hpp"
