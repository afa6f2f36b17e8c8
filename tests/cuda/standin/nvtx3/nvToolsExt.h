// Stand-in: counts the ranges.
#pragma once

#include <cuda_runtime.h>

// NOLINTBEGIN(readability-identifier-naming)
inline int nvtxRangePushA(const char* /*name*/) {
  ++standin::counts().ranges;
  return standin::counts().open_ranges++;
}

inline int nvtxRangePop() { return --standin::counts().open_ranges; }
// NOLINTEND(readability-identifier-naming)
