// The manual's snippets, run. scripts/snippets.py copies them into the docs.
#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>

#include "support/ranks.hpp"

// [backend]
struct MyBackend {
  using device = sw::Cpu;
  int rank() const;
  int size() const;
  void exchange(std::span<const sw::Send> sends, std::span<const sw::Receive> receives);
};
static_assert(sw::HostBackend<MyBackend>);
// [/backend]

// [names]
using M = sw::Mesh<sw::Axes<dp, tp>, sw::Threads>;
using W = sw::ViewOn<M, float, 2, sw::Cpu, sw::Shard<0, dp>>;  // also sw::TensorOn, sw::GradSet<M>
static_assert(std::same_as<sw::norm_backend_t<M, W>, sw::Threads>);
static_assert(sw::PlanFor<W, sw::Shard<1, dp>>::along<dp> == sw::Step::all_to_all);
// [/names]

TEST_CASE("the manual's views") {
  on_ranks(4, [](const TestBackend& backend) {
    std::vector<float> block(6, 1), slice(3, 1), padded(4, 1), wide(10, 1), bias(1, 1);
    // [views]
    auto mesh = sw::make_mesh<dp, tp>({2, 2}, backend);  // the last axis varies fastest
    auto flat = sw::reshape<ep>(mesh, {4});              // the same ranks, arranged anew

    auto w = sw::view<sw::Shard<0, dp>, sw::Shard<1, tp>>(mesh, block, sw::shape(4, 6));
    auto experts = sw::view<sw::Ragged<ep>>(flat, slice, {.name = "experts"});
    auto zero = sw::view<sw::Shard<0, dp>>(mesh, padded, sw::shape(7), {.padded = true});
    auto columns = sw::view(mesh, wide, sw::shape(2, 3), {.strides = {5, 1}});
    float norm = sw::grad_norm(mesh, {.p = 1}, w, experts, zero, columns, bias);
    // [/views]
    CHECK(norm == 24 + 12 + 7 + 6 + 1);
  });
}

TEST_CASE("the manual's trainer") {
  on_ranks(2, [](const TestBackend& backend) {
    std::vector<float> w_grad{3}, bias_grad{4}, late;
    // [adopt]
    auto mesh = sw::make_mesh<dp>({backend.size()}, backend);
    sw::GradSet grads{mesh};
    grads.add("w", sw::view<sw::Shard<0, dp>>(mesh, w_grad, sw::shape(2)));  // this rank's shard
    grads.add("bias", bias_grad);                                            // the same on all ranks
    grads.add("late", [&] { return std::span(late); });                      // found anew on each call

    // Each step, once the gradients are reduced:
    auto result = sw::clip_grad_norm(mesh, 1.0F, grads);
    // [/adopt]
    CHECK(result.norm == doctest::Approx(std::sqrt(34)));
    std::vector<sw::bf16> memory{sw::bf16{1}};
    // [config]
    sw::AnyBuffer buffer{.data = memory.data(), .count = memory.size(), .dtype = sw::DType::bf16};
    sw::AnyLayout layout{.shape = {2}, .placements = {{sw::AnyPlacement::shard, "dp", 0}}};
    grads.add("configured", sw::any_view(mesh, buffer, layout));
    // [/config]
    CHECK(sw::grad_norm(mesh, grads) == doctest::Approx(std::sqrt(3)));
  });
}

TEST_CASE("the manual's layer and step") {
  on_square(2, 2, [](const Square& mesh) {
    auto x = sw::zeros<float, sw::Shard<0, dp>>(mesh, sw::shape(4, 8));
    auto up = sw::zeros<float, sw::Shard<1, tp>>(mesh, sw::shape(8, 16));
    auto down = sw::zeros<float, sw::Shard<0, tp>>(mesh, sw::shape(16, 8));
    std::vector<float> bias(16, 1);
    sw::assign(down, 2);
    // [layer]
    auto hidden = sw::matmul(x, up);              // {Shard<0, dp>, Shard<1, tp>}
    sw::assign(hidden, sw::relu(hidden + bias));  // one pass; the plain bias is sliced to fit
    auto pending = sw::matmul(hidden, down);      // {Shard<0, dp>, Partial<tp>}
    x += sw::all_reduce(mesh, pending);           // x += pending would not compile
    float mean = sw::mean(mesh, x);               // the same on all ranks
    // [/layer]
    CHECK(mean == 32);

    auto grad = sw::cast<sw::bf16>(x * 65536);
    auto copy = sw::cast<sw::bf16>(x);
    auto& master = x;
    // [step]
    sw::AdamW optimizer{mesh, {.lr = 3e-4}};
    optimizer.add("w", master, grad, copy);  // f32 weights, their gradient, and optionally a 16-bit copy
    sw::LossScaler scaler;
    sw::GradStats stats;

    auto result =
        optimizer.step({.max_norm = 1, .norm = {.loss_scale = scaler.scale, .statistics = &stats}, .zero_grads = true});
    scaler.update(result);
    // [/step]
    CHECK(!result.skipped);
    CHECK(stats["w"].max_magnitude == 32);
  });
}

