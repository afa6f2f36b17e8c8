// What the norm and clip promise about aliases, replicas, errors and memory.
#include <array>
#include <cmath>
#include <list>
#include <map>
#include <numeric>
#include <random>
#include <ranges>

#include "../support/ranks.hpp"

namespace {

using S = sw::Shard<0, dp>;
constexpr sw::NormOptions without_eps{.eps = 0};

Floats noise(unsigned seed, std::size_t count, float size = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<float> bell(0, size);
  Floats values(count);
  for (float& value : values) value = bell(random);
  return values;
}

Floats plus(Floats a, const Floats& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

struct TheirHalf {
  std::uint16_t raw;
};

}  // namespace

template <>
struct shardwise::element_traits<TheirHalf> {
  static constexpr DType dtype = DType::f16;
};

TEST_CASE("one call takes any mix of buffers, tensors, lists, tuples and sets") {
  on_line(1, [](const Line& mesh) {
    float array[2] = {1, 1};
    std::array<double, 1> doubles{2};
    std::list<std::vector<sw::bf16>> list{{sw::bf16{2}}, {}};
    std::map<int, Floats> map{{0, {2}}};
    std::vector theirs{TheirHalf{0x4000}};
    auto tensor = sw::zeros<float, S>(mesh, sw::shape(3, 1));
    tensor.data()[2] = 3;
    Floats named{3};
    sw::GradSet set{mesh};
    set.add("named", named);
    const auto result = sw::clip_grad_norm(mesh, 3.0F, without_eps, array, std::tie(doubles, list),
                                           std::views::values(map), theirs, tensor, set);
    CHECK(result.norm == 6);
    CHECK(array[1] == 0.5);
    CHECK(doubles[0] == 1);
    CHECK(list.front()[0] == 1);
    CHECK(map[0][0] == 1);
    CHECK(theirs[0].raw == 0x3c00);
    CHECK(tensor.data()[2] == 1.5);
    CHECK(named[0] == 1.5);
    const auto lazy =
        map | std::views::transform([&](auto& item) { return sw::view<S>(mesh, item.second, sw::shape(1)); });
    CHECK(sw::grad_norm<double>(mesh, lazy, std::as_const(tensor)) == std::sqrt(3.25));
  });
}

TEST_CASE("plain tensors need no mesh") {
  Floats values{3, -4};
  CHECK(sw::grad_norm(values) == 5);
  CHECK(sw::grad_norm(sw::NormOptions{.p = 1}, Floats{3, -4}) == 7);
  const auto result = sw::clip_scale(2.5F, without_eps, std::as_const(values));
  CHECK(result.scale == 0.5);
  CHECK(values[0] == 3);
  sw::scale_grads(result.scale, values);
  CHECK(values == Floats{1.5, -2});
  sw::GradSet set;
  set.add("values", values);
  CHECK(sw::clip_grad_norm(1.25F, without_eps, set).norm == 2.5);
  CHECK(values == Floats{0.75, -1});
  check_error([&] { sw::scale_grads(std::nan(""), values); }, {"must be finite"});
}

TEST_CASE("a set on a mesh is scaled and clamped without it") {
  on_line(2, [](const Line& mesh) {
    Floats shard{by_rank(mesh.rank(), {3.0F, 4.0F})}, plain{12};
    sw::GradSet grads{mesh};
    grads.add("w", sw::view<S>(mesh, shard, sw::shape(2)));
    grads.add("plain", plain);
    sw::scale_grads(sw::clip_scale(mesh, 6.5F, without_eps, grads).scale, grads);
    CHECK(plain[0] == 6);
    sw::clip_grad_value(1, grads);
    CHECK(shard[0] == 1);
    CHECK(plain[0] == 1);
  });
}

TEST_CASE("the scale follows PyTorch's formula, in 24 bits") {
  Floats values{3, 4};
  CHECK(sw::clip_scale(1.0F, values).scale == static_cast<float>(1 / (5 + 1e-6)));
  CHECK(sw::clip_scale(5.0F, values).scale < 1);
  CHECK(sw::clip_scale(sw::inf, values).scale == 1);
  CHECK(sw::clip_scale(0.0F, values).scale == 0);
}

TEST_CASE("a norm past float's range reads as infinity and still clips") {
  Floats values(16, 0x1p127F);
  const auto result = sw::clip_grad_norm(1.0F, without_eps, values);
  CHECK(result.norm == INFINITY);
  CHECK(result.finite);
  CHECK(result.scale == 0x1p-129);
  CHECK(values == Floats(16, 0.25));
}

TEST_CASE("clip_grad_value clamps each type and keeps NaN") {
  on_line(2, [](const Line& mesh) {
    Floats floats{-3, 0.5, INFINITY, std::nanf("")};
    std::vector<sw::bf16> halves(37, sw::bf16{-7});
    std::vector<double> doubles{1e300, -1e-300};
    sw::clip_grad_value(mesh, 2, sw::view<sw::Ragged<dp>>(mesh, floats), halves, doubles);
    CHECK(floats[0] == -2);
    CHECK(floats[1] == 0.5);
    CHECK(floats[2] == 2);
    CHECK(std::isnan(floats[3]));
    CHECK(halves[0] == -2);
    CHECK(halves[36] == -2);
    CHECK(doubles[0] == 2);
    CHECK(doubles[1] == -1e-300);
    check_error([&] { sw::clip_grad_value(mesh, -1, halves); }, {"limit must be 0 or more"});
    sw::clip_grad_value(1, halves);
    CHECK(halves[5] == -1);
  });
}

TEST_CASE("the same elements listed twice count and are scaled once") {
  on_line(2, [](const Line& mesh) {
    Floats values{1, 2, 2, 4, 0, 0};
    auto transposed = sw::view(mesh, values, sw::shape(3, 2), {.strides = {1, 3}});
    CHECK(sw::clip_grad_norm(mesh, 2.5F, without_eps, values, transposed, values).norm == 5);
    CHECK(values == Floats{0.5, 1, 1, 2, 0, 0});
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, values, sw::view<sw::Ragged<dp>>(mesh, values)); },
                {"placements differ"});
  });
}

