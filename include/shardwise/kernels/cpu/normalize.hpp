// RMSNorm and LayerNorm of whole, dense rows on the host, which read each element from memory once.
#pragma once

#include <cstdint>
#include <vector>

#include "../arguments/normalize.hpp"
#include "local.hpp"

namespace shardwise::detail {

template <class T, bool Centres>
void normalize_on_host(const NormalizeJob& job, const Cores& cores) {
  const auto run = SHARDWISE_DISPATCH(normalize_run<T, Centres>);
  split_among(workers_for(cores, 2 * job.rows * job.width * static_cast<int>(sizeof(T))), job.rows, 1,
              [&](int /*worker*/, std::int64_t begin, std::int64_t end) { run(job, begin, end); });
}

/// `d_bias` is written only if `Centres`.
template <class T, class D, bool Centres>
void normalize_backward_on_host(const NormalizeJob& job, float* d_gain, float* d_bias, const Cores& cores) {
  constexpr std::int64_t rows_in_float = 64;  // so that sums in float stay accurate
  const auto run = SHARDWISE_DISPATCH(normalize_backward_run<T, D, Centres>);
  const int workers = workers_for(cores, 3 * job.rows * job.width * static_cast<int>(sizeof(T)));
  const std::int64_t length = (Centres ? 2 : 1) * job.width;
  std::vector<float> parts(workers * length);
  std::vector<double> totals(workers * length);
  split_among(workers, job.rows, rows_in_float, [&](int worker, std::int64_t begin, std::int64_t end) {
    float* part = parts.data() + worker * length;
    double* total = totals.data() + worker * length;
    for (; begin < end; begin += rows_in_float) {
      run(job, begin, smaller(end, begin + rows_in_float), part);
      for (std::int64_t i = 0; i < length; ++i) total[i] += std::exchange(part[i], 0);
    }
  });
  for (std::int64_t i = 0; i < length; ++i) {
    for (int worker = 1; worker < workers; ++worker) totals[i] += totals[worker * length + i];
    (i < job.width ? d_gain[i] : d_bias[i - job.width]) = static_cast<float>(totals[i]);
  }
}

}  // namespace shardwise::detail
