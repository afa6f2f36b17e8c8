// The C interface gives what the C++ one does.
#include <cmath>

#include "support.hpp"

#if defined(SHARDWISE_WITH_GLOO)
#include <shardwise/gloo.hpp>
#endif

namespace c_tests {
namespace {

template <class T>
std::vector<T> wave(std::size_t count, int seed) {
  std::vector<T> values(count);
  for (std::size_t i = 0; i < count; ++i)
    values[i] = T(static_cast<float>(std::sin(0.7 * static_cast<double>(i) + seed)));
  return values;
}

template <class T>
void refill(std::vector<T>& values, int seed) {
  std::ranges::copy(wave<T>(values.size(), seed), values.begin());
}

template <class T>
bool same_bits(const std::vector<T>& a, const std::vector<T>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(T)) == 0;
}

/// Trains one parameter in two rounds a step through both interfaces.
template <class W, class G, class Options>
void check_steps_agree(const TestBackend& backend, const Options& rule, const shardwise_group_options& c_rule,
                       bool masters = true) {
  auto weights = wave<W>(101, 0), c_weights = weights;
  std::vector<G> gradient(101), c_gradient(101);
  auto mesh = sw::make_mesh<dp>({backend.size()}, backend);
  sw::Optimizer optimizer{mesh, rule};
  sw::DataParallel parallel{optimizer, sw::Partial<dp>{}, {.master_weights = masters}};
  parallel.add("w", weights, gradient);

  const HostMesh c_mesh(backend);
  Parallel c_parallel;
  shardwise_parallel_options layout = over_dp();
  layout.no_master_weights = !masters;
  shardwise_parameter handle{};
  ok(shardwise_parallel_create(c_mesh, c_rule, layout, c_parallel.out()));
  ok(shardwise_parallel_add(c_parallel, "w", flat(c_weights), flat(c_gradient), 0, &handle));
  shardwise_step_options options{};
  options.max_norm = 2;
  options.norm = shardwise_norm_defaults();
  options.norm.loss_scale = 4;

  for (int step = 0; step < 3; ++step) {
    refill(gradient, step + backend.rank()), refill(c_gradient, step + backend.rank());
    parallel.accumulate();
    ok(shardwise_parallel_accumulate(c_parallel));
    refill(gradient, 9 * step), refill(c_gradient, 9 * step);
    const sw::StepResult expected = parallel.step({.max_norm = 2, .norm = {.loss_scale = 4}});
    shardwise_step_result result{};
    ok(shardwise_parallel_ready(c_parallel, handle));
    ok(shardwise_parallel_step(c_parallel, &options, &result));
    CHECK((result.clip.norm == expected.norm && result.clip.scale == expected.scale && result.clip.finite));
  }
  CHECK(same_bits(weights, c_weights));
  CHECK(!same_bits(weights, wave<W>(101, 0)));
}

shardwise_group_options plain_sgd(double lr) {
  shardwise_group_options sgd = shardwise_sgd_defaults();
  sgd.lr = lr;
  return sgd;
}

/// One step of SGD at a rate of 1/2, from 4 with the gradients 1 and 2.
template <class W, class G>
void check_types(const HostMesh& mesh, int rank) {
  std::vector<W> weights(3, W(4.0F));
  std::vector<G> gradient(3, G(static_cast<float>(rank + 1)));
  Parallel parallel;
  ok(shardwise_parallel_create(mesh, plain_sgd(0.5), over_dp(), parallel.out()));
  ok(shardwise_parallel_add(parallel, "w", flat(weights), flat(gradient), 0, nullptr));
  ok(shardwise_parallel_step(parallel, nullptr, nullptr));
  CHECK(same_bits(weights, std::vector<W>(3, W(2.5F))));
}

}  // namespace