TEST_CASE("strided views are an error exactly when they share some elements but not all") {
  on_line(1, [](const Line& mesh) {
    std::mt19937 random(7);
    for (int trial = 0; trial < 3000; ++trial) {
      Floats buffer(400, 1);
      std::vector<sw::ViewOn<Line, float, 2, sw::Cpu>> views;
      std::vector<std::vector<bool>> covers;
      for (auto count = 2 + random() % 2; count > 0; --count) {
        const auto pick = [&](int low, int choices) { return static_cast<int>(low + random() % choices); };
        const int start = pick(0, 14), rows = pick(1, 4), columns = pick(1, 3), step = pick(1, 3),
                  pitch = 4 * pick(2, 3);
        views.push_back(
            sw::view(mesh, std::span(buffer).subspan(start), sw::shape(rows, columns), {.strides = {pitch, step}}));
        auto& cover = covers.emplace_back(buffer.size());
        for (int i = 0; i < rows * columns; ++i) cover[start + i / columns * pitch + i % columns * step] = true;
      }
      bool partial = false;
      Floats expected = buffer;
      for (std::size_t at = 0; at < buffer.size(); ++at) {
        for (const auto& a : covers) {
          if (a[at]) expected[at] = 2;
          for (const auto& b : covers) partial |= a[at] && b[at] && a != b;
        }
      }
      if (partial) check_error([&] { sw::scale_grads(2, views); }, {"overlap"});
      if (!partial) sw::scale_grads(2, views);
      CHECK(buffer == (partial ? Floats(400, 1) : expected));
    }
  });
}

TEST_CASE("a long list in any order is checked for overlap") {
  Floats buffer(4000, 1);
  std::vector<std::span<float>> slices(1000);
  for (std::size_t i = 0; i < 1000; ++i) slices[i] = std::span(buffer).subspan(i * 617 % 1000 * 4, 4);
  CHECK(sw::grad_norm({.p = 1}, slices, slices[5]) == 4000);
  check_error([&] { sw::clip_grad_norm(1.0F, slices, std::span(buffer).subspan(1, 2)); },
              {"gradient 0[0]", "gradient 1", "overlap"});
}

TEST_CASE("copies may differ by up to 5% of their norm, and the first counts") {
  on_line(3, [](const Line& mesh) {
    for (unsigned seed = 0; seed < 20; ++seed) {
      const Floats first = noise(seed, 5000);
      const auto off_by = [&](float share) {
        return mesh.rank() == 2 ? plus(first, noise(seed + 99, 5000, share)) : first;
      };
      CHECK(sw::grad_norm(mesh, off_by(0.045F)) == sw::grad_norm(first));
      check_error([&] { std::ignore = sw::grad_norm(mesh, {.p = seed % 2 == 0 ? 2.0 : 1.0}, off_by(0.055F)); },
                  {"rank 2"});
      CHECK(sw::grad_norm(mesh, {.check_replicas = false}, off_by(1)) == sw::grad_norm(first));
    }
  });
}

