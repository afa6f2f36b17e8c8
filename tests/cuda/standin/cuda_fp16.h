// Stand-in: only the storage of the type.
#pragma once

struct __half {  // NOLINT
  unsigned short bits;
};
