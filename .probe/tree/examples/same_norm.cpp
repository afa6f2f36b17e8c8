// One gradient's norm on 1, 2, 3 and 4 ranks, beside what summing floats on each rank gives.
#include <cmath>
#include <cstdio>
#include <random>
#include <shardwise/shardwise.hpp>
#include <span>
#include <vector>

namespace sw = shardwise;
struct dp {};

int main() {
  std::vector<float> gradient(20'000'000);
  std::mt19937 random(1);
  for (float& value : gradient) value = std::uniform_real_distribution<float>(-0.02F, 0.02F)(random);

  std::printf("ranks  shardwise   float sum\n");
  for (int ranks = 1; ranks <= 4; ++ranks) {
    std::vector<float> sums(ranks);
    float exact = 0;
    sw::run_ranks(ranks, [&](const auto& backend) {
      auto mesh = sw::make_mesh<dp>({ranks}, backend);
      const std::size_t piece = (gradient.size() + ranks - 1) / ranks;
      const auto rest = std::span(gradient).subspan(piece * mesh.rank());
      const auto mine = rest.first(std::min(piece, rest.size()));
      const float norm = sw::grad_norm(mesh, sw::view<sw::Shard<0, dp>>(mesh, mine, sw::shape(gradient.size())));
      if (mesh.rank() == 0) exact = norm;
      float sum = 0;
      for (const float value : mine) sum += value * value;
      sums[mesh.rank()] = sum;
    });
    float total = 0;
    for (const float sum : sums) total += sum;
    std::printf("%5d  %-10.9g  %.9g\n", ranks, exact, std::sqrt(total));
  }
}
