// The kernels at every alignment and at awkward shapes, and the bound on the norm's sums of floats.
#include <cmath>
#include <random>

#include "../support/oracle.hpp"
#include "gpu.cuh"

namespace {

using Halves = std::vector<sw::bf16>;

/// Whole numbers, whose sums are exact in any order.
Halves small_integers(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  Halves values(count);
  for (sw::bf16& value : values) value = sw::bf16{static_cast<int>(random() % 9) - 4};
  return values;
}

template <class T>
bool same_bits(const std::vector<T>& a, const T* b) {
  return std::memcmp(a.data(), b, a.size() * sizeof(T)) == 0;
}

/// What the kernel sums a list to, before any rounding or exact pass.
double measured_sum(const OnDevice<float>& values, sw::detail::Order order, double p) {
  sw::GradSet<> set;
  set.add("values", values.span());
  const auto sums = state_of(set).current().measure({.order = order, .p = p, .allows_float_sums = true}).counted;
  return p == 2 ? sums.squares.high : sums.powers.high;
}

}  // namespace

TEST_CASE("pointwise math writes its own elements and no others, at any alignment and pitch") {
  on_gpus(1, [](GpuRank& rank) {
    std::mt19937 random(1);
    const auto below = [&](unsigned limit) { return static_cast<std::int64_t>(random() % limit); };
    for (int round = 0; round < 60; ++round) {
      CAPTURE(round);
      const std::int64_t rows = round % 3 == 0 ? 1 : 1 + below(5);
      const std::int64_t columns = 1 + below(round % 2 == 0 ? 20 : 5000);
      const std::int64_t pitch = columns + below(3) * 4;
      const std::size_t offsets[] = {round % 4 == 1 ? 0 : random() % 9, round % 4 == 1 ? 0 : random() % 9};
      Halves a = small_integers(rows * pitch + 20, round);
      Floats b(a.size());
      for (float& value : b) value = static_cast<float>(random() % 100) / 7;
      const OnDevice<sw::bf16> gpu_a(a, rank.stream);
      const OnDevice<float> gpu_b(b, rank.stream);
      const auto compute = [&](auto first, auto second) {
        const auto x = sw::view(rank.mesh, first, sw::shape(rows, columns), {.strides = {pitch, 1}});
        const auto y = sw::view(rank.mesh, second, sw::shape(rows, columns), {.strides = {pitch, 1}});
        x += y;
        sw::transpose(y) += sw::transpose(sw::slice<1>(x, 0, 1));
      };
      compute(std::span(a).subspan(offsets[0]), std::span(b).subspan(offsets[1]));
      compute(gpu_a.span(offsets[0]), gpu_b.span(offsets[1]));
      CHECK(same_bits(gpu_a.read(), a.data()));
      CHECK(same_bits(gpu_b.read(), b.data()));
    }
  });
}

TEST_CASE("sums are right however their work is divided") {
  on_gpus(1, [](GpuRank& rank) {
    using Shape = std::array<std::int64_t, 3>;
    for (const auto& [outer, rows, columns] : {Shape{1, 1, 70001}, Shape{1, 9000, 3}, Shape{2, 700, 137},
                                               Shape{3, 2, 9001}, Shape{300, 5, 16}, Shape{2, 0, 5}, Shape{1, 1, 1}}) {
      CAPTURE(rows);
      CAPTURE(columns);
      const Halves values = small_integers(outer * rows * (columns + 1) + 1, 5);
      const OnDevice<sw::bf16> on_gpu(values, rank.stream);
      for (const std::int64_t pitch : {columns, columns + 1}) {
        const sw::ViewOptions options{.strides = {std::max<std::int64_t>(1, rows) * pitch, pitch, 1}};
        const auto shape = sw::shape(outer, rows, columns);
        const auto host = sw::view(rank.mesh, std::span(values).subspan(pitch - columns), shape, options);
        const auto gpu = sw::view(rank.mesh, on_gpu.span(pitch - columns), shape, options);
        const auto check = [](const auto& expected, const auto& found) {
          CHECK(same_bits(Halves(expected.data(), expected.data() + expected.local_size()), sw::to_host(found).data()));
        };
        check(sw::sum<0>(host), sw::sum<0>(gpu));
        check(sw::sum<1>(host), sw::sum<1>(gpu));
        check(sw::sum<2>(host), sw::sum<2>(gpu));
        check(sw::sum<1>(sw::transpose<0, 2>(host)), sw::sum<1>(sw::transpose<0, 2>(gpu)));
        CHECK(sw::sum(rank.mesh, gpu) == sw::sum(rank.mesh, host));
      }
    }
  });
}

