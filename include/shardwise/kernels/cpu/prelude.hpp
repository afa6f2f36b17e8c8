// What the kernel sources need, included here because they themselves are included inside a namespace.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "../../core/element.hpp"
#include "../arguments/formula.hpp"
#include "../arguments/message.hpp"
#include "../arguments/rows.hpp"
#include "../arguments/top_k.hpp"
#include "../arguments/update.hpp"
#include "../arguments/value_kind.hpp"
#include "../measure/measurement.hpp"
#include "block_kernels.hpp"

// At -O2, g++ leaves short loops rolled and their accumulators in memory.
#if defined(__CUDA_ARCH__)
#define SHARDWISE_UNROLL
#else
#define SHARDWISE_UNROLL _Pragma("GCC unroll 16")
#endif