TEST_CASE("rounding noise passes in one collective, also where the true gradient is zero") {
  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    Floats weights = plus(noise(1, 4000), noise(mesh.rank(), 4000, 1e-6F));
    Floats key_bias = noise(mesh.rank(), 64, 1e-7F);
    sw::GradSet grads{mesh};
    grads.add("weights", weights);
    grads.add("key bias", key_bias);
    const float first = sw::grad_norm(mesh, grads);
    CHECK(backend.take_traffic().exchanges > 0);  // first use compares tensor by tensor
    CHECK(sw::grad_norm(mesh, grads) == first);
    CHECK(sw::grad_norm(mesh, weights, key_bias) == first);
    const Traffic later = backend.take_traffic();
    CHECK(later.collectives == 2);
    CHECK(later.exchanges == 0);
  });
}

TEST_CASE("a small false replica does not hide among large true ones") {
  on_square(2, 2, [](const Square& mesh) {
    Floats large = noise(mesh.coord(tp{}), 200000);
    Floats gain = noise(1, 16);
    sw::GradSet grads{mesh};
    grads.add("large", sw::view<sw::Shard<0, tp>>(mesh, large, sw::shape(400000)));
    grads.add("gain", gain);
    CHECK(sw::clip_scale(mesh, 1.0F, grads).finite);
    if (mesh.rank() == 3) gain[5] += 1;
    const std::string message = error_of([&] { sw::clip_grad_norm(mesh, 1.0F, grads); });
    CHECK(message.find("rank 3: \"gain\"") != std::string::npos);
    CHECK(message.find("large") == std::string::npos);
  });
}

TEST_CASE("swapped rows and swapped tensors trip the wire, but other strides do not") {
  on_line(2, [](const Line& mesh) {
    Floats rows = noise(3, 4096);
    Floats columns(rows.size());
    for (std::size_t i = 0; i < rows.size(); ++i) columns[i % 1024 * 4 + i / 1024] = rows[i];
    const auto matrix = mesh.rank() == 0 ? sw::view(mesh, rows, sw::shape(4, 1024))
                                         : sw::view(mesh, columns, sw::shape(4, 1024), {.strides = {1, 4}});
    CHECK(sw::grad_norm(mesh, matrix) == sw::grad_norm(rows));
    sw::check_replicas(mesh, matrix);
    if (mesh.rank() == 1) std::swap_ranges(rows.begin(), rows.begin() + 1024, rows.begin() + 1024);
    check_error([&] { std::ignore = sw::grad_norm(mesh, rows); }, {"differ"});
    check_error([&] { std::ignore = sw::grad_norm(mesh, noise(mesh.rank(), 9), noise(1 - mesh.rank(), 9)); },
                {"differ"});
  });
}

TEST_CASE("check_replicas sees one bit") {
  on_line(3, [](const Line& mesh) {
    Floats values = noise(1, 70000);
    Floats own = noise(mesh.rank(), 3);
    sw::check_replicas(mesh, values, sw::view<sw::Ragged<dp>>(mesh, own));
    if (mesh.rank() == 1) values[69999] = std::nextafter(values[69999], 9.0F);
    check_error([&] { sw::check_replicas(mesh, sw::view(mesh, values, {.name = "gain"})); },
                {"rank 1: \"gain\"", "element 69999"});
  });
}

TEST_CASE("copies that share a message, or fill several, are each compared") {
  // Rank 9 is compared with rank 1, which is itself compared with rank 0.
  const int ranks = backend_name() == "threads" ? 10 : 2;
  on_line(ranks, [=](const Line& mesh) {
    std::vector<sw::bf16> odd(3, sw::bf16(1.0F));
    std::vector<double> wide(140000, 1.0);
    Floats none, last(5, 1);
    sw::check_replicas(mesh, odd, wide, none, last);
    if (mesh.rank() == ranks - 1) wide[1] = 301, wide[139999] = 401, last[4] = 3;
    const std::string parent = ranks == 10 ? "1" : "0";
    const std::string message = error_of([&] { sw::check_replicas(mesh, odd, wide, none, last); });
    CHECK(message.contains("f64[140000]) differs from the copy on rank " + parent + ", first at local element 1"));
    CHECK(message.contains("f32[5]) differs from the copy on rank " + parent + ", first at local element 4"));
    CHECK(!message.contains("bf16"));
    check_error([&] { std::ignore = sw::grad_norm(mesh, odd, wide, none, last); },
                {"f64[140000]) is 500 away", "f32[5]) is 2 away"});
  });
}

