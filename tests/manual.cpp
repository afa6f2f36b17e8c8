// The manual's snippets, run. scripts/snippets.py copies them into the docs.
#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>

#include "support/ranks.hpp"

#ifdef WITH_MPI
#include <shardwise/mpi.hpp>
#endif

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
using TrainerMesh = sw::Mesh<sw::Axes<dp, tp>, sw::Threads>;
// The arguments are the mesh, the element type, the number of dimensions, the device and the placements.
using WeightView = sw::ViewOn<TrainerMesh, float, 2, sw::Cpu, sw::Shard<0, dp>>;
using WeightTensor = sw::TensorOn<TrainerMesh, float, 2, sw::Cpu, sw::Shard<0, dp>>;
// [/names]
static_assert(std::same_as<WeightView::layout, WeightTensor::layout>);
static_assert(std::same_as<sw::norm_backend_t<TrainerMesh, WeightView>, sw::Threads>);

// [steps]
static_assert(sw::PlanFor<WeightView, sw::Shard<1, dp>>::along<dp> == sw::Step::all_to_all);
// [/steps]

// [concepts]
static_assert(sw::Gradient<std::vector<float>&>);
static_assert(!sw::WritableGradient<const std::vector<float>&>);            // "const data cannot be clipped"
static_assert(!sw::Serves<sw::Mesh<sw::Axes<dp>, sw::Threads>, sw::Cuda>);  // "no back end of this mesh serves CUDA"
// [/concepts]

// [half]
struct TrainerHalf {
  std::uint16_t bits;
};
template <>
struct shardwise::element_traits<TrainerHalf> {
  static constexpr sw::DType dtype = sw::DType::f16;  // or sw::DType::bf16
};
// [/half]
static_assert(sw::Element<TrainerHalf>);

TEST_CASE("the manual's views") {
  on_ranks(4, [](const TestBackend& backend) {
    // [mesh]
    auto mesh = sw::make_mesh<dp, tp>({2, 2}, backend);
    int replica = mesh.coord(dp{});          // 0 on ranks 0 and 1, and 1 on ranks 2 and 3
    auto flat = sw::reshape<ep>(mesh, {4});  // the same four ranks along one axis
    // [/mesh]
    CHECK(replica == backend.rank() / 2);

    // [view]
    std::vector<float> block(6, 1);  // this rank's 2 x 3 block of a 4 x 6 matrix
    auto w = sw::view<sw::Shard<0, dp>, sw::Shard<1, tp>>(mesh, block, sw::shape(4, 6), {.name = "w"});

    std::vector<float> bias(6, 1);
    auto b = sw::view(mesh, bias);  // replicated on both axes, with the shape [6]
    // [/view]
    CHECK(w.local_shape() == sw::shape(2, 3));

    // [buffers]
    std::vector<float> padded(4, 1);  // the blocks have 4 and 3 elements, but every buffer has 4
    auto shard = sw::view<sw::Shard<0, dp>>(mesh, padded, sw::shape(7), {.padded = true});

    std::vector<float> wide(10, 1);  // a 2 x 5 matrix, of which the view takes the first three columns
    auto columns = sw::view(mesh, wide, sw::shape(2, 3), {.strides = {5, 1}});

    std::vector<float> own(flat.rank(), 1);  // each rank has a different number of elements
    auto experts = sw::view<sw::Ragged<ep>>(flat, own);
    // [/buffers]
    CHECK(sw::grad_norm(mesh, {.p = 1}, w, b, shard, columns, experts) == 24 + 6 + 7 + 6 + 6);

    // [zeros]
    auto x = sw::zeros<float, sw::Shard<0, dp>>(mesh, sw::shape(4, 8));
    std::span<float> mine = x.elements();  // this rank's 2 x 8 block
    // [/zeros]
    CHECK(mine.size() == 16);
  });
}

TEST_CASE("the manual's stages") {
  on_ranks(3, [](const TestBackend& backend) {
    // [stages]
    auto mesh = sw::make_mesh<sw::Stages<pp>, dp>({3, 1}, backend);
    std::vector<float> layer_grad(4, 1);  // each stage has a layer of its own

    // The first and the last stage share an embedding table.
    std::vector<float> table_grad(mesh.coord(pp{}) == 1 ? 0 : 5, 1);
    auto table = sw::view<sw::Tied<pp>>(mesh, table_grad, sw::shape(5), {.stages = {0, 2}});

    float norm = sw::grad_norm(mesh, {.p = 1}, layer_grad, table);  // 17: three layers, and the table once
    // [/stages]
    CHECK(norm == 17);
  });
}

