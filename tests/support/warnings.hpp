// Read before a test's own code, so that -Wshadow and -Wconversion apply to the library and not to the test.
#pragma once

#include CHECKED_HEADER

#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wfloat-conversion"
