// What RMSNorm and LayerNorm ask of the host's kernels when each row is whole and dense.
#pragma once

#include <cstdint>

namespace shardwise::detail {

/// Strides are in elements, and the output is dense.
struct NormalizeJob {
  /// The width is a multiple of this, which fills whole steps of the widest vectors.
  static constexpr int column_step = 32;

  const void* x = nullptr;
  std::int64_t x_stride = 0;
  std::int64_t rows = 0;
  std::int64_t width = 0;
  const float* gain = nullptr;
  /// One number for each row. The forward pass writes them, and the backward pass reads them. `mean` is null for
  /// RMSNorm.
  float* mean = nullptr;
  float* inverse_spread = nullptr;
  /// The output, or the gradient of `x`.
  void* out = nullptr;

  // Only the forward pass has these.
  const float* bias = nullptr;
  float eps = 0;

  // Only the backward pass has these.
  const void* d_out = nullptr;
  std::int64_t d_out_stride = 0;
};

}  // namespace shardwise::detail
