// Muon: momentum that is orthogonalised, for matrices under any placement.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <numeric>
#include <type_traits>
#include <utility>
#include <vector>

#include "muon_rounds.hpp"
#include "optimizer.hpp"

namespace shardwise {
namespace detail {

class MuonUpdate final : public CustomUpdate {
 public:
  std::deque<MuonParameter> parameters;

  /// `options_of(group)` is valid for as long as this object.
  MuonUpdate(MatrixProducts products, std::function<const MuonOptions&(int)> options_of)
      : products_(std::move(products)), options_of_(std::move(options_of)) {}

  void prepare(OptimizerCore& core, Problems& problems) override {
    if (planned_version_ == core.parameters.version()) return;
    // A parameter that is not a matrix may stay, as long as it is frozen.
    for (const MuonParameter& parameter : parameters) {
      if (parameter.trained->batched) check(parameter, core, problems);
    }
    if (!problems.empty()) return;
    catch_into(problems, [&] { plan(core); }, "Muon's scratch: ");
    if (problems.empty()) planned_version_ = core.parameters.version();
  }

  void run(OptimizerCore& core) override {
    if (!rounds_) return;
    try {
      for (CudaStream other : core.written.streams) core.order_streams(other, stream_);
      rounds_->run(core, options_of_, products_);
      for (CudaStream other : core.written.streams) core.order_streams(stream_, other);
    } catch (const Error& error) {
      throw MeshFailure(error.reason());  // the other ranks go on
    }
  }

  bool take_saturated() override { return rounds_ && rounds_->take_saturated(); }

 private:
  void check(const MuonParameter& parameter, const OptimizerCore& core, Problems& problems) const {
    const ViewData& weights = parameter.weights;
    const auto refuse = [&](std::initializer_list<MessagePart> parts) {
      problems.add({label_of(weights), " ", text(parts)});
    };
    if (weights.local.dims == 2 && parameter.options.stacked)
      return refuse({"is one matrix; leave out {.stacked = true}"});
    if (weights.local.dims != (parameter.options.stacked ? 3 : 2) || weights.slice.total >= 0) {
      return refuse({weights.local.dims == 3 ? "is a stack of matrices only with {.stacked = true}"
                                             : "is not a whole matrix or a stack of them",
                     "; give anything else to AdamW"});
    }
    const auto is_shaped = [&](const ViewData& view) { return view.local.dims == weights.local.dims; };
    if (!is_shaped(parameter.gradient)) refuse({"needs a gradient with its shape, and not a flat one"});
    const std::vector<std::int64_t>& split = parameter.options.split;
    const auto is_valid = [&](std::int64_t part) { return part > 0 && part <= parameter.outputs(); };
    if (!split.empty() &&
        (!std::ranges::all_of(split, is_valid) || std::reduce(split.begin(), split.end()) != parameter.outputs()))
      refuse({"has ", parameter.outputs(), " outputs, which is not the sum of positive parts in its split ",
              MessagePart(split)});
    if (larger(parameter.rows(), parameter.columns()) > INT32_MAX)
      refuse({"has more rows or columns than a BLAS takes"});
    if (weights.memory.on_cuda != products_.on_cuda)
      refuse({weights.memory.on_cuda ? "is on the GPU; make its Muon with a sw::Cublas"
                                     : "is on the host; give it to a Muon that has no sw::Cublas"});
    if (weights.memory.on_cuda && !core.mesh->cuda && core.grid.size > 1)
      refuse({"is on the GPU, so Muon needs sw::Nccl in the mesh"});
  }

  /// The ranks that list a matrix. A tied one has one owner for all its stages, since stages with different numbers
  /// of BLAS threads could compute different updates.
  static RankGroup sharers_of(const ViewData& weights, const OptimizerCore& core) {
    const MeshState& mesh = *core.mesh;
    if (weights.is_tied() && !mesh.is_within_one_stage)
      return {weights.grid, weights.ragged | mesh.outer_axes, weights.stages};
    return mesh.ranks_in_stage(weights.grid.axes > 0 ? weights.grid : core.grid, weights.ragged);
  }

  void plan(const OptimizerCore& core) {
    MeshState& mesh = *core.mesh;
    if (rounds_ && products_.on_cuda && mesh.cuda) mesh.cuda->wait();  // freeing waits for the GPU with no time-out
    rounds_.reset();
    schedules_.clear();
    // All ranks take their groups in the order of their ids, so none waits for one that waits for it.
    std::map<std::uint64_t, std::vector<const MuonParameter*>> by_group;
    for (const MuonParameter& parameter : parameters) {
      const ViewData& weights = parameter.weights;
      if (parameter.trained->batched && !weights.absent && std::ranges::count(weights.global_shape(), 0) == 0)
        by_group[sharers_of(weights, core).id()].push_back(&parameter);
    }
    if (by_group.empty()) return;
    for (const auto& [id, shared] : by_group) schedules_.emplace_back(sharers_of(shared[0]->weights, core), shared);
    const MuonParameter& sample = *by_group.begin()->second[0];
    const bool uses_nccl = products_.on_cuda && mesh.cuda;
    stream_ = uses_nccl ? mesh.cuda->stream() : sample.weights.memory.stream;
    rounds_ = std::make_unique<MuonRounds>(core, schedules_, *sample.device,
                                           uses_nccl ? *mesh.cuda : mesh.for_host_bytes(), stream_);
  }

