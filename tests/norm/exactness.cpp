// Seeded properties against the integer oracle. They run under each instruction set, and at -Ofast too,
// so they compare bits and do no arithmetic of their own that fast-math could change.
#include <algorithm>
#include <cmath>

#include "../support/oracle.hpp"
#include "../support/ranks.hpp"

namespace {

using oracle::bits_of;
using oracle::Data;
using oracle::from_bits;
using sw::DType;
using Bits = std::vector<std::uint64_t>;
using Pipeline = sw::Mesh<sw::Axes<dp, sw::Stages<pp>, tp>, TestBackend>;

/// 0 stands for infinity, which fast-math does not let a function return as a double.
sw::NormOptions of_order(int p, unsigned loss_scale = 1) {
  static constexpr sw::NormOptions orders[] = {{.p = sw::inf}, {.p = 1}, {.p = 2}, {.p = 3}};
  sw::NormOptions options = orders[p];
  options.loss_scale = loss_scale;
  return options;
}

struct Whole {
  DType type;
  int layout;
  int stage;  // of the only stage that holds it, unless it is tied
  std::int64_t rows;
  std::int64_t columns;
  Bits bits;
};

/// One rank's block of a tensor, at an odd address and perhaps with gaps, all of them full of NaN.
class Block {
 public:
  Block(const Whole& whole, const Pipeline& mesh, sw::GradSet<Pipeline>& grads, std::mt19937_64& random)
      : whole_(whole) {
    if (whole.type == DType::f32) place<float>(mesh, grads, random);
    if (whole.type == DType::bf16) place<sw::bf16>(mesh, grads, random);
    if (whole.type == DType::f16) place<sw::f16>(mesh, grads, random);
  }

  /// Checks a sample of the elements, and every gap.
  void check_scaled(double scale) const {
    std::vector<std::byte> gaps = memory_;
    const std::size_t size = sw::size_of(whole_.type);
    for (std::size_t i = 0; i < places_.size(); ++i) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, &memory_[places_[i].first], size);
      std::memset(&gaps[places_[i].first], 0xff, size);
      if (i % 61 != 0 && i + 3 < places_.size()) continue;
      if (bits != oracle::scaled(whole_.type, whole_.bits[places_[i].second], scale)) FAIL_CHECK("element ", i);
    }
    CHECK((gaps == std::vector<std::byte>(gaps.size(), std::byte{0xff})));
  }

 private:
  template <class T>
  void place(const Pipeline& mesh, sw::GradSet<Pipeline>& grads, std::mt19937_64& random) {
    const auto as = [&]<class... P>(const std::vector<int>& stages = {}) {
      const auto global = sw::shape(whole_.rows, whole_.columns);
      const auto model = sw::zeros<T, P...>(mesh, global, {.stages = stages});
      const auto [offset, pitch, step] = fill(model.local_shape(), model.local_offset(), sizeof(T), random);
      const std::span buffer(reinterpret_cast<T*>(memory_.data()) + offset, memory_.size() / sizeof(T) - offset);
      grads.add("block", sw::view<P...>(mesh, buffer, global, {.stages = stages, .strides = {pitch, step}}));
    };
    if (whole_.layout == 0) as.template operator()<>();
    if (whole_.layout == 1) as.template operator()<sw::Shard<0, dp>>();
    if (whole_.layout == 2) as.template operator()<sw::Shard<1, dp>, sw::Shard<0, tp>>();
    if (whole_.layout == 3) as.template operator()<sw::Shard<0, tp>, sw::Shard<0, dp>>();
    if (whole_.layout == 4) as.template operator()<sw::Shard<1, tp>, sw::Tied<pp>>({0, mesh.size(pp{}) - 1});
  }

  std::array<std::int64_t, 3> fill(sw::Shape<2> local, sw::Shape<2> origin, std::size_t size, std::mt19937_64& random) {
    const auto offset = static_cast<std::int64_t>(random() % 9);
    const std::int64_t step = random() % 4 == 0 ? 2 : 1;
    const std::int64_t pitch = std::max<std::int64_t>(1, local[1] * step) + (random() % 2 == 0 ? 0 : 3);
    memory_.assign((offset + local[0] * pitch + 1) * size, std::byte{0xff});
    for (std::int64_t i = 0; i < local[0] * local[1]; ++i) {
      const std::int64_t row = i / local[1];
      const std::int64_t column = i % local[1];
      places_.emplace_back((offset + row * pitch + column * step) * size,
                           (origin[0] + row) * whole_.columns + origin[1] + column);
      std::memcpy(&memory_[places_.back().first], &whole_.bits[places_.back().second], size);
    }
    return {offset, pitch, step};
  }

  const Whole& whole_;
  std::vector<std::byte> memory_;
  std::vector<std::pair<std::size_t, std::size_t>> places_;  // byte here, index in the whole
};

