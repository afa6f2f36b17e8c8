// The library with its Gloo back end, sw::Gloo. Link Gloo.
#pragma once

#include "comm/gloo.hpp"
#include "shardwise.hpp"
