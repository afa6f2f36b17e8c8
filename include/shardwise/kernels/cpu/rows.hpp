// Copies and sums of indexed rows on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../arguments/rows.hpp"
#include "local.hpp"

namespace shardwise::detail {

template <>
struct RowKernels<Cpu> {
  template <class T>
  static void copy(const RowJob& job, const ExecContext& context) {
    const std::size_t bytes = job.width * sizeof(T);
    const bool dense = job.to.column_stride == 1 && job.from.column_stride == 1;
    for_each_row(job, 2 * sizeof(T), context, [&](std::int64_t outer, std::int64_t row) {
      static constexpr std::uint64_t zero = 0;
      auto* to = reinterpret_cast<std::byte*>(job.target<T>(outer, row, 0));
      if (job.sources[row] < 0 && dense) return static_cast<void>(std::memset(to, 0, bytes));
      if (job.sources[row] < 0)
        return copy_elements(to, job.to.column_stride, reinterpret_cast<const std::byte*>(&zero), 0, job.width,
                             sizeof(T));
      const auto* from = reinterpret_cast<const std::byte*>(job.term<T>(outer, row, 0));
      if (job.width == 1) return static_cast<void>(std::memcpy(to, from, sizeof(T)));
      copy_elements(to, job.to.column_stride, from, job.from.column_stride, job.width, sizeof(T));
    });
  }

  template <class T, class Out>
  static void sum(const RowJob& job, const ExecContext& context) {
    using C = ComputeType<T, Out>;
    using V = scalar::VectorOf<C>;
    const auto sum_row = SHARDWISE_DISPATCH(sum_row_run<T, Out>);
    const bool dense = job.to.column_stride == 1 && job.from.column_stride == 1;
    const auto* factors = static_cast<const C*>(job.factors);
    for_each_row(job, sizeof(T) + 2 * sizeof(Out), context, [&](std::int64_t outer, std::int64_t row) {
      for (std::int64_t column = dense ? sum_row(job, outer, row) : 0; column < job.width; ++column) {
        Out* out = job.target<Out>(outer, row, column);
        V total = job.accumulate ? scalar::load_as<V>(out) : V{};
        for (std::int64_t j = job.first_term(row); j < job.first_term(row + 1); ++j) {
          const V term = scalar::load_as<V>(job.term<T>(outer, j, column));
          total = scalar::opaque(total + scalar::rounded_product(term, V{factors != nullptr ? factors[j] : 1}));
        }
        scalar::store_as(out, total);
      }
    });
  }

 private:
  template <class Work>
  static void for_each_row(const RowJob& job, std::int64_t bytes_per_column, const ExecContext& context,
                           const Work& work) {
    const std::int64_t rows = job.outer * job.count;
    if (rows == 0 || job.width == 0) return;
    split_among(workers_for(context.cores, rows * job.width * bytes_per_column), rows, 1,
                [&](int /*worker*/, std::int64_t begin, std::int64_t end) {
                  for (std::int64_t outer = begin / job.count, row = begin % job.count; begin < end; ++begin) {
                    work(outer, row);
                    if (++row == job.count) row = 0, ++outer;
                  }
                });
  }
};

}  // namespace shardwise::detail