/// Floats whose p-th powers sum to that of `target`, exactly.
Floats summing_to(oracle::Exact target, int p) {
  Floats parts;
  oracle::Wide rest = p == 2 ? target.digits * target.digits : target.digits;
  while (rest > 0) {
    oracle::Wide root = 0;
    for (int bit = 22; bit >= 0; --bit) {
      const oracle::Wide guess = root | (oracle::Wide{1} << bit);
      if ((p == 2 ? guess * guess : guess) <= rest) root = guess;
    }
    rest -= p == 2 ? root * root : root;
    parts.push_back(from_bits<float>(oracle::round_to(DType::f32, {root, target.exponent})));
  }
  return parts;
}

template <class T>
std::vector<T> typed(const Bits& bits) {
  std::vector<T> values;
  for (const std::uint64_t pattern : bits) values.push_back(from_bits<T>(pattern));
  return values;
}

template <class T>
void check_products(std::mt19937_64& random) {
  for (const double scale : {0.5, 0x1.234566p-3, 0x1.fffffep-1, 0x1.8p-140, 0x1.000002p20, 0.1, 0x1p-126}) {
    const Bits bits = oracle::generate(random, sw::dtype_of<T>, Data::any_exponent, 1500 + random() % 64);
    std::vector<T> values = typed<T>(bits);
    sw::scale_grads(scale, values);
    for (std::size_t i = 0; i < bits.size(); ++i) {
      if (bits_of(values[i]) != oracle::scaled(sw::dtype_of<T>, bits[i], scale)) FAIL_CHECK(bits[i], " times ", scale);
    }
  }
}

template <class T>
void check_long_tensor(std::mt19937_64& random) {
  for (const Data kind : {Data::bell, Data::subnormal}) {
    std::vector<T> whole = typed<T>(oracle::generate(random, sw::dtype_of<T>, kind, 150000 + random() % 1024));
    std::vector<T> in_parts = whole;
    std::vector<std::span<T>> parts;
    for (std::size_t at = 0; at < whole.size(); at += 5000)
      parts.emplace_back(&in_parts[at], std::min<std::size_t>(5000, whole.size() - at));
    CHECK(bits_of(sw::grad_norm(whole)) == bits_of(sw::grad_norm(parts)));
    sw::scale_grads(0.75, whole);
    sw::scale_grads(0.75, parts);
    CHECK(std::ranges::equal(std::as_bytes(std::span(whole)), std::as_bytes(std::span(in_parts))));
  }
}

template <class T>
void check_non_finite() {
  const oracle::Format format = oracle::Format::of(sw::dtype_of<T>);
  for (std::size_t at = 0; at < 150; at += 7) {
    for (const int p : {0, 1, 2, 3}) {
      std::vector<T> values(150, T{1.0F});
      const std::uint64_t bits = format.overflow() + at % 2 + (at % 3 == 0 ? format.sign() : 0);
      std::memcpy(static_cast<void*>(&values[at]), &bits, sizeof(T));
      const auto result = sw::clip_grad_norm(1.0F, of_order(p), values);
      CHECK(!result.finite);
      CHECK(bits_of(values[at + 1]) == bits_of(T{1.0F}));
      CHECK(sw::detail::opaque(bits_of(result.norm)) == (at % 2 == 0 ? 0x7f800000 : 0x7fc00000));
    }
  }
}

}  // namespace

