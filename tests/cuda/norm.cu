// The norm and clip on CUDA: the same bits as the oracle, offloaded gradients, streams, graphs and bad input.
#include <algorithm>
#include <cmath>

#include "../support/oracle.hpp"
#include "gpu.cuh"

namespace {

using oracle::bits_of;
using oracle::from_bits;
using S = sw::Shard<0, dp>;
constexpr sw::NormOptions no_eps{.eps = 0};

/// A tensor on the GPU at an odd address, perhaps strided, with NaN all around it.
template <class T>
struct Sample {
  static constexpr sw::DType type = sw::dtype_of<T>;
  std::int64_t rows, columns, offset, step, pitch;
  std::vector<std::uint64_t> bits;
  OnDevice<T> memory;

  Sample(std::mt19937_64& random, oracle::Data kind, bool large, cudaStream_t stream)
      : rows(static_cast<std::int64_t>(large ? 53 : random() % 4)),
        columns(static_cast<std::int64_t>(random() % 2 == 0 && !large ? random() % 12 : random() % 2500)),
        offset(static_cast<std::int64_t>(random() % 9)),
        step(random() % 6 == 0 ? 2 : 1),
        pitch(std::max<std::int64_t>(1, columns * step) + (random() % 4 == 0 ? 5 : 0)),
        bits(oracle::generate(random, type, kind, rows * columns)),
        memory(spread(bits), stream) {}

  [[nodiscard]] std::vector<T> spread(const std::vector<std::uint64_t>& values) const {
    std::vector<T> all(offset + rows * pitch + 9, from_bits<T>(~std::uint64_t{0}));
    for (std::int64_t i = 0; i < rows * columns; ++i)
      all[offset + i / columns * pitch + i % columns * step] = from_bits<T>(values[i]);
    return all;
  }

  [[nodiscard]] auto view(const GpuLine& mesh) const {
    return sw::view(mesh, memory.span(offset), sw::shape(rows, columns), {.strides = {pitch, step}});
  }

  /// The host's kernels, which the oracle has checked, say what the edit should give.
  template <class Edit>
  void check(Edit edit) const {
    std::vector<T> dense(bits.size());
    std::ranges::transform(bits, dense.begin(), [](std::uint64_t pattern) { return from_bits<T>(pattern); });
    edit(dense);
    std::vector<std::uint64_t> edited(dense.size());
    std::ranges::transform(dense, edited.begin(), [](const T& value) { return bits_of(value); });
    const std::vector<T> expected = spread(edited);
    const bool same = std::memcmp(memory.read().data(), expected.data(), expected.size() * sizeof(T)) == 0;
    CHECK(same);
  }
};

void check_against_oracle(GpuRank& rank, unsigned seed) {
  CAPTURE(seed);
  std::mt19937_64 random(seed);
  const int p = static_cast<int>(seed % 3);
  const auto kind = static_cast<oracle::Data>(seed / 3 % 6);
  const Sample<float> floats(random, kind, seed % 4 == 0, rank.stream);
  const Sample<__nv_bfloat16> brains(random, kind, seed % 4 == 1, rank.stream);
  const Sample<__half> halves(random, kind, seed % 4 == 2, rank.stream);
  oracle::Norm norm(p);
  const auto each = [&](auto visit) { visit(floats), visit(brains), visit(halves); };
  each([&](const auto& sample) {
    for (const std::uint64_t bits : sample.bits) norm.add(sample.type, bits);
  });
  const auto views = std::tuple(floats.view(rank.mesh), brains.view(rank.mesh), halves.view(rank.mesh));
  const sw::NormOptions options{.p = p == 0 ? sw::inf : p, .eps = 0};
  CHECK(bits_of(sw::grad_norm(rank.mesh, options, views)) == norm.bits());
  sw::DeviceClipResult out;
  const double limit = seed % 5 == 0 ? 1e-42 : 1e-3;
  if (seed % 2 == 0) sw::clip_grad_norm_async(rank.mesh, out, limit, options, views);
  const sw::ClipResult result = seed % 2 == 0 ? out.get() : sw::clip_grad_norm(rank.mesh, limit, options, views);
  CHECK(bits_of(result.norm) == norm.bits());
  each([&](const auto& sample) { sample.check([&](auto& dense) { sw::scale_grads(result.scale, dense); }); });
}

}  // namespace

TEST_CASE("the GPU gives the oracle's bits for any type, alignment and stride") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [](GpuRank& rank) {
      for (unsigned seed = 0; seed < 36; ++seed) check_against_oracle(rank, seed + 36 * rank.mesh.size());
    });
  }
}