TEST_CASE("C: the norm and the clip take each placement and type") {
  on_ranks(4, [](const TestBackend& backend) {
    const HostMesh mesh(backend, {{"pp", 2, true}, {"dp", 2, false}});
    int coord = -1;
    ok(shardwise_mesh_coord(mesh, "dp", &coord));
    CHECK(coord == backend.rank() % 2);
    ok(shardwise_mesh_set_threads(mesh, 1));

    Floats shard(coord == 0 ? 2 : 1, 1), strided{1, 9, 1, 9}, padded{1, 9};
    std::vector<sw::bf16> tied(2, sw::bf16(1.0F));
    std::vector<sw::f16> ragged(coord, sw::f16(2.0F));
    std::vector<double> partial{coord == 0 ? 1.0 : 3.0};
    const int stages[] = {0, 1};
    const std::int64_t stride = 2;
    Grads grads;
    ok(shardwise_grads_create(mesh, grads.out()));
    ok(shardwise_grads_add(grads, "shard", placed(flat(shard), {3}, {along("dp", SHARDWISE_SHARD)})));
    ok(shardwise_grads_add(grads, "ragged", placed(flat(ragged), {}, {along("dp", SHARDWISE_RAGGED)})));
    ok(shardwise_grads_add(grads, "partial",
                           placed(flat(partial), {}, {along("dp", SHARDWISE_PARTIAL, SHARDWISE_AVG)})));
    shardwise_tensor tensor = flat(tied);
    tensor.stages = stages, tensor.stage_count = 2;
    ok(shardwise_grads_add(grads, "tied", placed(tensor, {}, {along("pp", SHARDWISE_TIED)})));
    tensor = flat(strided), tensor.strides = &stride;
    ok(shardwise_grads_add(grads, "strided", placed(tensor, {2}, {})));
    tensor = flat(padded), tensor.padded = true;
    ok(shardwise_grads_add(grads, "padded", placed(tensor, {1}, {})));

    shardwise_norm_options options = shardwise_norm_defaults();
    options.p = 1, options.eps = 0;
    float norm = 0;
    ok(shardwise_grad_norm(grads, &options, &norm));
    CHECK(norm == 2 * (3 + 2 + 2 + 2 + 1) + 2);
    shardwise_clip_result result{};
    ok(shardwise_clip_scale(grads, 11, &options, &result));
    CHECK((result.norm == 22 && result.scale == 0.5 && result.finite && shard[0] == 1));
    ok(shardwise_clip_grad_norm(grads, 0, &options, &result));
    CHECK((result.norm == 22 && result.scale == 1 && shard[0] == 1));
    ok(shardwise_clip_grad_norm(grads, 11, &options, nullptr));
    CHECK((shard[0] == 0.5 && strided == Floats{0.5, 9, 0.5, 9} && padded == Floats{0.5, 9}));

    if (backend.rank() == 3) shard[0] = NAN;
    ok(shardwise_clip_grad_norm(grads, 1, nullptr, &result));
    CHECK((!result.finite && padded[0] == 0.5));
  });
}

TEST_CASE("C: the data-parallel step has the bits of the C++ one") {
  on_ranks(3, [](const TestBackend& backend) {
    check_steps_agree<float, float>(backend, sw::AdamWOptions{}, shardwise_adamw_defaults());
    shardwise_group_options adamw{SHARDWISE_ADAMW, 0.1, 0.2, 0.3, 0.4, 0.5, 0, 0, false, true, 7};
    const sw::AdamWOptions same{
        .lr = 0.1, .beta1 = 0.3, .beta2 = 0.4, .eps = 0.5, .weight_decay = 0.2, .rounding_seed = 7};
    for (const bool masters : {true, false}) check_steps_agree<sw::bf16, sw::bf16>(backend, same, adamw, masters);
    shardwise_group_options sgd = plain_sgd(0.1);
    sgd.momentum = 0.5, sgd.dampening = 0.25, sgd.weight_decay = 0.125;
    check_steps_agree<float, float>(
        backend, sw::SgdOptions{.lr = 0.1, .momentum = 0.5, .dampening = 0.25, .weight_decay = 0.125}, sgd);
  });
}

TEST_CASE("C: weights and gradients may differ in type") {
  on_ranks(2, [](const TestBackend& backend) {
    const HostMesh mesh(backend);
    check_types<float, sw::bf16>(mesh, backend.rank());
    check_types<sw::f16, float>(mesh, backend.rank());
    check_types<sw::bf16, sw::f16>(mesh, backend.rank());
    check_types<double, float>(mesh, backend.rank());
    check_types<double, double>(mesh, backend.rank());
  });
}

TEST_CASE("C: groups, averages, a second axis, sitting out, skipping and discarding") {
  on_ranks(4, [](const TestBackend& backend) {
    const HostMesh mesh(backend, {{"dp", 2, false}, {"tp", 2, false}});
    shardwise_parallel_options layout = over_dp();
    layout.averages = true;
    Parallel parallel;
    ok(shardwise_parallel_create(mesh, plain_sgd(1), layout, parallel.out()));
    int slow = 0;
    ok(shardwise_parallel_add_group(parallel, plain_sgd(0.5), &slow));
    Floats split{8, 8}, split_gradient(2), gain{8}, gain_gradient(1);
    shardwise_parameter gain_handle{};
    ok(shardwise_parallel_add(parallel, "split", placed(flat(split), {4}, {along("tp", SHARDWISE_SHARD)}),
                              placed(flat(split_gradient), {4}, {along("tp", SHARDWISE_SHARD)}), 0, nullptr));
    ok(shardwise_parallel_add(parallel, "gain", flat(gain),
                              placed(flat(gain_gradient), {}, {along("tp", SHARDWISE_PARTIAL)}), slow, &gain_handle));
    const auto backward = [&] { split_gradient[0] = gain_gradient[0] = backend.rank() < 2 ? 1 : 3; };
    backward();
    const shardwise_step_options left_out{};
    ok(shardwise_parallel_step(parallel, &left_out, nullptr));
    CHECK((split == Floats{6, 8} && gain[0] == 6));

    backward();
    ok(shardwise_parallel_discard(parallel));
    backward();
    ok(shardwise_parallel_set_group(parallel, 0, plain_sgd(2)));
    ok(shardwise_parallel_sit_out(parallel, gain_handle));
    ok(shardwise_parallel_step(parallel, nullptr, nullptr));
    CHECK((split == Floats{2, 8} && gain[0] == 6));

    backward();
    shardwise_step_options options{};
    options.skip_above = 1;
    shardwise_step_result result{};
    ok(shardwise_parallel_step(parallel, &options, &result));
    CHECK((result.skipped && split == Floats{2, 8} && split_gradient[0] == 0));
  });
}

