// Each collective call, with each of its arguments differing on one rank.
#include <cmath>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

namespace {

using Rows = sw::Shard<0, dp>;
using Indices = std::vector<int>;

/// Runs `call(false)` on rank 0 and `call(true)` on rank 1, which must fail on both, and then `call(false)` on both.
void check_refused(const Line& mesh, std::string_view why, sw::FunctionRef<void(bool)> call) {
  CAPTURE(why);
  check_error([&] { call(mesh.rank() == 1); }, {why});
  call(false);
}

}  // namespace

TEST_CASE("each option of a norm, clip or step must be the same on all ranks") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, g{0};
    sw::GradStats stats;
    sw::Sgd optimizer(mesh);
    optimizer.add("w", w, g);
    const std::pair<std::string_view, sw::NormOptions> others[] = {
        {"p = 1", {.p = 1}},
        {"eps = 0", {.eps = 0}},
        {"loss_scale = 2", {.loss_scale = 2}},
        {"check_replicas = false", {.check_replicas = false}},
        {"statistics = true", {.statistics = &stats}}};
    for (const auto& other : others) {
      const auto options = [&](bool differs) { return differs ? other.second : sw::NormOptions{}; };
      check_refused(mesh, other.first, [&](bool differs) { std::ignore = sw::grad_norm(mesh, options(differs), g); });
      check_refused(mesh, other.first, [&](bool differs) { sw::clip_grad_norm(mesh, 1, options(differs), g); });
      check_refused(mesh, other.first, [&](bool differs) { optimizer.step({.norm = options(differs)}); });
    }
    check_refused(mesh, "max_norm = 2", [&](bool differs) { std::ignore = sw::clip_scale(mesh, differs ? 2 : 1, g); });
    check_refused(mesh, "limit = 2", [&](bool differs) { sw::clip_grad_value(mesh, differs ? 2 : 1, g); });
    check_refused(mesh, "skip_above = 2", [&](bool differs) { optimizer.step({.skip_above = differs ? 2.0 : 1.0}); });
    check_refused(mesh, "double result = true", [&](bool differs) {
      std::ignore = differs ? sw::grad_norm<double>(mesh, g) : sw::grad_norm(mesh, g);
    });
  });
}

TEST_CASE("ranks that share a parameter must give it the same options, and stages may differ on their own") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, g{1};
    sw::AdamW adam(mesh);
    adam.add("w", w, g);
    using Options = sw::AdamWOptions;
    for (double Options::* option :
         {&Options::lr, &Options::beta1, &Options::beta2, &Options::eps, &Options::weight_decay}) {
      adam.group() = {};
      if (mesh.rank() == 1) adam.group().*option = 0.125;
      check_error([&] { adam.step(); }, {"other options for its parameter groups"});
    }
    sw::Sgd sgd(mesh);
    const int other = sgd.add_group({.lr = 0.5});
    sgd.add("w", sw::view<Rows>(mesh, w, sw::shape(2)), sw::view<Rows>(mesh, g, sw::shape(2)),
            {.group = other * mesh.rank()});
    check_error([&] { sgd.step(); }, {"other options"});
    CHECK(w[0] == 1);
  });
  on_ranks(2, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>>({2}, backend);
    Floats w{1}, g{1};
    sw::Sgd optimizer(mesh, {.lr = by_rank(mesh.rank(), {0.5, 0.25})});
    optimizer.add("w", w, g);
    optimizer.step();
    CHECK(w[0] == by_rank(mesh.rank(), {0.5F, 0.75F}));
  });
}

TEST_CASE("tensors of one shape are told apart by their names") {
  on_line(2, [](const Line& mesh) {
    Floats q{1}, k{1};
    const auto pending = [&](Floats& values, const char* name) {
      return sw::view<sw::Partial<dp>>(mesh, values, {.name = name});
    };
    check_refused(mesh, "rank 1: lists \"k\"", [&](bool differs) {
      std::vector list{pending(q, "q"), pending(k, "k")};
      if (differs) std::swap(list[0], list[1]);
      std::ignore = sw::all_reduce(mesh, list);
    });
    check_refused(mesh, "rank 1: lists \"k\"", [&](bool differs) {
      sw::GradSet set{mesh};
      set.add(differs ? "k" : "q", q);
      set.add(differs ? "q" : "k", k);
      std::ignore = sw::grad_norm(mesh, set);
    });
  });
}