TEST_CASE("the manual's norms and clips") {
  on_line(2, [](const Line& mesh) {
    bool updated = false;
    const auto update_weights = [&] { updated = true; };
    // [clip]
    std::vector<float> w_grad{mesh.rank() == 0 ? 3.0F : 4.0F};  // this rank's half
    std::vector<float> bias_grad{12};                           // the same on both ranks, so it counts once
    auto w = sw::view<sw::Shard<0, dp>>(mesh, w_grad, sw::shape(2), {.name = "w"});

    sw::ClipResult result = sw::clip_grad_norm(mesh, 6.5, w, bias_grad);  // the norm is 13, and the scale about 0.5
    if (result.finite) update_weights();
    // [/clip]
    CHECK(result.norm == 13);
    CHECK(bias_grad[0] == doctest::Approx(6));
    CHECK(updated);

    // [grad-set]
    sw::GradSet grads{mesh};
    grads.add("w", w);
    grads.add("bias", bias_grad);

    // In each step:
    result = sw::clip_grad_norm(mesh, 1, grads);
    // [/grad-set]
    CHECK(result.norm == doctest::Approx(6.5));

    // [norm]
    float norm = sw::grad_norm(mesh, grads);
    float largest = sw::grad_norm(mesh, {.p = sw::inf}, grads);
    // [/norm]
    CHECK(norm == doctest::Approx(1));
    CHECK(largest == doctest::Approx(12.0 / 13));

    sw::scale_grads(2048, grads);
    // [loss-scale]
    result = sw::clip_scale(mesh, 1, {.loss_scale = 1024}, grads);  // this writes nothing
    if (result.finite) sw::scale_grads(result.scale, grads);        // or give the scale to your optimizer
    // [/loss-scale]
    CHECK(result.norm == doctest::Approx(2));
    CHECK(bias_grad[0] == doctest::Approx(12.0 / 13));

    // [clamp]
    sw::clip_grad_value(mesh, 0.5, grads);  // every element is now in [-0.5, 0.5]
    // [/clamp]
    CHECK(bias_grad[0] == 0.5);

    std::string message;
    const auto report = [&](const char* text) { message = text; };
    // [replicas]
    std::vector<float> weights{mesh.rank() == 0 ? 1.0F : 1.001F};
    try {
      sw::check_replicas(mesh, weights);
    } catch (const sw::Error& error) {
      report(error.what());  // both ranks get here
    }
    // [/replicas]
    CHECK(message.find("replicated tensors differ") != std::string::npos);
  });
}

TEST_CASE("the manual's collectives") {
  on_line(2, [](const Line& mesh) {
    // [all-reduce]
    std::vector<float> grad(4, mesh.rank() == 0 ? 1.0F : 2.0F);
    auto terms = sw::view<sw::Partial<dp>>(mesh, grad);
    auto total = sw::all_reduce(mesh, terms);  // grad is now 3, 3, 3, 3 on both ranks
    // [/all-reduce]
    CHECK(total.data() == grad.data());
    CHECK(grad == Floats(4, 3));

    // [reduce-scatter]
    std::ranges::fill(grad, 1);
    auto half = sw::reduce_scatter<sw::Shard<0, dp>>(mesh, terms);  // grad is 2, 2, 0, 0 on rank 0
    // [/reduce-scatter]
    CHECK(grad == (mesh.rank() == 0 ? Floats{2, 2, 0, 0} : Floats{0, 0, 2, 2}));

    // [redistribute]
    auto whole = sw::redistribute<sw::Replicate<dp>>(mesh, half);  // an all-gather into a new tensor

    std::vector<float> memory(4);
    sw::redistribute_into(mesh, sw::view(mesh, memory), half);  // the same, into your own memory
    // [/redistribute]
    CHECK(whole.data()[3] == 2);
    CHECK(memory == Floats(4, 2));

    std::vector<float> w_grad(6, 1), bias_grad(2, 2);
    // [list]
    std::vector list{sw::view<sw::Partial<dp>>(mesh, w_grad), sw::view<sw::Partial<dp>>(mesh, bias_grad)};
    auto totals = sw::all_reduce(mesh, list);  // a std::vector of two views
    // [/list]
    CHECK(totals[1].data()[0] == 4);

    float last = 0;
    const auto write_to_disk = [&](std::span<const float> values) { last = values.back(); };
    // [root]
    std::vector<float> loaded;
    if (mesh.rank() == 0) loaded = {1, 2, 3, 4};
    auto w = sw::zeros<float, sw::Shard<0, dp>>(mesh, sw::shape(4));
    sw::scatter_into(mesh, 0, w, loaded);

    auto on_root = sw::gather(mesh, 0, w);  // a std::optional, which is empty on rank 1
    if (on_root) write_to_disk(on_root->elements());
    // [/root]
    CHECK(last == (mesh.rank() == 0 ? 4 : 0));

    const double my_loss = mesh.rank();
    const std::int64_t my_tokens = 3;
    // [numbers]
    double loss = sw::over_ranks<sw::Avg>(mesh, my_loss);
    std::int64_t tokens = sw::over_ranks<sw::Sum>(mesh, my_tokens);
    sw::barrier(mesh);
    // [/numbers]
    CHECK(loss == 0.5);
    CHECK(tokens == 6);
  });

  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    std::vector<float> grad(4, 1);
    // [native]
    mesh.set_reductions(sw::Reductions::native);  // on every rank
    sw::all_reduce(mesh, sw::view<sw::Partial<dp>>(mesh, grad));
    // [/native]
    CHECK(grad == Floats(4, 2));
  });
}

