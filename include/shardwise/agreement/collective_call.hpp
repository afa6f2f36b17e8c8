// The opening of each tensor operation that takes a mesh: its ranks agree before any bulk data moves.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>

#include "../comm/mesh.hpp"
#include "agree.hpp"

namespace shardwise::detail {

/// Which ranks agree on a call.
enum class Among : std::uint8_t { own_stage, all_stages };

class CollectiveCall {
 public:
  CollectiveCall(MeshState& mesh, const Grid& ranks, const char* operation, Among among = Among::own_stage)
      : state(mesh),
        grid(ranks),
        operation_(operation),
        among_(among),
        list_(mesh.scratch.get<Operands>().list),
        operands_(mesh.scratch.get<Operands>().checked) {}

  void add(const ViewData& view, int argument, int item = -1) {
    list_.add({view.memory, &view, {.argument = argument, .item = item, .is_gradient = false}});
  }

  void add_target(const ViewData& view, int argument, int item = -1) {
    list_.add({view.memory, &view, {.argument = argument, .item = item, .is_gradient = false, .is_overwritten = true}});
  }

  /// For a view that would not outlive `prepare`.
  void add_copy(const ViewData& view, int argument) { add(*list_.keep(view), argument); }

  /// Checks this rank's operands. If they are `written` in place, they must not overlap.
  void check(bool written = false) {
    const CallScope scope{&grid, &state, true, allows_outer_splits};
    operands_.check_entries(scope);
    if (operands_.problems.empty()) operands_.check_locations(state.cuda.get(), nullptr);
    if (operands_.problems.empty() && written) operands_.find_aliases();
    if (operands_.problems.empty()) operands_.find_sharers(scope);
    if (operands_.problems.empty() && uses_elements) PlansInFlight::of(state).check(list_.entries, written, problems());
  }

  [[nodiscard]] Problems& problems() { return operands_.problems; }
  [[nodiscard]] bool sound() const { return operands_.problems.empty(); }
  [[nodiscard]] bool repeats(int index) const { return operands_.original_of(index) != index; }

  /// The call's ranks that have this rank's coordinates on the axes `own` of a grid.
  [[nodiscard]] RankGroup ranks_with_same(AxisMask own, const Grid& on) const { return state.ranks_in_stage(on, own); }

  /// Those ranks must all have the same hash.
  void share(const char* what, std::uint64_t hash, AxisMask own, const Grid& on) {
    shared_ = SharedValue{{ranks_with_same(own, on), hash}, what};
  }

  /// Runs `prepare`, which adds and checks operands and may throw. Then all ranks go on, or all throw.
  /// `add(double* total, const double* next)` folds whatever `prepare` left in `payload`.
  template <class Prepare, class Add>
  void agree(std::initializer_list<NamedValue> values, Prepare prepare, Add add) {
    record_ = {};
    operands_.refill(list_, prepare);
    Signature signature(operation_);
    signature.add(values);
    add_mesh_to(signature, state, among_ == Among::all_stages);
    const CallDescription call{
        signature, operands_, operands_.problems, {shared_ ? &*shared_ : nullptr, shared_ ? 1U : 0U}};
    record_.agreement = agreement_for(call);
    for (const Entry& entry : list_.entries) record_.agreement.set(Agreement::has_strided, entry.view->strided);
    agree_on(call, &channel(), record_, {uses_elements ? &ReducedBuffers::of(state) : nullptr},
             [&add](Measurement& total, const Measurement& next) { add(total.sketch, next.sketch); });
  }

  template <class Prepare>
  void agree(std::initializer_list<NamedValue> values, Prepare prepare) {
    agree(values, prepare, [](double* /*total*/, const double* /*next*/) {});
  }

  /// A few numbers that travel in the record, where a norm has its sketch.
  [[nodiscard]] double* payload() { return record_.measurement.sketch; }
  /// Whether no rank has a strided operand, once they have agreed.
  [[nodiscard]] bool all_dense() const { return !record_.agreement.has(Agreement::has_strided); }
  [[nodiscard]] Channel& channel() const {
    return state.within_stage && among_ == Among::own_stage ? *state.within_stage : state.for_host_bytes();
  }

  MeshState& state;
  const Grid& grid;
  /// On a submesh, whether the operands may be split along axes that it does not span.
  bool allows_outer_splits = false;
  /// False for a call that only takes note of where its operands are.
  bool uses_elements = true;

 private:
  struct Operands {
    TensorList list;
    CheckedList checked;
  };

  const char* operation_;
  Among among_;
  TensorList& list_;
  CheckedList& operands_;
  std::optional<SharedValue> shared_;
  Record record_;
};

/// Runs `body(CollectiveCall&)` as one operation of the mesh.
template <class Body>
auto collectively(MeshState& state, const Grid& grid, const char* operation, Body body,
                  Among among = Among::own_stage) {
  return state.run(operation, [&] {
    CollectiveCall collective(state, grid, operation, among);
    try {
      return body(collective);
    } catch (const Error&) {
      state.root().stage_failed |= grid.stages > 1 && among == Among::own_stage;
      throw;
    }
  });
}

template <AnyMesh M, class Body>
auto collectively(const M& mesh, const char* operation, Body body, Among among = Among::own_stage) {
  return collectively(*state_of(mesh), grid_of(mesh), operation, body, among);
}

}  // namespace shardwise::detail
