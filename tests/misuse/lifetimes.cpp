// Memory that dies under a view, an expression, a set or an optimizer, and names that the user has too.
#include <shardwise/train.hpp>
#include <thread>

#include "../support/ranks.hpp"

namespace {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the copy that dies on return is what is tested.
auto swish(auto x) { return x * sw::sigmoid(x); }

// The library has internal functions of these names.
int combine(const auto& /*a*/, const auto& /*b*/) { return 1; }
int as_expression(const auto& /*x*/) { return 2; }
int smaller(const auto& /*a*/, const auto& /*b*/) { return 3; }

constexpr std::string_view gone = "has been destroyed, moved from or assigned another";

}  // namespace

TEST_CASE("an expression outlives the views that it was made from, but not their tensors") {
  on_line(1, [](const Line& mesh) {
    Floats values{0, 100};
    const auto expression = swish(sw::view(mesh, values));
    CHECK(sw::sum(mesh, expression) == 100);
    const auto of_local = [&] {
      const auto local = sw::zeros<float>(mesh, sw::shape(2, 2));
      return sw::transpose(local) + 1;
    };
    check_error([&] { std::ignore = sw::eval(of_local()); }, {gone});
    check_error([&] { std::ignore = sw::sum(mesh, of_local()); }, {gone});
  });
}

TEST_CASE("sets, optimizers and dicts follow a tensor that is moved, and refuse one that is replaced") {
  on_line(2, [](const Line& mesh) {
    auto w = sw::zeros<float>(mesh, sw::shape(1));
    auto g = sw::eval(w + 2);
    sw::GradSet set{mesh};
    set.add("g", g);
    sw::Sgd optimizer(mesh, {.lr = 1});
    optimizer.add("w", w, g);
    auto moved = std::move(w);
    optimizer.step();
    CHECK(sw::item(moved) == -2);
    CHECK(sw::grad_norm(mesh, set) == 2);
    check_error([&] { std::ignore = sw::sum(mesh, w); }, {gone});  // NOLINT(bugprone-use-after-move)

    const sw::StateDict saved = sw::gather_state(mesh, optimizer.state());
    if (mesh.rank() == 1) moved = sw::eval(g);
    check_error([&] { optimizer.step(); }, {"rank 1", "\"w\"", gone});
    check_error([&] { sw::load_state(mesh, optimizer.state(), saved); }, {gone});
    if (mesh.rank() == 0) g = sw::eval(g * 2);
    check_error([&] { std::ignore = sw::grad_norm(mesh, set); }, {"rank 0", "\"g\"", gone});
  });
}

TEST_CASE("what a ShardedParams or an optimizer owned cannot be used after it") {
  on_line(1, [](const Line& mesh) {
    sw::StateDict state;
    {
      sw::AdamW optimizer(mesh);
      {
        sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>> params(mesh);
        params.add<float>("w", sw::shape(3));
        params.attach(optimizer);
      }
      check_error([&] { optimizer.step(); }, {gone});
      state = optimizer.state();
    }
    for (const char* name : {"step", "w.step", "w.exp_avg"})
      check_error([&] { std::ignore = state.find(name)->data(); }, {gone});
  });
}

TEST_CASE("an empty vector cannot be remembered, but an empty span can, and a full vector may be moved") {
  Floats later;
  sw::GradSet<> set;
  set.add("later", later);
  later = {300, 400};
  check_error([&] { std::ignore = sw::grad_norm(set); }, {"\"later\"", "callable"});
  sw::GradSet<> other;
  other.add("nothing", std::span<float>());
  other.add("full", later);
  const Floats moved = std::move(later);
  CHECK(sw::grad_norm(other) == 500);

  Floats w, g;
  sw::Sgd optimizer(sw::make_mesh<dp>({1}, sw::Solo{}));
  optimizer.add("w", w, g);
  check_error([&] { optimizer.step(); }, {"empty vector"});
}

TEST_CASE("the user's own functions are not hidden by the library's internal ones") {
  on_line(1, [](const Line& mesh) {
    auto tensor = sw::zeros<sw::bf16>(mesh, sw::shape(1));
    auto view = tensor.view();
    CHECK(combine(view, view) == 1);
    CHECK(combine(tensor, view + 1) == 1);
    CHECK(as_expression(view * 2) == 2);
    CHECK(smaller(sw::bf16{1}, sw::bf16{2}) == 3);
  });
}

TEST_CASE("a set refuses an empty list that could grow, and objects that were moved from say so") {
  on_line(1, [](const Line& mesh) {
    std::vector<std::span<float>> list;
    sw::GradSet set(mesh);
    set.add("list", list);
    check_error([&] { std::ignore = sw::grad_norm(mesh, set); }, {"\"list\"", "add a callable"});
    sw::Sgd optimizer(mesh);
    sw::NormStream stream(mesh);
    Line copy = mesh;
    // NOLINTBEGIN(bugprone-use-after-move, clang-analyzer-cplusplus.Move, performance-move-const-arg): the misuse
    const std::tuple taken{std::move(set), std::move(optimizer), std::move(stream), std::move(copy)};
    check_error([&] { std::ignore = sw::grad_norm(mesh, set); }, {"moved from"});
    check_error([&] { optimizer.step(); }, {"moved from"});
    check_error([&] { stream.feed(list); }, {"moved from"});
    CHECK(sw::grad_norm(copy, Floats{3, 4}) == 5);
    // NOLINTEND(bugprone-use-after-move, clang-analyzer-cplusplus.Move, performance-move-const-arg)
  });
}

TEST_CASE("a second thread cannot enter a mesh that is in a call") {
  const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  Floats values{3, 4};
  sw::GradSet set(mesh);
  set.add("g", [&] {
    std::thread([&] { check_error([&] { std::ignore = sw::grad_norm(mesh, values); }, {"another thread"}); }).join();
    return std::span(values);
  });
  CHECK(sw::grad_norm(mesh, set) == 5);
  std::thread([&] { CHECK(sw::grad_norm(mesh, values) == 5); }).join();
}
