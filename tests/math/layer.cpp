// The laws of the layers on the host, and the kernels that only the host has.
#include <shardwise/cblas.hpp>

#include "host_rig.hpp"

// Not in the rig, so that the other laws can be built for a processor whose BLAS is not installed.
static sw::Cblas blas_of(const Rig& /*rig*/) { return {}; }

#include "layer_laws.hpp"
#include "model_laws.hpp"
#include "uneven_laws.hpp"

TEST_CASE("the host's one-pass normalizations agree with the definitions") {
  on_meshes<Rig>(1, [](Rig& rig, std::uint64_t seed, const Extent& extent) {
    // The rows have gaps between them, and one case is wider than a run that is summed in float.
    const bool wide = rig.mesh.size() == 1;
    const Index shape{wide ? 1 : 140 + extent(9), wide ? 2080 : 32};
    const Whole a = Whole::random(shape, seed);
    const Whole up = Whole::random(shape, seed + 1);
    const Whole g = Whole::random({shape[1]}, seed + 2);
    const auto twice = sw::cat<1>(place<float, 2, Rows>(rig, up), place<float, 2, Rows>(rig, a));
    const auto d_out = sw::slice<1>(twice, 0, shape[1]);
    const auto x = sw::slice<1>(twice, shape[1], 2 * shape[1]);
    const auto gain = place<sw::bf16, 1>(rig, g);

    const Normalized rms(a, g, up, false, 0.5);
    const auto by_rms = sw::rms_norm(x, gain, {.eps = 0.5});
    const auto of_rms = sw::rms_norm_backward(x, gain, by_rms, d_out);
    expect(rig, by_rms.out, rms.out, 8);
    expect(rig, of_rms.d_x, rms.d_x, 64);
    expect(rig, of_rms.d_gain, rms.d_gain, 256);
    const Normalized layer(a, g, up, true, 0.5);
    const auto by_layer = sw::layer_norm(x, gain, place<float, 1>(rig, g), {.eps = 0.5});
    const auto of_layer = sw::layer_norm_backward(x, gain, by_layer, d_out);
    expect(rig, by_layer.out, layer.out, 32);
    expect(rig, of_layer.d_x, layer.d_x, 64);
    expect(rig, of_layer.d_gain, layer.d_gain, 256);
    expect(rig, of_layer.d_bias, up.along(0, total_of));
  });
}
