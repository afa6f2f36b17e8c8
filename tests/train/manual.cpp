// The snippets of docs/training.md, data_parallel.md, optimizers.md and adaptive_clipping.md.
#include <map>
#include <shardwise/train.hpp>

#include "../support/ranks.hpp"

namespace training_manual {

TEST_CASE("the manual's first step") {
  on_ranks(2, [](const TestBackend& backend) {
    Floats w{1, 1}, w_grad{1, 1}, bias{1}, bias_grad{0};
    const auto forward_and_backward = [&] { w_grad = {2, 2}, bias_grad = {3}; };
    // [first]
    auto mesh = sw::make_mesh<dp>({backend.size()}, backend);
    sw::AdamW optimizer{mesh, {.lr = 0.01, .weight_decay = 0}};
    optimizer.add("w", sw::view<sw::Shard<0, dp>>(mesh, w, sw::shape(4)),  // this rank's shard
                  sw::view<sw::Shard<0, dp>>(mesh, w_grad, sw::shape(4)));
    optimizer.add("bias", bias, bias_grad);  // a plain std::vector<float> is the same on all ranks

    // In each step:
    forward_and_backward();
    const sw::StepResult result = optimizer.step({.max_norm = 1, .zero_grads = true});
    // [/first]
    CHECK(result.norm == 5);
    CHECK(bias[0] == doctest::Approx(0.99));
    CHECK(w_grad == Floats{0, 0});

    // [entries]
    std::map<std::string, std::int64_t> local_rows;
    for (const auto& [name, entry] : optimizer.state()) local_rows[name] = entry.local_shape()[0];

    const sw::StateEntry* average = optimizer.state().find("bias.exp_avg");  // null if there is no such tensor
    const float first_element = *static_cast<const float*>(average->data());
    // [/entries]
    CHECK(local_rows.size() == 9);
    CHECK(local_rows["w.exp_avg_sq"] == 2);
    CHECK(first_element == doctest::Approx(0.06));

    // [restore]
    int epoch = 3;
    sw::StateDict state = optimizer.state();  // this copies the views, and not the elements
    state.add("trainer.epoch", epoch);

    const sw::StateDict saved = sw::gather_state(mesh, state);  // whole copies, which `saved` owns
    epoch = 4;
    sw::load_state(mesh, state, saved);  // the target, and then the source; epoch is 3 again
    // [/restore]
    CHECK(epoch == 3);
    CHECK(saved.find("w")->local_shape()[0] == 4);
  });
}

TEST_CASE("the manual's groups and frozen parameters") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, w_grad{0}, bias{1}, bias_grad{0}, head{1}, head_grad{2};
    const auto schedule = [](int step) { return 0.25 * (step + 1); };
    // [groups]
    sw::AdamW optimizer{mesh, {.weight_decay = 0.5}};  // the options of group 0
    const int no_decay = optimizer.add_group({.weight_decay = 0});
    const int own_clip = optimizer.add_clip_group(0.5);  // its max_norm
    optimizer.add("w", w, w_grad);
    optimizer.add("bias", bias, bias_grad, {.group = no_decay});
    optimizer.add("head", head, head_grad, {.clip_group = own_clip});

    for (int step = 0; step < 2; ++step) {
      optimizer.group(0).lr = optimizer.group(no_decay).lr = schedule(step);
      optimizer.step({.max_norm = 1});
    }
    // [/groups]
    CHECK(w[0] == 0.875 * 0.75);
    CHECK(bias[0] == 1);

    const Floats before{w[0], head[0]};
    // [freeze]
    optimizer.freeze("w");      // left out of all steps until unfreeze
    optimizer.sit_out("head");  // left out of the next step only
    optimizer.step();
    optimizer.unfreeze("w");
    // [/freeze]
    CHECK(Floats{w[0], head[0]} == before);
  });
}

TEST_CASE("the manual's loss scale, statistics and streamed norm") {
  on_line(2, [](const Line& mesh) {
    Floats w{1, 1}, w_grad{0, 0}, bias{1}, bias_grad{0};
    sw::AdamW optimizer{mesh};
    optimizer.add("w", w, w_grad);
    optimizer.add("bias", bias, bias_grad);
    w_grad[0] = 3, bias_grad[0] = 4;
    // [statistics]
    sw::GradStats stats;
    optimizer.step({.max_norm = 1, .norm = {.statistics = &stats}});
    const sw::TensorStats& of_w = stats["w"];  // stats.tensors() is a span of all entries
    // [/statistics]
    CHECK((of_w.max_magnitude == 3 && of_w.zeros == 1));

    // [stream]
    sw::NormStream stream{mesh};

    // In each step, as each gradient becomes final:
    stream.feed(bias_grad);
    stream.feed(w_grad);
    const sw::StepResult result = optimizer.step({.max_norm = 1}, stream);
    // [/stream]
    CHECK(result.norm == 5);

    const auto forward_and_backward = [&](double scale) { bias_grad[0] = static_cast<float>(4 * scale); };
    w_grad[0] = 0;
    // [scaler]
    optimizer.set_loss_scale(sw::LossScaler{.scale = 1024});

    // In each step:
    forward_and_backward(optimizer.loss_scaler().scale);  // multiply the loss by this number
    const float norm = optimizer.step({.max_norm = 1}).norm;
    // [/scaler]
    CHECK(norm == 4);
    CHECK(optimizer.loss_scaler().finite_steps == 1);
  });
}