TEST_CASE("any mesh, layout, type, alignment and thread count gives the oracle's bits") {
  constexpr std::array<int, 3> meshes[] = {{1, 1, 1}, {2, 1, 1}, {3, 1, 1}, {2, 1, 2},
                                           {1, 3, 1}, {2, 2, 1}, {1, 2, 2}, {1, 1, 4}};
  for (unsigned seed = 0; seed < 64; ++seed) {
    std::mt19937_64 random(seed);
    const std::array<int, 3> extents = meshes[seed % 8];
    const int p = static_cast<int>(seed % 3);
    const unsigned loss_scale = seed % 5 == 0 ? 3 : 1;
    const auto kind = static_cast<Data>(random() % static_cast<int>(Data::count));
    std::vector<Whole> wholes(1 + random() % 6);
    oracle::Norm norm(p);
    for (Whole& whole : wholes) {
      const bool large = &whole == wholes.data() && seed % 7 == 0;
      whole = {static_cast<DType>(random() % 3),
               static_cast<int>(random() % 5),
               static_cast<int>(random() % extents[1]),
               static_cast<std::int64_t>(large ? 601 : random() % 12),
               static_cast<std::int64_t>(large ? 1031 : random() % 700),
               {}};
      whole.bits = oracle::generate(random, whole.type, kind, whole.rows * whole.columns);
      for (const std::uint64_t bits : whole.bits) norm.add(whole.type, bits);
    }
    on_ranks(extents[0] * extents[1] * extents[2], [&](const TestBackend& backend) {
      CAPTURE(seed);
      auto mesh = sw::make_mesh<dp, sw::Stages<pp>, tp>({extents[0], extents[1], extents[2]}, backend);
      std::mt19937_64 own(seed * 16 + mesh.rank());
      mesh.set_threads(static_cast<int>(1 + own() % 3));
      sw::GradSet grads{mesh};
      std::vector<Block> blocks;
      blocks.reserve(wholes.size());
      for (const Whole& whole : wholes) {
        const int stage = mesh.coord(pp{});
        if (whole.layout == 4 ? stage == 0 || stage == extents[1] - 1 : stage == whole.stage)
          blocks.emplace_back(whole, mesh, grads, own);
      }
      const sw::NormOptions options = of_order(p, loss_scale);
      CHECK(bits_of(sw::grad_norm(mesh, options, grads)) == norm.bits(loss_scale));
      std::ignore = backend.take_traffic();
      // f16 gradients are not unscaled by a clip, so with a loss scale they take its two halves.
      const bool in_halves = loss_scale > 1 && std::ranges::count(wholes, DType::f16, &Whole::type) > 0;
      const auto result =
          in_halves ? sw::clip_scale(mesh, 0.75F, options, grads) : sw::clip_grad_norm(mesh, 0.75F, options, grads);
      if (in_halves) sw::scale_grads(result.scale, grads);
      CHECK(backend.take_traffic().exchanges == 0);  // true copies raise no suspicion, whatever their strides
      CHECK(bits_of(result.norm) == norm.bits(loss_scale));
      for (const Block& block : blocks) block.check_scaled(result.scale);
    });
  }
}

