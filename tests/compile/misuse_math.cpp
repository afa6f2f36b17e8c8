// Tensor math and training steps that must not compile. See misuse.cpp.
#include "prelude.hpp"

struct CopiesItsState {
  static constexpr const char* name = "copies";
  static constexpr const char* state[] = {"sum"};

  SHARDWISE_RULE void update(auto& weight, auto gradient, auto sum) const { weight -= sum += gradient; }
};

struct NamesTwoStates : CopiesItsState {
  static constexpr const char* state[] = {"first", "second"};
};

struct HasPointer : sw::SgdOptions {
  const double* schedule = nullptr;
};

void misuse(Flat& mesh, [[maybe_unused]] GpuOnly& gpu_only, [[maybe_unused]] OnGpu& on_gpu) {
  std::vector<float> values(4);
  const auto shape = sw::shape(2, 2);
  [[maybe_unused]] auto whole = sw::view(mesh, values, shape);
  [[maybe_unused]] auto rows = sw::view<sw::Shard<0, dp>>(mesh, values, shape);
  [[maybe_unused]] auto columns = sw::view<sw::Shard<1, dp>>(mesh, values, shape);
  [[maybe_unused]] auto pending = sw::view<sw::Partial<dp>>(mesh, values, shape);
  [[maybe_unused]] auto ragged = sw::view<sw::Ragged<dp>>(mesh, values, shape);
#if CASE >= 59
  sw::Sgd optimizer(mesh);
#endif
#if CASE == 1  // first call sw::redistribute<sw::Replicate<axis>>
  std::ignore = sw::exp(pending);
#elif CASE == 2    // first call sw::redistribute<sw::Replicate<axis>>
  std::ignore = pending * pending;
#elif CASE == 3    // passes only through what is linear
  std::ignore = pending + 10;
#elif CASE == 4    // passes only through what is linear
  std::ignore = sw::max(mesh, pending);
#elif CASE == 5    // these placements conflict
  std::ignore = rows + columns;
#elif CASE == 6    // on different devices
  std::ignore = rows + on_gpu;
#elif CASE == 7    // on different meshes
  std::ignore = rows + sw::view(gpu_only, values, shape);
#elif CASE == 8    // do not fit the target's
  whole += rows;
#elif CASE == 9    // cannot be written to
  sw::assign(sw::view(mesh, std::as_const(values)), 1);
#elif CASE == 10   // split on an axis that is not named here
  std::ignore = sw::redistribute<sw::Shard<0, tp>>(mesh, rows);
#elif CASE == 11   // a Ragged axis cannot be redistributed
  std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, ragged);
#elif CASE == 12   // no back end of this mesh serves CUDA
  std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, on_gpu);
#elif CASE == 13   // no back end of this mesh serves the CPU
  std::ignore = sw::grad_norm(gpu_only, sw::view<sw::Partial<dp>>(gpu_only, values));
#elif CASE == 14   // made on another mesh
  std::ignore = sw::redistribute<sw::Replicate<dp>>(mesh, sw::view(gpu_only, values));
#elif CASE == 15   // differ in dimensions
  sw::redistribute_into(mesh, sw::view(mesh, values), rows);
#elif CASE == 16   // cannot be read as a number
  std::ignore = sw::item(sw::sum<0>(sw::sum<1>(rows)));
#elif CASE == 17   // needs the whole of a dimension that is sharded
  std::ignore = sw::softmax<0>(rows);
#elif CASE == 18   // needs the whole of a dimension that is sharded
  std::ignore = sw::slice<1>(columns, 0, 1);
#elif CASE == 19   // this dimension is out of range
  std::ignore = sw::sum<2>(rows);
#elif CASE == 20   // would need hidden communication
  std::ignore = sw::matmul(rows, columns);
#elif CASE == 21   // operands differ in element type
  std::ignore = sw::matmul(rows, sw::cast<double>(whole));
#elif CASE == 22   // are not the product's
  sw::matmul_into(sw::Cblas{}, whole, columns, rows);
#elif CASE == 23   // this BLAS is for the other device
  std::ignore = sw::matmul(on_gpu, on_gpu);
#elif CASE == 24   // use sw::unsqueeze on a vector
  std::ignore = sw::matmul(rows, sw::view(mesh, values));