TEST_CASE("the manual's submesh and plan") {
  on_square(2, 2, [](const Square& mesh) {
    const int micro_batches = 1 + mesh.coord(dp{});
    std::vector<float> activations(4), weights(6);
    const auto forward = [&] { std::ranges::fill(activations, micro_batches); };
    // [submesh]
    auto row = sw::submesh<tp>(mesh);
    auto pending = sw::view<sw::Partial<tp>>(mesh, activations);  // a submesh takes its mesh's views
    for (int i = 0; i < micro_batches; ++i) {                     // this count may differ along dp
      forward();
      sw::all_reduce(row, pending);
    }
    double mean = sw::over_ranks<sw::Avg>(mesh, activations[0]);
    // [/submesh]
    CHECK(mean == 3);

    const auto other_work = [] {};
    // [plan]
    auto whole = sw::view(mesh, weights);
    auto mine = sw::local_block<sw::Shard<0, dp>>(whole);
    sw::PlannedMove gather = sw::plan(mesh, whole, mine);  // the target, and then the source

    // Each step:
    mine += 1;
    gather.start();
    other_work();
    gather.wait();
    // [/plan]
    CHECK(weights == Floats(6, 1));
  });
}

TEST_CASE("the manual's offload") {
  on_square(2, 2, [](const Square& mesh) {
    const auto backward = [&](const auto& weight) {
      return sw::zeros<sw::bf16, sw::Shard<1, tp>, sw::Partial<dp>>(mesh, weight.shape());
    };
    using MyMesh = Square;
    // [offload]
    sw::ShardedParams<MyMesh, dp, sw::Offloaded> params{mesh};  // or sw::Resident<sw::Cuda>
    auto w = params.add<sw::bf16, sw::Shard<1, tp>>("w", sw::shape(8, 6));
    sw::AdamW optimizer{mesh};
    params.attach(optimizer);

    auto weight = params.gather(w);           // bf16 {Shard<1, tp>}, on the computing device
    params.reduce_grad(w, backward(weight));  // takes {Shard<1, tp>, Partial<dp>}
    optimizer.step({.max_norm = 1});

    sw::StateDict saved = sw::gather_state(mesh, optimizer.state());
    sw::load_state(mesh, optimizer.state(), saved);
    // [/offload]
    CHECK(saved.size() == 5);
  });
}

TEST_CASE("the manual's packed rows, loss and experts") {
  on_line(2, [](const Line& mesh) {
    const std::vector<std::int32_t> ids(mesh.rank() == 0 ? 1 : 4, 2);
    auto table = sw::zeros<float>(mesh, sw::shape(5, 8));
    sw::assign(table, 1);
    // [packed]
    auto rows = sw::gather_extents<dp>(mesh, std::ssize(ids));  // collective: every rank's count, and their total
    auto tokens = sw::view<sw::Shard<0, dp>>(mesh, ids, sw::shape(rows.total), {.extents = rows.extents});
    auto x = sw::embedding(mesh, table, tokens);  // [rows.total, width], with the tokens' extents
    auto gram = sw::matmul(sw::transpose(x), x);  // {Partial<dp>}
    // [/packed]
    CHECK(sw::mean(mesh, gram) == 5);

    sw::Cblas blas;
    const auto& targets = tokens;
    auto d_table = sw::zeros<float, sw::Partial<dp>>(mesh, table.shape());
    // [loss]
    auto loss = sw::linear_cross_entropy(mesh, blas, x, table, targets, d_table, {.label_smoothing = 0.1});
    sw::index_add<0>(d_table, tokens, loss.d_x);  // a tied table also gets the embedding's gradient
    // [/loss]
    CHECK(loss.mean_loss == doctest::Approx(std::log(5)));

    const auto router = sw::zeros<float>(mesh, sw::shape(8, 4));
    const auto weights = sw::eval(sw::zeros<float, sw::Shard<0, dp>>(mesh, sw::shape(4, 8, 3)) + 1);
    // [experts]
    auto top = sw::top_k<1>(sw::softmax<1>(sw::matmul(x, router)), 2);  // two of four experts for each token
    auto routing = sw::route_to_experts<dp>(mesh, top.indices, 4);
    auto routed = sw::dispatch_rows(mesh, routing, x);
    auto hidden = sw::grouped_matmul(blas, routing, routed, weights);  // weights is [4, in, out], {Shard<0, dp>}
    auto y = sw::combine_rows(mesh, routing, hidden, top.values);
    // [/experts]
    CHECK(sw::mean(mesh, y) == 4);
  });
}