TEST_CASE("a list that is passed again is checked again if anything in it has changed") {
  on_line(2, [](const Line& mesh) {
    Floats values{3, 4, 12};
    const std::span all(values);
    const auto check = [&](const auto& norm) {
      std::vector<std::span<float>> list{all.first(1), all.subspan(1, 1)};
      CHECK((norm(list) == 5 && norm(list) == 5));
      list[1] = all.subspan(1);
      CHECK(norm(list) == 13);
      list[0] = list[1];
      CHECK(norm(list) == std::sqrt(160.0F));
      list[0] = all;
      for (int call = 0; call < 2; ++call) check_error([&] { std::ignore = norm(list); }, {"overlap"});
      list.pop_back();
      CHECK(norm(list) == 13);
      list.clear();
      CHECK(norm(list) == 0);
    };
    check([](const auto& list) { return sw::grad_norm(list); });
    check([&](const auto& list) { return sw::grad_norm(mesh, list); });

    CHECK(sw::grad_norm(mesh, values) == 13);
    // A reshape shares the table, in which only rank 0 finds its list unchanged.
    Floats copy = values;
    CHECK(sw::grad_norm(sw::reshape<tp, pp>(mesh, {1, 2}), mesh.rank() == 0 ? values : copy) == 13);
    CHECK(sw::grad_norm(mesh, values) == 13);
    check_error([&] { std::ignore = sw::grad_norm(mesh, all.first(mesh.rank() == 0 ? 3 : 2)); }, {"rank 1"});
    const auto nested = [&](int i) { return all.subspan(i, sw::grad_norm(all.last(1)) == 12 ? 1 : 0); };
    CHECK(sw::grad_norm(std::views::iota(0, 2) | std::views::transform(nested)) == 5);
  });
}

TEST_CASE("one rank's bad view is the same error on all ranks, and the mesh lives on") {
  on_line(3, [](const Line& mesh) {
    Floats good(2, 1);
    Floats bad(mesh.rank() == 1 ? 3 : 2, 1);
    auto w = sw::view<S>(mesh, good, sw::shape(6));
    const auto clip = [&] { sw::clip_grad_norm(mesh, 1.0F, w, sw::view<S>(mesh, bad, sw::shape(6), {.name = "b"})); };
    CHECK(
        error_of(clip) ==
        "shardwise: clip_grad_norm: bad input, so nothing was changed:\n"
        "  rank 1: \"b\" (f32[6] {Shard<0, dp>}) should have 2 elements for its local block [2], but the buffer has 3");
    CHECK(good == Floats{1, 1});
    good[0] = std::nanf("");
    check_error(clip, {"should have 2"});  // bad input comes before NaN
    Floats unequal{static_cast<float>(mesh.rank())};
    CHECK_FALSE(sw::clip_grad_norm(mesh, 1.0F, w, unequal).finite);  // and NaN before false replicas
  });
}

TEST_CASE("impossible views are errors") {
  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    auto stages = sw::make_mesh<sw::Stages<pp>>({2}, backend);
    Floats values(8, 1);
    const auto refuses = [](const auto& on, const auto& view, std::string_view why) {
      check_error([&] { sw::clip_grad_norm(on, 1.0F, view); }, {why});
    };
    refuses(mesh, sw::view(mesh, values, sw::shape(-2, -4)), "negative extent");
    refuses(mesh, sw::view(mesh, values, sw::shape(1LL << 32, 1LL << 32)), "more than 2^59");
    refuses(mesh, sw::view(mesh, values, sw::shape(2, 2), {.strides = {0, 1}}), "must be positive");
    refuses(mesh, sw::view(mesh, values, sw::shape(2, 2), {.strides = {1, 1}}), "step past");
    refuses(mesh, sw::view(mesh, values, sw::shape(2, 2), {.strides = {INT64_MAX, 1}}), "strides");
    refuses(mesh, sw::view(mesh, values, sw::shape(2, 2), {.strides = {7, 1}}), "at least 9");
    refuses(mesh, sw::view(mesh, values, sw::shape(2, 2), {.strides = {1}}), "2 dimensions");
    refuses(mesh, sw::view(mesh, values, sw::shape(3, 3), {.padded = true}), "at least 9");
    refuses(mesh, sw::view(mesh, std::span<float>(static_cast<float*>(nullptr), 4), sw::shape(2, 2)), "null pointer");
    refuses(mesh, sw::view(stages, values), "other ranks or stages");
    refuses(stages, sw::view<sw::Tied<pp>>(stages, values), "needs its stages");
    refuses(stages, sw::view<sw::Tied<pp>>(stages, values, {.stages = {0, 2}}), "lists stage 2");
    refuses(stages, sw::view<sw::Tied<pp>>(stages, values, {.stages = {0}}), "stage 1 holds elements");
    CHECK(values == Floats(8, 1));
  });
}

