// The library with its Gloo back end, sw::Gloo. Link Gloo.
#pragma once

#include "backends/gloo.hpp"
#include "shardwise.hpp"
