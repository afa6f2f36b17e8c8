// The C interface's checkpoints.
#pragma once

#include <deque>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "../checkpoint.hpp"
#include "parallel.hpp"

struct shardwise_state {
  struct Optimizer {
    std::weak_ptr<const bool> is_alive;
    const shardwise::StateDict* dict;
  };

  shardwise_mesh mesh;
  std::deque<std::span<std::uint8_t>> values{};  // `own` refers to them
  shardwise::StateDict own{};
  std::vector<Optimizer> optimizers{};
};

struct shardwise_pending_save {
  shardwise::PendingSave save;
};

namespace shardwise::detail::c {

inline void add_tensor(StateDict& dict, std::string_view name, ViewData view) {
  if (view.partial != 0) view.refuse({"is partial, and a checkpoint holds only reduced tensors"});
  dict.add(with_device(view.memory, [&]<class Device>(Device) {
    return with_number(view.memory.type, [&]<class T>(T) {
      return Factory::make<StateEntry>(StateData(name, view_of_elements<T, Device>(view)));
    });
  }));
}

/// Calls `function` with the state's mesh and its dicts. An optimizer that is gone becomes an entry with a problem, so
/// that all ranks report it.
template <class Function>
auto with_dicts(const shardwise_state* state, Function function) {
  std::vector<const StateDict*> dicts{&not_null(state, "state").own};
  StateDict gone;
  for (const shardwise_state::Optimizer& optimizer : state->optimizers) {
    if (!optimizer.is_alive.expired()) {
      dicts.push_back(optimizer.dict);
    } else if (gone.size() == 0) {
      ViewData view(state->mesh.grid, {}, {}, DType::f32, {});
      view.refuse({"has been destroyed, but the state only borrows it"});
      add_tensor(gone, "an optimizer of this state", view);
      dicts.push_back(&gone);
    }
  }
  return function(state->mesh, Factory::make<StateDicts>(std::move(dicts)));
}

inline SaveOptions from_c(const shardwise_save_options* options) {
  if (options == nullptr) return {};
  SaveOptions chosen{.replace = options->replace, .max_file_bytes = options->max_file_bytes};
  if (number_of(options->cast) != SHARDWISE_NO_DTYPE) chosen.cast = dtype_from(options->cast);
  return chosen;
}

inline CheckpointLoadOptions from_c(const shardwise_load_options* options) {
  if (options == nullptr) return {};
  return {.cast = options->cast, .ignore_extra = options->ignore_extra, .keep_missing = options->keep_missing};
}

}  // namespace shardwise::detail::c

shardwise_status shardwise_state_create(const shardwise_mesh* mesh, shardwise_state** state) {
  using namespace shardwise::detail::c;
  return create(state, [&] { return new shardwise_state{not_null(mesh, "mesh")}; });
}

shardwise_status shardwise_state_add_parallel(shardwise_state* state, const shardwise_parallel* parallel) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    const shardwise::StateDict& dict = not_null(parallel, "parallel").core.optimizer->state;
    not_null(state, "state").optimizers.push_back({parallel->is_alive, &dict});
  });
}

shardwise_status shardwise_state_add_tensor(shardwise_state* state, const char* name, shardwise_tensor tensor) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    const shardwise::AnyView view = view_of(not_null(state, "state").mesh, name, tensor);
    add_tensor(state->own, text_or_empty(name), data_of(view));
  });
}

shardwise_status shardwise_state_add_bytes(shardwise_state* state, const char* name, void* data, size_t bytes) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    auto& value =
        not_null(state, "state").values.emplace_back(&not_null(static_cast<std::uint8_t*>(data), "data"), bytes);
    state->own.add(&not_null(name, "name"), value);
  });
}

shardwise_status shardwise_save(const shardwise_state* state, const char* path, const shardwise_save_options* options) {
  using namespace shardwise::detail;
  const auto save = [&](const shardwise_mesh& mesh, const shardwise::StateDicts& dicts) {
    save_checkpoint(*mesh.state, mesh.grid, dicts, c::text_or_empty(path), c::from_c(options));
  };
  return c::status_of([&] { c::with_dicts(state, save); });
}

shardwise_status shardwise_save_async(const shardwise_state* state, const char* path,
                                      const shardwise_save_options* options, shardwise_pending_save** pending) {
  using namespace shardwise::detail;
  const auto start = [&](const shardwise_mesh& mesh, const shardwise::StateDicts& dicts) {
    return new shardwise_pending_save{
        start_save(mesh.state, mesh.grid, dicts, c::text_or_empty(path), c::from_c(options))};
  };
  return c::create(pending, [&] { return c::with_dicts(state, start); });
}

shardwise_status shardwise_save_wait(shardwise_pending_save** pending) {
  using namespace shardwise::detail::c;
  return status_of([&] {
    const std::unique_ptr<shardwise_pending_save> owned(std::exchange(not_null(pending, "pending"), nullptr));
    if (owned) owned->save.wait();
  });
}

shardwise_status shardwise_load(const shardwise_state* state, const char* path, const shardwise_load_options* options) {
  using namespace shardwise::detail;
  const auto load = [&](const shardwise_mesh& mesh, const shardwise::StateDicts& dicts) {
    load_checkpoint(*mesh.state, mesh.grid, dicts, c::text_or_empty(path), c::from_c(options));
  };
  return c::status_of([&] { c::with_dicts(state, load); });
}

void shardwise_state_destroy(shardwise_state* state) { delete state; }