TEST_CASE("norms on and just beside a rounding tie are right") {
  on_ranks(2, [](const TestBackend& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    std::mt19937_64 random(1);
    for (int trial = 0; trial < 240; ++trial) {
      CAPTURE(trial);
      const int p = 1 + trial % 2;
      const unsigned loss_scale = trial % 5 == 0 ? 3 : 1;
      // A midpoint between floats, at times that between the largest and infinity.
      const oracle::Exact midpoint =
          trial % 16 < 2 && loss_scale == 1
              ? oracle::Exact{(1 << 25) - 1, 103}
              : oracle::Exact{(1 << 24) + 1 + 2 * (random() % (1 << 23)), static_cast<int>(random() % 160) - 70};
      Floats values = summing_to(oracle::times(midpoint, {loss_scale, 0}), p);
      if (trial % 3 == 1) values.push_back(from_bits<float>(1));
      if (trial % 3 == 2) {
        // One unit less, and then all of that unit but a sliver.
        const auto unit = from_bits<float>(oracle::round_to(DType::f32, {1, midpoint.exponent}));
        values = summing_to(oracle::times(midpoint, {loss_scale, 0}), p);
        if (bits_of(values.back()) == bits_of(unit)) values.back() = from_bits<float>(bits_of(unit) - 1);
      }
      values.resize(values.size() + random() % 3000);
      std::shuffle(values.begin(), values.end(), random);
      oracle::Norm norm(p);
      for (const float value : values) norm.add(DType::f32, bits_of(value));
      const std::size_t cut = random() % values.size();
      const auto mine = mesh.rank() == 0 ? std::span(values).first(cut) : std::span(values).subspan(cut);
      std::ignore = backend.take_traffic();
      const sw::NormOptions options = of_order(p, loss_scale);
      CHECK(bits_of(sw::grad_norm(mesh, options, sw::view<sw::Ragged<dp>>(mesh, mine))) == norm.bits(loss_scale));
      if (trial % 3 == 0) CHECK(backend.take_traffic().collectives == 2);  // the exact pass
    }
  });
}

TEST_CASE("subnormal norms are rounded once") {
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937_64 random(seed);
    const int p = static_cast<int>(seed % 3);
    Bits bits(1 + random() % 4);
    oracle::Norm norm(p);
    for (std::uint64_t& pattern : bits) norm.add(DType::f32, pattern = random() % (std::uint64_t{2} << seed % 23));
    CHECK(bits_of(sw::grad_norm(of_order(p, 2), typed<float>(bits))) == norm.bits(2));
  }
}

TEST_CASE("bf16 values of each sign and exponent have their own squares, in each lane of a vector") {
  std::vector<sw::bf16> lanes(128);
  int wrong = 0;
  constexpr std::uint64_t fractions[] = {0, 1, 0x2a, 0x55, 0x7f};
  for (std::uint64_t i = 0; i < 512 * std::size(fractions); ++i) {
    const std::uint64_t bits = i / std::size(fractions) << 7 | fractions[i % std::size(fractions)];
    sw::bf16& lane = lanes[i % lanes.size()];
    lane = from_bits<sw::bf16>(bits);
    const std::uint64_t magnitude = (bits & 0x7fff) << 16;
    const std::uint64_t norm = bits_of(sw::grad_norm(lanes));
    wrong += (magnitude > 0x7f800000 ? (norm & 0x7fffffff) <= 0x7f800000 : norm != magnitude) ? 1 : 0;
    lane = {};
  }
  CHECK(wrong == 0);
}

TEST_CASE("the exact pass is exact on any data, on several threads") {
  namespace d = sw::detail;
  std::mt19937_64 random(5);
  for (int trial = 0; trial < 12; ++trial) {
    const auto kind = static_cast<Data>(trial / 2);
    const bool squared = trial % 2 == 0;
    const Bits bits = oracle::generate(random, DType::f32, kind, 150000 + trial);
    Floats values = typed<float>(bits);
    d::Piece piece{.data = values.data(), .count = static_cast<std::int64_t>(values.size()), .copy = {}};
    const d::PieceList list{&piece, nullptr, 1, d::host_length(piece)};
    d::HostPasses passes;
    d::KernelSources sources{};
    sources[0] = d::kernels_of<DType::f32>;
    passes.enable(sources);
    passes.prepare(list, {.chosen = 3});
    const d::ExactSum sum = passes.sum_exactly(list, squared);
    oracle::Big expected;
    oracle::Big found;
    for (const std::uint64_t pattern : bits) {
      const oracle::Exact value = oracle::Format::of(DType::f32).value(pattern);
      expected.add(squared ? oracle::times(value, value) : value);
    }
    for (int i = 0; i < sum.limb_count; ++i)
      found.add({static_cast<oracle::Wide>(sum.limb[i]), sum.lowest_exponent + 32 * i});
    CHECK((found == expected));
  }
}

