// Clips gradients that live in Eigen matrices, which are column-major.
#include <Eigen/Core>
#include <cstdio>
#include <shardwise/shardwise.hpp>
#include <span>

namespace sw = shardwise;
struct dp {};

int main() {
  sw::run_ranks(2, [](const auto& backend) {
    auto mesh = sw::make_mesh<dp>({2}, backend);
    Eigen::MatrixXf rows = Eigen::MatrixXf::Constant(2, 4, 1);  // this rank's half of 4 x 4
    Eigen::VectorXf bias = Eigen::VectorXf::Constant(9, 1);

    auto w = sw::view<sw::Shard<0, dp>>(mesh, std::span(rows.data(), rows.size()), sw::shape(4, 4),
                                        {.strides = {rows.rowStride(), rows.colStride()}});
    auto result = sw::clip_grad_norm(mesh, 2.5F, w, std::span(bias.data(), bias.size()));

    if (mesh.rank() == 0) std::printf("norm %g, then w %.3g and bias %.3g\n", result.norm, rows(1, 3), bias(0));
  });
}
