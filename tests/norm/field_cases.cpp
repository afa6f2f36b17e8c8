// Small inputs on which other trainers' clips have gone wrong. The right answer is due on every rank.
#include <bit>
#include <cmath>
#include <cstring>

#include "../support/ranks.hpp"

namespace {

using S = sw::Shard<0, dp>;
constexpr sw::NormOptions no_eps{.eps = 0};
constexpr sw::NormOptions largest{.p = sw::inf};

}  // namespace

TEST_CASE("a replica counts once, and every copy of it is clipped") {
  on_line(2, [](const Line& mesh) {
    Floats shard{by_rank(mesh.rank(), {3.0F, 4.0F})};
    Floats plain{12};
    auto w = sw::view<S>(mesh, shard, sw::shape(2));
    CHECK(sw::grad_norm(mesh, w, plain) == 13);
    const auto result = sw::clip_grad_norm(mesh, 6.5F, no_eps, w, plain);
    CHECK(result.norm == 13);
    CHECK(result.scale == 0.5);
    CHECK(result.finite);
    CHECK(plain[0] == 6);
    CHECK(shard[0] == by_rank(mesh.rank(), {1.5F, 2.0F}));
  });
}

TEST_CASE("hybrid sharding counts each shard once") {
  on_square(2, 2, [](const Square& mesh) {
    Floats shard{by_rank(mesh.coord(tp{}), {3.0F, 4.0F})};
    CHECK(sw::grad_norm(mesh, sw::view<sw::Shard<0, tp>>(mesh, shard, sw::shape(2))) == 5);
  });
}

TEST_CASE("pipeline stages clip by one norm") {
  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<sw::Stages<pp>>({2}, backend);
    using List = std::vector<Floats>;
    List grads = by_rank(mesh.rank(), {List{{3}, {4}}, List{{12}}});
    CHECK(sw::grad_norm(mesh, largest, grads) == 12);
    CHECK(sw::clip_grad_norm(mesh, 6.5F, no_eps, grads).norm == 13);
    CHECK(grads == by_rank(mesh.rank(), {List{{1.5}, {2}}, List{{6}}}));
  });
}

TEST_CASE("a tied weight counts once, and both copies are clipped") {
  on_ranks(3, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<sw::Stages<pp>>({3}, backend);
    const bool middle = mesh.coord(pp{}) == 1;
    Floats tied = middle ? Floats{} : Floats{3, 4};
    Floats own = middle ? Floats{12} : Floats{};
    auto w = sw::view<sw::Tied<pp>>(mesh, tied, sw::shape(2), {.stages = {0, 2}});
    CHECK(sw::clip_grad_norm(mesh, 6.5F, no_eps, w, own).norm == 13);
    CHECK(tied == (middle ? Floats{} : Floats{1.5, 2}));
    CHECK(own == (middle ? Floats{6} : Floats{}));
    // The stage between need not mention it at all.
    CHECK((middle ? sw::grad_norm(mesh, own) : sw::grad_norm(mesh, w)) == 6.5F);
  });
}

TEST_CASE("experts count as ragged, and are named when passed as plain") {
  on_line(2, [](const Line& mesh) {
    Floats shard{by_rank(mesh.rank(), {3.0F, 4.0F})};
    Floats experts{by_rank(mesh.rank(), {12.0F, 84.0F})};
    auto w = sw::view<S>(mesh, shard, sw::shape(2));
    CHECK(sw::grad_norm(mesh, w, sw::view<sw::Ragged<dp>>(mesh, experts)) == 85);
    sw::GradSet grads{mesh};
    grads.add("w", w);
    grads.add("experts", experts);
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, grads); }, {"\"experts\"", "rank 1", "rank 0"});
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, w, experts); }, {"gradient 1 (plain f32[1])"});
    CHECK(experts[0] == by_rank(mesh.rank(), {12.0F, 84.0F}));
  });
}

TEST_CASE("views of a mesh and of its reshapes go into one norm") {
  on_square(2, 2, [](const Square& mesh) {
    auto flat = sw::reshape<ep>(mesh, {4});
    Floats ones{1};
    Floats twos{2};
    Floats half{by_rank(mesh.coord(dp{}), {2.0F, 4.0F})};
    Floats plain{3};
    CHECK(sw::grad_norm(mesh, sw::view<sw::Shard<0, ep>>(flat, ones, sw::shape(4)),
                        sw::view<S, sw::Shard<1, tp>>(mesh, twos, sw::shape(2, 2)),
                        sw::view<S>(mesh, half, sw::shape(2)), plain) == 7);
  });
}

