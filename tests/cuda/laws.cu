// The laws of the tensor math and the training step on CUDA, and loading state across devices.
#include "rig.cuh"
// After the rig.
#include "../math/function_laws.hpp"
#include "../math/integer_laws.hpp"
#include "../math/layer_laws.hpp"
#include "../math/local_laws.hpp"
#include "../math/model_laws.hpp"
#include "../math/moving_laws.hpp"
#include "../train/step_laws.hpp"

TEST_CASE("a GPU state dict loads into an offloaded model only when asked, and it stays on the host") {
  Rig::run(2, 1, [](Rig& rig) {
    sw::ShardedParams<decltype(rig.mesh), dp, sw::Offloaded> params(rig.mesh);
    const auto w = params.add<sw::f16>("w", sw::shape(5, 3));
    const auto b = params.add<float>("b", sw::shape(3));
    const Whole values = Whole::random({5, 3}, 1);
    const auto on_gpu = place<float, 2, sw::Shard<1, dp>>(rig, values);
    const OnDevice<float> bias({1, 2, 3}, rig.stream);
    sw::StateDict saved;
    saved.add("w", on_gpu);
    saved.add("b", bias.span());
    check_error([&] { sw::load_state(rig.mesh, params.state(), saved); },
                {"\"w\" is on cuda, but belongs on cpu", "\"b\" is on cuda", "move_between_devices"});
    CHECK(sw::norm(rig.mesh, w.value) + sw::norm(rig.mesh, b.value) == 0);
    sw::load_state(rig.mesh, params.state(), saved, {.move_between_devices = true});
    expect(rig, params.gather(w), values);
    CHECK(sw::sum(rig.mesh, b.value) == 6);

    sw::AdamW optimizer(rig.mesh);
    params.attach(optimizer);
    for (const char* name : {"w", "w.exp_avg", "w.exp_avg_sq"}) {
      CHECK(sw::Nccl::locate(optimizer.state().find(name)->data()).kind == sw::MemoryLocation::Kind::pinned);
    }
  });
}

TEST_CASE("a replayed step between a prefetch and its gather leaves no stale weights") {
  Rig::run(2, 1, [](Rig& rig) {
    sw::ShardedParams<decltype(rig.mesh), dp, sw::Resident<sw::Cuda>> params(rig.mesh);
    const auto w = params.add<sw::bf16, sw::Shard<0, tp>>("w", sw::shape(4, 3));
    const auto filled = [](double value) { return Whole({4, 3}, [=](const Index& /*at*/) { return value; }); };
    const auto gradient = place<sw::bf16, 2, sw::Shard<0, tp>, sw::Partial<dp>>(rig, filled(1));
    sw::AdamW optimizer(rig.mesh, {.lr = 1, .beta1 = 0, .beta2 = 0, .eps = 0, .weight_decay = 0});
    params.attach(optimizer);
    sw::DeviceStepResult out;
    params.reduce_grad(w, gradient);
    optimizer.step_async(out);
    params.reduce_grad(w, gradient);
    const Graph step(state_of(rig.mesh)->cuda->stream(), [&] { optimizer.step_async(out); });
    params.prefetch(w);
    step.replay();
    expect(rig, params.gather(w), filled(-2));
  });
}
