// The opening of each tensor operation that takes a mesh: the ranks of a stage agree before any bulk data moves.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>

#include "../../comm/fold.hpp"
#include "../../comm/mesh.hpp"
#include "disagreement.hpp"
#include "workspace.hpp"

namespace shardwise::detail {

/// A number that must be the same on all ranks.
struct Setting {
  const char* name;
  std::int64_t value;
};

class Collective {
 public:
  Collective(MeshState& mesh, const Grid& ranks, const char* operation)
      : state(mesh), grid(ranks), operation_(operation), operands_(MeshScratch::of(state).operands) {}

  void add(const ViewData& view, int argument, int item = -1) {
    operands_.list.add({view.memory, &view, {.argument = argument, .item = item, .is_gradient = false}});
  }

  /// For a view that would not outlive `prepare`.
  void add_copy(const ViewData& view, int argument) { add(*operands_.list.keep(view), argument); }

  /// Checks this rank's operands. If they are `written` in place, they must not overlap.
  void check(bool written = false) {
    const Scope scope{&grid, &state, true};
    operands_.check_entries(scope);
    if (operands_.problems.empty()) operands_.check_whereabouts(state.cuda.get(), nullptr);
    if (operands_.problems.empty() && written) operands_.find_aliases();
    if (operands_.problems.empty()) operands_.enrol(scope);
  }

  [[nodiscard]] Problems& problems() { return operands_.problems; }
  [[nodiscard]] bool sound() const { return operands_.problems.empty(); }
  [[nodiscard]] bool repeats(int index) const { return operands_.original_of(index) != index; }

  /// Runs `prepare`, which adds and checks operands and may throw. Then all ranks go on, or all throw.
  /// `add(double* total, const double* next)` folds whatever `prepare` left in `numbers`.
  template <class Prepare, class Add>
  void agree(std::initializer_list<Setting> settings, Prepare prepare, Add add) {
    record_ = {};
    operands_.refill(prepare);
    propose(settings);
    fold(&channel(), record_, [&add](Record& total, const Record& next) {
      total.agreement.add(next.agreement);
      add(total.measurement.sketch, next.measurement.sketch);
    });
    if (!record_.agreement.holds()) fail_to_agree(settings);
  }

  template <class Prepare>
  void agree(std::initializer_list<Setting> settings, Prepare prepare) {
    agree(settings, prepare, [](double* /*total*/, const double* /*next*/) {});
  }

  [[nodiscard]] double* numbers() { return record_.measurement.sketch; }
  [[nodiscard]] Channel& channel() const { return state.stage ? *state.stage : state.for_host_bytes(); }

  MeshState& state;
  const Grid& grid;

 private:
  [[gnu::noinline]] void propose(std::initializer_list<Setting> settings) {
    Agreement& agreement = record_.agreement;
    agreement.call = mix(hash_of_text(operation_), state.scratch_limit);
    for (const Setting& setting : settings) agreement.call = mix(agreement.call, setting.value);
    agreement.lists = sound() ? operands_.sharings.balance() : 0;
    agreement.set(Agreement::local_problem, !sound());
  }

  [[noreturn]] SHARDWISE_COLD void fail_to_agree(std::initializer_list<Setting> settings) const {
    std::string call = text({operation_, "("});
    for (const Setting& setting : settings) append(call, {setting.name, " = ", setting.value, ", "});
    append(call, {"scratch limit = ", state.scratch_limit, ")"});
    fail_disagreement(&channel(), record_.agreement, operation_, call, operands_.problems, operands_);
  }

  const char* operation_;
  CheckedList& operands_;
  Record record_;
};

/// Runs `body(Collective&)` as one operation of the mesh.
template <class Body>
auto collectively(MeshState& state, const Grid& grid, const char* operation, Body body) {
  return state.run(operation, [&] {
    Collective collective(state, grid, operation);
    return body(collective);
  });
}

template <AnyMesh M, class Body>
auto collectively(const M& mesh, const char* operation, Body body) {
  return collectively(*state_of(mesh), grid_of(mesh), operation, body);
}

}  // namespace shardwise::detail