TEST_CASE("the manual's back ends") {
  const auto train = [](const auto& mesh) { CHECK(sw::over_ranks<sw::Sum>(mesh, 1) == mesh.size()); };
  // [threads]
  sw::run_ranks(2, [&](const sw::Threads& backend) {
    auto mesh = sw::make_mesh<dp>({backend.size()}, backend);
    train(mesh);
  });
  // [/threads]

  for (const bool alone : {true, false}) {
    sw::run_ranks(2, [&](const sw::Threads& threads) {
      // [any-backend]
      sw::AnyHostBackend backend = alone ? sw::AnyHostBackend{sw::Solo{}} : sw::AnyHostBackend{threads};
      auto mesh = sw::make_mesh<dp>({backend.size()}, backend);  // its type is the same in both cases
      // [/any-backend]
      CHECK(mesh.size() == (alone ? 1 : 2));
    });
  }

#ifdef WITH_MPI
  if (backend_name() != "mpi") return;
  {
    // [launcher]
    auto backend = sw::Mpi::from_launcher();  // or sw::Gloo::from_launcher()
    auto mesh = sw::make_mesh<dp>({backend.size()}, backend);
    // [/launcher]
    CHECK(mesh.size() == sw::current_launch().size);
  }
  // [borrow]
  sw::Mpi backend{MPI_COMM_WORLD, std::chrono::minutes(2)};  // the time-out is optional
  auto mesh = sw::make_mesh<dp>({backend.size()}, backend);
  // [/borrow]
  train(mesh);
#endif
}

TEST_CASE("the manual's errors") {
  // Always over threads, since a lost peer would end the other back ends for the tests that follow.
  sw::run_ranks(2, [](const sw::Threads& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    std::vector<float> grad{1};
    std::string outcomes;
    const auto report = [&](const char* message) {
      outcomes += std::string(message).starts_with("shardwise:") ? "error " : "";
    };
    const auto end_job = [&](const char* /*message*/) { outcomes += "failure"; };
    for (const double max_norm : {-1.0, 1.0}) {
      // [catch]
      try {
        sw::clip_grad_norm(mesh, max_norm, grad);
      } catch (const sw::MeshFailure& failure) {
        end_job(failure.what());  // the mesh cannot be used again
      } catch (const sw::Error& error) {
        report(error.what());  // all ranks get here, and grad is unchanged
      }
      // [/catch]
      if (mesh.rank() == 1) return;
    }
    CHECK(outcomes == "error failure");
  });
}