TEST_CASE("subnormal floats pass through the tensor math as on the host") {
  on_gpus(1, [](GpuRank& rank) {
    const Floats values{1e-40F, -3e-42F, 2e-38F, 0};
    const OnDevice<float> on_gpu(values, rank.stream);
    const auto compute = [&](auto span) {
      const auto x = sw::view(rank.mesh, span);
      return sw::to_host(sw::eval(sw::relu(-x) + x * 0.25 / 3 + 1e-41 + sw::sqrt(sw::abs(x)) * 0x1p-70));
    };
    const auto expected = compute(std::span(values));
    CHECK(same_bits(Floats(expected.data(), expected.data() + 4), compute(on_gpu.span()).data()));
  });
}

TEST_CASE("sums of floats stay within their bound, and a norm that they leave in doubt is settled exactly") {
  on_gpus(1, [](GpuRank& rank) {
    std::mt19937_64 random(2);
    std::uniform_real_distribution<float> unit(1, 2);
    double worst = 0;
    for (int round = 0; round < 300; ++round) {
      // Only one thread has elements, so that no errors average out. Its terms span up to 2^-24 of the largest.
      Floats values(4096);
      long double sums[2] = {};
      for (std::size_t i = 0; i < 32; ++i) {
        const float x =
            std::ldexp(unit(random), round % 70 - 35 - static_cast<int>(i % 16 == 0 ? 0 : random() % (1 + round % 25)));
        values[i / 4 * 512 + i % 4] = x;
        sums[0] += x;
        sums[1] += static_cast<long double>(x) * x;
      }
      const OnDevice<float> on_gpu(values, rank.stream);
      worst = std::max<double>(
          {worst, static_cast<double>(std::fabs(measured_sum(on_gpu, sw::detail::Order::one, 1) / sums[0] - 1)),
           static_cast<double>(std::fabs(measured_sum(on_gpu, sw::detail::Order::two, 2) / sums[1] - 1))});
    }
    CHECK(worst < 0x1p-39);
    CHECK(worst > 0x1p-50);  // so the floats were used

    // Each list's norm is a hair from the midpoint of two floats, closer than the sums of floats can tell.
    for (int round = 0; round < 40; ++round) {
      Floats values(4096);
      long double squares = 0;
      for (std::size_t i = 0; i < 29; ++i) {
        const float x = values[i / 4 * 512 + i % 4] = std::ldexp(unit(random), -static_cast<int>(random() % 12));
        squares += static_cast<long double>(x) * x;
      }
      const auto below = static_cast<float>(std::sqrt(squares) * 1.001L);
      const long double midpoint = (static_cast<long double>(below) + std::nextafter(below, 100.0F)) / 2;
      long double missing = midpoint * midpoint * (1 + (round % 2 == 0 ? 0x1p-52L : -0x1p-52L)) - squares;
      for (std::size_t i = 29; i < 32; ++i) {
        const float x = values[i / 4 * 512 + i % 4] = std::nextafter(static_cast<float>(std::sqrt(missing)), 0.0F);
        missing -= static_cast<long double>(x) * x;
      }
      CHECK(sw::grad_norm(OnDevice<float>(values, rank.stream).span()) ==
            (round % 2 == 0 ? std::nextafter(below, 100.0F) : below));
    }
  });
}

TEST_CASE("copies agree between the host and the GPU at any alignment and magnitude, and a false one is found") {
  on_gpus(2, [](GpuRank& rank) {
    sw::DeviceClipResult out;
    for (const float size : {1.0F, 1e-43F, 1e37F}) {
      for (const std::size_t offset : {0, 1, 3}) {
        Floats values(9000 + offset);
        for (std::size_t i = offset; i < values.size(); ++i) values[i] = size * (static_cast<float>(i * 7919 % 13) - 6);
        OnDevice<float> on_gpu(values, rank.stream);
        const auto clip = [&] {
          if (rank.mesh.rank() == 0) sw::clip_scale_async(rank.mesh, out, 1.0F, std::span(values).subspan(offset));
          if (rank.mesh.rank() == 1) sw::clip_scale_async(rank.mesh, out, 1.0F, on_gpu.span(offset));
          return out.get();
        };
        CHECK(clip().finite);
        std::swap_ranges(values.begin() + 1020, values.begin() + 1420, values.begin() + 5000);
        check_error(clip, {"replicated tensors differ"});
      }
    }
  });
}
