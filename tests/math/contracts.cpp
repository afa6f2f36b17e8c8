// What the tensor math promises about plans, traffic, errors and memory.
#include <sstream>

#include <shardwise/cblas.hpp>

#include "host_rig.hpp"

namespace {

template <class... P>
using V = sw::ViewOn<Square, float, 2, sw::Cpu, P...>;
using Pending = V<sw::Partial<dp>>;
namespace op = sw::detail::op;

static_assert(sw::PlanFor<V<Rows>, sw::Replicate<dp>>::along<dp> == sw::Step::all_gather);
static_assert(sw::PlanFor<V<Rows>, sw::Shard<1, dp>>::along<dp> == sw::Step::all_to_all);
static_assert(sw::PlanFor<Pending, sw::Replicate<dp>>::along<dp> == sw::Step::all_reduce);
static_assert(sw::PlanFor<Pending, Rows>::along<dp> == sw::Step::reduce_scatter);
static_assert(sw::PlanFor<V<Rows>, Rows, sw::Shard<0, tp>>::along<tp> == sw::Step::slice);
static_assert(sw::PlanFor<V<Rows>, Rows, sw::Shard<0, tp>>::along<dp> == sw::Step::none);
static_assert(sw::PlanFor<V<Rows>, sw::Shard<0, tp>, Rows>::along<dp> == sw::Step::all_to_all);
static_assert(sw::NamesSplitAxes<V<Rows>, sw::Replicate<dp>> && !sw::NamesSplitAxes<V<Rows, Columns>, Rows>);

static_assert(sw::LineUp<V<Rows>, V<Columns>> && sw::LineUp<V<Rows>, V<Rows, sw::Shard<0, tp>>> &&
              sw::LineUp<V<Rows>, Floats&, int>);
static_assert(!sw::LineUp<V<Rows>, V<sw::Shard<1, dp>>> && !sw::LineUp<V<Rows>, V<sw::Shard<0, tp>>> &&
              !sw::LineUp<V<Rows>, Pending>);
static_assert(!sw::LineUp<V<Rows>, V<sw::Shard<0, tp>, Rows>> && !sw::LineUp<V<Rows>, V<sw::Ragged<dp>>>);
static_assert(sw::LinearInPartials<op::Add, Pending, Pending> && sw::LinearInPartials<op::Multiply, float, Pending>);
static_assert(!sw::LinearInPartials<op::Add, Pending, float> &&
              !sw::LinearInPartials<op::Add, Pending, V<sw::Partial<dp, sw::Avg>>>);
static_assert(!sw::LinearInPartials<op::Multiply, Pending, Pending> &&
              !sw::LinearInPartials<op::Divide, float, Pending>);
static_assert(sw::LinearInPartials<op::Multiply, Pending, V<sw::Partial<tp>>>);
static_assert(!sw::LinearInPartials<op::Multiply, Pending, V<sw::Partial<tp, sw::Avg>>> &&
              !sw::LinearInPartials<op::Multiply, Pending, V<sw::Partial<dp>, sw::Partial<tp>>> &&
              !sw::LinearInPartials<op::Divide, Pending, V<sw::Partial<tp>>>);
static_assert(!sw::LinearInPartials<op::Exp, Pending> &&
              !sw::LinearInPartials<op::Negate, V<sw::Partial<dp, sw::Max>>>);
static_assert(!sw::OnOneDevice<V<>, sw::ViewOn<Square, float, 2, sw::Cuda>> &&
              !sw::OnOneMesh<V<>, sw::ViewOn<Line, float, 2, sw::Cpu>>);
static_assert(sw::AssignableFrom<V<Rows>, V<>> && !sw::AssignableFrom<V<>, V<Rows>> &&
              !sw::AssignableFrom<Pending, float>);
static_assert(sw::Multipliable<V<Rows>, V<Columns>> && sw::Multipliable<V<Columns>, V<sw::Shard<0, tp>>>);
static_assert(!sw::Multipliable<V<Rows>, V<sw::Shard<1, dp>>> && !sw::Multipliable<V<Columns>, V<Rows>> &&
              !sw::Multipliable<Pending, Pending>);
static_assert(sw::Readable<V<>> && !sw::Readable<Pending> && !sw::Readable<V<Rows>>);

}  // namespace

