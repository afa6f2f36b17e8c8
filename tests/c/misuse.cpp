// What the types refuse in C++ is refused by a status in C, on all ranks where a call is collective.
#include "support.hpp"

namespace c_tests {
namespace {

/// Rank 1 alone describes its tensor through `spoil`.
void check_gradient_refused(const HostMesh& mesh, int rank, void (*spoil)(shardwise_tensor&), std::string_view part) {
  Floats values{3, 4};
  shardwise_tensor tensor = flat(values);
  if (rank == 1) spoil(tensor);
  Grads grads;
  ok(shardwise_grads_create(mesh, grads.out()));
  ok(shardwise_grads_add(grads, "w", tensor));
  refused(shardwise_clip_grad_norm(grads, 1, nullptr, nullptr), part);
  CHECK(values == Floats{3, 4});
}

void check_parameter_refused(const HostMesh& mesh, const shardwise_tensor& weights, const shardwise_tensor& gradient,
                             std::string_view part, int group = 0) {
  Parallel parallel;
  ok(shardwise_parallel_create(mesh, shardwise_sgd_defaults(), over_dp(), parallel.out()));
  ok(shardwise_parallel_add(parallel, "w", weights, gradient, group, nullptr));
  refused(shardwise_parallel_step(parallel, nullptr, nullptr), part);
}

}  // namespace

TEST_CASE("C: bad meshes are refused on all ranks") {
  on_ranks(2, [](const TestBackend& backend) {
    const OwnTransport transport(backend);
    const auto create = [&](std::vector<shardwise_axis> axes) {
      Mesh mesh;
      const shardwise_status status = shardwise_mesh_create(axes.data(), axes.size(), transport, nullptr, mesh.out());
      CHECK(mesh == nullptr);
      return status;
    };
    const bool first = backend.rank() == 0;
    refused(create({}), "1 to 8 axes");
    refused(create(std::vector<shardwise_axis>(9, {"dp", 1, false})), "1 to 8 axes");
    refused(create({{"dp", 3, false}}), "must multiply");
    refused(create({{nullptr, 2, false}}), "needs a name");
    refused(create({{"dp", 2, false}, {"dp", 1, false}}), "a name of its own");
    refused(create({{"a", 2, true}, {"b", 1, true}}), "one axis of stages");
    refused(create({{first ? "dp" : "tp", 2, false}}), "different meshes");
    refused(create({{first ? "dp" : nullptr, 2, false}}), "different meshes");
    const shardwise_axis axis{"dp", 2, false};
    Mesh mesh;
    refused(shardwise_mesh_create(&axis, 1, nullptr, nullptr, mesh.out()), "needs a back end");
    refused(shardwise_mesh_create(&axis, 1, nullptr, transport, mesh.out()), "host back end first");
    ok(shardwise_mesh_create(&axis, 1, transport, nullptr, mesh.out()));
    refused(shardwise_mesh_coord(mesh, "tp", nullptr), "no axis \"tp\"");
    refused(shardwise_mesh_set_threads(mesh, -1), "0 or more");
  });
}

TEST_CASE("C: one rank's bad gradient is refused on all") {
  on_ranks(2, [](const TestBackend& backend) {
    const HostMesh mesh(backend);
    static const std::int64_t two = 2;
    static const shardwise_placement unknown_axis = along("tp", SHARDWISE_RAGGED), no_kind{{}, "dp", 0, {}};
    static const shardwise_placement ragged = along("dp", SHARDWISE_RAGGED);
    const auto check = [&](void (*spoil)(shardwise_tensor&), std::string_view part) {
      check_gradient_refused(mesh, backend.rank(), spoil, part);
    };
    check([](shardwise_tensor& t) { t.dtype = {}; }, "has no dtype");
    check([](shardwise_tensor& t) { std::memset(&t.dtype, 1, sizeof t.dtype); }, "no known element type");
    check([](shardwise_tensor& t) { t.data = nullptr; }, "null pointer");
    check([](shardwise_tensor& t) { t.shape = &two; }, "`dims`");
    check([](shardwise_tensor& t) { t.dims = 1; }, "`shape`");
    check([](shardwise_tensor& t) { t.strides = &two; }, "`strides`");
    check([](shardwise_tensor& t) { t.placements = &no_kind; }, "`placement_count`");
    check([](shardwise_tensor& t) { t.stage_count = 1; }, "`stages`");
    check([](shardwise_tensor& t) { t.placements = &no_kind, t.placement_count = 1; }, "no known kind");
    check([](shardwise_tensor& t) { t.placements = &unknown_axis, t.placement_count = 1; }, "\"tp\"");
    check([](shardwise_tensor& t) { t.on_cuda = true; }, "with nvcc");
    check([](shardwise_tensor& t) { t.count = 0; }, "has no `count`");
    check([](shardwise_tensor& t) { t.count = 0, t.placements = &ragged, t.placement_count = 1; }, "has no `count`");
    check([](shardwise_tensor& t) { t.count = 1; }, "w");

    Grads grads;
    ok(shardwise_grads_create(mesh, grads.out()));
    shardwise_norm_options no_order{};
    no_order.loss_scale = 2;
    refused(shardwise_clip_grad_norm(grads, 1, backend.rank() == 1 ? &no_order : nullptr, nullptr), "p = 0");
    refused(shardwise_clip_grad_norm(grads, 1, &no_order, nullptr), "p must");
    refused(shardwise_clip_grad_norm_async(grads, 1, nullptr), "with nvcc");
    refused(shardwise_grads_wait(grads, nullptr), "with nvcc");
    ok(shardwise_clip_grad_norm(grads, 1, nullptr, nullptr));
  });
}

TEST_CASE("C: parameters that the C++ types would refuse") {
  on_ranks(4, [](const TestBackend& backend) {
    const HostMesh mesh(backend, {{"dp", 2, false}, {"tp", 2, false}});
    Floats weights(2), gradient(2);
    std::vector<double> wide(2);
    const shardwise_tensor w = flat(weights), g = flat(gradient);
    const shardwise_placement by_dp = along("dp", SHARDWISE_SHARD), by_tp = along("tp", SHARDWISE_SHARD);
    check_parameter_refused(mesh, placed(w, {4}, {by_dp}), placed(g, {4}, {by_dp}), "pass them whole");
    check_parameter_refused(mesh, placed(w, {4}, {by_tp}), g, "differ in placement");
    check_parameter_refused(mesh, placed(w, {}, {along("tp", SHARDWISE_PARTIAL)}), g, "weights are partial");
    check_parameter_refused(mesh, w, placed(g, {}, {along("dp", SHARDWISE_PARTIAL, SHARDWISE_AVG)}),
                            "another reduction");
    check_parameter_refused(mesh, w, placed(g, {}, {along("tp", SHARDWISE_PARTIAL, SHARDWISE_MAX)}),
                            "another reduction");
    check_parameter_refused(mesh, w, flat(wide), "needs f64 weights");
    check_parameter_refused(mesh, w, backend.rank() == 2 ? shardwise_tensor{} : g, "has no dtype");
    check_parameter_refused(mesh, w, flat(gradient.data(), 1), "shape");
    check_parameter_refused(mesh, w, w, "the same elements");
    check_parameter_refused(mesh, w, g, "no group 1", 1);
  });
}

TEST_CASE("C: bad options and foreign handles") {
  on_ranks(2, [](const TestBackend& backend) {
    const HostMesh mesh(backend, {{"pp", 1, true}, {"dp", 2, false}, {"tp", 1, false}});
    Parallel parallel, other;
    const auto create = [&](const shardwise_group_options& group, const shardwise_parallel_options& layout) {
      return shardwise_parallel_create(mesh, group, layout, parallel.out());
    };
    const auto over = [](const std::vector<const char*>& axes, const std::vector<const char*>& of_state = {}) {
      shardwise_parallel_options layout{};
      layout.axes = axes.data(), layout.axis_count = axes.size();
      layout.state_axes = of_state.data(), layout.state_axis_count = of_state.size();
      return layout;
    };
    shardwise_group_options adamw = shardwise_adamw_defaults(), sgd = shardwise_sgd_defaults();
    refused(create({}, over_dp()), "shardwise_adamw_defaults()");
    refused(create(adamw, {}), "`axis_count`");
    refused(create(adamw, over({"ep"})), "not in the mesh");
    refused(create(adamw, over({"dp", "dp"})), "twice");
    refused(create(adamw, over({"pp"})), "stages");
    refused(create(adamw, over({"dp"}, {"tp"})), "must also be in `axes`");
    sgd.beta1 = 0.9;
    refused(create(sgd, over_dp()), "SGD has no beta1");
    ok(create(adamw, over_dp()));
    refused(shardwise_parallel_add_group(parallel, shardwise_sgd_defaults(), nullptr), "not the optimizer's");
    refused(shardwise_parallel_set_group(parallel, 1, adamw), "no group 1");
    adamw.momentum = 0.9;
    refused(shardwise_parallel_set_group(parallel, 0, adamw), "AdamW has no momentum");
    refused(shardwise_parallel_step_async(parallel, nullptr), "with nvcc");

    Floats weights(2), gradient(2), more(2), more_gradient(2);
    shardwise_parameter own{}, foreign{};
    ok(shardwise_parallel_add(parallel, "w", flat(weights), flat(gradient), 0, &own));
    ok(shardwise_parallel_step(parallel, nullptr, nullptr));
    ok(shardwise_parallel_create(mesh, shardwise_sgd_defaults(), over_dp(), other.out()));
    ok(shardwise_parallel_add(other, "v", flat(more), flat(more_gradient), 0, &foreign));
    for (const shardwise_parameter handle : {foreign, {}, {own.owner, 5}}) {
      if (backend.rank() == 0) ok(shardwise_parallel_ready(parallel, handle));
      refused(shardwise_parallel_step(parallel, nullptr, nullptr), "handle");
    }
    shardwise_step_options no_order{};
    no_order.norm.loss_scale = 2;
    refused(shardwise_parallel_step(parallel, &no_order, nullptr), "p must");
    ok(shardwise_parallel_step(parallel, nullptr, nullptr));
  });
}

TEST_CASE("C: a state refuses what it cannot save") {
  on_ranks(2, [](const TestBackend& backend) {
    const checkpoint_tests::SharedFolder folder(sw::make_mesh<dp>({2}, backend));
    const std::string path = folder / "state";
    const HostMesh mesh(backend);
    Floats weights(2), gradient(2);
    Parallel parallel;
    State state, twice, partial;
    ok(shardwise_parallel_create(mesh, shardwise_sgd_defaults(), over_dp(), parallel.out()));
    ok(shardwise_parallel_add(parallel, "w", flat(weights), flat(gradient), 0, nullptr));
    for (State* made : {&state, &twice, &partial}) ok(shardwise_state_create(mesh, made->out()));
    ok(shardwise_state_add_parallel(state, parallel));
    ok(shardwise_state_add_tensor(twice, "w", flat(gradient)));
    refused(shardwise_state_add_bytes(twice, "w", weights.data(), 1), "already has");
    ok(shardwise_state_add_parallel(twice, parallel));
    refused(shardwise_save(twice, path.c_str(), nullptr), "\"w\"");
    ok(shardwise_state_add_tensor(partial, "g", placed(flat(gradient), {}, {along("dp", SHARDWISE_PARTIAL)})));
    refused(shardwise_save(partial, path.c_str(), nullptr), "is partial");
    refused(shardwise_save(state, backend.rank() == 1 ? nullptr : path.c_str(), nullptr), "path");
    refused(shardwise_load(state, path.c_str(), nullptr), "state");
    if (backend.rank() == 1) parallel.reset();
    refused(shardwise_save(state, path.c_str(), nullptr), "has been destroyed");
    CHECK(!std::filesystem::exists(path));
  });
}

TEST_CASE("C: null handles and a failing transport give statuses") {
  refused(shardwise_backend_solo(nullptr), "null");
  refused(shardwise_grads_add(nullptr, "w", {}), "`grads`");
  refused(shardwise_grad_norm(nullptr, nullptr, nullptr), "`grads`");
  refused(shardwise_parallel_step(nullptr, nullptr, nullptr), "`parallel`");
  refused(shardwise_parallel_add(nullptr, "w", {}, {}, 0, nullptr), "`parallel`");
  refused(shardwise_save(nullptr, "folder", nullptr), "`state`");
  refused(shardwise_save_wait(nullptr), "`pending`");
  Grads grads;
  refused(shardwise_grads_create(nullptr, grads.out()), "`mesh`");

  Backend broken;
  Mesh mesh;
  const shardwise_axis axis{"dp", 2, false};
  refused(shardwise_backend_custom(0, 2, nullptr, nullptr, broken.out()), "`exchange`");
  ok(shardwise_backend_custom(0, 2, [](auto...) { return 7; }, nullptr, broken.out()));
  CHECK(shardwise_mesh_create(&axis, 1, broken, nullptr, mesh.out()) == SHARDWISE_MESH_FAILURE);
  CHECK(std::string(shardwise_last_error()).ends_with("exchange function returned 7"));
}

}  // namespace c_tests
