// Run-time layouts, and the DLPack and mdspan adapters.
#include <dlpack/dlpack.h>

#include <mdspan>
#include <shardwise/dlpack.hpp>
#include <shardwise/mdspan.hpp>

#include "../support/ranks.hpp"

#if __has_include(<cuda/std/mdspan>)
#include <cuda/std/mdspan>
#endif

namespace {

using Place = sw::AnyPlacement;

/// The layout of DLPack 1.0's versioned tensor, which older headers lack.
struct Versioned {
  struct {
    std::uint32_t major, minor;
  } version;
  void* manager_ctx;
  void (*deleter)(Versioned*);
  std::uint64_t flags;
  DLTensor dl_tensor;
};

}  // namespace

TEST_CASE("type and layout, ties too, may come from a config") {
  on_ranks(4, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({2, 2}, backend);
    std::vector tied{sw::f16{by_rank(mesh.coord(dp{}), {3.0F, 4.0F})}};
    std::vector<double> terms{mesh.coord(pp{}) == 0 ? 6.0 : 0.0};
    sw::GradSet grads{mesh};
    grads.add("tied", sw::any_view(mesh, {tied.data(), 1, sw::DType::f16},
                                   {{2}, {{Place::tied, "pp"}, {Place::shard, "dp"}}, {0, 1}}));
    grads.add("terms", sw::any_view(mesh, {terms.data(), 1, sw::DType::f64}, {.placements = {{Place::partial, "dp"}}}));
    CHECK(sw::clip_grad_norm(mesh, 6.5F, {.eps = 0}, grads).norm == 13);
    CHECK(tied[0] == by_rank(mesh.coord(dp{}), {1.5F, 2.0F}));

    Floats values(4, 1);
    const auto refuses = [&](const sw::AnyLayout& layout, std::string_view why, sw::AnyBuffer buffer = {}) {
      buffer.data = values.data();
      buffer.count = 4;
      check_error([&] { sw::clip_grad_norm(mesh, 0.1F, sw::any_view(mesh, buffer, layout)); }, {why});
    };
    refuses({{8}, {{Place::shard, "tp"}}}, "\"tp\", which is not in the mesh");
    refuses({{8}, {{Place::shard, "dp", 1}}}, "a dimension that it lacks");
    refuses({{8}, {{Place::shard, "dp"}, {Place::ragged, "dp"}}}, "use an axis twice");
    refuses({{4}, {{Place::replicate, "pp"}}}, "replicate over stages");
    refuses({{}, {{Place::shard, "dp"}}}, "needs the whole tensor's shape");
    refuses({std::vector<std::int64_t>(9, 1)}, "has 9 dimensions");
    refuses({}, "no known element type",
            {.dtype = static_cast<sw::DType>(9)});  // NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange)
    refuses({}, "is on CUDA", {.on_cuda = true});
    refuses({}, "is read-only", {.read_only = true});
    CHECK(values == Floats(4, 1));
  });
}

