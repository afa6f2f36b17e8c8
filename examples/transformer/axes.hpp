// The mesh's axes. Sequences and experts are sharded over dp, and heads, hidden units and the vocabulary over tp.
#pragma once

#include <shardwise/shardwise.hpp>

namespace llama {

namespace sw = shardwise;

struct dp {};
struct tp {};
using Rows = sw::Shard<0, dp>;

}  // namespace llama
