// The library with its mdspan adapter.
#pragma once

#include "interop/mdspan.hpp"
#include "shardwise.hpp"
