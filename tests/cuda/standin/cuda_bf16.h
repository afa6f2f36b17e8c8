// Stand-in: only the storage of the type.
#pragma once

struct __nv_bfloat16 {  // NOLINT
  unsigned short bits;
};
