// Users' rules, Muon and joint steps together with the other features, and their misuse.
#include <shardwise/cblas.hpp>

#include "../checkpoint/support.hpp"
#include "../train/parallel_trainer.hpp"
#include "lion.hpp"

namespace combined_optimizers {

using checkpoint_tests::alone, checkpoint_tests::contents_of, checkpoint_tests::SharedFolder;
using parallel_trainer::noise;

/// Muon for two matrices, one of them in bf16, and Lion for the rest. Only rank 0 has gradients.
template <class M>
struct Run {
  explicit Run(const M& on)
      : mesh(on), muon(on, {.lr = 0.1}), lion(on, {.lr = 0.01}), matrices(muon, {}), rest(lion, {}) {
    matrices.add("wide", sw::view(mesh, wide, sw::shape(6, 10)), sw::view(mesh, gradients[0], sw::shape(6, 10)),
                 {.split = {4, 2}});
    matrices.add("narrow", sw::view(mesh, narrow, sw::shape(5, 12)), sw::view(mesh, gradients[1], sw::shape(5, 12)));
    rest.add("bias", bias, gradients[2]);
    lion.set_loss_scale(sw::LossScaler{.scale = 2, .growth_interval = 2});
  }

  void train(int first, int last) {
    for (int step = first; step < last; ++step) {
      for (int i = 0; i < 3 && mesh.rank() == 0; ++i) std::ranges::copy(noise(60, 3 * step + i), gradients[i].begin());
      if (step == 1) muon.freeze("wide");
      CHECK(!sw::step({.max_norm = 1}, matrices, rest).skipped);
      if (step == 1) muon.unfreeze("wide");
    }
  }

