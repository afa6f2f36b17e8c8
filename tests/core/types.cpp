// Meshes, layouts and views, and the rules as tables.
#include <fstream>
#include <sstream>

#include "../support/ranks.hpp"

namespace {

using Piped = sw::Mesh<sw::Axes<sw::Stages<pp>, dp>, sw::Threads>;

template <class... P>
using Of = sw::LayoutOn<Square, 2, P...>;
template <class... P>
using AsWritten = sw::Layout<sw::Axes<sw::Stages<pp>, dp, tp>, P...>;

static_assert(std::same_as<Of<sw::Shard<1, dp>, sw::Shard<0, tp>>, Of<sw::Shard<0, tp>, sw::Shard<1, dp>>>);
static_assert(!std::same_as<Of<sw::Shard<0, dp>, sw::Shard<0, tp>>, Of<sw::Shard<0, tp>, sw::Shard<0, dp>>>);
static_assert(std::same_as<Of<sw::Ragged<tp>, sw::Partial<dp>>, Of<sw::Partial<dp, sw::Sum>, sw::Ragged<tp>>>);
static_assert(std::same_as<Of<sw::Replicate<dp>, sw::Replicate<tp>>, Of<>>);

static_assert(sw::AxisOf<pp, Piped::axes> && !sw::AxisOf<tp, Piped::axes>);
static_assert(!sw::DistinctAxes<sw::Axes<dp, sw::Stages<dp>>>);
static_assert(!sw::EachAxisOnce<AsWritten<sw::Shard<0, dp>, sw::Replicate<dp>>>);
static_assert(sw::DimsInRange<AsWritten<sw::Shard<1, dp>>, 2> && !sw::DimsInRange<AsWritten<sw::Shard<2, dp>>, 2>);
static_assert(!sw::OnePartialOp<AsWritten<sw::Partial<dp>, sw::Partial<tp, sw::Max>>>);
static_assert(!sw::NoReplicateOnStages<AsWritten<sw::Replicate<pp>>> &&
              !sw::NoSplitOnStages<AsWritten<sw::Shard<0, pp>>>);
static_assert(sw::TiedOnlyOnStages<AsWritten<sw::Tied<pp>>> && !sw::TiedOnlyOnStages<AsWritten<sw::Tied<dp>>>);

using Sharded = sw::ViewOn<Square, float, 2, sw::Cpu, sw::Shard<0, dp>>;
using Owned = sw::TensorOn<Square, float, 2, sw::Cpu>;
static_assert(sw::WritableGradient<Floats&> && sw::WritableGradient<std::span<sw::bf16>> &&
              sw::WritableGradient<const Sharded&>);
static_assert(sw::WritableGradient<std::vector<Sharded>> && sw::WritableGradient<std::tuple<Floats&, Sharded>>);
static_assert(!sw::WritableGradient<Floats> && !sw::WritableGradient<const Floats&> &&
              !sw::WritableGradient<std::vector<Floats>>);
static_assert(sw::WritableGradient<Owned&> && !sw::WritableGradient<Owned> && !sw::WritableGradient<const Owned&>);
static_assert(!sw::WritableGradient<std::tuple<Floats>> && sw::Gradient<std::tuple<Floats>>);
static_assert(!sw::Gradient<std::vector<int>&> && !sw::Gradient<float> && !sw::Gradient<float*>);
static_assert(sw::PlainGradient<Floats&> && !sw::PlainGradient<Sharded> && !sw::PlainGradient<sw::GradSet<Square>&>);
static_assert(!sw::PlainGradient<sw::ViewOn<Piped, float, 1, sw::Cpu>>);

static_assert(sw::Serves<Piped, sw::Cpu> && !sw::Serves<Piped, sw::Cuda>);
static_assert(std::same_as<sw::norm_backend_t<Piped, sw::CudaSpan<float>>, sw::Threads>);

static_assert(sw::bf16{1.5F}.bits == 0x3fc0 && sw::f16{1.5F}.bits == 0x3e00 && static_cast<float>(sw::f16{-2}) == -2);
static_assert(sw::size_of(sw::DType::f32) == 4 && sw::size_of(sw::DType::f16) == 2 && sw::size_of(sw::DType::f64) == 8);
static_assert(sw::name_of(sw::dtype_of<sw::bf16>) == std::string_view("bf16") && sw::detail::dtype_count == 4);
static_assert(sw::bf16::format::underflow == 0x1p-134 && sw::bf16::format::overflow == 0x1.ffp127);
static_assert(sw::f16::format::underflow == 0x1p-25 && sw::f16::format::overflow == 65520);

}  // namespace

TEST_CASE("strides and extents take integers of any type") {
  const auto mesh = sw::make_mesh<dp>({std::size_t{1}}, sw::Solo{});
  Floats buffer(6);
  const unsigned one = 1;
  const std::vector<std::size_t> listed{3, 1};
  const std::vector<std::int64_t> wide{3, 1};
  for (const sw::ViewOptions& options : {sw::ViewOptions{.strides = {buffer.size() / 2, one}},
                                         {.strides = listed},
                                         {.strides = wide},
                                         {.strides = {wide.begin(), wide.end()}}}) {
    CHECK(sw::view(mesh, buffer, sw::shape(2, 2), options).strides() == sw::shape(3, 1));
  }
  CHECK(sw::view<sw::Shard<0, dp>>(mesh, buffer, sw::shape(6), {.extents = {buffer.size()}}).local_size() == 6);
}