TEST_CASE("products are rounded to nearest even, subnormals included") {
  std::mt19937_64 random(2);
  check_products<float>(random);
  check_products<sw::bf16>(random);
  check_products<sw::f16>(random);
  check_products<double>(random);
}

TEST_CASE("a long tensor, which is read in strips, has the norm and the products of its short parts") {
  std::mt19937_64 random(6);
  check_long_tensor<float>(random);
  check_long_tensor<sw::bf16>(random);
  check_long_tensor<sw::f16>(random);
  check_long_tensor<double>(random);
}

TEST_CASE("NaN and infinity are seen in every type") {
  check_non_finite<float>();
  check_non_finite<sw::bf16>();
  check_non_finite<sw::f16>();
  check_non_finite<double>();
}

TEST_CASE("other orders and f64 are within 1e-12, at any magnitude") {
  std::mt19937_64 random(3);
  for (const double p : {0.05, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 7.25, 100.0, 1e6}) {
    for (const int exponent : {-1000, -300, 0, 300, 700}) {
      CAPTURE(p);
      CAPTURE(exponent);
      std::vector<double> values = typed<double>(oracle::generate(random, DType::f64, Data::bell, 5003));
      // Later blocks are larger, so the running sum has to change its unit.
      for (std::size_t i = 0; i < values.size(); ++i) values[i] = std::ldexp(values[i], static_cast<int>(i / 1000));
      long double peak = 0;
      long double sum = 0;
      for (const double value : values) peak = std::max<long double>(peak, std::fabs(value));
      for (const double value : values) sum += std::pow(std::fabs(value) / peak, static_cast<long double>(p));
      const long double expected = peak * std::pow(sum, 1 / static_cast<long double>(p));
      for (double& value : values) value = std::ldexp(value, exponent);
      const double norm = std::ldexp(sw::grad_norm<double>({.p = p}, values), -exponent);
      CHECK(static_cast<double>(std::fabs(norm / expected - 1)) < 1e-13);
    }
  }
  const std::vector tiny{from_bits<double>(3), from_bits<double>(4)};
  CHECK(bits_of(sw::grad_norm<double>(tiny)) == 5);
  CHECK(sw::grad_norm<double>({.p = 1e-30}, std::vector{0.0, -7.0}) == 7);
}

TEST_CASE("16-bit conversions round to nearest even") {
  std::mt19937_64 random(4);
  const auto check = [&]<class T>() {
    const oracle::Format format = oracle::Format::of(sw::dtype_of<T>);
    for (std::uint64_t bits = 0; bits < format.overflow(); bits += 1 + random() % 5) {
      const float wide = from_bits<T>(bits);
      const std::uint64_t tie = oracle::round_to(DType::f32, format.midpoint_above(bits));
      const bool right =
          std::is_eq(oracle::compare(oracle::Format::of(DType::f32).value(bits_of(wide)), format.value(bits))) &&
          T{from_bits<float>(tie)}.bits == bits + bits % 2 && T{from_bits<float>(tie - 1)}.bits == bits &&
          T{from_bits<float>(tie + 1)}.bits == bits + 1;
      if (!right) FAIL_CHECK("bits ", bits);
    }
    CHECK(sw::detail::narrow_bits<T>(0x7ff0000000000001) > format.overflow());
  };
  check.operator()<sw::bf16>();
  check.operator()<sw::f16>();
}
