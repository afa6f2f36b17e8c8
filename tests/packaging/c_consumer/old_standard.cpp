// Linking shardwise::c must leave the trainer's standard as it is, and bring only the components that it chose.
#include <shardwise/shardwise.h>

static_assert(__cplusplus == 201703L);

#if defined(HAS_MPI_AND_CHECKPOINT) != (defined(SHARDWISE_WITH_MPI) && defined(SHARDWISE_WITH_CHECKPOINT)) || \
    defined(SHARDWISE_WITH_GLOO)
#error "the library has other components than those that were asked for"
#endif
