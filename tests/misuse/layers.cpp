// Misuse of given extents, indices, the layers and the experts. Each is right, or is refused with nothing written.
#include <shardwise/cblas.hpp>
#include <shardwise/train.hpp>

#include "../math/whole.hpp"

namespace {

using Ints = std::vector<std::int32_t>;

auto packed_ones(const Line& mesh, const Index& extents, std::int64_t width = 2) {
  auto rows = sw::zeros<float, Rows>(mesh, sw::shape(extents[0] + extents[1], width), {.extents = extents});
  sw::assign(rows, 1);
  return rows;
}

/// Each rank has two tokens, and each token has one expert.
auto routing_of(const Line& mesh, const Ints& own_choices, std::int64_t experts = 4) {
  return sw::route_to_experts<dp>(mesh, sw::view<Rows>(mesh, own_choices, sw::shape(4, 1)), experts);
}

}  // namespace

TEST_CASE("extents that do not fit, or differ between ranks or operands, are refused") {
  on_line(2, [](const Line& mesh) {
    const auto with = [&](const Index& extents) {
      return sw::zeros<float, Rows>(mesh, sw::shape(4, 2), {.extents = extents});
    };
    check_error([&] { with({1, 2}); }, {"add up to 4"});
    check_error([&] { with({5, -1}); }, {"0 or more"});
    check_error([&] { with({1, 1, 2}); }, {"for 2 blocks"});
    check_error([&] { std::ignore = sw::zeros<float>(mesh, sw::shape(4), {.extents = {1, 3}}); }, {"need a Shard"});
    check_error([&] { std::ignore = sw::sum(mesh, with(by_rank<Index>(mesh.rank(), {{1, 3}, {3, 1}}))); },
                {"in blocks of"});
    check_error([&] { std::ignore = sw::gather_extents<dp>(mesh, -mesh.rank()); }, {"negative"});

    auto rows = packed_ones(mesh, {1, 3});
    check_error([&] { rows += packed_ones(mesh, {3, 1}); }, {"other parts", "redistribute_into"});
    check_error([&] { rows += packed_ones(mesh, {2, 2}); }, {"other parts"});
    check_error([&] { std::ignore = sw::matmul(sw::transpose(rows), packed_ones(mesh, {2, 2})); }, {"other parts"});
    CHECK(sw::sum(mesh, rows) == 8);
    CHECK(sw::grad_norm(mesh, {.p = 1}, rows) == 8);
    // Extents that happen to be even are the same as none.
    CHECK(sw::dot(mesh, packed_ones(mesh, {2, 2}), sw::zeros<float, Rows>(mesh, sw::shape(4, 2)) + 1) == 8);

    auto even = with({2, 2});
    auto move = sw::plan(mesh, even, rows);
    move.start();
    move.wait();
    CHECK(sw::min(mesh, even) == 1);

    sw::AdamW optimizer(mesh);
    optimizer.add("w", even, rows);
    check_error([&] { optimizer.step(); }, {"given extents"});
    sw::StateDict state;
    state.add("rows", rows);
    check_error([&] { std::ignore = sw::gather_state(mesh, state); }, {"given extents"});
  });
  on_square(2, 2, [](const Square& mesh) {
    const auto from = sw::zeros<float, Rows>(mesh, sw::shape(4), {.extents = {1, 3}});
    auto to = sw::zeros<float, Rows>(mesh, sw::shape(4));
    check_error([&] { sw::redistribute_into(sw::submesh<tp>(mesh), to, from); }, {"submesh does not span"});
    check_error([&] { std::ignore = sw::gather_extents<dp>(mesh, mesh.coord(tp{})); }, {"extents"});
  });
}

