// Spreads a search for the largest elements of rows over the host's cores.
#pragma once

#include <cstdint>

#include "local.hpp"

namespace shardwise::detail {

template <>
struct TopKKernel<Cpu> {
  template <class T>
  static void run(const TopKJob& job, const ExecContext& context) {
    // Each element that is found costs a scan of one block and of the blocks' peaks, so those are kept about as long.
    int block_length = 256;
    while (block_length < most_block_keys && job.length > std::int64_t{block_length} * block_length) block_length *= 2;
    const std::int64_t bytes = job.rows * (job.length * static_cast<int>(sizeof(T)) + job.k * block_length);
    const auto workers = static_cast<int>(smaller<std::int64_t>(workers_for(context.cores, bytes), job.rows));
    const std::int64_t pitch = ceil_div(job.length, block_length) + 32;  // so that workers share no cache line
    const Storage peaks = allocate_on_host(workers * pitch * sizeof(SortKey<T>));
    const auto search = SHARDWISE_DISPATCH(search_rows<T>);
    split_among(workers, job.rows, 1, [&](int worker, std::int64_t begin, std::int64_t end) {
      search(job, begin, end, block_length, static_cast<SortKey<T>*>(peaks.get()) + worker * pitch);
    });
  }
};

}  // namespace shardwise::detail
