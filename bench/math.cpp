// The tensor math on n x n matrices of f32, sharded by rows, beside the bare collective, loop or BLAS call.
#include <gloo/allgather.h>
#include <gloo/allreduce.h>
#include <gloo/alltoall.h>
#include <gloo/math.h>

#include <shardwise/cblas.hpp>

#include "harness.hpp"

namespace {

using Rows = sw::Shard<0, dp>;
using Columns = sw::Shard<1, dp>;

template <class T, class... P>
auto square_noise(std::int64_t n) {
  auto tensor = sw::zeros<T, P...>(world(), sw::shape(n, n));
  std::ranges::copy(noise<T>(tensor.local_size(), 1), tensor.data());
  return tensor;
}

template <class X>
Region region_of(X& tensor) {
  return {tensor.data(), tensor.elements().size_bytes()};
}

struct Matrices {
  std::int64_t n;
  decltype(square_noise<float, Rows>(0)) a = square_noise<float, Rows>(n), b = square_noise<float, Rows>(n),
                                         c = square_noise<float, Rows>(n);
  decltype(square_noise<sw::bf16, Rows>(0)) narrow = square_noise<sw::bf16, Rows>(n),
                                            narrow_too = square_noise<sw::bf16, Rows>(n);
  decltype(square_noise<float, Columns>(0)) columns = square_noise<float, Columns>(n);
  decltype(square_noise<float, sw::Partial<dp>>(0)) pending = square_noise<float, sw::Partial<dp>>(n);
  decltype(square_noise<float>(0)) whole = square_noise<float>(n);
  std::vector<int> tokens = std::vector<int>(n);
  sw::Cblas blas{};
};

/// The back end's own call. Gloo has no reduce-scatter, so there its all-to-all, which moves as much, stands in.
void bare_collective(Matrices& m, sw::Step step) {
  const int local = static_cast<int>(m.a.local_size());
  const int ranks = world().size();
  if (backend_name() == "mpi") {
    if (step == sw::Step::all_gather)
      MPI_Allgather(m.a.data(), local, MPI_FLOAT, m.whole.data(), local, MPI_FLOAT, MPI_COMM_WORLD);
    if (step == sw::Step::all_to_all)
      MPI_Alltoall(m.a.data(), local / ranks, MPI_FLOAT, m.b.data(), local / ranks, MPI_FLOAT, MPI_COMM_WORLD);
    if (step == sw::Step::all_reduce)
      MPI_Allreduce(m.pending.data(), m.whole.data(), local * ranks, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    if (step == sw::Step::reduce_scatter)
      MPI_Reduce_scatter_block(m.pending.data(), m.b.data(), local, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    return;
  }
  const auto call = [&](auto options, auto& in, auto& out, auto collective) {
    options.setInput(in.data(), in.local_size());
    options.setOutput(out.data(), out.local_size());
    collective(options);
  };
  if (step == sw::Step::all_gather) call(gloo::AllgatherOptions(gloo_context()), m.a, m.whole, gloo::allgather);
  if (step == sw::Step::all_to_all) call(gloo::AlltoallOptions(gloo_context()), m.a, m.b, gloo::alltoall);
  if (step == sw::Step::reduce_scatter) call(gloo::AlltoallOptions(gloo_context()), m.pending, m.whole, gloo::alltoall);
  if (step != sw::Step::all_reduce) return;
  call(gloo::AllreduceOptions(gloo_context()), m.pending, m.whole, [](gloo::AllreduceOptions& options) {
    options.setReduceFunction(static_cast<void (*)(void*, const void*, const void*, std::size_t)>(gloo::sum<float>));
    gloo::allreduce(options);
  });
}

class MatrixTable {
 public:
  MatrixTable(std::string name, std::int64_t n)
      : name_(std::move(name)), matrices_(std::make_shared<Matrices>(Matrices{n})) {
    for (std::int64_t i = 0; i < n; ++i) matrices_->tokens[i] = static_cast<int>(i * 7919 % n);
  }

  template <class Call>
  void add(const std::string& row, const char* who, Call call) {
    const std::string side = std::to_string(matrices_->n);
    timings.push_back(
        {name_ + "/" + row + " " + side + " over " + backend_name() + "/" + who, timed(matrices_, std::move(call))});
  }

  /// The last region is written, unless `read_only` covers them all.
  template <class... Members>
  void add_limit(const std::string& row, std::size_t read_only, Members... members) {
    add(row, "limit", [=](Matrices& m) {
      const Region regions[] = {region_of(m.*members)...};
      bare_update(regions, read_only);
    });
  }

  Matrices& inputs() { return *matrices_; }

  std::vector<Timing> timings;

 private:
  std::string name_;
  std::shared_ptr<Matrices> matrices_;
};

template <class To, class Source, class Target>
void add_move(MatrixTable& table, const std::string& row, sw::Step step, Source source, Target target) {
  table.add(row, "ours", [=](Matrices& m) { return sw::redistribute<To>(world(), m.*source); });
  table.add(row, "ours, into", [=](Matrices& m) { sw::redistribute_into(world(), m.*target, m.*source); });
  const auto planned =
      std::make_shared<sw::PlannedMove>(sw::plan(world(), table.inputs().*target, table.inputs().*source));
  table.add(row, "ours, planned", [=](Matrices& /*m*/) {
    planned->start();
    planned->wait();
  });
  if (backend_name() == "threads") return;  // it has no collectives but ours
  table.add(row, "limit", [=](Matrices& m) { bare_collective(m, step); });
}

std::vector<Timing> moves(std::int64_t n) {
  MatrixTable table("redistribute", n);
  add_move<sw::Replicate<dp>>(table, "all-gather", sw::Step::all_gather, &Matrices::a, &Matrices::whole);
  add_move<Columns>(table, "all-to-all", sw::Step::all_to_all, &Matrices::a, &Matrices::columns);
  add_move<sw::Replicate<dp>>(table, "all-reduce", sw::Step::all_reduce, &Matrices::pending, &Matrices::whole);
  add_move<Rows>(table, "reduce-scatter", sw::Step::reduce_scatter, &Matrices::pending, &Matrices::b);
  return table.timings;
}

std::vector<Timing> pointwise(std::int64_t n) {
  MatrixTable table("math", n);
  table.add("add", "ours", [](Matrices& m) { return sw::eval(m.a + m.b); });
  table.add("add", "ours, into", [](Matrices& m) { sw::assign(m.c, m.a + m.b); });
  table.add_limit("add", 2, &Matrices::a, &Matrices::b, &Matrices::c);
  table.add("bf16 add in place", "ours", [](Matrices& m) { m.narrow += m.narrow_too; });
  table.add_limit("bf16 add in place", 1, &Matrices::narrow_too, &Matrices::narrow);
  table.add("a * b + 2 * a", "ours", [](Matrices& m) { return sw::eval(m.a * m.b + 2 * m.a); });
  table.add("gelu", "ours", [](Matrices& m) { return sw::eval(sw::gelu(m.a)); });
  table.add("own function", "ours",
            [](Matrices& m) { sw::assign(m.c, sw::map([](float a, float b) { return a * b + 1; }, m.a, m.b)); });
  table.add_limit("own function", 2, &Matrices::a, &Matrices::b, &Matrices::c);
  table.add("to bf16", "ours", [](Matrices& m) { return sw::cast<sw::bf16>(m.a); });
  table.add("normal fill", "ours", [](Matrices& m) { sw::fill_normal(m.c, 1); });
  return table.timings;
}

std::vector<Timing> reductions(std::int64_t n) {
  MatrixTable table("math", n);
  table.add("sum", "ours", [](Matrices& m) { return sw::sum(world(), m.a); });
  table.add("max", "ours", [](Matrices& m) { return sw::max(world(), m.b); });
  table.add("dot", "ours", [](Matrices& m) { return sw::dot(world(), m.a, m.c); });
  table.add("sum along rows", "ours", [](Matrices& m) { return sw::sum<1>(m.b); });
  table.add("sum along columns", "ours", [](Matrices& m) { return sw::sum<0>(m.a); });
  table.add("variance", "ours", [](Matrices& m) { return sw::variance(world(), m.c); });
  table.add_limit("sum", 1, &Matrices::a);
  table.add_limit("max", 1, &Matrices::b);
  table.add_limit("sum along columns", 1, &Matrices::a);
  table.add_limit("sum along rows", 1, &Matrices::b);
  table.add_limit("dot", 2, &Matrices::a, &Matrices::c);
  table.add("norm of a Partial", "ours", [](Matrices& m) { return sw::grad_norm(world(), m.pending); });
  return table.timings;
}

std::vector<Timing> layers(std::int64_t n) {
  MatrixTable table("math", n);
  table.add("softmax", "ours", [](Matrices& m) { return sw::softmax<1>(world(), m.columns); });
  table.add("cross-entropy", "ours", [](Matrices& m) { return sw::cross_entropy(world(), m.columns, m.tokens); });
  table.add("embedding", "ours", [](Matrices& m) { return sw::embedding(world(), m.a, m.tokens, m.n); });
  return table.timings;
}

std::vector<Timing> matmuls(std::int64_t n) {
  MatrixTable table("math", n);
  table.add("matmul", "ours", [](Matrices& m) { return sw::matmul(m.blas, m.a, m.whole); });
  table.add("matmul", "ours, into", [](Matrices& m) { sw::matmul_into(m.blas, m.c, m.a, m.whole); });
  table.add("matmul", "limit", [](Matrices& m) {
    const int side = static_cast<int>(m.n);
    cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, side / world().size(), side, side, 1, m.a.data(), side,
                m.whole.data(), side, 0, m.c.data(), side);
  });
  return table.timings;
}

[[maybe_unused]] const bool math_registered = [] {
  if (backend_name() == "solo") return false;
  for (const std::int64_t n : {64, 4096}) {
    const std::string side = " " + std::to_string(n);
    add_group("redistribute/moves" + side, [n] { return moves(n); });
    add_group("math/pointwise" + side, [n] { return pointwise(n); });
    add_group("math/reductions" + side, [n] { return reductions(n); });
    add_group("math/layers" + side, [n] { return layers(n); });
    add_group("math/products" + side, [n] { return matmuls(std::min<std::int64_t>(n, 1024)); });
  }
  return true;
}();

}  // namespace