  M mesh;
  Floats wide = noise(60, 0), bias = wide;
  std::vector<sw::bf16> narrow{wide.begin(), wide.end()};
  std::vector<Floats> gradients{3, Floats(60)};
  sw::Muon<M> muon;
  sw::Optimizer<M, Lion> lion;
  sw::DataParallel<M, sw::MuonOptions, sw::Partial<dp>> matrices;
  sw::DataParallel<M, Lion, sw::Partial<dp>> rest;
};

TEST_CASE("Muon and Lion under DataParallel resume on other ranks with the bits of one process") {
  on_ranks(4, [](TestBackend backend) {
    const auto mesh = sw::make_mesh<dp>({4}, backend);
    const SharedFolder folder(mesh);
    Run before(mesh);
    before.train(0, 3);
    sw::save(mesh, {before.muon.state(), before.lion.state()}, folder / "x");
    if (mesh.rank() == 3) return;
    Run after(sw::make_mesh<dp>(
        {3}, backend.subgroup(std::array{0, 1, 2}).value()));  // NOLINT(bugprone-unchecked-optional-access)
    sw::load(after.mesh, {after.muon.state(), after.lion.state()}, folder / "x");
    after.train(3, 5);
    sw::save(after.mesh, {after.muon.state(), after.lion.state()}, folder / "x");
    Run whole(alone());
    whole.train(0, 5);
    CHECK((whole.wide == after.wide && whole.bias == after.bias && whole.wide != noise(60, 0)));
    CHECK(std::memcmp(whole.narrow.data(), after.narrow.data(), std::span(whole.narrow).size_bytes()) == 0);
    CHECK(after.lion.loss_scaler().scale == 8);
    const auto own = folder / std::to_string(mesh.rank());
    sw::save(whole.mesh, {whole.muon.state(), whole.lion.state()}, own);
    CHECK((contents_of(own) == contents_of(folder / "x")));
  });
}

TEST_CASE("a ShardedParams is divided between Muon and a user's rule by freezing") {
  const auto run = [](const auto& mesh) {
    sw::ShardedParams<std::remove_cvref_t<decltype(mesh)>, dp, sw::Resident<sw::Cpu>> params(mesh);
    sw::Muon muon{mesh, {.lr = 0.1}};
    sw::Optimizer lion{mesh, Lion{.lr = 0.5}};
    params.attach(muon), params.attach(lion);
    const auto matrix = params.template add<sw::bf16>("matrix", sw::shape(5, 4));
    const auto bias = params.template add<float>("bias", sw::shape(20));
    Floats gradient = mesh.rank() == 0 ? noise(20, 1) : Floats(20);
    params.reduce_grad(matrix, sw::view<sw::Partial<dp>>(mesh, gradient, sw::shape(5, 4)));
    params.reduce_grad(bias, sw::view<sw::Partial<dp>>(mesh, gradient));
    check_error([&] { sw::step({}, muon, lion); },
                {"\"bias\"", "give anything else to AdamW", "belongs to two of the optimizers"});
    muon.freeze("bias"), lion.freeze("matrix");
    sw::step({}, muon, lion);
    CHECK(sw::grad_norm(mesh, matrix.grad, bias.grad) == 0);
    const auto [gathered, gathered_bias] = params.gather(matrix, bias);
    CHECK(std::abs(gathered_bias.data()[0]) == 0.5F);
    return Floats(gathered.data(), gathered.data() + 20);
  };
  const Floats expected = run(alone());
  CHECK(!parallel_trainer::is_zero(expected));
  on_line(3, [&](const Line& mesh) { CHECK(run(mesh) == expected); });
}

TEST_CASE("stages may have different optimizers, tied matrices and experts of their own") {
  const auto run = [](const auto& mesh, auto tie, auto own, int stage, std::initializer_list<int> experts) {
    Floats tied = noise(12, 0), tied_gradient = noise(12, 1), bias{1}, bias_gradient{2};
    std::deque<Floats> memory;
    sw::Muon muon{mesh, {.lr = 0.1}};
    sw::Sgd sgd{mesh};
    muon.add("tied", tie(tied), tie(tied_gradient));
    for (const int expert : experts) {
      Floats& weights = memory.emplace_back(12);
      muon.add("expert" + std::to_string(expert), own(weights), own(memory.emplace_back(noise(12, 2 + expert))));
    }
    sgd.add("bias", bias, bias_gradient);
    const float norm = (stage == 0 ? muon.step({.max_norm = 1}) : sw::step({.max_norm = 1}, sgd, muon)).norm;
    return std::tuple(norm, tied, memory);
  };
  const auto plain = [](Floats& values) { return sw::view(alone(), values, sw::shape(3, 4)); };
  const auto [norm, tied, all] = run(alone(), plain, plain, 1, {0, 1, 2, 3});
  on_ranks(4, [&](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<sw::Stages<pp>, ep>({2, 2}, backend);
    const auto tie = [&](Floats& values) {
      return sw::view<sw::Tied<pp>>(mesh, values, sw::shape(3, 4), {.stages = {0, 1}});
    };
    const auto own = [&](Floats& values) { return sw::view<sw::Ragged<ep>>(mesh, values, sw::shape(3, 4)); };
    const auto [own_norm, own_tied, mine] = run(mesh, tie, own, mesh.coord(pp{}), {mesh.rank()});
    CHECK((own_norm == norm && own_tied == tied && mine[0] == all[std::size_t{2} * mesh.rank()]));
  });
}

struct Matrix {
  Floats weights = noise(12, 0), gradient = noise(12, 1);