TEST_CASE("the norm waits for a pending sum") {
  on_line(2, [](const Line& mesh) {
    Floats terms = by_rank(mesh.rank(), {Floats{1, 3}, Floats{2, 1}});
    const auto g = sw::view<sw::Partial<dp>>(mesh, terms, sw::shape(2));
    CHECK(sw::grad_norm(mesh, g) == 5);
    terms[0] = terms[1] = by_rank(mesh.rank(), {1.0F, -1.0F});
    CHECK(sw::grad_norm(mesh, g) == 0);
    terms[1] = INFINITY * terms[1];
    CHECK_FALSE(sw::clip_grad_norm(mesh, 1.0F, g).finite);

    Floats lazy = mesh.rank() == 0 ? Floats{} : Floats{3, 4};
    sw::GradSet grads{mesh};
    grads.add("unused on rank 0", [&] { return sw::view<sw::Partial<dp>>(mesh, lazy, sw::shape(2)); });
    CHECK(sw::grad_norm(mesh, grads) == 5);
    check_error([&] { sw::clip_grad_value(mesh, 1, grads); }, {"is Partial"});
    Floats other(2);
    const auto second = sw::view<sw::Partial<dp>>(mesh, mesh.rank() == 0 ? terms : other, sw::shape(2));
    check_error([&] { sw::all_reduce(mesh, std::vector{g, second}); }, {"same ones in the same order"});
  });
}

TEST_CASE("a scalar is added once, and an uneven mean is right") {
  on_line(2, [](const Line& mesh) {
    auto digits = sw::zeros<float, Rows>(mesh, sw::shape(10));
    std::iota(digits.data(), digits.data() + 5, 5 * mesh.rank());
    CHECK(sw::sum(mesh, digits) + 10 == 55);
    auto pending = sw::sum<0>(digits);
    CHECK(sw::item(sw::eval(sw::all_reduce(mesh, pending) + 10)) == 55);
    auto grid = sw::zeros<float, Rows>(mesh, sw::shape(3, 4));
    std::iota(grid.data(), grid.data() + grid.local_size(), 8 * mesh.rank());
    CHECK(sw::mean(mesh, grid) == 5.5);
    CHECK(sw::mean(mesh, sw::mean<0>(grid)) == doctest::Approx(5.5));
    CHECK(sw::dot(mesh, grid, Floats{0, 0, 0, 1}) == 21);
  });
}

TEST_CASE("16-bit sums accumulate wider, and max keeps NaN") {
  on_line(4, [](const Line& mesh) {
    std::vector terms(50, sw::bf16{by_rank(mesh.rank(), {256.0F, 1.0F, 0.5F, 0.5F})});
    CHECK(sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, terms)).data()[49] == 258);
    Floats values(64, 1);
    for (int i = mesh.rank(); i < 64; i += 4) values[i] = std::nanf("");
    CHECK(sw::count_non_finite(mesh, sw::all_reduce(mesh, sw::view<sw::Partial<dp, sw::Max>>(mesh, values))) == 64);
  });
}

TEST_CASE("a rank receives only what it lacks, in messages within the limit") {
  on_ranks(4, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({4}, backend);
    const auto received = [&](const auto& call) {
      std::ignore = backend.take_traffic();
      call();
      return (backend.take_traffic().bytes_received - 3 * sizeof(sw::detail::Record)) / sizeof(float);
    };
    const auto rows = sw::zeros<float, Rows>(mesh, sw::shape(64, 64));
    auto pending = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(64, 64));
    CHECK(received([&] { std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, rows); }) == 3 * 1024);
    CHECK(received([&] { std::ignore = sw::redistribute<sw::Shard<1, dp>>(mesh, rows); }) == 3 * 256);
    CHECK(received([&] { std::ignore = sw::redistribute<Rows>(mesh, pending); }) == 3 * 1024);
    CHECK(received([&] { sw::all_reduce(mesh, pending); }) == 6 * 1024);
    CHECK(received([&] { std::ignore = sw::redistribute<Rows>(mesh, sw::zeros<float>(mesh, sw::shape(8))); }) == 0);
    CHECK(received([&] { std::ignore = sw::cross_entropy(mesh, sw::transpose(rows), std::vector<int>(64)); }) ==
          3 * 6 * 16 + 3 * sizeof(sw::detail::Record) / sizeof(float));  // and a record for the mean loss

    std::vector<decltype(pending)> bucket;
    bucket.reserve(100);
    for (int i = 0; i < 100; ++i) bucket.push_back(sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(8, 8)));
    sw::reduce_scatter<Rows>(mesh, bucket);
    const Traffic traffic = backend.take_traffic();
    CHECK(traffic.exchanges + traffic.native_calls == 1);
    mesh.set_scratch_limit(4000);
    sw::all_reduce(mesh, pending);
    CHECK(backend.take_traffic().largest_message <= 4000 / 8);
    std::ostringstream plan;
    plan << sw::PlanFor<V<Rows>, sw::Replicate<dp>, Columns>{};
    CHECK(plan.str() == "dp: all-gather, tp: slice");
  });
}