TEST_CASE("dimensions, numbers and indices of the tensor math must be the same on ranks that share them") {
  on_line(2, [](const Line& mesh) {
    const auto rows = sw::zeros<float, Rows>(mesh, sw::shape(4, 4));
    const auto columns = sw::zeros<float, sw::Shard<1, dp>>(mesh, sw::shape(2, 4));
    check_refused(mesh, "dimension = 1",
                  [&](bool differs) { differs ? void(sw::softmax<1>(mesh, rows)) : void(sw::softmax<0>(mesh, rows)); });
    check_refused(mesh, "dimension = 1", [&](bool differs) {
      differs ? void(sw::softmax_backward<1>(mesh, rows, rows)) : void(sw::softmax_backward<0>(mesh, rows, rows));
    });
    check_refused(mesh, "other token indices",
                  [&](bool differs) { std::ignore = sw::embedding(mesh, rows, Indices{differs ? 3 : 0}, 1); });
    check_refused(mesh, "other targets",
                  [&](bool differs) { std::ignore = sw::cross_entropy(mesh, columns, Indices{0, differs ? 3 : 0}); });
    check_refused(mesh, "ignore_index = 2", [&](bool differs) {
      std::ignore = sw::cross_entropy(mesh, rows, Indices{mesh.rank(), 0}, {.ignore_index = differs ? 2 : 3});
    });
    check_refused(mesh, "correction = 0",
                  [&](bool differs) { std::ignore = sw::variance(mesh, rows, differs ? 0 : 1); });
    check_refused(mesh, "p = 1", [&](bool differs) { std::ignore = sw::norm(mesh, rows, differs ? 1 : 2); });
    check_refused(mesh, "root = 1", [&](bool differs) { std::ignore = sw::gather(mesh, differs ? 1 : 0, rows); });
    check_refused(mesh, "in its expression",
                  [&](bool differs) { std::ignore = sw::sum(mesh, rows + (differs ? 2 : 1)); });
    check_refused(mesh, "in its expression", [&](bool differs) {
      std::ignore = differs ? sw::sum(mesh, sw::exp(rows)) : sw::sum(mesh, sw::abs(rows));
    });
  });
}

TEST_CASE("a whole reduction sees every copy") {
  on_line(3, [](const Line& mesh) {
    const bool last = mesh.rank() == 2;
    const Floats differing{last ? 9.0F : 1.0F};
    check_error([&] { std::ignore = sw::mean(mesh, differing); }, {"mean: replicated tensors differ"});
    check_error([&] { std::ignore = sw::max(mesh, differing); }, {"max: replicated tensors differ"});
    const Floats spoilt{last ? std::nanf("") : 1.0F};
    CHECK(std::isnan(sw::max(mesh, spoilt)));
    CHECK(std::isnan(sw::sum(mesh, spoilt)));
    CHECK(sw::count_non_finite(mesh, spoilt) == 1);
    CHECK(sw::sum(mesh, Floats{last ? 1.000001F : 1.0F}) == 1);
    CHECK(sw::max(mesh, Floats{-3}) == -3);
  });
}

TEST_CASE("an error on one stage alone is reported by the next call over all stages") {
  on_ranks(2, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>>({2}, backend);
    Floats g{3};
    const auto logits = sw::zeros<float>(mesh, sw::shape(1, 2));
    if (mesh.rank() == 1)
      check_error([&] { std::ignore = sw::cross_entropy(mesh, logits, Indices{7}); }, {"token 0 is 7"});
    check_error([&] { sw::clip_grad_norm(mesh, 1, g); }, {"rank 1", "an earlier call failed on this stage"});
    CHECK(g[0] == 3);
    CHECK(sw::grad_norm(mesh, {.p = 1}, g) == 6);
  });
}