  MatrixProducts products_;
  std::function<const MuonOptions&(int)> options_of_;
  int planned_version_ = -1;
  CudaStream stream_ = nullptr;
  std::deque<MuonSchedule> schedules_;
  std::unique_ptr<MuonRounds> rounds_;  // null if no parameter takes part
};

template <>
struct UpdateMethod<MuonOptions> {
  static constexpr bool is_custom = true;

  template <class Device, class Kind>
  static UpdateKernels kernels() {
    using Momentum =
        UpdateKind<MuonOptions::Momentum, 1, typename Kind::Real, typename Kind::Grad, void, typename Kind::State>;
    return UpdateKernels::of<Device, Momentum>();
  }

  template <int Dims>
  static constexpr bool accepts_dims() {
    static_assert(Dims == 2 || Dims == 3,
                  "shardwise: Muon updates matrices; give this parameter to AdamW, or make it a view with its shape.");
    return Dims == 2 || Dims == 3;
  }

  template <class Device, class Kind>
  static void add(OptimizerCore& core, TrainedParameter& trained, std::span<const ViewData* const> views,
                  const ParamOptions& options) {
    using Real = typename Kind::Real;
    using Descent = UpdateKind<MuonOptions::Descent, 0, typename Kind::Param, Real, typename Kind::Narrow, Real>;
    if (!core.custom_update) fail({"its optimizer has no BLAS; make it as a sw::Muon"});
    trained.options_hash = hash_of(options.transposed, options.stacked, options.group, std::is_same_v<Device, Cuda>);
    for (const std::int64_t part : options.split) trained.options_hash = mix(trained.options_hash, part);
    MuonParameter parameter{.trained = &trained,
                            .options = options,
                            .rounding_key = rounding_key_of(trained.name, *views[UpdateOperands::param]),
                            .weights = *views[UpdateOperands::param],
                            .gradient = *views[UpdateOperands::grad],
                            .momentum = *views[UpdateOperands::state],
                            .copy = {},
                            .descent = UpdateKernels::of<Device, Descent>(),
                            .real = dtype_of<Real>,
                            .device = &operations_of<Device>,
                            .transfer = Local<Device>::template transfer_as<Real>,
                            .orthogonalise = NewtonSchulz<Device, Real>::run};
    if (views[UpdateOperands::copy] != nullptr) parameter.copy = *views[UpdateOperands::copy];
    static_cast<MuonUpdate&>(*core.custom_update).parameters.push_back(std::move(parameter));
  }
};

/// nvcc ignores a constructor's constraints when it deduces the class's arguments.
template <class Blas>
using IfCudaBlas = std::enable_if_t<std::is_same_v<typename Blas::device, Cuda>, bool>;

}  // namespace detail

/// An optimizer for matrices, with the update rule of `torch.optim.Muon`. Each matrix's update is orthogonalised by one
/// of the ranks that hold it. `ParamOptions` say how to read a parameter as matrices. It has no `step_async`.
template <class M, class Options = MuonOptions>
class Muon : public Optimizer<M, Options> {
 public:
  /// Makes an optimizer for parameters on the host, which needs cblas.hpp. `options` are those of group 0. It does not
  /// communicate.
  explicit Muon(const M& mesh, const Options& options = {}) : Optimizer<M, Options>(mesh, options) {
    constexpr bool has_cblas = requires { typename detail::DefaultBlas<Cpu, M>::type; };
    static_assert(has_cblas, "shardwise: Muon multiplies matrices; include cblas.hpp, or pass it a sw::Cublas.");
    if constexpr (has_cblas) use(std::make_shared<typename detail::DefaultBlas<Cpu, M>::type>());
  }

  /// Makes an optimizer for parameters on the GPU. It borrows the handle of `blas`, which is a `Cublas`. `options` are
  /// those of group 0. It does not communicate.
  template <class Blas, detail::IfCudaBlas<Blas> = true>
  Muon(const M& mesh, const Blas& blas, const Options& options = {}) : Optimizer<M, Options>(mesh, options) {
    use(std::make_shared<Blas>(blas.handle()));
  }

  /// Makes an optimizer for parameters on the GPU, as `Muon(mesh, blas, options)` does.
  template <class Blas, detail::IfCudaBlas<Blas> = true>
  Muon(const M& mesh, const Options& options, const Blas& blas) : Muon(mesh, blas, options) {}

 private:
  template <class Blas>
  void use(std::shared_ptr<Blas> blas) {
    auto& core = *this->core_;
    core.custom_update =
        std::make_unique<detail::MuonUpdate>(detail::MatrixProducts::of(std::move(blas)),
                                             [&core](int group) -> const MuonOptions& { return core.groups[group]; });
  }
};

}  // namespace shardwise