TEST_CASE("the manual's tensor math") {
  on_line(2, [](const Line& mesh) {
    // [pointwise]
    auto x = sw::zeros<float, sw::Shard<0, dp>>(mesh, sw::shape(4, 8));
    std::vector<float> bias(8, 1);

    auto y = sw::eval(sw::relu(x + bias) * 2);  // one pass, into a new tensor that is sharded like x
    sw::assign(x, y + 1);                       // one pass, into existing memory
    x *= 2;
    // [/pointwise]
    CHECK(x.data()[0] == 6);

    // [reduce]
    float total = sw::sum(mesh, x);  // a number, which is the same on all ranks
    auto of_rows = sw::sum<1>(x);    // [4], {Shard<0, dp>}
    auto terms = sw::sum<0>(x);      // [8], {Partial<dp>}, because dimension 0 is sharded
    auto of_columns = sw::all_reduce(mesh, terms);
    // [/reduce]
    CHECK(total == 192);
    CHECK(of_rows.data()[0] == 48);
    CHECK(of_columns.data()[0] == 24);

    // [matmul-into]
    sw::Cblas blas;  // keep it between calls, so that its scratch memory is reused
    auto d_w = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(8, 8));
    sw::matmul_into(blas, d_w, sw::transpose(x), y, {.accumulate = true});
    // [/matmul-into]
    CHECK(d_w.data()[0] == 24);

    // [reshape]
    auto left = sw::slice<1>(x, 0, 3);     // [4, 3], {Shard<0, dp>}
    auto flipped = sw::transpose(x);       // [8, 4], {Shard<1, dp>}
    auto heads = sw::unflatten<1>(x, 2);   // [4, 2, 4], {Shard<0, dp>}
    auto rows = sw::flatten<0, 1>(heads);  // [8, 4], {Shard<0, dp>}
    // [/reshape]
    CHECK(left.shape() == sw::shape(4, 3));
    CHECK(flipped.local_shape() == sw::shape(8, 2));
    CHECK(rows.local_shape() == sw::shape(4, 4));

    // [fill]
    auto w = sw::zeros_like(x);
    sw::fill_normal(w, 1234, 0, 0.02);  // the seed, the mean and the standard deviation
    // [/fill]
    CHECK(w.data()[0] != 0);
    CHECK(std::abs(w.data()[0]) < 0.2);

    // [cat]
    auto both = sw::cat<1>(x, y);  // [4, 16], {Shard<0, dp>}
    // [/cat]
    CHECK(both.data()[8] == 2);

    // [torch]
    std::vector<float> local(2, 1);
    // t = DTensor.from_local(local, mesh, [Shard(0)])
    auto t = sw::view<sw::Shard<0, dp>>(mesh, local, sw::shape(4));
    // full = t.redistribute(mesh, [Replicate()])
    auto full = sw::redistribute<sw::Replicate<dp>>(mesh, t);
    // norm = clip_grad_norm_([p], 1.0), where p.grad is t
    float norm = sw::clip_grad_norm(mesh, 1.0, t).norm;
    // [/torch]
    CHECK(full.local_size() == 4);
    CHECK(norm == 2);
  });
}

TEST_CASE("the manual's integers") {
  on_line(2, [](const Line& mesh) {
    // [count]
    std::vector<std::int32_t> ids{5, 0, 7};  // this rank's tokens, where 0 is padding
    auto tokens = sw::view<sw::Shard<0, dp>>(mesh, ids, sw::shape(6));
    double real_tokens = sw::sum(mesh, tokens != 0);  // 4 over the two ranks
    // [/count]
    CHECK(real_tokens == 4);

    // [convert]
    auto halves = sw::eval(tokens / 2);             // float: 2.5, 0, 3.5
    auto rounded = sw::cast<std::int32_t>(halves);  // 2, 0, 3
    // [/convert]
    CHECK(halves.data()[0] == 2.5);
    CHECK(rounded.data()[2] == 3);

    Floats values = mesh.rank() == 0 ? Floats{1, 9} : Floats{4, 2};
    const auto logits = sw::view<sw::Shard<1, dp>>(mesh, values, sw::shape(1, 4));
    // [top-k]
    // logits is the row 1, 9, 4, 2, and its columns are sharded.
    auto top = sw::top_k<1>(mesh, logits, 2);  // top.values is 9, 4, and top.indices is 1, 2
    // [/top-k]
    CHECK(top.values.data()[1] == 4);
    CHECK(top.indices.data()[1] == 2);
  });
}