#elif CASE == 25   // this temporary owns its elements
  std::ignore = sw::transpose(sw::eval(rows));
#elif CASE == 26   // has no one whole to fill
  sw::fill_normal(pending, 1);
#elif CASE == 27   // a Ragged tensor has no one whole
  std::ignore = sw::gather(mesh, 0, ragged);
#elif CASE == 28   // this takes matrices
  std::ignore = sw::cross_entropy(mesh, sw::view(mesh, values), std::vector{0});
#elif CASE == 29   // CUDA tensors need the kernels
  std::ignore = sw::eval(on_gpu + 1);
#elif CASE == 30   // cannot take a Partial gradient
  sw::AdamW(mesh).add("w", whole, pending);
#elif CASE == 31   // cannot take a Partial gradient
  sw::clip_grad_value(mesh, 1, pending);
#elif CASE == 32   // differ in placement or device
  sw::AdamW(mesh).add("w", rows, columns);
#elif CASE == 33   // differ in placement or device
  sw::Sgd(mesh).add("w", rows, on_gpu);
#elif CASE == 34   // not on the device where the set lives
  sw::ShardedParams<Flat, dp, sw::Offloaded> params(mesh);
  params.set(params.add<float>("w", shape), on_gpu);
#elif CASE == 35   // a copy is a 16-bit one
  sw::AdamW(mesh).add("w", rows, rows, rows);
#elif CASE == 36   // cannot hold another
  sw::GradSet set{mesh};
  sw::GradSet{mesh}.add("set", set);
#elif CASE == 37   // names only the shards that it makes
  sw::reduce_scatter<sw::Ragged<dp>>(mesh, pending);
#elif CASE == 38   // nothing would be summed
  sw::all_reduce(mesh, whole);
#elif CASE == 39   // nothing would be summed
  sw::reduce_scatter<sw::Shard<0, dp>>(mesh, ragged);
#elif CASE == 40   // nothing would be summed
  sw::ShardedParams<Flat, dp, sw::Resident<sw::Cpu>> params(mesh);
  params.reduce_grad(params.add<float>("w", shape), whole);
#elif CASE == 41   // needs the CUDA kernels
  sw::Sgd(mesh).publish_options();
#elif CASE == 42   // the seed is missing
  sw::fill_normal(rows, 0.0, 0.02);
#elif CASE == 43   // writes no elements
  sw::slice<0>(whole, 0, 1) = sw::slice<0>(whole, 1, 2);
#elif CASE == 44   // yours would go stale
  sw::LossScaler scaler;
  sw::Sgd(mesh).set_loss_scale(scaler);
#elif CASE == 45   // only through what is linear
  std::ignore = sw::softmax_backward<1>(pending, whole);
#elif CASE == 46   // moves a tensor along an axis that the submesh does not span
  sw::all_reduce(sw::submesh<tp>(mesh), pending);
#elif CASE == 47   // moves a tensor along an axis that the submesh does not span
  std::ignore = sw::plan(sw::submesh<tp>(mesh), whole, rows);
#elif CASE == 48   // moves a tensor along an axis that the submesh does not span
  sw::scatter_into(sw::submesh<tp>(mesh), 0, rows, values);
#elif CASE == 49   // is split along an axis that the submesh does not span
  sw::clip_grad_norm(sw::submesh<tp>(mesh), 1, whole, rows);
#elif CASE == 50   // is split along an axis that the submesh does not span
  std::ignore = sw::sum(sw::submesh<tp>(mesh), rows * 2);
#elif CASE == 51   // is split along an axis that the submesh does not span
  sw::AdamW(sw::submesh<tp>(mesh)).add("w", ragged, ragged);
#elif CASE == 52   // a submesh cannot be reshaped
  std::ignore = sw::reshape<pp>(sw::submesh<tp>(mesh), {2});
#elif CASE == 53   // this submesh does not span that axis
  std::ignore = sw::submesh<dp>(sw::submesh<tp>(mesh));
#elif CASE == 54   // this temporary owns its elements
  std::ignore = sw::plan(mesh, whole, sw::eval(rows * 2));
#elif CASE == 55   // this temporary owns its elements
  std::ignore = sw::local_block<sw::Shard<0, dp>>(sw::eval(whole * 2));
#elif CASE == 56   // an axis is used twice
  std::ignore = sw::local_block<sw::Shard<0, dp>>(pending);
