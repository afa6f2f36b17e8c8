/* The library's version, for C and C++. CMake reads it from here. */
#pragma once

/** The first part of the version. */
#define SHARDWISE_VERSION_MAJOR 0
/** The second part of the version. */
#define SHARDWISE_VERSION_MINOR 1
/** The third part of the version. */
#define SHARDWISE_VERSION_PATCH 0

/** The whole version as one integer that `#if` can compare: 1.2.3 would be 10203. */
#define SHARDWISE_VERSION (SHARDWISE_VERSION_MAJOR * 10000 + SHARDWISE_VERSION_MINOR * 100 + SHARDWISE_VERSION_PATCH)
