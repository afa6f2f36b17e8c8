// Read between the library and a test's own code, so that -Wshadow and -Wconversion apply to the library alone.
#pragma once

#pragma GCC diagnostic ignored "-Wshadow"
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wfloat-conversion"
