// The C interface's data-parallel step.
#pragma once

#include <memory>
#include <variant>

#include "../train.hpp"
#include "grads.hpp"
#include "parallel_options.hpp"

struct shardwise_parallel {
  template <class Options>
  using Optimizer = std::shared_ptr<shardwise::detail::CoreWithOptions<Options>>;

  template <class Options>
  shardwise_parallel(const shardwise_mesh& on, const Options& group, const shardwise_parallel_options& options)
      : mesh(on),
        optimizer(std::make_shared<shardwise::detail::CoreWithOptions<Options>>(on.state, on.grid, group)),
        core(std::get<Optimizer<Options>>(optimizer), shardwise::detail::c::axes_from(on, options),
             shardwise::detail::c::from_c(options)) {}

  shardwise_mesh mesh;
  std::variant<Optimizer<shardwise::AdamWOptions>, Optimizer<shardwise::SgdOptions>> optimizer;
  shardwise::detail::DataParallelCore core;
  /// States watch this, since the trainer may free its tensors once it has destroyed the optimizer.
  std::shared_ptr<const bool> is_alive = std::make_shared<bool>(true);
  std::shared_ptr<void> device_result;  // of asynchronous steps
};

namespace shardwise::detail::c {

using ParallelCall = DataParallelCore::Call;

/// Calls `function` with the optimizer under its own type.
template <class Function>
auto with_optimizer(shardwise_parallel* parallel, Function function) {
  return std::visit(function, not_null(parallel, "parallel").optimizer);
}

/// The rules that `DataParallel::add` checks at compile time.
inline void check_parameter(const shardwise_parallel& parallel, const ViewData& weights, const ViewData& gradient) {
  if (const char* defect = weights.defect()) fail({"its tensor of weights ", defect});
  if (const char* defect = gradient.defect()) fail({"its gradient ", defect});
  const ParallelAxes& axes = parallel.core.axes;
  if (weights.partial != 0) fail({"its weights are partial, which only a gradient can be"});
  if (((weights.sharded | weights.ragged) & axes.reduced) != 0)
    fail({"its weights are split along a data-parallel axis; pass them whole"});
  if (weights.memory.on_cuda != gradient.memory.on_cuda || !is_placed_like(weights.placements, gradient.placements))
    fail({"its weights and its gradient differ in placement or device"});
  if (!has_fitting_partials(gradient.placements, axes.reduced, axes.op))
    fail({"its gradient is partial with another reduction than the optimizer's"});
  if (gradient.memory.type == DType::f64 && weights.memory.type != DType::f64)
    fail({"an f64 gradient needs f64 weights"});
  const AnyMeshInfo mesh = parallel.mesh.info();
  if (weights.memory.on_cuda && !mesh.serves_cuda && mesh.grid.size > 1)
    fail({"it is on CUDA, so the mesh needs NCCL"});
  if (!weights.memory.on_cuda && !mesh.serves_host) fail({"it is on the host, so the mesh needs a host back end"});
}

template <class Options>
int add_parameter(shardwise_parallel& parallel, const shardwise_parallel::Optimizer<Options>& optimizer,
                  const NewParameter& added, const ViewData& weights, const ViewData& gradient) {
  check_parameter(parallel, weights, gradient);
  return with_device(weights.memory, [&]<class Device>(Device) {
    return with_number(weights.memory.type, [&]<class Weight>(Weight) {
      return with_number(gradient.memory.type, [&]<class Grad>(Grad) {
        // An f64 gradient with narrower weights has been refused, and needs no kernels.
        using Allowed = std::conditional_t<(sizeof(Grad) == 8 && sizeof(Weight) < 8), Weight, Grad>;
        return add_parallel_parameter<Device, Weight, Allowed>(parallel.core, optimizer, added, weights, gradient);
      });
    });
  });
}

}  // namespace shardwise::detail::c

shardwise_status shardwise_parallel_create(const shardwise_mesh* mesh, shardwise_group_options group,
                                           shardwise_parallel_options options, shardwise_parallel** parallel) {
  using namespace shardwise::detail::c;
  return create(parallel, [&] {
    if (number_of(group.rule) == SHARDWISE_SGD)
      return new shardwise_parallel(not_null(mesh, "mesh"), rule_from<shardwise::SgdOptions>(group), options);
    return new shardwise_parallel(not_null(mesh, "mesh"), rule_from<shardwise::AdamWOptions>(group), options);
  });
}

shardwise_status shardwise_parallel_add_group(shardwise_parallel* parallel, shardwise_group_options options,
                                              int* group) {
  using namespace shardwise::detail::c;
  const auto add = [&]<class Options>(const shardwise_parallel::Optimizer<Options>& optimizer) {
    return optimizer->add_group(rule_from<Options>(options));
  };
  return status_of([&] { give(group, with_optimizer(parallel, add)); });
}

shardwise_status shardwise_parallel_set_group(shardwise_parallel* parallel, int group,
                                              shardwise_group_options options) {
  using namespace shardwise::detail::c;
  const auto set = [&]<class Options>(const shardwise_parallel::Optimizer<Options>& optimizer) {
    optimizer->group(group) = rule_from<Options>(options);
  };
  return status_of([&] { with_optimizer(parallel, set); });
}

shardwise_status shardwise_parallel_add(shardwise_parallel* parallel, const char* name, shardwise_tensor weights,
                                        shardwise_tensor gradient, int group, shardwise_parameter* parameter) {
  using namespace shardwise::detail::c;
  const auto add = [&](const auto& optimizer) {
    const int index = parallel->core.try_to_add(text_or_empty(name), [&] {
      return add_parameter(*parallel, optimizer, {text_or_empty(name), {.group = group}},
                           data_of(view_of(parallel->mesh, name, weights)),
                           data_of(view_of(parallel->mesh, name, gradient)));
    });
    return shardwise_parameter{parallel->core.identity.local_number, index};
  };
  return status_of([&] { give(parameter, with_optimizer(parallel, add)); });
}

shardwise_status shardwise_parallel_ready(shardwise_parallel* parallel, shardwise_parameter parameter) {
  using namespace shardwise::detail::c;
  return status_of([&] { not_null(parallel, "parallel").core.ready(parameter.owner, parameter.index); });
}

shardwise_status shardwise_parallel_sit_out(shardwise_parallel* parallel, shardwise_parameter parameter) {
  using namespace shardwise::detail::c;
  return status_of([&] { not_null(parallel, "parallel").core.sit_out(parameter.owner, parameter.index); });
}

shardwise_status shardwise_parallel_accumulate(shardwise_parallel* parallel) {
  using namespace shardwise::detail::c;
  return status_of([&] { not_null(parallel, "parallel").core.run_blocking(ParallelCall::accumulate, {}); });
}

shardwise_status shardwise_parallel_discard(shardwise_parallel* parallel) {
  using namespace shardwise::detail::c;
  return status_of([&] { not_null(parallel, "parallel").core.run_blocking(ParallelCall::discard, {}); });
}

shardwise_status shardwise_parallel_step(shardwise_parallel* parallel, const shardwise_step_options* options,
                                         shardwise_step_result* result) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    give(result, to_c(not_null(parallel, "parallel").core.run_blocking(ParallelCall::step, from_c(options))));
  });
}

void shardwise_parallel_destroy(shardwise_parallel* parallel) { delete parallel; }