TEST_CASE("f64, other orders and clamping agree with the host") {
  on_gpus(1, [](GpuRank& rank) {
    std::mt19937_64 random(1);
    for (const oracle::Data kind : {oracle::Data::bell, oracle::Data::any_exponent, oracle::Data::subnormal}) {
      const Sample<double> doubles(random, kind, true, rank.stream);
      std::vector<double> dense(doubles.bits.size());
      std::ranges::transform(doubles.bits, dense.begin(), [](std::uint64_t bits) { return from_bits<double>(bits); });
      for (const double p : {0.9, 1.0, 2.0, 3.0}) {
        const sw::NormOptions options{.p = p, .loss_scale = kind == oracle::Data::any_exponent ? 0x1p40 : 1};
        const double ratio =
            sw::grad_norm<double>(options, doubles.view(rank.mesh)) / sw::grad_norm<double>(options, dense);
        CHECK(std::fabs(ratio - 1) < 1e-12);
      }
      sw::scale_grads(0.3, doubles.view(rank.mesh));
      sw::clip_grad_value(rank.mesh, 0.1, doubles.view(rank.mesh));
      doubles.check([](auto& values) { sw::scale_grads(0.3, values), sw::clip_grad_value(0.1, values); });
      const Sample<__half> halves(random, kind, true, rank.stream);
      sw::clip_grad_value(0.1, halves.view(rank.mesh));
      halves.check([](auto& values) { sw::clip_grad_value(0.1, values); });
    }
  });
}

TEST_CASE("a tie is settled by the exact pass, across both devices and ranks") {
  on_gpus(2, [](GpuRank& rank) {
    for (const float extra : {0.0F, from_bits<float>(1)}) {
      // The 1-norm is 2^24 + 1, and then a hair more.
      const OnDevice<float> device(rank.mesh.rank() == 0 ? Floats(8192, 2048) : Floats{0.5, extra}, rank.stream);
      Floats host{0.25};
      const auto grads =
          std::tuple(sw::view<sw::Ragged<dp>>(rank.mesh, device.span()), sw::view<sw::Ragged<dp>>(rank.mesh, host));
      const float expected = bits_of(extra) == 0 ? 16777216.0F : 16777218.0F;
      CHECK(sw::grad_norm(rank.mesh, {.p = 1}, grads) == expected);
      sw::DeviceClipResult out;
      sw::clip_scale_async(rank.mesh, out, 1.0F, {.p = 1}, grads);
      CHECK(out.get().norm == expected);
    }
  });
}

TEST_CASE("NaN in a head, a packet or a tail, of any copy, stops the clip") {
  on_gpus(2, [](GpuRank& rank) {
    sw::DeviceClipResult out;
    for (const std::size_t at : {1, 3, 4, 9, 4500, 5000}) {
      for (const double p : {1.0, 2.0, 3.0, sw::inf}) {
        Floats values(5001, 1);
        if (rank.mesh.rank() == static_cast<int>(at % 2)) values[at] = std::nanf("");
        const OnDevice<float> device(values, rank.stream);
        CHECK(std::isnan(sw::clip_grad_norm(rank.mesh, 1.0F, {.p = p}, device.span(1)).norm));
        sw::clip_grad_norm_async(rank.mesh, out, 1.0F, {.p = p}, device.span(1));
        CHECK_FALSE(out.get().finite);
        CHECK(device.read()[2] == 1);
      }
    }
  });
}

TEST_CASE("offloaded gradients clip with NCCL alone, after the copy that brings them") {
  on_gpus(2, [](GpuRank& rank) {
    const OnDevice<float> produced({by_rank(rank.mesh.rank(), {3.0F, 4.0F})}, rank.stream);
    const auto offloaded = sw::detail::allocate_pinned<float>();
    OnDevice<float> plain({12}, rank.stream);
    sw::GradSet grads{rank.mesh};
    grads.add("offloaded", sw::view<S>(rank.mesh, std::span(offloaded.get(), 1), sw::shape(2)));
    grads.add("plain", plain.span());
    sw::DeviceClipResult out;
    for (const bool asynchronous : {false, true}) {
      *offloaded = 0;
      plain.write({12});
      stall(rank.stream);
      sw::detail::copy_async(offloaded.get(), produced.data(), sizeof(float), rank.stream);
      if (asynchronous) sw::clip_grad_norm_async(rank.mesh, out, 6.5F, no_eps, grads);
      CHECK((asynchronous ? out.get() : clip_in_host_code(rank.mesh, 6.5F, grads)).norm == 13);
      CHECK(*offloaded == by_rank(rank.mesh.rank(), {1.5F, 2.0F}));
      CHECK(plain.read()[0] == 6);
    }
    CHECK(sw::grad_norm(rank.mesh, Floats{3, 4}) == 5);
  });
}

