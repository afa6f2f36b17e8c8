// Very many tensors, very large ones, and allocations that fail.
#include <sys/mman.h>

#include "../support/ranks.hpp"

TEST_CASE("200,000 tensors in any order") {
  sw::run_ranks(2, [](const sw::Threads& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    Floats buffer(200000, 1);
    sw::GradSet grads{mesh};
    for (std::size_t i = 0; i < buffer.size(); ++i)
      grads.add("one", std::span(buffer).subspan(i * 7919 % buffer.size(), 1));
    CHECK(sw::clip_grad_norm(mesh, 50000.0F, {.p = 1, .eps = 0}, grads).norm == 200000);
    CHECK(buffer == Floats(200000, 0.25));
  });
}

TEST_CASE("a tensor may have more than 2^32 elements" * doctest::test_suite("huge") * doctest::skip()) {
  constexpr std::size_t count = (std::size_t{1} << 32) + 1001;
  void* memory = mmap(nullptr, 2 * count, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  REQUIRE(memory != MAP_FAILED);
  madvise(memory, 2 * count, MADV_HUGEPAGE);
  const std::span values(static_cast<sw::bf16*>(memory), count);
  values[5] = sw::bf16{3};
  values[count - 2] = sw::bf16{4};
  const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  CHECK(sw::count_zeros(mesh, values) == count - 2);
  CHECK(sw::clip_grad_norm(2.5F, {.eps = 0}, values).norm == 5);
  CHECK(values[5] == 1.5);
  CHECK(values[count - 2] == 2);
  munmap(memory, 2 * count);
}

TEST_CASE("too many ranks are refused at once") {
  struct Vast : sw::Solo {
    static int size() { return sw::max_ranks + 1; }
  };
  check_error([] { sw::make_mesh<dp>({sw::max_ranks + 1}, Vast{}); }, {"a mesh has 1 to 1048576 ranks"});
}

TEST_CASE("whichever allocation fails, no rank hangs, and no gradient is half clipped") {
  bool completed = false;
  int failures = 0;
  for (int skipped = 0; !completed; ++skipped) {
    std::array<bool, 2> threw{};
    std::array<float, 2> after{};
    sw::run_ranks(2, [&](const sw::Threads& backend) {
      auto mesh = sw::make_mesh<dp>({2}, backend);
      Floats shard{by_rank(mesh.rank(), {3.0F, 4.0F})}, plain{12};
      const auto w = sw::view<sw::Shard<0, dp>>(mesh, shard, sw::shape(2));
      sw::GradSet grads{mesh};
      grads.add("w", w);
      grads.add("plain", plain);
      std::ignore = sw::grad_norm(plain);  // so that what OpenMP allocates for a new thread is not failed
      if (mesh.rank() == 1) fail_allocation_after(skipped);
      try {
        std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, w);
        sw::clip_grad_norm(mesh, 6.5F, {.eps = 0}, grads);
      } catch (const sw::Error&) {
        threw[mesh.rank()] = true;
      }
      fail_allocation_after(-1);
      after[mesh.rank()] = plain[0];
    });
    CHECK(after[1] == (threw[1] ? 12 : 6));
    CHECK(after[0] == (threw[0] ? 12 : 6));
    failures += threw[1] ? 1 : 0;
    completed = !threw[1];
  }
  CHECK(failures > 10);
}
