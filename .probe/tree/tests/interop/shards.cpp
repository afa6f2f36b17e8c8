// Prints this rank's blocks of 0, 1, 2, ... under several layouts on a 2 x 2 mesh, for dtensor.py to compare.
#include <cstdio>
#include <numeric>
#include <shardwise/shardwise.hpp>

namespace sw = shardwise;
struct dp {};
struct tp {};

int main() {
  sw::run_ranks(4, [](const sw::Threads& backend) {
    const auto mesh = sw::make_mesh<dp, tp>({2, 2}, backend);
    for (const auto shape : {sw::shape(5, 3), sw::shape(1, 7), sw::shape(6, 2), sw::shape(9, 1)}) {
      auto whole = sw::zeros<float>(mesh, shape);
      std::iota(whole.data(), whole.data() + whole.local_size(), 0);
      const auto print = [&](const char* placements, const auto& tensor) {
        std::string line = sw::detail::text({mesh.rank(), " ", shape[0], " ", shape[1], " ", placements});
        for (const float value : tensor.elements()) line += " " + std::to_string(static_cast<int>(value));
        std::puts(line.c_str());
      };
      const auto both = sw::redistribute<sw::Shard<0, dp>, sw::Shard<1, tp>>(mesh, whole);
      print("01", both);
      print("00", sw::redistribute<sw::Shard<0, dp>, sw::Shard<0, tp>>(mesh, both));
      print("R0", sw::redistribute<sw::Replicate<dp>, sw::Shard<0, tp>>(mesh, both));
      print("1R", sw::redistribute<sw::Shard<1, dp>, sw::Replicate<tp>>(mesh, both));
    }
  });
}