TEST_CASE("interleaved rows are refused wherever their order matters") {
  on_line(2, [](const Line& mesh) {
    auto batch = sw::zeros<float, sw::Shard<1, dp>>(mesh, sw::shape(2, 4, 2));
    const auto rows = sw::flatten<0, 1>(batch);
    auto in_order = packed_ones(mesh, {4, 4});
    const auto whole = sw::zeros<float>(mesh, sw::shape(8, 2));
    const auto refused = [](sw::FunctionRef<void()> call) { check_error(call, {"interleave", "unflatten"}); };
    refused([&] { std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, rows); });
    refused([&] { std::ignore = sw::gather(mesh, 0, rows); });
    refused([&] { sw::redistribute_into(mesh, in_order, rows); });
    refused([&] { rows += in_order; });
    refused([&] { rows += whole; });
    refused([&] { std::ignore = sw::matmul(sw::transpose(whole), rows); });
    refused([&] { sw::fill_normal(rows, 1); });
    refused([&] { std::ignore = sw::iota<0>(rows); });
    refused([&] { std::ignore = sw::argmax<0>(mesh, rows); });
    refused([&] { std::ignore = sw::index_select<0>(rows, Ints{1}); });
    refused([&] { std::ignore = sw::eval(sw::unflatten<0>(rows, 2)); });
    check_error([&] { std::ignore = sw::eval(sw::unflatten<0, dp>(rows, 4)); }, {"was not flattened"});
    check_error([&] { std::ignore = sw::eval(sw::unflatten<0, dp>(in_order, 2)); }, {"was not flattened"});
    CHECK(sw::count_zeros(mesh, batch) == 16);
  });
}

TEST_CASE("an index out of range writes nothing, and index_add adds in order") {
  on_line(2, [](const Line& mesh) {
    auto table = sw::zeros<float>(mesh, sw::shape(3, 40));
    auto slices = sw::zeros<float>(mesh, sw::shape(3, 40));
    sw::assign(sw::transpose(slices), Floats{1e8F, -1e8F, 1});
    check_error([&] { sw::index_add<0>(table, Ints{0, 1, 3}, slices); }, {"index 2 is 3"});
    check_error([&] { sw::index_add<0>(table, Ints{0, 1}, slices); }, {"should pass 3"});
    check_error([&] { sw::index_add<0>(table, Ints{0, 1, 2}, table); }, {"overlaps"});
    check_error([&] { std::ignore = sw::index_select<0>(table, Ints{-1}); }, {"index 0 is -1"});
    check_error([&] { std::ignore = sw::embedding_backward(table, Ints{0, 1, 2}, slices, {.padding_idx = 3}); },
                {"padding_idx is 3"});
    CHECK(sw::count_zeros(mesh, table) == 120);
    sw::index_add<0>(table, Ints{1, 1, 1}, slices);  // any other order loses the 1
    sw::index_add<0>(table, Ints{7, 7, 2}, slices, {.ignore_index = 7});
    CHECK(sw::sum(mesh, table) == 80);
    const Ints tokens{0, mesh.rank() == 0 ? 1 : 3};
    check_error([&] { std::ignore = sw::embedding(mesh, table, sw::view<Rows>(mesh, tokens, sw::shape(4))); },
                {"token 1 is 3"});
  });
}