TEST_CASE("ranks that make different calls or pass different lists fail together") {
  on_line(3, [](const Line& mesh) {
    const bool odd_one = mesh.rank() == 2;
    std::vector<Floats> list{{1, 2}, {3}};
    check_error([&] { sw::clip_grad_norm(mesh, odd_one ? 2.0F : 1.0F, list); },
                {"rank 0: clip_grad_norm(max_norm = 1", "rank 2: clip_grad_norm(max_norm = 2"});
    check_error([&] { odd_one ? sw::check_replicas(mesh, list) : sw::clip_grad_value(mesh, 1, list); },
                {"check_replicas", "clip_grad_value"});
    const auto first = [&](std::size_t count) { return std::span(list).first(odd_one ? count : 2); };
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, first(1)); },
                {"rank 1: lists gradient 0[1] (plain f32[1])", "rank 2: lists nothing"});
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, first(0)); }, {"rank 2: lists nothing as number 1 of 0"});
    check_error(
        [&] {
          sw::clip_grad_norm(mesh, 1.0F, sw::view<S>(mesh, list[1], sw::shape(3, 1)),
                             sw::view<S>(mesh, list[0], sw::shape(mesh.rank() == 0 ? 5 : 6)));
        },
        {"f32[5]", "f32[6]"});
    CHECK(list == std::vector<Floats>{{1, 2}, {3}});
    CHECK(sw::grad_norm(mesh, {.p = 1}, list) == 6);
  });
}

TEST_CASE("a set finds buffers anew, and a missing one counts as zeros") {
  on_line(2, [](const Line& mesh) {
    Floats shard;
    Floats plain;
    bool broken = false;
    sw::GradSet grads{mesh};
    grads.add("shard", [&] { return sw::view<S>(mesh, shard, sw::shape(2)); });
    grads.add("plain", [&] { return broken ? throw std::logic_error("freed twice") : std::span(plain); });
    CHECK(sw::grad_norm(mesh, grads) == 0);
    if (mesh.rank() == 1) shard = {5};
    plain = {12};
    CHECK(sw::clip_grad_norm(mesh, 6.5F, without_eps, grads).norm == 13);
    CHECK(plain[0] == 6);
    plain = mesh.rank() == 0 ? Floats{} : Floats{0, 0};
    CHECK(sw::grad_norm(mesh, grads) == 2.5);
    if (mesh.rank() == 1) plain[0] = 1;
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, grads); }, {"\"plain\"", "differ"});
    broken = mesh.rank() == 0;
    check_error([&] { sw::clip_grad_norm(mesh, 1.0F, grads); }, {"rank 0: freed twice"});
  });
}

TEST_CASE("a step allocates nothing") {
  sw::run_ranks(2, [](const sw::Threads& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    mesh.set_threads(2);
    Floats large = noise(mesh.rank(), 300000);
    Floats small = noise(1, 10);
    sw::GradSet grads{mesh};
    grads.add("large", sw::view<S>(mesh, large, sw::shape(600000)));
    grads.add("small", [&] { return std::span(small); });
    sw::clip_grad_norm(mesh, 100.0F, grads);
    sw::clip_grad_norm(mesh, 100.0F, small);
    const std::size_t before = allocation_count();
    const auto result = sw::clip_grad_norm(mesh, 1.0F, grads);
    sw::clip_grad_norm(mesh, 100.0F, small);
    const std::size_t after = allocation_count();
    CHECK(after == before);
    CHECK(result.scale < 1);
  });
}