TEST_CASE("the manual's layers") {
  on_line(2, [](const Line& mesh) {
    auto table = sw::zeros<float>(mesh, sw::shape(5, 8));
    sw::assign(table, 1);
    auto d_out = sw::zeros<float, sw::Shard<0, dp>>(mesh, sw::shape(4, 8));
    sw::assign(d_out, 1);
    // [embedding]
    const std::vector<std::int32_t> ids{2, 4};  // this rank's two of the four tokens
    auto tokens = sw::view<sw::Shard<0, dp>>(mesh, ids, sw::shape(4));
    auto x = sw::embedding(mesh, table, tokens);                  // [4, width], {Shard<0, dp>}
    auto d_table = sw::embedding_backward(table, tokens, d_out);  // [vocabulary, width], {Partial<dp>}
    // [/embedding]
    CHECK(x.data()[0] == 1);
    CHECK(d_table.data()[16] == 1);

    // [rms-norm]
    std::vector<float> gain(8, 2);
    auto normed = sw::rms_norm(x, gain, {.eps = 1e-6});          // the output is normed.out
    auto grads = sw::rms_norm_backward(x, gain, normed, d_out);  // grads.d_x and grads.d_gain
    // [/rms-norm]
    CHECK(normed.out.data()[0] == doctest::Approx(2));
    CHECK(grads.d_gain.data()[0] == doctest::Approx(2));

    // [softmax]
    auto y = sw::softmax<1>(x);
    auto d_x = sw::softmax_backward<1>(y, d_out);
    // [/softmax]
    CHECK(y.data()[0] == doctest::Approx(0.125));
    CHECK(d_x.data()[0] == doctest::Approx(0));

    const auto& logits = x;
    // [cross-entropy]
    const std::vector<std::int32_t> targets{3, -100};  // for this rank's two rows
    auto loss = sw::cross_entropy(mesh, logits, targets, {.ignore_index = -100});
    auto d_logits = sw::cross_entropy_backward(logits, targets, loss, 1 / loss.total_weight);
    // [/cross-entropy]
    CHECK(loss.mean_loss == doctest::Approx(std::log(8)));
    CHECK(d_logits.data()[0] == doctest::Approx(0.0625));

    // [index]
    auto picked = sw::index_select<0>(table, tokens);  // [4, width], {Shard<0, dp>}
    sw::index_add<0>(d_table, tokens, d_out);          // adds each row of d_out to its token's row
    // [/index]
    CHECK(picked.local_shape() == sw::shape(2, 8));
    CHECK(d_table.data()[16] == 2);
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
    // x is {Shard<0, dp>}, up is {Shard<1, tp>} and down is {Shard<0, tp>}. bias is a whole std::vector.
    auto hidden = sw::matmul(x, up);              // {Shard<0, dp>, Shard<1, tp>}
    sw::assign(hidden, sw::relu(hidden + bias));  // each rank uses its own part of bias
    auto pending = sw::matmul(hidden, down);      // {Shard<0, dp>, Partial<tp>}
    x += sw::all_reduce(mesh, pending);           // x += pending would not compile
    // [/layer]
    CHECK(sw::mean(mesh, x) == 32);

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
    auto pending = sw::view<sw::Partial<tp>>(mesh, activations);  // make views on the whole mesh
    for (int i = 0; i < micro_batches; ++i) {                     // this count may differ along dp
      forward();
      sw::all_reduce(row, pending);
    }
    // [/submesh]
    CHECK(sw::over_ranks<sw::Avg>(mesh, activations[0]) == 3);

    const auto other_work = [] {};
    // [plan]
    auto whole = sw::view(mesh, weights);
    auto mine = sw::local_block<sw::Shard<0, dp>>(whole);
    sw::PlannedMove gather = sw::plan(mesh, whole, mine);  // the target, and then the source

    // In each step:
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
    auto rows = sw::gather_extents<dp>(mesh, std::ssize(ids));  // ids is a std::vector of this rank's tokens
    auto tokens = sw::view<sw::Shard<0, dp>>(mesh, ids, sw::shape(rows.total), {.extents = rows.extents});
    auto x = sw::embedding(mesh, table, tokens);  // [rows.total, width], with the tokens' extents
    // [/packed]
    CHECK(sw::mean(mesh, sw::matmul(sw::transpose(x), x)) == 5);

    const auto& targets = tokens;
    // [loss]
    // x is [rows, width], {Shard<0, dp>}. table is [vocabulary, width] and replicated.
    sw::Cblas blas;
    auto d_table = sw::zeros<float, sw::Partial<dp>>(mesh, table.shape());
    auto loss = sw::linear_cross_entropy(mesh, blas, x, table, targets, d_table, {.label_smoothing = 0.1});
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

    const auto& d_y = y;
    auto d_weights = sw::zeros_like(weights);
    // [experts-backward]
    auto combined = sw::combine_rows_backward(mesh, routing, hidden, top.values, d_y);  // d_rows and d_gates
    sw::grouped_matmul_backward_into(blas, d_weights, routing, routed, combined.d_rows);
    auto d_routed = sw::grouped_matmul(blas, routing, combined.d_rows, sw::transpose(weights));
    auto d_x = sw::dispatch_rows_backward(mesh, routing, d_routed);
    // [/experts-backward]
    CHECK(d_x.data()[0] == 6);
    CHECK(d_weights.data()[0] == (mesh.rank() == 0 ? 5 : 0));
  });
}