TEST_CASE("the layers refuse what does not fit on all ranks") {
  on_line(2, [](const Line& mesh) {
    const auto x = packed_ones(mesh, {1, 3});
    const Floats gain{1, 1};
    check_error([&] { std::ignore = sw::rms_norm(mesh, x, Floats{1}); }, {"each column"});
    check_error([&] { std::ignore = sw::rms_norm(mesh, x, gain, {.eps = 1.0 + mesh.rank()}); }, {"eps"});
    check_error([&] { std::ignore = sw::rms_norm(x, gain, {.eps = -1}); }, {"eps must be"});
    const auto normed = sw::rms_norm(x, gain);
    check_error([&] { std::ignore = sw::rms_norm_backward(mesh, sw::eval(x * 2), gain, normed, x); }, {"not that of"});
    check_error([&] { std::ignore = sw::rms_norm_backward(mesh, x, gain, normed, packed_ones(mesh, {2, 2})); },
                {"other parts"});

    const auto weight = sw::zeros<float>(mesh, sw::shape(5, 2));
    auto d_weight = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(5, 2));
    const Ints targets(x.local_shape()[0], 1);
    const auto fused = [&](const Ints& own, auto& gradient, const sw::LinearCrossEntropyOptions& options) {
      return sw::linear_cross_entropy(mesh, sw::Cblas{}, x, weight, own, gradient, options).mean_loss;
    };
    check_error([&] { fused(Ints(targets.size(), 4 + mesh.rank()), d_weight, {}); }, {"is 5"});
    check_error([&] { fused(targets, d_weight, {.label_smoothing = 1.5}); }, {"from 0 to 1"});
    check_error([&] { fused(targets, d_weight, {.scale = mesh.rank()}); }, {"scale"});
    check_error([&] { fused(targets, d_weight, {.chunk_rows = 0}); }, {"chunk_rows"});
    auto other = sw::zeros<float, sw::Partial<dp>>(mesh, sw::shape(4, 2));
    check_error([&] { fused(targets, other, {}); }, {"should have the shape"});
    CHECK(std::isnan(fused(targets, d_weight, {.ignore_index = 1})));
    CHECK(std::ranges::count(d_weight.elements(), 0.0F) == 10);
    CHECK(sw::linear_cross_entropy(mesh, sw::Cblas{}, x, weight, targets).mean_loss == doctest::Approx(std::log(5)));

    // A row of weight 0 is ignored, whatever its logits are.
    auto logits = packed_ones(mesh, {1, 3});
    auto weights = sw::sum<1>(logits);
    if (mesh.rank() == 0) logits.data()[0] = NAN, weights.data()[0] = 0;
    const auto loss = sw::cross_entropy(mesh, logits, sw::weighted(targets, weights));
    CHECK(loss.mean_loss == doctest::Approx(std::log(2)));
    CHECK(sw::count_non_finite(mesh, sw::cross_entropy_backward(logits, targets, loss, 1)) == 0);
    check_error([&] { std::ignore = sw::cross_entropy_backward(logits, targets, loss, 1, {.label_smoothing = 0.1}); },
                {"label_smoothing"});
    check_error(
        [&] {
          std::ignore = sw::cross_entropy(mesh, logits, sw::weighted(targets, sw::sum<1>(packed_ones(mesh, {2, 2}))));
        },
        {"other parts"});
  });
}