TEST_CASE("work is ordered among the tensors' streams, and results wait for it") {
  on_gpus(1, [](GpuRank& rank) {
    const sw::detail::OwnedStream streams[] = {sw::detail::make_stream(), sw::detail::make_stream()};
    OnDevice<float> a({0}, streams[0].get());
    OnDevice<float> b({0}, streams[1].get());
    sw::DeviceClipResult out;
    check_error([&] { std::ignore = out.get(); }, {"not been passed"});
    for (int way = 0; way < 4; ++way) {
      stall(streams[1].get());
      a.write({3});
      b.write({4});
      if (way == 0) CHECK(sw::clip_grad_norm(rank.mesh, 2.5F, no_eps, a.span(), b.span()).norm == 5);
      if (way == 1) CHECK(sw::clip_grad_norm(2.5F, no_eps, a.span(), b.span()).norm == 5);
      if (way == 2) sw::clip_grad_norm_async(rank.mesh, out, 2.5F, no_eps, a.span(), b.span());
      if (way == 3) sw::clip_grad_norm_async(out, 2.5F, no_eps, a.span(), b.span());
      CHECK(b.read()[0] == 2);
      CHECK(a.read()[0] == 1.5);
    }
    // Two lists in flight at once, led by different streams.
    sw::clip_grad_norm_async(out, 1.0F, no_eps, b.span());
    stall(streams[0].get());
    sw::clip_scale_async(out, 0.75F, no_eps, a.span());
    CHECK(out.get().norm == 1.5);
    CHECK(OnDevice<sw::DeviceClip>::download(out.device_data(), 1, streams[0].get())[0].scale == 0.5);
    CHECK(a.read()[0] == 1.5);
    CHECK(b.read()[0] == 1);
  });
}

TEST_CASE("a captured clip decides anew on each replay") {
  for (const int ranks : {1, 2}) {
    on_gpus(ranks, [](GpuRank& rank) {
      const auto trainer_stream = sw::detail::make_stream();
      for (cudaStream_t stream : {rank.stream, trainer_stream.get()}) {
        OnDevice<float> values({0, 0}, stream);
        OnDevice<float> other({8}, stream);
        sw::DeviceClipResult out;
        if (stream == rank.stream) std::ignore = sw::grad_norm(rank.mesh, values.span());
        const Graph graph(stream, [&] { sw::clip_grad_norm_async(rank.mesh, out, 2.5F, no_eps, values.span()); });
        CHECK(sw::grad_norm(rank.mesh, other.span()) == 8);  // another list must not disturb the graph's
        values.write({3, 4});
        graph.replay();
        CHECK(values.read() == Floats{1.5, 2});
        values.write({0.75, 1});
        graph.replay();
        CHECK(values.read() == Floats{0.75, 1});
        CHECK(out.get().norm == 1.25);
        const auto elsewhere = sw::detail::make_stream();
        values.write({6, 8});
        CHECK(values.read()[0] == 6);
        stall(elsewhere.get());
        graph.replay(elsewhere.get());
        CHECK(out.get(elsewhere.get()).norm == 10);
      }
    });
  }
}

TEST_CASE("host tensors and blocking calls cannot be captured") {
  on_gpus(1, [](GpuRank& rank) {
    const OnDevice<float> device({3}, rank.stream);
    Floats host{4};
    sw::DeviceClipResult out;
    const Graph graph(rank.stream, [&] {
      check_error([&] { sw::clip_grad_norm(rank.mesh, 1.0F, device.span()); }, {"cannot be captured"});
      sw::clip_grad_norm_async(rank.mesh, out, 1.0F, device.span(), host);
    });
    graph.replay();
    check_error([&] { std::ignore = out.get(); }, {"gradient 1", "CUDA graph"});
    CHECK(device.read()[0] == 3);
  });
}

TEST_CASE("asynchronous errors suppress the write on all ranks, and wait for get") {
  on_gpus(2, [](GpuRank& rank) {
    const GpuLine& mesh = rank.mesh;
    const OnDevice<float> own({by_rank(mesh.rank(), {3.0F, 4.0F})}, rank.stream);
    const OnDevice<float> same({1, 2}, rank.stream);
    const auto w = sw::view<S>(mesh, own.span(), sw::shape(2));
    sw::DeviceClipResult out;
    const auto throws = [&](std::string_view why) { check_error([&] { std::ignore = out.get(); }, {why}); };
    sw::clip_grad_norm_async(mesh, out, 1.0F, own.span());
    throws("replicated tensors differ");
    sw::clip_grad_norm_async(mesh, out, 1.0F + static_cast<float>(mesh.rank()), w);
    throws("rank 1 made another call");
    sw::clip_grad_norm_async(mesh, out, 1.0F, w, same.span(mesh.rank()));
    throws("listed different ones");
    sw::clip_grad_norm_async(mesh, out, 1.0F, w, sw::view(mesh, same.span(mesh.rank()), sw::shape(2)));
    sw::clip_scale_async(mesh, out, 1.0F, w);  // a later success does not hide it
    throws(mesh.rank() == 1 ? "should have 2 elements" : "rank 1 had bad input");
    CHECK(out.get().norm == 5);
    CHECK(own.read()[0] == by_rank(mesh.rank(), {3.0F, 4.0F}));
  });
}