TEST_CASE("the last axis varies fastest") {
  on_square(2, 2, [](const Square& mesh) {
    CHECK(mesh.rank() == 2 * mesh.coord(dp{}) + mesh.coord(tp{}));
    CHECK(mesh.size() == 4);
    CHECK(mesh.size(dp{}) == 2);
    CHECK(sw::reshape<ep>(mesh, {std::size_t{4}}).coord(ep{}) == mesh.rank());
    check_error([&] { sw::reshape<ep>(mesh, {3}); }, {"[3]", "4"});
  });
}

TEST_CASE("a mesh's extents must fit its ranks, and agree between them") {
  on_ranks(2, [](const TestBackend& backend) {
    check_error([&] { sw::make_mesh<dp, tp>({2, 2}, backend); }, {"[2, 2]", "which is 2"});
    check_error([&] { sw::make_mesh<dp, tp>({-1, -2}, backend); }, {"positive"});
    check_error([&] { sw::make_mesh<dp, tp>({INT64_MAX, INT64_MAX}, backend); }, {"multiply"});
    check_error([&] { sw::make_mesh<dp, tp>({1 + backend.rank(), 2 - backend.rank()}, backend); },
                {"rank 0: extents [1, 2]", "rank 1: extents [2, 1]"});
  });
}

TEST_CASE("reshape keeps the stages, wherever their axis stands") {
  sw::run_ranks(12, [](const sw::Threads& backend) {
    auto mesh = sw::make_mesh<dp, sw::Stages<pp>, tp>({2, 3, 2}, backend);
    auto implicit = sw::reshape<ep>(mesh, {4});
    auto named = sw::reshape<sw::Stages<pp>, ep>(mesh, {3, 4});
    static_assert(std::same_as<decltype(implicit), decltype(named)>);
    CHECK(mesh.coord(pp{}) == mesh.rank() / 2 % 3);
    CHECK(implicit.coord(pp{}) == mesh.coord(pp{}));
    CHECK(named.coord(pp{}) == mesh.coord(pp{}));
    CHECK(implicit.coord(ep{}) == 2 * mesh.coord(dp{}) + mesh.coord(tp{}));
    Floats one{1};
    Floats stage{static_cast<float>(mesh.coord(pp{}))};
    CHECK(sw::grad_norm(mesh, {.p = 1}, sw::view<sw::Shard<0, ep>>(implicit, one, sw::shape(4)), stage) == 15);
    check_error([&] { sw::reshape<sw::Stages<pp>, ep>(mesh, {2, 6}); }, {"keeps the mesh's 3 stages"});
  });
}

TEST_CASE("shards are pieces of ceil(n / k), and nest in the order written") {
  on_square(2, 2, [](const Square& mesh) {
    const auto flat = sw::zeros<float, sw::Shard<0, ep>>(sw::reshape<ep>(mesh, {4}), sw::shape(5));
    CHECK(flat.local_size() == by_rank(mesh.rank(), {2, 2, 1, 0}));
    const auto nested = sw::zeros<float, sw::Shard<0, tp>, sw::Shard<0, dp>>(mesh, sw::shape(5));
    CHECK(nested.local_size() == by_rank(mesh.rank(), {2, 1, 1, 1}));
    CHECK(nested.local_offset()[0] == by_rank(mesh.rank(), {0, 3, 2, 4}));
    check_error([&] { std::ignore = sw::zeros<float>(mesh, sw::shape(-1)); }, {"negative extent"});
  });
}

TEST_CASE("layouts and views print readably") {
  on_square(1, 2, [](const Square& mesh) {
    std::ostringstream out;
    out << Of<sw::Partial<dp, sw::Avg>, sw::Shard<1, tp>>{} << ' '
        << sw::zeros<sw::bf16, sw::Shard<1, tp>>(mesh, sw::shape(4, 6));
    CHECK(out.str() == "{Shard<1, tp>, Partial<dp, Avg>} bf16[4, 6] {Shard<1, tp>} on cpu, local block [4, 3]");
  });
}

TEST_CASE("a rank takes no more than its share of the cores") {
  using Claim = sw::detail::CoreClaim;
  const std::vector<Claim> claims{{1, 10, 16, 32}, {1, 10, 16, 32}, {1, 11, 4, 32}, {2, 10, 16, 32}, {1, 12, 32, 32}};
  const int shares[] = {8, 8, 4, 16, 8};
  for (std::size_t i = 0; i < claims.size(); ++i) CHECK(sw::detail::share_of_cores(claims[i], claims) == shares[i]);
  CHECK(sw::detail::workers_for({.chosen = 8}, 100000) == 1);
  CHECK(sw::detail::workers_for({.share = 1}, 1 << 30) == 1);
}

TEST_CASE("ranks divide the tightest quota of their cgroups") {
  const TemporaryDirectory mount;
  const auto write = [&](const char* name, const char* content) {
    std::filesystem::create_directories((mount.path / name).parent_path());
    std::ofstream(mount.path / name) << content;
  };
  const auto quota_of = [&](const char* cgroups) {
    write("list", cgroups);
    return sw::detail::read_cpu_quota((mount.path / "list").c_str(), mount.path.c_str());
  };
  write("job/cpu.max", "650000 100000\n");
  write("job/task/cpu.max", "max 100000\n");
  write("cpu/cpu.cfs_quota_us", "50000\n");
  write("cpu/cpu.cfs_period_us", "100000\n");
  CHECK(quota_of("3:cpuset:/\n0::/\n").cores == INT32_MAX);
  CHECK(quota_of("2:cpu,cpuacct:/outside/the/container\n").cores == 1);
  const std::vector<sw::detail::CoreClaim> claims(2, {1, 10, 32, 32, quota_of("0::/job/task\n")});
  CHECK(sw::detail::share_of_cores(claims[0], claims) == 3);
}