TEST_CASE("experts refuse choices, routings and rows that do not go together") {
  on_line(2, [](const Line& mesh) {
    check_error([&] { routing_of(mesh, {0, 3 + mesh.rank()}); }, {"choice 1 is 4"});
    check_error([&] { routing_of(mesh, {0, 1}, 4 + mesh.rank()); }, {"experts"});
    const auto routing = routing_of(mesh, {0, 2});
    const auto other = routing_of(mesh, {2, 0});  // its counts are the same
    const auto x = packed_ones(mesh, {2, 2});
    const auto gates = packed_ones(mesh, {2, 2}, 1);
    check_error([&] { std::ignore = sw::dispatch_rows(mesh, mesh.rank() == 0 ? routing : other, x); }, {"routing"});
    check_error([&] { std::ignore = sw::dispatch_rows(mesh, routing, packed_ones(mesh, {1, 3})); }, {"each token"});
    const auto rows = sw::dispatch_rows(mesh, routing, x);
    const auto weights = sw::zeros<float, Rows>(mesh, sw::shape(4, 2, 2));
    const auto hidden = sw::eval(sw::silu(sw::grouped_matmul(sw::Cblas{}, routing, rows, weights)));
    check_error([&] { std::ignore = sw::combine_rows(mesh, other, hidden, gates); }, {"another routing"});
    check_error([&] { std::ignore = sw::grouped_matmul(sw::Cblas{}, other, rows, weights); }, {"another routing"});
    check_error([&] { std::ignore = sw::eval(rows + sw::dispatch_rows(mesh, other, x)); }, {"different routings"});
    check_error([&] { std::ignore = sw::combine_rows(mesh, routing, rows, x); }, {"a column for each"});
    // These have the routed rows' extents, but were never dispatched.
    check_error([&] { std::ignore = sw::combine_rows(mesh, routing, x, gates); }, {"did not come from dispatch_rows"});
    check_error([&] { std::ignore = sw::dispatch_rows(mesh, routing, rows); }, {"already"});
    check_error(
        [&] {
          std::ignore =
              sw::grouped_matmul(sw::Cblas{}, routing, rows, sw::zeros<float, Rows>(mesh, sw::shape(3, 2, 2)));
        },
        {"4 experts"});
    CHECK(sw::sum(mesh, sw::combine_rows(mesh, routing, rows, gates)) == 8);
  });
  on_square(2, 2, [](const Square& mesh) {
    const Ints choices{mesh.coord(tp{})};
    check_error(
        [&] { std::ignore = sw::route_to_experts<dp>(mesh, sw::view<Rows>(mesh, choices, sw::shape(2, 1)), 2); },
        {"choices of experts"});

    // With the experts along tp, each dp group has its own copy of them, and their gradient is Partial along dp.
    using Tokens = sw::Shard<0, tp>;
    const Ints own{mesh.coord(dp{}), 1};
    const auto routing = sw::route_to_experts<tp>(mesh, sw::view<Rows, Tokens>(mesh, own, sw::shape(8, 1)), 3);
    CHECK(std::ranges::equal(routing.counts(), Index{2, 6, 0}));
    const auto rows =
        sw::dispatch_rows(mesh, routing, sw::eval(sw::zeros<float, Rows, Tokens>(mesh, sw::shape(8, 1)) + 1));
    auto gradient = sw::zeros<float, Tokens, sw::Partial<dp>>(mesh, sw::shape(3, 1, 1));
    sw::grouped_matmul_backward_into(sw::Cblas{}, gradient, routing, rows, rows);
    const auto whole = sw::redistribute<sw::Replicate<dp>, sw::Replicate<tp>>(mesh, gradient);
    CHECK(std::ranges::equal(whole.elements(), Floats{2, 6, 0}));
  });
}

TEST_CASE("a backward call refuses another gain or input than the forward call's, but not a rounded copy") {
  on_line(2, [](const Line& mesh) {
    auto x = sw::zeros<float, sw::Shard<1, dp>>(mesh, sw::shape(2, 4));
    sw::assign(x, Floats{1, 2, 3, 4});
    auto gain = sw::zeros<float>(mesh, sw::shape(4));
    sw::assign(gain, Floats{0.3F, 0.7F, 1.1F, 1.3F});
    const Floats bias(4);
    const auto rms = sw::rms_norm(mesh, x, gain);
    const auto layer = sw::layer_norm(mesh, x, gain, bias);
    check_error([&] { std::ignore = sw::layer_norm_backward(mesh, x, bias, layer, x); }, {"with the gain"});
    // Only rank 1 holds the columns that differ.
    check_error([&] { std::ignore = sw::rms_norm_backward(mesh, x, Floats{0.3F, 0.7F, 1.3F, 1.1F}, rms, x); },
                {"with the gain"});
    check_error([&] { std::ignore = sw::rms_norm_backward(mesh, sw::eval(-x), gain, rms, x); }, {"not that of"});
    CHECK_NOTHROW(std::ignore = sw::rms_norm_backward(mesh, x, sw::cast<sw::bf16>(gain), rms, x));
    CHECK_NOTHROW(std::ignore = sw::rms_norm_backward(mesh, x, sw::local_block<Rows>(gain), rms, x));
  });
}

TEST_CASE("weighted targets own their temporaries, and notice that a named tensor is gone") {
  on_line(2, [](const Line& mesh) {
    const auto logits = packed_ones(mesh, {2, 2});
    const auto kept = sw::weighted(Ints{0, 1}, sw::sum<1>(logits));
    CHECK(sw::cross_entropy(mesh, logits, kept).total_weight == 8);

    Ints targets{0, 1};
    auto weights = std::optional(sw::sum<1>(logits));
    const auto named = sw::weighted(targets, *weights);
    targets[1] = -100;
    *weights *= 3;
    CHECK(sw::cross_entropy(mesh, logits, named, {.ignore_index = -100}).total_weight == 12);
    weights.reset();
    check_error([&] { std::ignore = sw::cross_entropy(mesh, logits, named, {.ignore_index = -100}); }, {"destroyed"});
  });
}

