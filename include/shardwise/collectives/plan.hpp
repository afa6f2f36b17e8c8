// Moves that are agreed on once, and then started and waited for in each step.
#pragma once

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "move_rules.hpp"
#include "plan_state.hpp"

namespace shardwise {

/// The options of `plan`.
struct PlanOptions {
  /// Whether the library or the back end adds up `Partial` tensors. By default it is the mesh's present setting.
  std::optional<Reductions> reductions{};
};

/// A move between tensors that can be run many times, as `plan` returns it. It borrows the tensors' memory, and keeps
/// its mesh alive. It can be moved but not copied. Destroying it between `start` and `wait` finishes the run and then
/// makes the mesh fail, unless an exception is already unwinding the stack.
class PlannedMove {
 public:
  /// Begins a run and returns at once. Until `wait`, do not write the sources or use the targets. On CUDA the run
  /// follows the work that the tensors' streams hold now. All ranks must start their plans in the same order.
  /// Throws `Error`, on this rank alone, if it is in flight already or if a tensor of it has been destroyed.
  void start() { state_->start(); }

  /// Returns once the targets are filled. On CUDA it does not block, but makes the tensors' streams wait for that.
  /// Throws `Error` if it is not in flight, and `MeshFailure` if a peer is lost or has started another plan.
  void wait() { state_->wait(); }

 private:
  friend detail::Factory;

  explicit PlannedMove(std::unique_ptr<detail::PlanState> state) : state_(std::move(state)) {}

  detail::Unmoved<std::unique_ptr<detail::PlanState>> state_;
};

/// Returns a plan that does what `redistribute_into(mesh, target, source)` does, for two tensors or two lists. All
/// checks and allocations are made here, and the elements are neither read nor written.
/// Collective over the ranks of one stage. Throws `Error` on all of them as `redistribute_into` does.
template <AnyMesh M, TensorOrRange Target, TensorOrRange Source>
[[nodiscard]] auto plan(const M& mesh, Target&& target, Source&& source, const PlanOptions& options = {}) {
  using From = detail::TensorOf<Source>;
  using To = detail::TensorOf<Target>;
  constexpr bool outlives =
      std::is_lvalue_reference_v<typename detail::ItemOf<Source>::type> || !detail::is_owning<From>;
  if constexpr (detail::require_move<M, Target, Source>() && detail::require_borrowed<outlives>()) {
    if constexpr (std::is_same_v<typename From::device, Cuda>) detail::require_cuda_subgroups<M>();
    return detail::Factory::make<PlannedMove>(std::make_unique<detail::PlanState>(
        state_of(mesh), detail::move_context<From, typename To::layout, typename To::element_type>(mesh),
        options.reductions.value_or(state_of(mesh)->reductions), detail::views_of(target), detail::views_of(source)));
  }
}

}  // namespace shardwise