TEST_CASE("ranks that differ fail together, before bulk data moves") {
  on_line(2, [](Line mesh) {
    auto mine = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(4, 2 + mesh.rank()));
    auto same = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(4, 2));
    auto table = sw::zeros<float, Rows>(mesh, sw::shape(6, 2));
    check_error([&] { sw::all_reduce(mesh, mine); }, {"f32[4, 2]", "f32[4, 3]"});
    check_error([&] { std::ignore = sw::sum(mesh, mine); }, {"f32[4, 3]"});
    check_error([&] { sw::redistribute_into(mesh, table, same); }, {"should have the shape of f32[4, 2]"});
    check_error([&] { sw::redistribute_into(mesh, sw::view(mesh, same.elements(), sw::shape(4, 2)), same); },
                {"overlaps"});
    check_error([&] { std::ignore = sw::gather(mesh, mesh.rank(), same); }, {"root = 0", "root = 1"});
    check_error([&] { std::ignore = sw::gather(mesh, 2, same); }, {"the root must be"});
    check_error([&] { sw::scatter_into(mesh, 1, table, Floats(11)); }, {"rank 1", "should have 12 elements"});
    check_error(
        [&] { mesh.rank() == 0 ? std::ignore = sw::grad_norm(mesh, table) : std::ignore = sw::sum(mesh, table); },
        {"grad_norm(", "sum("});
    check_error([&] { std::ignore = sw::embedding(mesh, table, std::vector{0, 5 + mesh.rank()}, 2); },
                {"rank 1: token 1 is 6", "0 to 5"});
    check_error([&] { std::ignore = sw::cross_entropy(mesh, table, std::vector{0, 1, -mesh.rank()}); },
                {"token 2 is -1"});
    check_error([&] { std::ignore = sw::cross_entropy(mesh, table, std::vector{0}); }, {"should pass 3"});
    check_error([&] { std::ignore = sw::max(mesh, Floats{}); }, {"no elements"});
    mesh.set_scratch_limit(1000 + mesh.rank());
    check_error([&] { sw::all_reduce(mesh, same); }, {"scratch limit = 1001"});
  });
}

TEST_CASE("local operations name what does not fit, and write nothing") {
  on_line(2, [](const Line& mesh) {
    auto square = sw::zeros<float>(mesh, sw::shape(3, 3));
    auto rows = sw::zeros<float, Rows>(mesh, sw::shape(3, 2));
    sw::assign(square, Floats{1, 2, 3});
    check_error([&] { square += sw::transpose(square); }, {"overlaps"});
    check_error([&] { square += Floats{1, 2}; }, {"should have extent 3"});
    check_error([&] { sw::slice<0>(square, 0, 1) += sw::eval(square); }, {"larger than the target"});
    check_error([&] { rows += sw::zeros<float, Rows>(mesh, sw::shape(1, 2)); }, {"cannot be broadcast"});
    check_error([&] { std::ignore = sw::eval(sw::unflatten<0>(sw::flatten(rows), 2)); }, {"middle of a part"});
    check_error([&] { std::ignore = sw::eval(sw::flatten(sw::transpose(square))); }, {"strides"});
    check_error([&] { std::ignore = sw::eval(sw::slice<1>(rows, 1, 3)); }, {"out of range"});
    check_error([&] { std::ignore = sw::matmul(rows, square); }, {"columns of f32[3, 2]"});
    check_error([&] { sw::matmul_into(sw::Cblas{}, square, square, square); }, {"overlaps"});
    CHECK(sw::sum(mesh, square) == 18);
    sw::slice<1>(square, 0, 1) += sw::slice<1>(square, 2, 3);  // other columns are other elements
    CHECK(sw::sum(mesh, square) == 27);
  });
}

