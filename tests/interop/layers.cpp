// Runs the layers in f64 on uneven and empty shards, and prints every input and result whole, for layers.py.
#include <cstdio>
#include <shardwise/cblas.hpp>

namespace {

namespace sw = shardwise;
struct dp {};
struct tp {};
using Mesh = sw::Mesh<sw::Axes<dp, tp>, sw::Threads>;
using Rows = sw::Shard<0, dp>;
using Columns = sw::Shard<1, tp>;

/// Prints a line with the name, the shape, a colon and the elements.
template <class X>
void print(const Mesh& mesh, const char* name, const X& x) {
  const auto whole = sw::gather(mesh, 0, sw::cast<double>(x));
  if (!whole) return;
  std::printf("%s", name);
  for (const long long extent : whole->shape()) std::printf(" %lld", extent);
  std::printf(" :");
  for (const double value : whole->elements()) std::printf(" %.17g", value);
  std::printf("\n");
}

void run(const Mesh& mesh) {
  const sw::ViewOptions packed{.extents = {6, 0, 1}};
  std::uint64_t seed = 0;
  const auto random = [&](const char* name, auto tensor) {
    sw::fill_normal(tensor, ++seed);
    print(mesh, name, tensor);
    return tensor;
  };
  sw::Cblas blas;
  const auto x = random("x", sw::zeros<double, Rows, Columns>(mesh, sw::shape(7, 5), packed));
  const auto up = random("up", sw::empty_like(x));
  const auto gain = random("gain", sw::zeros<double>(mesh, sw::shape(5)));
  const auto bias = random("bias", sw::empty_like(gain));

  print(mesh, "functions",
        sw::where(x > up, sw::sin(x) * sw::cos(up), sw::erf(x) + sw::pow(sw::rsqrt(sw::abs(x)), up)));
  print(mesh, "logsumexp", sw::logsumexp<1>(mesh, x));
  const auto targets = sw::argmax<1>(mesh, up);
  print(mesh, "argmax", targets);
  const auto top = sw::top_k<1>(mesh, x, 2);
  print(mesh, "top_values", top.values);
  print(mesh, "top_indices", top.indices);
  print(mesh, "cat", sw::cat<1>(top.values, sw::unsqueeze<1>(targets)));

  const auto rms = sw::rms_norm(mesh, x, gain);
  const auto of_rms = sw::rms_norm_backward(mesh, x, gain, rms, up);
  print(mesh, "rms", rms.out);
  print(mesh, "rms_d_x", of_rms.d_x);
  print(mesh, "rms_d_gain", of_rms.d_gain);
  const auto layer = sw::layer_norm(mesh, x, gain, bias);
  const auto of_layer = sw::layer_norm_backward(mesh, x, gain, layer, up);
  print(mesh, "layer", layer.out);
  print(mesh, "layer_d_x", of_layer.d_x);
  print(mesh, "layer_d_gain", of_layer.d_gain);
  print(mesh, "layer_d_bias", of_layer.d_bias);

  const auto table = random("table", sw::zeros<double, sw::Shard<0, tp>>(mesh, sw::shape(5, 5)));
  const auto rows = sw::redistribute<Rows, sw::Replicate<tp>>(mesh, x);
  print(mesh, "index_select", sw::index_select<0>(table, targets));
  print(mesh, "d_embedding", sw::embedding_backward(table, targets, rows, {.padding_idx = 1}));
  const auto weights = random("weights", sw::empty_like<double>(targets));
  auto d_table = sw::zeros<double, sw::Shard<0, tp>, sw::Partial<dp>>(mesh, table.shape());
  const auto loss = sw::linear_cross_entropy(mesh, blas, rows, table, sw::weighted(targets, weights), d_table,
                                             {.ignore_index = 1, .label_smoothing = 0.1, .scale = 1});
  print(mesh, "loss", loss.loss);
  print(mesh, "loss_d_x", loss.d_x);
  print(mesh, "loss_d_table", d_table);

  // Two more experts than the choices can name get no row.
  const auto matrices = random("matrices", sw::zeros<double, Rows, sw::Shard<2, tp>>(mesh, sw::shape(7, 5, 5)));
  const auto routing = sw::route_to_experts<dp>(mesh, top.indices, 7);
  const auto routed = sw::dispatch_rows(mesh, routing, rows);
  const auto hidden = sw::grouped_matmul(blas, routing, routed, matrices);
  const auto back = sw::combine_rows_backward(mesh, routing, hidden, top.values, up);
  auto d_matrices = sw::empty_like(matrices);
  sw::grouped_matmul_backward_into(blas, d_matrices, routing, routed, back.d_rows);
  print(mesh, "experts", sw::combine_rows(mesh, routing, hidden, top.values));
  print(mesh, "experts_d_x",
        sw::dispatch_rows_backward(mesh, routing,
                                   sw::grouped_matmul(blas, routing, back.d_rows, sw::transpose(matrices))));
  print(mesh, "experts_d_gates", back.d_gates);
  print(mesh, "experts_d_matrices", d_matrices);
}

}  // namespace

int main() {
  sw::run_ranks(12, [](const sw::Threads& backend) { run(sw::make_mesh<dp, tp>({3, 4}, backend)); });
}