#elif CASE == 57   // only one of them is a list
  sw::redistribute_into(mesh, whole, std::vector{rows});
#elif CASE == 58   // this is not a reduction
  std::ignore = sw::over_ranks<dp>(mesh, 1);
#elif CASE == 59   // gradients are summed or averaged
  sw::DataParallel{optimizer, sw::Partial<dp, sw::Max>{}};
#elif CASE == 60   // split only along data-parallel axes
  sw::DataParallel{optimizer, sw::Partial<dp>{}, sw::ShardStateOver<tp>{}};
#elif CASE == 61   // an axis is used twice
  sw::DataParallel{optimizer, sw::Partial<dp>{}, sw::Partial<dp>{}};
#elif CASE == 62   // is split along an axis that the submesh does not span
  sw::Sgd of_row(sw::submesh<tp>(mesh));
  sw::DataParallel{of_row, sw::Partial<dp>{}};
#elif CASE == 63   // these weights are split along a data-parallel axis
  sw::DataParallel{optimizer, sw::Partial<dp>{}}.add("w", rows, rows);
#elif CASE == 64   // these weights are split along a data-parallel axis
  sw::DataParallel{optimizer, sw::Partial<dp>{}}.add("w", ragged, ragged);
#elif CASE == 65   // differ in placement or device
  sw::DataParallel{optimizer, sw::Partial<tp>{}}.add("w", rows, columns);
#elif CASE == 66   // Partial with another operation
  sw::DataParallel{optimizer, sw::Partial<dp, sw::Avg>{}}.add("w", whole, pending);
#elif CASE == 67   // other axes than the optimizer's mesh
  sw::DataParallel{optimizer, sw::Partial<dp>{}}.add("w", sw::view(gpu_only, values), values);
#elif CASE == 68   // this temporary owns its elements
  sw::DataParallel{optimizer, sw::Partial<dp>{}}.add("w", whole, sw::eval(whole * 0));
#elif CASE == 69   // needs the CUDA kernels
  [&](sw::DeviceStepResult& out) { sw::DataParallel{optimizer, sw::Partial<dp>{}}.step_async(out); };
#elif CASE == 70   // a state dict refers to its values
  sw::StateDict().add("epoch", 3);
#elif CASE == 71   // to add a whole dict
  sw::StateDict().add("prefix", optimizer.state());
#elif CASE == 72   // this is not an update rule
  sw::Optimizer{mesh, sw::StepOptions{}};
#elif CASE == 73   // would change only a copy
  sw::Optimizer{mesh, CopiesItsState{}};
#elif CASE == 74   // a rule needs void update
  sw::Optimizer{mesh, NamesTwoStates{}};
#elif CASE == 75   // make them plain numbers
  sw::Optimizer{mesh, HasPointer{}};
#elif CASE == 76   // too little range
  sw::Optimizer{mesh, sw::with_state<sw::f16>(sw::AdamWOptions{})};
#elif CASE == 77   // give this parameter to AdamW
  sw::Muon{mesh}.add("bias", values, values);
#elif CASE == 78   // Muon has no asynchronous step
  [&](sw::DeviceStepResult& out) { sw::Muon{mesh}.step_async(out); };
#elif CASE == 79   // step takes its options and then optimizers
  sw::step({}, std::as_const(optimizer));
#elif CASE == 100  // an integer or bool tensor cannot be Partial
  std::ignore = sw::cast<std::int64_t>(pending);
#elif CASE == 101  // must be floating point, not integers
  std::ignore = sw::grad_norm(mesh, sw::iota<0>(rows));
#elif CASE == 102  // must be floating point, not integers
  sw::StateDict{}.add("mask", sw::zeros_like<bool>(rows));
#elif CASE == 103  // converts only between floating-point types
  sw::redistribute_into(mesh, whole, sw::zeros_like<std::int32_t>(rows));
#elif CASE == 104  // must hold bools
  std::ignore = sw::where(rows, 1, 0);
#elif CASE == 105  // the target's type cannot hold this result
  [](sw::ViewOn<Flat, std::int64_t, 1, sw::Cpu> counts) { counts /= 2; };
#elif CASE == 106  // needs the whole of a dimension that is sharded
  std::ignore = sw::argmax<0>(rows);
#endif
}