TEST_CASE("a ZeRO rank reads only the slice that it owns") {
  on_line(2, [](const Line& mesh) {
    Floats buffer = by_rank(mesh.rank(), {Floats{1, 2, 1, 3}, Floats{1, 1, 2, 4}});
    const auto owned = std::span(buffer).subspan(std::size_t{2} * mesh.rank(), 2);
    CHECK(sw::grad_norm(mesh, sw::view<sw::Ragged<dp>>(mesh, owned)) == 5);
  });
}

TEST_CASE("false replicas are an error, even with equal norms") {
  on_line(2, [](const Line& mesh) {
    for (Floats plain :
         {by_rank(mesh.rank(), {Floats{1, 3}, Floats{2, 1}}), by_rank(mesh.rank(), {Floats{3, 4}, Floats{4, 3}})}) {
      const Floats before = plain;
      check_error([&] { sw::clip_grad_norm(mesh, 1.0F, plain); }, {"replicated tensors differ"});
      CHECK(plain == before);
    }
  });
}

TEST_CASE("a rank with no gradients takes part") {
  on_line(2, [](const Line& mesh) {
    Floats values{3, 4};
    std::vector<sw::ViewOn<Line, float, 1, sw::Cpu, sw::Ragged<dp>>> grads;
    CHECK(sw::grad_norm(mesh, grads) == 0);
    if (mesh.rank() == 0) grads.push_back(sw::view<sw::Ragged<dp>>(mesh, values));
    CHECK(sw::grad_norm(mesh, grads) == 5);
    CHECK(sw::grad_norm(mesh, sw::NormOptions{.p = 1}, grads) == 7);
    CHECK(sw::grad_norm(mesh, largest, grads) == 4);
  });
}

TEST_CASE("empty shards may be null") {
  on_line(4, [](const Line& mesh) {
    Floats shard = by_rank(mesh.rank(), {Floats{3}, Floats{-4}, Floats{}, Floats{}});
    auto w = sw::view<S>(mesh, shard, sw::shape(2));
    CHECK(sw::grad_norm(mesh, w) == 5);
    CHECK(sw::grad_norm(mesh, largest, w) == 4);
  });
}

TEST_CASE("padding is neither read nor written") {
  on_line(4, [](const Line& mesh) {
    const float pad = std::nanf("1");
    Floats shard = by_rank(mesh.rank(), {Floats{1, 2}, Floats{2, 4}, Floats{12, pad}, Floats{pad, pad}});
    const Floats expected = by_rank(mesh.rank(), {Floats{0.5, 1}, Floats{1, 2}, Floats{6, pad}, Floats{pad, pad}});
    CHECK(sw::clip_grad_norm(mesh, 6.5F, no_eps, sw::view<S>(mesh, shard, sw::shape(5), {.padded = true})).norm == 13);
    for (int i = 0; i < 2; ++i)
      CHECK(std::bit_cast<std::uint32_t>(shard[i]) == std::bit_cast<std::uint32_t>(expected[i]));
  });
}

TEST_CASE("f16 gradients may have a norm past f16's range") {
  on_line(2, [](const Line& mesh) {
    std::vector shard{sw::f16{by_rank(mesh.rank(), {48000.0F, 64000.0F})}};
    CHECK(sw::grad_norm(mesh, sw::view<S>(mesh, shard, sw::shape(2))) == 80000);
  });
}

TEST_CASE("the order of summation does not matter") {
  on_line(2, [](const Line& mesh) {
    Floats whole{4096, 1, 1, 1, 1};
    for (std::size_t cut = 0; cut <= whole.size(); ++cut) {
      const auto mine = mesh.rank() == 0 ? std::span(whole).first(cut) : std::span(whole).subspan(cut);
      CHECK(std::bit_cast<std::uint32_t>(sw::grad_norm(mesh, sw::view<sw::Ragged<dp>>(mesh, mine))) == 0x45800001);
    }
  });
}

TEST_CASE("a long sum does not saturate") {
  Floats values(64, 4096);
  values.resize(64 + (1 << 20), 1);
  on_line(2, [&](const Line& mesh) { CHECK(sw::grad_norm(mesh, values) == 32783.996F); });
}

TEST_CASE("there is no false overflow or underflow") {
  on_line(2, [](const Line& mesh) {
    Floats shard{by_rank(mesh.rank(), {3e20F, 4e20F})};
    auto w = sw::view<S>(mesh, shard, sw::shape(2));
    CHECK(sw::clip_grad_norm(mesh, 1.0F, no_eps, w).norm ==
          static_cast<float>(std::hypot(double{3e20F}, double{4e20F})));
    CHECK(shard[0] == doctest::Approx(by_rank(mesh.rank(), {0.6, 0.8})).epsilon(1e-7));
    shard[0] = by_rank(mesh.rank(), {3e-30F, 4e-30F});
    CHECK(sw::grad_norm(mesh, w) == 5e-30F);
  });
}