TEST_CASE("copies are compared across devices") {
  on_gpus(2, [](GpuRank& rank) {
    std::mt19937_64 random(3);
    std::vector<sw::bf16> values;
    for (const auto bits : oracle::generate(random, sw::DType::bf16, oracle::Data::bell, 40003))
      values.push_back(from_bits<sw::bf16>(bits));
    OnDevice<sw::bf16> device(values, rank.stream);
    sw::GradSet grads{rank.mesh};
    if (rank.mesh.rank() == 0) grads.add("gain", std::span(values).subspan(3));
    if (rank.mesh.rank() == 1) grads.add("gain", device.span(3));
    sw::DeviceClipResult out;
    sw::clip_scale_async(rank.mesh, out, 1.0F, grads);  // it has only the sketches to go by
    CHECK(out.get().norm == sw::grad_norm(rank.mesh, grads));
    sw::check_replicas(rank.mesh, grads);
    auto changed = values;
    changed[40000] = sw::bf16{30};
    device.write(changed);
    check_error([&] { sw::clip_grad_norm(rank.mesh, 1.0F, grads); }, {"rank 1: \"gain\""});
    check_error([&] { sw::check_replicas(rank.mesh, grads); }, {"element 39997"});
  });
}

TEST_CASE("memory that is not where it was declared is named") {
  on_gpus(1, [](GpuRank& rank) {
    const OnDevice<float> device({3}, rank.stream);
    Floats host{4};
    sw::GradSet grads{rank.mesh};
    grads.add("on host", sw::cuda_span(host.data(), 1, rank.stream));
    grads.add("on device", std::span(device.data(), 1));
    check_error([&] { sw::clip_grad_norm(rank.mesh, 1.0F, grads); },
                {"\"on host\" (plain f32[1]) is declared as CUDA memory, but is in ordinary host memory",
                 "\"on device\" (plain f32[1]) is declared as host memory, but is on GPU"});
    const auto pinned = sw::detail::allocate_pinned<float>();
    void* managed = nullptr;
    SHARDWISE_CUDA(cudaMallocManaged, &managed, sizeof(float));
    const sw::detail::DeviceMemory<float> owner(static_cast<float*>(managed));
    *pinned = 4;
    *owner = 12;
    CHECK(sw::grad_norm(rank.mesh, device.span(), sw::cuda_span(pinned.get(), 1), sw::cuda_span(owner.get(), 1)) == 13);
  });
}

TEST_CASE("a tensor may have more than 2^32 elements") {
  if (is_emulated()) {
    MESSAGE("skipped: interpreting 8 GB takes too long");
    return;
  }
  on_gpus(1, [](GpuRank& rank) {
    constexpr std::size_t count = std::size_t{65537} * 65537;
    const auto values = sw::detail::allocate_on_gpu<sw::f16>(count);
    SHARDWISE_CUDA(cudaMemsetAsync, values.get(), 0x3c, 2 * count, rank.stream);
    const double each = sw::f16::from_bits(0x3c3c);
    CHECK(sw::grad_norm(sw::cuda_span(values.get(), count, rank.stream)) == static_cast<float>(65537 * each));
  });
}

TEST_CASE("a clip refuses a Partial view whose buffer holds the result of its reduction") {
  on_gpus(2, [](GpuRank& rank) {
    OnDevice<float> values(Floats(4), rank.stream);
    auto pending = sw::view<sw::Partial<dp>>(rank.mesh, values.span());
    for (int round = 0; round < 2; ++round) {
      values.write(Floats(4, 0.25F));
      CHECK(sw::grad_norm(rank.mesh, pending) == 1);
      stall(rank.stream);
      sw::all_reduce(rank.mesh, pending);
      check_error([&] { sw::clip_grad_norm(rank.mesh, 0.5, pending); }, {"still holds the result"});
      CHECK(values.read() == Floats(4, 0.5F));
    }
  });
}

TEST_CASE("a clip that returns a double has the precision of a double norm") {
  on_gpus(1, [](GpuRank& rank) {
    Floats values(5000);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::sin(static_cast<float>(i));
    const OnDevice<float> device(values, rank.stream);
    const auto result = sw::clip_scale<double>(rank.mesh, 1, device.span());
    CHECK(std::fabs(result.norm / sw::grad_norm<double>(values) - 1) < 1e-12);
    CHECK(result.scale == sw::clip_scale(1, values).scale);
  });
}
