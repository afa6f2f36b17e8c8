// Programs that must not compile. check.py builds each case alone and matches its first error against the comment.
// With no case selected, the file must compile, which shows that each case fails for its own reason.
#include "prelude.hpp"

void misuse([[maybe_unused]] Flat& mesh, [[maybe_unused]] Piped& piped, [[maybe_unused]] GpuOnly& gpu_only,
            [[maybe_unused]] sw::Threads& backend) {
  std::vector<float> values(4);
  [[maybe_unused]] const auto two_by_two = sw::shape(2, 2);
  [[maybe_unused]] auto rows = sw::view<sw::Shard<0, dp>>(mesh, values, two_by_two);
  [[maybe_unused]] const auto on_gpu = sw::cuda_span(values.data(), 4);
#if CASE == 1  // this axis is not in the mesh
  sw::view<sw::Shard<0, pp>>(mesh, values, two_by_two);
#elif CASE == 2   // this axis is not in the mesh
  std::ignore = mesh.coord(pp{});
#elif CASE == 3   // an axis is used twice
  sw::view<sw::Shard<0, dp>, sw::Shard<1, dp>>(mesh, values, two_by_two);
#elif CASE == 4   // a mesh axis is used twice
  sw::make_mesh<dp, dp>({2, 2}, backend);
#elif CASE == 5   // dimension is out of range
  sw::view<sw::Shard<2, dp>>(mesh, values, two_by_two);
#elif CASE == 6   // pass the mesh as the first argument
  sw::clip_grad_norm(1.0F, values, rows);
#elif CASE == 7   // pass the mesh as the first argument
  std::ignore = sw::grad_norm(std::vector{rows});
#elif CASE == 8   // const data cannot be clipped
  sw::clip_grad_norm(mesh, 1.0F, std::as_const(values));
#elif CASE == 9   // this temporary owns its elements
  sw::clip_grad_norm(mesh, 1.0F, std::vector<float>(4));
#elif CASE == 10  // this temporary owns its elements
  sw::GradSet{mesh}.add("copy", std::vector<float>(4));
#elif CASE == 11  // this temporary owns its elements
  sw::view<sw::Ragged<dp>>(mesh, std::vector<float>(4));
#elif CASE == 12  // must be floating point, not integers
  std::vector<int> integers(4);
  sw::clip_grad_norm(mesh, 1.0F, integers);
#elif CASE == 13  // no back end of this mesh serves CUDA
  sw::check_replicas(mesh, on_gpu);
#elif CASE == 14  // no back end of this mesh serves the CPU
  sw::check_replicas(gpu_only, values);
#elif CASE == 15  // Replicate is not allowed on a Stages axis
  sw::view<sw::Replicate<pp>>(piped, values, two_by_two);
#elif CASE == 16  // stages hold different tensors
  sw::view<sw::Shard<0, pp>>(piped, values, two_by_two);
#elif CASE == 17  // Tied needs a Stages axis
  sw::view<sw::Tied<dp>>(piped, values, two_by_two);
#elif CASE == 18  // pass one for each axis
  sw::make_mesh<dp, tp>({4}, backend);
#elif CASE == 19  // passes an empty list
  sw::clip_grad_norm(mesh, 1.0F);
#elif CASE == 20  // this is not a gradient
  std::ignore = sw::grad_norm(mesh, values.data());
#elif CASE == 21  // needs the whole tensor's shape
  sw::view<sw::Shard<0, dp>>(mesh, values);
#elif CASE == 22  // one Partial operation
  sw::view<sw::Partial<dp>, sw::Partial<tp, sw::Max>>(mesh, values, two_by_two);
#elif CASE == 23  // CUDA gradients need the kernels
  sw::clip_grad_norm(mesh, 1.0F, on_gpu);
#elif CASE == 24  // pass one for the host, one for CUDA
  sw::make_mesh<dp>({4}, backend, backend);
#elif CASE == 25  // reshape keeps the mesh's Stages axis
  sw::reshape<sw::Stages<tp>, dp>(piped, {2, 2});
#elif CASE == 26  // a norm is a float or a double
  std::ignore = sw::grad_norm<int>(mesh, values);
#elif CASE == 27  // this is not a placement
  sw::view<dp>(mesh, values, two_by_two);
#endif
}