TEST_CASE("the manual's prefetch") {
  on_line(2, [](const Line& mesh) {
    sw::ShardedParams<Line, dp, sw::Resident<sw::Cpu>> params{mesh};
    const std::vector layers{params.add<float>("0", sw::shape(2)), params.add<float>("1", sw::shape(2))};
    for (const auto& layer : layers) params.set(layer, Floats{1, 2});
    float sum = 0;
    const auto forward = [&](const auto& weight) { sum += weight.data()[1]; };
    // [prefetch]
    for (std::size_t i = 0; i < layers.size(); ++i) {  // a std::vector of handles from params.add
      auto weight = params.gather(layers[i]);
      if (i + 1 < layers.size()) params.prefetch(layers[i + 1]);
      forward(weight);
    }
    // [/prefetch]
    CHECK(sum == 4);
  });
}

TEST_CASE("the manual's data-parallel step") {
  on_line(2, [](const Line& mesh) {
    Floats w{1, 1}, w_grad{0, 0}, bias{1}, bias_grad{0};
    const auto backward_of_w = [&] { w_grad[0] += 1.5; };
    const auto backward_of_bias = [&] { bias_grad[0] += 2; };
    const auto forward_and_backward = [&] { backward_of_bias(), backward_of_w(); };
    // [parallel]
    sw::AdamW optimizer{mesh, {.lr = 0.01, .weight_decay = 0}};
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};  // the gradients are to be summed along dp
    const sw::ParameterHandle w_handle = parallel.add("w", w, w_grad);
    const sw::ParameterHandle bias_handle = parallel.add("bias", bias, bias_grad);

    // In each step:
    forward_and_backward();  // writes this rank's own gradients to w_grad and bias_grad
    const sw::StepResult result = parallel.step({.max_norm = 1});
    // [/parallel]
    CHECK(result.norm == 5);
    CHECK(w[0] == doctest::Approx(0.99));
    CHECK(bias_grad[0] == 0);

    const int rounds = 3;
    // [accumulate]
    for (int round = 0; round < rounds; ++round) {
      if (round > 0) parallel.accumulate();  // ends the previous round
      forward_and_backward();
    }
    const float norm = parallel.step({.max_norm = 1}).norm;  // ends the last round
    // [/accumulate]
    CHECK(norm == 15);

    // [ready]
    backward_of_bias();
    parallel.ready(bias_handle);
    backward_of_w();
    parallel.ready(w_handle);
    parallel.step({.max_norm = 1});
    // [/ready]
    CHECK(w[0] == doctest::Approx(0.97));

    const Floats before{w[0], bias[0]};
    // [absent]
    backward_of_w();
    parallel.sit_out(bias_handle);  // this rank has no gradient for the bias in this round
    parallel.step({.max_norm = 1});
    // [/absent]
    CHECK(w[0] < before[0]);
    CHECK(bias[0] == before[1]);

    const Floats w_before_error = w;
    forward_and_backward();
    const sw::StepOptions options{.max_norm = 1.0 + mesh.rank()};  // ranks that differ get an Error
    // [discard]
    try {
      parallel.step(options);
    } catch (const sw::MeshFailure&) {
      throw;  // the mesh cannot be used any more
    } catch (const sw::Error&) {
      parallel.discard();  // all ranks get here, and go on to the next batch
    }
    // [/discard]
    CHECK(w == w_before_error);
    CHECK(parallel.step().norm == 0);
  });
}

TEST_CASE("the manual's data parallelism beside tensor parallelism") {
  on_square(2, 2, [](const Square& mesh) {
    Floats w(2, 1), w_grad(2, 1), gain{1}, gain_grad{0.75};
    sw::AdamW optimizer{mesh};
    // [axes]
    sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};  // the mesh has the axes dp and tp
    parallel.add("w", sw::view<sw::Shard<0, tp>>(mesh, w, sw::shape(4)),
                 sw::view<sw::Shard<0, tp>>(mesh, w_grad, sw::shape(4)));
    parallel.add("gain", gain, sw::view<sw::Partial<tp>>(mesh, gain_grad));  // summed along tp too
    // [/axes]
    CHECK(parallel.step().norm == 5);
  });
}

TEST_CASE("the manual's joint step and adaptive clips") {
  on_line(2, [](const Line& mesh) {
    Floats w{1}, w_grad{3}, bias{1}, bias_grad{4};
    // [joint]
    sw::AdamW adamw{mesh};
    adamw.add("w", w, w_grad);
    sw::Sgd sgd{mesh, {.lr = 0.1, .momentum = 0.9}};
    sgd.add("bias", bias, bias_grad);

    const sw::StepResult joint = sw::step({.max_norm = 1}, adamw, sgd);  // one norm over w_grad and bias_grad
    // [/joint]
    CHECK(joint.norm == 5);
    CHECK(bias[0] == doctest::Approx(0.92));

    auto& optimizer = adamw;
    // [zclip]
    sw::ZClip zclip{{.z_threshold = 3}};  // one on each rank, for the whole run

    // In each step:
    optimizer.step({.max_norm = sw::inf, .norm = {.adaptive = &zclip}});
    // [/zclip]
    CHECK(zclip.mean() == 3);

    // [adagc]
    sw::AdaGC adagc{{.warmup_steps = 50}};  // one on each rank, for the whole run

    // In each step:
    optimizer.step({.max_norm = 1, .norm = {.adaptive = &adagc}});
    // [/adagc]
    CHECK(adagc.running_norm("w") == doctest::Approx(1));
  });
}

}  // namespace training_manual