TEST_CASE("C: the state may be split along one of two axes") {
  on_ranks(4, [](const TestBackend& backend) {
    const HostMesh mesh(backend, {{"node", 2, false}, {"gpu", 2, false}});
    const char* const names[] = {"node", "gpu"};
    shardwise_parallel_options layout{};
    layout.axes = names, layout.axis_count = 2, layout.state_axes = names + 1, layout.state_axis_count = 1;
    Floats weights(5, 8), gradient(5, static_cast<float>(backend.rank()));
    Parallel parallel;
    ok(shardwise_parallel_create(mesh, plain_sgd(1), layout, parallel.out()));
    ok(shardwise_parallel_add(parallel, "w", flat(weights), flat(gradient), 0, nullptr));
    ok(shardwise_parallel_step(parallel, nullptr, nullptr));
    CHECK(weights == Floats(5, 2));
  });
}

TEST_CASE("C: a checkpoint has the bytes of the C++ one, and loads") {
  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    const checkpoint_tests::SharedFolder folder(mesh);
    Floats weights(7, 1), gradient(7, 1), slice(1 + backend.rank(), 2);
    std::array<std::uint8_t, 3> bytes{1, 2, 3};
    {
      sw::AdamW optimizer{mesh};
      sw::DataParallel parallel{optimizer, sw::Partial<dp>{}};
      parallel.add("w", weights, gradient);
      parallel.step();
      sw::StateDict own;
      own.add("slice", sw::view<sw::Ragged<dp>>(mesh, slice, {.offset = backend.rank(), .total = 3}));
      own.add("bytes", bytes);
      sw::save(mesh, {parallel.state(), own}, folder / "cpp");
    }
    const Floats trained = weights;
    std::ranges::fill(weights, 0), std::ranges::fill(slice, 0), bytes = {};

    HostMesh c_mesh(backend);
    Parallel parallel;
    State state;
    ok(shardwise_parallel_create(c_mesh, shardwise_adamw_defaults(), over_dp(), parallel.out()));
    ok(shardwise_state_create(c_mesh, state.out()));
    c_mesh.reset();
    ok(shardwise_state_add_parallel(state, parallel));
    ok(shardwise_parallel_add(parallel, "w", flat(weights), flat(gradient), 0, nullptr));
    refused(shardwise_load(state, (folder / "cpp").c_str(), nullptr), "slice");
    shardwise_load_options partly{};
    partly.ignore_extra = true;
    ok(shardwise_load(state, (folder / "cpp").c_str(), &partly));
    CHECK(weights == trained);

    shardwise_tensor tensor = flat(slice);
    tensor.offset = backend.rank(), tensor.total = 3;
    ok(shardwise_state_add_tensor(state, "slice", placed(tensor, {}, {along("dp", SHARDWISE_RAGGED)})));
    ok(shardwise_state_add_bytes(state, "bytes", bytes.data(), bytes.size()));
    ok(shardwise_load(state, (folder / "cpp").c_str(), nullptr));
    CHECK((slice[0] == 2 && bytes[2] == 3));
    ok(shardwise_save(state, (folder / "c").c_str(), nullptr));
    shardwise_save_options narrow{};
    narrow.cast = SHARDWISE_BF16;
    ok(shardwise_save(state, (folder / "narrow").c_str(), &narrow));
    CHECK(sw::list_tensors(folder / "narrow")[1].dtype == "BF16");

    shardwise_pending_save* pending = nullptr;
    ok(shardwise_save_async(state, (folder / "background").c_str(), nullptr, &pending));
    state.reset(), parallel.reset();
    for (int time = 0; time < 2; ++time) ok(shardwise_save_wait(&pending));
    for (const char* name : {"c", "background"})
      CHECK((checkpoint_tests::contents_of(folder / name) == checkpoint_tests::contents_of(folder / "cpp")));
  });
}

#if defined(SHARDWISE_WITH_GLOO)
TEST_CASE("C: a mesh over the trainer's Gloo context") {
  on_ranks(2, [](const TestBackend& backend) {
    Backend gloo;
    ok(shardwise_backend_gloo(sw::Gloo::through(backend).context(), 20'000, gloo.out()));
    const shardwise_axis axis{"dp", 2, false};
    Mesh mesh;
    Grads grads;
    Floats mine{backend.rank() == 0 ? 3.0F : 4.0F};
    ok(shardwise_mesh_create(&axis, 1, gloo, nullptr, mesh.out()));
    ok(shardwise_grads_create(mesh, grads.out()));
    ok(shardwise_grads_add(grads, "w", placed(flat(mine), {2}, {along("dp", SHARDWISE_SHARD)})));
    float norm = 0;
    ok(shardwise_grad_norm(grads, nullptr, &norm));
    CHECK(norm == 5);
  });
}
#endif

}  // namespace c_tests
