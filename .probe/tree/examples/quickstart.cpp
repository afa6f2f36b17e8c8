// Two ranks clip a sharded f32 gradient and a plain bf16 one together.
#include <cstdio>
#include <shardwise/shardwise.hpp>
#include <vector>

namespace sw = shardwise;
struct dp {};  // a mesh axis is a type of your own

int main() {
  sw::run_ranks(2, [](const auto& backend) {  // or sw::Mpi{MPI_COMM_WORLD}, or sw::Gloo{context}
    auto mesh = sw::make_mesh<dp>({2}, backend);

    std::vector<float> w_grad{mesh.rank() == 0 ? 3.0F : 4.0F};  // this rank's half
    std::vector<sw::bf16> bias_grad{sw::bf16{12.0F}};           // plain, so replicated: it counts once
    auto w = sw::view<sw::Shard<0, dp>>(mesh, w_grad, sw::shape(2));

    auto result = sw::clip_grad_norm(mesh, 6.5F, w, bias_grad);
    // sw::clip_grad_norm(6.5F, w);  would not compile: a sharded view needs its mesh

    std::printf("rank %d: norm %g, scale %.3g, w %.3g, bias %g\n", mesh.rank(), result.norm, result.scale, w_grad[0],
                static_cast<float>(bias_grad[0]));
  });
}
