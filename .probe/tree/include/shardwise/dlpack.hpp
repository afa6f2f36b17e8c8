// The library with its DLPack adapter.
#pragma once

#include "interop/dlpack.hpp"
#include "shardwise.hpp"