TEST_CASE("NaN and infinity are seen on any rank, in any lane and in the tail, for every p") {
  on_line(2, [](const Line& mesh) {
    for (const double p : {sw::inf, 1.0, 2.0, 3.0, 0.5}) {
      for (int at = 0; at < 2 * 67; ++at) {
        Floats values(67, 2);
        const bool nan = at % 3 != 0;
        if (at / 67 == mesh.rank()) values[at % 67] = nan ? std::nanf("") : -INFINITY;
        const Floats before = values;
        const auto result = at % 2 == 0
                                ? sw::clip_grad_norm(mesh, 1.0F, {.p = p}, values)
                                : sw::clip_grad_norm(mesh, 1.0F, {.p = p}, sw::view<S>(mesh, values, sw::shape(134)));
        CHECK(!result.finite);
        CHECK(result.scale == 1);
        CHECK((nan ? std::isnan(result.norm) : result.norm == INFINITY));
        CHECK(std::memcmp(values.data(), before.data(), values.size() * sizeof(float)) == 0);
      }
    }
  });
}

TEST_CASE("other orders work, and impossible options are errors") {
  on_line(2, [](const Line& mesh) {
    Floats shard = by_rank(mesh.rank(), {Floats{3, -4}, Floats{5}});
    auto w = sw::view<S>(mesh, shard, sw::shape(3));
    CHECK(sw::grad_norm(mesh, {.p = 1}, w) == 12);
    CHECK(sw::grad_norm(mesh, {.p = 3}, w) == 6);
    CHECK(sw::grad_norm(mesh, largest, w) == 5);
    for (const double p : {0.0, -1.0, -sw::inf, std::nan("")}) {
      check_error([&] { sw::clip_grad_norm(mesh, 1.0F, {.p = p}, w); }, {"p must be above 0"});
    }
    for (const float limit : {-1.0F, std::nanf("")}) {
      check_error([&] { sw::clip_grad_norm(mesh, limit, w); }, {"max_norm must be 0 or more"});
    }
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, {.eps = -1}, w); }, {"eps", "-1"});
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, {.loss_scale = 0}, w); }, {"loss_scale"});
    CHECK(shard == by_rank(mesh.rank(), {Floats{3, -4}, Floats{5}}));
  });
}

TEST_CASE("all zeros have norm 0 and scale 1") {
  on_line(2, [](const Line& mesh) {
    Floats shard{0};
    for (const float limit : {1.0F, 0.0F}) {
      const auto result = sw::clip_grad_norm(mesh, limit, no_eps, sw::view<S>(mesh, shard, sw::shape(2)));
      CHECK(result.norm == 0);
      CHECK(result.scale == 1);
      CHECK(result.finite);
    }
  });
}

TEST_CASE("the loss scale is divided out before the clip") {
  on_line(2, [](const Line& mesh) {
    Floats shard{by_rank(mesh.rank(), {3072.0F, 4096.0F})};
    auto w = sw::view<S>(mesh, shard, sw::shape(2));
    CHECK(sw::clip_scale(mesh, 10.0F, {.loss_scale = 1024}, w).scale == 1.0 / 1024);
    CHECK(sw::clip_grad_norm(mesh, 2.5F, {.eps = 0, .loss_scale = 1024}, w).norm == 5);
    CHECK(shard[0] == by_rank(mesh.rank(), {1.5F, 2.0F}));
  });
}

TEST_CASE("22,500 tensors take one collective, of the size that one tensor takes") {
  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    std::vector<Floats> buffers(22500, Floats(2, 0.5));
    std::vector<sw::ViewOn<Line, float, 1, sw::Cpu, S>> views;
    views.reserve(buffers.size());
    for (Floats& buffer : buffers) views.push_back(sw::view<S>(mesh, buffer, sw::shape(4)));
    std::ignore = backend.take_traffic();
    CHECK(sw::grad_norm(mesh, views[0]) == 1);
    const Traffic one = backend.take_traffic();
    CHECK(sw::grad_norm(mesh, views) == 150);
    const Traffic all = backend.take_traffic();
    CHECK(all.collectives == 1);
    CHECK(all.exchanges == 0);
    CHECK(all.bytes_received == one.bytes_received);
  });
}