TEST_CASE("a Partial view is refused while its buffer holds the result of its reduction") {
  on_line(4, [](const Line& mesh) {
    Floats values(4, 0.125F), sparse(100000), other(4);
    auto pending = sw::view<sw::Partial<dp>>(mesh, values);
    for (int round = 0; round < 2; ++round) {
      std::ranges::fill(values, 0.125F);
      CHECK(sw::grad_norm(mesh, pending) == 1);
      CHECK(sw::clip_grad_norm(mesh, 2, sw::all_reduce(mesh, pending)).norm == 1);
      check_error([&] { sw::clip_grad_norm(mesh, 2, pending); }, {"still holds the result", "ranks 0-3: gradient 0"});
      check_error([&] { sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, values)); }, {"still holds the result"});
      check_error([&] { std::ignore = sw::sum(mesh, pending); }, {"still holds the result"});
      check_error([&] { std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, pending); },
                  {"still holds the result"});
      CHECK(values == Floats(4, 0.5F));
    }
    sw::redistribute_into(mesh, pending, sw::view(mesh, other));  // a target may hold anything

    sparse[77777] = 1;
    auto one_hot = sw::view<sw::Partial<dp>>(mesh, sparse);
    sw::all_reduce(mesh, one_hot);
    check_error([&] { std::ignore = sw::grad_norm(mesh, pending, one_hot); }, {"gradient 1"});

    std::ranges::fill(values, 1.0F);
    auto mean = sw::view<sw::Partial<dp, sw::Avg>>(mesh, values);
    sw::reduce_scatter<sw::Shard<0, dp>>(mesh, mean);
    check_error([&] { std::ignore = sw::grad_norm(mesh, mean); }, {"still holds the result"});
  });
}

TEST_CASE("a buffer that is still partial, or that equals its last sum by chance, is reduced again") {
  on_line(2, [](const Line& mesh) {
    Floats values(8), count{1};
    auto pending = sw::view<sw::Partial<dp>>(mesh, values);
    for (const float fill : {0.0F, 0.0F, 1.0F, 1.0F}) {
      std::ranges::fill(values, fill * static_cast<float>(mesh.rank()));  // rank 1 refills it with the sum
      sw::all_reduce(mesh, pending);
      CHECK(values == Floats(8, fill));
    }
    std::ranges::fill(values, 3.0F);
    sw::reduce_scatter<sw::Shard<0, dp>>(mesh, pending);
    CHECK(sw::sum(mesh, pending) == 48);
    for (int round = 0; round < 2; ++round) sw::all_reduce(mesh, sw::view<sw::Partial<dp, sw::Max>>(mesh, values));
    CHECK(values == Floats(8, 6));
    for (int round = 0; round < 2; ++round) sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, count));
    CHECK(count[0] == 4);
  });
}

TEST_CASE("ranks must agree on accumulating, on the scratch limit, and on the tensors that they load shards of") {
  on_line(2, [](const Line& mesh) {
    sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>> params(mesh);
    const auto w = params.add<float>("w", sw::shape(2));
    Floats values{1, 2}, others{11, 12};
    const auto pending = sw::view<sw::Partial<dp>>(mesh, values);
    check_refused(mesh, "accumulate", [&](bool differs) { params.reduce_grad(w, pending, differs); });
    check_refused(mesh, "scratch limit", [&](bool differs) {
      Line(mesh).set_scratch_limit(differs ? 4096 : 8192);
      std::ignore = sw::grad_norm(mesh, pending);
    });
    check_refused(mesh, "values in its whole tensors", [&](bool differs) {
      sw::StateDict source;
      source.add("w", differs ? others : values);
      sw::load_state(mesh, params.state(), source);
    });
    sw::StateDict ragged;
    ragged.add("w", sw::view<sw::Ragged<dp>>(mesh, others));
    check_error([&] { sw::load_state(mesh, params.state(), ragged); }, {"\"w\" is Ragged"});
    CHECK(sw::sum(mesh, w.value) == 3);
  });
}

TEST_CASE("the norm of one tensor refuses false replicas, within its stage") {
  on_ranks(4, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({2, 2}, backend);
    const Floats values{mesh.rank() == 3 ? 9.0F : 1.0F};
    if (mesh.rank() < 2) CHECK(sw::norm(mesh, values) == 1);
    if (mesh.rank() >= 2) check_error([&] { std::ignore = sw::norm(mesh, values); }, {"rank 3", "the copy on rank 2"});
  });
}