  void add_to(auto& optimizer, const Line& mesh, const sw::ParamOptions& options = {}) {
    optimizer.add("w", sw::view(mesh, weights, sw::shape(3, 4)), sw::view(mesh, gradient, sw::shape(3, 4)), options);
  }
};

TEST_CASE("bad options, and a rank that differs, fail a step on all ranks with nothing changed") {
  on_line(2, [](const Line& mesh) {
    const bool odd = mesh.rank() == 1;
    Matrix matrix;
    const auto refuses = [&](auto optimizer, const sw::ParamOptions& options, std::string_view part) {
      matrix.add_to(optimizer, mesh, options);
      check_error([&] { optimizer.step(); }, {part});
      CHECK(matrix.weights == Matrix().weights);
    };
    refuses(sw::Muon{mesh, {.momentum = odd ? 1 : 0.9}}, {}, "rank 1: momentum must be in [0, 1)");
    refuses(sw::Muon{mesh, {.eps = 0}}, {}, "eps must be");
    refuses(sw::Muon{mesh, {.ns_steps = 0}}, {}, "ns_steps must be");
    refuses(sw::Muon{mesh, {.ns_coefficients = {3, -4, odd ? 2.0 : 2.5}}}, {}, "other options");
    refuses(sw::Muon{mesh}, {.transposed = odd}, "other options");
    refuses(sw::Muon{mesh}, {.split = {1, 1}}, "has 3 outputs");
    refuses(sw::Muon{mesh}, {.split = {4, -1}}, "has 3 outputs");
    refuses(sw::Muon{mesh}, {.stacked = true}, "is one matrix");
    refuses(sw::Optimizer{mesh, sw::MuonOptions{}}, {}, "make it as a sw::Muon");
    refuses(sw::Optimizer{mesh, Lion{.beta1 = 2}}, {}, "beta1 must be in [0, 1)");
    refuses(sw::Optimizer{mesh, Lion{.weight_decay = odd ? 0.1 : 0}}, {}, "other options");
    refuses(sw::Optimizer{mesh, Lion{.weight_decay = NAN}}, {}, "option number 4 of lion is NaN");
    refuses(sw::Optimizer{mesh, sw::with_state<double>(Lion{})}, {}, "its state cannot be f64");

    sw::Muon muon{mesh};
    muon.add("stack", sw::view(mesh, matrix.weights, sw::shape(2, 3, 2)),
             sw::view(mesh, matrix.gradient, sw::shape(2, 3, 2)));
    check_error([&] { muon.step(); }, {"{.stacked = true}", "AdamW"});
  });
}

TEST_CASE("the padding between a rule's options is not compared") {
  EveryOperation first, second;
  std::memset(static_cast<void*>(&second), 0xff, sizeof second);
  second.flips = first.flips, second.bound = first.bound, second.rate = first.rate;
  second.largest_gradient = first.largest_gradient;
  CHECK(sw::detail::hash_of_options(first) == sw::detail::hash_of_options(second));
  second.bound = 1;
  CHECK(sw::detail::hash_of_options(first) != sw::detail::hash_of_options(second));
}

TEST_CASE("a joint step takes one collective, and refuses optimizers that do not belong together") {
  on_ranks(2, [](const TestBackend& backend) {
    const auto mesh = sw::make_mesh<dp>({2}, backend);
    Matrix first, second;
    sw::AdamW adamw{mesh};
    sw::Optimizer lion{mesh, Lion{}};
    first.add_to(adamw, mesh);
    second.add_to(lion, mesh, {.group = lion.add_group({})});
    sw::step({}, adamw, lion);
    static_cast<void>(backend.take_traffic());
    sw::step({}, adamw, lion);
    const Traffic traffic = backend.take_traffic();
    CHECK(traffic.collectives + traffic.exchanges == 1);

    const Floats before = first.weights;
    check_error([&] { sw::step({}, adamw, lion, adamw); }, {"passed twice"});
    check_error([&] { mesh.rank() == 0 ? adamw.step() : sw::step({}, adamw, lion); }, {"must list the same ones"});
    check_error([&] { mesh.rank() == 0 ? sw::step({}, lion, adamw) : sw::step({}, adamw, lion); }, {"other options"});
    sw::Sgd elsewhere{sw::make_mesh<dp>({2}, backend)};
    check_error([&] { sw::step({}, adamw, elsewhere); }, {"different meshes"});
    sw::Sgd sharing{mesh};
    first.add_to(sharing, mesh);
    sharing.freeze("w");
    check_error([&] { sw::step({}, adamw, sharing); }, {"\"w\"", "belongs to two of the optimizers"});
    sw::Sgd overlapping{mesh};
    Floats own_gradient(5);
    overlapping.add("end", std::span(first.weights).last(5), own_gradient);
    check_error([&] { sw::step({}, adamw, overlapping); }, {"\"end\"", "overlap"});
    sw::DataParallel wrapping{sharing, sw::Partial<dp>{}};
    check_error([&] { sw::step({}, lion, sharing); }, {"a DataParallel has wrapped this optimizer"});
    lion.set_loss_scale(2);
    check_error([&] { sw::step({.norm = {.loss_scale = 2}}, adamw, lion); }, {"leave loss_scale out"});
    adamw.set_loss_scale(4);
    check_error([&] { sw::step({}, adamw, lion); }, {"different scales"});
    adamw.set_loss_scale(2);
    CHECK(first.weights == before);

    // A parameter that joins later is in the norm, and its copies are compared.
    Floats late{static_cast<float>(mesh.rank())}, late_gradient{3};
    lion.add("late", late, late_gradient, {.clip_group = lion.add_clip_group(1)});
    check_error([&] { sw::step({}, adamw, lion); }, {"\"late\""});
    late[0] = 0;
    const sw::StepResult result = sw::step({}, adamw, lion);
    CHECK((result.clip_groups.size() == 2 && result.clip_groups[1].norm == 1.5F));
    CHECK(result.norm == sw::grad_norm(mesh, first.gradient, second.gradient) / 2);
  });
}

TEST_CASE("the manual's optimizers") {
  on_line(2, [](const Line& mesh) {
    Matrix qkv, others[2];
    const auto w = sw::view(mesh, qkv.weights, sw::shape(6, 2)), w_grad = sw::view(mesh, qkv.gradient, sw::shape(6, 2));
    Floats &bias = others[0].weights, &bias_grad = others[0].gradient;
    // [muon]
    sw::Muon muon{mesh, {.lr = 0.02}};  // on CUDA: sw::Muon muon{mesh, sw::Cublas{handle}, {.lr = 0.02}}
    muon.add("qkv", w, w_grad, {.split = {2, 2, 2}});
    sw::AdamW adamw{mesh, {.lr = 3e-4}};
    adamw.add("bias", bias, bias_grad);

    sw::StepResult result = sw::step({.max_norm = 1}, muon, adamw);
    // [/muon]
    // [use]
    sw::Optimizer lion{mesh, Lion{.lr = 3e-4}};
    sw::Optimizer small{mesh, sw::with_state<sw::bf16>(sw::AdamWOptions{.lr = 3e-4})};
    // [/use]
    others[1].add_to(small, mesh, {.group = small.add_group({.weight_decay = 0})});
    CHECK(
        (!result.skipped && small.group(1).lr == 3e-4 && small.state().find("w.exp_avg")->dtype() == sw::DType::bf16));
    CHECK(small.state().find("w.rounding_seed") != nullptr);
  });
}

TEST_CASE("Muon skips a step whose products would overflow") {
  const auto skips = []<class T>(T size, double p) {
    std::vector<T> weights(std::size_t{8} * 4096), gradient(weights.size(), size);
    sw::Muon muon{alone(), {.momentum = 0}};
    muon.add("w", sw::view(alone(), weights, sw::shape(8, 4096)), sw::view(alone(), gradient, sw::shape(8, 4096)));
    const bool skipped = muon.step({.norm = {.p = p}}).skipped;
    CHECK((std::isfinite(weights[0]) && (weights[0] == 0) == skipped));
    return skipped;
  };
  CHECK((skips(1e160, 2) && !skips(1e90, 2) && skips(1e18F, sw::inf) && !skips(1e12F, sw::inf)));
  check_error([&] { skips(1.0F, 0.5); }, {"order 1 or more"});
}

struct LooselyDeclared {
  double lr = 1;
  unsigned rounding_seed = 0;

