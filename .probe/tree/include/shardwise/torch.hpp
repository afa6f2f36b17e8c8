// The library with its libtorch adapter.
#pragma once

#include "interop/torch.hpp"
#include "shardwise.hpp"