TEST_CASE("operations stay within a stage, and keep ragged axes") {
  on_ranks(4, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp, sw::Stages<pp>>({2, 2}, backend);
    Floats values(2 + mesh.coord(pp{}), static_cast<float>(mesh.rank()));
    const auto pending = sw::view<sw::Partial<dp>>(mesh, values);
    if (mesh.coord(pp{}) == 0) CHECK(sw::all_reduce(mesh, pending).data()[1] == 2);
    if (mesh.coord(pp{}) == 1) {
      CHECK(sw::sum(mesh, pending) == 12);
      check_error([&] { std::ignore = sw::sum(mesh, Floats(mesh.rank())); }, {"rank 1: ", "rank 3: "});
    }
    auto flat = sw::make_mesh<dp, tp>({2, 2}, backend);
    Floats batch(1 + flat.coord(dp{}), 1);
    CHECK(sw::sum(flat, sw::all_reduce(flat, sw::view<sw::Ragged<dp>, sw::Partial<tp>>(flat, batch))) == 6);
  });
}

TEST_CASE("views of the same memory stay tied, and a stage outside the tie does nothing") {
  on_ranks(3, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({3, 1}, backend);
    Floats values = mesh.rank() == 1 ? Floats{} : Floats{3, 4};
    const auto tied = sw::view<sw::Tied<pp>, sw::Partial<dp>>(mesh, values, sw::shape(1, 2), {.stages = {0, 2}});
    const auto reduced = sw::all_reduce(mesh, tied);
    CHECK(sw::grad_norm(mesh, sw::flatten(sw::transpose(reduced))) == 5);
    reduced *= 2;
    CHECK(sw::grad_norm(mesh, tied) == 10);
    sw::zero(tied);
    CHECK(sw::grad_norm(mesh, tied) == 0);
  });
}

TEST_CASE("reduce_scatter may name Replicate, and softmax may have nothing on a rank") {
  on_square(2, 2, [](const Square& mesh) {
    Floats values{1.5, 2};
    const auto part = sw::reduce_scatter<Rows, sw::Replicate<tp>>(mesh, sw::view<sw::Partial<dp>>(mesh, values));
    CHECK(sw::grad_norm(mesh, part) == 5);
    Floats some(mesh.coord(dp{}) == 0 ? 2 : 0);
    CHECK(sw::sum(mesh, sw::softmax<0>(mesh, sw::view<sw::Ragged<dp>>(mesh, some))) == 1);
  });
}

TEST_CASE("large operands are split among threads, and the into forms then allocate nothing") {
  sw::run_ranks(2, [](const sw::Threads& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    mesh.set_threads(3);
    auto rows = sw::zeros<sw::bf16, Rows>(mesh, sw::shape(1001, 513));
    auto columns = sw::zeros<sw::bf16, sw::Shard<1, dp>>(mesh, sw::shape(1001, 513));
    auto weight = sw::zeros<sw::bf16>(mesh, sw::shape(513, 2));
    auto out = sw::zeros<sw::bf16, Rows>(mesh, sw::shape(1001, 2));
    sw::Cblas blas;
    std::size_t allocations = 0;
    for (int step = 0; step < 2; ++step) {
      const std::size_t before = allocation_count();
      rows += 1;
      sw::redistribute_into(mesh, columns, rows);
      sw::matmul_into(blas, out, rows, weight);
      allocations = allocation_count() - before;
    }
    CHECK(allocations == 0);
    CHECK(sw::sum(mesh, columns) == 2 * 1001 * 513);
    auto copy = sw::zeros_like(rows);
    sw::redistribute_into(mesh, copy, rows);
    CHECK(sw::sum(mesh, copy) == 2 * 1001 * 513);
    CHECK(sw::sum(mesh, sw::max<0>(columns)) + sw::sum(mesh, sw::min<1>(rows)) == 2 * (513 + 1001));
  });
}