  static constexpr const char* name = "loose";

  SHARDWISE_RULE void update(auto& weight, const auto& gradient) const { weight -= lr * gradient; }
  void check(auto& checks) { checks.not_negative("lr", lr); }
  LooselyDeclared at_step(double step) { return {lr / (1 + step)}; }
};

TEST_CASE("a rule's members count even if they are templates or are not const") {
  std::vector weights{sw::bf16(1)}, gradient = weights;
  sw::Optimizer optimizer{alone(), LooselyDeclared{}};
  optimizer.add("w", weights, gradient);
  optimizer.step();
  CHECK(weights[0] == 0.5F);
  optimizer.group().lr = -1;
  check_error([&] { optimizer.step(); }, {"lr must be"});
}

TEST_CASE("a ShardedParams is divided by name, with groups and state for each optimizer's own") {
  on_line(2, [](const Line& mesh) {
    const SharedFolder folder(mesh);
    sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>> params(mesh);
    sw::Muon muon{mesh};
    sw::Sgd sgd{mesh, {.momentum = 0.9}};
    params.attach(muon, [](const std::string& name) { return name == "w"; });
    params.attach(sgd, [](const std::string& name) { return name != "w"; });
    const auto w = params.add<float>("w", sw::shape(2, 2), {.transposed = true});
    const auto b = params.add<float>("b", sw::shape(2), {.group = sgd.add_group({.lr = 1})});
    sw::assign(w.grad, 1), sw::assign(b.grad, 1);
    sw::step({}, muon, sgd);
    CHECK((w.value.data()[0] < 0 && b.value.data()[0] == -1));
    sw::save(mesh, {muon.state(), sgd.state()}, folder / "x");
    CHECK(checkpoint_tests::names_in(folder / "x") == "b b.momentum_buffer b.step step w w.momentum_buffer w.step");
  });
}

}  // namespace combined_optimizers
