// Opens each header that users include, and epilogue.inl closes it. Under an older standard the header is left empty,
// so that this error is the only one.
#include "../version.h"

#if defined(__cplusplus) && __cplusplus >= 202002L
#define SHARDWISE_HAS_CXX20
#elif !defined(SHARDWISE_LACKS_CXX20)
#define SHARDWISE_LACKS_CXX20
#error "shardwise: this header needs -std=c++20 or later; from C or older C++, include <shardwise/shardwise.h>."
#endif

// Ranks, dimensions and extents are signed, and they index containers. clang's -Wconversion would warn of each one.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-conversion"