TEST_CASE("a target too large for the cache is filled exactly, however its rows are aligned") {
  on_line(2, [](const Line& mesh) {
    auto whole = sw::zeros<sw::bf16>(mesh, sw::shape(4099, 4101));
    for (std::size_t i = 0; i < whole.local_size(); ++i) whole.data()[i] = sw::bf16::from_bits(i % 30011);
    const auto columns = sw::redistribute<sw::Shard<1, dp>>(mesh, sw::local_block<Rows>(whole));
    const auto again = sw::redistribute<sw::Replicate<dp>>(mesh, columns);
    CHECK(std::memcmp(again.data(), whole.data(), whole.elements().size_bytes()) == 0);
  });
}

TEST_CASE("a product of tensors that are Partial along different axes is Partial along both") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    const Index shape{extent(5), extent(40)};
    const Whole a = Whole::random(shape, seed);
    const Whole b = Whole::random({shape[1]}, seed + 1);
    const Whole product(shape, [&](const Index& at) { return a(at) * b(at); });
    expect(rig, sw::eval(place<float, 2, sw::Partial<dp>>(rig, a) * place<float, 1, sw::Partial<tp>>(rig, b)), product);
    expect(
        rig,
        sw::eval(place<float, 2, sw::Partial<dp, sw::Avg>>(rig, a) * place<float, 1, sw::Partial<tp, sw::Avg>>(rig, b)),
        product);
  });
}

TEST_CASE("a product that Cblas splits among threads is that of one thread") {
  on_line(1, [](const Line& mesh) {
    const auto random = [&](std::int64_t batch, std::int64_t rows, std::int64_t columns) {
      auto stack = sw::zeros<float>(mesh, sw::shape(batch, rows, columns));
      fill_from(data_of(stack), Whole::random({batch, rows, columns}, 1000 * rows + columns));
      return stack;
    };
    sw::Cblas threaded;
    threaded.threads = 3;
    // The sums are exact in any order. Adding to the target shows a part that is computed twice.
    const auto check = [&](const auto& a, const auto& b) {
      auto expected = random(a.shape()[0], a.shape()[1], b.shape()[2]);
      auto found = sw::eval(expected);
      sw::matmul_into(sw::Cblas{}, expected, a, b, {.accumulate = true});
      sw::matmul_into(threaded, found, a, b, {.accumulate = true});
      CHECK(std::ranges::equal(found.elements(), expected.elements()));
    };
    // These have work for three threads, and split the batch, the rows and the columns.
    constexpr std::int64_t k = 101;
    for (const auto& [batch, m, n] : {sw::shape(6, 53, 59), sw::shape(2, 131, 67), sw::shape(2, 67, 131)}) {
      check(random(batch, m, k), random(batch, k, n));
      const auto a = random(batch, k, m);
      const auto b = random(batch, n, k);
      check(sw::transpose(a), sw::transpose(b));
    }

    // The threads' shares end inside the first expert and inside the last, and the third has no rows.
    std::vector<std::int64_t> chosen(400);
    for (std::size_t i = 0; i < chosen.size(); ++i) chosen[i] = i < 150 ? 0 : i < 153 ? 1 : 3;
    using Rows = sw::Shard<0, dp>;
    const auto routing = sw::route_to_experts<dp>(mesh, sw::view<Rows>(mesh, chosen, sw::shape(400, 1)), 4);
    const auto tokens = random(1, 400, k);
    const auto rows = sw::dispatch_rows(mesh, routing, sw::view<Rows>(mesh, tokens.elements(), sw::shape(400, k)));
    auto stack = random(4, k, k);
    auto weights = sw::local_block<Rows>(stack);
    const auto expected = sw::grouped_matmul(sw::Cblas{}, routing, rows, weights);
    const auto product = sw::grouped_matmul(threaded, routing, rows, weights);
    CHECK(std::ranges::equal(product.elements(), expected.elements()));
    auto found = sw::eval(weights);
    sw::grouped_matmul_backward_into(sw::Cblas{}, weights, routing, rows, rows, {.accumulate = true});
    sw::grouped_matmul_backward_into(threaded, found, routing, rows, rows, {.accumulate = true});
    CHECK(std::ranges::equal(found.elements(), stack.elements()));
  });
}