TEST_CASE("DLPack's strides, byte offset, read-only flag, type and device are honoured") {
  on_line(2, [](const Line& mesh) {
    Floats memory{9, 9, 1, 9, 2, 9, 2, 9, 4};
    std::int64_t shape[] = {2, 2};
    std::int64_t strides[] = {2, 4};
    const DLTensor tensor{memory.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 8};
    CHECK(sw::grad_norm(mesh, {.p = 1}, sw::from_dlpack(mesh, tensor, {{2, 4}, {{Place::shard, "dp", 1}}})) == 18);
    Versioned versioned{{1, 0}, nullptr, nullptr, 1, tensor};
    CHECK(sw::grad_norm(mesh, sw::from_dlpack(mesh, versioned)) == 5);
    const auto refuses = [&](const sw::AnyView& view, std::string_view why) {
      check_error([&] { sw::clip_grad_norm(mesh, 1.0F, view); }, {why});
    };
    refuses(sw::from_dlpack(mesh, versioned), "read-only");
    refuses(sw::from_dlpack(mesh, tensor, {{2, 4}, {{Place::shard, "dp", 0}}}), "local block [1, 4], but has [2, 2]");
    versioned.flags = 2;
    refuses(sw::from_dlpack(mesh, versioned), "read-only");
    versioned.version.major = 2;
    refuses(sw::from_dlpack(mesh, versioned), "major version 2");
    DLManagedTensor managed{tensor, nullptr, nullptr};
    sw::clip_grad_norm(mesh, 2.5F, {.eps = 0}, sw::from_dlpack(mesh, managed));
    CHECK(memory == Floats{9, 9, 0.5, 9, 1, 9, 1, 9, 2});
    managed.dl_tensor.dtype.code = kDLInt;
    refuses(sw::from_dlpack(mesh, managed), "type code 0");
    managed = {tensor, nullptr, nullptr};
    managed.dl_tensor.device.device_type = kDLMetal;
    refuses(sw::from_dlpack(mesh, managed), "neither the host nor CUDA");
    strides[0] = -2;
    refuses(sw::from_dlpack(mesh, tensor), "must be positive");
  });
}

TEST_CASE("a std::mdspan with gaps is clipped in place") {
  on_line(1, [](const Line& mesh) {
    Floats memory{6, -1, 8, -1};
    const std::layout_stride::mapping layout(std::dextents<int, 1>(2), std::array{2});
    CHECK(sw::clip_grad_norm(mesh, 5, {.eps = 0}, sw::from_mdspan(mesh, std::mdspan(memory.data(), layout))).norm ==
          10);
    CHECK(memory == Floats{3, -1, 4, -1});
  });
}

#if __has_include(<cuda/std/mdspan>)
TEST_CASE("an mdspan of either order is a view") {
  on_line(2, [](const Line& mesh) {
    namespace cs = cuda::std;
    Floats memory{1, 2, 3, 4, 5, 6};
    const cs::mdspan<float, cs::dextents<int, 2>, cs::layout_left> columns(memory.data(), 2, 3);
    const auto w = sw::from_mdspan<sw::Shard<0, dp>>(mesh, columns, sw::shape(4, 3));
    CHECK(sw::sum(mesh, sw::slice<1>(w, 1, 2)) == 14);
    CHECK(sw::grad_norm(mesh, {.p = 1},
                        sw::from_mdspan(mesh, cs::mdspan<const float, cs::extents<int, 3, 2>>(memory.data()))) == 21);
    check_error(
        [&] { sw::clip_grad_norm(mesh, 1.0F, sw::from_mdspan<sw::Shard<0, dp>>(mesh, columns, sw::shape(2, 3))); },
        {"the mdspan is [2, 3]"});
  });
}

namespace {

struct ShiftedAccessor : cuda::std::default_accessor<float> {
  std::size_t shift = 0;
  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): that is the misuse
  float& access(float* data, std::size_t index) const { return data[index + shift]; }
};

}  // namespace

TEST_CASE("an mdspan's accessor must index its pointer") {
  on_line(1, [](const Line& mesh) {
    using Extents = cuda::std::extents<int, 2>;
    using Shifted = cuda::std::mdspan<float, Extents, cuda::std::layout_right, ShiftedAccessor>;
    static_assert(sw::detail::has_default_accessor<cuda::std::mdspan<const float, Extents>>);
    Floats memory{3, 4, 6, 8};
    const auto shifted = [&](std::size_t by) { return sw::from_mdspan(mesh, Shifted(memory.data(), {}, {{}, by})); };
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, shifted(2)); }, {"accessor"});
    CHECK(sw::grad_norm(mesh, shifted(0)) == 5);
  });
}
#else
TEST_CASE("an mdspan of either order is a view (needs libcu++'s mdspan)" * doctest::skip()) {}
#endif
