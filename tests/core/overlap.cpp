// The search for overlapping blocks: exact on small lists, and quick on long ones.
#include <chrono>
#include <random>

#include "../support/ranks.hpp"

TEST_CASE("blocks are reported exactly when they share a byte") {
  std::mt19937 random(3);
  const auto pick = [&](int low, int choices) { return static_cast<int>(low + random() % choices); };
  sw::detail::Array<sw::detail::KeyedIndex> scratch;
  int wrong = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::vector<sw::detail::Footprint> blocks;
    std::vector<int> owners(400, -1);
    bool shared = false;
    // Only the last block may overlap another, so that many lists are long and yet disjoint.
    for (int tries = pick(1, 30); tries >= 0; --tries) {
      const int rows = pick(1, 4), columns = pick(1, 4), step = trial % 3 == 0 ? pick(1, 2) : 1;
      const sw::detail::Strides strides{.dims = 2, .extent = {rows, columns}, .stride = {12 * pick(1, 2), step}};
      const sw::detail::Footprint block{random() % 200, 1, rows * columns, strides.in_memory_order()};
      bool taken = false;
      for (int i = 0; i < block.count; ++i) taken |= owners[block.address_of(i)] >= 0;
      if (taken && tries > 0) continue;
      for (int i = 0; i < block.count; ++i) owners[block.address_of(i)] = tries;
      blocks.push_back(block);
      shared = taken;
    }
    bool reported = false;
    sw::detail::find_overlaps(blocks, scratch, [&](int /*first*/, int /*second*/) { reported = true; });
    wrong += reported != shared ? 1 : 0;
  }
  CHECK(wrong == 0);
}

TEST_CASE("many columns, some of them cut, are not compared in pairs") {
  constexpr int columns = 30000;
  const auto mesh = sw::make_mesh<dp>({1}, sw::Solo{});
  Floats matrix(4 * columns, 1);
  std::vector<sw::ViewOn<std::remove_const_t<decltype(mesh)>, float, 1, sw::Cpu>> views;
  const auto add = [&](int first, int count, int stride) {
    views.push_back(sw::view(mesh, std::span(matrix).subspan(first), sw::shape(count), {.strides = {stride}}));
  };
  add(0, 2, columns);
  add(2 * columns, 2, columns);
  for (int column = 1; column < columns - 2; ++column) add(column, 4, columns);
  const auto start = std::chrono::steady_clock::now();
  CHECK(sw::grad_norm(mesh, {.p = 1}, views) == 4 * (columns - 2));
  // This one shares no row length with the others.
  add(columns - 2, 2, columns + 1);
  CHECK(sw::grad_norm(mesh, {.p = 1}, views) == 4 * (columns - 2) + 2);
  CHECK(std::chrono::steady_clock::now() - start < std::chrono::seconds(10));
}