TEST_CASE("the losses refuse row weights that differ between the vocabulary's shards, even with one sum") {
  on_line(2, [](const Line& mesh) {
    const Floats own = mesh.rank() == 0 ? Floats{1, 2} : Floats{2, 1};
    const auto targets = sw::weighted(Ints{0, 1}, sw::view(mesh, own));
    const auto x = sw::eval(sw::zeros<float>(mesh, sw::shape(2, 1)) + 1);
    const auto weight = sw::zeros<float, Rows>(mesh, sw::shape(2, 1));
    auto d_weight = sw::eval(weight);
    check_error([&] { std::ignore = sw::linear_cross_entropy(mesh, sw::Cblas{}, x, weight, targets, d_weight); },
                {"targets or weights"});
    CHECK(d_weight.data()[0] == 0);
    const auto logits = sw::matmul(x, sw::transpose(weight));
    check_error([&] { std::ignore = sw::cross_entropy(mesh, logits, targets); }, {"targets or weights"});
  });
}

TEST_CASE("the fused loss leaves the weight's gradient as it was if replicas differ") {
  on_square(2, 2, [](const Square& mesh) {
    auto x = sw::zeros<float, Rows>(mesh, sw::shape(4, 1));
    sw::assign(x, 1);
    x.data()[1] += static_cast<float>(mesh.coord(tp{}));  // only the last chunk differs
    Floats table{1, 2};
    const auto weight = sw::view(mesh, table, sw::shape(2, 1));
    Floats gradient{5, 6};
    const auto d_weight = sw::view<sw::Partial<dp>>(mesh, gradient, sw::shape(2, 1));
    const auto learn = [&] {
      std::ignore = sw::linear_cross_entropy(mesh, sw::Cblas{}, x, weight, Ints{0, 0}, d_weight, {.chunk_rows = 1});
    };
    check_error(learn, {"replicated tensors differ"});
    CHECK(gradient == Floats{5, 6});
    sw::assign(x, 1);
    learn();
    CHECK(gradient[1] == doctest::Approx(6 + 0.5 / (1 + std::exp(-1))));
  });
}

TEST_CASE("both losses count a row of weight 0 as kept, and one with the ignored target as not") {
  on_line(2, [](const Line& mesh) {
    const auto x = packed_ones(mesh, {3, 3});
    const Floats own{0, 2, 5};
    const auto targets = sw::weighted(Ints{0, 1, -100}, sw::view<Rows>(mesh, own, sw::shape(6)));
    const auto check = [](const auto& loss) {
      CHECK(loss.kept_rows == 4);
      CHECK(loss.total_weight == 4);
    };
    check(sw::cross_entropy(mesh, x, targets, {.ignore_index = -100}));
    check(sw::linear_cross_entropy(mesh, sw::Cblas{}, x, sw::zeros<float>(mesh, sw::shape(2, 2)), targets,
                                   {.ignore_index = -100}));
  });
}

TEST_CASE("what only some ranks get wrong in a local call is reported on all by a collective one") {
  on_line(2, [](const Line& mesh) {
    // Rank 1 has one row, so its strides allow the merge, and those of rank 0 do not.
    const auto rows = sw::zeros<float, Rows>(mesh, sw::shape(3, 2));
    const auto flat = sw::flatten(sw::transpose(rows));
    CHECK(flat.local_size() == (mesh.rank() == 0 ? 0 : 2));
    check_error([&] { std::ignore = sw::sum(mesh, flat); }, {"rank 0", "strides"});

    auto table = sw::zeros<float>(mesh, sw::shape(2, 1));
    auto slices = sw::zeros<float>(mesh, sw::shape(2, 1));
    sw::assign(slices, 1);
    sw::index_add<0>(table, Ints{0, mesh.rank()}, slices);
    check_error([&] { std::ignore = sw::grad_norm(mesh, table); }, {"differ"});
  });
}
